"""`Joystick`: the commands of a walking task, which are random, or zero for a while, or what a user steers."""

from collections.abc import Sequence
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
    """For `setup`: commands within `ranges`, (n, 2), which may be changed in place. Each lasts `seconds`.

    In that time there are so many `stops` on average, if the ranges allow zero. With None, the robot never stands.
    `zeros` has each column's chance of being zero in a new command.

    Attributes:
        command: (num_envs, n).
        rest: (num_envs, 1): 0 while a robot is told to move, rising to 1 as it stops.
    """

    def __init__(
        self, sim: Sim, ranges: Tensor, seconds: float, stops: float | None = None, zeros: Sequence[float] = ()
    ) -> None:
        self._zeros = sim.tensor(zeros) * ((ranges[:, 0] <= 0) & (ranges[:, 1] >= 0)) if zeros else None
        self._sim, self._ranges, self._can_stand = sim, ranges, stops is not None
        self.command, self.rest = sim.buffer("command", len(ranges)), sim.buffer("unilab_rest", 1)
        self._steps = max(1, round(min(seconds / sim.dt, 2**60)))
        self._stop_chance = sim.tensor((stops or 0) / self._steps) * ((ranges[:, 0] <= 0) & (ranges[:, 1] >= 0)).all()
        self._swerve_chance = sim.tensor(0.0)
        self._is_steered, self._held = sim.tensor(False, torch.bool), torch.zeros_like(self.command)

    def reset(self, mask: Tensor) -> None:
        self._draw(mask)
        self._hold()

    def advance(self, ended: Tensor) -> None:
        sim = self._sim
        is_due = ~ended & (sim.episode_step % self._steps == 0)
        if not self._can_stand:
            self.reset(is_due)
            return
        # Stops begin and end at random, so that a policy meets them at every point of its stride.
        chance = sim.uniform(0.0, 1.0, self.rest.shape)
        sets_off = chance * self.rest > 1 - 1 / max(2.0, _STOP_LENGTH * self._steps)
        swerves = (chance > 1 - self._swerve_chance) & (self.rest == 0)
        self._draw((sets_off | swerves)[:, 0] | is_due)
        self.command.masked_fill_(chance < self._stop_chance, 0.0)
        self._hold()
        is_stopped = self.command.norm(dim=1, keepdim=True) < STOP_BELOW
        self.rest.copy_(torch.minimum(self.rest + sim.dt / STOPPING_SECONDS, is_stopped))

    def fading(self, meaning: dict[str, Any]) -> dict[str, Any]:
        """For `export_metadata`: the `meaning` of a term, once that is multiplied by 1 - `rest`."""
        formula = (
            f"{meaning['formula']}, times 1 - rest. In each step rest grows by control_period / stopping_seconds, up "
            "to 1, if the command's norm is under stop_below. Otherwise, and at the start, it is 0"
        )
        fading = {"formula": formula, "stop_below": STOP_BELOW, "stopping_seconds": STOPPING_SECONDS}
        return meaning | fading if self._can_stand else meaning

    def swerve(self, times: float) -> None:
        """From now on, a robot that can stand gets so many further commands in `seconds` as it moves, at random."""
        self._swerve_chance.fill_(times / self._steps)

    def leave_out_stops(self) -> None:
        """From now on, only `steer` makes a robot stand."""
        self._stop_chance.zero_()

    def steer(self, command: Any) -> None:
        """Hold a command, of shape (n,) or (num_envs, n), through resets. With None, commands are random again."""
        if command is not None:
            self.command.copy_(self._held.copy_(self._checked(command)))
        else:
            self._draw(self._is_steered.expand(len(self.command)))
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

    def _draw(self, mask: Tensor) -> None:
        drawn = self._sim.uniform(self._ranges[:, 0], self._ranges[:, 1], self.command.shape)
        if self._zeros is not None:
            drawn = drawn * (self._sim.uniform(0.0, 1.0, drawn.shape) >= self._zeros)
        torch.where(mask[:, None], drawn, self.command, out=self.command)

    def _hold(self) -> None:
        torch.where(self._is_steered, self._held, self.command, out=self.command)
