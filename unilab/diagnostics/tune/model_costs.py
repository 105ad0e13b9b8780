"""What makes a model slow: where its time goes, what can collide, its meshes, and what Warp will not take."""

from collections import Counter
from importlib.util import find_spec
from typing import Any

import mujoco
import numpy as np

from unilab.backends.registry import choose_backend
from unilab.common.mjmodel import can_collide, colliders, geom_label
from unilab.diagnostics.model_task import at_rest
from unilab.errors import ConfigError

COSTLY_HULL = 64  # vertices
_STAGES = {
    "kinematics and inertia": ("POS_KINEMATICS", "POS_INERTIA"),
    "collision detection": ("POS_COLLISION",),
    "building constraints": ("POS_MAKE", "POS_PROJECT"),
    "velocities and actuators": ("VELOCITY", "ACTUATION"),
    "constraint solver": ("CONSTRAINT",),
    "integration": ("ADVANCE",),
}


def describe_costs(model: mujoco.MjModel) -> dict[str, Any]:
    return {
        "time_shares": _time_shares(model),
        "collisions": _collisions(model),
        "costly_meshes": hulls(model),
        "warp_refuses": _warp_refusal(model),
    }


def generated_pairs(model: mujoco.MjModel) -> np.ndarray:
    """(n, 2) geoms: those that the masks pair up, less parents with their children, and less each <exclude>."""
    first, second = np.nonzero(np.triu(can_collide(model)))
    bodies = model.geom_bodyid[[first, second]].astype(np.int64)
    welds = model.body_weldid[bodies]
    parents = model.body_weldid[model.body_parentid[welds]]
    related = ((welds[0] == parents[1]) | (welds[1] == parents[0])) & (welds > 0).all(axis=0)
    related &= not model.opt.disableflags & mujoco.mjtDisableBit.mjDSBL_FILTERPARENT
    excluded = np.isin((bodies.min(axis=0) << 16) + bodies.max(axis=0), model.exclude_signature)
    return np.c_[first, second][~related & ~excluded]


def hulls(model: mujoco.MjModel) -> dict[str, int]:
    """The colliding meshes with many vertices on their convex hulls, largest first."""
    meshes = np.unique(model.geom_dataid[colliders(model) & (model.geom_type == mujoco.mjtGeom.mjGEOM_MESH)])
    sizes = {
        model.mesh(x).name: int(model.mesh_graph[model.mesh_graphadr[x]]) for x in meshes if model.mesh_graphadr[x] >= 0
    }
    return {name: size for name, size in Counter(sizes).most_common() if size > COSTLY_HULL}


def _collisions(model: mujoco.MjModel) -> dict[str, Any]:
    explicit = {tuple(sorted(pair)) for pair in zip(model.pair_geom1.tolist(), model.pair_geom2.tolist(), strict=True)}
    generated = set(map(tuple, generated_pairs(model).tolist())) - explicit
    groups = Counter(" with ".join(sorted(_group(model, geom) for geom in pair)) for pair in generated)
    return {
        "generated_pairs": len(generated),
        "explicit_pairs": len(explicit),
        "generated_by_group": dict(groups.most_common()),
    }


def _group(model: mujoco.MjModel, geom: int) -> str:
    """The robot or object that a geom is part of; for the world's, the geom itself."""
    root = model.body_rootid[model.geom_bodyid[geom]]
    return f"the tree of {model.body(root).name or f'body {root}'}" if root else geom_label(model, geom)


def _time_shares(model: mujoco.MjModel) -> dict[str, float]:
    data = at_rest(model)
    mujoco.mj_step(model, data, min(2000, max(20, round(0.5 / model.opt.timestep))))

    def seconds(*timers: str) -> float:
        return float(sum(data.timer[int(getattr(mujoco.mjtTimer, f"mjTIMER_{name}"))].duration for name in timers))

    shares = {stage: seconds(*timers) / seconds("STEP") for stage, timers in _STAGES.items()}
    return shares | {"other": max(0.0, 1 - sum(shares.values()))}


def _warp_refusal(model: mujoco.MjModel) -> str | None:
    if not find_spec("mujoco_warp"):
        return "Not tried, as mujoco-warp is not installed."
    try:
        choose_backend("mjwarp", "cpu")
        from unilab.backends.mjwarp.limits import upload_model

        upload_model(model)
    except ConfigError as error:
        return str(error)
    return None
