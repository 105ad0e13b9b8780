"""Where an arm's end effector is, and gains that suit an arm."""

import itertools
import re

import mujoco
import numpy as np

from unilab.robots import actuators
from unilab.robots.anatomy import lineage

# Names that models give to the point that does the work, from the most to the least exact.
_TOOL_NAMES = (r"tcp|end_?effector|pinch|grasp|gripper_?(site|frame)|grip", r"ee|eef|tool0?|attachment|flange|tip")
_CORNERS = np.array(list(itertools.product((-1, 1), repeat=3)))


def find_hand(model: mujoco.MjModel, data: mujoco.MjData, base: int) -> int | None:
    """The arm's last link before any fingers. None if the robot is not one arm."""
    links = [body for body in range(model.nbody) if model.body_rootid[body] == base and model.body_jntnum[body]]
    if not links:
        return None
    chains = [[x for x in reversed(lineage(model, link)) if x in links] for link in links]
    ends = [chain for chain in chains if not any(chain[-1] in other[:-1] for other in chains)]
    shared = [link for link in ends[0] if all(link in chain for chain in ends)]
    if len(ends) > 1:  # fingers are short beside an arm
        lengths = [np.linalg.norm(np.diff(data.xpos[x], axis=0), axis=1).sum() for x in (shared, *ends) if len(x)]
        return shared[-1] if shared and max(lengths) <= 2 * lengths[0] + 1e-9 else None
    return shared[-2] if len(shared) > 2 and _is_a_jaw(model, data, shared[-1], shared[-2]) else shared[-1]


def _is_a_jaw(model: mujoco.MjModel, data: mujoco.MjData, link: int, before: int) -> bool:
    """One that closes against a finger of the link before it, which therefore reaches about as far."""
    joint = model.body_jntadr[link]
    if re.search("jaw|finger", f"{model.joint(joint).name} {model.body(link).name}".lower()):
        return True
    moving, fixed = (_outline(model, data, model.body_weldid == x) - data.xanchor[joint] for x in (link, before))
    if not (len(moving) and len(fixed)):
        return False
    outward = _unit(moving.min(axis=0) + moving.max(axis=0))
    is_crosswise = abs(outward @ data.xaxis[joint]) < 0.5
    return bool(is_crosswise and (fixed @ outward).max() > 0.7 * (moving @ outward).max())


def named_tool(model: mujoco.MjModel, hand: int) -> str | None:
    """A site of the hand, or a body that is fixed to it, with a name such as "tcp" or "tool0"."""
    sites = [model.site(x).name for x in np.flatnonzero(model.body_weldid[model.site_bodyid] == hand)]
    bodies = [model.body(x).name for x in np.flatnonzero(model.body_weldid == hand) if x != hand]
    has_fingers = any(hand in lineage(model, body)[1:] for body in model.jnt_bodyid)
    for words in _TOOL_NAMES[: 1 if has_fingers else 2]:  # a flange lies behind a gripper
        for name in (*sites, *bodies):
            if re.search(rf"(^|[^a-z])({words})($|[^a-z])", name.lower()):
                return str(name)
    return None


def tip(model: mujoco.MjModel, data: mujoco.MjData, hand: int) -> np.ndarray:
    """In the hand's frame: as far out as it and its fingers reach, and on its axis if that is a wrist's."""
    joint = model.body_jntadr[hand] + model.body_jntnum[hand] - 1
    anchor, axis = data.xanchor[joint], data.xaxis[joint]
    inside = np.array([hand in lineage(model, body) for body in range(model.nbody)])
    points = np.r_[_outline(model, data, inside), data.xpos[inside]] - anchor
    outward = _unit(data.subtree_com[hand] - anchor) if len(points) > 1 else axis
    if abs(outward @ axis) > 0.7 or not outward.any():
        outward = axis * np.copysign(1, outward @ axis)
    far: np.ndarray = (anchor + outward * (points @ outward).max() - data.xpos[hand]) @ data.xmat[hand].reshape(3, 3)
    return far.round(4) + 0.0


def _outline(model: mujoco.MjModel, data: mujoco.MjData, bodies: np.ndarray) -> np.ndarray:
    """Points in the world that bound the geoms of a mask of bodies."""
    points = [np.zeros((0, 3))]
    for geom in np.flatnonzero(bodies[model.geom_bodyid]):
        local = model.geom_aabb[geom, :3] + _CORNERS * model.geom_aabb[geom, 3:]
        if model.geom_type[geom] == mujoco.mjtGeom.mjGEOM_MESH:
            mesh = model.geom_dataid[geom]
            local = model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]]
        points.append(data.geom_xpos[geom] + local @ data.geom_xmat[geom].reshape(3, 3).T)
    return np.concatenate(points)


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / max(float(np.linalg.norm(vector)), 1e-9)


def gains(model: mujoco.MjModel, data: mujoco.MjData, group: list[int]) -> tuple[float, float]:
    """One joint's (kp, kd): its servos' own, or for a motor ones that sag little under the load, critically damped."""
    if own := actuators.own_gains(model, group):
        return own
    actuator = actuators.main_actuator(model, group)
    joint = model.actuator_trnid[actuator, 0]
    body, inertia = model.jnt_bodyid[joint], model.dof_M0[model.jnt_dofadr[joint]]
    if model.jnt_type[joint] == mujoco.mjtJoint.mjJNT_SLIDE:
        arm, sag = 1.0, 0.003  # m
    else:
        arm, sag = float(np.linalg.norm(data.subtree_com[body] - data.xanchor[joint])), 0.03  # rad
    load = model.body_subtreemass[body] * 9.81 * arm + 2 * model.dof_frictionloss[model.jnt_dofadr[joint]]
    kp = min(max(load / sag, 30**2 * inertia), actuators.strength(model, actuator) / sag)
    return actuators.rounded(kp), actuators.rounded(max(2 * np.sqrt(kp * inertia), 0.02 * kp))
