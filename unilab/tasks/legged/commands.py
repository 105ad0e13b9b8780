"""`Joystick`: the commands of a walking task, which are random, or zero for a while, or what a user steers."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unilab.env.sim import Sim
from unilab.errors import ConfigError

STOP_BELOW = 0.03
"""A command whose norm is less than this means "stand"."""
STOPPING_SECONDS = 1.0
"""Told to stand, a robot takes ever smaller steps for this long."""
_STOP_LENGTH = 0.3  # on average, as a share of the time between two commands


class Joystick:
    """
    Attributes:
        command: (num_envs, n).
        rest: (num_envs, 1): 0 while a robot is told to move, rising to 1 as it stops. None if it never stands.
    """

    def __init__(
        self, sim: Sim, ranges: Tensor, draw: Callable[[Sim, Tensor], None], seconds: float, stops: float | None
    ) -> None:
        """`draw` writes random commands where its mask is set, and each lasts `seconds`.

        In that time there are so many `stops` on average, if the `ranges` allow zero. With None, it never stands.
        """
        self.command, self._draw = sim.buffer("command", len(ranges)), draw
        self.rest = None if stops is None else sim.buffer("unilab_rest", 1)
        self._steps = max(1, round(min(seconds / sim.dt, 2**60)))
        self._stop_chance = sim.tensor((stops or 0) / self._steps) * ((ranges[:, 0] <= 0) & (ranges[:, 1] >= 0)).all()
        self._is_steered, self._held = sim.tensor(False, torch.bool), torch.zeros_like(self.command)

    def reset(self, sim: Sim, mask: Tensor) -> None:
        self._draw(sim, mask)
        self._hold()

    def advance(self, sim: Sim, ended: Tensor) -> None:
        stays = ended.logical_or(sim.episode_step % self._steps)
        if self.rest is None:
            self._draw(sim, ~stays)
            self._hold()
            return
        # Stops begin and end at random, so that a policy meets them at every point of its stride.
        chance = sim.uniform(0.0, 1.0, self.rest.shape)
        sets_off = chance * self.rest > 1 - 1 / max(2.0, _STOP_LENGTH * self._steps)
        self._draw(sim, sets_off[:, 0] >= stays)  # `sets_off | ~stays`, in one kernel
        self.command.masked_fill_(chance < self._stop_chance, 0.0)
        self._hold()
        is_stopped = self.command.norm(dim=1, keepdim=True) < STOP_BELOW
        torch.minimum(self.rest + sim.dt / STOPPING_SECONDS, is_stopped, out=self.rest)

    def leave_out_stops(self) -> None:
        self._stop_chance.zero_()

    def steer(self, command: Any) -> None:
        if command is not None:
            self.command.copy_(self._held.copy_(self._checked(command)))
        self._is_steered.fill_(command is not None)

    def _checked(self, command: Any) -> Tensor:
        shapes = self.command.shape[1:], self.command.shape
        try:
            values = torch.as_tensor(command if isinstance(command, Tensor) else np.array(command)).detach().float()
        except (TypeError, ValueError, RuntimeError):
            values = torch.zeros(())
        # The env's own check finds a NaN in a tensor on the GPU, with no wait.
        if values.shape not in shapes or (values.device.type == "cpu" and not values.isfinite().all()):
            given = f"a tensor of shape {tuple(values.shape)}" if values.numel() > 12 else repr(command)
            raise ConfigError(
                f"steer() takes finite numbers of shape {tuple(shapes[0])} or {tuple(shapes[1])}, or None, not {given}."
            )
        return values

    def _hold(self) -> None:
        torch.where(self._is_steered, self._held, self.command, out=self.command)
