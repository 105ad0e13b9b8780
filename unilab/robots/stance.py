"""The pose in which a robot stands: from its keyframe, or else worked out from its legs."""

import warnings
from collections.abc import Callable, Sequence

import mujoco
import numpy as np
from mujoco import minimize

from unilab.errors import ConfigError
from unilab.robots import anatomy

_KEY_NAMES = ("home", "stand", "standing", "default", "init")
_MAX_GAP = 0.005  # m or rad, in a closed chain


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


def bend_legs(model: mujoco.MjModel, data: mujoco.MjData, base: int, feet: Sequence[int]) -> None:
    """From the pose in which the model was drawn, move to one that can walk: in range, bent, and feet underneath."""
    geoms = anatomy.solid_geoms(model, base)
    tips = [_tip(model, data, foot, anatomy.link_geoms(model, geoms, foot)) for foot in feet]

    def tip_positions() -> np.ndarray:
        return np.array(
            [data.xpos[foot] + data.xmat[foot].reshape(3, 3) @ tip for foot, tip in zip(feet, tips, strict=True)]
        )

    drawn, turned = tip_positions(), data.xmat[feet].copy()
    legs = [anatomy.leg_joints(model, foot) for foot in feet]
    targets = np.array([_foot_target(data.xanchor[leg], tip, len(feet)) for leg, tip in zip(legs, drawn, strict=True)])
    was_outside = bring_into_range(model, data, list(anatomy.actuators_by_joint(model, base)))
    sprawled = (drawn[:, 2] > targets[:, 2]).all()
    if np.allclose(targets, drawn) or (sprawled and was_outside):
        return  # the author's pose, or the author's ranges, already bend the legs

    reach = np.linalg.norm(drawn - data.xpos[base], axis=1).max()
    flat_feet = len(feet) <= 2 and min(map(len, legs)) > 3  # a biped with ankles keeps its soles level

    def miss() -> np.ndarray:
        return np.r_[
            ((tip_positions() - targets) / reach).ravel(), flat_feet * 0.3 * (data.xmat[feet] - turned).ravel()
        ]

    driven = [joint for joint in anatomy.actuators_by_joint(model, base) if any(joint in leg for leg in legs)]
    if sprawled:
        for leg, tip in zip(legs, drawn, strict=True):  # start each knee bent downwards
            lift = np.cross(data.xaxis[leg[-1]], tip - data.xanchor[leg[-1]])[2]
            data.qpos[model.jnt_qposadr[leg[-1]]] -= 0.8 * np.sign(lift) * (leg[-1] in driven)
    else:
        _nudge_knees(model, data, legs, driven)
    _solve(model, data, np.union1d(model.jnt_dofadr[driven], _loose_loop_dofs(model, data, base)), miss)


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


def _foot_target(anchors: np.ndarray, tip: np.ndarray, num_feet: int) -> np.ndarray:
    hip = anchors[0]
    span = tip - hip
    if -span[2] < 0.4 * np.linalg.norm(span):  # legs drawn out to the side
        return np.asarray(hip + np.r_[0.7 * span[:2], -0.5 * np.linalg.norm(span)])
    # The leg in side view, from the last of the joints that make up the hip.
    leg = anchors[np.flatnonzero(anchors[:, 2] > hip[2] + 0.05 * span[2])[-1] :, ::2]
    if tip[2] < anchors[-1, 2] + 0.25 * span[2]:  # the last link is a shank, and not a foot that points ahead
        leg = np.r_[leg, [tip[::2]]]
    if np.linalg.norm(leg[-1] - leg[0]) > 0.95 * np.linalg.norm(np.diff(leg, axis=0), axis=1).sum():  # it is straight
        return np.asarray(tip - [0, 0, span[2] * (0.05 if num_feet <= 2 else 0.25)])
    return tip


def _nudge_knees(model: mujoco.MjModel, data: mujoco.MjData, legs: list[list[int]], driven: list[int]) -> None:
    """A straight leg could bend either way. Start it the way that its range suggests, or else as usual for its kind."""
    for leg in legs:
        hinges = [joint for joint in leg if joint in driven and abs(data.xaxis[joint, 1]) > 0.7]
        if len(hinges) > 1:
            knee = hinges[1]
            lean = model.jnt_range[knee].mean() - data.qpos[model.jnt_qposadr[knee]] if model.jnt_limited[knee] else 0
            usual = np.sign(data.xaxis[knee, 1]) * (1 if len(legs) <= 2 else -1)
            data.qpos[model.jnt_qposadr[knee]] += 0.4 * (np.sign(lean) if abs(lean) > 0.1 else usual)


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
