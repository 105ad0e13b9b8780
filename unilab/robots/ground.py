"""A scene's ground: what collides and is fixed to the world."""

import copy
from typing import Any

import mujoco
import numpy as np

from unilab.common.mjmodel import colliders, fixed_bodies
from unilab.robots.editing import ignore_default_pose

FLOOR = "unilab_floor"
EVERYTHING = 2**31 - 1  # as a collision mask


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


def ground_geoms(model: mujoco.MjModel) -> np.ndarray:
    """The ids of the colliders that are fixed to the world."""
    return np.flatnonzero(colliders(model) & fixed_bodies(model)[model.geom_bodyid])


def bounds(model: mujoco.MjModel, data: mujoco.MjData, geoms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The low and high corners of each geom's box in the world, each (n, 3). A plane's means nothing."""
    rotation, box = data.geom_xmat[geoms].reshape(-1, 3, 3), model.geom_aabb[geoms]
    centre = data.geom_xpos[geoms] + np.einsum("gij,gj->gi", rotation, box[:, :3])
    reach = np.einsum("gij,gj->gi", np.abs(rotation), box[:, 3:])
    return centre - reach, centre + reach


def on_a_slope(model: mujoco.MjModel, angle: float) -> mujoco.MjModel:
    """A copy whose only ground is one plane through the origin, which rises along x by `angle` rad."""
    model, data = copy.copy(model), mujoco.MjData(model)
    mujoco.mj_kinematics(model, data)
    plane, *others = ground_geoms(model)
    model.geom_contype[others] = model.geom_conaffinity[others] = 0
    model.geom_matid[others], model.geom_rgba[others, 3], model.geom_size[plane, :2] = -1, 0, 0  # for rays
    model.geom_type[plane], model.geom_dataid[plane], model.geom_rbound[plane] = mujoco.mjtGeom.mjGEOM_PLANE, -1, 0
    model.geom_sameframe[plane], body = 0, data.body(model.geom_bodyid[plane])
    model.geom_pos[plane] = -body.xpos @ body.xmat.reshape(3, 3)
    tilt = np.array([np.cos(angle / 2), 0, -np.sin(angle / 2), 0])
    mujoco.mju_mulQuat(model.geom_quat[plane], body.xquat * [1, -1, -1, -1], tilt)
    model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_MIDPHASE  # its tree of boxes is the old ground's
    return model
