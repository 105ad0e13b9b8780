"""Gymnasium's HalfCheetah-v5: a planar cat runs as fast as it can."""

from typing import Annotated

import mujoco
import torch
from pydantic import Field
from torch import Tensor

from unilab import Sim
from unilab.tasks.gym.runner import Runner
from unilab.tasks.parts import Count, Positive

Steps = Annotated[int, Field(ge=0, le=2**60)]
SHORT_EPISODE = 150  # steps


class HalfCheetah(Runner):
    """A cheetah that flips stays on its back until its episode ends. With long episodes, that is most of what a new
    policy sees, and it may learn to crawl there. So training can start with short ones, which end as time-outs.
    """

    model_file = "half_cheetah.xml"

    decimation: Count = 5
    max_episode_seconds: Positive = 50.0
    reward_weights: dict[str, float] = {"forward": 1.0, "ctrl": 0.1}
    short_episodes_until: Steps = 0
    """For this many steps of each env, `unilab train` cuts episodes to 150 steps."""

    def build(self) -> mujoco.MjSpec:
        spec = super().build()
        # The file sets its mass with `settotalmass`, about which MuJoCo would warn on every run.
        mass, spec.compiler.settotalmass = spec.compiler.settotalmass, -1
        factor = mass / spec.compile().body_mass.sum()
        for geom in spec.geoms:
            geom.density *= factor
        return spec

    def setup(self, sim: Sim) -> None:
        super().setup(sim)
        self._short_until = sim.tensor(0, torch.int64)
        self._phase = torch.arange(sim.num_envs, device=sim.device)

    def truncations(self, sim: Sim) -> dict[str, Tensor]:
        if not self.short_episodes_until:
            return {}
        is_due = (sim.total_steps + self._phase) % SHORT_EPISODE == 0
        return {"short_episode": is_due & self.is_starting_out(sim)}

    def is_starting_out(self, sim: Sim) -> Tensor:
        """It is in training, and within `short_episodes_until`."""
        return sim.total_steps < self._short_until

    def rewards(self, sim: Sim) -> dict[str, Tensor]:
        return {"forward": self.speed, "ctrl": -sim.ctrl.square().sum(dim=1)}

    def observe(self, sim: Sim) -> dict[str, dict[str, Tensor]]:
        return {"policy": {"qpos": sim.qpos[:, 1:], "qvel": sim.qvel}}

    def reset(self, sim: Sim, mask: Tensor) -> None:
        sim.write("qpos", self.rest + sim.uniform(-0.1, 0.1, sim.qpos.shape), mask)
        sim.write("qvel", sim.normal(0.0, 0.1, sim.qvel.shape), mask)

    def before_training(self, sim: Sim) -> None:
        self._short_until.fill_(self.short_episodes_until)

    def before_evaluation(self, sim: Sim) -> None:
        self._short_until.zero_()
