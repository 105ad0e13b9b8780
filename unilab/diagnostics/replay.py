"""Reruns a dump in plain MuJoCo, in double precision, and finds where it first went wrong."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import mujoco
import numpy as np

from unilab.backends.base import MAX_STATE
from unilab.common.mjmodel import BLOW_UPS, geom_label
from unilab.env.faults.dump import Dump

_RUNAWAY = 100.0  # m/s or rad/s: a blow-up starts where speeds pass this and never come back
_FORCES = {
    "qfrc_applied": "the applied force",
    "qfrc_actuator": "its actuator's force",
    "qfrc_passive": "its spring and damper",
    "qfrc_bias": "its own speed",
    "qfrc_constraint": "a constraint",
}


@dataclass
class Moment:
    """Just after a substep, counted from 1. Substep 0 is the state that the step began with."""

    step: int
    substep: int
    qpos: np.ndarray
    speed: float
    failed: bool
    cause: str
    joint: str | None = None
    contact: list[str] | None = None


def replay(dump: Dump) -> tuple[dict[str, Any], list[dict[str, np.ndarray]]]:
    """The findings, and a pose for each substep that is fit to draw."""
    moments, poses = [], []
    for moment, row in _rerun(dump):
        moments.append(moment)
        if moment.failed:
            break
        poses.append({"qpos": moment.qpos} | {name: dump.rows[name][row] for name in ("mocap_pos", "mocap_quat")})
    fails, fault = bool(moments) and moments[-1].failed, dump.fault
    onset = len(moments) - 1
    while fails and onset and moments[onset - 1].speed > _RUNAWAY:
        onset -= 1
    first: dict[str, Any] | None = None
    if fault.source != "physics" and not (fails and moments[onset].step <= fault.step):
        fails, what = False, f"{fault.source} term {fault.term!r}" if fault.term else fault.source
        first = dict.fromkeys(("substep", "joint", "contact")) | {"step": fault.step, "term": fault.term}
        first["cause"] = f"the {what} was not finite, although the physics was sound"
        if fault.source == "ctrl" and (bad := np.argwhere(~np.isfinite(dump.rows["ctrl"]))).size:
            first["joint"] = _driven(dump.model, bad[0, 1])
    elif fails:
        first = {key: getattr(moments[onset], key) for key in ("step", "substep", "joint", "contact", "cause")}
        first["term"] = None
    steps = dump.rows["step"].tolist()
    found = {"recorded_steps": steps[:1] + steps[-1:], "c_engine_fails": fails, "first_wrong": first}
    return vars(fault) | found, poses


def _rerun(dump: Dump) -> Iterator[tuple[Moment, int]]:
    """Each row starts from its recorded state, which shows what the task wrote and keeps rounding from adding up."""
    model = copy.copy(dump.model)
    model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_AUTORESET
    data, previous, substep = mujoco.MjData(model), None, 0
    for row, step in enumerate(dump.rows["step"].tolist()):
        for name in dump.rows.keys() - {"step", "time"}:
            getattr(data, name)[:] = dump.rows[name][row]
        data.time, data.ctrl[:] = dump.rows["time"][row], np.nan_to_num(data.ctrl, nan=0, posinf=0, neginf=0)
        substep, previous = substep if step == previous else 0, step
        yield _as_written(model, data, step, substep), row
        for _ in range(dump.fault.substeps):
            substep += 1
            try:
                mujoco.mj_step(model, data)
            except mujoco.FatalError as error:
                yield Moment(step, substep, data.qpos.copy(), np.inf, True, f"MuJoCo gave up: {error}"), row
            yield _as_stepped(model, data, step, substep), row


def _as_written(model: mujoco.MjModel, data: mujoco.MjData, step: int, substep: int) -> Moment:
    moment = Moment(step, substep, data.qpos.copy(), _size(data.qvel).max(initial=0), False, "")
    for name in ("qpos", "qvel", "act", "ctrl", "qfrc_applied", "xfrc_applied", "mocap_pos"):
        values = getattr(data, name).ravel()
        moment.failed = bool(_size(values).max(initial=0) >= MAX_STATE)
        if moment.failed or (name == "qvel" and values.size):
            index = int(_size(values).argmax())
            moment.cause = (
                f"{name}[{index}] was set to {values[index]:.3g}, by the task or its caller and not by the physics"
            )
            moment.joint = _owner(model, name, index)
        if moment.failed:
            break
    return moment


def _as_stepped(model: mujoco.MjModel, data: mujoco.MjData, step: int, substep: int) -> Moment:
    speeds = _size(data.qvel)
    failed = data.warning.number[BLOW_UPS].any() or _size(np.r_[data.qpos, data.qvel]).max(initial=0) >= MAX_STATE
    dof = int(speeds.argmax())
    force = max(_FORCES, key=lambda name: _size(getattr(data, name))[dof])
    cause = f"its speed reached {data.qvel[dof]:.3g}, with {_FORCES[force]} as the largest force on it"
    moment = Moment(step, substep, data.qpos.copy(), speeds[dof], bool(failed), cause, _owner(model, "qvel", dof))
    if force == "qfrc_constraint" and data.nefc:
        row = int(_size(data.efc_force).argmax())
        kind = mujoco.mjtConstraint(data.efc_type[row]).name.removeprefix("mjCNSTR_").lower()
        moment.cause += f" ({kind}, of {data.efc_force[row]:.3g})"
        if kind.startswith("contact"):
            geoms = data.contact[data.efc_id[row]].geom
            moment.contact = [geom_label(model, geom) for geom in geoms if geom >= 0]
    return moment


def _owner(model: mujoco.MjModel, field: str, index: int) -> str | None:
    """The joint that an entry of an `MjData` field belongs to."""
    if field == "ctrl":
        return _driven(model, index)
    if field not in ("qpos", "qvel", "qfrc_applied"):
        return None
    starts = model.jnt_qposadr if field == "qpos" else model.jnt_dofadr
    joint = int(np.searchsorted(starts, index, side="right")) - 1
    return str(model.joint(joint).name or f"joint {joint} of {model.body(model.jnt_bodyid[joint]).name or 'a body'}")


def _driven(model: mujoco.MjModel, control: int) -> str | None:
    actuator = int(np.searchsorted(model.actuator_ctrladr, control, side="right")) - 1
    on_joint = model.actuator_trntype[actuator] == mujoco.mjtTrn.mjTRN_JOINT
    return _owner(model, "qvel", model.jnt_dofadr[model.actuator_trnid[actuator, 0]]) if on_joint else None


def _size(values: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(values), np.inf, np.abs(values))
