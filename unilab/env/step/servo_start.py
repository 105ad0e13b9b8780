"""Starts each episode with its position servos at rest.

MuJoCo resets a servo's delayed controls and its filter or integrator to zero. A robot that does not start at zero would
be flung towards it.
"""

import warnings

import mujoco
import numpy as np
import torch
from torch import Tensor

from unilab.env.step.context import StepContext

_DYNAMICS, _GAIN = mujoco.mjtDyn, mujoco.mjtGain
_FOLLOWING = (_DYNAMICS.mjDYN_FILTER, _DYNAMICS.mjDYN_FILTEREXACT, _DYNAMICS.mjDYN_INTEGRATOR)


class ServoStart:
    """It costs nothing in a model that has no such servo."""

    def __init__(self, context: StepContext) -> None:
        self._context, model = context, context.backend.model
        _warn_of_delays(model)
        _warn_of_steep_motors(model)
        # For each entry of a field that is set: its weights on qpos, and a constant.
        rows: dict[str, dict[int, np.ndarray]] = {"act": {}, "history": {}}
        for actuator in range(model.nactuator):
            entries = _entries(model, actuator)
            if any(entries.values()) and (holding := _holding_control(model, actuator)) is not None:
                for name, indices in entries.items():
                    rows[name] |= dict.fromkeys(indices, holding)
        if rows["history"] and not context.backend.capabilities.history:
            _warn(
                f"{type(context.backend).__name__} starts a delayed servo's target at zero. Use backend=cpu or mjwarp."
            )
            rows["history"] = {}
        self._maps = {
            name: (context.sim.tensor(list(own), torch.int64), context.sim.tensor(list(own.values())).T)
            for name, own in rows.items()
            if own
        }

    def apply(self, mask: Tensor) -> None:
        """After the task's `reset`. If that wrote `act`, it stays."""
        backend = self._context.backend
        for name, (indices, weights) in self._maps.items():
            if name not in self._context.written:
                values = torch.addmm(weights[-1], backend.field("qpos"), weights[:-1])
                backend.write(name, backend.field(name).index_copy(1, indices, values), mask)


def _entries(model: mujoco.MjModel, actuator: int) -> dict[str, list[int]]:
    """Those of `act` and `history` that hold a position servo's target."""
    gain, dynamics = _GAIN(model.actuator_gaintype[actuator]), _DYNAMICS(model.actuator_dyntype[actuator])
    if gain == _GAIN.mjGAIN_FIXED:
        is_affine = model.actuator_biastype[actuator] == mujoco.mjtBias.mjBIAS_AFFINE
        is_servo = is_affine and model.actuator_gainprm[actuator, 0] and model.actuator_biasprm[actuator, 1] < 0
    else:
        takes_position = model.actuator_ctrlspec[actuator] & int(mujoco.mjtCtrlInput.mjINPUT_POS)
        is_servo = gain in (_GAIN.mjGAIN_PID, _GAIN.mjGAIN_DCMOTOR) and takes_position
    is_slewed = gain == _GAIN.mjGAIN_PID and model.actuator_dynprm[actuator, 1] > 0
    samples, width = int(model.actuator_history[actuator, 0]), int(model.actuator_ctrlnum[actuator])
    first = int(model.actuator_historyadr[actuator]) + 2 + samples  # after a cursor and the samples' times
    is_delayed = samples > 0 and dynamics != _DYNAMICS.mjDYN_INTEGRATOR  # which takes a speed
    return {
        "act": [int(model.actuator_actadr[actuator])] if is_servo and (dynamics in _FOLLOWING or is_slewed) else [],
        "history": list(range(first, first + samples * width, width)) if is_servo and is_delayed else [],
    }


def _holding_control(model: mujoco.MjModel, actuator: int) -> np.ndarray | None:
    """The target at which it exerts no force, as weights on qpos and then a constant."""
    kind, target = mujoco.mjtTrn(model.actuator_trntype[actuator]), model.actuator_trnid[actuator, 0]
    joints, factors = np.array([target]), np.ones(1)
    if kind == mujoco.mjtTrn.mjTRN_TENDON:
        wraps = model.tendon_adr[target] + np.arange(model.tendon_num[target])
        is_linear = (model.wrap_type[wraps] == mujoco.mjtWrap.mjWRAP_JOINT).all()
        joints, factors = model.wrap_objid[wraps], model.wrap_prm[wraps]
    else:
        on_joint = kind in (mujoco.mjtTrn.mjTRN_JOINT, mujoco.mjtTrn.mjTRN_JOINTINPARENT)
        is_linear = on_joint and model.jnt_type[target] >= int(mujoco.mjtJoint.mjJNT_SLIDE)
    if not is_linear:
        name = model.actuator(actuator).name or f"number {actuator}"
        _warn(
            f"The servo {name} has a delay or a lag, so each episode starts with its target at zero. Put it on a "
            "hinge, a slide or a fixed tendon, or drop its delay and write `act` in reset()."
        )
        return None
    length = np.zeros(model.nq + 1)
    np.add.at(length, model.jnt_qposadr[joints], factors * model.actuator_gear[model.actuator_outadr[actuator], 0])
    if model.actuator_gaintype[actuator] != _GAIN.mjGAIN_FIXED:
        return length
    offset, stiffness = model.actuator_biasprm[actuator, :2]
    return np.r_[stiffness * length[:-1], offset] / -model.actuator_gainprm[actuator, 0]


def _warn_of_delays(model: mujoco.MjModel) -> None:
    for kind in ("actuator", "sensor"):
        delays, samples = getattr(model, f"{kind}_delay"), getattr(model, f"{kind}_history")[:, 0]
        spacing = np.maximum(model.opt.timestep, model.sensor_interval[:, 0] if kind == "sensor" else 0)
        for index in np.flatnonzero(delays > samples * spacing + 1e-9)[:1]:
            _warn(
                f"The {kind} {getattr(model, kind)(index).name or index} has delay={delays[index]:g}, but at this time "
                f"step its nsample={samples[index]} hold less. Set nsample={np.ceil(delays / spacing)[index]:.0f}."
            )
    for index in np.flatnonzero((model.sensor_delay > 0) | (model.sensor_interval[:, 0] > 0))[:1]:
        _warn(
            f"The sensor {model.sensor(index).name or index} has a delay or an interval, so MuJoCo gives zeros for it "
            "at the start of each episode. If that matters, drop them, and delay the reading in a sim.buffer."
        )


def _warn_of_steep_motors(model: mujoco.MjModel) -> None:
    """A DC motor at its voltage limit brakes the joint as a damper would, and MuJoCo integrates that explicitly."""
    is_dc = (model.actuator_gaintype == _GAIN.mjGAIN_DCMOTOR) & (model.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT)
    for actuator in np.flatnonzero(is_dc):
        resistance, constant, *_, voltage = model.actuator_gainprm[actuator, :8]
        joint, gear = (
            model.joint(model.actuator_trnid[actuator, 0]),
            model.actuator_gear[model.actuator_outadr[actuator], 0],
        )
        rate = (gear * constant) ** 2 / resistance * model.dof_invweight0[joint.dofadr[0]]
        if voltage and rate * model.opt.timestep > 2:
            _warn(
                f"The torque-speed line of {joint.name} is too steep for a time step of {model.opt.timestep:g} s, so "
                f"it may shake. Set sim_dt under {2 / rate:.2g}, raise motors.max_speed, or give the joint armature."
            )
            return


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
