"""Where an arm can reach without touching anything."""

from collections.abc import Sequence

import mujoco
import numpy as np

from unilab.errors import ConfigError
from unilab.robots.drives import follow_leaders, mimics
from unilab.robots.records import default_data

_TRIES = 20_000


def reachable_points(model: mujoco.MjModel, joints: Sequence[str], share: float, point: str) -> np.ndarray:
    """(n, 3): the positions of a site or body at random poses over the middle `share` of the joints' ranges.

    A pose counts if no bodies touch in it, other than those that do in the default pose.
    """
    data, ids, ties = default_data(model), [model.joint(name).id for name in joints], mimics(model)
    low, high = np.where(model.jnt_limited[ids, None], model.jnt_range[ids], [-np.pi, np.pi]).T
    is_site = mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_SITE, point) >= 0
    position = data.site(point).xpos if is_site else data.body(point).xpos

    def touching() -> set[tuple[int, ...]]:
        follow_leaders(model, data.qpos, ties)
        mujoco.mj_kinematics(model, data)
        mujoco.mj_collision(model, data)
        return set(map(tuple, model.geom_bodyid[data.contact.geom[data.contact.dist < 0]].tolist()))

    always, found = touching(), []
    for draw in np.random.default_rng(0).uniform(-share / 2, share / 2, (_TRIES, len(ids))):
        data.qpos[model.jnt_qposadr[ids]] = (low + high) / 2 + draw * (high - low)
        if touching() <= always:
            found.append(position.copy())
    if len(found) < _TRIES / 100 or not np.ptp(found, axis=0).any():
        problem = f"The arm touches something in {1 - len(found) / _TRIES:.0%} of its poses"
        problem = f"No joint changes where {point} is" if len(found) >= _TRIES / 100 else problem
        raise ConfigError(f"{problem}. <exclude> the pairs of links that overlap, or name another end effector.")
    return np.array(found)
