"""Joystick locomotion: any legged robot learns to follow a commanded velocity."""

import logging
import math
from typing import Annotated

import mujoco
import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from unilab.env.config import Positive, Range
from unilab.env.sim import Sim
from unilab.tasks.legged.anatomy import equality_rows
from unilab.tasks.legged.robot import MIN_HEIGHT, STAND, LeggedTask
from unilab.tasks.parts import Curriculum, HeightMap, noisy, push

log = logging.getLogger(__name__)

MAX_ACTION = 6.0
MAX_TILT = 1.0  # rad from upright


class Velocity(LeggedTask):
    """Actions are joint targets around the standing pose. `LeggedTask` has the settings for the robot itself.

    A clock tells each foot when to swing, in two alternating groups: a walk on two legs, a trot on four, and a tripod
    gait on six.

    Attributes:
        command: (num_envs, 3): forward and sideways speed in the base's frame, in m/s, and yaw rate, in rad/s.
    """

    forward_speed: Range = (-1.0, 1.0)
    sideways_speed: Range = (-0.5, 0.5)
    yaw_rate: Range = (-1.0, 1.0)
    command_seconds: Positive = 10.0
    gait_seconds: Positive | None = None
    """One stride. By default it grows with the root of the robot's height, as a pendulum's swing does."""
    swing_height: Positive | None = None
    """How high a foot should lift, in m."""
    noise: Annotated[float, Field(ge=0)] = 1.0
    """A factor on all observation noise."""
    push_speed: Annotated[float, Field(ge=0)] = 0.3
    push_seconds: Positive = 8.0
    height_scan: bool = False
    """Let the policy see the ground's height on a grid around the base."""

    reward_weights: dict[str, float] = {
        "alive": 1.5,
        "track_velocity": 2.5,
        "track_yaw": 1.5,
        "gait": 1.0,
        "foot_lift": 2.5,
        "slip": 0.2,
        "tilt": 4.0,
        "height": 12.0,
        "bounce": 0.5,
        "wobble": 0.02,
        "pose": 1.0,
        "action_rate": 0.2,
        "torque": 0.1,
    }

    def build(self) -> mujoco.MjSpec:
        spec = super().build()
        assert self.height is not None
        self.gait_seconds = self.gait_seconds or round(2.6 * math.sqrt(self.height / 9.81), 2)
        self.swing_height = self.swing_height or round(0.11 * math.sqrt(self.height), 3)
        return spec

    def setup(self, sim: Sim) -> None:
        assert self.joints and self.feet and self.height and self.gait_seconds and self.swing_height
        assert isinstance(self.action_scale, dict)
        model, stand = sim.model, mujoco.MjData(sim.model)
        mujoco.mj_resetDataKeyframe(model, stand, model.key(STAND).id)
        mujoco.mj_forward(model, stand)
        gait = f"gait_seconds {self.gait_seconds}, swing_height {self.swing_height} m"
        log.info("The policy acts at %.4g Hz, with %s.", 1 / sim.dt, gait)
        self.root = model.joint(model.body(self.base).jntadr[0]).name
        self.tall, self.stride, self.lift = self.height, self.gait_seconds, self.swing_height
        self.usual_torque = float(model.body(self.base).subtreemass[0]) * 9.81 * self.height

        joints = [model.joint(name).id for name in self.joints]
        self.num_actions, self.action_limit = len(joints), MAX_ACTION
        self.positions = sim.tensor(model.jnt_qposadr[joints], torch.int64)
        self.speeds = sim.tensor(model.jnt_dofadr[joints], torch.int64)
        self.servos = sim.tensor([list(model.actuator_trnid[:, 0]).index(joint) for joint in joints], torch.int64)
        self.scales = sim.tensor([self.action_scale[name] for name in self.joints])
        self.stand_qpos, self.stand_ctrl, self.stand_act = map(sim.tensor, (stand.qpos, stand.ctrl, stand.act))
        self.stand_joints = self.stand_qpos[self.positions]
        # Moving one joint of a closed chain would open it, so those start exactly in the standing pose.
        self.start_noise = 0.4 * self.scales * sim.tensor(~equality_rows(model, stand)[1][model.jnt_dofadr[joints]])

        self.foot_sensors = {
            kind: [sim.sensor(f"foot{i}_{kind}") for i in range(len(self.feet))]
            for kind in ("position", "velocity", "contact")
        }
        feet = np.array([stand.sensor(f"foot{i}_position").data for i in range(len(self.feet))])
        self.foot_rest = sim.tensor(feet[:, 2])
        self.footprint = sim.tensor(np.r_[feet[:, :2] - stand.body(self.base).xpos[:2], [[0, 0]]])
        self.foot_phase = sim.tensor(math.pi * _alternate(feet - feet.mean(axis=0)))
        grid = np.meshgrid(np.linspace(-0.9, 0.9, 7), np.linspace(-0.6, 0.6, 5))
        self.scan_points = sim.tensor(np.stack(grid, axis=-1).reshape(-1, 2) * math.sqrt(self.height))

        self.ground = HeightMap(sim)
        self.curriculum = Curriculum(self.terrain, sim, self.root) if self.terrain else None
        self.command_low, self.command_high = sim.tensor([self.forward_speed, self.sideways_speed, self.yaw_rate]).T
        self.command = sim.buffer("command", 3)
        self.error = sim.buffer("error", 2)  # of the planar velocity, and of the yaw rate
        self.episode_error = sim.buffer("episode_error")
        self.base_height = sim.buffer("base_height")

    def act(self, sim: Sim, action: Tensor) -> Tensor:
        offsets = action.clamp(-MAX_ACTION, MAX_ACTION) * self.scales
        return self.stand_ctrl.expand(sim.num_envs, -1).index_add(1, self.servos, offsets)

    def measure(self, sim: Sim) -> None:
        planar = (self.command[:, :2] - sim.sensor("velocity")[:, :2]).norm(dim=1)
        torch.stack([planar, (self.command[:, 2] - sim.sensor("gyro")[:, 2]).abs()], dim=1, out=self.error)
        self.episode_error += planar
        self.base_height.copy_(self.ground.clearance(sim.sensor("position")))

    def terminations(self, sim: Sim) -> dict[str, Tensor]:
        return {"fell": (sim.sensor("up")[:, 2] < math.cos(MAX_TILT)) | (self.base_height < MIN_HEIGHT * self.tall)}

    def rewards(self, sim: Sim) -> dict[str, Tensor]:
        swing = (self._clock(sim) + self.foot_phase).sin()  # positive while a foot should be in the air
        contact = self._feet("contact")[..., 0] > 0
        off_arc = (swing - self._foot_heights() / self.lift).clamp(-0.7, 1.2) * (swing > 0)
        torque = sim.actuator_force.index_select(1, self.servos) / self.usual_torque
        return {
            "alive": torch.ones_like(self.base_height),
            "track_velocity": (-2.5 * self.error[:, 0]).exp(),
            "track_yaw": (-1.5 * self.error[:, 1]).exp(),
            "gait": torch.where(contact, -swing, swing).mean(dim=1),
            "foot_lift": -off_arc.square().mean(dim=1),
            "slip": -(self._feet("velocity")[..., :2].square().sum(dim=2) * contact).mean(dim=1),
            "tilt": -sim.sensor("up")[:, :2].square().sum(dim=1),
            "height": -(self.base_height / self.tall - 1).square(),
            "bounce": -sim.sensor("velocity")[:, 2].square(),
            "wobble": -sim.sensor("gyro")[:, :2].square().sum(dim=1),
            "pose": -self._joint_offsets(sim).square().mean(dim=1),
            "action_rate": -(sim.action - sim.last_action).square().mean(dim=1),
            "torque": -torque.square().sum(dim=1),
        }

    def metrics(self, sim: Sim) -> dict[str, Tensor]:
        metrics = {"tracking_error": self.error[:, 0], "yaw_error": self.error[:, 1]}
        return metrics | ({"terrain_level": self.curriculum.level.float()} if self.curriculum else {})

    def advance(self, sim: Sim, terminated: Tensor, truncated: Tensor) -> None:
        running = ~(terminated | truncated)
        self._draw_command(sim, running & (sim.episode_step % max(1, round(self.command_seconds / sim.dt)) == 0))
        push(sim, self.root, self.push_speed, self.push_seconds)
        if self.curriculum:
            self.curriculum.keep_on_tile(sim, running)
            self.curriculum.update(sim, truncated & (self.episode_error < 0.35 * sim.episode_step), terminated)

    def observe(self, sim: Sim) -> dict[str, dict[str, Tensor]]:
        clock, base = self._clock(sim), sim.sensor("position")
        sensed = {  # what a real robot has, and the noise on each
            "gyro": (sim.sensor("gyro"), 0.2),
            "up": (sim.sensor("up"), 0.05),
            "joint_positions": (self._joint_offsets(sim), 0.01),
            "joint_velocities": (sim.qvel.index_select(1, self.speeds), 1.0),
            "last_action": (sim.action.clamp(-MAX_ACTION, MAX_ACTION), 0.0),
            "command": (self.command, 0.0),
            "clock": (torch.cat([clock.sin(), clock.cos()], dim=1), 0.0),
        }
        if self.height_scan:
            points = base[:, None, :2] + _turned(self.scan_points, sim.sensor("forward"))
            sensed["height_scan"] = (base[:, 2:3] - self.ground(points) - self.tall, 0.01)
        privileged = {
            "velocity": sim.sensor("velocity"),
            "height": self.ground.clearance(base),
            "foot_heights": self._foot_heights(),
            "foot_contacts": self._feet("contact") > 0,
        }
        return {
            "policy": {name: noisy(sim, value, self.noise * noise) for name, (value, noise) in sensed.items()},
            "critic": {name: value for name, (value, _) in sensed.items()} | privileged,
        }

    def reset(self, sim: Sim, mask: Tensor) -> None:
        self._draw_command(sim, mask)
        noise = sim.uniform(-1.0, 1.0, (sim.num_envs, self.num_actions)) * self.start_noise
        sim.write("qpos", self.stand_qpos.expand(sim.num_envs, -1).index_add(1, self.positions, noise), mask)
        if sim.model.na:  # servos with a lag
            sim.write("act", self.stand_act, mask)

        xy, z, quat = sim.joint(self.root).qpos.split([2, 1, 4], dim=1)
        if self.curriculum:
            xy = self.curriculum.start_positions(sim)
        yaw = sim.uniform(-math.pi, math.pi, (sim.num_envs, 1))
        footprint = xy[:, None] + _turned(self.footprint, torch.cat([yaw.cos(), yaw.sin()], dim=1))
        z = z + self.ground(footprint).amax(dim=1, keepdim=True) + 0.02 * self.tall
        w, i, j, k = quat.unbind(dim=1)
        quat = (yaw / 2).cos() * quat + (yaw / 2).sin() * torch.stack([-k, -j, i, w], dim=1)
        sim.write("qpos", torch.cat([xy, z, quat], dim=1), mask, joint=self.root)

    def _draw_command(self, sim: Sim, mask: Tensor) -> None:
        drawn = sim.uniform(self.command_low, self.command_high, self.command.shape)
        torch.where(mask[:, None], drawn, self.command, out=self.command)

    def _clock(self, sim: Sim) -> Tensor:
        return sim.episode_step[:, None] * (2 * math.pi * sim.dt / self.stride)

    def _joint_offsets(self, sim: Sim) -> Tensor:
        return sim.qpos.index_select(1, self.positions) - self.stand_joints

    def _feet(self, kind: str) -> Tensor:
        """(num_envs, feet, n)."""
        return torch.stack(self.foot_sensors[kind], dim=1)

    def _foot_heights(self) -> Tensor:
        return self.ground.clearance(self._feet("position")) - self.foot_rest


def _alternate(feet: np.ndarray) -> np.ndarray:
    """0 or 1 for each foot, so that neighbours along a side, and across the body, differ."""
    ahead, left = feet[:, 0], feet[:, 1] > 1e-6
    row = ((ahead[:, None] < ahead) & (left[:, None] == left)).sum(axis=1)
    groups: np.ndarray = (row + left) % 2
    return groups


def _turned(points: Tensor, heading: Tensor) -> Tensor:
    """`points`, (n, 2), turned about the vertical to each env's `heading` vector: (num_envs, n, 2)."""
    cos, sin = torch.nn.functional.normalize(heading[:, :2], dim=1).split(1, dim=1)
    x, y = points.unbind(dim=1)
    return torch.stack([cos * x - sin * y, sin * x + cos * y], dim=2)
