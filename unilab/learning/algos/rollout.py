"""One iteration's experience, its advantages and its minibatches. Cursors on the device say which row is next."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from unilab.learning.networks.builtin import Shapes


class Minibatch(NamedTuple):
    obs: dict[str, Tensor]
    actions: Tensor
    means: Tensor
    log_probabilities: Tensor
    advantages: Tensor
    returns: Tensor
    weights: Tensor
    """They sum to 1. A graph needs one size for all minibatches, so a smaller one is padded with a row of weight 0."""
    envs: Tensor | None
    """If its rows are all the steps of some envs, in order of time: those envs."""
    continues: Tensor | None
    """Then also (steps, envs): 0 where an episode ended."""


class Rollout:
    """Each record is (steps, num_envs, ...). Only `shuffle` cannot be replayed from a graph."""

    def __init__(
        self,
        steps: int,
        num_envs: int,
        shapes: Shapes,
        num_actions: int,
        minibatches: int,
        in_sequence: bool,
        device: torch.device,
    ) -> None:
        """With `in_sequence`, a minibatch is all the steps of some envs, for a network with memory."""

        def record(*shape: int) -> Tensor:
            return torch.zeros(steps, num_envs, *shape, device=device)

        self.obs = {group: record(*shape) for group, shape in shapes.items()}
        self.actions, self.means = record(num_actions), record(num_actions)
        self.values, self.rewards, self.continues, self.returns = record(), record(), record(), record()
        self._targets = record(2 * num_actions + 3)  # all that a minibatch needs besides observations
        self.step, self._minibatch = (torch.zeros(1, dtype=torch.int64, device=device) for _ in range(2))

        self._in_sequence, size = in_sequence, steps * num_envs
        self._order = torch.arange(size, device=device)
        if in_sequence:
            self._order = self._order.view(steps, minibatches, -1).transpose(0, 1).flatten()
        edges = torch.arange(minibatches + 1, device=device)[:, None] * size // minibatches
        places = edges[:-1] + torch.arange(math.ceil(size / minibatches), device=device)
        self._weights = (places < edges[1:]) / (edges[1:] - edges[:-1])
        self._places = torch.minimum(places, edges[1:] - 1)

    def write(self, record: Tensor, values: Tensor) -> None:
        record.index_copy_(0, self.step, values[None])

    def shuffle(self) -> None:
        """Once for all epochs."""
        if not self._in_sequence:
            torch.randperm(len(self._order), device=self._order.device, out=self._order)

    def finish(self, last_values: Tensor, log_probabilities: Tensor, gamma: float, lam: float) -> None:
        """Generalised advantage estimation. A time-out's reward already holds the value of what was cut off."""
        following = torch.cat([self.values[1:], last_values[None]])
        advantages = torch.addcmul(self.rewards - self.values, self.continues, following, value=gamma)
        for step in reversed(range(len(advantages) - 1)):
            advantages[step].addcmul_(self.continues[step], advantages[step + 1], value=gamma * lam)
        torch.add(advantages, self.values, out=self.returns)
        if advantages.numel() > 1:
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        scalars = [x[..., None] for x in (log_probabilities, advantages, self.returns)]
        torch.cat([self.actions, self.means, *scalars], dim=2, out=self._targets)
        self.step.zero_()

    def next_minibatch(self) -> Minibatch:
        places, weights = (x.index_select(0, self._minibatch)[0] for x in (self._places, self._weights))
        self._minibatch.add_(1).remainder_(len(self._places))
        rows = self._order.index_select(0, places)

        def take(record: Tensor) -> Tensor:
            return record.flatten(0, 1).index_select(0, rows)

        actions, means, scalars = take(self._targets).split([self.actions.shape[2]] * 2 + [3], dim=1)
        envs = continues = None
        if self._in_sequence:
            envs, continues = rows.view(len(self.values), -1)[0], take(self.continues).view(len(self.values), -1)
        obs = {group: take(record) for group, record in self.obs.items()}
        log_probabilities, advantages, returns = scalars.unbind(dim=1)
        return Minibatch(obs, actions, means, log_probabilities, advantages, returns, weights, envs, continues)

    def tensors(self, steps: int) -> Mapping[str, Tensor]:
        """All that changes in an iteration that takes only so many `steps`, live."""
        small = {name: x for name, x in vars(self).items() if isinstance(x, Tensor)}
        return small | {f"obs/{group}": record[:steps] for group, record in self.obs.items()}
