"""Prepares a legged robot's scene for speed: its ground, its colliders and its time step."""

import copy
from collections.abc import Sequence

import mujoco
import numpy as np

from unilab.config.env import Randomize
from unilab.env.randomization.terms import value_range
from unilab.errors import ConfigError
from unilab.robots import time_step
from unilab.robots.anatomy import connected_bodies, is_free
from unilab.robots.ground import EVERYTHING, add_ground, bounds, ground_geoms

CONTROL_PERIOD = 0.02  # s
_DECIMATIONS = (2, 4, 5, 8, 10, 20, 40)


def require_free_to_walk(model: mujoco.MjModel, base: int, disabled: int) -> None:
    """`disabled` has the flags that its file turns off."""
    x, y, z = model.opt.gravity
    if np.hypot(x, y) >= -z:
        raise ConfigError(f"The model's gravity is {model.opt.gravity.tolist()}. To walk, it must point down z.")
    for flag in ("sensor", "contact", "constraint", "actuation", "gravity"):
        if disabled & getattr(mujoco.mjtDisableBit, f"mjDSBL_{flag.upper()}"):
            raise ConfigError(f'The model has <flag {flag}="disable"/>, which walking needs. Remove that.')
    for tie, bodies in connected_bodies(model):
        roots = model.body_rootid[bodies]
        other = roots[roots != base]
        if len(other) == 1 and not is_free(model, other[0]):
            name = model.equality(tie).name or f"number {tie}"
            raise ConfigError(f'The <equality> {name} ties the robot to the world. Give it active="false".')


def has_ground(model: mujoco.MjModel, data: mujoco.MjData, base: int, height: float) -> bool:
    """Whether something fixed is under the robot, or is wide enough to stand on. Smaller things are only obstacles."""
    geoms = ground_geoms(model)
    low, high = bounds(model, data, geoms)
    under = ((low <= data.xpos[base]) & (data.xpos[base] <= high))[:, :2].all(axis=1)
    is_wide = ((high - low)[:, :2] >= 3 * height).all(axis=1)
    return bool((under | is_wide | (model.geom_type[geoms] == mujoco.mjtGeom.mjGEOM_PLANE)).any())


def own_overlap(model: mujoco.MjModel, stand: mujoco.MjData, base: int) -> str | None:
    """Two of the robot's bodies whose colliders are drawn inside each other, as they often are in a URDF."""
    model = copy.copy(model)
    model.opt.disableflags &= ~int(mujoco.mjtDisableBit.mjDSBL_CONTACT)
    data = mujoco.MjData(model)
    data.qpos[:] = stand.qpos
    mujoco.mj_fwdPosition(model, data)
    for bodies in model.geom_bodyid[data.contact.geom[data.contact.dist < -1e-3]]:
        if (model.body_rootid[bodies] == base).all():
            return " and ".join(model.body(body).name for body in bodies)
    return None


def set_colliders(
    spec: mujoco.MjSpec,
    ground: Sequence[mujoco.MjsGeom],
    soles: Sequence[mujoco.MjsGeom],
    others: Sequence[mujoco.MjsGeom],
    collisions: str,
) -> None:
    """`collisions` is as in `LeggedSettings`. With "all", the robot's own colliders meet as they did before."""
    feet_only, meets_itself = collisions == "feet", collisions == "all"
    for geom in ground:
        geom.contype = geom.conaffinity = EVERYTHING
        geom.priority = 0
    for geom in (*soles, *others):
        if not meets_itself or not (geom.contype or geom.conaffinity):
            geom.contype, geom.conaffinity = int(not feet_only or geom in soles), 0
    for geom in soles:
        # With the higher priority, a sole's own friction is the contact's, and so can be randomised.
        geom.priority, geom.condim = max(1, geom.priority), 3 if feet_only else max(3, geom.condim)
    own = {geom.name for geom in (*soles, *others)}
    for pair in list(spec.pairs):
        inside = (pair.geomname1 in own) + (pair.geomname2 in own)
        for geom in soles if inside == 1 and pair.condim > 1 else ():
            if geom.name in (pair.geomname1, pair.geomname2):
                geom.friction[0] = pair.friction[0]  # the masks take this pair's place
        if inside == 1 or (inside and not meets_itself):
            spec.delete(pair)


def on_flat_ground(spec: mujoco.MjSpec) -> mujoco.MjModel:
    """A model for trials, whose only ground is a plane at height zero, where the standing pose has its soles."""
    plane = add_ground(spec, name="unilab_trial_floor", type=mujoco.mjtGeom.mjGEOM_PLANE, size=[0, 0, 0.1])
    model = spec.compile()
    others = np.setdiff1d(ground_geoms(model), [model.geom(plane.name).id])
    model.geom_contype[others] = model.geom_conaffinity[others] = 0
    spec.delete(plane)
    return model


def longest_step(model: mujoco.MjModel, height: float) -> float:
    """With a longer one, closed chains and springs go soft, and a small robot's steps are too coarse."""
    return 0.005 if model.neq or model.jnt_stiffness.any() or height < 0.2 else 0.01


def fewest_substeps(model: mujoco.MjModel, shake: np.ndarray, longest: float, randomize: Sequence[Randomize]) -> int:
    """From the model's one keyframe, with its joints as light and as free as `randomize` can make them."""
    model = copy.copy(model)
    for field in ("dof_damping", "dof_armature"):
        getattr(model, field)[:] = value_range(field, randomize, model)[0].clip(min=0)
    start = mujoco.MjData(model)
    mujoco.mj_setConst(model, start)
    mujoco.mj_resetDataKeyframe(model, start, 0)
    return time_step.fewest_substeps(model, start, shake, CONTROL_PERIOD, _DECIMATIONS, longest)
