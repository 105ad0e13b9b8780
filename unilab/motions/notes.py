"""What `unilab check` says of a motion that was accepted: where it asks for more than the robot can do."""

from collections.abc import Mapping

import mujoco
import numpy as np

from unilab.motions.checks import MAX_BASE_SPEED, base_speeds
from unilab.motions.library import Library
from unilab.motions.skeleton import Skeleton
from unilab.robots import motors
from unilab.robots.names import PerJoint, per_joint

_SLACK = 0.01  # rad or m beyond a joint's range, which a retargeting tool's rounding may leave
_SPANS_SHOWN = 4
_USUAL_MAX_SPEED = 30.0  # rad/s


def limit_notes(robot: Skeleton, library: Library, max_joint_speed: PerJoint | None) -> list[str]:
    """In a library, each clip gets one: its first, with a count of the rest."""
    model, speeds, found = robot.model, {}, []
    for actuator in map(model.actuator, range(model.nactuator)):
        is_limited = actuator.gaintype[0] == mujoco.mjtGain.mjGAIN_DCMOTOR and motors.top_speed(actuator.gainprm)
        speeds[model.joint(actuator.trnid[0]).name] = is_limited or _USUAL_MAX_SPEED
    speeds = per_joint(max_joint_speed, speeds, "task.max_joint_speed")
    for name, motion in library.items():
        own = _broken_limits(robot, motion.frames, motion.dt, speeds) + _base_notes(robot, motion.frames, motion.dt)
        if len(library) > 1 and own:
            own = [f"{name}: {own[0]}" + (f" Check it alone for {len(own) - 1} more." if own[1:] else "")]
        found += own
    seconds = sum(x.seconds for x in library.values())
    return found or [f"The motion, of {seconds:.2f} s, keeps to the joints' ranges and speeds."]


def _broken_limits(robot: Skeleton, frames: np.ndarray, dt: float, max_speeds: Mapping[str, float]) -> list[str]:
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


def _base_notes(robot: Skeleton, frames: np.ndarray, dt: float) -> list[str]:
    """A sentence if the base jumps, and one if the robot goes into the ground."""
    speeds, depths, found = base_speeds(frames, dt), -robot.lowest_points(frames), []
    if (is_fast := speeds > MAX_BASE_SPEED).any():
        found.append(f"The motion's base jumps, at up to {speeds.max():.3g} m/s, at {_spans(is_fast, dt)}.")
    if (is_deep := depths > 0.04 * robot.size).any():
        found.append(
            f"The motion takes the robot up to {depths.max():.3f} m into the ground, at {_spans(is_deep, dt)}."
        )
    return found


def _spans(flags: np.ndarray, dt: float) -> str:
    edges = np.flatnonzero(np.diff(np.r_[0, flags, 0])).reshape(-1, 2) - [0, 1]
    spans = [f"{a:.2f} s" if a == b else f"{a:.2f} to {b:.2f} s" for a, b in dt * edges[:_SPANS_SHOWN]]
    return ", ".join(spans) + (f" and {len(edges) - len(spans)} more times" if len(edges) > len(spans) else "")
