"""Refuses a motion that plainly cannot be this robot's. The limits are far beyond what retargeting leaves."""

import numpy as np

from unilab.errors import ConfigError
from unilab.motions.joint_orders import isaacs_orders, sides_swapped
from unilab.motions.recording import TO_WXYZ, QuatOrder, Recording
from unilab.motions.skeleton import Skeleton

MAX_BASE_SPEED = 10.0  # m/s
_MAX_VALUE = 10_000  # there, float32 holds a position to a millimetre
_MAX_EXCESS, _MAX_USUAL_EXCESS = 0.6, 0.2  # rad past a joint's range: in any frame, and in half of them
_FAR, _NEAR = 0.25, 0.05  # from the ground, in robot sizes
_MAX_FLIGHT = 2.0  # s, which takes a jump of 5 m
_SAMPLES = 500


def checked_frames(recording: Recording, robot: Skeleton) -> np.ndarray:
    """With unit quaternions as (w, x, y, z)."""
    _require_numbers(recording, robot)
    _require_joints_in_range(recording, robot)
    frames = _in_order(recording, recording.quat_order)
    _require_metres(recording, frames, robot)
    _require_z_up(recording, frames, robot)
    _require_quat_order(recording, frames, robot)
    _require_on_the_ground(recording, frames, robot)
    _require_feet_to_hold(recording, frames, robot)
    return frames


def ground_gap(lowest_points: np.ndarray) -> float:
    """How far a motion is above the ground, if the robot is on it a quarter of the time."""
    return float(np.percentile(lowest_points, 25))


def base_speeds(frames: np.ndarray, dt: float) -> np.ndarray:
    return np.asarray(np.linalg.norm(np.diff(frames[:, :3], axis=0), axis=1) / dt)


def _require_numbers(recording: Recording, robot: Skeleton) -> None:
    frames = recording.frames
    for frame, column in np.argwhere(~(np.abs(frames) < _MAX_VALUE))[:1]:
        value = frames[frame, column]
        what = "NaN" if np.isnan(value) else f"{value:g}, and the limit is {_MAX_VALUE:,}"
        problem = f"{recording.origins[column]}, for {robot.label(column)}, has {what}"
        raise ConfigError(f"{recording.where(frame)}: {problem}. Fix that frame, or cut the motion before it.")
    for start in robot.quats:
        lengths = np.linalg.norm(frames[:, start : start + 4], axis=1)
        for frame in np.flatnonzero(np.abs(lengths - 1) > 0.1)[:1]:
            raise ConfigError(
                f"{recording.where(frame)}: the quaternion that starts in {recording.origins[start]} has a length of "
                f"{lengths[frame]:.3g}, and not 1. A frame needs the base's position, its quaternion, and the joints."
            )


def _require_joints_in_range(recording: Recording, robot: Skeleton) -> None:
    (low, high), frames = robot.ranges(), recording.frames
    excess = np.maximum(low - frames, frames - high).clip(min=0)
    excess[:, robot.slides] /= robot.size / 2  # as the angle by which a limb would move as far
    is_far = (excess > _MAX_EXCESS) | ((excess > _MAX_USUAL_EXCESS) & (np.median(excess, axis=0) > _MAX_USUAL_EXCESS))
    for frame, column in np.argwhere(is_far)[:1]:
        if excess.max() > np.pi and is_far.mean(axis=0).max() > 0.1:
            advice = "If the angles are in degrees, convert them to radians"
        else:
            advice = "Check the joints' order and signs, and that the motion is for this robot"
        raise ConfigError(
            f"{recording.where(frame)}: {robot.label(column)} is at {frames[frame, column]:.4g}, and its range is "
            f"{low[column]:.3g} to {high[column]:.3g} {'m' if column in robot.slides else 'rad'}. It is far outside "
            f"that in {is_far[:, column].sum():,} of {len(frames):,} frames. {advice}."
        )


