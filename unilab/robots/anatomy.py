"""Which parts of a model are the base, the driven joints and the feet."""

from collections.abc import Iterable, Iterator

import mujoco
import numpy as np

from unilab.common.mjmodel import colliders
from unilab.errors import ConfigError, suggest
from unilab.robots.drives import drives, is_switched_on

_JOINT, _GEOM, _TRANSMISSION = mujoco.mjtJoint, mujoco.mjtGeom, mujoco.mjtTrn


def find_body(model: mujoco.MjModel, name: str, setting: str) -> int:
    names = [model.body(body).name for body in range(1, model.nbody)]
    if name not in names:
        raise ConfigError(f"task.{setting} names {name!r}, but the robot has no such body. {suggest(name, names)}")
    return 1 + names.index(name)


def actuators_by_joint(model: mujoco.MjModel, base: int) -> dict[int, list[int]]:
    """Each hinge or slide joint of the robot that is driven directly, in actuator order, and its live actuators."""
    direct = np.isin(model.actuator_trntype, [int(_TRANSMISSION.mjTRN_JOINT), int(_TRANSMISSION.mjTRN_JOINTINPARENT)])
    driven: dict[int, list[int]] = {}
    for actuator in np.flatnonzero(direct & is_switched_on(model)):
        joint = int(model.actuator_trnid[actuator, 0])
        scalar = model.jnt_type[joint] in (int(_JOINT.mjJNT_HINGE), int(_JOINT.mjJNT_SLIDE))
        if scalar and model.body_rootid[model.jnt_bodyid[joint]] == base:
            driven.setdefault(joint, []).append(int(actuator))
    return driven


def driven_roots(model: mujoco.MjModel) -> list[int]:
    """The world's children that have driven joints under them."""
    roots = {int(model.body_rootid[model.jnt_bodyid[joint]]) for joint in drives(model)}
    return sorted(roots)


def robot_roots(model: mujoco.MjModel) -> list[int]:
    """Those, or if there are none, the ones that are moved in another way."""
    return driven_roots(model) or _actuated_roots(model)


def _actuated_roots(model: mujoco.MjModel) -> list[int]:
    """The world's children that any actuator moves: by a joint, a site, a tendon or adhesion."""
    bodies = []
    for actuator in np.flatnonzero(is_switched_on(model)):
        kind, target = _TRANSMISSION(model.actuator_trntype[actuator]), model.actuator_trnid[actuator, 0]
        if kind == _TRANSMISSION.mjTRN_TENDON:
            owners = {
                int(mujoco.mjtWrap.mjWRAP_JOINT): model.jnt_bodyid,
                int(mujoco.mjtWrap.mjWRAP_SITE): model.site_bodyid,
            }
            wraps = model.tendon_adr[target] + np.arange(model.tendon_num[target])
            bodies += [owners[model.wrap_type[x]][model.wrap_objid[x]] for x in wraps if model.wrap_type[x] in owners]
        elif kind in (_TRANSMISSION.mjTRN_SITE, _TRANSMISSION.mjTRN_SLIDERCRANK):
            bodies.append(model.site_bodyid[target])
        elif kind in (_TRANSMISSION.mjTRN_JOINT, _TRANSMISSION.mjTRN_JOINTINPARENT):
            bodies.append(model.jnt_bodyid[target])
        elif kind == _TRANSMISSION.mjTRN_BODY:
            bodies.append(target)
        else:  # an orientation servo, on a site if it has one to refer to, and else on a ball joint
            bodies.append((model.site_bodyid if model.actuator_trnid[actuator, 1] >= 0 else model.jnt_bodyid)[target])
    return sorted({int(model.body_rootid[body]) for body in bodies if model.body_weldid[body]})


def find_base(model: mujoco.MjModel) -> int:
    """The one free body with driven joints under it."""
    roots = [
        body for body in range(1, model.nbody) if model.body_parentid[body] == 0 and actuators_by_joint(model, body)
    ]
    if not roots:
        raise ConfigError("The robot has no actuator on a hinge or slide joint. Add a <motor> or <position> for each.")
    free = [body for body in roots if is_free(model, body)]
    if len(free) == 1:
        return free[0]
    names = " or ".join(repr(model.body(body).name) for body in free or roots)
    if free:
        raise ConfigError(f"The model has several robots. Set task.base to the one to train: {names}.")
    if model.body_jntnum[roots].all():
        raise ConfigError(f"The robot hangs from the world by the joints of {names}. Replace them with a <freejoint/>.")
    raise ConfigError(
        f"The robot has no <freejoint/>, so it is fixed to the world. Set task.base to {names} to add one."
    )


