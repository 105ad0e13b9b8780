"""Scores a policy over whole episodes."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from unilab.env.torch_env import TorchEnv
from unilab.learning.policy import Policy

_MAX_ENVS = 1024


def envs_for(episodes: int) -> int:
    """A batch size that gives `episodes`, or barely more, in as few rounds as possible."""
    return math.ceil(episodes / math.ceil(episodes / _MAX_ENVS))


@torch.no_grad()
def evaluate(env: TorchEnv, policy: Policy, episodes: int) -> dict[str, Any]:
    """Run at least `episodes`, the same number in each env: taking the first to end would favour the short ones.

    Of the task's metrics, a float is averaged over steps and a bool over episodes' last steps. `terminated` and
    `diverged` are added: the shares of episodes that did not reach the time limit, and that blew up.
    """
    rounds = math.ceil(episodes / env.num_envs)
    left = torch.full((env.num_envs,), rounds, device=env.device)
    per_step: dict[str, float] = defaultdict(float)
    per_episode: dict[str, float] = defaultdict(float)
    total_return = steps = sound_steps = 0.0
    obs, _ = env.reset()
    policy.reset()
    while (counted := left > 0).any():
        obs, reward, terminated, truncated, info = env.step(policy(obs))
        ended, sound = terminated | truncated, counted & ~info["diverged"]
        policy.reset(ended)
        left -= ended.long()
        total_return += _sum(reward, counted)
        steps += _sum(counted, counted)
        sound_steps += _sum(sound, sound)
        for name, value in (info["metrics"] | {"terminated": terminated, "diverged": info["diverged"]}).items():
            if value.dtype == torch.bool:
                per_episode[name] += _sum(value, counted & ended)
            else:
                per_step[name] += _sum(value, sound)
    env.check()
    count = rounds * env.num_envs
    metrics = {name: total / max(sound_steps, 1) for name, total in per_step.items()}
    metrics |= {name: total / count for name, total in per_episode.items()}
    return {
        "mean_return": total_return / count,
        "mean_length": steps / count,
        "episodes": count,
        "iteration": policy.iteration,
        "metrics": metrics,
    }


def _sum(values: Tensor, mask: Tensor) -> float:
    return float(values[mask].sum())
