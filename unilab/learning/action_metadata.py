"""What each number of an action drives, found by trying the task's `act`, so that it is what training really used."""

from typing import Any

import mujoco
import numpy as np
import torch

from unilab.env.torch_env import TorchEnv, stepper_of
from unilab.robots import motors

PER_ACTION = (
    *("action_names", "actuator_names", "kp", "kd", "gain", "max_speed", "stall_torque", "gear", "ctrl_range"),
    *("force_range", "joint_range", "delay", "time_constant", "action_scale", "default_pose"),
)
"""The keys whose lists are in action order."""

_TOLERANCE = 1e-4
_FILTERS = (int(mujoco.mjtDyn.mjDYN_FILTER), int(mujoco.mjtDyn.mjDYN_FILTEREXACT))


def describe_actions(env: TorchEnv) -> dict[str, Any]:
    """Lists in action order, for the model's nominal values. What does not hold for this task is None.

    Where `action_scale` is given, control = default_pose + action_scale * clip(action, +-action_clip), in any state.
    """
    model, size, limit = env.sim.model, env.num_actions, env.action_limit
    result: dict[str, Any] = dict.fromkeys((*PER_ACTION, "action_clip", "held"))
    result["actuators"] = (
        describe_actuators(model, list(range(model.nactuator))) if model.nu == model.nactuator else None
    )
    if not (found := _driven(env)):
        return result

    driven, scale, rest = found
    result |= describe_actuators(model, driven.tolist())
    others = np.setdiff1d(np.arange(model.nu), driven)
    rng = np.random.default_rng(0)
    trials = []
    for _ in range(4):  # in other states, and beyond the limit
        action = rng.uniform(-3 * limit, 3 * limit, size)
        trials += [(x, _control(env, x)) for x in (action, action / 3)]
        env.step(env.sim.tensor(action / 3).expand(env.num_envs, -1).to(env.device))
    if all(np.allclose(got[others], rest[others]) for _, got in trials):
        result["held"] = describe_actuators(model, others.tolist()) | {"default_pose": _rounded(rest[others])}
    for clip in (limit, np.inf):
        if all(
            np.allclose(got[driven], rest[driven] + scale * x.clip(-clip, clip), _TOLERANCE, _TOLERANCE)
            for x, got in trials
        ):
            numbers = {"action_scale": _rounded(scale), "default_pose": _rounded(rest[driven])}
            return result | numbers | {"action_clip": limit if clip == limit else None}
    return result


def action_targets(env: TorchEnv) -> tuple[list[str], list[float]] | None:
    """What each action drives, and its scale, unless an action drives several actuators. The env stays as it was."""
    found = _driven(env)
    return found and (describe_actuators(env.sim.model, found[0].tolist())["action_names"], _rounded(found[1]))


def actuator_targets(model: mujoco.MjModel) -> list[str]:
    return [_target_name(model, model.actuator(index)) for index in range(model.nactuator)]


def _driven(env: TorchEnv) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """Each action's actuator and scale, and the controls for an action of zero."""
    model, size, nudge = env.sim.model, env.num_actions, env.action_limit / 8
    if callable(env.task.control) or model.nu != model.nactuator:
        return None
    rest = _control(env, np.zeros(size))
    slopes = np.stack([_control(env, nudge * unit) - rest for unit in np.eye(size)]) / nudge
    driven = np.abs(slopes).argmax(axis=1)
    if ((slopes != 0).sum(axis=1) != 1).any() or len(set(driven)) < size:
        return None
    return driven, slopes[np.arange(size), driven], rest


