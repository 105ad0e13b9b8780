"""A scene's ground, and its height as a lookup on the device that is the same on every backend."""

import math
from typing import Any

import mujoco
import numpy as np
import torch
from mujoco.batch import Batch
from torch import Tensor

from unilab.common.mjmodel import colliders
from unilab.env.sim import Sim

FLOOR = "unilab_floor"
EVERYTHING = 2**31 - 1  # as a collision mask
_FINEST_CELL = 0.025  # m
_MAX_CELLS = 600_000  # a larger scene gets coarser cells
_PLANE_REACH = 30.0  # m: how much of an endless, sloping plane is mapped


def add_ground(spec: mujoco.MjSpec, **attributes: Any) -> mujoco.MjsGeom:
    """A geom in the world that everything collides with, whatever the robot's <default> says of geoms."""
    plain = {"contype": EVERYTHING, "conaffinity": EVERYTHING, "priority": 0, "group": 0, "margin": 0, "gap": 0}
    looks = {"pos": [0, 0, 0], "quat": [1, 0, 0, 0], "rgba": [0.5, 0.5, 0.5, 1], "material": ""}
    return ignore_default_pose(spec.worldbody.add_geom(**plain | looks | attributes))


def add_floor(spec: mujoco.MjSpec) -> mujoco.MjsGeom:
    """An endless, chequered plane at height zero."""
    spec.add_texture(
        name=FLOOR,
        type=mujoco.mjtTexture.mjTEXTURE_2D,
        builtin=mujoco.mjtBuiltin.mjBUILTIN_CHECKER,
        rgb1=[0.55, 0.6, 0.65],
        rgb2=[0.7, 0.72, 0.75],
        width=64,
        height=64,
    )
    material = spec.add_material(name=FLOOR, texrepeat=[2, 2], texuniform=True)
    material.textures[mujoco.mjtTextureRole.mjTEXROLE_RGB] = FLOOR
    plane = mujoco.mjtGeom.mjGEOM_PLANE
    return add_ground(spec, name=FLOOR, type=plane, size=[0, 0, 0.1], material=FLOOR)


def ignore_default_pose(element: Any) -> Any:
    """Make a new geom's or site's `pos` and `quat` count, over an `euler` or `fromto` in the model's <default>."""
    element.alt.type, element.fromto = mujoco.mjtOrientation.mjORIENTATION_QUAT, [np.nan] * 6
    return element


def ground_geoms(model: mujoco.MjModel) -> np.ndarray:
    """The ids of the colliders that are fixed to the world."""
    mocap = model.body_mocapid[model.body_rootid[model.geom_bodyid]] >= 0
    return np.flatnonzero(colliders(model) & (model.body_weldid[model.geom_bodyid] == 0) & ~mocap)


def bounds(model: mujoco.MjModel, data: mujoco.MjData, geoms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The low and high corners of each geom's box in the world, each (n, 3)."""
    rotation, box = data.geom_xmat[geoms].reshape(-1, 3, 3), model.geom_aabb[geoms]
    box[model.geom_type[geoms] == mujoco.mjtGeom.mjGEOM_PLANE] = [0, 0, 0, _PLANE_REACH, _PLANE_REACH, 0]
    centre = data.geom_xpos[geoms] + np.einsum("gij,gj->gi", rotation, box[:, :3])
    reach = np.einsum("gij,gj->gi", np.abs(rotation), box[:, 3:])
    return centre - reach, centre + reach


class HeightMap:
    """The top of whatever is fixed to the world (planes, heightfields, boxes, meshes), surveyed once with rays."""

    def __init__(self, sim: Sim) -> None:
        model, geoms = sim.model, ground_geoms(sim.model)
        data = mujoco.MjData(model)
        mujoco.mj_kinematics(model, data)
        planes = model.geom_type[geoms] == mujoco.mjtGeom.mjGEOM_PLANE
        uneven = ~planes | (data.geom_xmat[geoms, 8] < 1 - 1e-9)
        self._level = None if uneven.any() else float(data.geom_xpos[geoms, 2].max())
        if self._level is not None:
            return

        lows, highs = bounds(model, data, geoms)
        low, high = lows[uneven].min(axis=0), highs[uneven].max(axis=0)
        self._cell = max(_FINEST_CELL, math.sqrt(np.prod((high - low)[:2]) / _MAX_CELLS))
        corner = low[:2] - 1.5 * self._cell  # the rim is off the geoms, and stands for everything beyond it
        shape = np.ceil((high[:2] - corner) / self._cell).astype(int) + 2
        points = corner + self._cell * np.moveaxis(np.indices(tuple(shape)), 0, -1)
        heights = _survey(model, geoms, points.reshape(-1, 2), highs[:, 2].max() + 1.0)
        self._heights = sim.tensor(np.nan_to_num(heights, nan=np.nanmin(heights)))
        self._corner, self._last, self._columns = sim.tensor(corner), sim.tensor(shape - 1), int(shape[1])

    @property
    def level(self) -> float | None:
        """The ground's one height, or None if it is uneven."""
        return self._level

    def __call__(self, xy: Tensor) -> Tensor:
        """The heights, (...), under the world positions `xy`, (..., 2). Over a void, that of the lowest ground."""
        if self._level is not None:
            return torch.full_like(xy[..., 0], self._level)
        cell = torch.minimum(((xy - self._corner) / self._cell).round_().nan_to_num_().clamp_(min=0), self._last).long()
        return self._heights[cell[..., 0] * self._columns + cell[..., 1]]

    def clearance(self, position: Tensor) -> Tensor:
        """How far the world positions, (..., 3), are above the ground: (...)."""
        return position[..., 2] - (self(position[..., :2]) if self._level is None else self._level)


def _survey(model: mujoco.MjModel, geoms: np.ndarray, points: np.ndarray, top: float) -> np.ndarray:
    """Cast a ray down on `geoms` at each point; NaN where it misses."""
    batch = Batch(model, 1, 1)
    batch.expand("geom_group")[0] = np.isin(np.arange(model.ngeom), geoms)
    batch.expand("geom_rgba")[..., 3] = batch.expand("mat_rgba")[..., 3] = 1  # rays pass through what is invisible
    starts = np.c_[points, np.full(len(points), top)]
    distance = batch.ray(starts, [0, 0, -1], geomgroup=np.arange(mujoco.mjNGROUP) == 1)[0][0]
    return np.where(distance < 0, np.nan, top - distance)
