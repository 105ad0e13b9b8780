"""An actor or a critic: a plain network, with its observations normalised and, for an actor, Gaussian noise."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.distributions import Normal

from unilab.env.layout import Layout, groups_seen_by
from unilab.errors import ConfigError, suggest
from unilab.learning.networks.builtin import ACTIVATIONS, Block, FeedForward, Memory, Recurrent, Shapes
from unilab.learning.networks.normalizer import Normalizer
from unilab.learning.networks.team import Team

_LOG_STD_LIMIT = math.log(1e6)


class Order(nn.Module):
    """Copies a group's columns, or channels, into the order that a network of the user's was first trained on."""

    columns: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("columns", torch.arange(width))

    def forward(self, values: Tensor) -> Tensor:
        return values.index_select(1, self.columns)


class Actor(nn.Module):
    """What evaluation and export use of a policy. `forward(obs)` gives the action of one that has no memory.

    Attributes:
        groups: The observation groups that it sees.
        memory_sizes: The width of each part of its memory, by name. Empty for a feed-forward network.
    """

    groups: list[str]
    memory_sizes: Mapping[str, int] = {}

    def step(self, obs: Mapping[str, Tensor], memory: Memory) -> tuple[Tensor, Memory]:
        """The outputs, and the memory for the next step."""
        return self(obs), ()

    def alone(self, agent: str, values: Tensor) -> Tensor:
        """For a task with agents: the mean action of one, from its own group."""
        raise NotImplementedError


class PlainActor(Actor):
    """Around any module that a learner of the user's has as its policy."""

    def __init__(self, module: nn.Module, groups: list[str]) -> None:
        super().__init__()
        self.module, self.groups = module, groups

    def forward(self, obs: Mapping[str, Tensor]) -> Tensor:
        action: Tensor = self.module({group: obs[group] for group in self.groups})
        return action


