"""Proximal policy optimisation (Schulman et al., 2017), feed-forward or recurrent."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor

import unilab
from unilab.learning.extensions import Denoising, Ema, Estimation, IgnoredColumns, Symmetric
from unilab.learning.parts import (
    Adam,
    GaussianLearner,
    Groups,
    Losses,
    Minibatch,
    Rate,
    Scale,
    Share,
    Soap,
    Step,
    Weight,
)


class Ppo(GaussianLearner):
    """Rewards, values, advantages and ratios end in an axis of agents, whose length here is 1."""

    critic: str | type | None = None
    critic_options: dict[str, Any] = {}
    critic_groups: Groups | None = None
    """By default "critic" if the task has it, and else the actor's default."""

    gamma: Share = 0.99
    lam: Share = 0.95
    clip: Annotated[float, Field(gt=0, le=1e12)] = 0.2
    reward_scale: Scale = 1.0
    """For the critic, which learns fastest when returns are of order 1."""
    value_coef: Weight = 1.0
    entropy_coef: Weight = 0.005
    entropy_half_life: Annotated[float, Field(gt=0)] | None = None
    """The iterations in which `entropy_coef` halves, so that a policy explores early and ends precise."""

    optimizer: Literal["adam", "soap"] = "adam"
    """SOAP takes fewer env steps, and more computing for each."""
    critic_learning_rate: Rate | None = None
    """A fixed one. With None, the critic has the actor's."""
    desired_kl: Scale | None = 0.01
    """The learning rate adapts to hold this. None keeps it fixed."""
    desired_kl_decay: Annotated[float, Field(gt=0)] | None = None
    """With 1,000, `desired_kl` is at a half after 1,000 iterations, at a third after 2,000, and so on."""

    symmetry: bool = True
    """Keep the networks left-right symmetric, if the task is."""
    ema_share: Share = 0.0
    """The saved policy is a moving average of the actor, over this share of the iterations so far."""
    estimated_terms: list[str] = []
    """Terms of the critic's that the actor learns to estimate, as an auxiliary loss."""
    estimation_coef: Weight = 3.0
    denoised_terms: list[str] | None = []
    """Those whose noise the actor learns to ignore, as an auxiliary loss. With None, the task's `denoised_terms`."""
    denoising_coef: Weight = 4.0

    start_settings: ClassVar = ("init_std", "optimizer")

    def setup(self) -> None:
        self.value = self.make_value()
        self.descent = (Soap if self.optimizer == "soap" else Adam)(
            {"actor": self.policy, "critic": self.value},
            self.learning_rate,
            max_grad_norm=self.max_grad_norm,
            fixed_rates={"critic": self.critic_learning_rate} if self.critic_learning_rate else {},
            desired_kl=self.desired_kl,
        )

    def default_extensions(self) -> list[unilab.Extension]:
        extensions: list[unilab.Extension] = [Symmetric(), IgnoredColumns()] if self.symmetry else [IgnoredColumns()]
        noisy = getattr(self.env.task, "denoised_terms", []) if self.denoised_terms is None else self.denoised_terms
        if noisy and self.denoising_coef:
            extensions.append(Denoising(denoised_terms=noisy, denoising_coef=self.denoising_coef))
        if self.estimated_terms:
            extensions.append(Estimation(estimated_terms=self.estimated_terms, estimation_coef=self.estimation_coef))
        return [*extensions, Ema(ema_share=self.ema_share)] if self.ema_share else extensions

    def act(self, obs: Mapping[str, Tensor]) -> Tensor:
        mean = self.rollout.outputs(self.policy, obs)
        self.rollout.write("mean", mean)
        self.rollout.write("value", self.rollout.outputs(self.value, obs))
        action: Tensor = self.policy.sample(mean)
        return action

    def record(self, step: Step) -> None:
        """A time-out cuts the return short, so its reward gets the value of what was cut off."""
        reward = self.reward_scale * step.reward.view(self.env.num_envs, -1)
        if step.may_be_truncated:
            cut_off = self.rollout.outputs(self.value, step.next_obs, remember=False)
            reward = torch.where(step.truncated[:, None], reward + self.gamma * cut_off, reward)
        self.rollout.write("scaled_reward", reward)

    def advantages(self) -> Tensor:
        """Generalised advantage estimation. It also writes the record "return", which the critic learns."""
        rollout = self.rollout
        values, continues = rollout["value"], rollout["continues"][..., None]
        last_value = rollout.outputs(self.value, rollout.latest_obs, remember=False)
        next_values = torch.cat([values[1:], last_value[None]])
        errors = rollout["scaled_reward"] + self.gamma * continues * next_values - values
        advantages = self.discounted(errors, self.gamma * self.lam)
        rollout["return"] = advantages + values
        return advantages

    def discounted(self, errors: Tensor, factor: float) -> Tensor:
        """For (steps, num_envs, columns): each error plus the later ones of its episode, which fade by `factor`."""
        sums, factors = errors.clone(), factor * self.rollout["continues"][..., None]
        for t in reversed(range(self.rollout.steps - 1)):
            sums[t] += factors[t] * sums[t + 1]
        return sums

    def after_rollout(self) -> None:
        rollout, advantages = self.rollout, self.advantages()
        if rollout["continues"].numel() > 1:
            advantages = (advantages - advantages.mean(dim=(0, 1))) / (advantages.std(dim=(0, 1)) + 1e-8)
        rollout["advantage"] = advantages
        rollout["log_prob"] = self.by_agent(self.policy.log_prob(rollout["mean"], rollout["action"]))
        rollout["std"] = self.policy.std.expand_as(rollout["mean"])
        if self.desired_kl and self.desired_kl_decay:
            self.descent.desired_kl.copy_(self.desired_kl / (1 + self.iteration / self.desired_kl_decay))

    def losses(self, batch: Minibatch) -> Losses:
        mean, advantage = batch.outputs(self.policy), batch["advantage"]
        ratio = (self.by_agent(self.policy.log_prob(mean, batch["action"])) - batch["log_prob"]).exp()
        gain = torch.minimum(ratio * advantage, ratio.clamp(1 - self.clip, 1 + self.clip) * advantage)
        fading = 0.5 ** (self.iteration / self.entropy_half_life) if self.entropy_half_life else 1
        with torch.no_grad():
            self.descent.note_kl(batch.mean(self.policy.kl_from(batch["mean"], self.rollout["std"][0, 0], mean)))
        return {
            **self.critic_losses(batch),
            "surrogate": -gain.sum(dim=1),
            "entropy": (self.entropy_coef * fading, -self.policy.entropy()),
        }

    def critic_losses(self, batch: Minibatch) -> Losses:
        """With no clip: that would be in units of return, and so depend on the reward's scale."""
        return {"value": (self.value_coef, (batch.outputs(self.value) - batch["return"]).square().sum(dim=1))}

    def by_agent(self, columns: Tensor) -> Tensor:
        """Sums (..., num_actions) to (..., agents)."""
        return columns.sum(dim=-1, keepdim=True)


class RecurrentPpo(Ppo):
    rnn: Literal["gru", "lstm"] = "gru"
    """It comes before the hidden layers."""
    rnn_size: Annotated[int, Field(ge=1, le=16384)] = 64
