"""Replays a learner's segments from graphs. Each is checked on real data, in the iteration in which it first runs."""

import collections
from collections.abc import Callable

import torch
from torch import Tensor

from unilab.common.global_seeds import generator_states, set_generator_states
from unilab.common.tracebacks import users_line
from unilab.cuda.capture import Segment, record
from unilab.cuda.graphs import State, give_up, other_value

_CHECKS = 2  # of each segment. The second shows a value that a graph has kept from the first call


class LearnerGraphs:
    """A segment that is being checked keeps its eager results, so checking leaves no trace.

    Attributes:
        replays: Those that have passed, by the segment's name.
    """

    def __init__(
        self,
        device: torch.device,
        enabled: bool,
        required: bool,
        live: Callable[[], State],
        changed: Callable[[], str | None],
    ) -> None:
        """`live` gives all the tensors that a segment may change, and `changed` a Python value that has."""
        self._device, self._enabled, self._required, self._live, self._changed = (
            device,
            enabled,
            required,
            live,
            changed,
        )
        self.replays: dict[str, Segment] = {}
        self._on_trial: dict[str, Segment] = {}
        self._checks: collections.Counter[str] = collections.Counter()

    def begin_iteration(self) -> None:
        self.replays |= self._on_trial
        self._on_trial.clear()
        self._stop_if_changed()

    def run(self, name: str, segment: Segment) -> None:
        if name in self.replays or not self._enabled or self._checks[name] >= _CHECKS:
            self.replays.get(name, segment)()
            return
        self._checks[name] += 1
        before = self._save()
        segment()
        if self._stop_if_changed():
            return
        after = self._save()
        try:
            self._try(name, segment, before, after)
        except RuntimeError as error:
            self._checks[name] = _CHECKS
            self._on_trial.pop(name, None)
            give_up(f"the {name!r} segment", f"{error}{users_line(error)}", self._required)
        finally:
            self._load(after)

    def _try(self, name: str, segment: Segment, before: tuple[State, State], after: tuple[State, State]) -> None:
        if name not in self._on_trial:
            self._load(before)
            self._on_trial[name] = record(segment, self._device)
        self._load(before)
        self._on_trial[name]()
        if other := other_value(self._live(), after[0], tolerance=1e-5):
            raise RuntimeError(f"its replay gave another {other}")

    def _stop_if_changed(self) -> bool:
        """Any segment might read the value, and a graph keeps the first."""
        if self._enabled and (change := self._changed()):
            self._enabled, self.replays, self._on_trial = False, {}, {}
            give_up("the learner", f"{change}; keep it in a tensor from setup() and use copy_()", self._required)
        return not self._enabled

    def _save(self) -> tuple[State, State]:
        return {name: x.detach().clone() for name, x in self._live().items()}, generator_states(self._device)

    def _load(self, saved: tuple[State, State]) -> None:
        """A tensor that was allocated since started at zero."""
        for name, tensor in self._live().items():
            values: Tensor = saved[0][name] if name in saved[0] else torch.zeros_like(tensor)
            if not tensor.equal(values):
                tensor.detach().copy_(values)
        set_generator_states(saved[1], self._device)