class Network(Actor):
    """From a dict of observation groups to (batch, outputs).

    After each iteration, unless it is in `eval` mode, its normalisers take in the rollout's observations.

    Attributes:
        groups: The observation groups that it sees.
        normalizer_of: By group, for the flat ones.
    """

    def __init__(self, network: nn.Module, shapes: Shapes, normalize: bool) -> None:
        super().__init__()
        self.groups = list(shapes)
        self.normalized = [group for group, shape in shapes.items() if normalize and len(shape) == 1]
        self.normalizer_of = {group: Normalizer(shapes[group][0]) for group in self.normalized}
        self.normalizers = nn.ModuleList(self.normalizer_of.values())
        self.network, is_team = network, isinstance(network, Team)
        self.is_builtin = isinstance(_first_body(network), FeedForward)
        self.orders = nn.ModuleList(Order(shape[0]) for shape in shapes.values() if not (self.is_builtin or is_team))
        self.memory_sizes = network.memory_sizes if isinstance(network, Recurrent) else {}

    @property
    def layers(self) -> list[nn.Linear]:
        """The linear layers of a single built-in network with no residual block, and else none."""
        is_single = isinstance(self.network, FeedForward) and not any(isinstance(x, Block) for x in self.network.mlp)
        return (
            [x for x in self.network.get_submodule("mlp").children() if isinstance(x, nn.Linear)] if is_single else []
        )

    @property
    def cell(self) -> nn.RNNCellBase | None:
        """The GRU or LSTM that comes before those."""
        return self.network.rnn if isinstance(self.network, Recurrent) else None

    def forward(self, obs: Mapping[str, Tensor]) -> Tensor:
        if self.memory_sizes:
            raise ConfigError("A recurrent network needs its memory. Use batch.outputs() or rollout.outputs().")
        outputs: Tensor = self.network(self.inputs(obs))
        return outputs

    def step(self, obs: Mapping[str, Tensor], memory: Memory) -> tuple[Tensor, Memory]:
        if isinstance(self.network, Recurrent):
            return self.network.step(self.inputs(obs), memory)
        return self(obs), ()

    def unroll(self, obs: Mapping[str, Tensor], memory: Memory, continues: Tensor) -> Tensor:
        """For rows that are consecutive steps, as `Recurrent.unroll` takes them."""
        assert isinstance(self.network, Recurrent)
        return self.network.unroll(self.inputs(obs), memory, continues)

    def alone(self, agent: str, values: Tensor) -> Tensor:
        assert isinstance(self.network, Team)
        return self.network.alone(agent, self.normalize(agent, values))

    def normalize(self, group: str, values: Tensor) -> Tensor:
        return self.normalizer_of[group](values) if group in self.normalized else values

    def inputs(self, obs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Its groups, normalised."""
        if isinstance(obs, Tensor):
            raise ConfigError(
                f"This network takes a dict with the groups {self.groups}, such as step.obs, not a tensor."
            )
        inputs = {group: self.normalize(group, obs[group]) for group in self.groups}
        return inputs | {group: order(inputs[group]) for group, order in zip(self.groups, self.orders, strict=False)}


def _first_body(network: nn.Module) -> nn.Module:
    """Of several alike: one for each agent, or an ensemble."""
    inner = network.members if isinstance(network, Team) else network
    return _first_body(inner[0]) if type(inner) is nn.ModuleList else inner


class GaussianPolicy(Network):
    """Its outputs are the mean action. The noise is learned as a logarithm, so it cannot reach zero."""

    def __init__(self, network: nn.Module, shapes: Shapes, normalize: bool, num_actions: int, init_std: float) -> None:
        super().__init__(network, shapes, normalize)
        self.log_std = nn.Parameter(torch.full((num_actions,), math.log(init_std)))

    @property
    def std(self) -> Tensor:
        """(num_actions,)."""
        return self.log_std.clamp(-_LOG_STD_LIMIT, _LOG_STD_LIMIT).exp()

    def distribution(self, mean: Tensor) -> Normal:
        """Of each action around `mean`. It validates nothing, since that would wait for the device."""
        return Normal(mean, self.std, validate_args=False)

    def log_prob(self, mean: Tensor, action: Tensor) -> Tensor:
        """(..., num_actions). It is faster than the distribution's, which repeats the noise for each sample."""
        std = self.std
        return -0.5 * ((action - mean) / std).square() - (std.log() + 0.5 * math.log(2 * math.pi))

    def entropy(self) -> Tensor:
        """Of all the actions together."""
        return (self.std.log() + 0.5 * math.log(2 * math.pi * math.e)).sum()

    def kl_from(self, old_mean: Tensor, old_std: Tensor, mean: Tensor) -> Tensor:
        """(...,): the KL divergence from an earlier policy to this one, for the same observations."""
        std = self.std
        shrinking = (old_std / std).square()
        return 0.5 * (((mean - old_mean) / std).square().sum(dim=-1) + (shrinking - 1 - shrinking.log()).sum(dim=-1))

    def sample(self, mean: Tensor) -> Tensor:
        """An action with noise."""
        return mean + self.std * torch.randn_like(mean)


def network(
    layout: Layout,
    outputs: int,
    groups: Sequence[str] | None = None,
    hidden_dims: Sequence[int] = (128, 128),
    activation: str = "elu",
) -> Network:
    """An MLP, after a CNN for each image. By default it sees "critic" if the task has that, and else "policy"."""
    return Network(*_plain("critic", layout, outputs, groups, hidden_dims, activation), True)


def gaussian_policy(
    layout: Layout,
    groups: Sequence[str] | None = None,
    hidden_dims: Sequence[int] = (128, 128),
    activation: str = "elu",
    init_std: float = 1.0,
) -> GaussianPolicy:
    """The same for a policy, which by default sees "policy" and any images."""
    parts = _plain("actor", layout, layout.num_actions, groups, hidden_dims, activation)
    return GaussianPolicy(*parts, True, layout.num_actions, init_std)


def _plain(
    role: str, layout: Layout, outputs: int, groups: Sequence[str] | None, hidden_dims: Sequence[int], activation: str
) -> tuple[nn.Module, Shapes]:
    for name, known in [*((group, layout.shapes) for group in groups or ()), (activation, ACTIVATIONS)]:
        if name not in known:
            raise ConfigError(f"A network was asked for with {name!r}, which is unknown. {suggest(name, known)}")
    shapes = {group: layout.shapes[group] for group in groups_seen_by(role, layout.shapes, groups, layout.agents)}
    return FeedForward(shapes, outputs, hidden_dims, (16, 32), activation), shapes
