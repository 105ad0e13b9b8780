"""The pose in which a robot stands: from its keyframe, or else worked out from its legs."""

import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import mujoco
import numpy as np
from mujoco import minimize

from unilab.errors import ConfigError
from unilab.robots import anatomy

_KEY_NAMES = ("home", "stand", "standing", "default", "init")
_MAX_GAP = 0.005  # m or rad, in a closed chain
# From hip to foot, as shares of a leg's length: what counts as straight or folded, and what such a leg is bent to.
_STRAIGHT, _FOLDED, _BIPED_SPAN, _USUAL_SPAN = 0.96, 0.4, 0.94, 0.75
_OFF_CENTRE = 0.05  # of a sole's length


def standing_key(model: mujoco.MjModel) -> int | None:
    """The keyframe with a name for standing, or the only one. The first of several others might be a squat."""
    names = [model.key(key).name.lower() for key in range(model.nkey)]
    key = next((names.index(name) for name in _KEY_NAMES if name in names), 0 if len(names) == 1 else None)
    return None if key is None or np.array_equal(model.key_qpos[key], model.qpos0) else key


def face_forward(model: mujoco.MjModel, data: mujoco.MjData, base: int, axis: str | None) -> str:
    """Turn the robot so that the base's `axis` points along the world's x. By default that is its first level axis."""
    mujoco.mj_kinematics(model, data)
    axes = dict(zip("xyz", data.xmat[base].reshape(3, 3).T, strict=True))
    axis = axis or next(name for name, direction in axes.items() if abs(direction[2]) < 0.7)
    x, y, z = axes[axis[-1]] * (-1 if axis[0] == "-" else 1)
    if abs(z) > 0.95:
        raise ConfigError(f"task.forward={axis} points up or down when the robot stands. Name a level axis.")
    half_yaw, quat = np.arctan2(y, x) / 2, data.joint(model.body_jntadr[base]).qpos[3:]
    mujoco.mju_mulQuat(quat, np.array([np.cos(half_yaw), 0, 0, -np.sin(half_yaw)]), quat.copy())
    return axis


def warn_if_out_of_range(model: mujoco.MjModel, pose: dict[str, float], setting: str) -> None:
    ranges = {name: model.joint(name).range for name in pose if model.joint(name).limited}
    if outside := [name for name, (low, high) in ranges.items() if not low - 0.02 < pose[name] < high + 0.02]:
        name, more = outside[0], f" (and so do {len(outside) - 1} more)" * (len(outside) > 1)
        message = f"{name} stands at {pose[name]:.3g}, outside its range of {ranges[name].round(3)}{more}."
        warnings.warn(f"{message} Set {setting}.", RuntimeWarning, stacklevel=2)


def bring_into_range(model: mujoco.MjModel, data: mujoco.MjData, joints: Sequence[int]) -> bool:
    """Put each that is outside its range in the middle of it, and say whether there was one."""
    limited = [joint for joint in joints if model.jnt_limited[joint]]
    address, (low, high) = model.jnt_qposadr[limited], model.jnt_range[limited].T
    outside = (data.qpos[address] < low) | (data.qpos[address] > high)
    data.qpos[address[outside]] = ((low + high) / 2)[outside]
    mujoco.mj_kinematics(model, data)
    return bool(outside.any())


def bend_legs(
    model: mujoco.MjModel, data: mujoco.MjData, base: int, feet: Sequence[int], only_if_straight: bool = False
) -> bool:
    """Move to a pose that can walk: in range, neither straight nor folded, and with the feet underneath.

    `only_if_straight` is for a pose that the model's author chose. Returns whether the legs were moved.
    """
    legs = _Legs(model, data, base, feet)
    drawn, shapes = (
        legs.tips(),
        [_side_view(data, joints, tip) for joints, tip in zip(legs.joints, legs.tips(), strict=True)],
    )
    targets = np.array([_foot_target(*x, len(feet), only_if_straight) for x in zip(shapes, drawn, strict=True)])
    was_outside = not only_if_straight and bring_into_range(model, data, list(anatomy.actuators_by_joint(model, base)))
    sprawled = all(shape.is_sprawled for shape in shapes)
    if np.allclose(targets, drawn) or (sprawled and was_outside):
        return False  # the author's pose, or the author's ranges, already bend the legs
    for joints, shape, tip in zip(legs.joints, shapes, drawn, strict=True):
        if sprawled:  # start each knee bent downwards
            lift = np.cross(data.xaxis[joints[-1]], tip - data.xanchor[joints[-1]])[2]
            data.qpos[model.jnt_qposadr[joints[-1]]] -= 0.8 * np.sign(lift) * (joints[-1] in legs.driven)
        else:
            _nudge_knee(model, data, [x for x in joints if x in legs.driven], tip, shape, len(feet))
    legs.reach_for(lambda: targets)
    return True


