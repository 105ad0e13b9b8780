"""`Drills`: practice of the moments before a stumble. A good policy stumbles too seldom to learn from it otherwise."""

import math

import numpy as np
import torch
from torch import Tensor

from unilab.env.sim import Sim

_SHARE, _SECONDS = 0.4, 2.0  # of all steps, and of one drill
_FEWEST, _MOST = 30, 1000  # moments: with fewer it would learn them by heart, and older ones it has mastered
_SPREAD = 2 / 3, 4 / 3  # of the other episodes' length, so that they do not all end together


class Drills:
    """For `setup`. While it is on, some episodes are short, and start from a state that led to a stumble in any env.

    A state is kept `every` so many seconds of an episode, and a drill starts one to two of those before the stumble.
    `carried`, (num_envs, n), is kept and restored with it. The other episodes end after about `episode_seconds`.

    Attributes:
        is_drill: bool (num_envs,).
    """

    def __init__(self, sim: Sim, every: float, carried: Tensor, episode_seconds: float) -> None:
        self._sim, self._every, self._carried = sim, every, carried
        self._fields = ["qpos", "qvel", "act"] if sim.model.na else ["qpos", "qvel"]
        self._widths = [*(getattr(sim, name).shape[1] for name in self._fields), carried.shape[1]]
        self._recent = sim.buffer("drill_recent", (2, sum(self._widths)))
        self._moments = sim.buffer("drill_moments", (_MOST + 1, sum(self._widths)), persistent="env", per_env=False)
        self._count = sim.buffer("drill_count", 1, torch.int64, persistent="env", per_env=False)
        self.is_drill, self._has_stumbled = (sim.buffer(x, dtype=torch.bool) for x in ("is_drill", "has_stumbled"))
        self._is_on = sim.tensor(False, torch.bool)
        self._chance = 1 / (1 + (1 / _SHARE - 1) * _SECONDS / episode_seconds)
        self._seconds = sim.tensor(episode_seconds * np.linspace(*_SPREAD, sim.num_envs))

    def switch(self, on: bool) -> None:
        """For `before_training` and `before_evaluation`."""
        self._is_on.fill_(on)

    def is_over(self) -> Tensor:
        """For `truncations`."""
        seconds = torch.where(self.is_drill, _SECONDS, self._seconds)
        return self._is_on & (self._sim.episode_step >= seconds / self._sim.dt)

    def note(self, stumbles: Tensor) -> None:
        """For `advance`. An episode's first stumble counts, once training has eased in."""
        sim, step = self._sim, self._sim.episode_step
        has_past = step > math.ceil(2 * self._every / sim.dt)
        counts = stumbles & ~self._has_stumbled & has_past & self._is_on & (sim.difficulty >= 1)
        self._has_stumbled.logical_or_(stumbles)
        places = counts.cumsum(dim=0) - 1
        counts = counts & (places < _MOST)
        rows = torch.where(counts, (self._count + places) % _MOST, _MOST)  # the last row takes the rest, as zeros
        self._moments.index_copy_(0, rows, torch.where(counts[:, None], self._recent[:, 0], 0.0))
        self._count.add_(counts.sum())

        now = torch.cat([*(getattr(sim, name) for name in self._fields), self._carried], dim=1)
        is_due = (step + 0.5) * sim.dt % self._every < sim.dt
        self._recent.copy_(torch.where(is_due[:, None, None], torch.stack([self._recent[:, 1], now], 1), self._recent))

    def reset(self, mask: Tensor) -> None:
        """After the usual start."""
        sim, (chance, which) = self._sim, self._sim.uniform(0.0, 1.0, (2, self._sim.num_envs))
        starts = mask & self._is_on & (self._count >= _FEWEST) & (chance < self._chance)
        *state, carried = self._moments[(which * self._count.clamp(max=_MOST)).long()].split(self._widths, dim=1)
        for name, values in zip(self._fields, state, strict=True):
            sim.write(name, values, starts)
        self._carried.copy_(torch.where(starts[:, None], carried, self._carried))
        self.is_drill.logical_or_(starts)
