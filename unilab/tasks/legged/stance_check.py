"""Tries the standing pose in plain MuJoCo: can the robot hold it with zero actions?"""

import math

import mujoco

from unilab.tasks.legged.sensors import IMU

SECONDS = 3.0
_MAX_TILT, _MIN_HEIGHT = 0.3, 0.75  # rad; share of the height at which it started


def stance_problem(model: mujoco.MjModel) -> str | None:
    """What goes wrong, in words, on a flat floor at height zero. The model's one keyframe is the standing pose.

    `others` are the robot's other colliders, which may be turned off.
    """
    data = mujoco.MjData(model)
    mujoco.mj_resetDataKeyframe(model, data, 0)
    mujoco.mj_forward(model, data)
    frame = data.site(IMU)
    height = frame.xpos[2]
    for _ in range(round(SECONDS / 0.05)):
        mujoco.mj_step(model, data, max(1, round(0.05 / model.opt.timestep)))
        if data.warning.number.any():
            return None  # the env reports a divergence, with its causes
        if frame.xmat[8] < math.cos(_MAX_TILT):
            return f"it tips over after {data.time:.1f} s"
        if frame.xpos[2] < _MIN_HEIGHT * height:
            return f"it sinks to {frame.xpos[2]:.2f} m in {data.time:.1f} s"
    return None
