"""The settings of the built-in networks, which the shipped learners share."""

import dataclasses
import itertools
import math
from typing import Annotated, Any, ClassVar, Literal, cast

from pydantic import Field
from torch import nn

from unilab.common.memory import free_memory, require_memory
from unilab.config.validation import converted, plain
from unilab.env.layout import Layout
from unilab.errors import ConfigError
from unilab.learning.learner import Learner
from unilab.learning.networks.builtin import FeedForward, Recurrent, Shapes
from unilab.learning.networks.custom import build_network

Width = Annotated[int, Field(ge=1, le=16384)]
Layers = Annotated[list[Width], Field(min_length=1, max_length=100)]
Activation = Literal["elu", "relu", "tanh", "gelu", "swish"]


@dataclasses.dataclass(kw_only=True)
class BuiltinOptions:
    """What `actor_options` or `critic_options` can set for one built-in network alone."""

    hidden_dims: Layers
    cnn_channels: Layers
    activation: Activation


class WithNetworks(Learner):
    """A learner whose networks are the built-in ones, as its settings shape them, or the user's own."""

    hidden_dims: Layers = [128, 128]
    """Of the actor and of any critic."""
    cnn_channels: Layers = [16, 32]
    """For a task with images. Each layer halves their size."""
    activation: Activation = "elu"
    normalize_observations: bool = True
    actor_options: dict[str, Any] = {}
    """For the built-in actor, its own `hidden_dims`, `cnn_channels` or `activation`. Else its arguments."""

    # A subclass may make settings of these.
    rnn = cast(str | None, None)
    rnn_size = 0
    share_weights = False
    blocks = 0

    network_settings: ClassVar[tuple[str, ...]] = (
        *("hidden_dims", "cnn_channels", "activation", "normalize_observations", "rnn", "rnn_size", "share_weights"),
        *("actor", "actor_options", "actor_groups", "critic", "critic_options", "critic_groups"),
    )

    def check_settings(self, num_envs: int) -> None:
        for role in self.roles:
            if role in self.per_agent and (groups := getattr(self, f"{role}_groups")):
                way_out = "Drop that setting" + (", or use algo=mappo" if role == "critic" else "")
                raise ConfigError(
                    f"With algo={self.name}, each {role} sees its agent's own group, and not "
                    f"algo.{role}_groups={groups}. {way_out}."
                )
            if not getattr(self, role, None):
                self.builtin_options(role)

    def options(self, role: str) -> dict[str, Any]:
        """Of the "actor" or the "critic", in the form that a run stores, so that it is built as it will be loaded."""
        return dict(plain(getattr(self, f"{role}_options"), f"algo.{role}_options"))

    def builtin_options(self, role: str) -> BuiltinOptions:
        shared = {x.name: getattr(self, x.name) for x in dataclasses.fields(BuiltinOptions)}
        return BuiltinOptions(**shared | converted(BuiltinOptions, self.options(role), f"algo.{role}_options."))

    def shapes(self, role: str, layout: Layout) -> dict[str, tuple[int, ...]]:
        """Of the groups that it sees."""
        return {group: layout.shapes[group] for group in self.inputs(role, layout.shapes, list(layout.agents))}

    def make_body(self, role: str, shapes: Shapes, outputs: int) -> nn.Module:
        """For the "actor" or the "critic": from groups of these shapes, which it does not normalise, to the outputs."""
        if getattr(self, role):
            return build_network(self.sources[role].cls, role, shapes, outputs, self.options(role), self.device)
        options = vars(self.builtin_options(role))
        if self.rnn:
            return Recurrent(shapes, outputs, **options, rnn=self.rnn, rnn_size=self.rnn_size)
        return FeedForward(shapes, outputs, **options, blocks=self.blocks)

    def require_room_for_networks(self, copies: int, batch_size: int = 0) -> None:
        """Of the built-in ones. Each weight also has a gradient, Adam's two moments, and copies in a checkpoint."""
        env, weights = self.env, 0
        sizes = {role: self.builtin_options(role) for role in self.roles if not getattr(self, role, None)}
        for role, own in sizes.items():
            inputs, before = 0, weights
            for shape in self.shapes(role, env.layout).values():
                channels = [shape[0], *(own.cnn_channels if len(shape) > 1 else ())]
                weights += 9 * sum(a * b for a, b in itertools.pairwise(channels))
                inputs += channels[-1] * max(1, math.prod(shape[1:]) // 4 ** (len(channels) - 1))
            if self.rnn:
                weights, inputs = weights + 4 * self.rnn_size * (inputs + self.rnn_size), self.rnn_size
            weights += sum(a * b for a, b in itertools.pairwise([inputs, *own.hidden_dims, env.num_actions]))
            weights += 4 * self.blocks * own.hidden_dims[-1] ** 2
            if role in self.per_agent and not self.share_weights:
                weights += (len(env.layout.agents) - 1) * (weights - before - inputs * own.hidden_dims[0])
        if (needed := 4 * 8 * copies * weights) > (free := free_memory(env.device)):
            widest = max((own.hidden_dims for own in sizes.values()), key=sum)
            raise ConfigError(
                f"With algo.hidden_dims={widest}, the networks have {copies * weights:,} weights, and training them "
                f"needs about {needed / 2**30:,.1f} GiB of memory on {env.device}, where {free / 2**30:,.1f} GiB is "
                "free. Make the layers narrower, or the observations smaller."
            )
        widths = sum(sum(x.hidden_dims) + 4 * self.blocks * x.hidden_dims[-1] for x in sizes.values())
        inputs = sum(map(math.prod, env.layout.shapes.values()))
        require_memory(batch_size, 16 * copies * (widths + inputs), env.device, setting="algo.batch_size")
