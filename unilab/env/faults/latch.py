"""Faults latch in tensors on the device. The `Monitor` reads them later, without waiting."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from unilab.config.env import EnvCfg
from unilab.env.step.context import StepContext
from unilab.env.step.state_store import Lifetime

# A fault is one integer, step * _SLOTS + slot, where slots number the checks in the order in which a step makes them.
# So the first fault is the smallest, and latching is a `minimum`.
_SLOTS = 2**20
NO_FAULT = 2**62
_SOURCES = ("action", "ctrl", "physics", "reward", "observation")


class Span(NamedTuple):
    """Neighbouring columns of a tensor, and what a fault in them is called."""

    width: int
    term: str | None = None
    agent: str | None = None


class Latch:
    """Everything here is mask-only and can be replayed.

    Attributes:
        faulty: The envs that made a non-finite value in this episode, which ends it.
        record: int64 (5, num_envs): each env's first fault, its last divergence's step, and its counts of episodes that
            ended, diverged and overflowed.
    """

    def __init__(self, context: StepContext, cfg: EnvCfg) -> None:
        sim, store = context.sim, context.store
        self._sim, self._backend, self._may_branch = sim, context.backend, context.may_branch
        self._raise_on_divergence = cfg.on_divergence == "raise"
        self.faulty = store.allocate("env/faulty", Lifetime.EPISODE, dtype=torch.bool)
        self.record = store.allocate("env/faults", Lifetime.ENV, (5, sim.num_envs), torch.int64, per_env=False)
        self._first, self._last_divergence, self._ended, self._diverged, self._overflowed = self.record
        self._checks: dict[int, tuple[str, Span]] = {_first_slot("physics"): ("physics", Span(1))}
        self._no_fault = sim.tensor(NO_FAULT, torch.int64)  # a Python number in `where` would cost a kernel
        self.clear()

    def columns(self, source: str, spans: Sequence[Span]) -> Tensor:
        """Name the columns of a tensor that `check_finite` will see."""
        start = _first_slot(source) + sum(known == source for known, _ in self._checks.values())
        self._checks |= {start + i: (source, span) for i, span in enumerate(spans)}
        slots = np.repeat(np.arange(start, start + len(spans)), [span.width for span in spans])
        before_physics = source in ("action", "ctrl")  # where total_steps does not count this step yet
        return self._sim.tensor(slots + _SLOTS * before_physics, torch.int64)

    def check_finite(self, values: Tensor, columns: Tensor) -> bool:
        """Latch any non-finite entry of `values`, (num_envs, n). Returns False if there surely is none."""
        if values.numel() == 0 or (self._may_branch and math.isfinite(values.sum())):
            return False
        slot = torch.where(values.abs() < math.inf, self._no_fault, columns).amin(dim=1)
        self.faulty |= slot < NO_FAULT
        self._latch(slot)
        return True

    def count(self, ended: Tensor, diverged: Tensor) -> None:
        self._ended += ended
        self._diverged += diverged
        torch.where(diverged, self._sim.total_steps, self._last_divergence, out=self._last_divergence)
        self.count_overflow(ended)
        if self._raise_on_divergence:
            self._latch(torch.where(diverged, _first_slot("physics"), NO_FAULT))

    def count_overflow(self, ended: Tensor) -> None:
        """Call before the backend's reset, which clears its flag."""
        self._overflowed += self._backend.overflow & ended

    def clear(self) -> None:
        self._first.fill_(NO_FAULT)

    def describe(self, code: int) -> tuple[int, str, Span]:
        """The step, source and columns of a fault."""
        step, slot = divmod(code, _SLOTS)
        return step, *self._checks[slot]

    def _latch(self, slot: Tensor) -> None:
        torch.minimum(self._first, slot.add(self._sim.total_steps, alpha=_SLOTS), out=self._first)


def _first_slot(source: str) -> int:
    return _SOURCES.index(source) * (_SLOTS // len(_SOURCES))
