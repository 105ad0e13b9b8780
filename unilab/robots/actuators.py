"""Turns a model's actuators into servos or motors whose controls are in the joint's own units."""

import warnings
from collections.abc import Mapping
from typing import Annotated, Literal

import mujoco
import numpy as np
from pydantic import Field

from unilab.robots.drives import Drive
from unilab.robots.motors import Motors, stall_torque, top_speed
from unilab.robots.names import per_joint

Control = Literal["position", "velocity", "torque"]
Stiffness = Annotated[float, Field(gt=0, le=1e7)]
Damping = Annotated[float, Field(ge=0, le=1e7)]


def is_servo(model: mujoco.MjModel, actuator: int) -> bool:
    gain, bias = model.actuator_gainprm[actuator, 0], model.actuator_biasprm[actuator, 1]
    fixed_gain = model.actuator_gaintype[actuator] == mujoco.mjtGain.mjGAIN_FIXED
    return bool(fixed_gain and model.actuator_biastype[actuator] == mujoco.mjtBias.mjBIAS_AFFINE and gain > 0 > bias)


def torque_range(model: mujoco.MjModel, actuator: int) -> np.ndarray:
    """What the actuator can exert at its joint; infinite if it has no limit."""
    low, high, control = -np.inf, np.inf, model.actuator_ctrladr[actuator]
    plain = model.actuator_biastype[actuator] == mujoco.mjtBias.mjBIAS_NONE
    if plain and model.actuator_ctrllimited[control]:
        low, high = np.sort(model.actuator_ctrlrange[control] * model.actuator_gainprm[actuator, 0])
    if model.actuator_forcelimited[actuator]:
        low, high = np.clip([low, high], *model.actuator_forcerange[actuator])
    return np.sort(np.array([low, high]) * model.actuator_gear[model.actuator_outadr[actuator], 0])


def lever(model: mujoco.MjModel, joint: int, height: float) -> float:
    """How far the joint moves where a hinge would turn 1 rad: for a slide joint, a third of a leg."""
    return height / 3 if model.jnt_type[joint] == mujoco.mjtJoint.mjJNT_SLIDE else 1.0


def main_actuator(model: mujoco.MjModel, actuators: list[int]) -> int:
    """Of one joint's actuators, the position servo if there is one."""
    return next((actuator for actuator in actuators if is_servo(model, actuator)), actuators[0])


def torque_limits(model: mujoco.MjModel, joint: int, actuator: int, gear: float) -> np.ndarray:
    """Low and high, with the joint's own limit, and a DC motor's at a standstill. `gear` is from force to torque."""
    own_gear, gain = model.actuator_gear[model.actuator_outadr[actuator], 0], model.actuator_gainprm[actuator]
    limits: np.ndarray = np.sort(torque_range(model, actuator) * gear / own_gear)
    if model.actuator_gaintype[actuator] == mujoco.mjtGain.mjGAIN_DCMOTOR:
        limits = np.array([-np.inf, np.inf])
        if model.actuator_forcelimited[actuator]:
            limits = np.sort(model.actuator_forcerange[actuator] * gear)
        stall = abs(gear * stall_torque(gain)) or np.inf
        limits = limits.clip(-stall, stall)
    return limits.clip(*model.jnt_actfrcrange[joint]) if model.jnt_actfrclimited[joint] else limits


def speed_limit(model: mujoco.MjModel, drive: Drive) -> float:
    """At its joint; infinite for a motor that has no top speed."""
    if model.actuator_gaintype[drive.actuator] != mujoco.mjtGain.mjGAIN_DCMOTOR:
        return np.inf
    return abs(top_speed(model.actuator_gainprm[drive.actuator]) / drive.gear) or np.inf


def strength(model: mujoco.MjModel, actuator: int) -> float:
    """The torque that an actuator on a joint can exert either way."""
    gear = model.actuator_gear[model.actuator_outadr[actuator], 0]
    return float(np.abs(torque_limits(model, model.actuator_trnid[actuator, 0], actuator, gear)).min())


