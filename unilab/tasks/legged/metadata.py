"""What an exported `velocity` policy says of its observations and its robot. docs/export.md lists the keys."""

from typing import TYPE_CHECKING, Any

import mujoco
import numpy as np

from unilab.tasks.ground import FLOOR
from unilab.tasks.legged.commands import STOP_BELOW, STOPPING_SECONDS
from unilab.tasks.legged.robot import STAND
from unilab.tasks.legged.sensors import IMU

if TYPE_CHECKING:
    from unilab.tasks.velocity import Velocity

_SCAN = "the frame's z - the ground's z - offset, at points (x, y) that turn with the frame's heading alone"
_CLOCK = "sin and cos of 2 pi * episode time / period"
_FADING = (
    "times 1 - rest. In each step rest grows by control_period / stopping_seconds, up to 1, if the command's norm is "
    "under stop_below. Otherwise, and at the start, it is 0"
)


def describe_task(task: "Velocity", model: mujoco.MjModel, start_xy: list[float], clip: float) -> dict[str, Any]:
    stand, site, joints = model.key(STAND).qpos, model.site(IMU), task.joints
    imu = {"body": task.base, "pos": site.pos.tolist(), "quat": site.quat.tolist()}
    pose = stand[task.positions.tolist()].tolist()
    scan = {"points": task.scan_points.tolist(), "offset": task.tall, "void_depth": task.void_depth}
    clock = {"units": "1", "formula": _CLOCK, "period": task.stride}
    if task.can_stand:
        clock |= {"formula": f"{_CLOCK}, {_FADING}", "stop_below": STOP_BELOW, "stopping_seconds": STOPPING_SECONDS}
    last_action = {"joints": joints, "units": "1", "formula": "the last output, within ±clip"}
    terms = {
        "gyro": {"frame": imu, "units": "rad/s", "formula": "the base's angular velocity"},
        "up": {"frame": imu, "units": "1", "formula": "the world's +z axis: minus the projected gravity"},
        "joint_positions": {"joints": joints, "units": "rad or m", "formula": "qpos - offset", "offset": pose},
        "joint_velocities": {"joints": joints, "units": "rad/s or m/s", "formula": "qvel"},
        "last_action": last_action | {"clip": clip},
        "command": {"frame": imu, "units": "m/s, m/s, rad/s", "formula": "speed along x and y, and about z"},
        "clock": clock,
        "height_scan": {"frame": imu, "units": "m", "formula": _SCAN, **scan},
    }
    qpos = {model.joint(j).name: part.tolist() for j, part in enumerate(np.split(stand, model.jnt_qposadr[1:]))}
    qpos[task.root][:2] = start_xy
    return {
        "observations": terms,
        "root_joint": task.root,
        "standing_qpos": qpos,
        "has_own_ground": not task.terrain and mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_GEOM, FLOOR) < 0,
    }
