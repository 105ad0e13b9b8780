"""PPO's forward pass during a rollout, replayed from a graph as the env's segments are."""

import torch
from rsl_rl.algorithms import PPO
from tensordict import TensorDict
from torch import Tensor

from unilab.env.graphs import record


class ReplayedActing:
    """Stands in for `PPO.act`, for networks with no memory. Updates change the weights in place, so it stays valid."""

    def __init__(self, alg: PPO, obs: TensorDict, num_actions: int, device: torch.device) -> None:
        self._alg = alg
        with torch.inference_mode(False), torch.no_grad():
            self._obs, self._noise = obs.clone(), torch.zeros(len(obs), num_actions, device=device)
            self._outputs = [x.clone() for x in self._forward()]
            self._replay = record(self._segment, device)

    def __call__(self, obs: TensorDict) -> Tensor:
        self._obs.copy_(obs)
        self._noise.normal_()  # outside the graph, so that a checkpoint's generator state decides it
        self._replay()
        step = self._alg.transition
        step.actions, step.values, step.actions_log_prob, *parameters = self._outputs
        step.distribution_params, step.observations, step.hidden_states = tuple(parameters), obs, (None, None)
        return self._outputs[0]

    def _segment(self) -> None:
        for output, value in zip(self._outputs, self._forward(), strict=True):
            output.copy_(value)

    def _forward(self) -> list[Tensor]:
        actor = self._alg.actor
        actor.distribution.update(mean := actor.mlp(actor.get_latent(self._obs)))
        actions = mean.addcmul(actor.output_std, self._noise)
        values = self._alg.critic(self._obs)
        return [actions, values, actor.get_output_log_prob(actions), *actor.output_distribution_params]
