"""`StepContext`: what stands behind a task's `Sim`, and is shared by the parts of a step."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Literal, TypeVar

import torch
from torch import Tensor

from unilab.backends.base import Backend
from unilab.common.memory import require_memory
from unilab.common.torch_internals import write_count
from unilab.env.sim import Sim
from unilab.env.step.random_numbers import RandomNumbers
from unilab.env.step.stale_reads import StaleReads
from unilab.env.step.state_store import Lifetime, StateStore
from unilab.env.step.touches import Touches
from unilab.env.task import Task
from unilab.errors import ConfigError, TaskError

T = TypeVar("T")


class StepContext:
    """
    Attributes:
        may_branch: Reading a tensor's value costs no wait and spoils no graph, so work that no env needs is skipped.
        views: What `sim` has handed out for reading, by name.
        written: The state fields that `sim.write` has set since the last refresh.
        refresh_after: The methods whose writes the task goes on to read derived fields of, each with such a field.
        reward_weights: The weights of the terms that were asked for so far, each of shape ().
        after_physics: What the task's parts do in each step, before its `measure`.
        after_reset: What they do after its `reset`, given the mask.
        on_input: What `sim.controller_input` does.
        agents: Each agent's action columns, by its name.
        cameras: Each that is in use, as its name, width and height.
        camera_near: As in `EnvCfg`.
        longest_delay: Of an action, in steps.
        is_set_up: The task's `setup` is over.
        is_built: The dry run is over, so the step can take on no more work.
    """

    def __init__(self, task: Task, backend: Backend, dt: float, seed: int, may_branch: bool) -> None:
        self.task, self.backend, self.may_branch = task, backend, may_branch
        self.store = store = StateStore(backend.num_envs, backend.device)
        self.random = RandomNumbers(seed, backend.device)
        self.touches = Touches(backend, store)
        self.episode_step = store.allocate("env/episode_step", Lifetime.EPISODE, dtype=torch.int64)
        self.total_steps = store.allocate("env/total_steps", Lifetime.CURRICULUM, dtype=torch.int64, per_env=False)
        self.difficulty = torch.ones((), dtype=torch.float32, device=backend.device)
        self.views: dict[str, Tensor] = {}
        self.written: set[str] = set()
        self.reward_weights: dict[str, Tensor] = {}
        self.refresh_after: dict[str, str] = {}
        self.agents: dict[str, tuple[int, ...]] = {}
        self.reads_total_steps = self.is_set_up = self.is_built = self.drops_writes = False
        self.after_physics: list[Callable[[], None]] = []
        self.after_reset: list[Callable[[Tensor], None]] = []
        self.on_input: Callable[[str, Tensor], Tensor] = lambda name, values: values
        self.cameras: list[tuple[str, int, int]] = []
        self.camera_near: float | None = None
        self.longest_delay = 0
        self._write_counts: dict[str, int] = {}
        self._phase: str | None = None
        self._stale_reads: StaleReads | None = None
        self.sim = Sim(self, dt)

    def call(self, phase: str, method: Callable[..., T], *args: object) -> T:
        """Run `method(sim, *args)` on its own stretch of the random numbers, and catch a write to a read-only view."""
        self.random.enter(phase)
        self._phase = phase
        try:
            if self._stale_reads is None:
                result = method(self.sim, *args)
            else:
                if phase == "observe":  # it runs again after the refresh, and for `final_obs` shows what physics left
                    self._stale_reads.outdated_by.clear()
                with self._stale_reads:
                    result = method(self.sim, *args)
        finally:
            self.random.enter(None)
            self._phase = None
        self.check_views(phase)
        return result

    def run_hooks(self, name: Literal["after_physics", "after_reset"], *args: Tensor) -> None:
        """They too draw from a stretch of the block, since a graph cannot hold a draw from the generator."""
        self.random.enter(name)
        try:
            for hook in getattr(self, name):
                hook(*args)
        finally:
            self.random.enter(None)

    @property
    def is_dry_run(self) -> bool:
        return self._stale_reads is not None

    def note_write(self, field: str, phase: str | None = None) -> None:
        """Poses and sensors follow at once between steps, and where the task is known to read them next."""
        self.written.add(field)
        phase = phase or self._phase
        if phase is None or phase in self.refresh_after:
            self.backend.refresh()
            self.backend.render()
        elif self._stale_reads:
            self._stale_reads.outdated_by[field] = phase

    def note_refresh(self) -> None:
        self.written.clear()
        if self._stale_reads:
            self._stale_reads.outdated_by.clear()

    @contextlib.contextmanager
    def looking_for_stale_reads(self) -> Iterator[None]:
        self._stale_reads = StaleReads(self.backend.model, self.views)
        yield
        self.refresh_after, self.reads_total_steps = self._stale_reads.found, "total_steps" in self._stale_reads.used
        self._stale_reads = None

    @contextlib.contextmanager
    def dropping_writes(self) -> Iterator[None]:
        """Inside it, `sim.write` does nothing."""
        self.drops_writes = True
        try:
            yield
        finally:
            self.drops_writes = False

    def view(self, name: str, source: Callable[[], Tensor]) -> Tensor:
        """A read-only view of `source()`, which is called only the first time."""
        if name not in self.views:
            with torch.inference_mode(False):  # a tensor made in that mode counts no writes
                self.views[name] = view = source().data  # it shares the memory, but counts only the reader's writes
            self._write_counts[name] = write_count(view)
        return self.views[name]

    @functools.cached_property
    def actions(self) -> Tensor:
        """(num_envs, remembered, num_actions), newest first. It is allocated when it is first needed."""
        shape = max(2, self.longest_delay + 1), getattr(self.task, "num_actions", self.backend.model.nu)
        require_memory(self.sim.num_envs, 8 * math.prod(shape), self.sim.device, "action_delay")
        return self.store.allocate("env/actions", Lifetime.EPISODE, shape)

    def set_up(self, make: Callable[[], T]) -> T:
        """Work that a step asks for once, and that `unilab check` does not hold to a step's rules."""
        return make()

    def add_hook(self, hooks: list[T], hook: T) -> None:
        if self.is_built or not callable(hook):
            raise ConfigError(f"Cannot add {hook!r} to the step. Give a function, in the task's setup().")
        hooks.append(hook)

    def check_views(self, phase: str | None = None) -> None:
        for name, view in self.views.items():
            if write_count(view) != self._write_counts[name]:
                self._write_counts[name] = write_count(view)
                where = f"in the task's {phase}()" if phase else "between steps"
                message = (
                    f"sim.{name} was changed in place {where}, but it is read-only. "
                    "Clone it first, or change the state with sim.write(name, values, mask)."
                )
                raise TaskError(phase, message) if phase else ConfigError(message)

    def reward_weight(self, term: str) -> Tensor:
        if term not in self.reward_weights:
            initial = self.task.reward_weights.get(term, 1.0)
            weight = self.store.allocate(f"weight/{term}", Lifetime.CURRICULUM, per_env=False, initial=initial)
            self.reward_weights[term] = weight
        return self.reward_weights[term]
