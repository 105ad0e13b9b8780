"""`GaussianLearner`: a learner whose networks follow from its settings, as those of PPO and distillation do."""

from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import nn

from unilab.common.memory import require_memory
from unilab.config.env import Count
from unilab.config.learner_settings import Rate, Repeats, Scale
from unilab.env.layout import Layout
from unilab.errors import ConfigError
from unilab.learning.networks.builtin import Shapes
from unilab.learning.networks.models import GaussianPolicy, Network
from unilab.learning.networks.settings import WithNetworks
from unilab.learning.networks.team import Team, action_order, batchers_for
from unilab.learning.rollout import require_even_split


class GaussianLearner(WithNetworks):
    """Its policy is a `GaussianPolicy`: the built-in one, a recurrent one, the user's own, or one for each agent."""

    actor: str | type | None = None
    """A network of your own, as `file.py:Class`."""
    init_std: Scale = 1.0
    """The noise on the actions at the start."""
    epochs: Repeats = 5
    minibatches: Count = 4
    learning_rate: Rate = 1e-3
    max_grad_norm: Annotated[float, Field(gt=0, le=1e30)] = 1.0
    tf32: bool = False
    """On an NVIDIA GPU, multiply the networks' matrices with 10 bits of mantissa."""

    start_settings: ClassVar[tuple[str, ...]] = ("init_std",)

    def check_settings(self, num_envs: int) -> None:
        super().check_settings(num_envs)
        if self.rnn and self.actor:
            raise ConfigError(
                "An actor of your own keeps no memory from step to step, so it cannot be recurrent. Use algo=ppo, or "
                "algo=distill without algo.rnn, and give it past frames with env.obs_history."
            )
        if self.rnn:
            require_even_split(num_envs, self.minibatches)

    def make_policy(self, layout: Layout) -> GaussianPolicy:
        if hasattr(self, "env"):  # it is for training, and not for a run that is being loaded
            self.require_room_for_networks(copies=1)
            activations = 16 * (sum(self.hidden_dims) + 4 * self.rnn_size * bool(self.rnn)) / self.minibatches
            require_memory(self.env.num_envs, self.steps_per_env * activations, self.env.device, "algo.steps_per_env")
        parts = self._parts(layout, "actor", layout.num_actions)
        return GaussianPolicy(*parts, self.normalize_observations, layout.num_actions, self.init_std)

    def make_value(self, outputs: int = 1) -> Network:
        """For a learner with the settings `critic`, `critic_options` and `critic_groups`. Agents get an output each."""
        parts = self._parts(self.env.layout, "critic", len(self.env.layout.agents) or outputs)
        return Network(*parts, self.normalize_observations).to(self.env.device)

    def _parts(self, layout: Layout, role: str, outputs: int) -> tuple[nn.Module, Shapes]:
        """Inputs and outputs come from the env, so no setting can mismatch them."""
        shapes = self.shapes(role, layout)
        if role not in self.per_agent:
            return self.make_body(role, shapes, outputs), shapes
        batchers = batchers_for(layout, self.share_weights, None if role == "actor" else 1)
        members = [self.make_body(role, {"policy": (x.inputs,)}, x.outputs) for x in batchers]
        return Team(members, batchers, action_order(layout) if role == "actor" else torch.arange(outputs)), shapes
