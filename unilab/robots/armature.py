"""Gives a joint that has no armature, the inertia of its motor's rotor, as much as it needs to be stable.

MuJoCo integrates a saturated motor explicitly. On a joint that is too light, one step at full torque overshoots so far
that the next is at full torque the other way, and so on for ever.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Annotated

import mujoco
import numpy as np
from pydantic import Field

from unilab.env.scene import stored_model
from unilab.robots.motors import SpeedLine
from unilab.robots.names import PerJoint, per_joint

Inertia = Annotated[float, Field(ge=0, le=1e6)]

STABLE_STEP = 0.005
"""In s: the longest step for which an inferred armature is enough."""
MOST_DAMPING = 1.5  # as damping * step / inertia. It shakes from 2
_LEG_LAG = 0.013  # s: the least inertia over kd, at which a foot rests on hard ground at steps of 10 ms


class Armatures:
    """`model` only serves to measure. It gets each armature at once, so that gains are chosen to suit them."""

    def __init__(self, model: mujoco.MjModel, joints: Iterable[str], given: PerJoint | None, asked_by: str) -> None:
        self._model = model
        self._dofs = {name: model.joint(name).dofadr[0] for name in joints}
        chosen = per_joint(given, dict.fromkeys(self._dofs, math.nan), asked_by)
        on_joints = model.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT
        in_actuator = {model.joint(x).name for x in model.actuator_trnid[on_joints & (model.actuator_armature > 0), 0]}
        unset = [name for name, value in chosen.items() if math.isnan(value)]
        self._missing = [x for x in unset if not model.dof_armature[self._dofs[x]] and x not in in_actuator]
        self._set({name: value for name, value in chosen.items() if name not in unset})

    def allow_speed_limits(self, lines: Mapping[str, SpeedLine]) -> None:
        """Near its top speed, a motor acts as a damper."""
        self._raise_to({joint: line.stall / line.speed * STABLE_STEP / MOST_DAMPING for joint, line in lines.items()})

    def allow_gains(self, gains: Mapping[str, tuple[float, float]], torques: Mapping[str, float]) -> None:
        """Each is (kp, kd). A servo with no limit in `torques` never saturates, so its damping only calms it."""
        inertias = {}
        for joint, (kp, kd) in gains.items():
            spring, damper = kp * STABLE_STEP**2, kd * STABLE_STEP
            inertias[joint] = spring - damper if math.isinf(torques[joint]) else max(spring, damper / MOST_DAMPING)
        self._raise_to(inertias)

    def allow_ground(self, gains: Mapping[str, tuple[float, float]]) -> None:
        """The contact solver does not see a servo's damping, so a lighter leg rattles, and its robot slides away."""
        self._raise_to({joint: kd * _LEG_LAG for joint, (_, kd) in gains.items()})

    def write(self, spec: mujoco.MjSpec, prefix: str = "") -> dict[str, float]:
        """Returns every joint's. A stored run that is being rebuilt keeps those that it was trained with."""
        if (stored := stored_model()) is not None:
            self._set(
                {x: stored.joint(prefix + x).armature[0] for x in self._missing if self._is_in(stored, prefix, x)}
            )
        values = {name: float(self._model.dof_armature[dof]) for name, dof in self._dofs.items()}
        for name, value in values.items():
            spec.joint(name).armature = value
        return values

    def inferred(self) -> dict[str, float]:
        values = {name: float(self._model.dof_armature[self._dofs[name]]) for name in self._missing}
        return {name: value for name, value in values.items() if value}

    def _raise_to(self, inertias: Mapping[str, float]) -> None:
        """A joint is lightest with all the others free, so that is the inertia that counts."""
        model, raised = self._model, {}
        for name in inertias.keys() & self._missing:
            dof = self._dofs[name]
            if (lacking := inertias[name] - 1 / model.dof_invweight0[dof] - model.dof_damping[dof] * STABLE_STEP) > 0:
                raised[name] = float(f"{model.dof_armature[dof] + lacking:.2g}")
        self._set(raised)

    def _set(self, values: Mapping[str, float]) -> None:
        if values:
            self._model.dof_armature[[self._dofs[name] for name in values]] = list(values.values())
            mujoco.mj_setConst(self._model, mujoco.MjData(self._model))

    def _is_in(self, stored: mujoco.MjModel, prefix: str, name: str) -> bool:
        """Whether that model has the same joint, and not just one of the same name."""
        joint, own = mujoco.mj_name2id(stored, mujoco.mjtObj.mjOBJ_JOINT, prefix + name), self._model.joint(name)
        return joint >= 0 and np.allclose(
            stored.body_inertia[stored.jnt_bodyid[joint]], self._model.body_inertia[own.bodyid[0]], 1e-4, 0
        )


def describe(inferred: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:g}" for name, value in inferred.items())
