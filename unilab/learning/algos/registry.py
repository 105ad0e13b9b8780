"""From an algorithm's settings to its learner, and to its trained actor. rsl_rl is imported only for SAC."""

from typing import Any

import torch
from torch import nn

from unilab.env.torch_env import TorchEnv
from unilab.learning.algos.learner import Learner
from unilab.learning.algos.ppo import Ppo
from unilab.learning.config import AlgoCfg, PpoCfg, SacCfg
from unilab.learning.networks.models import make_actor
from unilab.learning.ranks import Ranks


def make_learner(env: TorchEnv, cfg: AlgoCfg, ranks: Ranks) -> Learner:
    if isinstance(cfg, PpoCfg):
        return Ppo(env, cfg, ranks)
    from unilab.learning.algos.sac import Sac

    assert isinstance(cfg, SacCfg)
    return Sac(env, cfg, ranks)


def load_actor(env: TorchEnv, cfg: AlgoCfg, shared_state: dict[str, Any]) -> nn.Module:
    """Like a `Model`, it has `memory_sizes`, and maps observations and a memory to the mean action and the next."""
    with torch.random.fork_rng(devices=[]):  # initialising weights must not move the caller's generator
        if isinstance(cfg, PpoCfg):
            actor: nn.Module = make_actor(env.layout, cfg)
            actor.load_state_dict(shared_state["actor_state_dict"])
        else:
            from unilab.learning.algos.sac import TrainedActor

            actor = TrainedActor(env, cfg, shared_state["actor_state_dict"])
    return actor.to(env.device).eval()
