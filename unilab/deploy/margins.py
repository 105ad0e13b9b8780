"""How near each joint comes to its limits, in any substep."""

from typing import TypedDict

import numpy as np
import torch

from unilab.env.torch_env import TorchEnv
from unilab.robots.actuators import speed_limit, torque_limits
from unilab.robots.drives import drives


class Margin(TypedDict):
    """In N m and rad/s, or N and m/s. A limit that the model lacks is None."""

    peak_torque: float
    rms_torque: float
    torque_limit: float | None
    peak_speed: float
    speed_limit: float | None


class Margins:
    """Call `note` after each substep."""

    def __init__(self, env: TorchEnv) -> None:
        self._model, self._drives = env.sim.model, drives(env.sim.model)
        self._torques, self._speeds = env.sim.qfrc_actuator, env.sim.qvel
        self._peak_torque, self._peak_speed = torch.zeros_like(self._speeds), torch.zeros_like(self._speeds)
        self._squares, self._count = torch.zeros_like(self._speeds, dtype=torch.float64), 0

    def note(self) -> None:
        torch.maximum(self._peak_torque, self._torques.abs(), out=self._peak_torque)
        torch.maximum(self._peak_speed, self._speeds.abs(), out=self._peak_speed)
        self._squares += self._torques.square()
        self._count += 1

    def by_joint(self) -> dict[str, Margin]:
        model, margins = self._model, {}
        for joint, drive in self._drives.items():
            dof, speed = model.jnt_dofadr[joint], speed_limit(model, drive)
            limit = float(np.abs(torque_limits(model, joint, drive.actuator, drive.gear)).max())
            margins[model.joint(joint).name] = Margin(
                peak_torque=float(self._peak_torque[:, dof].max()),
                rms_torque=float((self._squares[:, dof].mean() / self._count).sqrt()),
                torque_limit=limit if np.isfinite(limit) else None,
                peak_speed=float(self._peak_speed[:, dof].max()),
                speed_limit=speed if np.isfinite(speed) else None,
            )
        return margins
