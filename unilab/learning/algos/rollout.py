"""One iteration's experience and its minibatches. Cursors on the device say which row is next."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from unilab.learning.networks.builtin import Shapes


class Minibatch(NamedTuple):
    obs: dict[str, Tensor]
    targets: Tensor
    weights: Tensor
    """They sum to 1. A graph needs one size for all minibatches, so a smaller one is padded with a row of weight 0."""
    envs: Tensor | None
    """If its rows are all the steps of some envs, in order of time: those envs."""
    continues: Tensor | None
    """Then also (steps, envs): 0 where an episode ended."""


class Rollout:
    """Each record is (steps, num_envs, ...). Only `shuffle` cannot be replayed from a graph.

    Attributes:
        targets: All that a loss needs besides the observations, side by side.
    """

    def __init__(
        self,
        steps: int,
        num_envs: int,
        shapes: Shapes,
        num_targets: int,
        minibatches: int,
        in_sequence: bool,
        device: torch.device,
    ) -> None:
        """With `in_sequence`, a minibatch is all the steps of some envs, for a network with memory."""
        self.continues = torch.zeros(steps, num_envs, device=device)
        self.obs = {group: self.record(*shape) for group, shape in shapes.items()}
        self.targets = self.record(num_targets)
        self.step, self._minibatch = (torch.zeros(1, dtype=torch.int64, device=device) for _ in range(2))

        self._in_sequence, size = in_sequence, steps * num_envs
        self._order = torch.arange(size, device=device)
        if in_sequence:
            self._order = self._order.view(steps, minibatches, -1).transpose(0, 1).flatten()
        edges = torch.arange(minibatches + 1, device=device)[:, None] * size // minibatches
        places = edges[:-1] + torch.arange(math.ceil(size / minibatches), device=device)
        self._weights = (places < edges[1:]) / (edges[1:] - edges[:-1])
        self._places = torch.minimum(places, edges[1:] - 1)

    def record(self, *shape: int) -> Tensor:
        """A new one."""
        return self.continues.new_zeros(*self.continues.shape, *shape)

    def write(self, record: Tensor, values: Tensor) -> None:
        record.index_copy_(0, self.step, values[None])

    def shuffle(self) -> None:
        """Once for all epochs."""
        if not self._in_sequence:
            torch.randperm(len(self._order), device=self._order.device, out=self._order)

    def next_minibatch(self) -> Minibatch:
        places, weights = (x.index_select(0, self._minibatch)[0] for x in (self._places, self._weights))
        self._minibatch.add_(1).remainder_(len(self._places))
        rows, steps = self._order.index_select(0, places), len(self.continues)

        def take(record: Tensor) -> Tensor:
            return record.flatten(0, 1).index_select(0, rows)

        envs = continues = None
        if self._in_sequence:
            envs, continues = rows.view(steps, -1)[0], take(self.continues).view(steps, -1)
        obs = {group: take(record) for group, record in self.obs.items()}
        return Minibatch(obs, take(self.targets), weights, envs, continues)

    def tensors(self, steps: int) -> Mapping[str, Tensor]:
        """All that changes in an iteration that takes only so many `steps`, live."""
        small = {name: x for name, x in vars(self).items() if isinstance(x, Tensor)}
        return small | {f"obs/{group}": record[:steps] for group, record in self.obs.items()}
