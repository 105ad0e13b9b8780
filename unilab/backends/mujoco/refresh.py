"""Splits the C engine's work between two batches: one that steps, and one that only brings readings up to date.

Each gets a copy of the model with what it does not need switched off, since the engine has no calls for less.
"""

import copy
from collections.abc import Collection

import mujoco
import numpy as np
from mujoco.batch import Batch

from unilab.backends.base import DYNAMIC_FIELDS
from unilab.common.mjmodel import colliders, needs_full_refresh, refreshed_sensors

_VEL = int(mujoco.mjtStage.mjSTAGE_VEL)
_NOT_KINEMATICS = sum(
    int(getattr(mujoco.mjtDisableBit, f"mjDSBL_{name}"))
    for name in ("CONSTRAINT", "CONTACT", "ACTUATION", "SPRING", "DAMPER", "GRAVITY")
)
_DYNAMICS_ONLY = ("actuator_", "dof_", "pair_", "bvh_", "geom_friction", "body_invweight0")
_SENSORS_OF_ANY_GEOM = [int(mujoco.mjtSensor.mjSENS_RANGEFINDER), int(mujoco.mjtSensor.mjSENS_TACTILE)]
_WRAPS_AROUND_A_GEOM = [int(mujoco.mjtWrap.mjWRAP_SPHERE), int(mujoco.mjtWrap.mjWRAP_CYLINDER)]


def model_for_stepping(model: mujoco.MjModel) -> mujoco.MjModel:
    """It skips, in every substep, the sensors that a refresh would only overwrite."""
    model = _without_posing_visuals(model)
    if not model.nhistory:  # a delayed sensor needs every reading
        model.sensor_needstage[refreshed_sensors(model)] = mujoco.mjtStage.mjSTAGE_NONE
    return model


def _without_posing_visuals(model: mujoco.MjModel) -> mujoco.MjModel:
    """A copy in which geoms that nothing depends on just take their body's pose. They are most of a real robot's."""
    model = copy.copy(model)
    if needs_full_refresh(model) or np.isin(model.sensor_type, _SENSORS_OF_ANY_GEOM).any():
        return model
    is_used = colliders(model) | model.geom_fluid.any(axis=1)
    is_used[model.sensor_objid[model.sensor_objtype == mujoco.mjtObj.mjOBJ_GEOM]] = True
    is_used[model.sensor_refid[model.sensor_reftype == mujoco.mjtObj.mjOBJ_GEOM]] = True
    is_used[model.wrap_objid[np.isin(model.wrap_type, _WRAPS_AROUND_A_GEOM)]] = True
    model.geom_sameframe[~is_used] = mujoco.mjtSameFrame.mjSAMEFRAME_BODY
    return model


class Refresher:
    """Computes poses, velocities and their sensors from the state of the batch that steps.

    Attributes:
        fields: The engine's arrays, by name.
    """

    def __init__(self, stepping: Batch, model: mujoco.MjModel, fields: Collection[str]) -> None:
        self._stepping = self._batch = stepping
        needs_more = any(x in DYNAMIC_FIELDS for x in fields) or ("sensordata" in fields and needs_full_refresh(model))
        self._only_kinematics = not needs_more
        if not stepping.persistent:  # else some of the state is in that batch alone
            model = copy.copy(model) if any(x.startswith("geom_") for x in fields) else _without_posing_visuals(model)
            model.opt.disableflags |= _NOT_KINEMATICS if self._only_kinematics else 0
            self._batch = Batch(model, stepping.nsim, stepping.nthread)
        self.fields: dict[str, np.ndarray] = {name: self._batch.bind(name) for name in fields}

    def take_param(self, name: str, values: np.ndarray, ids: np.ndarray | slice) -> None:
        if self._batch is not self._stepping and not (self._only_kinematics and name.startswith(_DYNAMICS_ONLY)):
            self._batch.expand(name)[ids] = values[ids]

    def refresh(self, ids: np.ndarray | slice) -> None:
        if self._batch is not self._stepping:
            self._batch.state[ids] = self._stepping.state[ids]
        self._batch.forward(None if isinstance(ids, slice) else ids, stage=_VEL)
