"""Turns a robot's actuators into position servos whose controls are joint angles."""

import re
from collections.abc import Mapping

import mujoco
import numpy as np

from unilab.errors import ConfigError, suggest

PerJoint = float | dict[str, float]
"""One value for all joints, or values by regular expression, of which the last to match wins."""


def per_joint(setting: PerJoint | None, inferred: Mapping[str, float], name: str) -> dict[str, float]:
    """The `inferred` value of each joint, unless the user's setting gives one."""
    values = {joint: float(value) for joint, value in inferred.items()}
    for pattern, value in ({".*": setting} if isinstance(setting, int | float) else setting or {}).items():
        try:
            matches = [pattern] if pattern in values else [joint for joint in values if re.fullmatch(pattern, joint)]
        except re.error as error:
            raise ConfigError(f"task.{name} has {pattern!r}, which is not a regular expression: {error}.") from None
        if not matches:
            raise ConfigError(f"task.{name} has {pattern!r}, which matches no driven joint. {suggest(pattern, values)}")
        values |= dict.fromkeys(matches, value)
    return values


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


def gains(model: mujoco.MjModel, actuators: list[int], mass: float, height: float) -> tuple[float, float]:
    """One joint's (kp, kd): its servos' own, and for a motor ones that suit the robot's weight and size."""
    actuator = main_actuator(model, actuators)
    if is_servo(model, actuator):  # often paired with a <velocity> actuator, for damping
        gears = model.actuator_gear[model.actuator_outadr[actuators], 0]
        kp, kd = 0.0 - gears**2 @ model.actuator_biasprm[actuators, 1:3]
        return kp, kd
    joint = model.actuator_trnid[actuator, 0]
    limit = np.abs(torque_range(model, actuator)).min()
    if model.jnt_actfrclimited[joint]:
        limit = min(limit, np.abs(model.jnt_actfrcrange[joint]).min())
    # Stiff enough to hold the robot's weight at the length of a leg, and to swing the joint's own inertia in time with
    # a stride, but not saturated by an ordinary action.
    unit = lever(model, joint, height)
    inertia, pendulum_time = 1 / model.dof_invweight0[model.jnt_dofadr[joint]], np.sqrt(height / 9.81)
    kp = min(max(1.2 * mass * 9.81 * height / unit**2, 20 * inertia / pendulum_time**2), 1.5 * limit / unit)
    kd = max(0.1 * kp * pendulum_time, 0.7 * np.sqrt(kp * inertia))
    return float(f"{kp:.3g}"), float(f"{kd:.3g}")


def make_servo(spec_actuator: mujoco.MjsActuator, model: mujoco.MjModel, actuator: int, kp: float, kd: float) -> None:
    """Keep the actuator's strength, range and lag, and move its gear into them."""
    gear, control = model.actuator_gear[model.actuator_outadr[actuator], 0], model.actuator_ctrladr[actuator]
    torque, servo = torque_range(model, actuator), is_servo(model, actuator)
    spec_actuator.forcelimited = int(np.isfinite(torque).all())
    spec_actuator.forcerange = np.nan_to_num(torque, posinf=0, neginf=0)
    ranged = servo and model.actuator_ctrllimited[control]
    spec_actuator.ctrllimited, spec_actuator.inheritrange = int(ranged), 0
    to_angle = model.actuator_gainprm[actuator, 0] / -model.actuator_biasprm[actuator, 1] / gear if ranged else 0
    spec_actuator.ctrlrange = np.sort(model.actuator_ctrlrange[control] * to_angle)
    spec_actuator.armature *= gear**2
    spec_actuator.damping = np.asarray(spec_actuator.damping) * gear**2
    spec_actuator.gear[0] = 1
    spec_actuator.biastype = mujoco.mjtBias.mjBIAS_AFFINE
    spec_actuator.gainprm[:3], spec_actuator.biasprm[:3] = [kp, 0, 0], [0, -kp, -kd]


def can_be_servo(model: mujoco.MjModel, actuator: int) -> bool:
    """True of motors and of position and velocity servos; false of muscles, integrators and the like."""
    dynamics = mujoco.mjtDyn
    direct = dynamics(model.actuator_dyntype[actuator]) in (
        dynamics.mjDYN_NONE,
        dynamics.mjDYN_FILTER,
        dynamics.mjDYN_FILTEREXACT,
    )
    return bool(direct and model.actuator_gaintype[actuator] == mujoco.mjtGain.mjGAIN_FIXED)
