"""`Harness`: helps a legged robot up, early in its training."""

import torch

from unilab.env.sim import Sim
from unilab.robots.legged.scene import standing
from unilab.robots.rotations import unrotate
from unilab.tasks.parts.legged_task import LeggedTask

_LIFT, _TURN = 0.6, 0.4  # of the robot's weight, and of that times its height
_FULL_TURN = 0.5  # rad of tilt, under which the torque falls to zero


class Harness:
    """For `setup`. It turns the base upright and lifts it, in each env by another share.

    It lets go as `sim.difficulty` rises to 1, so it acts only while a training eases in.

    Attributes:
        share: (num_envs, 1): of its full strength, now.
    """

    def __init__(self, sim: Sim, task: LeggedTask) -> None:
        self._sim, self._root, self._vertical = sim, task.root_joint(sim), sim.tensor([0, 0, 1])
        self._top = unrotate(sim.tensor(standing(sim.model).joint(self._root).qpos[3:]), self._vertical)
        weight = 9.81 * float(sim.model.body(task.base).subtreemass[0])
        self._force, self._torque = _LIFT * weight * self._vertical, _TURN * weight * task.height
        self._shares = torch.linspace(0, 1, sim.num_envs, device=sim.device)[:, None]
        self._everywhere = sim.tensor([True] * sim.num_envs, torch.bool)

    @property
    def share(self) -> torch.Tensor:
        return (self._shares - self._sim.difficulty).clamp(min=0)

    def pull(self) -> None:
        """For `advance`."""
        up = unrotate(self._sim.joint(self._root).qpos[:, 3:], self._vertical)
        axis = torch.nn.functional.normalize(torch.linalg.cross(self._top.expand_as(up), up))
        tilt = (up * self._top).sum(dim=1, keepdim=True).clamp(-1, 1).acos()
        torque = self._torque * (tilt / _FULL_TURN).clamp(max=1) * axis
        wrench = torch.cat([self._force.expand_as(up), torque], dim=1)
        self._sim.write("qfrc_applied", self.share * wrench, self._everywhere, joint=self._root)
