"""What an exported legged policy says of its observations and its robot. docs/export.md lists the keys."""

from typing import TYPE_CHECKING, Any

import mujoco
import numpy as np
from torch import Tensor

from unilab.tasks.ground import FLOOR
from unilab.tasks.legged.commands import STOP_BELOW, STOPPING_SECONDS
from unilab.tasks.legged.reference import LOOK_AHEAD, Reference
from unilab.tasks.legged.robot import STAND
from unilab.tasks.legged.sensors import IMU

if TYPE_CHECKING:
    from unilab.tasks.tracking import Tracking
    from unilab.tasks.velocity import Velocity

_SCAN = "the frame's z - the ground's z - offset, at points (x, y) that turn with the frame's heading alone"
_CLOCK = "sin and cos of 2 pi * episode time / period"
_FADING = (
    "times 1 - rest. In each step rest grows by control_period / stopping_seconds, up to 1, if the command's norm is "
    "under stop_below. Otherwise, and at the start, it is 0"
)
_AVERAGE = "0 at the start. After each step it moves by share * (the term named in `of` - itself)"


def describe_velocity(task: "Velocity", model: mujoco.MjModel, start_xy: list[float], clip: float) -> dict[str, Any]:
    stand, site, joints = model.key(STAND).qpos, model.site(IMU), task.joints
    imu = {"body": task.base, "pos": site.pos.tolist(), "quat": site.quat.tolist()}
    pose = stand[task._qpos_indices.tolist()].tolist()
    scan = {"points": task.scan_points.tolist(), "offset": task._standing_height, "void_depth": task.void_depth}
    clock = {"units": "1", "formula": _CLOCK, "period": task._gait_seconds}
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
        "has_own_ground": not task.terrain and _has_own_ground(model),
    }


def describe_tracking(
    task: "Tracking",
    model: mujoco.MjModel,
    reference: Reference,
    clip: float,
    averaged: dict[str, float],
    has_usual_actions: bool,
) -> dict[str, Any]:
    """`averaged` has the terms that have a moving average, with the newest value's share in it."""
    joints, base = {"joints": task.joints}, {"frame": {"body": task.base, "pos": [0, 0, 0], "quat": [1, 0, 0, 0]}}
    terms: dict[str, dict[str, Any]] = {
        "gyro": base | {"units": "rad/s", "formula": "the base's angular velocity"},
        "up": base | {"units": "1", "formula": "the world's +z axis: minus the projected gravity"},
        "turn": base | {"units": "rad", "formula": "the rotation vector from the base's orientation to the motion's"},
        "joint_errors": joints | {"units": "rad or m", "formula": "the motion's qpos - qpos"},
        "joint_velocities": joints | {"units": "rad/s or m/s", "formula": "qvel"},
        "last_action": joints | {"units": "1", "formula": "the last output, within ±clip", "clip": clip},
    }
    for name, share in averaged.items():
        terms[f"average_{name}"] = terms[name] | {"formula": _AVERAGE, "of": name, "share": share}
    for name, table in reference.preview.items():
        terms[name] = {"units": "m, rad, s", "formula": "table[frame]", "table": _rows(table)}
    terms["reference_ahead"]["seconds"] = LOOK_AHEAD
    assert isinstance(task.action_scale, dict) and task.joints
    actions = {"action_scale": [task.action_scale[x] for x in task.joints], "action_clip": clip}
    return {
        "observations": terms,
        "root_joint": model.joint(model.body(task.base).jntadr[0]).name,
        "has_own_ground": _has_own_ground(model),
        "motion": {"qpos": _rows(reference.qpos), "qvel": _rows(reference.qvel)},
        "moving_targets": actions | {"table": _rows(reference.targets)} if has_usual_actions else None,
    }


def _has_own_ground(model: mujoco.MjModel) -> bool:
    return bool(mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_GEOM, FLOOR) < 0)


def _rows(table: Tensor) -> list[list[float]]:
    return table.cpu().double().round(decimals=6).tolist()
