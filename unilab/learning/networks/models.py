"""An actor or a critic: a plain network, with its observations normalised and, for an actor, Gaussian noise."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from unilab.config.training import AlgoCfg, OnPolicyCfg, builtin_options, own_network
from unilab.env.layout import Layout, groups_seen_by
from unilab.learning.networks.builtin import FeedForward, Memory, Recurrent, Shapes
from unilab.learning.networks.own import build_network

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
        self.network, self.is_builtin = network, isinstance(network, FeedForward)
        self.orders = nn.ModuleList(Order(shape[0]) for shape in shapes.values() if not self.is_builtin)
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

    def _inputs(self, obs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        normalizers = dict(zip(self.normalized, self.normalizers, strict=True))
        inputs = {x: normalizers[x](obs[x]) if x in normalizers else obs[x] for x in self.groups}
        return inputs | {group: order(inputs[group]) for group, order in zip(self.groups, self.orders, strict=False)}


class GaussianActor(Model, Actor):
    """Its network gives the mean action. The noise is learned as a logarithm, so it cannot reach zero."""

    def __init__(self, network: nn.Module, shapes: Shapes, normalize: bool, num_actions: int, init_std: float) -> None:
        super().__init__(network, shapes, normalize)
        self.log_std = nn.Parameter(torch.full((num_actions,), math.log(init_std)))

    def bounded_log_std(self) -> Tensor:
        return self.log_std.clamp(-_LOG_STD_LIMIT, _LOG_STD_LIMIT)


def log_probability(actions: Tensor, mean: Tensor, log_std: Tensor) -> Tensor:
    """Of (..., num_actions) under a Gaussian, less a constant that ratios do not need."""
    return -0.5 * ((actions - mean) / log_std.exp()).square().sum(dim=-1) - log_std.sum()


def make_actor(layout: Layout, cfg: OnPolicyCfg, device: torch.device) -> GaussianActor:
    parts = _parts(layout, cfg, "actor", layout.num_actions, device)
    return GaussianActor(*parts, layout.num_actions, cfg.init_std).to(device)


def make_critic(layout: Layout, cfg: OnPolicyCfg, device: torch.device) -> Model:
    return Model(*_parts(layout, cfg, "critic", 1, device)).to(device)


def shapes_seen_by(role: str, shapes: Shapes, cfg: AlgoCfg) -> dict[str, tuple[int, ...]]:
    return {group: tuple(shapes[group]) for group in groups_seen_by(role, shapes, getattr(cfg, f"{role}_groups"))}


def _parts(
    layout: Layout, cfg: OnPolicyCfg, role: str, outputs: int, device: torch.device
) -> tuple[nn.Module, Shapes, bool]:
    """Inputs and outputs come from the env, so no setting can mismatch them."""
    shapes = shapes_seen_by(role, layout.shapes, cfg)
    if cls := own_network(cfg, role):
        network = build_network(cls, role, shapes, outputs, getattr(cfg, f"{role}_options"), device)
    elif memory := {key: getattr(cfg, key) for key in ("rnn", "rnn_size") if getattr(cfg, "rnn", None)}:
        network = Recurrent(shapes, outputs, **vars(builtin_options(cfg, role)), **memory)
    else:
        network = FeedForward(shapes, outputs, **vars(builtin_options(cfg, role)))
    return network, shapes, cfg.normalize_observations