def is_free(model: mujoco.MjModel, body: int) -> bool:
    return bool(model.body_jntnum[body] and model.jnt_type[model.body_jntadr[body]] == _JOINT.mjJNT_FREE)


def lineage(model: mujoco.MjModel, body: int) -> list[int]:
    """The body and its ancestors, up to but without the world."""
    return [body, *lineage(model, int(model.body_parentid[body]))] if body else []


def leg_joints(model: mujoco.MjModel, foot: int) -> list[int]:
    """The joints between the base and `foot`, from the hip down."""
    return [int(joint) for joint in np.flatnonzero(np.isin(model.jnt_bodyid, lineage(model, foot)[:-1]))]


def walking_joints(model: mujoco.MjModel, feet: Iterable[int]) -> set[int]:
    """Those that move a foot relative to another, directly or through a linkage. A waist's does not."""
    legs = [set(leg_joints(model, foot)) for foot in feet]
    joints = set.union(*legs) - (set.intersection(*legs) if len(legs) > 1 else set())
    ties = np.flatnonzero((model.eq_type == mujoco.mjtEq.mjEQ_JOINT) & model.eq_active0)
    groups = [*_loops(model), *({int(model.eq_obj1id[x]), int(model.eq_obj2id[x])} - {-1} for x in ties)]
    return joints.union(*(group for group in groups if group & joints))


def solid_geoms(model: mujoco.MjModel, base: int) -> np.ndarray:
    """The robot's geoms that can collide, by mask or in a <pair>; all of them in a model drawn with none."""
    own = model.body_rootid[model.geom_bodyid] == base
    solid = own & colliders(model)
    return np.flatnonzero(solid if solid.any() else own)


def link_geoms(model: mujoco.MjModel, geoms: np.ndarray, body: int) -> np.ndarray:
    """Those of `geoms` that move as one with `body`."""
    selected: np.ndarray = geoms[model.body_weldid[model.geom_bodyid[geoms]] == model.body_weldid[body]]
    return selected


def find_feet(model: mujoco.MjModel, data: mujoco.MjData, base: int) -> list[int]:
    if len(tips := lowest_limbs(model, data, base)) < 2:
        found = [model.body(tip).name for tip in tips]
        raise ConfigError(f"Cannot tell the robot's feet: found only {found}. Name their bodies in task.feet=[A,B].")
    return tips


def lowest_limbs(model: mujoco.MjModel, data: mujoco.MjData, base: int) -> list[int]:
    """Of the limbs' last solid links, those that reach lowest in `data`'s pose: not arms, heads or tails."""
    geoms, driven = solid_geoms(model, base), actuators_by_joint(model, base)
    links = {int(link) for link in model.body_weldid[model.geom_bodyid[geoms]]} - {base}
    inner = {ancestor for link in links for ancestor in lineage(model, link)[1:]}
    tips = sorted(link for link in links - inner if driven.keys() & leg_joints(model, link))
    if tips:
        lowest = np.array([bottoms(model, data, link_geoms(model, geoms, tip)).min() for tip in tips])
        reach = np.linalg.norm(data.xpos[tips] - data.xpos[base], axis=1).max()
        margin = max(0.15 * reach, 0.35 * (data.subtree_com[base, 2] - lowest.min()))
        tips = [tip for tip, height in zip(tips, lowest, strict=True) if height < lowest.min() + margin]
        lengths = [len(leg_joints(model, tip)) for tip in tips]
        alike = [tip for tip, length in zip(tips, lengths, strict=True) if lengths.count(length) > 1]
        tips = alike if len(alike) >= 4 else tips  # a tail may hang as low as the feet
    return tips


def check_feet(model: mujoco.MjModel, base: int, feet: list[int]) -> None:
    for foot in feet:
        name = model.body(foot).name
        if feet.count(foot) > 1:
            raise ConfigError(f"task.feet names {name!r} twice. Name each foot once.")
        if model.body_rootid[foot] != base or not leg_joints(model, foot):
            raise ConfigError(f"task.feet names {name!r}, which is not on a limb. Name a body at the end of a leg.")
        if not len(link_geoms(model, solid_geoms(model, base), foot)):
            raise ConfigError(f"task.feet names {name!r}, which has no collider. Name the body that has the sole.")


