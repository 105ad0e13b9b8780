"""SAC's actor, whose actions are bounded, and its critics, which also see the action."""

import contextlib
import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

import unilab
from unilab.learning.parts import Batcher, Network, Normalizer

Shapes = Mapping[str, Sequence[int]]

LOG_STD = -5.0, 2.0
MAX_VALUE = 5.0
"""Rewards are scaled so that values lie within this."""


class SquashedPolicy(Network):
    """A Gaussian through tanh. Its network gives each action's mean and then its noise, action by action."""

    limit: Tensor
    is_trained: Tensor

    def __init__(self, network: nn.Module, shapes: Shapes, normalize: bool, limit: float) -> None:
        super().__init__(network, shapes, normalize)
        self.register_buffer("limit", torch.tensor(float(limit)))
        self.register_buffer("is_trained", torch.tensor(False))

    @property
    def layers(self) -> list[nn.Linear]:
        """None: an extension that ties or holds them would take each output for an action."""
        return []

    def forward(self, obs: Mapping[str, Tensor]) -> Tensor:
        return self.limit * super().forward(obs)[:, ::2].tanh()

    def alone(self, agent: str, values: Tensor) -> Tensor:
        return self.limit * super().alone(agent, values)[:, ::2].tanh()

    def sample(self, obs: Mapping[str, Tensor], noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """An action as a share of the limit, and each column's log-probability. `noise` is standard normal."""
        mean, spread = super().forward(obs).unflatten(1, (-1, 2)).unbind(dim=2)
        log_std = LOG_STD[0] + (LOG_STD[1] - LOG_STD[0]) * (2 * spread).sigmoid()
        noise = torch.randn(mean.shape, device=mean.device) if noise is None else noise
        raw = mean + log_std.exp() * noise
        log_slope = 2 * (math.log(2) - raw - nn.functional.softplus(-2 * raw)) + self.limit.log()
        return raw.tanh(), -0.5 * (noise.square() + math.log(2 * math.pi)) - log_std - log_slope


class Critics(Network):
    """Two critics and their slow copies. Each gives (batch, agents, bins): a value, or logits over `support`.

    The scale of the rewards is kept here too, since it gives their values a meaning.
    """

    support: Tensor
    action_order: Tensor
    largest_return: Tensor

    def __init__(
        self,
        make_body: Callable[[Shapes, int], nn.Module],
        layout: unilab.Layout,
        shapes: Shapes,
        normalize: bool,
        batchers: Sequence[Batcher],
        bins: int,
    ) -> None:
        """`batchers` are the actor's, with one output for each action. A single agent has none."""
        inputs: list[Shapes] = [{"policy": (x.inputs,), "action": (x.outputs,)} for x in batchers]
        inputs = inputs or [{**shapes, "action": (layout.num_actions,)}]
        pair = [nn.ModuleList(make_body(x, bins) for x in inputs) for _ in range(2)]
        slow = [copy.deepcopy(x).requires_grad_(False) for x in pair]
        super().__init__(nn.ModuleList([*pair, *slow]), shapes, normalize)
        self.batchers, self.returns = nn.ModuleList(batchers), Normalizer(len(layout.agents) or 1)
        self.register_buffer("largest_return", torch.zeros(len(layout.agents) or 1))
        self.register_buffer("support", torch.linspace(-MAX_VALUE, MAX_VALUE, bins), persistent=False)
        order = [column for columns in layout.agents.values() for column in columns]
        self.register_buffer("action_order", torch.tensor(order, dtype=torch.int64), persistent=False)
        self._widths = {agent: len(columns) for agent, columns in layout.agents.items()}
        self._batchers, self._fast, self._slow = list(batchers), pair, slow

    def forward(self, obs: Mapping[str, Tensor], action: Tensor, slow: bool = False) -> Tensor:  # type: ignore[override]
        """(2, batch, agents, bins), for an action as a share of its limit."""
        seen = self.inputs(obs)
        inputs = [x.stack(seen) | {"action": self._stacked(x, action)} for x in self._batchers]
        inputs = inputs or [seen | {"action": action}]
        outputs = [
            body(x) for bodies in (self._slow if slow else self._fast) for body, x in zip(bodies, inputs, strict=True)
        ]
        return torch.cat(outputs).view(2, -1, len(action), len(self.support)).transpose(1, 2)

    def _stacked(self, batcher: Batcher, action: Tensor) -> Tensor:
        parts = action.index_select(1, self.action_order).split([*self._widths.values()], dim=1)
        own = [x for agent, x in zip(self._widths, parts, strict=True) if agent in batcher.agents]
        return torch.cat([nn.functional.pad(x, (0, batcher.outputs - x.shape[1])) for x in own])

    def values(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(dim=-1) @ self.support if len(self.support) > 1 else outputs[..., 0]

    def errors(self, outputs: Tensor, following: Tensor, reward: Tensor, discount: Tensor) -> Tensor:
        """(batch, agents), against `reward + discount * value`, with the lower of the slow pair's `following`."""
        with torch.no_grad():
            first, second = self.values(following)
            following = torch.where((first <= second)[..., None], following[0], following[1])
        if len(self.support) == 1:
            return (outputs[..., 0] - (reward + discount * following[..., 0])).square().mean(dim=0)
        last = len(self.support) - 1
        places = (
            (reward[..., None] + discount[..., None] * self.support + MAX_VALUE) * (last / (2 * MAX_VALUE))
        ).clamp(0, last)
        below, shares = places.floor().clamp(max=last - 1), following.softmax(dim=-1)
        upper, bins = shares * (places - below), below.long()
        wanted = torch.zeros_like(shares).scatter_add_(2, bins, shares - upper).scatter_add_(2, bins + 1, upper)
        return -(wanted * outputs.log_softmax(dim=-1)).sum(dim=-1).mean(dim=0)

    def note_returns(self, returns: Tensor) -> None:
        """(num_envs, agents): the discounted sums of each episode's rewards so far."""
        self.returns.update(returns)
        self.largest_return.copy_(self.largest_return.maximum(returns.abs().amax(dim=0)))

    @property
    def reward_scale(self) -> Tensor:
        """(agents,): what rewards are divided by."""
        return (self.returns.var.sqrt() + 1e-8).maximum(self.largest_return / MAX_VALUE)

    @torch.no_grad()
    def follow(self, share: float) -> None:
        """Move the slow pair towards the other."""
        torch._foreach_lerp_(_weights(self._slow), _weights(self._fast), share)

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        """Gradients pass through to the action, and do not train the critics."""
        trained = [x for x in _weights(self._fast) if x.requires_grad]
        for weight in trained:
            weight.requires_grad_(False)
        try:
            yield
        finally:
            for weight in trained:
                weight.requires_grad_(True)


def _weights(pair: list[nn.ModuleList]) -> list[Tensor]:
    return [x for bodies in pair for x in bodies.parameters()]
