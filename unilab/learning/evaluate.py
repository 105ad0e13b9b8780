"""`unilab.evaluate`: scores a policy over whole episodes."""

import dataclasses
import gc
import math
import statistics
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict

import torch
from torch import Tensor

from unilab.config.env import Count, EnvCfg
from unilab.config.resolver import combined, env_cfg
from unilab.config.task_registry import TaskChoice
from unilab.config.validation import Settings, validated
from unilab.env.task import Task
from unilab.env.torch_env import TorchEnv
from unilab.learning.policy import Policy, load_parts
from unilab.learning.runs.checkpoint import RunPath, open_checkpoint
from unilab.learning.runs.trust import trusting

_MAX_ENVS = 1024


class Score(TypedDict):
    mean_return: float
    mean_length: float
    episodes: int
    iteration: int
    metrics: dict[str, float]
    agent_returns: NotRequired[dict[str, float]]
    """For a task with agents: each one's mean return, of which `mean_return` is the mean."""


@dataclasses.dataclass
class _Settings:
    episodes: Count


def evaluate(
    run: RunPath,
    episodes: int = 100,
    task_options: Mapping[str, Any] | None = None,
    *,
    task: str | type[Task] | Task | None = None,
    env: Mapping[str, Any] | EnvCfg | None = None,
    trust_code: bool = False,
    **cfg: Any,
) -> Score:
    """Score a run's deterministic policy, as `unilab eval` does.

    Args:
        run: A run's folder, a checkpoint, or a `Run`.
        episodes: It is rounded up, so that every env runs the same number.
        task_options: Changes to the task's settings.
        task: As for `load`.
        env: `EnvCfg` fields. They may also be given as keywords.
        trust_code: As for `load`.

    Returns:
        A dict with `mean_return`, `mean_length`, `episodes`, `iteration`, the task's `metrics`, and for several agents
            `agent_returns`.
    """
    with trusting(trust_code):
        return score_run(run, episodes, task_options, task, combined({"env": env or {}}, {"env": cfg})["env"])


def score_run(
    run: RunPath,
    episodes: int,
    task_options: Mapping[str, Any] | None,
    task: TaskChoice | None,
    env: Settings,
    stage_of: RunPath | None = None,
) -> Score:
    """With `stage_of`, a curriculum is at the stage of that other run."""
    episodes = checked_episodes(episodes)
    env_cfg(settings := {"num_envs": envs_for(episodes)} | env)  # before anything slow
    checkpoint, stage = open_checkpoint(run), open_checkpoint(stage_of).ranks[0]["env"] if stage_of else None
    loaded, actor = load_parts(checkpoint, task_options, task, settings, stage)
    with loaded:
        result = score(loaded, Policy(actor, checkpoint.iteration), episodes)
    del loaded
    gc.collect()  # an env's parts refer to each other, so its memory would otherwise wait for the collector
    return result


def checked_episodes(episodes: int) -> int:
    return int(validated(_Settings, {"episodes": episodes}, "")["episodes"])


def envs_for(episodes: int) -> int:
    """The fewest rounds, and barely more episodes."""
    return math.ceil(episodes / math.ceil(episodes / _MAX_ENVS))


@torch.no_grad()
def score(env: TorchEnv, policy: Policy, episodes: int) -> Score:
    """Run at least `episodes`, the same number in each env: taking the first to end would favour the short ones.

    Of the task's metrics, a float is averaged over steps and a bool over episodes' last steps. `terminated` and
    `diverged` are added: the shares of episodes that did not reach the time limit, and that blew up.
    """
    rounds = math.ceil(episodes / env.num_envs)
    left = torch.full((env.num_envs,), rounds, device=env.device)
    per_step: dict[str, float] = defaultdict(float)
    per_episode: dict[str, float] = defaultdict(float)
    returns, steps, sound_steps = [0.0] * (len(env.layout.agents) or 1), 0.0, 0.0
    env.task.before_evaluation(env.sim)
    obs, _ = env.reset()
    policy.reset()
    while (counted := left > 0).any():
        obs, reward, terminated, truncated, info = env.step(policy(obs))
        ended, sound = terminated | truncated, counted & ~info["diverged"]
        policy.reset(ended)
        left -= ended.long()
        returns = [total + _sum(x, counted) for total, x in zip(returns, reward.view(env.num_envs, -1).T, strict=True)]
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
    result: Score = {
        "mean_return": statistics.fmean(returns) / count,
        "mean_length": steps / count,
        "episodes": count,
        "iteration": policy.iteration,
        "metrics": metrics,
    }
    if env.layout.agents:
        result["agent_returns"] = {name: total / count for name, total in zip(env.layout.agents, returns, strict=True)}
    return result


def _sum(values: Tensor, mask: Tensor) -> float:
    return float(values[mask].sum())
