"""`Odometry`: how a legged robot moves, from its IMU and its joints alone."""

import torch
from torch import Tensor

from unilab.env.sim import Sim
from unilab.robots.rotations import rotate

_LIFTED = 0.015  # standing heights, at which a foot counts for 37% of a lower one
_SMOOTHING_SECONDS = 0.06


class Odometry:
    """For `setup`. It takes the lowest foot to stand still, and compares the base's movement with a wanted one.

    Attributes:
        velocity_error: (num_envs, 3), in the base's frame: its velocity less the wanted one, smoothed.
        position_error: (num_envs, 3), in the world: how far it is off along the ground, up to `reach` along each axis.
    """

    def __init__(self, sim: Sim, num_feet: int, height: float, reach: float) -> None:
        self._sim, self._lifted, self._reach = sim, _LIFTED * height, sim.tensor([reach, reach, 0])
        self._feet, self._around = sim.buffer("odometry_feet", (2, num_feet, 3), numbered=True).unbind(dim=1)
        self.velocity_error, self.position_error = sim.buffer("odometry", (2, 3), numbered=True).unbind(dim=1)

    def update(self, feet: Tensor, gyro: Tensor, quat: Tensor, wanted: Tensor, wanted_in_world: Tensor) -> None:
        """For `advance`. `feet`, (num_envs, feet, 3), `gyro` and the `wanted` velocity are in the base's frame."""
        dt, around, has_past = self._sim.dt, rotate(quat[:, None], feet), self._sim.episode_step[:, None] > 1
        shares = (-(around + self._around)[..., 2:] / (2 * self._lifted)).softmax(dim=1)
        # An orientation is too noisy to give a velocity, and a gyro's bias would add up in a position.
        velocity = -(shares * ((feet - self._feet) / dt + torch.linalg.cross(gyro[:, None].expand_as(feet), feet))).sum(
            dim=1
        )
        step = -(shares * (around - self._around)).sum(dim=1)
        self.velocity_error.lerp_((velocity - wanted) * has_past, min(1.0, dt / _SMOOTHING_SECONDS))
        moved = self.position_error + (step - dt * wanted_in_world) * has_past
        self.position_error.copy_(moved.clamp(-self._reach, self._reach))
        self._feet.copy_(feet)
        self._around.copy_(around)
