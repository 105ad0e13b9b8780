"""Rays for all envs, from MuJoCo Warp's own ray casting."""

# mypy: disable-error-code="valid-type, index, attr-defined, arg-type, operator, misc"

import copy

import mujoco_warp as mjw
import numpy as np
import torch
import warp as wp
from mujoco_warp._src.math import mul_quat, rot_vec_quat
from mujoco_warp._src.types import vec6

from unilab.backends.base import RayBundle

wp.set_module_options({"enable_backward": False})


@wp.kernel
def _aim(
    xpos: wp.array2d[wp.vec3],
    xquat: wp.array2d[wp.quat],
    body: int,
    pos: wp.vec3,
    quat: wp.quat,
    level: bool,
    origins: wp.array[wp.vec3],
    directions: wp.array[wp.vec3],
    starts: wp.array2d[wp.vec3],
    ways: wp.array2d[wp.vec3],
) -> None:
    world, ray = wp.tid()
    frame = mul_quat(xquat[world, body], quat)  # as MuJoCo has them: w, x, y, z
    if level:
        ahead = rot_vec_quat(wp.vec3(1.0, 0.0, 0.0), frame)
        half_yaw = 0.5 * wp.atan2(ahead[1], ahead[0])
        frame = wp.quat(wp.cos(half_yaw), 0.0, 0.0, wp.sin(half_yaw))
    starts[world, ray] = xpos[world, body] + rot_vec_quat(pos, xquat[world, body]) + rot_vec_quat(origins[ray], frame)
    ways[world, ray] = rot_vec_quat(directions[ray], frame)


class WarpRays:
    """Build it on the data's device. `distances` are as `Backend.rays` describes them."""

    def __init__(self, bundle: RayBundle, num_envs: int) -> None:
        shape = num_envs, len(bundle.origins)
        pattern = [wp.array(x, dtype=wp.vec3) for x in (bundle.origins, bundle.directions)]
        self._frame = [bundle.body, wp.vec3(*bundle.pos), wp.quat(*bundle.quat), bundle.level, *pattern]
        self._groups = wp.array(np.where(bundle.geoms, 0, 1), dtype=int)
        self._starts, self._ways, self._normals = (wp.zeros(shape, dtype=wp.vec3) for _ in range(3))
        self._no_body, self._geoms = wp.full(shape[1], -1, dtype=int), wp.zeros(shape, dtype=int)
        self._distances = wp.zeros(shape, dtype=float)
        self.distances: torch.Tensor = wp.to_torch(self._distances)

    def render(self, m: mjw.Model, d: mjw.Data) -> None:
        m = copy.copy(m)
        m.geom_group, first_group = self._groups, vec6(1, 0, 0, 0, 0, 0)
        wp.launch(_aim, self._starts.shape, [d.xpos, d.xquat, *self._frame], [self._starts, self._ways])
        results = self._distances, self._geoms, self._normals
        mjw.rays(m, d, self._starts, self._ways, first_group, True, self._no_body, *results)
