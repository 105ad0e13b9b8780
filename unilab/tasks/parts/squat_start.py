"""`SquatStart`: lets a biped practise the end of getting up, which it would otherwise seldom reach."""

import functools

import mujoco
import numpy as np
import torch
from torch import Tensor

from unilab.env.sim import Sim
from unilab.robots.legged.scene import standing
from unilab.robots.legged.sensors import soles_of
from unilab.robots.stance import solve_pose
from unilab.tasks.parts.legged_task import LeggedTask

_DESCENTS, _DEPTHS = 20, np.linspace(0.9, 0.4, 6)  # of the centre of mass, as shares of its standing height
_WIDEST = 3.5  # times the feet's distance when standing
_STAGGER = 0.3  # standing heights by which a foot may be ahead of its place, and the other behind
_LEAN = 0.5, 6.0  # rad forward, for each standing height that it sinks
_MAX_LEAN = 2.5  # rad: its head is near the ground
_SPREAD, _NOISE = 0.5, 0.02  # rad, on the joints: before a descent, and at each start
_MAX_MISS = 0.03  # standing heights
_SECONDS, _DROP = 3.0, 0.3  # a practice ends after so long, or so many standing heights below its best


class SquatStart:
    """For `setup`. While it is on, every third env starts balanced on its feet, anywhere from a deep squat to standing.

    Attributes:
        practises: bool (num_envs,): those envs.
    """

    def __init__(self, sim: Sim, task: LeggedTask) -> None:
        self._sim, self._task = sim, task
        self.practises = sim.tensor([False] * sim.num_envs, torch.bool)
        self._squats = sim.tensor(np.tile(standing(sim.model).qpos, (_DESCENTS * len(_DEPTHS), 1)))
        self._columns = [int(sim.model.joint(name).qposadr[0]) for name in task.joints]
        self._noise = sim.tensor(_NOISE * np.isin(np.arange(sim.model.nq), self._columns))
        self._best = sim.buffer("best_rise")

    def switch(self, on: bool) -> None:
        """For `before_training` and `before_evaluation`."""
        self.practises[1::3] = on
        if on:
            self._squats.copy_(self._sim.tensor(np.resize(self._found, self._squats.shape)))

    def is_over(self, rise: Tensor) -> Tensor:
        """For `truncations`, with the base's height in standing heights."""
        self._best.copy_(self._best.maximum(rise))
        return self.practises & ((self._sim.episode_step * self._sim.dt > _SECONDS) | (rise < self._best - _DROP))

    def reset(self, mask: Tensor) -> None:
        """After the usual start."""
        sim = self._sim
        squats = self._squats[sim.randint(0, len(self._squats), sim.num_envs)]
        sim.write("qpos", squats + self._noise * sim.uniform(-1, 1, squats.shape), mask & self.practises)

    @functools.cached_property
    def _found(self) -> np.ndarray:
        """With the soles flat, the centre of mass above them, and no limb in another or in the ground."""
        model, height = self._sim.model, self._task.height
        stand, data, rng = standing(model), mujoco.MjData(model), np.random.default_rng(0)
        soles, base = soles_of(model), model.body(self._task.base).id
        dofs, middle = np.flatnonzero(model.body_rootid[model.dof_bodyid] == base), stand.site_xpos[soles].mean(axis=0)
        forward = stand.sensor("forward").data

        def miss(places: np.ndarray, depth: float, lean: float) -> np.ndarray:
            feet = data.site_xpos[soles] - places
            centre = data.subtree_com[base] - stand.subtree_com[base] * [1, 1, depth]
            lengths = np.r_[feet.ravel(), centre, data.contact.dist.min(initial=0)] / height
            up = data.xmat[base].reshape(3, 3) @ stand.xmat[base].reshape(3, 3)[2]
            leaning = 0.05 * (np.arctan2(up @ forward, up[2]) - min(lean * (1 - depth), _MAX_LEAN))
            return np.r_[lengths, leaning, 0.3 * (data.site_xmat[soles] - stand.site_xmat[soles]).ravel()]

        found = [stand.qpos.copy()]
        for lean in np.linspace(*_LEAN, _DESCENTS):
            steps = height * rng.uniform(-_STAGGER, _STAGGER) * np.linspace(-1, 1, len(soles))
            places = middle + rng.uniform(1, _WIDEST) * (stand.site_xpos[soles] - middle) + np.outer(steps, forward)
            data.qpos[:] = stand.qpos
            data.qpos[self._columns] += rng.normal(0, _SPREAD, len(self._columns))
            for depth in _DEPTHS:
                solve_pose(model, data, dofs, functools.partial(miss, places, depth, lean))
                if np.abs(miss(places, depth, lean)).max() < _MAX_MISS:
                    found.append(data.qpos.copy())
        return np.array(found)