def soles(
    model: mujoco.MjModel, data: mujoco.MjData, base: int, feet: Iterable[int], has_heels: bool = True
) -> list[np.ndarray]:
    """For each foot, the geoms that touch the ground in `data`'s pose: its own, and a heel's behind a toe joint."""
    geoms, result = solid_geoms(model, base), []
    for foot in feet:
        own = link_geoms(model, geoms, foot)
        heel = link_geoms(model, geoms, model.body_parentid[model.body_weldid[foot]])
        heights = bottoms(model, data, own)
        tolerance = 1e-4 + 0.015 * abs(data.subtree_com[base, 2] - heights.min())
        # A keyframe's feet are seldom quite level, so allow the sole a slope.
        rise = 0.15 * np.linalg.norm((data.geom_xpos[own] - data.geom_xpos[own[heights.argmin()]])[:, :2], axis=1)
        level = np.abs(bottoms(model, data, heel) - heights.min()) < tolerance
        result.append(np.r_[own[heights < heights.min() + tolerance + rise], heel[level & has_heels]])
    return result


def bottoms(model: mujoco.MjModel, data: mujoco.MjData, geoms: Iterable[int]) -> np.ndarray:
    """The height of each geom's lowest point."""
    return np.array([-_furthest(model, data, geom, np.array([0, 0, -1.0])) for geom in geoms])


def sole_span(model: mujoco.MjModel, data: mujoco.MjData, geoms: np.ndarray) -> tuple[float, float]:
    """From the heel to the toe, along the world's x."""
    back, front = (max(_furthest(model, data, x, np.array([way, 0, 0])) for x in geoms) for way in (-1.0, 1.0))
    return -back, front


def reaches(model: mujoco.MjModel, geom: int, ways: np.ndarray) -> np.ndarray:
    """How far a geom reaches from its centre along unit vectors, (..., 3), which are in its own frame."""
    size, kind = model.geom_size[geom], _GEOM(model.geom_type[geom])
    if kind in (_GEOM.mjGEOM_MESH, _GEOM.mjGEOM_SDF):
        mesh = model.geom_dataid[geom]
        return np.asarray((ways @ model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]].T).max(-1))
    across, along = np.linalg.norm(ways[..., :2], axis=-1), np.abs(ways[..., 2])
    by_kind = {
        _GEOM.mjGEOM_SPHERE: np.full_like(along, size[0]),
        _GEOM.mjGEOM_CAPSULE: size[0] + size[1] * along,
        _GEOM.mjGEOM_CYLINDER: size[0] * across + size[1] * along,
        _GEOM.mjGEOM_ELLIPSOID: np.linalg.norm(size * ways, axis=-1),
        _GEOM.mjGEOM_BOX: np.abs(ways) @ size,
    }
    return np.asarray(by_kind[kind])


def _furthest(model: mujoco.MjModel, data: mujoco.MjData, geom: int, direction: np.ndarray) -> float:
    """How far a geom reaches from the world's origin, along a unit vector."""
    return float(
        data.geom_xpos[geom] @ direction + reaches(model, geom, direction @ data.geom_xmat[geom].reshape(3, 3))
    )


def looped_joints(model: mujoco.MjModel) -> set[int]:
    """Those in a chain that a <connect> or a <weld> closes."""
    return set[int]().union(*_loops(model))


def connected_bodies(model: mujoco.MjModel) -> Iterator[tuple[int, np.ndarray]]:
    """Each active <connect> or <weld>, with its two bodies."""
    ties = np.isin(model.eq_type, [int(mujoco.mjtEq.mjEQ_CONNECT), int(mujoco.mjtEq.mjEQ_WELD)]) & model.eq_active0
    for tie in np.flatnonzero(ties).tolist():
        ends = np.array([model.eq_obj1id[tie], model.eq_obj2id[tie]])
        yield tie, model.site_bodyid[ends] if model.eq_objtype[tie] == mujoco.mjtObj.mjOBJ_SITE else ends


def _loops(model: mujoco.MjModel) -> Iterator[set[int]]:
    for _, (one, other) in connected_bodies(model):
        bodies = set(lineage(model, int(one))) ^ set(lineage(model, int(other)))
        yield set(np.flatnonzero(np.isin(model.jnt_bodyid, list(bodies))).tolist())


def equality_rows(model: mujoco.MjModel, data: mujoco.MjData) -> tuple[np.ndarray, np.ndarray]:
    """How far each closed chain is open, and which dofs are part of one. `data` needs its position stage."""
    moved = np.zeros((model.nv, data.nefc))
    for dof, unit in enumerate(np.eye(model.nv) if data.ne else ()):
        mujoco.mj_mulJacVec(model, data, moved[dof], unit)
    return data.efc_pos[: data.ne].copy(), np.abs(moved[:, : data.ne]).max(axis=1, initial=0) > 5e-3
