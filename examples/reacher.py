# unilab train task=examples/reacher.py:Reacher iterations=100
from pathlib import Path

import mujoco

import unilab


class Reacher(unilab.Task):
    decimation, max_episode_seconds = 4, 2.0

    def build(self):
        return mujoco.MjSpec.from_file(str(Path(__file__).with_suffix(".xml")))

    def setup(self, sim):
        self.goal = sim.buffer("goal", 2)

    def rewards(self, sim):
        return {"distance": -(sim.site("hand").xpos[:, :2] - self.goal).norm(dim=1)}

    def observe(self, sim):
        return {"policy": {"cos": sim.qpos.cos(), "sin": sim.qpos.sin(), "qvel": sim.qvel, "goal": self.goal}}

    def reset(self, sim, mask):
        self.goal.copy_(sim.uniform(-0.3, 0.3, self.goal.shape).where(mask[:, None], self.goal))
