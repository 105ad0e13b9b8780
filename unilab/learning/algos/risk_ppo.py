"""PPO for a task in which every termination is a failure. Its critic also learns the risk of one.

A plain critic sees a fall as a rare, large error, which drowns out all else. As a probability, learned as a logit,
risk has a slope long before a fall, and so a short `lam` can tell which action raised it.
"""

import torch
from torch import Tensor

from unilab.learning.algos.ppo import Ppo
from unilab.learning.parts import Losses, Minibatch, Network, Share, Step, Weight


class RiskPpo(Ppo):
    """Values and returns have two columns: the return if the episode went on, and the risk, whose value is a logit."""

    failure_cost: Weight = 18.0
    """In units of return, after `reward_scale`."""
    risk_gamma: Share = 0.985
    """The discount of a later failure, for each step."""
    risk_coef: Weight = 30.0
    """The weight of the critic's loss on the risk."""

    def make_value(self, outputs: int = 2) -> Network:
        return super().make_value(outputs)

    def record(self, step: Step) -> None:
        """The critic never learns a failed state's value, which could grow unchecked.

        The mean over the envs takes its place, in which those that failed count as zero.
        """
        value, logit = self.rollout.outputs(self.value, step.next_obs, remember=False).unbind(dim=1)
        value = torch.where(step.terminated, (value * ~step.terminated).mean(), value)
        risk = torch.where(step.terminated, 1.0, self.risk_gamma * logit.sigmoid())
        self.rollout.write("target", torch.stack([self.reward_scale * step.reward + self.gamma * value, risk], dim=1))

    def advantages(self) -> Tensor:
        rollout = self.rollout
        values = torch.stack([rollout["value"][..., 0], rollout["value"][..., 1].sigmoid()], dim=2)
        gain, risk = (rollout["target"] - values).split(1, dim=2)
        gain, risk = self.discounted(gain, self.gamma * self.lam), self.discounted(risk, self.risk_gamma * self.lam)
        rollout["return"] = values + torch.cat([gain, risk], dim=2)
        return gain - self.failure_cost * risk

    def critic_losses(self, batch: Minibatch) -> Losses:
        (value, logit), (wanted, risk) = batch.outputs(self.value).unbind(dim=1), batch["return"].unbind(dim=1)
        surprise = torch.nn.functional.binary_cross_entropy_with_logits(logit, risk, reduction="none")
        return {"value": (self.value_coef, (value - wanted).square()), "risk": (self.risk_coef, surprise)}
