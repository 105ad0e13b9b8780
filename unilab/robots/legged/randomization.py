"""The domain randomisation that a legged task has by default.

It covers what a model's author had to guess, and what differs from one real robot, floor or day to the next.
"""

import math
from collections.abc import Sequence
from typing import Any

import mujoco
import numpy as np

from unilab.config.env import Randomize
from unilab.robots import anatomy, records
from unilab.robots.motors import Motors
from unilab.robots.names import any_of
from unilab.robots.randomization import drive_randomization

FRICTION = 0.25, 1.25  # from wet tiles to rubber
DAMPING = 0.03, 1.2  # models of one robot differ twentyfold, since some count the drive's damping as the joint's
FITTED = 0.8, 1.25  # of a joint's values that `unilab identify` has measured
PAYLOAD = -0.03, 0.17  # of the robot's mass
DRY_FRICTION = 0.003  # of the weight times the height: the most, for a model that has none


def default_randomization(
    spec: mujoco.MjSpec,
    model: mujoco.MjModel,
    base: int,
    soles: Sequence[mujoco.MjsGeom],
    feet: list[int],
    height: float,
    motors: Motors | None,
) -> list[Randomize]:
    """`spec` has its servos."""
    return [
        *_contacts(soles),
        *drive_randomization(spec, motors),
        *_joints(spec, model, feet, model.body_subtreemass[base] * 9.81 * height),
        *_masses(model, base, feet, height),
    ]


def _contacts(soles: Sequence[mujoco.MjsGeom]) -> list[Randomize]:
    """From a hard floor to the model's own softness, or to a carpet's."""
    floor: dict[str, Any] = {"names": any_of([x.name for x in soles]), "op": "set", "shared": True}
    friction, (hardness, _, depth, *_) = float(soles[0].friction[0]), soles[0].solimp.tolist()
    return [
        Randomize(field="geom_friction", range=(min(FRICTION[0], friction), max(FRICTION[1], friction)), **floor),
        Randomize(field="geom_solimp", columns=(0,), range=(min(hardness, 0.5), 0.9), **floor),
        Randomize(field="geom_solimp", columns=(1,), range=(0.9, 0.97), when="startup", **floor),  # 1 can explode
        Randomize(field="geom_solimp", columns=(2,), range=(1e-3, max(depth, 0.01)), log=True, **floor),
    ]


def _joints(spec: mujoco.MjSpec, model: mujoco.MjModel, feet: list[int], usual_torque: float) -> list[Randomize]:
    """The driven ones: a spring's damping is no guess."""
    fitted, fields = sorted(records.fitted_joints(spec)), ("dof_damping", "dof_armature", "dof_frictionloss")
    entries = [
        Randomize(field=x, names=any_of(fitted), range=FITTED, shared=True, when="startup") for x in fields if fitted
    ]
    if not (joints := [spec.joint(x.target) for x in spec.actuators if x.target not in fitted]):
        return entries
    driven: dict[str, Any] = {"names": any_of([x.name for x in joints]), "shared": True}
    if any(np.any(x.damping) for x in joints):
        entries.append(Randomize(field="dof_damping", range=DAMPING, log=True, **driven))
    if any(x.armature for x in joints):
        entries.append(Randomize(field="dof_armature", range=(0.7, 1.6), when="startup", **driven))
    if any(x.frictionloss for x in joints):
        return [*entries, Randomize(field="dof_frictionloss", range=(0.2, 1.5), when="startup", **driven)]
    walking = anatomy.walking_joints(model, feet)
    driven["names"] = any_of([x.name for x in joints if model.joint(x.name).id in walking] or [joints[0].name])
    most = float(f"{DRY_FRICTION * usual_torque:.2g}")
    return [*entries, Randomize(field="dof_frictionloss", op="add", range=(0, most), when="startup", **driven)]


def _masses(model: mujoco.MjModel, base: int, feet: list[int], height: float) -> list[Randomize]:
    """The trunk is the heaviest body that is no part of a leg. A URDF's root is often a bare frame."""
    is_body = model.body_rootid == base
    for body in sorted(model.jnt_bodyid[list(anatomy.walking_joints(model, feet))]):
        is_body[body] = False
    for body in range(base + 1, model.nbody):
        is_body[body] &= is_body[model.body_parentid[body]]
    trunk = model.body(int(np.argmax(model.body_mass * is_body)))
    low, high = np.maximum(np.multiply(PAYLOAD, model.body_subtreemass[base]), -0.3 * trunk.mass[0])
    shift, added = round(0.03 * math.sqrt(height), 4), (float(f"{low:.2g}"), float(f"{high:.2g}"))
    return [
        Randomize(field="body_mass", range=(0.9, 1.1), when="startup"),
        Randomize(field="body_mass", names=any_of([trunk.name]), op="add", range=added, when="startup"),
        Randomize(field="body_ipos", names=any_of([trunk.name]), op="add", range=(-shift, shift), when="startup"),
    ]
