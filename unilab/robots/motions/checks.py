"""What is wrong with a motion: faults for which it is refused, and limits of the robot that it breaks."""

import warnings
from collections.abc import Mapping

import mujoco
import numpy as np

from unilab.errors import ConfigError
from unilab.robots.motions.files import QuatOrder, Recording
from unilab.robots.motions.skeleton import Skeleton

_MAX_VALUE = 10_000  # there, float32 holds a position to a millimetre
_TO_WXYZ = {"wxyz": [3, 4, 5, 6], "xyzw": [6, 3, 4, 5]}
_SLACK = 0.01  # rad or m beyond a joint's range, which a retargeting tool's rounding may leave
_MAX_BASE_SPEED = 10.0  # m/s
_SPANS_SHOWN = 4


def checked_frames(recording: Recording, robot: Skeleton, quat_order: QuatOrder | None) -> np.ndarray:
    """With unit quaternions as (w, x, y, z). A `quat_order` that the user gives is trusted."""
    frames = recording.frames.copy()
    for frame, column in np.argwhere(~(np.abs(frames) < _MAX_VALUE))[:1]:
        value = frames[frame, column]
        what = "NaN" if np.isnan(value) else f"{value:g}, and the limit is {_MAX_VALUE:,}"
        problem = f"column {column + 1}, for {robot.label(column)}, has {what}"
        raise ConfigError(f"{recording.where(frame)}: {problem}. Fix that frame, or cut the motion before it.")
    _require_radians(recording, robot)
    lengths = np.linalg.norm(frames[:, 3:7], axis=1)
    for frame in np.flatnonzero(np.abs(lengths - 1) > 0.1)[:1]:
        raise ConfigError(
            f"{recording.where(frame)}: the quaternion in columns 4 to 7 has a length of {lengths[frame]:.3g}, and not "
            "1. Put the base's position first, then its quaternion, and then the joints."
        )
    frames[:, 3:7] /= lengths[:, None]
    if quat_order is None:
        _require_upright(recording, frames, robot)
    for frame in np.flatnonzero(np.abs(frames[:, 2] - np.median(frames[:, 2])) > 10 * robot.size)[:1]:
        raise ConfigError(f"{recording.where(frame)}: the base is at a height of {frames[frame, 2]:g}. Use metres.")
    if abs(height := np.median(frames[:, 2])) > 10 * robot.size:
        raise ConfigError(f"{recording.where(0)} and on: the base is at a height of about {height:.4g}. Use metres.")
    frames[:, 3:7] = frames[:, _TO_WXYZ[quat_order or recording.quat_order]]
    return frames


def _require_radians(recording: Recording, robot: Skeleton) -> None:
    (low, high), frames = robot.ranges(), recording.frames
    hinges = robot.columns[robot.model.jnt_type[robot.joints] == int(mujoco.mjtJoint.mjJNT_HINGE)]
    is_far = np.maximum(low - frames, frames - high)[:, hinges] > np.pi
    for frame, hinge in np.argwhere(is_far)[:1]:
        column = hinges[hinge]
        raise ConfigError(
            f"{recording.where(frame)}: {robot.label(column)} is at {frames[frame, column]:.4g}, and its range is "
            f"{low[column]:.3g} to {high[column]:.3g} rad. If the angles are in degrees, convert them to radians. "
            "If not, fix that value."
        )


