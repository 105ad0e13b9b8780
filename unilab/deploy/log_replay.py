"""Replays stretches of logs on variants of a model whose base is fixed, and that touches nothing."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import mujoco
import numpy as np
from mujoco import rollout

from unilab.common.cores import usable_cores
from unilab.deploy.logs import Log
from unilab.robots.drives import drives, holding_controls

KINDS = ("kp", "kd", "damping", "frictionloss", "armature")
MAX_DELAY = 0.2
STICKING = 0.999  # the impedance of dry friction that sticks
_SLOPE_SECONDS = 0.04  # either way, over which a stretch's first velocity is measured
_MAX_ERROR = 1.0  # rad: a variant that blows up is merely bad


class Variant(NamedTuple):
    values: np.ndarray
    """(kinds, joints)."""
    delay: float
    sticks: bool = False
    """Dry friction holds a joint still. MuJoCo's usual kind lets it creep."""


class Stretch(NamedTuple):
    log: Log
    rows: slice


class Replay:
    """The logged `joints` have plain servos in `model`. The others hold `qpos`, if they can."""

    def __init__(self, model: mujoco.MjModel, qpos: np.ndarray, stretches: Sequence[Stretch]) -> None:
        joints, found = [model.joint(x).id for x in stretches[0].log.joints], drives(model)
        self._model, self._dt, self.stretches = copy.copy(model), model.opt.timestep, stretches
        self._dofs, self._positions = model.jnt_dofadr[joints], model.jnt_qposadr[joints]
        self._impedances = model.dof_solimp[self._dofs, :2]
        self._actuators = [found[x].actuator for x in joints]
        self._controls, self._rest = model.actuator_ctrladr[self._actuators], holding_controls(model, qpos)
        self._datas = [mujoco.MjData(model) for _ in range(usable_cores())]
        self._steps = max(int(np.ptp(log.time[rows]) / self._dt) for log, rows in stretches) + 2
        self._starts = np.array([self._start(x, qpos) for x in stretches])
        self._ticks = np.arange(-int(MAX_DELAY / self._dt) - 2, self._steps)
        moments = [(log, log.time[rows.start] + (self._ticks + 0.01) * self._dt) for log, rows in stretches]
        self._targets = np.array([log.targets[(log.time.searchsorted(x) - 1).clip(0)] for log, x in moments])

    def positions(self, variant: Variant) -> list[np.ndarray]:
        """For each stretch, at the logged times."""
        model, controls = self._model, np.tile(self._rest, (len(self.stretches), self._steps, 1))
        kp, kd, *passive = variant.values
        model.actuator_gainprm[self._actuators, 0], model.actuator_biasprm[self._actuators, 1:3] = kp, -np.c_[kp, kd]
        model.dof_damping[self._dofs], model.dof_frictionloss[self._dofs], model.dof_armature[self._dofs] = passive
        model.dof_solimp[self._dofs, :2] = STICKING if variant.sticks else self._impedances
        mujoco.mj_setConst(model, self._datas[0])
        whole, share = divmod(variant.delay / self._dt, 1)  # as MuJoCo interpolates a delayed control
        now = np.arange(self._steps) - self._ticks[0] - int(whole)
        controls[..., self._controls] = (1 - share) * self._targets[:, now] + share * self._targets[:, now - 1]
        states, _ = rollout.rollout(model, self._datas, self._starts, controls)
        paths = np.concatenate([self._starts[:, None], states], axis=1)[..., 1 + self._positions]
        results = []
        for (log, rows), path in zip(self.stretches, paths, strict=True):
            whole_steps, shares = np.divmod((log.time[rows, None] - log.time[rows.start]) / self._dt, 1)
            index = whole_steps[:, 0].astype(int)
            results.append((1 - shares) * path[index] + shares * path[index + 1])
        return results

    def errors(self, variant: Variant, after: float = 0.0) -> np.ndarray:
        """(readings, joints), of all but the first seconds of each stretch. A missing reading has NaN."""
        pairs = zip(self.stretches, self.positions(variant), strict=True)
        errors = [
            (np.nan_to_num(x) - log.positions[rows])[log.time[rows] >= log.time[rows.start] + after]
            for (log, rows), x in pairs
        ]
        return np.concatenate(errors).clip(-_MAX_ERROR, _MAX_ERROR)

    def _start(self, stretch: Stretch, qpos: np.ndarray) -> np.ndarray:
        log, data, kind = stretch.log, self._datas[0], mujoco.mjtState.mjSTATE_FULLPHYSICS
        times = log.time[stretch.rows.start] + _SLOPE_SECONDS * np.arange(-1, 2)
        before, now, after = np.transpose(
            [np.interp(times, log.time[~np.isnan(x)], x[~np.isnan(x)]) for x in log.positions.T]
        )
        mujoco.mj_resetData(self._model, data)
        data.qpos[:] = qpos
        data.qpos[self._positions], data.qvel[self._dofs] = now, (after - before) / (2 * _SLOPE_SECONDS)
        mujoco.mj_getState(self._model, data, state := np.empty(mujoco.mj_stateSize(self._model, kind)), kind)
        return state
