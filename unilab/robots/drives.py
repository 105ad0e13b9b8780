"""Which actuator of a compiled model drives which joint, and what its control means there."""

from typing import Literal, NamedTuple

import mujoco
import numpy as np

_GAIN, _DYNAMICS, _INPUT = mujoco.mjtGain, mujoco.mjtDyn, mujoco.mjtCtrlInput
Kind = Literal["position", "velocity", "torque", "raw"]


class Drive(NamedTuple):
    """For a position, a velocity or a torque x at the joint, the control is `offset + slope * x`."""

    actuator: int
    gear: float
    """The joint's torque for each unit of the actuator's force."""
    kind: Kind = "raw"
    slope: float = 1.0
    offset: float = 0.0


def mimics(model: mujoco.MjModel) -> dict[int, tuple[int, float, float]]:
    """For each joint that an equality ties to another in a line: (leader, factor, offset), with chains followed up."""
    ties = {}
    for tie in np.flatnonzero((model.eq_type == mujoco.mjtEq.mjEQ_JOINT) & model.eq_active0):
        joint, leader, (offset, factor, *curve) = model.eq_obj1id[tie], model.eq_obj2id[tie], model.eq_data[tie, :5]
        if leader >= 0 and factor and not any(curve):
            offset += model.qpos0[model.jnt_qposadr[joint]] - factor * model.qpos0[model.jnt_qposadr[leader]]
            on_joints = model.actuator_trnid[model.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT, 0]
            if leader not in on_joints and (joint in on_joints or joint < leader):  # an equality has no direction
                joint, leader, factor, offset = leader, joint, 1 / factor, -offset / factor
            ties[int(joint)] = int(leader), float(factor), float(offset)
    for joint in ties:
        for _ in ties:
            leader, factor, offset = ties[joint]
            if leader in ties and ties[leader][0] != joint:
                ties[joint] = ties[leader][0], factor * ties[leader][1], offset + factor * ties[leader][2]
    return ties


def follow_leaders(model: mujoco.MjModel, qpos: np.ndarray, ties: dict[int, tuple[int, float, float]]) -> None:
    """Put each joint that `mimics` has found where its leader takes it."""
    for joint, (leader, factor, offset) in ties.items():
        qpos[model.jnt_qposadr[joint]] = offset + factor * qpos[model.jnt_qposadr[leader]]


def is_switched_on(model: mujoco.MjModel) -> np.ndarray:
    """A mask of the actuators whose groups are not disabled."""
    return np.asarray((model.opt.disableactuator >> model.actuator_group.clip(0, 31)) & 1 == 0)


def can_be_servo(model: mujoco.MjModel, actuator: int) -> bool:
    """True of motors and of position and velocity servos; false of muscles, integrators and the like."""
    passes_on = (_DYNAMICS.mjDYN_NONE, _DYNAMICS.mjDYN_FILTER, _DYNAMICS.mjDYN_FILTEREXACT)
    is_direct = _DYNAMICS(model.actuator_dyntype[actuator]) in passes_on
    return is_direct and _GAIN(model.actuator_gaintype[actuator]) == _GAIN.mjGAIN_FIXED


def drives(model: mujoco.MjModel) -> dict[int, Drive]:
    """By joint, in actuator order. A gripper's fixed tendon counts, if all of its joints follow one."""
    found: dict[int, Drive] = {}
    ties = mimics(model)
    for actuator in np.flatnonzero(is_switched_on(model)).tolist():
        if length := _length(model, actuator, ties):
            joint, drive = length[0], _drive(model, actuator, *length[1:])
            if joint not in found or (drive.kind == "position" != found[joint].kind):
                found[joint] = drive
    return found


def _length(
    model: mujoco.MjModel, actuator: int, ties: dict[int, tuple[int, float, float]]
) -> tuple[int, float, float] | None:
    """(joint, gear, rest), if the actuator's length is `rest + gear * qpos` of one hinge or slide joint."""
    kind, target = mujoco.mjtTrn(model.actuator_trntype[actuator]), int(model.actuator_trnid[actuator, 0])
    gear = float(model.actuator_gear[model.actuator_outadr[actuator], 0])
    if kind in (mujoco.mjtTrn.mjTRN_JOINT, mujoco.mjtTrn.mjTRN_JOINTINPARENT):
        return (target, gear, 0.0) if gear and model.jnt_type[target] >= int(mujoco.mjtJoint.mjJNT_SLIDE) else None
    if kind != mujoco.mjtTrn.mjTRN_TENDON:
        return None
    wraps = model.tendon_adr[target] + np.arange(model.tendon_num[target])
    if (model.wrap_type[wraps] != mujoco.mjtWrap.mjWRAP_JOINT).any():
        return None
    leaders, factors, offsets = np.transpose([ties.get(x, (x, 1, 0)) for x in model.wrap_objid[wraps].tolist()])
    weights = gear * model.wrap_prm[wraps]
    is_one = len(set(leaders)) == 1 and weights @ factors
    return (int(leaders[0]), float(weights @ factors), float(weights @ offsets)) if is_one else None


def _drive(model: mujoco.MjModel, actuator: int, gear: float, rest: float) -> Drive:
    gain_type, inputs = _GAIN(model.actuator_gaintype[actuator]), model.actuator_ctrlspec[actuator]
    if gain_type in (_GAIN.mjGAIN_PID, _GAIN.mjGAIN_DCMOTOR):  # its first control is the first input that it takes
        for flag, drive in {
            _INPUT.mjINPUT_POS: Drive(actuator, gear, "position", gear, rest),
            _INPUT.mjINPUT_VEL: Drive(actuator, gear, "velocity", gear),
            _INPUT.mjINPUT_FF: Drive(actuator, gear, "torque", 1 / gear),
        }.items():
            if inputs & int(flag):
                return drive
    gain = float(model.actuator_gainprm[actuator, 0])
    if not can_be_servo(model, actuator) or not gain:
        return Drive(actuator, gear)
    is_affine = model.actuator_biastype[actuator] == mujoco.mjtBias.mjBIAS_AFFINE
    constant, stiffness, damping = (model.actuator_biasprm[actuator, :3] * is_affine / -gain).tolist()
    if stiffness:
        return Drive(actuator, gear, "position", stiffness * gear, constant + stiffness * rest)
    if damping:
        return Drive(actuator, gear, "velocity", damping * gear, constant)
    return Drive(actuator, gear, "torque", 1 / (gain * gear), constant)


def holding_controls(model: mujoco.MjModel, qpos: np.ndarray) -> np.ndarray:
    """Those with which every position servo aims at `qpos`, and other actuators rest."""
    controls = np.zeros(model.nu)
    for joint, drive in drives(model).items():
        if drive.kind == "position":
            controls[model.actuator_ctrladr[drive.actuator]] = (
                drive.offset + drive.slope * qpos[model.jnt_qposadr[joint]]
            )
    return controls