def peak_torques(model: mujoco.MjModel, actuators: Mapping[str, int], motors: Motors | None) -> dict[str, float]:
    """What each joint's actuator can exert in its stronger direction, unless `motors` says otherwise."""
    gears = model.actuator_gear[model.actuator_outadr, 0]
    limits = {name: torque_limits(model, model.joint(name).id, x, gears[x]) for name, x in actuators.items()}
    own = {name: np.abs(x).max() for name, x in limits.items()}
    return per_joint(motors.max_torque if motors else None, own, "motors.max_torque")


def own_gains(model: mujoco.MjModel, actuators: list[int]) -> tuple[float, float] | None:
    """(kp, kd) of one joint's servo, which is often paired with a <velocity> actuator for damping. None for a motor."""
    if not is_servo(model, main_actuator(model, actuators)):
        return None
    gears = model.actuator_gear[model.actuator_outadr[actuators], 0]
    kp, kd = 0.0 - gears**2 @ model.actuator_biasprm[actuators, 1:3]
    return kp, kd


def gains(model: mujoco.MjModel, actuators: list[int], mass: float, height: float) -> tuple[float, float]:
    """One joint's (kp, kd): its servos' own, and for a motor ones that suit the robot's weight and size."""
    if own := own_gains(model, actuators):
        return own
    actuator = main_actuator(model, actuators)
    kp, kd = gains_for_weight(model, model.actuator_trnid[actuator, 0], strength(model, actuator), mass, height)
    return rounded(kp), rounded(kd)


def gains_for_weight(
    model: mujoco.MjModel, joint: int, limit: float, mass: float, height: float
) -> tuple[float, float]:
    """(kp, kd) for a joint whose torque has this `limit`."""
    # Stiff enough to hold the robot's weight at the length of a leg, and to swing the joint's own inertia in time with
    # a stride, but not saturated by an ordinary action.
    unit = lever(model, joint, height)
    inertia, pendulum_time = 1 / model.dof_invweight0[model.jnt_dofadr[joint]], np.sqrt(height / 9.81)
    kp = min(max(1.2 * mass * 9.81 * height / unit**2, 20 * inertia / pendulum_time**2), 1.5 * limit / unit)
    return kp, max(0.1 * kp * pendulum_time, 0.7 * np.sqrt(kp * inertia))


def rounded(gain: float) -> float:
    return float(f"{gain:.3g}")


def convert(spec_actuator: mujoco.MjsActuator, model: mujoco.MjModel, actuator: int, kp: float, kd: float) -> None:
    """To a position servo; with no `kp` to a velocity servo, and with no `kd` either to a motor.

    It keeps its strength, range and lag, and its gear moves into them.
    """
    gear, control = model.actuator_gear[model.actuator_outadr[actuator], 0], model.actuator_ctrladr[actuator]
    torque, servo = torque_range(model, actuator), is_servo(model, actuator)
    spec_actuator.forcelimited = int(np.isfinite(torque).all())
    spec_actuator.forcerange = np.nan_to_num(torque, posinf=0, neginf=0)
    ranged = kp and servo and model.actuator_ctrllimited[control]
    spec_actuator.ctrllimited, spec_actuator.inheritrange = int(bool(ranged)), 0
    to_angle = model.actuator_gainprm[actuator, 0] / -model.actuator_biasprm[actuator, 1] / gear if ranged else 0
    spec_actuator.ctrlrange = np.sort(model.actuator_ctrlrange[control] * to_angle)
    spec_actuator.armature *= gear**2
    spec_actuator.damping = np.asarray(spec_actuator.damping) * gear**2
    spec_actuator.gear[0] = 1
    spec_actuator.biastype = mujoco.mjtBias.mjBIAS_AFFINE if kp or kd else mujoco.mjtBias.mjBIAS_NONE
    spec_actuator.gainprm[:3], spec_actuator.biasprm[:3] = [kp or kd or 1, 0, 0], [0, -kp, -kd]


def warn_if_unlimited(model: mujoco.MjModel, actuators: Mapping[str, int], torques: Mapping[str, float]) -> None:
    """Of motors that can exert any torque. Both are by the joint's name."""
    if free := [joint for joint, x in actuators.items() if not is_servo(model, x) and np.isinf(torques[joint])]:
        more = f" and {len(free) - 1} more" if len(free) > 1 else ""
        message = f"The model gives no torque limit for {free[0]}{more}. For a real robot, set motors.max_torque."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
