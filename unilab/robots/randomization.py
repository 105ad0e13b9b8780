"""The domain randomisation that any robot's drives have by default."""

import math
from typing import Any

import mujoco

from unilab.config.env import Randomize
from unilab.robots.motors import DAMPING_COLUMN, STIFFNESS_COLUMN, Motors, shortest_delay
from unilab.robots.names import any_of

LATENCY = 0.0, 0.035  # s, from a reading to the motor
KNOWN_LATENCY = 0.5, 1.5  # of one that is given
STRENGTH = 0.8, 1.1  # of all the drives' gains, as a battery runs down


def drive_randomization(spec: mujoco.MjSpec, motors: Motors | None) -> list[Randomize]:
    """The strength and the latency of any robot's servos."""
    for actuator in spec.actuators:
        actuator.name = actuator.name or f"unilab_{actuator.target}"
    return [*_drives(spec), *_latency(spec, motors)]


def _drives(spec: mujoco.MjSpec) -> list[Randomize]:
    """A motor with a top speed keeps its gains in other columns."""
    entries: list[Randomize] = []
    has_top_speed = {x.name: x.gaintype == mujoco.mjtGain.mjGAIN_DCMOTOR for x in spec.actuators}
    for kind in dict.fromkeys(has_top_speed.values()):
        own = [name for name, x in has_top_speed.items() if x == kind]
        names = ".*" if len(own) == len(has_top_speed) else any_of(own)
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
    rest = [Randomize(**entry, op="set", range=LATENCY, names=any_of(unknown))] if unknown else []
    return [Randomize(**entry, range=KNOWN_LATENCY), *rest]
