"""Replays an env's torch segments from graphs, once each has been shown to match its eager run."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from unilab.common.tracebacks import users_line
from unilab.cuda.capture import BrokenRuleError, Segment, record
from unilab.errors import ConfigError

Runner = Callable[[Segment], None]
State = dict[str, Tensor]


def run_eagerly(segment: Segment) -> None:
    segment()


class Watch(Protocol):
    """Over a task's Python values, of which a graph keeps the first."""

    def note(self) -> None: ...

    def changed(self) -> str | None: ...


@dataclass
class _Call:
    segment: Segment
    before: State
    after: State


class Graphs:
    """The recorded segments, by name. One that has no recording runs eagerly."""

    def __init__(self, device: torch.device, required: bool, compiled: bool, advice: str, task: Watch) -> None:
        """With `required`, what cannot be replayed is an error. `advice` is for a replay that gives other results."""
        self._device, self._required, self._compiled, self._advice = device, required or compiled, compiled, advice
        self.replays: dict[str, Segment] = {}
        self._task = task

    def drop_if_changed(self) -> None:
        if self.replays and (changed := self._task.changed()):
            self.replays.clear()
            self._give_up("the step", f"task.{changed} was changed; keep it in a sim.buffer and use copy_() or fill_()")

    def capture(
        self,
        rehearse: Callable[[Runner], None],
        save: Callable[[], State],
        load: Callable[[State], None],
        eager: Mapping[str, str],
    ) -> None:
        """Capture each segment that `rehearse` runs, and keep the graphs that reproduce every one of those runs.

        GPU physics is not repeatable, so each call is compared on its own, from the state in which it started. `eager`
        names the segments that cannot be replayed, each with the cause.
        """
        calls: list[_Call] = []

        def trace(segment: Segment) -> None:
            before = save()
            load(before)  # which refreshes derived fields, as it will before the replay
            segment()
            calls.append(_Call(segment, before, save()))

        self._task.note()
        rehearse(trace)
        if changed := self._task.changed():
            # Any segment might read the attribute, and a few steps cannot show that none does.
            self._give_up("the step", f"the task changes self.{changed}; keep it in a sim.buffer and use copy_()")
            return

        for name, call in {call.segment.__name__: call for call in calls}.items():
            load(call.before)
            try:
                if name in eager:
                    raise RuntimeError(eager[name])
                self.replays[name] = record(call.segment, self._device, self._compiled)
            except RuntimeError as error:
                is_checked = isinstance(error, BrokenRuleError)
                hint = "; `unilab check` gives the line and the fix" if is_checked else users_line(error)
                self._give_up(f"the {name!r} segment", f"{error}{hint}")
        # An eager segment can feed a later graph new addresses, so start again after each one that is dropped.
        while difference := self._first_difference(calls, save, load):
            name, key = difference
            del self.replays[name]
            self._give_up(f"the {name!r} segment", f"its replay gave another {key}{self._advice}")

    def _first_difference(
        self, calls: list[_Call], save: Callable[[], State], load: Callable[[State], None]
    ) -> tuple[str, str] | None:
        tolerance = 1e-3 if self._compiled else 1e-5  # the compiler has its own exp, erfinv and order of sums
        for call in calls:
            load(call.before)
            self.replays.get(call.segment.__name__, call.segment)()
            if call.segment.__name__ in self.replays and (key := other_value(save(), call.after, tolerance)):
                return call.segment.__name__, key
        return None

    def _give_up(self, what: str, cause: str) -> None:
        give_up(what, cause, self._required)


def other_value(got: State, expected: State, tolerance: float) -> str | None:
    """The name of the first that differs."""
    return next((x for x in got if not torch.allclose(got[x], expected[x], tolerance, tolerance, equal_nan=True)), None)


def give_up(what: str, cause: str, required: bool) -> None:
    message = f"Cannot replay {what} from a graph: {cause}."
    if required:
        raise ConfigError(f"{message} With graphs=auto and compile=false it would run eagerly.")
    warnings.warn(f"{message} It runs eagerly, which is slower.", RuntimeWarning, stacklevel=6)
