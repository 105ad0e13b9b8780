"""A way through the places where a retargeted limb flips, within a frame or two, to another way of reaching a point.

Servos that chase such a flip throw the limb about. It can instead turn over in good time, with its end kept on course.
"""

import numpy as np

from unilab.motions.editing import around, reaching, smoothed
from unilab.motions.motion import Motion
from unilab.motions.skeleton import Skeleton

_FLIP, _SWEPT_ALONG = 25.0, 6.0  # rad/s. Near a flip, a joint that is faster than the second takes part in it
_SECONDS = 0.06  # the time constant with which a flip is spread out
_STRAIN = 0.06


def without_flips(robot: Skeleton, motion: Motion, bodies: list[int]) -> Motion:
    """The `bodies` stay as near as they can to where the motion has them."""
    frames, spread = motion.frames.astype(float), _SECONDS / motion.dt
    angles, shares = frames[:, robot.hinges], np.zeros_like(frames)
    speeds = np.abs(np.diff(angles, axis=0, prepend=angles[:1])) / motion.dt
    if not (speeds > _FLIP).any():
        return motion
    nearby = around(speeds, 3 * spread).max(axis=2)
    takes_part = (nearby > _SWEPT_ALONG) & (nearby > _FLIP).any(axis=1, keepdims=True)
    shares[:, robot.hinges] = smoothed(takes_part, spread / 2)
    frames[:, robot.hinges] += shares[:, robot.hinges] * (smoothed(angles, spread) - angles)
    near = shares.any(axis=1)
    (places,) = robot.gathered(motion.frames[near], {"xpos": bodies})
    frames[near] = reaching(robot, frames[near], bodies, places, _STRAIN, freedom=shares[near])
    return Motion(frames, motion.dt)
