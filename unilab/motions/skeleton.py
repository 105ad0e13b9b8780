"""`Skeleton`: the part of a scene that a motion moves."""

import copy
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import mujoco
import numpy as np
import torch
from mujoco.batch import Batch

from unilab.common.mjmodel import colliders
from unilab.robots import anatomy
from unilab.robots.rotations import from_rotvec, inverse, multiply, to_rotvec

_FAR = 1e5  # m
_CHUNK = 256  # frames
_POSED = ["xpos", "xquat", "xanchor", "xaxis", "site_xpos", "geom_xpos", "geom_xmat", "subtree_com", "cdof"]
_POSED += ["qfrc_bias", "M"]


class Skeleton:
    """A floating robot. A frame of its motion is its part of `qpos`: the base's position and quaternion, then joints.

    Attributes:
        joints: The ids of all joints but the free one.
        columns, widths: Where each of those begins in a frame, and how many numbers it has.
        hinges, slides: The columns of the joints of each kind.
        quats: The first column of each quaternion.
        qpos, qvel: The robot's columns in the scene's arrays.
        up: The base's own axis that points up when the robot stands.
        data: In the last frame that `pose` was given.
    """

    def __init__(self, model: mujoco.MjModel, base: int, standing_qpos: np.ndarray) -> None:
        self.model, self.base, self.data = model, base, mujoco.MjData(model)
        own = np.flatnonzero(model.body_rootid[model.jnt_bodyid] == base)
        first, after = own[0], own[-1] + 1
        self.qpos = slice(*np.r_[model.jnt_qposadr, model.nq][[first, after]].tolist())
        self.qvel = slice(*np.r_[model.jnt_dofadr, model.nv][[first, after]].tolist())
        self.joints, self.columns = own[1:], model.jnt_qposadr[own[1:]] - self.qpos.start
        self.names = [model.joint(joint).name for joint in self.joints]
        self.bodies = np.flatnonzero(model.body_rootid == base)
        self._solid = np.flatnonzero(colliders(model) & (model.body_rootid[model.geom_bodyid] == base))
        self._scene_qpos = np.array(standing_qpos)
        self.standing = self._scene_qpos[self.qpos]
        self.widths: list[int] = np.diff(np.r_[self.columns, len(self.standing)]).tolist()
        self.hinges = self.columns[model.jnt_type[self.joints] == int(mujoco.mjtJoint.mjJNT_HINGE)]
        self.slides = self.columns[model.jnt_type[self.joints] == int(mujoco.mjtJoint.mjJNT_SLIDE)]
        self.quats = [3, *self.columns[np.equal(self.widths, 4)].tolist()]
        self.pose(self.standing)
        self.up = self.data.xmat[base, 6:].copy()
        self.size = float(np.ptp(self.data.geom_xpos[model.body_rootid[model.geom_bodyid] == base], axis=0).max())

    def in_scene(self, frames: np.ndarray) -> np.ndarray:
        """The scene's whole `qpos` for each frame."""
        qpos = np.tile(self._scene_qpos, (*frames.shape[:-1], 1))
        qpos[..., self.qpos] = frames
        return qpos

    def pose(self, frame: np.ndarray) -> None:
        self.data.qpos[:] = self.in_scene(frame)
        mujoco.mj_kinematics(self.model, self.data)

    def posed(self, frames: np.ndarray, qvel: np.ndarray | None = None) -> Iterator[dict[str, np.ndarray]]:
        """Fields of `MjData`, for some of the frames at a time. Each step of the loop overwrites the last one's."""
        batch, fields = self._batch
        stage = mujoco.mjtStage.mjSTAGE_POS if qvel is None else mujoco.mjtStage.mjSTAGE_VEL
        for start in range(0, len(frames), _CHUNK):
            count = len(chunk := frames[start : start + _CHUNK])
            batch.qpos[:count], batch.qvel[:count] = self.in_scene(chunk), 0 if qvel is None else qvel[start:][:count]
            batch.forward(np.arange(count), stage=stage)
            yield {name: values[:count] for name, values in fields.items()}

    def gathered(self, frames: np.ndarray, picks: Mapping[str, Any]) -> list[np.ndarray]:
        """For each field in `picks`, those of its rows, in all the frames."""
        chunks = [[posed[name][:, rows].copy() for name, rows in picks.items()] for posed in self.posed(frames)]
        return [np.concatenate(x) for x in zip(*chunks, strict=True)]

    @functools.cached_property
    def _batch(self) -> tuple[Batch, dict[str, np.ndarray]]:
        model, bits = copy.copy(self.model), mujoco.mjtDisableBit
        model.opt.disableflags |= bits.mjDSBL_CONTACT | bits.mjDSBL_CONSTRAINT | bits.mjDSBL_SENSOR
        batch = Batch(model, _CHUNK, nthread=1)
        return batch, {name: batch.bind(name) for name in _POSED}

    def lowest_in(self, posed: Mapping[str, np.ndarray]) -> np.ndarray:
        """The height of the lowest of its colliders, in each of the frames that were `posed`."""
        heights, ups = posed["geom_xpos"][..., 2], posed["geom_xmat"].reshape(-1, self.model.ngeom, 9)[..., 6:]
        bounds, lowest = heights - self.model.geom_rbound, np.full(len(heights), np.inf)
        for geom in self._solid[np.argsort(heights[0, self._solid])]:
            if (near := bounds[:, geom] < lowest).any():
                bottoms = heights[near, geom] - anatomy.reaches(self.model, geom, -ups[near, geom])
                lowest[near] = np.minimum(lowest[near], bottoms)
        return lowest

    def lowest_points(self, frames: np.ndarray) -> np.ndarray:
        return np.concatenate([self.lowest_in(posed) for posed in self.posed(frames)])

    def between(self, first: np.ndarray, second: np.ndarray, shares: np.ndarray) -> np.ndarray:
        """Frames that are those `shares` of the way. Rotations take the shortest arc."""
        frames = first + shares[:, None] * (second - first)
        for at in self.quats:
            turns = from_rotvec(torch.tensor(shares[:, None] * _turns(first, second, at)))
            frames[:, at : at + 4] = multiply(torch.tensor(first[:, at : at + 4]), turns).numpy()
        return frames

    def change(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """The scene's whole `qvel` that leads from each of the `first` frames to the `second` in a second."""
        own, qvel = second - first, np.zeros((len(first), self.model.nv))
        for at in self.quats:
            own[:, at + 1 : at + 4] = _turns(first, second, at)
        qvel[:, self.qvel] = np.delete(own, self.quats, axis=1)
        return qvel

    def ground_under(self, frames: np.ndarray) -> np.ndarray:
        """The height of the scene under the base in each frame, or zero where it has nothing."""
        self.pose(np.r_[_FAR, _FAR, self.standing[2:]])  # out of the rays' way
        starts, down = np.c_[frames[:, :2], np.full(len(frames), _FAR)], np.array([0.0, 0.0, -1.0])
        distances = np.array([mujoco.mj_ray(self.model, self.data, x, down, None, True, -1, None) for x in starts])
        return np.where(distances < 0, 0.0, _FAR - distances)

    def ranges(self) -> np.ndarray:
        """(2, frame width): the low and high limit of each column, infinite but for a limited hinge or slide."""
        model, ranges = self.model, np.tile([[-np.inf], [np.inf]], len(self.standing))
        limited = model.jnt_limited[self.joints] & (model.jnt_type[self.joints] >= int(mujoco.mjtJoint.mjJNT_SLIDE))
        ranges[:, self.columns[limited > 0]] = model.jnt_range[self.joints[limited > 0]].T
        return ranges

    def label(self, column: int) -> str:
        if column < 7:
            return f"the base's {'position' if column < 3 else 'quaternion'}"
        return self.names[int(np.searchsorted(self.columns, column, side="right")) - 1]

    def key_bodies(self) -> list[int]:
        """The base, the bodies at which limbs branch off, and three along each limb."""
        model = self.model
        links = [self.base, *(int(body) for body in self.bodies[1:] if model.body_jntnum[body])]
        children = {link: [x for x in links[1:] if model.body_weldid[model.body_parentid[x]] == link] for link in links}
        chosen = {link for link in links if link == self.base or len(children[link]) > 1}
        for limb in [[child] for link in sorted(chosen) for child in children[link]]:
            while len(children[limb[-1]]) == 1:
                limb += children[limb[-1]]
            if not children[limb[-1]] or len(limb) > 3:  # and not a waist
                chosen |= {limb[len(limb) // 4], limb[len(limb) // 2], limb[-1]}
        return sorted(chosen)


def _turns(first: np.ndarray, second: np.ndarray, at: int) -> np.ndarray:
    """Of the quaternions that start in that column, as rotation vectors in the first's frame."""
    before, after = (torch.tensor(x[:, at : at + 4]) for x in (first, second))
    return to_rotvec(multiply(inverse(before), after)).numpy()
