"""What it takes to change a motion: filters along its frames, and inverse kinematics for all of them at once."""

import math

import numpy as np
import torch

from unilab.motions.skeleton import Skeleton
from unilab.robots.anatomy import leg_joints
from unilab.robots.rotations import difference

_ROUNDS = 2  # of Gauss-Newton, for changes of a few centimetres
_CHUNK = 4096  # frames


def around(values: np.ndarray, frames: float) -> np.ndarray:
    """From (frames, columns), each frame with so many neighbours on either side, along a third axis."""
    reach = math.ceil(frames)
    return np.lib.stride_tricks.sliding_window_view(np.pad(values, [(reach, reach), (0, 0)], "edge"), 2 * reach + 1, 0)


def smoothed(values: np.ndarray, frames: float) -> np.ndarray:
    """With weights that fall off both ways, exponentially: just as a centre of mass follows its centre of pressure."""
    windows = around(values, 5 * frames)
    weights = np.exp(-np.abs(np.arange(windows.shape[2]) - windows.shape[2] // 2) / frames)
    return np.asarray(windows @ (weights / weights.sum()))


def reaching(
    robot: Skeleton,
    frames: np.ndarray,
    bodies: list[int],
    places: np.ndarray,
    strain: float,
    quats: np.ndarray | None = None,
    freedom: np.ndarray | None = None,
) -> np.ndarray:
    """The `frames`, with their hinges turned to take the `bodies` towards their `places`, and their `quats` if given.

    A turn of 1 rad counts as much as being off by `strain` robot sizes. `freedom`, like `frames`, scales each turn.
    """
    model, frames, chains = robot.model, frames.copy(), [leg_joints(robot.model, body) for body in bodies]
    is_used = np.isin(robot.joints, np.concatenate(chains)) & np.isin(robot.columns, robot.hinges)
    joints, columns = robot.joints[is_used], robot.columns[is_used]
    moves = np.array([np.isin(joints, chain) for chain in chains]).T[..., None]
    free = (np.ones_like(frames) if freedom is None else freedom)[:, columns]
    (low, high), given = robot.ranges()[:, columns], frames[:, columns]
    low, high, lever = np.minimum(low, given), np.maximum(high, given), robot.size / 4  # at which a tilt counts
    picks = {"xpos": bodies, "xquat": bodies, "subtree_com": [robot.base], "cdof": model.jnt_dofadr[joints]}
    for part in [slice(x, x + _CHUNK) for x in range(0, len(frames), _CHUNK)] * _ROUNDS:
        now, turned, centre, axes = robot.gathered(frames[part], picks)
        turns, errors = axes[:, :, None, :3], places[part] - now
        effects = axes[:, :, None, 3:] + np.cross(turns, (now - centre)[:, None])
        if quats is not None:
            tilts = difference(torch.tensor(quats[part]), torch.tensor(turned)).numpy()
            effects = np.concatenate([effects, lever * np.broadcast_to(turns, effects.shape)], axis=3)
            errors = np.concatenate([errors, lever * tilts], axis=2)
        effects = (effects * moves).reshape(len(now), len(joints), -1) * free[part, :, None]
        normal = effects @ effects.mT + (strain * robot.size) ** 2 * np.eye(len(joints))
        changes = np.linalg.solve(normal, effects @ errors.reshape(len(now), -1, 1))[..., 0]
        frames[part, columns] = (frames[part, columns] + free[part] * changes).clip(low[part], high[part])
    return frames
