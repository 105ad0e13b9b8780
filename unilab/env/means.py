"""Running means for logs. They stay on the device until someone asks."""

from collections.abc import Mapping

import torch
from torch import Tensor

from unilab.env.sim import Sim


class Means:
    """The mean of each named figure over the (step, env) pairs in which it counted."""

    def __init__(self, sim: Sim, name: str) -> None:
        self._sim, self._name = sim, name
        self.names: list[str] = []
        self._sums: Tensor | None = None  # one per name, then the count

    def add(self, figures: Mapping[str, Tensor], counted: Tensor) -> None:
        if self._sums is None:
            self.names = list(figures)
            self._sums = self._sim.buffer(self._name, len(figures) + 1, torch.float64, persistent=True, per_env=False)
        self._sums += torch.where(counted, torch.stack([*figures.values(), counted]), 0.0).sum(dim=1)

    def read(self, clear: bool) -> dict[str, float]:
        """Waits for the device. A figure that never counted reads 0."""
        assert self._sums is not None
        *sums, count = self._sums.tolist()
        if clear:
            self._sums.zero_()
        return {name: total / max(count, 1) for name, total in zip(self.names, sums, strict=True)} | {"count": count}
