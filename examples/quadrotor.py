"""A quadrotor flies to a point, and hovers there: unilab train task=examples/quadrotor.py:Quadrotor"""

import mujoco
import torch

import unilab
from unilab.robots import Robot, add_robot, rotations
from unilab.tasks.parts import add_floor, noisy


class Quadrotor(unilab.Task):
    robot: str = "menagerie:skydio_x2"
    sim_dt, decimation, max_episode_seconds = 0.01, 2, 5.0
    reward_weights = {"approach": 2.0, "hover": 1.0, "spin": 0.1, "action_rate": 0.1}
    randomize = [
        unilab.Randomize(field="body_mass", range=(0.9, 1.1)),
        unilab.Randomize(field="actuator_gainprm", range=(0.95, 1.05)),
    ]

    def build(self):
        scene = mujoco.MjSpec()
        add_floor(scene)
        scene.option.density, scene.option.viscosity = 1.225, 1.8e-5  # air
        add_robot(scene, self.robot, control=None, sensors=False)  # its rotors stay as they are
        return scene

    def setup(self, sim):
        self.drone, self.goal = Robot(sim), sim.buffer("goal", 3)
        self.hover_thrust = 9.81 * sim.model.body_mass.sum() / sim.model.nu
        self.low, self.high = sim.tensor([[-1.5, -1.5, 1.0], [1.5, 1.5, 2.5]])  # of starts and goals

    def act(self, sim, action):
        return self.hover_thrust * (1 + 0.5 * action.clamp(-1, 1))

    def distance(self):
        return (self.goal - self.drone.base.position).norm(dim=1)

    def terminations(self, sim):
        is_upside_down = self.drone.projected_gravity[:, 2] > 0
        return {"crashed": (self.drone.base.position[:, 2] < 0.2) | is_upside_down | (self.distance() > 6)}

    def rewards(self, sim):
        return {
            "approach": 1 - self.distance() / 6,
            "hover": (-self.distance() / 0.3).exp(),
            "spin": -self.drone.base.angular_velocity("local").norm(dim=1),
            "action_rate": -(sim.action - sim.last_action).square().mean(dim=1),
        }

    def metrics(self, sim):
        is_still = self.drone.base.linear_velocity("world").norm(dim=1) < 0.2
        return {"distance": self.distance(), "success": (self.distance() < 0.15) & is_still}

    def observe(self, sim):
        base = self.drone.base
        policy = {
            "to_goal": noisy(sim, rotations.unrotate(base.quat, self.goal - base.position), 0.01),
            "velocity": noisy(sim, base.linear_velocity("local"), 0.05),
            "gyro": noisy(sim, base.angular_velocity("local"), 0.05),
            "gravity": noisy(sim, self.drone.projected_gravity, 0.02),
            "last_action": sim.action.clamp(-1, 1),  # or it could not tell that it is heavier than it should be
        }
        return {"policy": policy}

    def reset(self, sim, mask):
        start, goal = (sim.uniform(self.low, self.high, (sim.num_envs, 3)) for _ in range(2))
        tilt = rotations.from_rotvec(sim.uniform(-0.3, 0.3, (sim.num_envs, 3)))
        self.drone.write_base(mask, start, tilt, sim.uniform(-0.5, 0.5, (sim.num_envs, 3)))
        self.goal.copy_(torch.where(mask[:, None], goal, self.goal))

    def draw_markers(self, sim):
        return {"goal": unilab.Sphere(self.goal, 0.05)}
