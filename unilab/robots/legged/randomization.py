"""The domain randomisation that a legged task has by default.

It covers what a model's author had to guess, and what differs from one real robot, floor or day to the next.
"""

import math
import re
from collections.abc import Sequence
from typing import Any

import mujoco
import numpy as np

from unilab.config.env import Randomize
from unilab.robots import anatomy, records
from unilab.robots.motors import DAMPING_COLUMN, STIFFNESS_COLUMN, Motors, shortest_delay

FRICTION = 0.25, 1.25  # from wet tiles to rubber
LATENCY = 0.0, 0.035  # s, from a reading to the motor
KNOWN_LATENCY = 0.5, 1.5  # of one that is given
STRENGTH = 0.8, 1.1  # of all the drives' gains, as a battery runs down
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


def drive_randomization(spec: mujoco.MjSpec, motors: Motors | None) -> list[Randomize]:
    """The strength and the latency of any robot's servos."""
    for actuator in spec.actuators:
        actuator.name = actuator.name or f"unilab_{actuator.target}"
    return [*_drives(spec), *_latency(spec, motors)]


def _contacts(soles: Sequence[mujoco.MjsGeom]) -> list[Randomize]:
    """From a hard floor to the model's own softness, or to a carpet's."""
    floor: dict[str, Any] = {"names": _any_of([x.name for x in soles]), "op": "set", "shared": True}
    friction, (hardness, _, depth, *_) = float(soles[0].friction[0]), soles[0].solimp.tolist()
    return [
        Randomize(field="geom_friction", range=(min(FRICTION[0], friction), max(FRICTION[1], friction)), **floor),
        Randomize(field="geom_solimp", columns=(0,), range=(min(hardness, 0.5), 0.9), **floor),
        Randomize(field="geom_solimp", columns=(1,), range=(0.9, 0.97), when="startup", **floor),  # 1 can explode
        Randomize(field="geom_solimp", columns=(2,), range=(1e-3, max(depth, 0.01)), log=True, **floor),
    ]


def _drives(spec: mujoco.MjSpec) -> list[Randomize]:
    """A motor with a top speed keeps its gains in other columns."""
    entries: list[Randomize] = []
    has_top_speed = {x.name: x.gaintype == mujoco.mjtGain.mjGAIN_DCMOTOR for x in spec.actuators}
    for kind in dict.fromkeys(has_top_speed.values()):
        own = [name for name, x in has_top_speed.items() if x == kind]
        names = ".*" if len(own) == len(has_top_speed) else _any_of(own)
        kp: dict[str, Any] = {"field": "actuator_gainprm", "columns": (STIFFNESS_COLUMN,) if kind else None}
        kd: dict[str, Any] = kp | {"columns": (DAMPING_COLUMN,)} if kind else {"field": "actuator_biasprm"}
        is_stiff = not kind or any(x.gainprm[STIFFNESS_COLUMN] for x in spec.actuators if x.name in own)
        entries.append(
            Randomize(**kp if is_stiff else kd, names=names, range=STRENGTH, shared=True)
        )  # a wheel has none
        if is_stiff:
            entries.append(Randomize(**kp, names=names, range=(0.9, 1.1), when="startup"))
        if any(x.gainprm[DAMPING_COLUMN] if kind else x.biasprm[2] for x in spec.actuators if x.name in own):
            entries.append(Randomize(**kd, names=names, range=(0.75, 1.2), when="startup"))
    limits = {
        "actuator_forcerange": any(x.forcelimited and x.forcerange.any() for x in spec.actuators),
        "jnt_actfrcrange": any(x.actfrclimited and x.actfrcrange.any() for x in spec.joints),
    }
    worn = [Randomize(field=x, range=(0.8, 1.0), shared=True, when="startup") for x, is_set in limits.items() if is_set]
    return entries + worn


def _latency(spec: mujoco.MjSpec, motors: Motors | None) -> list[Randomize]:
    entry: dict[str, Any] = {"field": "actuator_delay", "shared": True}
    if motors is not None and motors.delay is not None:
        return [Randomize(**entry, range=KNOWN_LATENCY)] if math.isfinite(shortest_delay(motors)) else []
    unknown = [x.name for x in spec.actuators if not x.delay]
    if len(unknown) == len(spec.actuators):
        return [Randomize(**entry, op="set", range=LATENCY)]
    rest = [Randomize(**entry, op="set", range=LATENCY, names=_any_of(unknown))] if unknown else []
    return [Randomize(**entry, range=KNOWN_LATENCY), *rest]


def _joints(spec: mujoco.MjSpec, model: mujoco.MjModel, feet: list[int], usual_torque: float) -> list[Randomize]:
    """The driven ones: a spring's damping is no guess."""
    fitted, fields = sorted(records.fitted_joints(spec)), ("dof_damping", "dof_armature", "dof_frictionloss")
    entries = [
        Randomize(field=x, names=_any_of(fitted), range=FITTED, shared=True, when="startup") for x in fields if fitted
    ]
    if not (joints := [spec.joint(x.target) for x in spec.actuators if x.target not in fitted]):
        return entries
    driven: dict[str, Any] = {"names": _any_of([x.name for x in joints]), "shared": True}
    if any(np.any(x.damping) for x in joints):
        entries.append(Randomize(field="dof_damping", range=DAMPING, log=True, **driven))
    if any(x.armature for x in joints):
        entries.append(Randomize(field="dof_armature", range=(0.7, 1.6), when="startup", **driven))
    if any(x.frictionloss for x in joints):
        return [*entries, Randomize(field="dof_frictionloss", range=(0.2, 1.5), when="startup", **driven)]
    walking = anatomy.walking_joints(model, feet)
    driven["names"] = _any_of([x.name for x in joints if model.joint(x.name).id in walking] or [joints[0].name])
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
        Randomize(field="body_mass", names=_any_of([trunk.name]), op="add", range=added, when="startup"),
        Randomize(field="body_ipos", names=_any_of([trunk.name]), op="add", range=(-shift, shift), when="startup"),
    ]


def _any_of(names: Sequence[str]) -> str:
    return "|".join(map(re.escape, names))
