"""Faults latch in tensors on the device, and the host reads them later without waiting."""

import math
import warnings
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from unilab.backends.base import Backend
from unilab.env.config import EnvCfg
from unilab.env.sim import Sim
from unilab.errors import CapacityError, DivergenceError, NonFiniteError, name_envs

# A fault is one integer, step * _SLOTS + slot, where slots number the checks in the order in which a step makes them.
# So the first fault is the smallest, and latching is a `minimum`.
_SLOTS = 2**20
_NO_FAULT = 2**62
_SOURCES = ("action", "ctrl", "physics", "reward", "observation")
_MIN_EVENTS = 10  # fewer divergences or overflows than this are never a rate


class Latch:
    """The device's side. Everything here is mask-only and can be replayed.

    Attributes:
        faulty: The envs that made a non-finite value in this episode, which ends it.
        record: int64 (5, num_envs): each env's first fault, its last divergence's step, and its counts of episodes that
            ended, diverged and overflowed.
    """

    def __init__(self, sim: Sim, backend: Backend, cfg: EnvCfg) -> None:
        self._sim, self._backend, self._raise_on_divergence = sim, backend, cfg.on_divergence == "raise"
        self.faulty = sim.buffer("env/faulty", dtype=torch.bool)
        self.record = sim.buffer("env/faults", (5, sim.num_envs), torch.int64, persistent=True, per_env=False)
        self._first, self._last_divergence, self._ended, self._diverged, self._overflowed = self.record
        self._checks: dict[int, tuple[str, str | None]] = {_first_slot("physics"): ("physics", None)}
        self.clear()

    def columns(self, source: str, widths: Mapping[str, int] | int) -> Tensor:
        """Name the columns of a tensor that `screen` will see: terms and their widths, or one unnamed width."""
        terms: Mapping[str | None, int] = {None: widths} if isinstance(widths, int) else widths  # type: ignore[assignment]
        start = _first_slot(source) + sum(known == source for known, _ in self._checks.values())
        self._checks |= {start + i: (source, term) for i, term in enumerate(terms)}
        slots = np.repeat(np.arange(start, start + len(terms)), list(terms.values()))
        before_physics = source in ("action", "ctrl")  # where total_steps does not count this step yet
        return self._sim.tensor(slots + _SLOTS * before_physics, torch.int64)

    def screen(self, values: Tensor, columns: Tensor, excused: Tensor | None = None) -> Tensor:
        """Latch any non-finite entry of `values`, (num_envs, n), and return them with zeros in its place."""
        if values.numel() == 0 or (self._backend.capabilities.on_host and math.isfinite(values.sum())):
            return values
        slot = torch.where(values.abs() < math.inf, _NO_FAULT, columns).amin(dim=1)
        if excused is not None:
            slot.masked_fill_(excused, _NO_FAULT)
        self.faulty |= slot < _NO_FAULT
        self._latch(slot)
        return values.nan_to_num(0.0, 0.0, 0.0)

    def count(self, ended: Tensor, diverged: Tensor) -> None:
        self._ended += ended
        self._diverged += diverged
        torch.where(diverged, self._sim.total_steps, self._last_divergence, out=self._last_divergence)
        self.count_overflow(ended)
        if self._raise_on_divergence:
            self._latch(torch.where(diverged, _first_slot("physics"), _NO_FAULT))

    def count_overflow(self, ended: Tensor) -> None:
        """Call before the backend's reset, which clears its flag."""
        self._overflowed += self._backend.overflow & ended

    def clear(self) -> None:
        self._first.fill_(_NO_FAULT)

    def describe(self, code: int) -> tuple[int, str, str | None]:
        """The step, source and term of a fault."""
        step, slot = divmod(code, _SLOTS)
        return step, *self._checks[slot]

    def _latch(self, slot: Tensor) -> None:
        torch.minimum(self._first, slot.add(self._sim.total_steps, alpha=_SLOTS), out=self._first)


