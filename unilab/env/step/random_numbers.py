"""Random numbers for a step: one block, filled outside the graphs, of which every draw owns a fixed slice."""

import math
import os

import numpy as np
import torch
from torch import Tensor

from unilab.errors import TaskError

_STRIDE = 0x9E3779B97F4A7C15  # between two steps' seeds. It is odd, so that none comes twice
_FIRST = ("reset", "advance")  # they draw starts, commands and pushes
_LAST = ("observe", "randomize", "delay", "control")  # a setting turns these on or off


class RandomNumbers:
    """Uniform numbers in [0, 1).

    Each phase of the step (a task method, or the env's own) has its own stretch of the block. So a phase that the host
    skips shifts no other's numbers, and one that runs twice in a step gets the same ones.

    Each step has a seed of its own, and what makes an episode comes first in the block. So with one seed, envs get the
    same starts, commands and pushes, however much noise, randomisation or delay draws after them.
    """

    def __init__(self, seed: int, device: torch.device) -> None:
        self.generator = torch.Generator(device)
        self.seed(seed)
        self.block = torch.zeros(0, dtype=torch.float32, device=device)
        self.is_calm = False
        """All draws but those of `reset` and `advance` are then 0.5, which leaves out any noise."""
        self._frozen = False  # until then, draws come straight from the generator and are counted
        self._sizes: dict[str, int] = {}
        self._starts: dict[str, int] = {}
        self._slices: dict[tuple[str, int, tuple[int, ...]], Tensor] = {}
        self._phase: str | None = None
        self._used = 0

    def seed(self, seed: int) -> None:
        self.generator.manual_seed(rank_seed(seed))

    def enter(self, phase: str | None) -> None:
        """Start a phase. With None, as in `setup` or between steps, draws come straight from the generator."""
        self._phase, self._used = phase, 0

    def freeze(self) -> None:
        """Lay the block out for the draws seen so far."""
        order = dict.fromkeys([*_FIRST, *(x for x in self._sizes if x not in _LAST), *_LAST])
        self._sizes = {phase: self._sizes[phase] for phase in order if phase in self._sizes}
        self._starts = dict(zip(self._sizes, np.cumsum([0, *self._sizes.values()]).tolist(), strict=False))
        self.block = self.block.new_zeros(sum(self._sizes.values()))
        self._frozen = True

    @property
    def episode_draws(self) -> Tensor:
        """The stretch of the block that gives starts, commands and pushes."""
        return self.block[: sum(self._sizes.get(x, 0) for x in _FIRST)]

    def refill(self, phase: str | None = None) -> None:
        """Draw the whole block afresh, or the stretch of one phase."""
        if phase is None:  # a generator's state holds its seed, so a checkpoint has it too
            self.generator.manual_seed((self.generator.initial_seed() + _STRIDE) % 2**63)
            self.block.uniform_(generator=self.generator)
            if self.is_calm:
                self.block[len(self.episode_draws) :] = 0.5
        elif phase in self._starts and not self.is_calm:
            self.block.narrow(0, self._starts[phase], self._sizes[phase]).uniform_(generator=self.generator)

    def take(self, shape: tuple[int, ...]) -> Tensor:
        """The next numbers of this phase. A view of the block: do not change it in place."""
        phase, start = self._phase, self._used
        self._used += math.prod(shape)
        if phase is None or not self._frozen:
            if phase is not None:
                self._sizes[phase] = max(self._used, self._sizes.get(phase, 0))
            return torch.rand(shape, generator=self.generator, dtype=torch.float32, device=self.block.device)
        if self._used > self._sizes.get(phase, 0):
            raise TaskError(
                phase,
                f"The task's {phase}() drew more random numbers than it did when the env was built. "
                "Draw the same shapes in every step, and choose between them with torch.where.",
            )
        if (key := (phase, start, shape)) not in self._slices:
            self._slices[key] = self.block.narrow(0, self._starts.get(phase, 0) + start, self._used - start).view(shape)
        return self._slices[key]


def rank_seed(seed: int, stream: int = 0, rank: int | None = None) -> int:
    """A seed of this process's own: under torchrun or Slurm, workers that share `seed` differ by their global rank."""
    rank = int(os.environ.get("RANK", 0)) if rank is None else rank
    return int(np.random.SeedSequence([seed, rank, stream]).generate_state(1)[0])
