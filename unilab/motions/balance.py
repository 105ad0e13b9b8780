"""Makes a biped's motion one that it can stand on. A retargeted one has a person's hips and knees, and feet that hover.

To follow a path, a centre of mass needs its centre of pressure at a certain point. Where that lies outside the feet
that are down, the body is shifted, ahead of time, by as much as brings it back (Kajita et al., 2003).
"""

import math

import numpy as np

from unilab.motions.editing import around, reaching, smoothed
from unilab.motions.motion import Motion
from unilab.motions.skeleton import Skeleton
from unilab.robots.anatomy import leg_joints
from unilab.robots.legged.sensors import soles_of

# In robot sizes.
_SOLE = 0.02  # from a sole's middle, within which pressure may lie
_MOST = 0.16  # that the body is shifted
_LIFTED = 0.025, 0.06  # above the other foot: from where a foot bears less, and where it bears nothing
_SLIDING = 0.25, 0.7  # likewise, for how much further it moves in a second
_SWINGING = 0.12  # at this height, a foot stays in its place by 37%, and goes with the body for the rest
_HOVERING = 0.05  # the most by which a foot is let down, and the body for the knees' sake
_STRAIN = 0.03

_JITTER_SECONDS, _STEP_SECONDS = 0.05, 0.4
_CARRIED = 0.87  # how far the centre of mass moves with the hips, since the feet stay
_LEAST_BEND = 0.4  # rad. A straight knee can neither push nor reach for the ground


def balanced(robot: Skeleton, motion: Motion) -> Motion:
    """The feet keep their paths. Other robots, and legs with linkages or ball joints, keep the motion as it is."""
    model, soles, frames, dt = robot.model, soles_of(robot.model), motion.frames.astype(float), motion.dt
    if len(soles) != 2 or model.neq or len(robot.quats) > 1:
        return motion
    feet, size = model.site_bodyid[soles].tolist(), robot.size
    picks = {"site_xpos": soles, "subtree_com": robot.base, "xpos": feet, "xquat": feet}
    picks |= {"xanchor": slice(None), "xaxis": slice(None)}
    (steps, centre, places, quats, *joints), stand = (robot.gathered(x, picks) for x in (frames, robot.standing[None]))
    flat = stand[0][..., 2] - robot.lowest_points(robot.standing[None])
    lowest = around(steps[..., 2] - flat, _STEP_SECONDS / dt).min(axis=2)
    hovering = smoothed(lowest.clip(-_HOVERING * size, _HOVERING * size), _STEP_SECONDS / dt / 4)
    steps[..., 2] -= hovering
    places[..., 2] -= hovering

    shift = weight_shift(centre, steps, dt, size) / _CARRIED
    lifts = steps[..., 2:] - steps[..., 2:].min(axis=1, keepdims=True)
    places[..., :2] += shift[:, None] * (1 - np.exp(-lifts / (_SWINGING * size)))
    slack = np.max([_bend_knee(robot, frames, x, joints, stand[-2:]) for x in feet], axis=0).clip(max=_HOVERING * size)
    crouch = smoothed(around(slack[:, None], 0.4 * _STEP_SECONDS / dt).max(axis=2), _STEP_SECONDS / dt / 5)
    frames[:, :3] += np.c_[shift, -crouch[:, 0] - hovering.mean(axis=1)]
    return Motion(reaching(robot, frames, feet, places, _STRAIN, quats), dt)


def _bend_knee(
    robot: Skeleton, frames: np.ndarray, foot: int, now: list[np.ndarray], stand: list[np.ndarray]
) -> np.ndarray:
    """In place, the way that it bends when the robot stands. Returns how much shorter that makes the leg.

    `now` and `stand` are all joints' anchors and axes, in the frames and in the standing pose.
    """
    model = robot.model
    joints = leg_joints(model, foot)

    def links(anchors: np.ndarray, axes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each joint, seen along its axis: the lengths from the hip and to the ankle, and the angle between."""
        upper, lower = np.cross(axes, anchors - anchors[:, :1]), np.cross(axes, anchors[:, -1:] - anchors)
        bends = np.arctan2((axes * np.cross(upper, lower)).sum(axis=2), (upper * lower).sum(axis=2))
        return np.linalg.norm([upper, lower], axis=3)[:, 0], bends

    lengths, (standing,) = links(*(x[:, joints] for x in stand))
    knee = int(lengths.min(axis=0).argmax())
    column, way = model.jnt_qposadr[joints[knee]] - robot.qpos.start, np.sign(standing[knee])
    if column not in robot.hinges:
        return np.zeros(len(frames))
    least = min(_LEAST_BEND, abs(standing[knee]))
    bend = (way * links(*(x[:, joints] for x in now))[1][:, knee]).clip(max=least)
    bend[bend < -math.pi / 2] = least  # folded right up
    frames[:, column] += way * (least - bend)
    return np.asarray(lengths[:, knee].sum() * (np.cos(bend / 2) - math.cos(least / 2)))


def weight_shift(centre: np.ndarray, feet: np.ndarray, dt: float, size: float) -> np.ndarray:
    """(frames, 2), for the paths of the centre of mass, (frames, 3), and of both soles, (frames, 2, 3)."""
    falling = math.sqrt(max(centre[:, 2].mean(), 0.1 * size) / 9.81)  # the time constant of an inverted pendulum
    path, steps = smoothed(centre[:, :2], _JITTER_SECONDS / dt), smoothed(feet.reshape(-1, 6), _JITTER_SECONDS / dt)
    pressure = path - falling**2 * np.gradient(np.gradient(path, dt, axis=0), dt, axis=0)
    speeds = np.linalg.norm(np.gradient(steps, dt, axis=0).reshape(-1, 2, 3), axis=2)
    bears = _fading(feet[..., 2] / size, _LIFTED) * _fading(speeds / size, _SLIDING) + 1e-6
    bears /= bears.sum(axis=1, keepdims=True).clip(max=1)
    first, span = feet[:, 0, :2], feet[:, 1, :2] - feet[:, 0, :2]
    along = ((pressure - first) * span).sum(axis=1) / (span**2).sum(axis=1).clip(min=1e-9)
    gap = first + along.clip(1 - bears[:, 0], bears[:, 1])[:, None] * span - pressure
    return _at_most(smoothed(gap - _at_most(gap, _SOLE * size), falling / dt), _MOST * size)


def _fading(values: np.ndarray, ends: tuple[float, float]) -> np.ndarray:
    """From 1 to 0, by how far each foot's value is above the other's."""
    return np.asarray(np.interp(values - values.min(axis=1, keepdims=True), ends, (1, 0)))


def _at_most(vectors: np.ndarray, length: float) -> np.ndarray:
    return np.asarray(vectors * length / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=length))