def _require_upright(recording: Recording, frames: np.ndarray, robot: Skeleton) -> None:
    """The wrong order tilts a robot by an angle that depends on its heading, so the two orders are compared."""

    def uprightness(order: str) -> np.ndarray:
        w, x, y, z = frames[:, _TO_WXYZ[order]].T
        cosines: np.ndarray = np.c_[2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)] @ robot.up
        return cosines

    order = recording.quat_order
    other = "wxyz" if order == "xyzw" else "xyzw"
    own, swapped = uprightness(order), uprightness(other).mean()
    if own.mean() < -0.5 or (swapped > 0.85 and swapped > own.mean() + 0.1):
        frame = int(np.argmax(own <= own.mean() + 1e-9))
        state = "upside down" if own[frame] < -0.5 else f"tilted by {np.degrees(np.arccos(own[frame])):.0f} degrees"
        raise ConfigError(
            f"{recording.where(frame)}: with its quaternion in the order {', '.join(order)}, the robot is {state}. If "
            f"the file has {', '.join(other)}, set task.motion_quat_order={other}. If the motion is meant so, set "
            f"task.motion_quat_order={order}."
        )
    if swapped > own.mean() - 0.1:  # the wrong order then shows in the feet
        slides = [_sliding(recording, frames[:, _TO_WXYZ[x]], robot) for x in (order, other)]
        if slides[0] > 2 * slides[1] + 0.02 * robot.size:
            message = (
                f"In {recording.path}, the feet slide at {slides[0]:.2f} m/s with the quaternion in the order "
                f"{', '.join(order)}, and at {slides[1]:.2f} m/s with {', '.join(other)}. Set task.motion_quat_order."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=2)


def _sliding(recording: Recording, quats: np.ndarray, robot: Skeleton) -> float:
    """The mean speed of whichever of the robot's geoms is slowest at the time."""
    frames, speeds = np.c_[recording.frames[:, :3], quats, recording.frames[:, 7:]], []
    own = np.isin(robot.model.geom_bodyid, robot.bodies)
    for index in range(0, len(frames) - 1, len(frames) // 200 + 1):
        robot.pose(frames[index])
        before = robot.data.geom_xpos[own]
        robot.pose(frames[index + 1])
        speeds.append(np.linalg.norm(robot.data.geom_xpos[own] - before, axis=1).min() * recording.fps)
    return float(np.mean(speeds))


def broken_limits(robot: Skeleton, frames: np.ndarray, dt: float, max_speeds: Mapping[str, float]) -> list[str]:
    """A sentence for each joint that leaves its range, and for each that is too fast."""
    (low, high), found = robot.ranges(), []
    for name, column, joint in zip(robot.names, robot.columns, robot.joints, strict=True):
        unit = "m" if robot.model.jnt_type[joint] == mujoco.mjtJoint.mjJNT_SLIDE else "rad"
        excess = np.maximum(low[column] - frames[:, column], frames[:, column] - high[column])
        if excess.max() > _SLACK:
            found.append(
                f"The motion takes {name} up to {excess.max():.3g} {unit} past its joint limits, {low[column]:.3g} to "
                f"{high[column]:.3g} {unit}, at {_spans(excess > _SLACK, dt)}."
            )
        speeds = np.abs(np.diff(frames[:, column])) / dt
        if speeds.max() > max_speeds.get(name, np.inf):
            found.append(
                f"The motion moves {name} at up to {speeds.max():.3g} {unit}/s, past its speed limit of "
                f"{max_speeds[name]:.3g} {unit}/s, at {_spans(speeds > max_speeds[name], dt)}."
            )
    return found


def base_notes(robot: Skeleton, frames: np.ndarray, dt: float) -> list[str]:
    """A sentence if the base jumps, and one if the robot goes into the ground."""
    speeds, depths, found = np.linalg.norm(np.diff(frames[:, :3], axis=0), axis=1) / dt, np.zeros(len(frames)), []
    if (is_fast := speeds > _MAX_BASE_SPEED).any():
        found.append(f"The motion's base jumps, at up to {speeds.max():.3g} m/s, at {_spans(is_fast, dt)}.")
    for index, frame in enumerate(frames):
        robot.pose(frame)
        depths[index] = -robot.lowest_point()
    if (is_deep := depths > 0.04 * robot.size).any():
        found.append(
            f"The motion takes the robot up to {depths.max():.3f} m into the ground, at {_spans(is_deep, dt)}."
        )
    return found


def _spans(flags: np.ndarray, dt: float) -> str:
    edges = np.flatnonzero(np.diff(np.r_[0, flags, 0])).reshape(-1, 2) - [0, 1]
    spans = [f"{a:.2f} s" if a == b else f"{a:.2f} to {b:.2f} s" for a, b in dt * edges[:_SPANS_SHOWN]]
    return ", ".join(spans) + (f" and {len(edges) - len(spans)} more times" if len(edges) > len(spans) else "")
