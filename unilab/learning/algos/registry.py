"""From an algorithm's settings to its learner, and to its trained actor. rsl_rl is imported only for SAC."""

from typing import NamedTuple

import torch

from unilab.config.training import (
    AlgoCfg,
    DistillCfg,
    MultiAgentPpoCfg,
    MultiAgentSacCfg,
    OnPolicyCfg,
    PpoCfg,
    SacCfg,
    require_suited,
)
from unilab.env.layout import Layout
from unilab.env.torch_env import TorchEnv
from unilab.learning.algos.distill import Distill
from unilab.learning.algos.learner import Learner
from unilab.learning.algos.multi_agent_ppo import MultiAgentPpo
from unilab.learning.algos.ppo import Ppo
from unilab.learning.networks.models import Actor, make_actor
from unilab.learning.networks.transfer import Weights
from unilab.learning.ranks import Ranks


class Teacher(NamedTuple):
    layout: Layout
    cfg: AlgoCfg
    weights: Weights


def make_learner(env: TorchEnv, cfg: AlgoCfg, ranks: Ranks, teacher: Teacher | None = None) -> Learner:
    require_suited(cfg.name, type(env.task).__name__, env.layout.agents)
    if isinstance(cfg, MultiAgentPpoCfg):
        return MultiAgentPpo(env, cfg, ranks)
    if isinstance(cfg, PpoCfg):
        return Ppo(env, cfg, ranks)
    if isinstance(cfg, DistillCfg):
        assert teacher
        return Distill(env, cfg, ranks, load_actor(*teacher, env.device), teacher.layout)
    from unilab.learning.algos.independent_sac import IndependentSac
    from unilab.learning.algos.sac import Sac

    assert isinstance(cfg, SacCfg)
    return IndependentSac(env, cfg, ranks) if isinstance(cfg, MultiAgentSacCfg) else Sac(env, cfg, ranks)


def load_actor(layout: Layout, cfg: AlgoCfg, weights: Weights, device: torch.device) -> Actor:
    with torch.random.fork_rng(devices=[]):  # initialising weights must not move the caller's generator
        if isinstance(cfg, OnPolicyCfg):
            actor: Actor = make_actor(layout, cfg, device)
            actor.load_state_dict(weights)
        else:
            from unilab.learning.algos.independent_sac import TrainedTeam
            from unilab.learning.algos.sac_agent import TrainedActor

            actor = (TrainedTeam if layout.agents else TrainedActor)(layout, cfg, weights)
    return actor.to(device).eval()
