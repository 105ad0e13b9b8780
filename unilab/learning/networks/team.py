"""A network for each of several agents, or one that they share. An agent's outputs depend on its own group alone."""

import itertools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from unilab.env.layout import Layout


class Batcher(nn.Module):
    """Stacks the agents that use one network into one batch, agent after agent, and takes its outputs apart again.

    If there are several, each one's observations are padded with zeros to the widest, and followed by a one-hot ID.

    Attributes:
        inputs, outputs: The network's widths. An agent with fewer outputs takes the first ones.
    """

    tails: Tensor

    def __init__(self, inputs: Mapping[str, int], outputs: Mapping[str, int]) -> None:
        super().__init__()
        self.agents, self._outputs = list(inputs), dict(outputs)
        ids = len(inputs) if len(inputs) > 1 else 0
        self.inputs, self.outputs = max(inputs.values()) + ids, max(outputs.values())
        self.register_buffer("tails", torch.eye(self.inputs)[self.inputs - ids :].clone(), persistent=False)

    def stack(self, obs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Those of its agents that are in `obs`, as the one group "policy"."""
        if len(self.agents) == 1:
            return {"policy": obs[self.agents[0]]}
        present = [(obs[agent], self.tails[index]) for index, agent in enumerate(self.agents) if agent in obs]
        return {"policy": torch.cat([torch.cat([x, y[x.shape[1] :].expand(x.shape[0], -1)], 1) for x, y in present])}

    def split(self, outputs: Tensor) -> list[Tensor]:
        parts = outputs.unflatten(0, (len(self.agents), -1)).unbind()
        return [self.own_part(agent, part) for agent, part in zip(self.agents, parts, strict=True)]

    def own_part(self, agent: str, outputs: Tensor) -> Tensor:
        return outputs[:, : self._outputs[agent]]


def batchers_for(layout: Layout, share_weights: bool, outputs: int | None = None, per_action: int = 1) -> list[Batcher]:
    """One for each network. Without `outputs`, an agent has `per_action` for each of its actions."""
    sets = [list(layout.agents)] if share_weights else [[agent] for agent in layout.agents]
    widths = {agent: outputs or per_action * len(columns) for agent, columns in layout.agents.items()}
    return [Batcher({x: layout.shapes[x][0] for x in agents}, {x: widths[x] for x in agents}) for agents in sets]


def action_order(layout: Layout, per_action: int = 1) -> Tensor:
    """For each action column, the places of its outputs among the agents', laid side by side."""
    order = torch.tensor(list(itertools.chain(*layout.agents.values()))).argsort()
    return (per_action * order[:, None] + torch.arange(per_action)).flatten()


class Team(nn.Module):
    """From the agents' groups to all their outputs, side by side and then taken in `order`."""

    order: Tensor

    def __init__(self, members: Sequence[nn.Module], batchers: Sequence[Batcher], order: Tensor) -> None:
        super().__init__()
        self.members, self.batchers = nn.ModuleList(members), nn.ModuleList(batchers)
        self._pairs = list(zip(members, batchers, strict=True))
        self.register_buffer("order", order, persistent=False)

    def forward(self, obs: Mapping[str, Tensor]) -> Tensor:
        parts = [x for member, batcher in self._pairs for x in batcher.split(member(batcher.stack(obs)))]
        return torch.cat(parts, dim=1).index_select(1, self.order)

    def alone(self, agent: str, values: Tensor) -> Tensor:
        """One agent's outputs, in the order of its own columns."""
        member, batcher = next(pair for pair in self._pairs if agent in pair[1].agents)
        return batcher.own_part(agent, member(batcher.stack({agent: values})))
