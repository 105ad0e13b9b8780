"""An actor or a critic: a plain network, with its observations normalised and, for an actor, Gaussian noise."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from unilab.config.training import AlgoCfg, MultiAgentCfg, OnPolicyCfg, builtin_options, custom_network, is_per_agent
from unilab.env.layout import Layout, groups_seen_by
from unilab.learning.networks.builtin import FeedForward, Memory, Recurrent, Shapes
from unilab.learning.networks.custom import build_network
from unilab.learning.networks.team import Team, action_order, batchers_for

MIN_SCALE = 0.01
"""It is added to an observation's standard deviation, so that one which never varies is not blown up."""
_LOG_STD_LIMIT = math.log(1e6)


class Normalizer(nn.Module):
    """Standardises a flat group with the mean and variance of all that it was told of. It changes only in place.

    Each column has its own count, so one that is added for fine-tuning starts afresh.
    """

    mean: Tensor
    var: Tensor
    scale: Tensor
    count: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("var", torch.ones(width))
        self.register_buffer("scale", torch.ones(width) + MIN_SCALE)
        self.register_buffer("count", torch.zeros(width, dtype=torch.int64))
        self.register_load_state_dict_pre_hook(_count_by_column)

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean) / self.scale

    def update(self, mean: Tensor, var: Tensor, count: int) -> None:
        """Take in the moments of `count` more samples."""
        share, shift = count / self.count.add_(count), mean - self.mean
        self.var.lerp_(var + (1 - share) * shift.square(), share)
        self.mean.lerp_(mean, share)
        torch.add(self.var.sqrt(), MIN_SCALE, out=self.scale)


def _count_by_column(normalizer: Normalizer, saved: dict[str, Tensor], prefix: str, *_: object) -> None:
    """A stored normaliser may have one count for all."""
    if (count := saved.get(f"{prefix}count")) is not None and count.ndim == 0:
        saved[f"{prefix}count"] = count.expand_as(normalizer.count)


class Order(nn.Module):
    """Copies a group's columns, or channels, into the order that a network of the user's was first trained on."""

    columns: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("columns", torch.arange(width))

    def forward(self, values: Tensor) -> Tensor:
        return values.index_select(1, self.columns)


class Actor(nn.Module):
    """`forward(obs, memory)` gives the mean action and the next memory.

    Attributes:
        groups: The observation groups that it sees.
        memory_sizes: The width of each part of its memory, by name. Empty for a feed-forward network.
    """

    groups: list[str]
    memory_sizes: Mapping[str, int]

    def alone(self, agent: str, values: Tensor) -> Tensor:
        """For a task with agents: the mean action of one, from its own group."""
        raise NotImplementedError


