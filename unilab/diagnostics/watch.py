"""Follows a task's methods line by line, and notes each thing that would break a graph or spoil other envs."""

import contextlib
import random
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType, ModuleType, SimpleNamespace
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from unilab.backends.base import WRITABLE_FIELDS
from unilab.env.graphs import python_state
from unilab.env.host_access import HostAccess
from unilab.env.sim import Sim

T = TypeVar("T")

ADVICE = {
    "host read": "Keep it a tensor, and choose with torch.where(condition, a, b).",
    "data-dependent shape": "Compute for every env, and keep the result with torch.where(mask[:, None], new, old).",
    "host copy": "Make that tensor once, in setup(), with sim.tensor(...).",
    "rebound buffer": "Allocate it with sim.buffer() in setup(), and change it in place: self.x.copy_(new).",
    "Python state": "Keep it in a sim.buffer() and change that in place. To count steps, read sim.total_steps.",
    "global generator": "Draw with sim.uniform(), sim.normal() or sim.randint().",
    "reset touches other envs": "Write through the mask: x.copy_(torch.where(mask[:, None], new, x)).",
    "observe changes state": "It may run twice in a step. Move the change to measure() or advance().",
    "wrong shape": "Broadcasting (num_envs, 1) against (num_envs,) gives (num_envs, num_envs). Use x[:, None].",
    "backends disagree": "Keep values near 1 for Warp's float32, and contacts soft; or train with backend=mujoco.",
    "error": "",
}
_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy", "mujoco", "warp", "pydantic"}
_OURS = ("unilab.env", "unilab.backends", "unilab.diagnostics", "unilab.cli", "unilab.settings")
_STEP = ("act", "control", "measure", "terminations", "rewards", "metrics", "advance", "observe", "reset")


@dataclass(frozen=True, order=True)
class Finding:
    file: str
    line: int
    kind: str
    detail: str


def is_the_tasks(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__", "")
    if frame.f_code.co_filename == "<string>":  # what a dataclass or a named tuple generated
        return False
    return module.partition(".")[0] not in _LIBRARIES and not module.startswith(_OURS)


def _importing(frame: FrameType | None) -> bool:
    """A step may set off an import, as torch does of sympy, and following that line by line would take hours."""
    while frame and frame.f_code is not WatchedSim._call.__code__:
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            return True
        frame = frame.f_back
    return False


class WatchedSim(Sim):
    """A `Sim` whose calls into the task are watched. A subclass supplies `findings`, by (file, line, kind)."""

    findings: dict[tuple[str, int, str], Finding]
    watching = True

    def _call(self, phase: str, method: Callable[..., T], *args: Any) -> T:
        if not self.watching or phase not in _STEP:
            return super()._call(phase, method, *args)
        others = ~args[0] if phase == "reset" else None
        watch = _Watch(self, method.__self__, phase, others)  # type: ignore[attr-defined]
        with watch.running():
            return super()._call(phase, method, *args)


class _Watch:
    def __init__(self, sim: WatchedSim, task: Any, phase: str, others: Tensor | None) -> None:
        self._sim, self._task, self._phase, self._others = sim, task, phase, others
        self._line: FrameType | None = None
        self._line_number, self._busy = 0, False
        self._state: dict[tuple[str, str], Any] = {}

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        previous = sys.gettrace()
        with HostAccess(self._on_operation, draws=True):
            sys.settrace(lambda frame, *_: self._on_line if is_the_tasks(frame) and not _importing(frame) else None)
            try:
                yield
            finally:
                sys.settrace(previous)

    def _on_operation(self, kind: str, detail: str, _: Any) -> None:
        frame: FrameType | None = sys._getframe()
        while frame and not is_the_tasks(frame) and not self._busy:
            if frame.f_globals.get("__name__", "").startswith(("unilab.backends", "unilab.env.sim")):
                return  # the host's engine is free to read
            frame = frame.f_back
        if frame and not self._busy:
            self._note(frame, frame.f_lineno, kind, detail)

    def _on_line(self, frame: FrameType, event: str, _: Any) -> Callable[..., Any]:
        """Blames whatever has changed on the line that ran last."""
        self._busy = True
        state = self._snapshot(frame)
        for (kind, detail), value in state.items() if self._line else ():
            is_new = (kind, detail) not in self._state
            if detail.startswith("it changes self.") if is_new else value != self._state[kind, detail]:
                assert self._line is not None
                self._note(self._line, self._line_number, kind, detail)
        caller = frame.f_back if event == "return" and frame.f_back and is_the_tasks(frame.f_back) else frame
        self._state, self._line, self._line_number, self._busy = state, caller, caller.f_lineno, False
        return self._on_line

    def _note(self, frame: FrameType, line: int, kind: str, detail: str) -> None:
        file = frame.f_code.co_filename
        self._sim.findings.setdefault((file, line, kind), Finding(file, line, kind, detail))

    def _snapshot(self, frame: FrameType) -> dict[tuple[str, str], Any]:
        """What must not change, under the finding that a change would be."""
        attributes = dict(_attributes("self", self._task))
        names = {name: frame.f_globals[name] for name in frame.f_code.co_names if name in frame.f_globals} | attributes
        numpy_state: Any = np.random.get_state()
        state = {
            ("global generator", "it draws from Python's random"): hash(random.getstate()),
            ("global generator", "it draws from numpy.random"): (numpy_state[1].tobytes(), numpy_state[2]),
        }
        for name, value in names.items():
            if isinstance(value, np.random.Generator):
                state["global generator", f"it draws from {name}, on the host"] = str(value.bit_generator.state)
            else:
                kind = "rebound buffer" if isinstance(value, Tensor) else "Python state"
                contents = value.tobytes() if isinstance(value, np.ndarray) else python_state(value)
                state[kind, f"it changes {name}, of which a graph keeps the first value"] = contents
        if self._phase in ("observe", "reset"):
            sim, views = self._sim, {x.untyped_storage().data_ptr() for x in self._sim._views.values()}
            tensors = {f"sim.{name}": getattr(sim, name) for name in WRITABLE_FIELDS}
            tensors |= {f"the buffer {name!r}": x for name, x in sim._buffers.items()}
            tensors |= {k: x for k, x in attributes.items() if isinstance(x, Tensor)}
            for name, x in tensors.items():
                if name.startswith("self.") and x.untyped_storage().data_ptr() in views:
                    continue
                if self._others is None:
                    state["observe changes state", f"it writes to {name}"] = x.numpy().tobytes()
                elif x.shape[:1] == self._others.shape:
                    detail = f"it writes to {name} where the mask is not set"
                    state["reset touches other envs", detail] = x[self._others].numpy().tobytes()
        return state


def _attributes(name: str, owner: Any, depth: int = 2) -> Iterator[tuple[str, Any]]:
    """An object's attributes, its class's, and those of the helper objects that it holds."""
    shared = {key: x for key, x in vars(type(owner)).items() if not key.startswith("__") and not callable(x)}
    for key, value in (shared | vars(owner)).items():
        yield f"{name}.{key}", value
        is_helper = hasattr(value, "__dict__") and not isinstance(value, Sim | ModuleType | type)
        is_own = isinstance(value, SimpleNamespace) or type(value).__module__.partition(".")[0] not in _LIBRARIES
        if depth and is_helper and is_own:
            yield from _attributes(f"{name}.{key}", value, depth - 1)
