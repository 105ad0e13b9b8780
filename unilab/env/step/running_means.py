"""Running means for logs. They stay on the device until someone asks."""

import itertools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from unilab.env.step.state_store import Lifetime, StateStore


class RunningMeans:
    """The mean of each named figure over the (step, env) pairs in which it counted.

    Attributes:
        sums: float64, one for each name and then the count. The first `add` allocates it.
    """

    sums: Tensor

    def __init__(self, store: StateStore, name: str) -> None:
        self._store, self._name = store, name
        self.names: list[str] = []

    def add(self, figures: Mapping[str, Tensor], counted: Tensor) -> None:
        """The figures must be finite where they do not count."""
        if not self.names:
            self.names = list(figures)
            self.sums = self._store.allocate(
                self._name, Lifetime.ENV, (len(figures) + 1,), torch.float64, per_env=False
            )
        rows = stack_as_float([*figures.values(), counted])
        self.sums += rows @ rows[-1]

    def by_name(self, sums: Sequence[float]) -> dict[str, float]:
        """The means and the count, from a host copy of `sums`. A figure that never counted reads 0."""
        *totals, count = sums
        return {name: total / max(count, 1) for name, total in zip(self.names, totals, strict=True)} | {"count": count}


def stack_as_float(rows: Sequence[Tensor]) -> Tensor:
    """On a GPU, `torch.stack` of mixed types takes a kernel for each row, so runs of one type are converted first."""
    blocks: list[Tensor] = []
    for dtype, group in itertools.groupby(rows, key=lambda row: row.dtype):
        run = list(group)
        if dtype == torch.float32 and len(run) == len(rows):
            return torch.stack(run)
        stacked = dtype != torch.float32 and len(run) > 1
        blocks += [torch.stack(run).float()] if stacked else [row.float()[None] for row in run]
    return torch.cat(blocks)
