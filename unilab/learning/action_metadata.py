"""What each number of an action drives, found by trying the task's `act`, so that it is what training really used."""

from typing import Any

import mujoco
import numpy as np
import torch

from unilab.env.torch_env import TorchEnv, stepper_of

_TOLERANCE = 1e-4


def describe_actions(env: TorchEnv) -> dict[str, Any]:
    """Lists in action order, for the model's nominal values. What does not hold for this task is None.

    Where `action_scale` is given, control = default_pose + action_scale * clip(action, +-action_clip), in any state.
    """
    model, size, limit = env.sim.model, env.num_actions, env.action_limit
    keys = ("action_names", "actuator_names", "kp", "kd", "gear", "ctrl_range", "force_range", "action_scale")
    result: dict[str, Any] = dict.fromkeys([*keys, "default_pose", "action_clip"])
    if hasattr(env.task, "control") or model.nu != model.nactuator:
        return result
    nudge = limit / 8
    rest = _control(env, np.zeros(size))
    slopes = np.stack([_control(env, nudge * unit) - rest for unit in np.eye(size)]) / nudge
    driven = np.abs(slopes).argmax(axis=1)
    if ((slopes != 0).sum(axis=1) != 1).any() or len(set(driven)) < size:
        return result

    actuators = [model.actuator(index) for index in driven]
    servos = [actuator.biastype[0] == mujoco.mjtBias.mjBIAS_AFFINE for actuator in actuators]
    result |= {
        "action_names": [_target_name(model, actuator) for actuator in actuators],
        "actuator_names": [actuator.name for actuator in actuators],
        "kp": [0.0 - x.biasprm[1] * servo for x, servo in zip(actuators, servos, strict=True)],
        "kd": [0.0 - x.biasprm[2] * servo for x, servo in zip(actuators, servos, strict=True)],
        "gear": [actuator.gear[0] for actuator in actuators],
        "ctrl_range": [x.ctrlrange.tolist() if x.ctrllimited[0] else None for x in actuators],
        "force_range": [x.forcerange.tolist() if x.forcelimited[0] else None for x in actuators],
    }
    scale, rng = slopes[np.arange(size), driven], np.random.default_rng(0)
    trials = []
    for _ in range(4):  # in other states, and beyond the limit
        action = rng.uniform(-3 * limit, 3 * limit, size)
        trials += [(x, _control(env, x)[driven]) for x in (action, action / 3)]
        env.step(env.sim.tensor(action / 3).expand(env.num_envs, -1).to(env.device))
    for clip in (limit, np.inf):
        if all(
            np.allclose(got, rest[driven] + scale * x.clip(-clip, clip), _TOLERANCE, _TOLERANCE) for x, got in trials
        ):
            numbers = {"action_scale": _rounded(scale), "default_pose": _rounded(rest[driven])}
            return result | numbers | {"action_clip": limit if clip == limit else None}
    return result


def _control(env: TorchEnv, action: np.ndarray) -> np.ndarray:
    """What `act` gives in env 0, leaving the env as it was."""
    state, sim = env.state_dict(), env.sim
    with torch.no_grad():
        control = (
            stepper_of(env)
            .context.call("act", env.task.act, sim.tensor(action).repeat(env.num_envs, 1))[0]
            .double()
            .cpu()
            .numpy()
        )
    env.load_state_dict(state)
    return np.asarray(control)


def _target_name(model: mujoco.MjModel, actuator: Any) -> str:
    """The joint that it drives, or else the actuator itself."""
    on_joint = actuator.trntype[0] == mujoco.mjtTrn.mjTRN_JOINT
    return str((on_joint and model.joint(actuator.trnid[0]).name) or actuator.name)


def _rounded(values: np.ndarray) -> list[float]:
    return [float(f"{value:.6g}") for value in values]  # float32 knows no more