def balance(model: mujoco.MjModel, data: mujoco.MjData, base: int, feet: Sequence[int]) -> bool:
    """Move a biped's feet forward or back, until the middle of its soles is under its centre of mass, if it is not."""
    legs = _Legs(model, data, base, feet)
    if not legs.has_ankles:
        return False
    back, front = anatomy.sole_span(model, data, np.concatenate(anatomy.soles(model, data, base, feet)))
    if abs(data.subtree_com[base, 0] - (back + front) / 2) < _OFF_CENTRE * (front - back):
        return False
    start = legs.tips() - [(back + front) / 2, 0, 0]
    legs.reach_for(lambda: start + data.subtree_com[base] * [1, 0, 0])
    return True


def close_loops(model: mujoco.MjModel, data: mujoco.MjData, base: int) -> None:
    """Move the passive joints of closed chains to fit the driven ones."""
    dofs = _loose_loop_dofs(model, data, base)
    if len(dofs) and _gap(data) > _MAX_GAP / 10:
        _solve(model, data, dofs, lambda: np.zeros(0))
    if _gap(data) > _MAX_GAP:
        name = model.equality(data.efc_id[np.abs(data.efc_pos[: data.ne]).argmax()]).name or "an <equality>"
        raise ConfigError(f"The standing pose leaves {name} open by {_gap(data):.3f}. Give another with task.pose.")


def _gap(data: mujoco.MjData) -> float:
    return float(np.abs(data.efc_pos[: data.ne]).max(initial=0))


def _tip(model: mujoco.MjModel, data: mujoco.MjData, foot: int, geoms: np.ndarray) -> np.ndarray:
    """The far end of the foot's link, in its own frame."""
    centres, axes = data.geom_xpos[geoms], data.geom_xmat[geoms].reshape(-1, 3, 3)[:, :, 2]
    capsules = model.geom_type[geoms] == mujoco.mjtGeom.mjGEOM_CAPSULE
    half = axes * (model.geom_size[geoms, 1] * capsules)[:, None]
    ends = np.r_[centres + half, centres - half] - data.xpos[foot]
    far: np.ndarray = ends[np.linalg.norm(ends, axis=1).argmax()] @ data.xmat[foot].reshape(3, 3)
    return far


class _Legs:
    """Inverse kinematics for all of a robot's legs at once. A biped with ankles keeps its soles as they are turned."""

    def __init__(self, model: mujoco.MjModel, data: mujoco.MjData, base: int, feet: Sequence[int]) -> None:
        self._model, self._data, self._base, self._feet = model, data, base, list(feet)
        mujoco.mj_fwdPosition(model, data)
        geoms, own = anatomy.solid_geoms(model, base), anatomy.walking_joints(model, feet)
        self._tips = np.array([_tip(model, data, foot, anatomy.link_geoms(model, geoms, foot)) for foot in feet])
        self._turned = data.xmat[self._feet].copy()
        self._reach = np.linalg.norm(self.tips() - data.xpos[base], axis=1).max()
        self.joints = [[x for x in anatomy.leg_joints(model, foot) if x in own] for foot in feet]
        self.driven = [x for x in anatomy.actuators_by_joint(model, base) if any(x in leg for leg in self.joints)]
        self.has_ankles = len(feet) == 2 and min(map(len, self.joints)) > 3

    def tips(self) -> np.ndarray:
        turned = self._data.xmat[self._feet].reshape(-1, 3, 3)
        return np.asarray(self._data.xpos[self._feet] + np.einsum("fij,fj->fi", turned, self._tips))

    def reach_for(self, targets: Callable[[], np.ndarray]) -> None:
        model, data = self._model, self._data

        def miss() -> np.ndarray:
            tilt = self.has_ankles * 0.3 * (data.xmat[self._feet] - self._turned)
            return np.r_[((self.tips() - targets()) / self._reach).ravel(), tilt.ravel()]

        _solve(model, data, np.union1d(model.jnt_dofadr[self.driven], _loose_loop_dofs(model, data, self._base)), miss)


class _LegShape(NamedTuple):
    hip: np.ndarray
    length: float
    """If it were straight."""
    span: float
    """From the hip to its far end."""
    is_sprawled: bool
    """It is drawn out to the side."""