def _require_metres(recording: Recording, frames: np.ndarray, robot: Skeleton) -> None:
    if (speed := np.median(base_speeds(frames, 1 / recording.fps))) > MAX_BASE_SPEED:
        raise ConfigError(
            f"In {recording.path}, the base moves at {speed:.3g} m/s or more for half of the time. Use metres, and "
            f"check that it has {recording.fps:g} frames a second."
        )


def _require_z_up(recording: Recording, frames: np.ndarray, robot: Skeleton) -> None:
    """With y up, a robot seems to lie at about the ground's height. Turned upright, it rests on the ground better."""
    w, x, y, z = frames[:, 3:7].T
    turned = np.c_[frames[:, [0, 2, 1]] * [1, -1, 1], np.c_[w - x, x + w, y - z, z + y] / np.sqrt(2), frames[:, 7:]]
    if _up(turned, robot)[:, 2].mean() > 0.7 and _mean_gap(turned, robot) < min(_NEAR, _mean_gap(frames, robot)):
        raise ConfigError(f"In {recording.path}, the robot stands along y. Export the motion with z up.")


def _require_quat_order(recording: Recording, frames: np.ndarray, robot: Skeleton) -> None:
    """The wrong order tilts a robot by an angle that depends on its heading, so the two orders are compared."""
    if recording.quat_evidence == "bodies":
        return
    order = recording.quat_order
    other: QuatOrder = "wxyz" if order == "xyzw" else "xyzw"
    swapped = _in_order(recording, other)
    own_up, other_up = _up(frames, robot)[:, 2], _up(swapped, robot)[:, 2].mean()
    is_tipped = other_up > max(0.85, own_up.mean() + 0.1)
    frame = int(np.argmax(own_up <= own_up.mean() + 1e-9))
    tilt = np.degrees(np.arccos(own_up[frame].clip(-1, 1)))
    state = "upside down" if tilt > 120 else f"tilted by {tilt:.0f} degrees"
    problem = f"{recording.where(frame)}: with its quaternion in the order {', '.join(order)}, the robot is {state}"
    if recording.quat_evidence == "user":  # a handstand is tipped over too, but on the ground
        if is_tipped and _mean_gap(swapped, robot) < _NEAR and _mean_gap(frames, robot) > 2 * _NEAR:
            raise ConfigError(
                f"{problem}, and does not rest on the ground. With {', '.join(other)} it stands on it. Set "
                f"task.motion_quat_order={other}."
            )
        return
    change = "correct what it states" if recording.quat_evidence == "file" else f"set task.motion_quat_order={other}"
    advice = (
        f"If the file has {', '.join(other)}, {change}. If the motion is meant so, set task.motion_quat_order={order}."
    )
    if is_tipped or own_up.mean() < -0.5:
        raise ConfigError(f"{problem}. {advice}")
    could_be = other_up > own_up.mean() - 0.1
    if could_be and (slides := _slides_more(_least_movement(frames, robot), swapped, recording.fps, robot)):
        raise ConfigError(
            f"In {recording.path}, the feet slide at {slides[0]:.2f} m/s with the quaternion in the order "
            f"{', '.join(order)}, and at {slides[1]:.2f} m/s with {', '.join(other)}. {advice}"
        )


