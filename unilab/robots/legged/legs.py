"""Poses a robot's legs for walking, from their geometry: bent, with the feet under the body."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import mujoco
import numpy as np

from unilab.robots import anatomy
from unilab.robots.stance import bring_into_range, face_forward, passive_loop_dofs, solve_pose, standing_keys

# From hip to foot, as shares of a leg's length: what counts as straight or folded, and what such a leg is bent to.
_STRAIGHT, _FOLDED, _BIPED_SPAN, _USUAL_SPAN = 0.96, 0.4, 0.94, 0.75
_OFF_CENTRE = 0.05  # of a sole's length
# A foot that is less far below its hip than this share of the leg's length does not stand: on two legs, on more, and
# on legs with no knee, such as an insect's.
_LYING_BIPED, _LYING, _LYING_SPRAWLED = 0.6, 0.5, 0.1


def upright_key(model: mujoco.MjModel, base: int, forward: str | None = None) -> int | None:
    """The first keyframe for standing in which the robot does not lie, sit or kneel. A "home" may be any of those."""
    return next((key for key in standing_keys(model) if not _lies_down(model, base, key, forward)), None)


def _lies_down(model: mujoco.MjModel, base: int, key: int, forward: str | None) -> bool:
    """False for a robot without legs. Those are found as it is drawn or in the keyframe, wherever they reach lower."""
    if not anatomy.is_free(model, base):
        return False
    drawn, keyed, geoms = mujoco.MjData(model), mujoco.MjData(model), anatomy.solid_geoms(model, base)
    keyed.qpos[:] = model.key_qpos[key]
    for data in (drawn, keyed):
        mujoco.mj_fwdPosition(model, data)
    tallest = max(
        (keyed, drawn), key=lambda x: x.subtree_com[base, 2] - anatomy.bottoms(model, x, geoms).min(initial=np.inf)
    )
    if len(feet := anatomy.lowest_limbs(model, tallest, base)) < 2:
        return False
    face_forward(model, tallest, base, forward if tallest is keyed else None)
    legs = _Legs(model, tallest, base, feet)
    shapes = [_side_view(tallest, joints, tip) for joints, tip in zip(legs.joints, legs.tips(), strict=True)]
    hips, lengths = [joints[0] for joints in legs.joints], np.array([shape.length for shape in shapes])
    if (legs.tips()[:, 2] > tallest.xanchor[hips, 2]).any():  # fingers, say
        return False
    least = (_LYING_BIPED if len(feet) == 2 else _LYING) if all(x.has_knee for x in shapes) else _LYING_SPRAWLED
    tips = _Legs(model, keyed, base, feet).tips()
    return bool((keyed.xanchor[hips, 2] - tips[:, 2] < least * lengths).any())


def bend_legs(
    model: mujoco.MjModel, data: mujoco.MjData, base: int, feet: Sequence[int], only_if_straight: bool = False
) -> bool:
    """Move to a pose that can walk: in range, neither straight nor folded, and with the feet underneath.

    `only_if_straight` is for a pose that the model's author chose. Returns whether the legs were moved.
    """
    legs = _Legs(model, data, base, feet)
    drawn = legs.tips()
    shapes = [_side_view(data, joints, tip) for joints, tip in zip(legs.joints, drawn, strict=True)]
    if only_if_straight and not all(shape.has_knee and shape.span > _STRAIGHT * shape.length for shape in shapes):
        return False
    targets = np.array([_foot_target(shape, tip, len(feet)) for shape, tip in zip(shapes, drawn, strict=True)])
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


def balance(model: mujoco.MjModel, data: mujoco.MjData, base: int, feet: Sequence[int], rolls: bool = False) -> bool:
    """Move a biped's feet forward or back, until the middle of its soles is under its centre of mass, if it is not."""
    legs = _Legs(model, data, base, feet)
    if not (legs.has_ankles or (rolls and len(feet) == 2)):
        return False
    back, front = anatomy.sole_span(model, data, np.concatenate(anatomy.soles(model, data, base, feet, not rolls)))
    if abs(data.subtree_com[base, 0] - (back + front) / 2) < _OFF_CENTRE * (front - back):
        return False
    start = legs.tips() - [(back + front) / 2, 0, 0]
    legs.reach_for(lambda: start + data.subtree_com[base] * [1, 0, 0])
    return True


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

        solve_pose(
            model, data, np.union1d(model.jnt_dofadr[self.driven], passive_loop_dofs(model, data, self._base)), miss
        )


class _LegShape(NamedTuple):
    hip: np.ndarray
    length: float
    """If it were straight."""
    span: float
    """From the hip to its far end."""
    has_knee: bool
    """At least two of its joints swing it forward and back."""
    is_sprawled: bool
    """It is drawn out to the side."""


def _side_view(data: mujoco.MjData, joints: list[int], tip: np.ndarray) -> _LegShape:
    anchors, out = data.xanchor[joints], tip - data.xanchor[joints[0]]
    pitching = np.abs(data.xaxis[joints, 1]) > 0.7
    has_knee, reach = bool(pitching.sum() > 1), float(np.linalg.norm(out))
    if not has_knee and -out[2] < 0.4 * reach:
        return _LegShape(anchors[0], reach, reach, has_knee, is_sprawled=True)
    line, axes = (anchors[pitching], [0, 2]) if has_knee else (anchors, [0, 1, 2])
    if len(line) < 3 or tip[2] < line[-1, 2] + 0.25 * out[2]:  # the last link is a shank, and not a foot
        line = np.r_[line, [tip]]
    length = float(np.linalg.norm(np.diff(line[:, axes], axis=0), axis=1).sum())
    return _LegShape(line[0], length, float(np.linalg.norm((line[-1] - line[0])[axes])), has_knee, is_sprawled=False)


def _foot_target(leg: _LegShape, tip: np.ndarray, num_feet: int) -> np.ndarray:
    wanted = (_BIPED_SPAN if num_feet <= 2 else _USUAL_SPAN) * leg.length
    if leg.is_sprawled:
        return np.asarray(leg.hip + np.r_[0.7 * (tip - leg.hip)[:2], -0.5 * leg.length])
    if leg.has_knee and leg.hip[2] - tip[2] < _FOLDED * leg.length:  # or it is stretched out ahead
        return np.array([leg.hip[0], tip[1], leg.hip[2] - wanted])
    return np.asarray(tip + np.array([0, 0, leg.span - wanted])) if leg.span > _STRAIGHT * leg.length else tip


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
