"""What Gymnasium's five runners share: a model from its package, raw controls, and a reward for moving along x."""

from importlib.resources import files
from typing import ClassVar

import mujoco
from torch import Tensor

from unilab.env.sim import Sim
from unilab.env.task import Task


class Runner(Task):
    """The action is the control. As in Gymnasium, MuJoCo clips it to its range, and the reward sees it unclipped."""

    model_file: ClassVar[str]

    def build(self) -> mujoco.MjSpec:
        return mujoco.MjSpec.from_file(str(files("gymnasium") / "envs" / "mujoco" / "assets" / self.model_file))

    def setup(self, sim: Sim) -> None:
        self.action_limit = float(sim.model.actuator_ctrlrange.max())
        self.rest = sim.tensor(sim.model.qpos0)
        self.x_before, self.speed = sim.buffer("x_before"), sim.buffer("speed")

    def x(self, sim: Sim) -> Tensor:
        """How far the robot has come, in m."""
        return sim.qpos[:, 0]

    def act(self, sim: Sim, action: Tensor) -> Tensor:
        self.x_before.copy_(self.x(sim))
        return action

    def measure(self, sim: Sim) -> None:
        self.speed.copy_((self.x(sim) - self.x_before) / sim.dt)

    def metrics(self, sim: Sim) -> dict[str, Tensor]:
        return {"x_velocity": self.speed}
