"""From spinning a cube to turning it to a goal: unilab train task=examples/reorient.py:Reorient

A camera would have to give the cube's pose, so the exported controller takes those terms as inputs.
"""

import torch

from unilab import Ghost
from unilab.robots.rotations import difference, from_rotvec, multiply
from unilab.tasks.spin import Spin

TOLERANCE = 0.3  # rad


class Reorient(Spin):
    goal_turn: float = 1.2  # rad: the most by which a goal is turned from the cube, about each axis
    reward_weights = {"spin": 0.0, "wobble": 0.0, "progress": 1.0, "reached": 20.0}

    def setup(self, sim):
        super().setup(sim)
        self.goal, self.goals_reached = sim.buffer("goal", 4), sim.buffer("goals_reached")
        self.beside = sim.tensor([0, 2.5 * self.cube_size, 0])

    def to_goal(self, sim):
        return difference(self.goal, sim.joint("cube").qpos[:, 3:])

    def has_reached(self, sim):
        return self.to_goal(sim).norm(dim=1) < TOLERANCE

    def rewards(self, sim):
        error = self.to_goal(sim)
        progress = (self.turning * torch.nn.functional.normalize(error)).sum(dim=1).clamp(-self.top_rate, self.top_rate)
        return super().rewards(sim) | {"progress": progress, "reached": self.has_reached(sim).float()}

    def metrics(self, sim):
        reached = self.has_reached(sim)
        return {
            "success": (self.goals_reached + reached > 0) & ~self.is_dropped(sim),
            "goals_a_second": reached / sim.dt,
        }

    def advance(self, sim, terminated, truncated):
        reached = self.has_reached(sim)
        self.goals_reached.add_(reached)
        self.draw_goal(sim, reached)

    def observe(self, sim):
        groups, to_goal = super().observe(sim), {"to_goal": self.to_goal(sim)}
        seen = {name: groups["critic"][name] for name in ("cube_position", "cube_yaw", "cube_tilt")}
        return {"policy": groups["policy"] | seen | to_goal, "critic": groups["critic"] | to_goal}

    def reset(self, sim, mask):
        super().reset(sim, mask)
        self.draw_goal(sim, mask)

    def draw_goal(self, sim, mask):
        turn = from_rotvec(sim.uniform(-self.goal_turn, self.goal_turn, (sim.num_envs, 3)))
        self.goal.copy_(torch.where(mask[:, None], multiply(turn, sim.joint("cube").qpos[:, 3:]), self.goal))

    def draw_markers(self, sim):
        return {"goal": Ghost(torch.cat([sim.qpos[:, :-7], sim.qpos[:, -7:-4] + self.beside, self.goal], dim=1))}

    def export_metadata(self, sim):
        described = super().export_metadata(sim)
        described["observations"]["to_goal"] = {"units": "rad", "formula": "the rotation vector, in the world"}
        return described
