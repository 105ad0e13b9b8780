"""Which parts of a model are a hand's palm and fingertips, and which way the palm faces."""

import dataclasses

import mujoco
import numpy as np

from unilab.errors import ConfigError
from unilab.robots import anatomy, editing
from unilab.robots.drives import drives, follow_leaders, mimics

_SNAP = np.cos(0.6)  # a normal this near to an axis of the palm's own frame is taken to be that


@dataclasses.dataclass(frozen=True)
class Hand:
    palm: int
    fingers: list[list[int]]
    """Each one's moving bodies, from the knuckle out."""

    @property
    def tips(self) -> list[int]:
        return [finger[-1] for finger in self.fingers]

    def joints(self, model: mujoco.MjModel) -> list[int]:
        """The fingers', and not a wrist's."""
        return sorted({int(x) for finger in self.fingers for x in np.flatnonzero(np.isin(model.jnt_bodyid, finger))})


def find_hand(model: mujoco.MjModel, base: int, palm: str | None, tips: list[str] | None) -> Hand:
    """The palm is the last body that all the fingers hang from."""
    links = [body for body in range(model.nbody) if model.body_rootid[body] == base and model.body_jntnum[body]]
    inner = {body for link in links for body in anatomy.lineage(model, link)[1:]}
    root = None if palm is None else int(model.body_weldid[anatomy.find_body(model, palm, "palm")])
    ends = [x for x in links if x not in inner and (not root or root in anatomy.lineage(model, x)[1:])]
    ends = [int(model.body_weldid[anatomy.find_body(model, x, "fingertips")]) for x in tips] if tips else ends
    if palm and not tips and len(set(ends)) < 3:
        raise ConfigError(f"Fewer than three fingers hang from task.palm={palm!r}. Name the body that bears them all.")
    if len(set(ends)) < 3:
        raise ConfigError(
            f"A hand needs three fingers or more, and this robot has {[model.body(x).name for x in ends]}. Set "
            "task.robot to a hand, or name their last bodies in task.fingertips."
        )
    lines = [anatomy.lineage(model, end) for end in ends]
    shared = next((body for body in lines[0] if all(body in line[1:] for line in lines)), base)
    fingers = [[x for x in reversed(line) if x in links and x not in anatomy.lineage(model, shared)] for line in lines]
    return Hand(shared if palm is None else model.body(palm).id, fingers)


def tie_shared_joints(spec: mujoco.MjSpec) -> list[list[str]]:
    """Joints that share one fixed tendon's servo, as a Shadow hand's last two do, are made to turn alike.

    Then the servo drives the first of them, as any other does its joint. Returns the names of each such set.
    """
    model, tied = editing.compile_with_names(spec), []
    ties = mimics(model)
    taken = {*drives(model), *ties, *(leader for leader, _, _ in ties.values())}
    for tendon in model.actuator_trnid[model.actuator_trntype == mujoco.mjtTrn.mjTRN_TENDON, 0]:
        wraps = model.tendon_adr[tendon] + np.arange(model.tendon_num[tendon])
        if (model.wrap_type[wraps] != mujoco.mjtWrap.mjWRAP_JOINT).any() or taken & set(model.wrap_objid[wraps]):
            continue
        (leader, pull), *others = sorted(zip(model.wrap_objid[wraps].tolist(), model.wrap_prm[wraps], strict=True))
        for joint, own in others:
            tie = spec.add_equality(type=mujoco.mjtEq.mjEQ_JOINT, name1=model.joint(joint).name)
            tie.name2, tie.data[:5] = model.joint(leader).name, [0, np.sign(own * pull), 0, 0, 0]
        taken |= set(model.wrap_objid[wraps])
        tied.append([model.joint(x).name for x in sorted(model.wrap_objid[wraps])])
    return tied


def curl(model: mujoco.MjModel, data: mujoco.MjData, hand: Hand, share: float) -> None:
    """Put each finger's joints that `share` of the way from straight to the middle of their ranges."""
    for joint in (x for x in hand.joints(model) if model.jnt_limited[x]):
        straight = np.clip(0, *model.jnt_range[joint])
        data.joint(joint).qpos = straight + share * (model.jnt_range[joint].mean() - straight)
    follow_leaders(model, data.qpos, mimics(model))
    mujoco.mj_kinematics(model, data)
    mujoco.mj_comPos(model, data)


def knuckles(data: mujoco.MjData, hand: Hand) -> np.ndarray:
    """(fingers, 3), in the world: the centres of their first links. A joint may lie anywhere along its axis."""
    return np.asarray(data.xipos[[finger[0] for finger in hand.fingers]])


def tip_geoms(model: mujoco.MjModel, data: mujoco.MjData, hand: Hand) -> list[int]:
    """Of each last link's colliders, the one that is furthest out."""
    solid, found = anatomy.solid_geoms(model, model.body_rootid[hand.palm]), []
    for tip in hand.tips:
        if not len(geoms := anatomy.link_geoms(model, solid, tip)):
            raise ConfigError(f"The fingertip {model.body(tip).name} has no collider. Add one, or set task.fingertips.")
        found.append(int(geoms[np.linalg.norm(data.geom_xpos[geoms] - data.xpos[tip], axis=1).argmax()]))
    return found


def finger_length(model: mujoco.MjModel, data: mujoco.MjData, hand: Hand) -> float:
    curl(model, data, hand, 0)
    tips = tip_geoms(model, data, hand)
    return float(
        np.median(np.linalg.norm(data.geom_xpos[tips] - knuckles(data, hand), axis=1) + model.geom_rbound[tips])
    )


def palm_normal(model: mujoco.MjModel, data: mujoco.MjData, hand: Hand) -> np.ndarray:
    """In the world: across the plane of the knuckles, on the side to which the fingers curl."""
    curl(model, data, hand, 1)
    roots, axes = knuckles(data, hand), data.xmat[hand.palm].reshape(3, 3).T
    inward, (_, spreads, ways) = (
        (data.geom_xpos[tip_geoms(model, data, hand)] - roots).mean(axis=0),
        np.linalg.svd(roots - roots.mean(axis=0)),
    )
    normal = ways[2] if spreads[1] > 0.15 * spreads[0] else inward - ways[0] * (ways[0] @ inward)  # they are in a row
    normal = normal / np.linalg.norm(normal)
    nearest = axes[np.abs(axes @ normal).argmax()]
    normal = nearest if abs(nearest @ normal) > _SNAP else normal
    return np.asarray(normal * np.copysign(1, normal @ inward))
