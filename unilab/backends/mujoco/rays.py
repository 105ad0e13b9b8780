"""Rays on the C engine. `mj_ray` tries every geom of a model, so they are cast in one that has only their targets."""

from collections.abc import Collection

import mujoco
import numpy as np
import torch
from mujoco.batch import Batch

from unilab.backends.base import Backend, RayBundle
from unilab.common.mjmodel import fixed_bodies

_PLACING = {"geom_pos", "geom_quat", "body_pos", "body_quat"}
_SIZING = ("geom_size", "geom_rbound")


class HostRays:
    """
    Attributes:
        distances: As `Backend.rays` gives them.
    """

    def __init__(self, source: Backend, bundle: RayBundle, params: Collection[str], threads: int) -> None:
        model, self._bundle, self._geoms = source.model, bundle, np.flatnonzero(bundle.geoms)
        self._position, self._quat = (source.field(x).numpy()[:, bundle.body] for x in ("xpos", "xquat"))
        # A frame's axes and position, in a row, times these give all its rays in a row: long rows multiply fastest.
        self._origins = np.kron(np.c_[bundle.origins, np.ones(len(bundle.origins))].T, np.eye(3)).copy()
        self._turn, self._directions = _matrices(bundle.quat), np.kron(bundle.directions.T, np.eye(3)).copy()
        scene, data, bodies = _scene_of(model, self._geoms), mujoco.MjData(model), model.geom_bodyid[self._geoms]
        self._offsets = scene.geom_pos.copy(), scene.geom_quat.copy()  # the compiler centres each mesh
        mujoco.mj_kinematics(model, data)
        everything = np.arange(len(self._geoms))
        scene.geom_pos[:], scene.geom_quat[:] = self._placed(
            everything, data.geom_xpos[self._geoms], data.geom_xquat[self._geoms]
        )
        scene.geom_sameframe[:] = mujoco.mjtSameFrame.mjSAMEFRAME_NONE
        self._batch = Batch(scene, source.num_envs, threads)
        self._moves = ~fixed_bodies(model)[bodies]
        self.distances = torch.full((source.num_envs, len(bundle.origins)), -1.0)
        self.follow(source, params)

    def follow(self, source: Backend, params: Collection[str]) -> None:
        """`params` are the model fields that differ by env."""
        self._moving = np.flatnonzero(self._moves | bool(_PLACING.intersection(params)))
        self._poses = [source.field(x).numpy() for x in ("geom_xpos", "geom_xquat") if len(self._moving)]
        self._sizes = {name: source.param(name).numpy() for name in _SIZING if name in params}

    def cast(self, envs: np.ndarray) -> None:
        if not len(self._geoms):
            return
        if self._poses:
            placed = self._placed(self._moving, *(x[np.ix_(envs, self._geoms[self._moving])] for x in self._poses))
            for name, values in zip(("geom_pos", "geom_quat"), placed, strict=True):
                self._batch.expand(name)[np.ix_(envs, self._moving)] = values
        for name, values in self._sizes.items():
            self._batch.expand(name)[envs] = values[np.ix_(envs, self._geoms)]
        bundle, body = self._bundle, _matrices(self._quat[envs])
        position, frame = self._position[envs] + body @ bundle.pos, body @ self._turn
        if bundle.level:
            half_yaw = np.arctan2(frame[:, 1, 0], frame[:, 0, 0])[:, None] / 2
            frame = _matrices(np.cos(half_yaw) * [1, 0, 0, 0] + np.sin(half_yaw) * [0, 0, 0, 1])
        row, shape = np.c_[frame.mT.reshape(-1, 9), position][:, None], (len(envs), *bundle.origins.shape)
        starts, ways = (row @ self._origins).reshape(shape), (row[..., :9] @ self._directions).reshape(shape)
        self.distances.numpy()[envs] = self._batch.ray(starts, ways, ids=envs)[0]

    def _placed(self, which: np.ndarray, position: np.ndarray, quat: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        offset, turn = (x[which] for x in self._offsets)
        w1, v1, w2, v2 = quat[..., :1], quat[..., 1:], turn[..., :1], turn[..., 1:]
        turned = np.concatenate([w1 * w2 - (v1 * v2).sum(-1, keepdims=True), w1 * v2 + w2 * v1 + np.cross(v1, v2)], -1)
        return position + (_matrices(quat) @ offset[..., None])[..., 0], turned


def _matrices(quat: np.ndarray) -> np.ndarray:
    """(..., 3, 3), from (..., 4)."""
    w, x, y, z = np.moveaxis(quat.astype(float), -1, 0) * np.sqrt(2)
    rows = (
        (1 - y * y - z * z, x * y - w * z, x * z + w * y),
        (x * y + w * z, 1 - x * x - z * z, y * z - w * x),
        (x * z - w * y, y * z + w * x, 1 - x * x - y * y),
    )
    return np.moveaxis(np.array(rows), (0, 1), (-2, -1))


def _scene_of(model: mujoco.MjModel, geoms: np.ndarray) -> mujoco.MjModel:
    """Those geoms alone, each at the origin."""
    spec, kinds, fields = mujoco.MjSpec(), mujoco.mjtGeom, []
    for geom in map(model.geom, geoms):
        kind, name, index = kinds(geom.type[0]), f"{geom.type[0]}_{geom.dataid[0]}", geom.dataid[0]
        added = spec.worldbody.add_geom(type=kind, size=geom.size, contype=0, conaffinity=0)
        if kind == kinds.mjGEOM_PLANE:
            added.size[2] = 1
        elif kind in (kinds.mjGEOM_MESH, kinds.mjGEOM_SDF):
            added.type, added.meshname = kinds.mjGEOM_MESH, name
            if not spec.mesh(name):
                corners = model.mesh_vert[model.mesh_vertadr[index] :][: model.mesh_vertnum[index]]
                faces = model.mesh_face[model.mesh_faceadr[index] :][: model.mesh_facenum[index]]
                shell = mujoco.mjtMeshInertia.mjMESH_INERTIA_SHELL  # it need not enclose a volume
                spec.add_mesh(name=name, uservert=corners.ravel(), userface=faces.ravel(), inertia=shell)
        elif kind == kinds.mjGEOM_HFIELD:
            added.hfieldname, field = name, model.hfield(index)
            if not spec.hfield(name):
                fields.append(heights := field.data.ravel())
                spec.add_hfield(name=name, size=field.size, nrow=field.nrow[0], ncol=field.ncol[0], userdata=heights)
    scene = spec.compile()
    scene.hfield_data[:] = np.concatenate([[], *fields])  # as they are, and not scaled to span 0 to 1
    return scene
