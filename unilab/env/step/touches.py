"""Gathers contacts over a step's substeps. A sensor alone shows the last substep, and misses a short bounce."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from unilab.backends.base import Backend
from unilab.common.mjmodel import contact_force_columns
from unilab.env.step.state_store import Lifetime, StateStore
from unilab.errors import ConfigError


class Touches:
    """It costs nothing until a task asks for a sensor's.

    Attributes:
        flags: bool (num_envs, sensors that read a contact force), or None while there is no need.
    """

    def __init__(self, backend: Backend, store: StateStore) -> None:
        self._backend, self._store = backend, store
        self._columns = contact_force_columns(backend.model)
        self.flags: Tensor | None = None
        self._by_backend, self._may_start = True, True
        self._watch: Callable[[], None] | None = None

    def index(self, sensor: int) -> int:
        """The sensor's column in `flags`."""
        name = self._backend.model.sensor(sensor).name
        if sensor not in self._columns:
            raise ConfigError(
                f"sim.touched({name!r}) needs a sensor that reads a contact force. Make it a <touch> sensor, or a "
                '<contact> sensor with data="force" and reduce="netforce".'
            )
        if self.flags is None:
            if not self._may_start:
                raise ConfigError(
                    f"sim.touched({name!r}) was first called after the env was built. Call it in setup()."
                )
            self.flags = self._store.allocate("env/touched", Lifetime.EPISODE, (len(self._columns),), torch.bool)
            self._by_backend = self._backend.track_touches(self.flags, list(self._columns.values()))
        return list(self._columns).index(sensor)

    def freeze(self) -> None:
        self._may_start = False

    def clear(self) -> None:
        if self.flags is not None:
            self.flags.zero_()

    @contextlib.contextmanager
    def after_each_substep(self, watch: Callable[[], None]) -> Iterator[None]:
        self._watch = watch
        try:
            yield
        finally:
            self._watch = None

    def step_physics(self, ctrl: Tensor, nsteps: int) -> None:
        flags = None if self._by_backend else self.flags
        if flags is None and self._watch is None:
            self._backend.step_tensor(ctrl, nsteps)
            return
        readings = None if flags is None else self._backend.field("sensordata")
        for _ in range(nsteps):
            self._backend.step_tensor(ctrl, 1)
            if flags is not None and readings is not None:
                flags |= torch.stack([readings[:, a:b].any(dim=1) for a, b in self._columns.values()], dim=1)
            if self._watch:
                self._watch()
