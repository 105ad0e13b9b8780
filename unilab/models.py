"""Questions about a compiled `MjModel` that several packages ask."""

from functools import reduce
from typing import Any

import mujoco
import numpy as np

BLOW_UPS = [int(getattr(mujoco.mjtWarning, f"mjWARN_BAD{name}")) for name in ("QPOS", "QVEL", "QACC", "CTRL")]
"""The warnings that mean divergence. On a huge control the engine would carry on with all of that env's motors off."""


def model_field(model: mujoco.MjModel, name: str) -> Any:
    """`model.body_mass` for "body_mass", `model.opt.gravity` for "opt.gravity"."""
    return reduce(getattr, name.split("."), model)


def colliders(model: mujoco.MjModel) -> np.ndarray:
    """A mask of the geoms that can collide, by `contype` and `conaffinity` or in a <pair>."""
    collides: np.ndarray = (model.geom_contype | model.geom_conaffinity) != 0
    collides[np.r_[model.pair_geom1, model.pair_geom2]] = True
    return collides


def can_collide(model: mujoco.MjModel) -> np.ndarray:
    """A symmetric bool (ngeom, ngeom) matrix of the geoms that `contype` and `conaffinity` pair up."""
    affine = (model.geom_contype[:, None] & model.geom_conaffinity) != 0
    weld = model.body_weldid[model.geom_bodyid]
    pairs: np.ndarray = (affine | affine.T) & (weld[:, None] != weld)
    return pairs


def geom_label(model: mujoco.MjModel, geom: int) -> str:
    return str(model.geom(geom).name or f"geom {geom} of {model.body(model.geom_bodyid[geom]).name or 'a body'}")
