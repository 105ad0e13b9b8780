"""In-hand rotation: any hand turns a cube in its palm, by feel.

To change more than a term or two, copy this file: unilab train task=my_spin.py:Spin
"""

import math
from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from unilab import Sim
from unilab.robots import Actions, JointAction, Robot
from unilab.robots.rotations import difference, to_matrix
from unilab.tasks import parts
from unilab.tasks.parts import Positive

NOISE, BIAS = {"joint_positions": 0.01}, {"joint_positions": 0.015}  # rad either way: in each step, and all the time
START_NOISE = 0.05  # rad
MAX_DROP, MAX_STRAY = 1.0, 1.5  # cube sizes below where it started, and to the side
PASSING_RATE = 0.5  # rad/s on average, for `success`


class Spin(parts.HandTask):
    """Actions move the fingers' targets. `HandTask` has the settings for the hand and the cube.

    Attributes:
        hand: The `Robot`.
        turning: (num_envs, 3): the cube's mean angular velocity in the last step, about the world's axes, in rad/s.
    """

    top_rate: Positive = 2.0
    """In rad/s, anticlockwise from above. Faster earns no more."""
    joint_speed: Annotated[float, Field(gt=0, le=100)] = 4.0
    """In rad/s, for an action of 1."""
    noise: Annotated[float, Field(ge=0, le=100)] = 1.0
    """A factor on the encoders' noise."""

    max_episode_seconds: Positive = 10.0
    reward_weights: dict[str, float] = {
        "spin": 1.0,  # per rad/s
        "wobble": 0.05,  # per rad/s about level axes
        "stray": 0.5,  # per cube size
        "pose": 0.3,  # per rad²
        "action_rate": 0.05,
        "drop": 20.0,
    }

    preset: ClassVar = "spin"

    def setup(self, sim: Sim) -> None:
        self.hand = Robot(sim)
        self._driven, self._tips = self.hand.joints(*self.joints), self.hand.sites(r"fingertip\d+")
        self._servos = JointAction(self._driven, scale=self.joint_speed, relative=True)
        self._actions, self.num_actions = Actions(self._servos), len(self._driven)
        self._start = sim.tensor(sim.model.body("cube").pos)
        self.turning, self._last_quat = sim.buffer("turning", 3), sim.buffer("last_quat", 4)
        self._turned = sim.buffer("turned")
        self._noise = parts.Noise(sim, {"joint_positions": self._driven.position}, NOISE, self.noise, BIAS)

    def act(self, sim: Sim, action: Tensor) -> Tensor:
        self._last_quat.copy_(sim.joint("cube").qpos[:, 3:])
        return self._actions(action)

    def measure(self, sim: Sim) -> None:
        """From how far it has turned, since a rattling cube has a velocity but goes nowhere."""
        self.turning.copy_(difference(sim.joint("cube").qpos[:, 3:], self._last_quat) / sim.dt)
        self._turned.add_(self.turning[:, 2] * sim.dt)

    def terminations(self, sim: Sim) -> dict[str, Tensor]:
        return {"dropped": self.is_dropped(sim)}

    def rewards(self, sim: Sim) -> dict[str, Tensor]:
        return {
            "spin": self.turning[:, 2].clamp(-self.top_rate, self.top_rate),
            "wobble": -self.turning[:, :2].norm(dim=1).clamp(max=2 * self.top_rate),
            "stray": -self._offset(sim)[:, :2].norm(dim=1),
            "pose": -(self._driven.position - self._driven.default_position).square().mean(dim=1),
            "action_rate": -(sim.action.clamp(-1, 1) - sim.last_action.clamp(-1, 1)).square().mean(dim=1),
            "drop": -self.is_dropped(sim).float(),
        }

    def metrics(self, sim: Sim) -> dict[str, Tensor]:
        is_fast = self._turned > PASSING_RATE * sim.dt * sim.episode_step
        return {"success": is_fast & ~self.is_dropped(sim), "spin_rate": self.turning[:, 2]}

    def observe(self, sim: Sim) -> dict[str, dict[str, Tensor]]:
        """A real hand has only its encoders. How far a finger lags behind its target tells of its load."""
        cube = sim.joint("cube")
        axes = to_matrix(cube.qpos[:, 3:])
        sensed = {
            "joint_positions": self._driven.position - self._driven.default_position,
            "joint_targets": self._servos.targets - self._driven.default_position,
            "last_action": sim.action.clamp(-1, 1),
        }
        privileged = {
            "cube_position": self._offset(sim),
            "cube_yaw": self._yaw_of_faces(axes),
            "cube_tilt": (axes[:, :2] * axes[:, 2:] ** 3).sum(dim=2),  # zero with any face up
            "cube_velocity": torch.cat([cube.qvel[:, :3], (axes * cube.qvel[:, None, 3:]).sum(dim=2)], dim=1),
            "fingertips": (self._tips.position - cube.qpos[:, None, :3]).flatten(1),
        }
        return {"policy": self._noise.add(sensed), "critic": sensed | privileged}

    def reset(self, sim: Sim, mask: Tensor) -> None:
        self.hand.reset(mask, START_NOISE)
        half_yaw = sim.uniform(0.0, math.pi, (sim.num_envs, 1))
        zero = torch.zeros_like(half_yaw)
        pose = [self._start.expand(sim.num_envs, -1), half_yaw.cos(), zero, zero, half_yaw.sin()]
        sim.write("qpos", torch.cat(pose, dim=1), mask, joint="cube")

    def export_metadata(self, sim: Sim) -> dict[str, Any]:
        joints = {"joints": self._driven.names, "default": self._driven.default_position.flatten().tolist()}
        terms = {
            "joint_positions": joints | {"units": "rad", "formula": "qpos - default"},
            "joint_targets": joints | {"units": "rad", "formula": "the servo's target - default"},
            "last_action": {"joints": self._driven.names, "units": "1", "formula": "the last output, within ±1"},
            "cube_position": {"units": "cube sizes", "formula": "its centre - start, with the palm's normal as z"}
            | {"start": self._start.tolist(), "cube_size": self.cube_size},
            "cube_yaw": {"units": "1", "formula": "the real and imaginary parts of sum((x + iy)^4) / 2 over its axes"},
            "cube_tilt": {"units": "about rad", "formula": "sum(x * z^3) and sum(y * z^3) over its axes"},
        }
        return {"observations": terms}

    def is_dropped(self, sim: Sim) -> Tensor:
        offset = self._offset(sim)
        return (offset[:, 2] < -MAX_DROP) | (offset[:, :2].norm(dim=1) > MAX_STRAY)

    def _offset(self, sim: Sim) -> Tensor:
        """Of the cube from its start, in cube sizes."""
        return (sim.joint("cube").qpos[:, :3] - self._start) / self.cube_size

    def _yaw_of_faces(self, axes: Tensor) -> Tensor:
        """The cosine and sine of four times its yaw, which are the same whichever face is where."""
        x, y = axes[:, 0], axes[:, 1]
        cos, sin = x.square() - y.square(), 2 * x * y  # of twice each axis' yaw, and zero for one that points up
        return torch.stack([(cos.square() - sin.square()).sum(dim=1), (2 * cos * sin).sum(dim=1)], dim=1) / 2
