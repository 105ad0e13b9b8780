"""One env as it looks now, and how to put a plain MuJoCo model in that state. This module does not import torch."""

from collections.abc import Mapping
from operator import attrgetter
from typing import TYPE_CHECKING

import mujoco
import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

    from unilab.env.torch_env import TorchEnv

_STATE = ("qpos", "mocap_pos", "mocap_quat")


def copy_pose(env: "TorchEnv", index: int) -> "dict[str, Tensor]":
    """Copies of env `index`'s positions and randomised model fields. They stay on the device."""
    from unilab.env.torch_env import stepper_of

    fields = {name: getattr(env.sim, name) for name in _STATE}
    fields |= {name: env.sim.param(name) for name in stepper_of(env).randomizer.written}
    return {name: values[index].clone() for name, values in fields.items()}


def set_pose(model: mujoco.MjModel, data: mujoco.MjData, pose: Mapping[str, np.ndarray]) -> None:
    for name, values in pose.items():
        if np.ndim(values):  # a scalar is an option of the solver, which does not show
            attrgetter(name)(data if name in _STATE else model)[:] = values
    for stage in (mujoco.mj_kinematics, mujoco.mj_comPos, mujoco.mj_camlight, mujoco.mj_flex, mujoco.mj_tendon):
        stage(model, data)


def roaming_body(model: mujoco.MjModel) -> int | None:
    """The body for a camera to follow: the first that moves, if it is free or slides without end."""
    if model.njnt:
        kind, kinds = int(model.jnt_type[0]), mujoco.mjtJoint
        if kind == int(kinds.mjJNT_FREE) or (kind == int(kinds.mjJNT_SLIDE) and not model.jnt_limited[0]):
            return int(model.jnt_bodyid[0])
    return None


def viewing_distance(model: mujoco.MjModel, data: mujoco.MjData, body: int) -> float:
    """From how far the whole of `body`'s robot fits the picture, in m."""
    geoms = model.body_rootid[model.geom_bodyid] == model.body_rootid[body]
    reach = np.linalg.norm(data.geom_xpos[geoms] - data.subtree_com[body], axis=1) + model.geom_rbound[geoms]
    return 3.5 * float(reach.max(initial=0.05))
