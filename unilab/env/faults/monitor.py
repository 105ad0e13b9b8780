"""Reads the latch from the host, and turns it into warnings, errors and dumps."""

import warnings
from collections import deque
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from unilab.backends.base import Backend
from unilab.config.env import EnvCfg
from unilab.env.faults.latch import NO_FAULT, Latch
from unilab.env.faults.recorder import Recorder
from unilab.env.step.transfers import HostCopy
from unilab.errors import CapacityError, DivergenceError, NonFiniteError, PhysicsWarning, name_dump, name_envs

_MIN_EVENTS = 10  # fewer divergences or overflows than this are never a rate


class Counts(NamedTuple):
    """Episodes since the env was built."""

    ended: int
    diverged: int
    overflow: int


class _Report(NamedTuple):
    first: np.ndarray
    last_divergence: np.ndarray
    frozen_at: np.ndarray
    counts: Counts
    demand: list[int]

    def first_recorded_divergence(self) -> tuple[int, int] | None:
        """Its env and step."""
        steps = np.where((self.frozen_at > 0) & (self.frozen_at <= self.last_divergence), self.frozen_at, NO_FAULT)
        return (int(steps.argmin()), int(steps.min())) if steps.min() < NO_FAULT else None


class Monitor:
    def __init__(self, latch: Latch, recorder: Recorder, backend: Backend, cfg: EnvCfg) -> None:
        self._latch, self._recorder, self._backend, self._cfg = latch, recorder, backend, cfg
        self._copy = HostCopy(len(self.report()), backend.device)
        self._late_warning: tuple[str, HostCopy, int, int] | None = None  # its dump is on its way: for an env and step
        self.restart()

    def restart(self) -> None:
        """Forget what was read so far, as after the env's state was replaced. Waits for the device."""
        self._steps, self._pending = 0, False
        self._warned = self.counts()
        self._readings = deque([self._warned])
        self._recorder.clear()

    def request(self) -> None:
        """After a step: start a copy of the latch if one is due. Never waits."""
        self._steps += 1
        if self._steps >= self._cfg.finite_validation_interval and not self._pending:
            self._copy.start(self.report())
            self._steps, self._pending = 0, True

    def poll(self) -> None:
        """Before a step: report what a copy holds, if it has landed. Never waits."""
        if self._pending and self._copy.landed() and not self._late_warning:
            self._pending = False
            self._warn_or_raise(self._copy.array)
        self._warn_with_dump(wait=False)

    def check(self, report: np.ndarray | None = None) -> Counts:
        """Wait for the device, unless the caller has just read a `report`. Then warn or raise."""
        self._warn_with_dump(wait=True)
        report = self.report().cpu().numpy() if report is None else report
        self._pending = False
        self._warn_or_raise(report)
        self._warn_with_dump(wait=True)
        return self._unpack(report).counts

    def counts(self) -> Counts:
        """Wait for the device, and report nothing."""
        return self._unpack(self.report().cpu().numpy()).counts

    def dump(self, env: int, step: int, source: str, term: str | None = None) -> Path | None:
        """Wait for the device, and write an env's flight record, for an error that is about to be raised."""
        if not self._recorder.enabled:
            return None
        self._recorder.fetch(env).wait()
        self._recorder.clear()
        return self._recorder.write(env, step, source, term)

    def report(self) -> Tensor:
        """All that the host needs to know, as one int64 tensor."""
        flags, demand = self._backend.overflow.long(), self._backend.demand.long()
        return torch.cat([self._latch.record.flatten(), self._recorder.frozen_at, flags, demand])

    def _unpack(self, array: np.ndarray) -> _Report:
        rows, demand = np.split(array, [7 * self._cfg.num_envs])
        first, last_divergence, ended, diverged, overflowed, frozen_at, overflowing = rows.reshape(7, -1)
        counts = Counts(int(ended.sum()), int(diverged.sum()), int(overflowed.sum() + overflowing.sum()))
        return _Report(first, last_divergence, frozen_at, counts, demand.tolist())

    def _warn_or_raise(self, array: np.ndarray) -> None:
        report = self._unpack(array)
        if report.first.min() < NO_FAULT:
            raise self._first_fault(report)
        if report.counts != self._readings[-1]:
            self._check_rates(report)
        if report.frozen_at.any():
            self._recorder.clear(frozen_until=int(report.frozen_at.max()))

    def _first_fault(self, report: _Report) -> Exception:
        self._latch.clear()
        step, source, (_, term, agent) = self._latch.describe(code := int(report.first.min()))
        env_ids = np.flatnonzero(report.first == code).tolist()
        error: DivergenceError | NonFiniteError = NonFiniteError(step, source, term, env_ids, agent)
        if source == "physics":
            error = DivergenceError(f"The physics diverged at step {step} in {name_envs(env_ids)}. {_STABILISE}")
        frozen_at = int(report.frozen_at[env_ids[0]])  # earlier, if that env had already diverged
        error.dump = self.dump(env_ids[0], *((frozen_at, "physics") if 0 < frozen_at < step else (step, source, term)))
        return error

    def _check_rates(self, report: _Report) -> None:
        counts, recent = report.counts, self._recent(report.counts)
        episodes = recent.ended + self._cfg.num_envs
        too_many = max(_MIN_EVENTS - 1, self._cfg.max_divergence_rate * episodes)
        rate = f"of the last {episodes} episodes, more than max_divergence_rate={self._cfg.max_divergence_rate}"
        step = int(report.last_divergence.max())
        latest = f"last at step {step} in {name_envs(np.flatnonzero(report.last_divergence == step).tolist())}"
        recorded = report.first_recorded_divergence()
        if max(recent.diverged, recent.overflow) > too_many:
            self._readings, self._warned = deque([counts]), counts
            if recent.diverged > too_many:
                error = DivergenceError(f"The physics diverged in {recent.diverged} {rate}; {latest}. {_STABILISE}")
                error.dump = self.dump(*recorded, "physics") if recorded else None
                raise error
            advice = self._backend.explain_overflow(report.demand)
            raise CapacityError(f"Contacts or constraints overflowed in {recent.overflow} {rate}. {advice}")

        # Warning each time a count doubles keeps a long run's log short.
        if counts.diverged >= max(1, 2 * self._warned.diverged):
            self._warned = self._warned._replace(diverged=counts.diverged)
            message = f"The physics diverged, {latest}, and that episode was reset ({counts.diverged} so far)."
            if self._cfg.on_divergence == "reset" and recorded:
                self._late_warning = message, self._recorder.fetch(recorded[0]), *recorded
            elif self._cfg.on_divergence == "reset":
                _warn(message)
        if counts.overflow >= max(1, 2 * self._warned.overflow):
            self._warned = self._warned._replace(overflow=counts.overflow)
            advice = self._backend.explain_overflow(report.demand)
            _warn(f"Contacts or constraints overflowed and were dropped in {counts.overflow} episodes. {advice}")

    def _warn_with_dump(self, wait: bool) -> None:
        """The run goes on after a warning, so a step must not wait for its dump."""
        if self._late_warning and (wait or self._late_warning[1].landed()):
            (message, copy, env, step), self._late_warning = self._late_warning, None
            if wait:
                copy.wait()
            _warn(message + name_dump(self._recorder.write(env, step, "physics", None)))

    def _recent(self, counts: Counts) -> Counts:
        """The counts over about one episode per env, so that a long healthy past cannot hide a bad present."""
        self._readings.append(counts)
        while counts.ended - self._readings[1].ended >= max(100, self._cfg.num_envs):
            self._readings.popleft()
        return Counts(*(now - then for now, then in zip(counts, self._readings[0], strict=True)))


_STABILISE = "Try a smaller sim_dt, the implicitfast integrator, lower gains, or start states that do not overlap."


def _warn(message: str) -> None:
    warnings.warn(message, PhysicsWarning, stacklevel=5)
