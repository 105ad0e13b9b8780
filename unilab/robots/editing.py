"""Small changes to an `MjSpec` that robots and scenes both need."""

import os
from pathlib import Path
from typing import Any

import mujoco
import numpy as np

from unilab.env.scene import compile_model

FREE_JOINT = "unilab_root"


def compile_with_names(spec: mujoco.MjSpec) -> mujoco.MjModel:
    """Sensors, settings and messages all need names."""
    spec.compiler.fusestatic = False  # it would renumber the bodies
    for kind, elements in {"body": spec.bodies, "joint": spec.joints, "geom": spec.geoms}.items():
        taken = {element.name for element in elements}
        for index, element in enumerate(elements):
            name = f"{kind}{index}"
            element.name = element.name or (f"unnamed_{name}" if name in taken else name)
    return compile_model(spec)


def add_free_joint(spec: mujoco.MjSpec, model: mujoco.MjModel, base: int) -> mujoco.MjModel:
    """To a child of the world that has no joint."""
    spec.body(model.body(base).name).add_freejoint(name=FREE_JOINT)
    address = int(model.jnt_qposadr[model.jnt_bodyid > base].min(initial=model.nq))
    for key in spec.keys:
        key.qpos = np.insert(model.key_qpos[key.id], address, np.r_[model.body_pos[base], model.body_quat[base]])
        key.qvel = []
    return compile_model(spec)


def add_marker(body: mujoco.MjsBody, name: str, pos: np.ndarray, quat: np.ndarray) -> mujoco.MjsSite:
    """A hidden site."""
    shape = {"type": mujoco.mjtGeom.mjGEOM_SPHERE, "size": [0.01] * 3, "group": 5}
    return ignore_default_pose(body.add_site(name=name, pos=pos, quat=quat, **shape))


def ignore_default_pose(element: Any) -> Any:
    """Make a new geom's or site's `pos` and `quat` count, over an `euler` or `fromto` in the model's <default>."""
    element.alt.type, element.fromto = mujoco.mjtOrientation.mjORIENTATION_QUAT, [np.nan] * 6
    return element


def move_beside(spec: mujoco.MjSpec, file: Path) -> None:
    """So that it finds its assets once it is written to that file."""
    for key in ("meshdir", "texturedir"):
        setattr(spec, key, os.path.relpath(Path(spec.modelfiledir, getattr(spec, key)), file.resolve().parent))
    spec.modelfiledir = f"{file.resolve().parent}/"
