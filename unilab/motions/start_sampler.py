"""Adaptive sampling of the clips and the frames at which tracking episodes start."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from unilab.env.sim import Sim

_BIN_SECONDS, _LEAD_SECONDS = 0.5, 1.0
_MEMORY_SECONDS, _MEMORY_PASSES = 10.0, 30  # failures fade in that time, or as all frames are played that often
_SHARES = 0.1, 0.6, 0.3  # of the starts: at a clip's first frame, anywhere, and before failures
_DRILL_SECONDS = 2.0, 3.0


class StartSampler:
    """Draws the frames at which episodes start: more often shortly before those at which they have lately failed.

    Frames are counted through all the clips, one after another.

    Attributes:
        firsts, lasts: int64 (clips,).
    """

    def __init__(self, sim: Sim, lengths: Sequence[int], fixed: int | None = None) -> None:
        """For `setup`, with each clip's frames. With `fixed`, episodes start that many frames into a clip."""
        firsts = np.cumsum([0, *lengths[:-1]])
        self.firsts, self.lasts = (sim.tensor(x, torch.int64) for x in (firsts, firsts + lengths - 1))
        edges = [
            first + np.linspace(0, length - 1, math.ceil((length - 1) * sim.dt / _BIN_SECONDS) + 1).round()
            for first, length in zip(firsts, lengths, strict=True)
        ]
        self._bin_starts = sim.tensor(np.concatenate([x[:-1] for x in edges]), torch.int64)
        self._bin_lengths = sim.tensor(np.concatenate([np.diff(x) for x in edges]))
        self._bins, self._lead = len(self._bin_starts), round(_LEAD_SECONDS / sim.dt)
        self._decay = math.exp(-1 / max(_MEMORY_SECONDS / sim.dt, _MEMORY_PASSES * sum(lengths) / sim.num_envs))
        self._failures = sim.buffer("failures", self._bins, per_env=False)
        self._fixed = sim.tensor(-1 if fixed is None else fixed, torch.int64)
        self._chosen = sim.tensor([-1] * sim.num_envs, torch.int64)
        self._sim, self._drills = sim, sim.tensor([False] * sim.num_envs, torch.bool)
        self._drill_steps = sim.tensor(np.linspace(*_DRILL_SECONDS, sim.num_envs) / sim.dt)

    def drill(self) -> None:
        """From the end of easing in until `play`, half of the envs have only short episodes, before failures.

        Most of a long motion is soon learned, and a whole episode would spend few of its steps on the rest.
        """
        self._drills.copy_((torch.arange(len(self._drills), device=self._sim.device) % 4 > 1) & (self._fixed < 0))

    def is_drill(self) -> Tensor:
        """bool (num_envs,)."""
        return self._drills & (self._sim.difficulty >= 1)

    def is_drill_over(self) -> Tensor:
        """For `truncations`."""
        return self.is_drill() & (self._sim.episode_step >= self._drill_steps)

    def play(self, clips: Tensor | int, first: int | None = None) -> None:
        """From now on each env plays that clip: from frame `first`, or else from the fixed one or its start."""
        self._chosen[:] = clips
        self._drills.zero_()
        self._fixed.clamp_(min=0) if first is None else self._fixed.fill_(first)

    @property
    def is_sampling(self) -> Tensor:
        """bool (num_envs,)."""
        return self._chosen < 0

    def clip_at(self, frame: Tensor) -> Tensor:
        return torch.searchsorted(self.lasts, frame) if len(self.lasts) > 1 else torch.zeros_like(frame)

    def note(self, frame: Tensor, failed: Tensor) -> None:
        """Once in each step: where each env is, and whether it has failed there."""
        earlier = torch.maximum(frame - self._lead, self.firsts[self.clip_at(frame)])
        bins = torch.searchsorted(self._bin_starts, earlier, right=True) - 1
        # Whole numbers add up to the same in any order, so a GPU's result is repeatable.
        self._failures.mul_(self._decay).add_(torch.zeros_like(self._failures).index_add_(0, bins, failed.float()))

    def draw(self, sim: Sim) -> Tensor:
        """int64 (num_envs,)."""
        first, anywhere, failing = _SHARES
        # A place fails the more often, the more it is tried. With the root, it is tried in step with its failure rate.
        failures = self._failures.sqrt() + 1 / self._bins
        shares = [torch.full_like(failures, anywhere / self._bins), failing * failures / failures.sum()]
        which, within = sim.uniform(0.0, 1.0, (2, sim.num_envs))
        which = torch.where(self.is_drill(), anywhere + failing * which, which)
        bins = torch.searchsorted(torch.cat(shares).cumsum(dim=0), which).clamp(max=2 * self._bins - 1) % self._bins
        frame = self._bin_starts[bins] + (within * self._bin_lengths[bins]).long()
        is_sampled = (which < 1 - first) & (self._fixed < 0)
        any_clip = (within * len(self.lasts)).long().clamp(max=len(self.lasts) - 1)
        clip = torch.where(self.is_sampling, torch.where(is_sampled, self.clip_at(frame), any_clip), self._chosen)
        fixed = self.firsts[clip] + self._fixed.clamp(min=0)
        # The outer choice shows an export that a fixed start depends on no draw, so that it needs no input for it.
        return torch.where(self._fixed < 0, torch.where(is_sampled, frame, fixed), fixed).minimum(self.lasts[clip] - 1)
