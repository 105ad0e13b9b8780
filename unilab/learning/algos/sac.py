"""Soft actor-critic (Haarnoja et al., 2018), with a distributional critic, scaled rewards and residual blocks."""

import functools
import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

import unilab
from unilab.learning.algos.sac_networks import Critics, SquashedPolicy
from unilab.learning.parts import (
    Adam,
    Groups,
    Losses,
    Rate,
    Repeats,
    Scale,
    Share,
    Size,
    Soap,
    Step,
    Team,
    Transitions,
    WithNetworks,
    action_order,
    batchers_for,
)

_LONGEST_HOLD = 16  # steps of one noise. A hold of n steps has a chance in proportion to 1 / n²


class Sac(WithNetworks):
    """Rewards, values and entropies end in an axis of agents, whose length here is 1."""

    actor: str | type | None = None
    """A network of your own, as `file.py:Class`. It has two outputs for each action: its mean, and then its noise."""
    critic: str | type | None = None
    """Likewise. It also gets the group "action", and has `bins` outputs."""
    critic_options: dict[str, Any] = {}
    critic_groups: Groups | None = None
    hidden_dims = [128]
    activation = "relu"
    blocks: Annotated[int, Field(ge=0, le=100)] = 1
    """Residual blocks, after the hidden layers."""
    bins: Annotated[int, Field(ge=1, le=10_000)] = 101
    """Of the critics' distributions. With 1, they learn the mean by its squared error."""

    steps_per_env: Repeats = 24
    updates_per_step: Repeats = 8
    """Gradient steps after each step of all envs. The actor takes part in every second one."""
    batch_size: Size = 256
    replay_capacity: Size = 500_000
    """Transitions, on each rank."""
    warmup_transitions: Annotated[int, Field(ge=0)] = 10_000
    """They are taken with random actions, before the first update."""
    return_steps: Annotated[int, Field(ge=1, le=100)] = 3
    optimizer: Literal["adam", "soap"] = "adam"
    learning_rate: Rate = 1e-3
    learning_rate_decay: Annotated[float, Field(gt=0)] | None = None
    """With 100, the rate is at a half after 100 iterations, at a third after 200, and so on."""
    gamma: Share = 0.98
    tau: Share = 0.01
    """How fast the target critics follow."""
    init_alpha: Scale = 0.01
    target_std: Scale = 0.15
    """The entropy's weight adapts to keep about this much noise in an action."""

    network_settings: ClassVar = (*WithNetworks.network_settings, "blocks", "bins")
    counted_in_samples: ClassVar = ("batch_size", "replay_capacity", "warmup_transitions")
    start_settings: ClassVar = ("init_alpha", "optimizer")
    otherwise: ClassVar = "algo=isac"

    def check_settings(self, num_envs: int) -> None:
        super().check_settings(num_envs)
        needed = num_envs * max(self.return_steps, -(-self.warmup_transitions // num_envs))
        if self.replay_capacity < needed:
            raise unilab.ConfigError(
                f"algo.replay_capacity={self.replay_capacity} cannot hold algo.warmup_transitions and "
                f"algo.return_steps for {num_envs} envs. Raise it to {needed}, or lower those."
            )

    def make_policy(self, layout: unilab.Layout) -> SquashedPolicy:
        if hasattr(self, "env"):  # it is for training, and not for a run that is being loaded
            self.require_room_for_networks(copies=2, batch_size=self.batch_size)
        shapes = self.shapes("actor", layout)
        if layout.agents:
            batchers = batchers_for(layout, self.share_weights, per_action=2)
            members = [self.make_body("actor", {"policy": (x.inputs,)}, x.outputs) for x in batchers]
            body: nn.Module = Team(members, batchers, action_order(layout, per_action=2))
        else:
            body = self.make_body("actor", shapes, 2 * layout.num_actions)
        return SquashedPolicy(body, shapes, self.normalize_observations, layout.action_limit)

    def setup(self) -> None:
        layout, device = self.env.layout, self.device
        if "action" in (shapes := self.shapes("critic", layout)):
            raise unilab.ConfigError('SAC gives its critic the action as the group "action". Rename the task\'s group.')
        batchers = batchers_for(layout, self.share_weights) if layout.agents else []
        body = functools.partial(self.make_body, "critic")
        self.value = Critics(body, layout, shapes, self.normalize_observations, batchers, self.bins).to(device)
        agents = list(layout.agents.values()) or [tuple(range(layout.num_actions))]
        self.whose = torch.tensor(
            [[float(x in own) for own in agents] for x in range(layout.num_actions)], device=device
        )
        self.temperature = nn.ParameterDict(
            {"log": torch.full((len(agents),), math.log(self.init_alpha), device=device)}
        )
        optimizer = Soap if self.optimizer == "soap" else Adam
        self.descent = optimizer({"actor": self.policy, "temperature": self.temperature}, self.learning_rate)
        self.critic_descent = optimizer({"critic": self.value}, self.learning_rate)

        groups = layout.shapes if self.extensions else dict.fromkeys([*self.policy.groups, *self.value.groups])
        self.replay = self.replay_buffer(self.replay_capacity, list(groups), "algo.replay_capacity")
        self.returns, self.noise = self.buffer("returns", len(agents)), self.buffer("noise", layout.num_actions)
        self.held_for = self.buffer("held_for", dtype=torch.int64)
        chances = torch.arange(1, _LONGEST_HOLD + 1, device=device) ** -2.0
        self.hold_bounds = (chances / chances.sum()).cumsum(dim=0)[:-1]

    def iterate(self) -> None:
        for _ in range(self.steps_per_env):
            self.collect(1)
            for number in range(self.updates_per_step if len(self.replay) >= self.warmup_transitions else 0):
                self.update(self.critic_losses if number % 2 else None)

    def act(self, obs: Mapping[str, Tensor]) -> Tensor:
        """Noise that is held for some steps takes a robot further than noise that is new in each."""
        is_due, holds = self.held_for == 0, torch.searchsorted(self.hold_bounds, torch.rand_like(self.noise[:, 0]))
        self.noise.copy_(torch.where(is_due[:, None], torch.randn_like(self.noise), self.noise))
        self.held_for.copy_(torch.where(is_due, holds, self.held_for - 1))
        action, at_random = self.policy.sample(obs, self.noise)[0], 2 * torch.rand_like(self.noise) - 1
        scaled: Tensor = self.policy.limit * torch.where(self.policy.is_trained, action, at_random)
        return scaled

    def record(self, step: Step) -> None:
        self.value.note_returns(self.returns.mul_(self.gamma).add_(step.reward.view_as(self.returns)))

    def after_rollout(self) -> None:
        if self.learning_rate_decay:
            for optimizer in (self.descent, self.critic_descent):
                optimizer.learning_rate.copy_(self.learning_rate / (1 + self.iteration / self.learning_rate_decay))

    def minibatch(self) -> Transitions:
        """Agents that share their networks share the batch too."""
        size = self.batch_size // (len(self.env.layout.agents) if self.share_weights else 1)
        return self.replay.sample(max(1, size), self.gamma, self.return_steps)

    def losses(self, batch: Transitions) -> Losses:  # type: ignore[override]
        return {**self.critic_losses(batch), **self.actor_losses(batch)}

    def critic_losses(self, batch: Transitions) -> Losses:
        critics, discount = self.value, batch["discount"][:, None]
        critics.follow(self.tau)
        with torch.no_grad():
            action, log_prob = self.policy.sample(batch.next_obs)
            bonus = -self.temperature["log"].exp() * (log_prob @ self.whose)
            reward = batch["return"].view_as(bonus) / critics.reward_scale + discount * bonus
            following = critics(batch.next_obs, action, slow=True)
        outputs = critics(batch.obs, batch["action"] / self.policy.limit)
        return {"critic": critics.errors(outputs, following, reward, discount).sum(dim=1)}

    def actor_losses(self, batch: Transitions) -> Losses:
        self.policy.is_trained.fill_(True)
        action, log_prob = self.policy.sample(batch.obs)
        with self.value.frozen():
            values = self.value.values(self.value(batch.obs, action)).amin(dim=0)
        alpha, entropy = self.temperature["log"].exp(), -log_prob @ self.whose
        wanted = 0.5 * math.log(2 * math.pi * math.e * self.target_std**2) * self.whose.sum(dim=0)
        for name, value in {"alpha": alpha, "mean_policy_entropy": entropy, "mean_critic_q_value": values}.items():
            self.log(f"learner/{name}", value)
        return {
            "actor": -(alpha.detach() * entropy + values).sum(dim=1),
            "alpha": (alpha * (entropy.detach() - wanted)).sum(dim=1),
        }


class IndependentSac(Sac):
    """Each agent learns from its own observations, actions and rewards, as if it were alone."""

    share_weights: bool = False
    """One actor and one pair of critics for all agents, which are told whose observations they have."""

    per_agent: ClassVar = ("actor", "critic")
    otherwise: ClassVar = "algo=sac"