def _require_on_the_ground(recording: Recording, frames: np.ndarray, robot: Skeleton) -> None:
    """A motion may have its ground at zero, or where the scene has it."""
    samples, far = _sampled(np.arange(len(frames))), _FAR * robot.size
    lowest, ground = robot.lowest_points(frames[samples]), robot.ground_under(frames[samples])
    advice = "Use metres, with z up and the ground at zero, and check that the motion is for this robot."
    if min(abs(gap := ground_gap(lowest)), abs(gap - ground[0])) > far:
        raise ConfigError(
            f"In {recording.path}, the robot is {abs(gap):.2f} m {'above' if gap > 0 else 'under'} the ground. Its "
            f"base is at a height of about {np.median(frames[:, 2]):.3g}, and stands at {robot.standing[2]:.3g} m. "
            f"{advice}"
        )
    heights, rise = lowest - gap, ground - ground[0]
    depths = np.minimum(rise - rise.max(), 0) - heights
    if depths.max() > far:
        where = recording.where(samples[depths.argmax()])
        raise ConfigError(f"{where}: the robot is {depths.max():.2f} m under the ground. {advice}")
    is_aloft = heights - np.maximum(rise, 0) > far
    for first, after in np.flatnonzero(np.diff(np.r_[0, is_aloft, 0])).reshape(-1, 2):
        seconds, height = (samples[after - 1] - samples[first]) / recording.fps, heights[first:after].max()
        if seconds > _MAX_FLIGHT or height > 10 * robot.size:
            raise ConfigError(
                f"{recording.where(samples[first])}: the robot is up to {height:.2f} m above the ground, for "
                f"{seconds:.1f} s at {recording.fps:g} frames a second, which is no jump. {advice}"
            )


def _require_feet_to_hold(recording: Recording, frames: np.ndarray, robot: Skeleton) -> None:
    """Columns that were mixed up make the feet slide, much more than they do once that is undone."""
    swapped = [1, 0, *range(2, frames.shape[1])]
    readings = [(swapped, "the base's x and y swapped", "Give its position and its quaternion in the same axes")]
    if not recording.knows_joint_order:
        for name, order in (isaacs_orders(robot) | sides_swapped(robot)).items():
            advice = "Put the joints in the model's order, or name them in a header or in joint_names"
            readings.append(([*range(7), *7 + order], f"the joints taken to be in {name}", advice))
    own = _least_movement(frames, robot)
    for columns, reading, advice in readings:
        if slides := _slides_more(own, frames[:, columns], recording.fps, robot):
            raise ConfigError(
                f"In {recording.path}, the feet slide at {slides[0]:.2f} m/s, and at {slides[1]:.2f} m/s with "
                f"{reading}. {advice}."
            )


def _in_order(recording: Recording, order: QuatOrder) -> np.ndarray:
    frames = recording.frames.copy()
    frames[:, 3:7] = frames[:, TO_WXYZ[order]] / np.linalg.norm(frames[:, 3:7], axis=1, keepdims=True)
    return frames


def _sampled(rows: np.ndarray) -> np.ndarray:
    return rows[:: len(rows) // _SAMPLES + 1]


def _mean_gap(frames: np.ndarray, robot: Skeleton) -> float:
    """How far the robot is above or under the height zero, in robot sizes."""
    return float(np.abs(robot.lowest_points(_sampled(frames))).mean() / robot.size)


def _up(frames: np.ndarray, robot: Skeleton) -> np.ndarray:
    """(frames, 3): where the base's own upward axis points."""
    w, axis = frames[:, 3:4], frames[:, 4:7]
    return np.asarray(robot.up + 2 * np.cross(axis, np.cross(axis, robot.up) + w * robot.up))


def _slides_more(movement: float, other: np.ndarray, fps: float, robot: Skeleton) -> tuple[float, float] | None:
    """The speeds at which the feet slide, by that `_least_movement` and in another reading, if that is much slower."""
    own, others = fps * movement, fps * _least_movement(other, robot)
    return (own, others) if own > 2 * others + 0.02 * robot.size else None


def _least_movement(frames: np.ndarray, robot: Skeleton) -> float:
    """From one frame to the next, on average, of whichever of the robot's geoms is slowest at the time."""
    own, firsts = np.isin(robot.model.geom_bodyid, robot.bodies), np.arange(0, len(frames) - 1, len(frames) // 200 + 1)
    (before,), (after,) = (robot.gathered(frames[x], {"geom_xpos": own}) for x in (firsts, firsts + 1))
    return float(np.linalg.norm(after - before, axis=2).min(axis=1).mean())
