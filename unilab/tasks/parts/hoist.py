"""`Hoist`: holds up a robot that is learning to rise, and lets go as it learns."""

import numpy as np
import torch
from torch import Tensor

from unilab.env.sim import Sim
from unilab.robots.legged.scene import standing
from unilab.robots.rotations import rotate
from unilab.tasks.parts.legged_task import LeggedTask

_MOST = 0.7  # of the robot's weight: enough to stand it up now and then, whatever it does
_LESS, _MORE = 0.04, 0.015  # of its weight, after an episode that ends standing, and after one that does not
_SLACK = 0.1  # of its weight: once it has let go, a few failures do not bring it back
_SPREAD = 0.8, 1.2  # of the episodes' length, so that they do not all end together


class Hoist:
    """For `setup`. While it is on, it pulls straight up on the top of the trunk, and episodes last about `seconds`.

    Attributes:
        height: Of the hook when the robot stands, in m.
    """

    def __init__(self, sim: Sim, task: LeggedTask, seconds: float) -> None:
        model, stand = sim.model, standing(sim.model)
        heavy = np.flatnonzero(task.heavy_bodies(sim))
        self._sim, self._trunk = sim, int(heavy[stand.xipos[heavy, 2].argmax()])
        centre, axes = stand.xipos[self._trunk, 2], stand.xmat[self._trunk].reshape(3, 3)
        above = (task.standing_top(sim) - centre) / 2
        self.height = float(task.height + centre + above - stand.body(task.base).xpos[2])
        self._arm = sim.tensor(above * axes[2])
        self._weight = sim.tensor(-model.opt.gravity * model.body(task.base).subtreemass)
        self._is_trunk = sim.tensor(np.arange(model.nbody) == self._trunk, torch.bool)[:, None]
        self._seconds = sim.tensor(seconds * np.linspace(*_SPREAD, sim.num_envs))
        self._is_on, self._released = sim.tensor(False, torch.bool), sim.buffer("hoist_released", persistent=True)
        self._pulls = sim.buffer("hoist_pulls", dtype=torch.bool)

    def switch(self, on: bool) -> None:
        """For `before_training` and `before_evaluation`."""
        self._is_on.fill_(on)

    @property
    def share(self) -> Tensor:
        """(num_envs,): of the robot's weight, that it carries."""
        return self._is_on * (_MOST - self._released).clamp(min=0)

    @property
    def hook(self) -> Tensor:
        """(num_envs, 3), in the world."""
        return self._sim.xipos[:, self._trunk] + self._lever()

    def is_over(self) -> Tensor:
        """For `truncations`."""
        return self._is_on & (self._sim.episode_step * self._sim.dt > self._seconds)

    def advance(self, ended: Tensor, stands: Tensor) -> None:
        """For `advance`."""
        self._released.add_((ended & self._is_on) * torch.where(stands, _LESS, -_MORE)).clamp_(0, _MOST + _SLACK)
        share = self.share
        force, pulls = share[:, None] * self._weight, share > 0
        wrench = torch.cat([force, torch.linalg.cross(self._lever(), force)], dim=1)
        applied = torch.where(self._is_trunk, wrench[:, None], self._sim.xfrc_applied)
        self._sim.write("xfrc_applied", applied, self._pulls | pulls)
        self._pulls.copy_(pulls)

    def _lever(self) -> Tensor:
        return rotate(self._sim.xquat[:, self._trunk], self._arm)
