"""IPPO and MAPPO: PPO in which each agent has its own probability ratio, value and advantage.

They differ only in the critic, which `make_critic` builds.
"""

import torch
from torch import Tensor

from unilab.config.training import MultiAgentPpoCfg
from unilab.env.torch_env import TorchEnv
from unilab.learning.algos.ppo import Ppo
from unilab.learning.ranks import Ranks


class MultiAgentPpo(Ppo):
    def __init__(self, env: TorchEnv, cfg: MultiAgentPpoCfg, ranks: Ranks) -> None:
        is_owner = [[x in columns for columns in env.layout.agents.values()] for x in range(env.num_actions)]
        self._owners = torch.tensor(is_owner, dtype=torch.float32, device=env.device)
        super().__init__(env, cfg, ranks)

    def _sum_by_agent(self, columns: Tensor) -> Tensor:
        return columns @ self._owners
