"""Soft actor-critic as a `Learner`: it steps the env for its `SacAgent`s. It runs eagerly."""

import math
from typing import Any

import torch
from torch import Tensor

from unilab.common.memory import require_memory
from unilab.config.training import SacCfg
from unilab.env.torch_env import TorchEnv
from unilab.learning.algos.learner import Learner, Report, require_room_for_networks
from unilab.learning.algos.sac_agent import Outcome, SacAgent
from unilab.learning.networks.transfer import Inputs, Weights
from unilab.learning.ranks import Ranks


class Sac(Learner):
    def __init__(self, env: TorchEnv, cfg: SacCfg, ranks: Ranks) -> None:
        super().__init__(env, ranks)
        self.cfg = cfg
        transition = self._transition_bytes()
        # A checkpoint needs room for a second copy of the buffer.
        require_memory(cfg.replay_capacity, 2 * transition, env.device, setting="algo.replay_capacity")
        require_memory(cfg.batch_size, 40 * sum(cfg.hidden_dims) + transition, env.device, setting="algo.batch_size")
        require_room_for_networks(env, cfg, copies=2)  # there are two critics, and their targets
        self.agents = self._make_agents()

    def iterate(self, iteration: int) -> Report:
        try:
            for _ in range(self.cfg.steps_per_env):
                self.collect()
                scalars = self._update()
        finally:  # bad weights also make the action sampler raise, with an error that explains nothing
            self.require_finite_weights(iteration)
        with self.ranks.together():
            return Report(scalars, self.in_place.read(torch.zeros(0, device=self.env.sim.device))[1])

    def collect(self) -> None:
        """One step."""
        with self.ranks.together(), torch.inference_mode():
            obs, reward, terminated, truncated, info = self.env.step(self._act(self.env.get_observations()))
            self._store(Outcome(obs, info["final_obs"], reward, terminated, truncated))
            self.on_step()

    def share_weights(self) -> None:
        for agent in self.agents:
            agent.share_weights()

    def set_learning_rate(self, rate: float) -> None:
        for agent in self.agents:
            agent.set_learning_rate(rate)

    # The rest differs for several agents.

    def _transition_bytes(self) -> int:
        return 4 * (2 * sum(map(math.prod, self.env.layout.shapes.values())) + self.env.num_actions + 3)

    def _make_agents(self) -> list[SacAgent]:
        return [SacAgent(self.env.layout, self.env.get_observations(), self.cfg, self.ranks)]

    def _act(self, obs: dict[str, Tensor]) -> Tensor:
        return self.agents[0].act(obs)

    def _store(self, step: Outcome) -> None:
        self.agents[0].store(step)

    def _update(self) -> dict[str, float]:
        return self.agents[0].update()

    def weights(self) -> dict[str, Tensor]:
        return self.agents[0].weights()

    def shared_state(self) -> dict[str, Any]:
        return self.agents[0].shared_state()

    def own_state(self) -> dict[str, Any]:
        return self.agents[0].own_state()

    def load(self, shared: dict[str, Any], own: dict[str, Any], same_episodes: bool) -> None:
        self.agents[0].load(shared, own, same_episodes)

    def start_from(self, role: str, weights: Weights, inputs: Inputs) -> None:
        self.agents[0].start_from(role, weights, inputs)