class Model(nn.Module):
    """
    Attributes:
        groups: The observation groups that it sees.
        normalized: Those that have a normaliser, in the order of `normalizers`.
        memory_sizes: The width of each part of its memory, by name. Empty for a feed-forward network.
    """

    def __init__(self, network: nn.Module, shapes: Shapes, normalize: bool) -> None:
        super().__init__()
        self.groups = list(shapes)
        self.normalized = [group for group, shape in shapes.items() if normalize and len(shape) == 1]
        self.normalizers = nn.ModuleList(Normalizer(shapes[group][0]) for group in self.normalized)
        self.network, is_team = network, isinstance(network, Team)
        self.is_builtin = isinstance(network.members[0] if isinstance(network, Team) else network, FeedForward)
        self.orders = nn.ModuleList(Order(shape[0]) for shape in shapes.values() if not (self.is_builtin or is_team))
        self.memory_sizes: Mapping[str, int] = network.memory_sizes if isinstance(network, Recurrent) else {}

    def forward(self, obs: Mapping[str, Tensor], memory: Memory = ()) -> tuple[Tensor, Memory]:
        """One step: (batch, outputs), and the memory for the next."""
        if isinstance(self.network, Recurrent):
            return self.network.step(self._inputs(obs), memory)
        return self.network(self._inputs(obs)), ()

    def unroll(self, obs: Mapping[str, Tensor], memory: Memory, continues: Tensor | None) -> Tensor:
        """For a minibatch. With a memory, its rows are consecutive steps, as `Recurrent.unroll` takes them."""
        if isinstance(self.network, Recurrent) and continues is not None:
            return self.network.unroll(self._inputs(obs), memory, continues)
        return self(obs)[0]

    def alone(self, agent: str, values: Tensor) -> Tensor:
        assert isinstance(self.network, Team)
        return self.network.alone(agent, self.normalize(agent, values))

    def normalize(self, group: str, values: Tensor) -> Tensor:
        return self.normalizers[self.normalized.index(group)](values) if group in self.normalized else values

    def _inputs(self, obs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        inputs = {group: self.normalize(group, obs[group]) for group in self.groups}
        return inputs | {group: order(inputs[group]) for group, order in zip(self.groups, self.orders, strict=False)}


class GaussianActor(Model, Actor):
    """Its network gives the mean action. The noise is learned as a logarithm, so it cannot reach zero."""

    def __init__(self, network: nn.Module, shapes: Shapes, normalize: bool, num_actions: int, init_std: float) -> None:
        super().__init__(network, shapes, normalize)
        self.log_std = nn.Parameter(torch.full((num_actions,), math.log(init_std)))

    def bounded_log_std(self) -> Tensor:
        return self.log_std.clamp(-_LOG_STD_LIMIT, _LOG_STD_LIMIT)


def make_actor(layout: Layout, cfg: OnPolicyCfg, device: torch.device) -> GaussianActor:
    parts = _parts(layout, cfg, "actor", layout.num_actions, device)
    return GaussianActor(*parts, layout.num_actions, cfg.init_std).to(device)


def make_critic(layout: Layout, cfg: OnPolicyCfg, device: torch.device) -> Model:
    """It has an output for each agent."""
    return Model(*_parts(layout, cfg, "critic", len(layout.agents) or 1, device)).to(device)


def shapes_seen_by(role: str, layout: Layout, cfg: AlgoCfg) -> dict[str, tuple[int, ...]]:
    groups = input_groups(role, cfg.name, getattr(cfg, f"{role}_groups"), layout.shapes, list(layout.agents))
    return {group: layout.shapes[group] for group in groups}


def input_groups(role: str, algo: str, chosen: Sequence[str] | None, shapes: Shapes, agents: list[str]) -> list[str]:
    return agents if agents and is_per_agent(algo, role) else groups_seen_by(role, shapes, chosen, agents)


def _parts(
    layout: Layout, cfg: OnPolicyCfg, role: str, outputs: int, device: torch.device
) -> tuple[nn.Module, Shapes, bool]:
    """Inputs and outputs come from the env, so no setting can mismatch them."""
    shapes = shapes_seen_by(role, layout, cfg)
    if isinstance(cfg, MultiAgentCfg) and is_per_agent(cfg.name, role):
        batchers = batchers_for(layout, cfg.share_weights, None if role == "actor" else 1)
        members = [_network(cfg, role, {"policy": (x.inputs,)}, x.outputs, device) for x in batchers]
        network: nn.Module = Team(members, batchers, action_order(layout) if role == "actor" else torch.arange(outputs))
    else:
        network = _network(cfg, role, shapes, outputs, device)
    return network, shapes, cfg.normalize_observations


def _network(cfg: OnPolicyCfg, role: str, shapes: Shapes, outputs: int, device: torch.device) -> nn.Module:
    if cls := custom_network(cfg, role):
        return build_network(cls, role, shapes, outputs, getattr(cfg, f"{role}_options"), device)
    if memory := {key: getattr(cfg, key) for key in ("rnn", "rnn_size") if getattr(cfg, "rnn", None)}:
        return Recurrent(shapes, outputs, **vars(builtin_options(cfg, role)), **memory)
    return FeedForward(shapes, outputs, **vars(builtin_options(cfg, role)))
