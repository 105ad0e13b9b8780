"""Tries the standing pose in plain MuJoCo: can the robot hold it with zero actions?"""

import copy
import logging
import math

import mujoco

from unilab.tasks.legged.sensors import IMU

log = logging.getLogger(__name__)

_SECONDS, _LOOKS, _MAX_STEPS = 3.0, 60, 6000
_MAX_TILT, _MIN_HEIGHT = 0.3, 0.75  # rad; share of the height at which it started


def check_stance(model: mujoco.MjModel) -> str:
    """Warns if the robot cannot hold the model's one keyframe, and returns a line for the report."""
    problem = _problem(model)
    if problem:
        log.warning(
            "The robot cannot hold its standing pose: with zero actions, %s. A policy can still learn to balance. "
            "If it does not, raise task.kp, or set task.pose.",
            problem,
        )
    return f"with zero actions, {problem or f'it stands for the {_SECONDS:g} s that were tried'}"


def _problem(model: mujoco.MjModel) -> str | None:
    model = copy.copy(model)
    model.opt.timestep = max(model.opt.timestep, _SECONDS / _MAX_STEPS)
    data = mujoco.MjData(model)
    mujoco.mj_resetDataKeyframe(model, data, 0)
    mujoco.mj_forward(model, data)
    frame, height = data.site(IMU), data.site(IMU).xpos[2]
    for _ in range(_LOOKS):
        mujoco.mj_step(model, data, max(1, round(_SECONDS / _LOOKS / model.opt.timestep)))
        if data.warning.number.any():
            return "its physics diverges"
        if frame.xmat[8] < math.cos(_MAX_TILT):
            return f"it tips over after {data.time:.1f} s"
        if frame.xpos[2] < _MIN_HEIGHT * height:
            return f"it sinks from {height:.2f} to {frame.xpos[2]:.2f} m in {data.time:.1f} s"
    return None
