"""Moves a biped's weight over its feet. A retargeted motion has a person's hips, and often cannot be stood on.

To follow a path, a centre of mass needs its centre of pressure at a certain point. Where that lies outside the feet
that are down, the body is shifted, ahead of time, by as much as brings it back (Kajita et al., 2003).
"""

import math

import numpy as np

from unilab.motions.motion import Motion
from unilab.motions.skeleton import Skeleton
from unilab.robots import anatomy
from unilab.robots.legged.sensors import soles_of

# In robot sizes.
_SOLE = 0.02  # from a sole's middle, within which pressure may lie
_MOST = 0.16  # that the body is shifted
_LIFTED = 0.025, 0.06  # above the other foot: from where a foot bears less, and where it bears nothing
_SLIDING = 0.25, 0.7  # likewise, for how much further it moves in a second
_SWINGING = 0.12  # at this height, a foot stays in its place by 37%, and goes with the body for the rest

_JITTER_SECONDS = 0.05
_CARRIED = 0.87  # how far the centre of mass moves with the hips, since the feet stay
_TURN, _STRAIN = 0.3, 0.04  # m that count as much as 1 rad: of a sole's tilt, and of a joint's change


def can_balance(robot: Skeleton) -> bool:
    return len(soles_of(robot.model)) == 2 and not robot.model.neq and len(robot.quats) == 1


def balanced(robot: Skeleton, motion: Motion) -> tuple[Motion, np.ndarray]:
    """The motion with its base shifted and its legs bent to suit, and the `xpos` and then `site_xpos` that it had."""
    model, soles, frames = robot.model, soles_of(robot.model), motion.frames.astype(float)
    chunks = [
        {x: posed[x].copy() for x in ("xpos", "site_xpos", "subtree_com", "cdof")} for posed in robot.posed(frames)
    ]
    posed = {name: np.concatenate([x[name] for x in chunks]) for name in chunks[0]}
    feet, centre = posed["site_xpos"][:, soles], posed["subtree_com"][:, robot.base]
    shift = weight_shift(centre, feet, motion.dt, robot.size) / _CARRIED
    frames[:, :2] += shift
    walking, (low, high) = anatomy.walking_joints(model, model.site_bodyid[soles]), robot.ranges()
    for index, sole in enumerate(soles):
        joints = [x for x in anatomy.leg_joints(model, model.site_bodyid[sole]) if x in walking]
        turns, moves = np.split(posed["cdof"][:, model.jnt_dofadr[joints]], 2, axis=2)
        effects = np.concatenate([moves + np.cross(turns, (feet[:, index] - centre)[:, None]), _TURN * turns], axis=2)
        stays = np.exp(-(feet[:, index, 2:] - feet[..., 2:].min(axis=1)) / (_SWINGING * robot.size))
        normal = effects @ effects.mT + _STRAIN**2 * np.eye(len(joints))
        changes = np.linalg.solve(normal, effects[..., :2] @ (-shift * stays)[..., None])[..., 0]
        columns = model.jnt_qposadr[joints] - robot.qpos.start
        given = frames[:, columns]
        frames[:, columns] = (given + changes).clip(np.minimum(low[columns], given), np.maximum(high[columns], given))
    return Motion(frames, motion.dt), np.concatenate([posed["xpos"], posed["site_xpos"]], axis=1)


def weight_shift(centre: np.ndarray, feet: np.ndarray, dt: float, size: float) -> np.ndarray:
    """(frames, 2), for the paths of the centre of mass, (frames, 3), and of both soles, (frames, 2, 3)."""
    falling = math.sqrt(max(centre[:, 2].mean(), 0.1 * size) / 9.81)  # the time constant of an inverted pendulum
    path, steps = _smoothed(centre[:, :2], _JITTER_SECONDS / dt), _smoothed(feet.reshape(-1, 6), _JITTER_SECONDS / dt)
    pressure = path - falling**2 * np.gradient(np.gradient(path, dt, axis=0), dt, axis=0)
    speeds = np.linalg.norm(np.gradient(steps, dt, axis=0).reshape(-1, 2, 3), axis=2)
    bears = _fading(feet[..., 2] / size, _LIFTED) * _fading(speeds / size, _SLIDING) + 1e-6
    bears /= bears.sum(axis=1, keepdims=True).clip(max=1)
    first, span = feet[:, 0, :2], feet[:, 1, :2] - feet[:, 0, :2]
    along = ((pressure - first) * span).sum(axis=1) / (span**2).sum(axis=1).clip(min=1e-9)
    gap = first + along.clip(1 - bears[:, 0], bears[:, 1])[:, None] * span - pressure
    shift = _smoothed(gap - _at_most(gap, _SOLE * size), falling / dt)
    return _at_most(shift, _MOST * size)


def _fading(values: np.ndarray, ends: tuple[float, float]) -> np.ndarray:
    """From 1 to 0, by how far each foot's value is above the other's."""
    return np.asarray(np.interp(values - values.min(axis=1, keepdims=True), ends, (1, 0)))


def _at_most(vectors: np.ndarray, length: float) -> np.ndarray:
    return np.asarray(vectors * length / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=length))


def _smoothed(values: np.ndarray, frames: float) -> np.ndarray:
    """With weights that fall off both ways, exponentially: just as a centre of mass follows its centre of pressure."""
    reach = math.ceil(5 * frames)
    weights = np.exp(-np.abs(np.arange(-reach, reach + 1)) / frames)
    padded = np.pad(values, [(reach, reach), (0, 0)], "edge")
    return np.stack([np.convolve(x, weights / weights.sum(), "valid") for x in padded.T], axis=1)
