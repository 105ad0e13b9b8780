"""`FallenStart`: starts a legged robot's episodes as it lies after a fall."""

import math

import mujoco
import numpy as np
import torch
from mujoco.batch import Batch
from torch import Tensor

from unilab.common.cores import usable_cores
from unilab.env.sim import Sim
from unilab.errors import ConfigError
from unilab.robots import anatomy
from unilab.robots.legged.scene import standing
from unilab.robots.rotations import from_rotvec, multiply
from unilab.tasks.parts.height_map import HeightMap
from unilab.tasks.parts.legged_task import LeggedTask

_FALLS = 64, 4096  # the fewest and the most. Between those, two for each env
_SPREAD = 0.6  # of the way from the standing pose to a joint's limits
_DROP = 0.15  # standing heights
_SETTLING = 7.0  # times sqrt(height / g)


class FallenStart:
    """For `setup`. Falls are simulated once, in plain MuJoCo: from any orientation, with the limbs anywhere.

    The env's seed decides them, so an evaluation with another seed meets other falls.
    """

    def __init__(self, sim: Sim, task: LeggedTask, ground: HeightMap) -> None:
        self._sim, self._root = sim, task.root_joint(sim)
        rng, count = np.random.default_rng(int(sim.randint(0, 2**24, 1))), int(np.clip(2 * sim.num_envs, *_FALLS))
        model, stand, base = sim.model, standing(sim.model), sim.model.body(task.base).id
        joints = sorted({model.joint(name).id for name in task.joints} - anatomy.looped_joints(model))
        columns, at = model.jnt_qposadr[joints], int(model.joint(self._root).qposadr[0])
        turns_fully = ~model.jnt_limited[joints] | (np.ptp(model.jnt_range[joints], axis=1) > 2 * math.pi)
        ranges = np.where(turns_fully[:, None], stand.qpos[columns, None] + [-2, 2], model.jnt_range[joints])

        batch = Batch(model, count, usable_cores())
        batch.qpos[:], places, sensors = stand.qpos, batch.bind("geom_xpos"), batch.bind("sensordata")
        batch.qpos[:, columns] += _SPREAD * (
            rng.uniform(ranges[:, 0], ranges[:, 1], (count, len(joints))) - stand.qpos[columns]
        )
        batch.qpos[:, at + 3 : at + 7] = (quats := rng.normal(size=(count, 4))) / np.linalg.norm(quats, axis=1)[:, None]
        batch.ctrl[:] = stand.ctrl
        batch.ctrl[:, [list(model.actuator_trnid[:, 0]).index(x) for x in joints]] = batch.qpos[:, columns]
        batch.forward(stage=mujoco.mjtStage.mjSTAGE_POS)
        solid, level = anatomy.solid_geoms(model, base), float(ground(sim.tensor(stand.qpos[None, at : at + 2])))
        batch.qpos[:, at + 2] += level + _DROP * task.height - (places[:, solid, 2] - model.geom_rbound[solid]).min(1)
        batch.step(nstep=round(_SETTLING * math.sqrt(task.height / 9.81) / model.opt.timestep))

        batch.forward(stage=mujoco.mjtStage.mjSTAGE_POS)
        up, position = (sensors[:, model.sensor(x).adr[0] + 2] for x in ("up", "position"))
        is_down = (up < math.cos(0.5)) | (position - level < 0.7 * task.height)
        if not (is_usable := is_down & ~batch.warning.any(axis=(1, 2))).any():
            raise ConfigError(f"None of {count} falls of the robot could be simulated. Lower task.sim_dt or task.kp.")
        self._falls = sim.tensor(batch.qpos[is_usable])

    def reset(self, mask: Tensor) -> None:
        """At rest, and facing any way."""
        sim = self._sim
        sim.write("qpos", self._falls[sim.randint(0, len(self._falls), sim.num_envs)], mask)
        position, quat = sim.joint(self._root).qpos.split([3, 4], dim=1)
        turn = from_rotvec(torch.nn.functional.pad(sim.uniform(-math.pi, math.pi, (sim.num_envs, 1)), (2, 0)))
        sim.write("qpos", torch.cat([position, multiply(turn, quat)], dim=1), mask, joint=self._root)
