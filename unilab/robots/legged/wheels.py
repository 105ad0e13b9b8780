"""Finds a robot's wheels from its joints and colliders, and the speeds at which it can get about."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence

import mujoco
import numpy as np

from unilab.errors import ConfigError, suggest
from unilab.robots import anatomy
from unilab.robots.legged.gait import default_gait

_ROUND = 0.9  # a wheel's least radius, as a share of its largest
_TOP_SPEED, _TOP_SPIN = 1.5, 25.0  # m/s and rad/s
_OF_THE_MOTORS = 0.6  # share of their top speed: the rest is for turning and for balance
_SIDEWAYS = 0.2  # standing heights by which some joint must move each foot sideways, per rad


def find_wheels(
    model: mujoco.MjModel, data: mujoco.MjData, base: int, feet: Sequence[int], named: Sequence[str] | None
) -> dict[str, float]:
    """Each wheel's joint, with its radius: those `named`, or else the feet that are round, driven and turn freely."""
    hinges = [x for x in anatomy.actuators_by_joint(model, base) if model.jnt_type[x] == mujoco.mjtJoint.mjJNT_HINGE]
    axles = {x for foot in feet if (x := anatomy.leg_joints(model, foot)[-1]) in hinges}
    rims = {model.joint(x).name: _rim(model, data, base, x) for x in hinges if x in axles}
    for name in set(named or ()) - rims.keys():
        raise ConfigError(f"task.wheels names {name!r}, which is not a foot's driven hinge. {suggest(name, rims)}")
    for name in (x for x in named or () if not _is_free(model, model.joint(x).id)):
        limits = model.joint(name).range.round(2).tolist()
        raise ConfigError(f"task.wheels names {name!r}, which stops at {limits} rad. Remove that range from the model.")

    def is_wheel(name: str) -> bool:
        joint, rim = model.joint(name).id, rims[name]
        return bool(_is_free(model, joint) and abs(data.xaxis[joint, 2]) < 0.5 and rim.min() > _ROUND * rim.max())

    wheels = {x: float(rim.mean()) for x, rim in rims.items() if (is_wheel(x) if named is None else x in named)}
    if wheels and min(abs(data.joint(x).xaxis[0]) for x in wheels) > 0.9:
        raise ConfigError(
            f"The axles of {list(wheels)} point ahead, so the robot could only roll sideways. "
            "Set task.forward to the base's axis that it should drive along, such as y or -y."
        )
    return wheels


def only_rolls(model: mujoco.MjModel, feet: Sequence[int], wheels: Collection[str]) -> bool:
    """Each foot is one of the `wheels`, or turns freely with no motor, as a car's front wheels do."""
    driven = anatomy.actuators_by_joint(model, model.body_rootid[feet[0]])
    axles = [anatomy.leg_joints(model, foot)[-1] for foot in feet]
    return bool(wheels) and all(
        model.joint(x).name in wheels or (x not in driven and _is_free(model, x)) for x in axles
    )


def _is_free(model: mujoco.MjModel, joint: int) -> bool:
    return bool(not model.jnt_limited[joint] or np.ptp(model.jnt_range[joint]) > 4 * math.pi)


def _rim(model: mujoco.MjModel, data: mujoco.MjData, base: int, joint: int) -> np.ndarray:
    """How far the joint's link reaches from its axis, all the way round."""
    angles, across = np.linspace(0, 2 * math.pi, 36, endpoint=False), np.linalg.svd(data.xaxis[joint][None])[2][1:]
    ways = np.c_[np.cos(angles), np.sin(angles)] @ across
    reaches = [
        ways @ (data.geom_xpos[x] - data.xanchor[joint])
        + anatomy.reaches(model, x, ways @ data.geom_xmat[x].reshape(3, 3))
        for x in anatomy.link_geoms(model, anatomy.solid_geoms(model, base), model.jnt_bodyid[joint])
    ]
    return np.asarray(np.max(reaches, axis=0))


def top_speeds(
    model: mujoco.MjModel,
    data: mujoco.MjData,
    feet: Sequence[int],
    height: float,
    wheels: Mapping[str, float],
    motor_speeds: Mapping[str, float],
) -> tuple[float, float]:
    """Ahead and sideways, in m/s. A robot on two wheels, or with no joint that swings a leg out, goes only ahead."""
    walking, rolls = default_gait(height, len(feet))[0], only_rolls(model, feet, wheels)
    spins = {x: min(_TOP_SPIN, _OF_THE_MOTORS * motor_speeds.get(x, math.inf)) for x in wheels}
    ahead = round(min(_TOP_SPEED, *(spins[x] * wheels[x] for x in wheels)), 2) if rolls else walking
    can_step = min(_sideways_reaches(model, data, feet)) > _SIDEWAYS * height and not (rolls and len(feet) <= 2)
    return ahead, walking / 2 if can_step else 0.0


def _sideways_reaches(model: mujoco.MjModel, data: mujoco.MjData, feet: Sequence[int]) -> Iterable[float]:
    for foot in feet:
        moves = np.zeros((3, model.nv))
        mujoco.mj_jac(model, data, moves, None, data.xipos[foot] * [1, 1, 0], foot)
        yield np.abs(moves[1, model.jnt_dofadr[anatomy.leg_joints(model, foot)]]).max()