def describe_actuators(model: mujoco.MjModel, indices: list[int]) -> dict[str, list[Any]]:
    actuators = [model.actuator(index) for index in indices]
    gains = [_gains(x) for x in actuators]
    clamps = not model.opt.disableflags & mujoco.mjtDisableBit.mjDSBL_CLAMPCTRL
    return {
        "action_names": [_target_name(model, x) for x in actuators],
        "actuator_names": [x.name for x in actuators],
        **{key: [x[key] for x in gains] for key in ("kp", "kd", "gain", "max_speed", "stall_torque")},
        "gear": [x.gear[0] for x in actuators],
        "ctrl_range": [x.ctrlrange.tolist() if x.ctrllimited[0] and clamps else None for x in actuators],
        "force_range": [_force_range(model, x, clamps) for x in actuators],
        "joint_range": [_joint_range(model, x) for x in actuators],
        "delay": [motors.acting_delay(model, x.id) for x in actuators],
        "time_constant": [x.dynprm[0] if int(x.dyntype[0]) in _FILTERS else 0.0 for x in actuators],
    }


def _gains(actuator: Any) -> dict[str, float | None]:
    gains, bias = actuator.gainprm, actuator.biasprm * (actuator.biastype[0] == mujoco.mjtBias.mjBIAS_AFFINE)
    if actuator.gaintype[0] != mujoco.mjtGain.mjGAIN_DCMOTOR:
        return {"kp": 0.0 - bias[1], "kd": 0.0 - bias[2], "gain": gains[0], "max_speed": None, "stall_torque": None}
    kp, kd = gains[motors.STIFFNESS_COLUMN], gains[motors.DAMPING_COLUMN]
    line = {"max_speed": motors.top_speed(gains) or None, "stall_torque": motors.stall_torque(gains) or None}
    return {"kp": kp, "kd": kd, "gain": kp or kd or 1.0, **line}


def _force_range(model: mujoco.MjModel, actuator: Any, clamps_control: bool) -> list[float] | None:
    """Before the gear: the tightest of its own limit, its joint's or tendon's, and what a motor's control allows."""
    limits, target = [actuator.forcerange] if actuator.forcelimited[0] else [], actuator.trnid[0]
    is_motor = not (actuator.biastype[0] or actuator.gaintype[0])
    if is_motor and actuator.actlimited[0]:
        limits.append(actuator.actrange * actuator.gainprm[0])
    if is_motor and int(actuator.dyntype[0]) in (0, *_FILTERS) and actuator.ctrllimited[0] and clamps_control:
        limits.append(actuator.ctrlrange * actuator.gainprm[0])
    if _is_on_a_joint(actuator) and model.jnt_actfrclimited[target] and actuator.gear[0]:
        limits.append(model.jnt_actfrcrange[target] / actuator.gear[0])
    if actuator.trntype[0] == mujoco.mjtTrn.mjTRN_TENDON and model.tendon_actfrclimited[target]:
        limits.append(model.tendon_actfrcrange[target])
    ends = np.sort(np.reshape(limits, (-1, 2)))
    return [float(ends[:, 0].max()), float(ends[:, 1].min())] if limits else None


def _joint_range(model: mujoco.MjModel, actuator: Any) -> list[float] | None:
    is_limited = _is_on_a_joint(actuator) and model.jnt_limited[actuator.trnid[0]]
    return model.jnt_range[actuator.trnid[0]].tolist() if is_limited else None


def _is_on_a_joint(actuator: Any) -> bool:
    return int(actuator.trntype[0]) in (int(mujoco.mjtTrn.mjTRN_JOINT), int(mujoco.mjtTrn.mjTRN_JOINTINPARENT))


@torch.no_grad()
def controls_for(env: TorchEnv, action: np.ndarray) -> torch.Tensor:
    """What `act` gives in each env for this one action, on the host. The env stays as it was."""
    state, actions = env.state_dict(), env.sim.tensor(action).repeat(env.num_envs, 1)
    controls = stepper_of(env).context.call("act", env.task.act, actions).double().cpu()
    env.load_state_dict(state)
    return controls


def _control(env: TorchEnv, action: np.ndarray) -> np.ndarray:
    return controls_for(env, action)[0].numpy()


def _target_name(model: mujoco.MjModel, actuator: Any) -> str:
    """The joint that it drives, or else the actuator itself."""
    return str((_is_on_a_joint(actuator) and model.joint(actuator.trnid[0]).name) or actuator.name)


def _rounded(values: np.ndarray) -> list[float]:
    return [float(f"{value:.6g}") for value in values]  # float32 knows no more
