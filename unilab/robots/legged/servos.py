"""The gains and the action scale that suit each joint of a legged robot, from its weight, size and inertia."""

import math
from collections.abc import Container, Mapping
from typing import NamedTuple

import mujoco
import numpy as np

from unilab.robots import actuators, anatomy

_FITTING = 0.75, 1.5  # the model's own stiffness is kept if it lies between these multiples of the inferred one
# A leg's stiffness, as a share of the torque per rad with which the robot topples about its feet. Real drives are
# this soft, since a stiffer leg shakes under latency and jars its gears. So a biped must balance, even to stand.
_MANY_LEGS, _PITCH, _ROLL, _ANKLE_PITCH, _ANKLE_ROLL = 1.0, 0.5, 0.4, 0.25, 0.16
_DAMPING_TIME = 1 / 30  # s: kd over kp, which is about the latency that a drive must bear
_IDLE_FREQUENCY = 2 * math.pi * 3  # rad/s: above a stride's, so that an arm does not swing along
_ROLLING_LAG = 0.05  # s in which the wheels would bring the robot to their speed, if they had the torque


class Servo(NamedTuple):
    kp: float
    kd: float
    action_scale: float
    replaces_own: bool
    """The model has a position servo with other gains."""


def infer_servos(
    model: mujoco.MjModel,
    data: mujoco.MjData,
    actuators_of: dict[str, list[int]],
    feet: list[int],
    height: float,
    idle_scale: float,
    fitted: Container[str] = (),
) -> dict[str, Servo]:
    """By the joint's name. `data` is the standing pose, with the soles at height zero.

    `idle_scale` is the action scale, in rad, of a joint that walking does not need. The `fitted` keep their gains.
    """
    groups = {model.joint(name).id: ids for name, ids in actuators_of.items()}
    walking = anatomy.walking_joints(model, feet)
    carrying = walking | set(anatomy.leg_joints(model, feet[0]))  # with a waist between the base and the legs
    limits = {joint: actuators.strength(model, actuators.main_actuator(model, ids)) for joint, ids in groups.items()}
    wanted = {
        joint: _leg_gains(model, data, joint, limits[joint], len(feet), height)
        if joint in carrying
        else _idle_gains(model, data, joint, limits[joint], height)
        for joint in groups
    }
    own = {joint: actuators.own_gains(model, ids) for joint, ids in groups.items()}
    fits = {j: _FITTING[0] <= gains[0] / wanted[j][0] <= _FITTING[1] for j, gains in own.items() if gains}
    legs_fit = all(fits[joint] for joint in fits.keys() & walking)  # they were chosen to work together
    servos = {}
    for joint, (kp, kd) in wanted.items():
        # A joint's passive damping does not count towards kd: it is a guess, and the real joint may have none.
        gains, unit = (actuators.rounded(kp), actuators.rounded(kd)), actuators.lever(model, joint, height)
        if (given := own[joint]) and (legs_fit if joint in walking else fits[joint]):
            gains = given if 0.6 <= given[1] / kd <= 2 else (given[0], gains[1])
        if given and model.joint(joint).name in fitted:
            gains = given
        stride = min(max(0.21 / math.sqrt(height), 0.3), 0.4) * unit  # a hip's swing at 1 m/s
        scale = min(stride, limits[joint] / gains[0] or stride) if joint in walking else idle_scale * unit
        servos[model.joint(joint).name] = Servo(
            float(gains[0]), float(gains[1]), float(f"{scale:.2g}"), own[joint] not in (None, gains)
        )
    return servos


def wheel_servos(mass: float, wheels: Mapping[str, float], top_speed: float) -> dict[str, Servo]:
    """Velocity servos, for wheels of these radii. An action of 3 is the top speed."""
    return {
        name: Servo(
            0.0, actuators.rounded(mass / len(wheels) * r**2 / _ROLLING_LAG), round(top_speed / 3 / r, 1), False
        )
        for name, r in wheels.items()
    }


def _leg_gains(
    model: mujoco.MjModel, data: mujoco.MjData, joint: int, limit: float, num_feet: int, height: float
) -> tuple[float, float]:
    """Stiff enough to carry the robot, and to swing in time with a stride, unless an ordinary action would saturate."""
    dof, unit, pendulum_time = model.jnt_dofadr[joint], actuators.lever(model, joint, height), math.sqrt(height / 9.81)
    mass, inertia = model.body_subtreemass[model.body_rootid[model.jnt_bodyid[joint]]], 1 / model.dof_invweight0[dof]
    is_pitch, is_ankle = abs(data.xaxis[joint, 1]) > 0.5, data.xanchor[joint, 2] < 0.25 * height
    shares = (_ANKLE_ROLL, _ANKLE_PITCH) if is_ankle else (_ROLL, _PITCH)
    share = _MANY_LEGS if num_feet > 2 else shares[bool(is_pitch)]
    kp = min(max(share * mass * 9.81 * height / unit**2, 20 * inertia / pendulum_time**2), 2.5 * limit / unit)
    kp = max(kp, 3 * model.dof_damping[dof] / pendulum_time)
    return kp, max(_DAMPING_TIME * kp, 0.7 * math.sqrt(kp * inertia))


def _idle_gains(
    model: mujoco.MjModel, data: mujoco.MjData, joint: int, limit: float, height: float
) -> tuple[float, float]:
    """Just enough to hold what hangs from the joint, which for a finger is very little."""
    dof, body, unit = model.jnt_dofadr[joint], model.jnt_bodyid[joint], actuators.lever(model, joint, height)
    momentum = np.zeros(model.nv)
    mujoco.mj_mulM(model, data, momentum, np.eye(model.nv)[dof])
    is_slide = model.jnt_type[joint] == mujoco.mjtJoint.mjJNT_SLIDE
    arm = 1 / unit if is_slide else np.linalg.norm(data.subtree_com[body] - data.xanchor[joint])
    kp = max(10 * model.body_subtreemass[body] * 9.81 * arm, momentum[dof] * _IDLE_FREQUENCY**2)
    kp = min(kp, 4 * limit / unit) or kp
    return kp, 0.7 * math.sqrt(kp * momentum[dof])