def _first_slot(source: str) -> int:
    return _SOURCES.index(source) * (_SLOTS // len(_SOURCES))


class Counts(NamedTuple):
    """Episodes since the env was built."""

    ended: int
    diverged: int
    overflow: int


class HostCopy:
    """A host copy of a device tensor that can be asked for now and collected when it has landed."""

    def __init__(self, size: int, device: torch.device) -> None:
        cuda = device.type == "cuda"
        self._tensor = torch.zeros(size, dtype=torch.int64, pin_memory=cuda)
        self._event = torch.cuda.Event() if cuda else None
        self.array = self._tensor.numpy()

    def start(self, source: Tensor) -> None:
        self._tensor.copy_(source, non_blocking=True)
        if self._event is not None:
            self._event.record(torch.cuda.current_stream(source.device))

    def landed(self) -> bool:
        return self._event is None or self._event.query()

    def wait_for(self, source: Tensor) -> None:
        self.array[:] = source.cpu().numpy()


class Monitor:
    """The host's side: reads the latch, and turns it into warnings and errors."""

    def __init__(self, latch: Latch, backend: Backend, cfg: EnvCfg) -> None:
        self._latch, self._backend, self._cfg = latch, backend, cfg
        self._copy = HostCopy(len(self._report()), backend.device)
        self.restart()

    def restart(self) -> None:
        """Forget what was read so far, as after the env's state was replaced. Waits for the device."""
        self._steps, self._pending = 0, False
        self._warned = self.counts()
        self._readings = deque([self._warned])

    def request(self) -> None:
        """After a step: start a copy of the latch if one is due. Never waits."""
        self._steps += 1
        if self._steps >= self._cfg.finite_validation_interval and not self._pending:
            self._copy.start(self._report())
            self._steps, self._pending = 0, True

    def poll(self) -> None:
        """Before a step: report what a copy holds, if it has landed. Never waits."""
        if self._pending and self._copy.landed():
            self._pending = False
            self._judge(self._copy.array)

    def check(self) -> None:
        """Wait for the device, and report."""
        self._copy.wait_for(self._report())
        self._pending = False
        self._judge(self._copy.array)

    def counts(self) -> Counts:
        """Wait for the device, and report nothing."""
        return self._unpack(self._report().cpu().numpy())[2]

    def _report(self) -> Tensor:
        return torch.cat([self._latch.record.flatten(), self._backend.overflow, self._backend.demand])

    def _unpack(self, report: np.ndarray) -> tuple[np.ndarray, np.ndarray, Counts, list[int]]:
        rows, demand = np.split(report, [6 * self._cfg.num_envs])
        first, last_divergence, ended, diverged, overflowed, overflowing = rows.reshape(6, -1)
        counts = Counts(int(ended.sum()), int(diverged.sum()), int(overflowed.sum() + overflowing.sum()))
        return first, last_divergence, counts, demand.tolist()

    def _judge(self, report: np.ndarray) -> None:
        first, last_divergence, counts, demand = self._unpack(report)
        if (code := int(first.min())) < _NO_FAULT:
            self._latch.clear()
            step, source, term = self._latch.describe(code)
            env_ids = np.flatnonzero(first == code).tolist()
            if source == "physics":
                raise DivergenceError(f"The physics diverged at step {step} in {name_envs(env_ids)}. {_STABILISE}")
            raise NonFiniteError(step, source, term, env_ids)
        if counts == self._readings[-1]:
            return

        recent = self._recent(counts)
        episodes = recent.ended + self._cfg.num_envs
        too_many = max(_MIN_EVENTS - 1, self._cfg.max_divergence_rate * episodes)
        rate = f"of the last {episodes} episodes, more than max_divergence_rate={self._cfg.max_divergence_rate}"
        step = int(last_divergence.max())
        latest = f"last at step {step} in {name_envs(np.flatnonzero(last_divergence == step).tolist())}"
        if max(recent.diverged, recent.overflow) > too_many:
            self._readings, self._warned = deque([counts]), counts
            if recent.diverged > too_many:
                raise DivergenceError(f"The physics diverged in {recent.diverged} {rate}; {latest}. {_STABILISE}")
            advice = self._backend.explain_overflow(demand)
            raise CapacityError(f"Contacts or constraints overflowed in {recent.overflow} {rate}. {advice}")

        # Warning each time a count doubles keeps a long run's log short.
        if counts.diverged >= max(1, 2 * self._warned.diverged):
            self._warned = self._warned._replace(diverged=counts.diverged)
            if self._cfg.on_divergence == "reset":
                _warn(f"The physics diverged, {latest}, and that episode was reset ({counts.diverged} so far).")
        if counts.overflow >= max(1, 2 * self._warned.overflow):
            self._warned = self._warned._replace(overflow=counts.overflow)
            advice = self._backend.explain_overflow(demand)
            _warn(f"Contacts or constraints overflowed and were dropped in {counts.overflow} episodes. {advice}")

    def _recent(self, counts: Counts) -> Counts:
        """The counts over about one episode per env, so that a long healthy past cannot hide a bad present."""
        self._readings.append(counts)
        while counts.ended - self._readings[1].ended >= max(100, self._cfg.num_envs):
            self._readings.popleft()
        return Counts(*(now - then for now, then in zip(counts, self._readings[0], strict=True)))


_STABILISE = "Try a smaller sim_dt, the implicitfast integrator, lower gains, or start states that do not overlap."


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=5)