def _side_view(data: mujoco.MjData, joints: list[int], tip: np.ndarray) -> _LegShape:
    """From the hip's last joint down, which is the first that swings the leg forward."""
    anchors, out = data.xanchor[joints], tip - data.xanchor[joints[0]]
    pitching = np.flatnonzero(np.abs(data.xaxis[joints, 1]) > 0.7)
    if len(pitching) < 2 and -out[2] < 0.4 * (span := float(np.linalg.norm(out))):
        return _LegShape(anchors[0].copy(), span, span, is_sprawled=True)
    line = anchors[pitching] if len(pitching) else anchors[:1]
    if len(line) < 3 or tip[2] < line[-1, 2] + 0.25 * out[2]:  # the last link is a shank, and not a foot
        line = np.r_[line, [tip]]
    length = np.linalg.norm(np.diff(line[:, ::2], axis=0), axis=1).sum()
    return _LegShape(line[0].copy(), float(length), float(np.linalg.norm((line[-1] - line[0])[::2])), False)


def _foot_target(leg: _LegShape, tip: np.ndarray, num_feet: int, only_if_straight: bool) -> np.ndarray:
    wanted = (_BIPED_SPAN if num_feet <= 2 else _USUAL_SPAN) * leg.length
    if leg.is_sprawled:
        out = np.r_[0.7 * (tip - leg.hip)[:2], -0.5 * leg.length]
        return tip if only_if_straight else np.asarray(leg.hip + out)
    if leg.span > _STRAIGHT * leg.length:
        return np.asarray(tip + np.array([0, 0, leg.span - wanted]))
    if leg.hip[2] - tip[2] < _FOLDED * leg.length and not only_if_straight:
        return np.array([leg.hip[0], tip[1], leg.hip[2] - wanted])
    return tip


def _nudge_knee(
    model: mujoco.MjModel, data: mujoco.MjData, driven: list[int], tip: np.ndarray, leg: _LegShape, num_feet: int
) -> None:
    """A straight leg could bend either way. Start it as its range suggests, or its shape, or else as is usual."""
    hinges = [joint for joint in driven if abs(data.xaxis[joint, 1]) > 0.7]
    if len(hinges) < 2 or leg.span < _STRAIGHT * leg.length:
        return
    knee, address = hinges[1], model.jnt_qposadr[hinges[1]]
    lean = model.jnt_range[knee].mean() - data.qpos[address] if model.jnt_limited[knee] else 0
    thigh, shank = data.xanchor[knee] - leg.hip, (data.xanchor[hinges[2]] if hinges[2:] else tip) - data.xanchor[knee]
    bend = np.cross(thigh, shank) @ data.xaxis[knee] / max(np.linalg.norm(thigh) * np.linalg.norm(shank), 1e-12)
    usual = data.xaxis[knee, 1] * (1 if num_feet <= 2 else -1)
    data.qpos[address] += 0.4 * np.sign(next((x for x in (lean, bend) if abs(x) > 0.1), usual))


def _loose_loop_dofs(model: mujoco.MjModel, data: mujoco.MjData, base: int) -> np.ndarray:
    """The dofs in closed chains that neither an actuator nor a spring holds."""
    mujoco.mj_fwdPosition(model, data)
    joints = model.dof_jntid
    held = np.isin(joints, list(anatomy.actuators_by_joint(model, base))) | (model.jnt_stiffness[joints] > 0)
    own = (model.body_rootid[model.dof_bodyid] == base) & (model.dof_bodyid != base)
    return np.flatnonzero(anatomy.equality_rows(model, data)[1] & own & ~held)


def _solve(model: mujoco.MjModel, data: mujoco.MjData, dofs: np.ndarray, miss: Callable[[], np.ndarray]) -> None:
    """Move `dofs` as little as it takes, and within their ranges, to zero `miss` with every chain closed."""
    start, joints = data.qpos.copy(), model.dof_jntid[dofs]
    limited = model.jnt_limited[joints] & (model.jnt_type[joints] != mujoco.mjtJoint.mjJNT_BALL)
    bounds = np.where(limited[:, None], model.jnt_range[joints] - start[model.jnt_qposadr[joints], None], [-10, 10]).T

    def residual(change: np.ndarray) -> np.ndarray:
        velocity = np.zeros(model.nv)
        velocity[dofs] = change
        data.qpos[:] = start
        mujoco.mj_integratePos(model, data.qpos, velocity, 1.0)
        mujoco.mj_fwdPosition(model, data)
        return np.r_[miss(), 10 * data.efc_pos[: data.ne], 0.01 * change]

    best, _ = minimize.least_squares(
        np.clip(0.0, *bounds),
        lambda columns: np.stack([residual(x) for x in columns.T], axis=1),
        list(bounds),
        verbose=0,
    )
    residual(best)
