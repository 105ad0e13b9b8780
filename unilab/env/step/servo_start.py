"""Starts each episode with its position servos at rest.

MuJoCo resets a servo's delayed controls and its filter or integrator to zero. A robot that does not start at zero would
be flung towards it.
"""

import warnings

import mujoco
import numpy as np
import torch
from torch import Tensor

from unilab.common.mjmodel import longest_motor_steps
from unilab.env.step.context import StepContext
from unilab.errors import ConfigError

_DYNAMICS, _GAIN = mujoco.mjtDyn, mujoco.mjtGain
_FOLLOWING = (_DYNAMICS.mjDYN_FILTER, _DYNAMICS.mjDYN_FILTEREXACT, _DYNAMICS.mjDYN_INTEGRATOR)
_Maps = dict[str, tuple[Tensor, Tensor]]  # field: the entries to set, and their weights with a constant last

STARTS_FROM_STATE = "unilab_starts_from_state"
"""A text in the model. Without it, as in an older run's, delayed sensors and measured servos start at zero."""


class ServoStart:
    """It costs nothing in a model that has no such servo.

    Attributes:
        needs_refresh: Some servo's length is no linear function of qpos, so `apply_measured` must follow a refresh.
    """

    def __init__(self, context: StepContext) -> None:
        self._context, model = context, context.backend.model
        _warn_of_steep_motors(model)
        measured = measured_servos(model) if starts_from_state(model) else []
        weights = {x: _length_weights(model, x) for x in range(model.nactuator)}
        self._from_qpos = self._maps({x: length for x, length in weights.items() if length is not None})
        self._from_lengths = self._maps({x: np.arange(model.nout) == model.actuator_outadr[x] for x in measured})
        self.needs_refresh, self._kept = bool(measured), set[str]()
        if measured:
            context.backend.field("actuator_length")

    def _maps(self, lengths: dict[int, np.ndarray]) -> _Maps:
        """`lengths` has each actuator's, as weights on some field."""
        backend, sim = self._context.backend, self._context.sim
        rows: dict[str, dict[int, np.ndarray]] = {"act": {}, "history": {}}
        for actuator, length in lengths.items():
            for name, indices in _entries(backend.model, actuator).items():
                rows[name] |= {index: _holding_control(backend.model, actuator, length) for index in indices}
        if rows["history"] and not backend.capabilities.history:
            raise ConfigError(
                f"{type(backend).__name__} would start a delayed servo's target at zero in each episode. Drop the "
                "delay, or use backend=cpu or mjwarp."
            )
        return {
            name: (sim.tensor(list(own), torch.int64), sim.tensor(list(own.values())).T)
            for name, own in rows.items()
            if own
        }

    def apply(self, mask: Tensor) -> None:
        """After the task's `reset`. If that wrote `act`, it stays."""
        self._kept = set(self._context.written)
        self._write(self._from_qpos, "qpos", mask)

    def apply_measured(self, mask: Tensor) -> None:
        self._write(self._from_lengths, "actuator_length", mask)

    def _write(self, maps: _Maps, source: str, mask: Tensor) -> None:
        backend = self._context.backend
        for name, (indices, weights) in maps.items():
            if name not in self._kept:
                values = torch.addmm(weights[-1], backend.field(source), weights[:-1])
                backend.write(name, backend.field(name).index_copy(1, indices, values), mask)


def starts_from_state(model: mujoco.MjModel) -> bool:
    return bool(mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_TEXT, STARTS_FROM_STATE) >= 0)


def measured_servos(model: mujoco.MjModel) -> list[int]:
    """The servos with a delay or a lag whose length only the engine knows, such as those on a spatial tendon."""
    lagging = [x for x in range(model.nactuator) if any(_entries(model, x).values())]
    return [x for x in lagging if _length_weights(model, x) is None]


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


def _length_weights(model: mujoco.MjModel, actuator: int) -> np.ndarray | None:
    """Its length as weights on qpos, if it has such."""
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
        return None
    length = np.zeros(model.nq)
    np.add.at(length, model.jnt_qposadr[joints], factors * model.actuator_gear[model.actuator_outadr[actuator], 0])
    return length


def _holding_control(model: mujoco.MjModel, actuator: int, length: np.ndarray) -> np.ndarray:
    """The target at which it exerts no force, as weights like those of its `length` and then a constant."""
    if model.actuator_gaintype[actuator] != _GAIN.mjGAIN_FIXED:
        return np.append(length, 0.0)
    offset, stiffness = model.actuator_biasprm[actuator, :2]
    return np.asarray(np.r_[stiffness * length, offset] / -model.actuator_gainprm[actuator, 0])


def _warn_of_steep_motors(model: mujoco.MjModel) -> None:
    for joint, step in longest_motor_steps(model).items():
        if model.opt.timestep > step:
            message = (
                f"The torque-speed line of {joint} is too steep for a time step of {model.opt.timestep:g} s, so "
                f"it may shake. Set sim_dt under {step:.2g}, raise motors.max_speed, or give the joint armature."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            return
