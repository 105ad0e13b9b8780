"""`unilab.evaluate`: scores a policy over whole episodes."""

import dataclasses
import gc
import logging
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
from unilab.env.playlist import Playlist
from unilab.env.task import Task
from unilab.env.torch_env import TorchEnv
from unilab.learning.policy import Policy, load_parts
from unilab.learning.runs.checkpoint import RunPath, open_checkpoint
from unilab.learning.runs.trust import trusting

log = logging.getLogger(__name__)

_MAX_ENVS = 1024


class ClipScore(TypedDict):
    name: str
    episodes: int
    metrics: dict[str, float]


class Score(TypedDict):
    mean_return: float
    mean_length: float
    episodes: int
    iteration: int
    metrics: dict[str, float]
    agent_returns: NotRequired[dict[str, float]]
    """For a task with agents: each one's mean return, of which `mean_return` is the mean."""
    clips: NotRequired[list[ClipScore]]
    """For a task with a playlist."""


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
        episodes: It is rounded up, so that every env, or every clip, has the same number.
        task_options: Changes to the task's settings.
        task: As for `load`.
        env: `EnvCfg` fields. They may also be given as keywords.
        trust_code: As for `load`.

    Returns:
        A dict with `mean_return`, `mean_length`, `episodes`, `iteration`, the task's `metrics`, for several agents
            `agent_returns`, and for motions `clips`, each with its `name` and `metrics`.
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
    """Run at least `episodes`, each to its end: taking the first to end would favour the short ones.

    Of the task's metrics, a float is averaged over steps and a bool over episodes' last steps. `terminated` and
    `diverged` are added: the shares of episodes that did not reach the time limit, and that blew up.
    """
    env.task.before_evaluation(env.sim)
    playlist = env.task.playlist(env.sim)
    names = list(playlist.seconds) if playlist else [""]
    if playlist and max(playlist.seconds.values()) > (limit := env.cfg.max_episode_seconds or math.inf) + env.dt:
        log.warning(
            "Episodes end after %g s, before their clip does. For whole clips, set task.max_episode_seconds=null.",
            limit,
        )
    turns = _ClipTurns(env, playlist, episodes) if playlist and len(names) > 1 else _Rounds(env, episodes)
    sums: dict[tuple[str, str], Tensor] = defaultdict(lambda: torch.zeros(len(names), dtype=torch.float64))

    def add(kind: str, name: str, values: Tensor, mask: Tensor) -> None:
        sums[kind, name].index_add_(0, turns.clips, torch.where(mask, values, 0).double().cpu())

    obs, _ = env.reset()
    policy.reset()
    while (counted := turns.is_counted).any():
        obs, reward, terminated, truncated, info = env.step(policy(obs))
        ended, sound = terminated | truncated, counted & ~info["diverged"]
        policy.reset(ended)
        for name, mask in {"steps": counted, "per step": sound, "per episode": counted & ended}.items():
            add("count", name, mask, mask)
        for agent, own in zip(env.layout.agents or [""], reward.view(env.num_envs, -1).T, strict=True):
            add("return", agent, own, counted)
        for name, value in (info["metrics"] | {"terminated": terminated, "diverged": info["diverged"]}).items():
            if value.dtype == torch.bool:
                add("per episode", name, value, counted & ended)
            else:
                add("per step", name, value, sound)
        obs = turns.go_on(ended) or obs
    env.check()

    def means(kind: str, count: str, clips: slice = slice(None)) -> dict[str, float]:
        total = max(float(sums["count", count][clips].sum()), 1)
        return {name: float(x[clips].sum()) / total for (own, name), x in sums.items() if own == kind}

    def metrics(clips: slice) -> dict[str, float]:
        return means("per step", "per step", clips) | means("per episode", "per episode", clips)

    returns, counts = means("return", "per episode"), sums["count", "per episode"].long().tolist()
    result: Score = {
        "mean_return": statistics.fmean(returns.values()),
        "mean_length": means("count", "per episode")["steps"],
        "episodes": sum(counts),
        "iteration": policy.iteration,
        "metrics": metrics(slice(None)),
    }
    if env.layout.agents:
        result["agent_returns"] = returns
    if playlist:
        result["clips"] = [
            {"name": x, "episodes": counts[i], "metrics": metrics(slice(i, i + 1))} for i, x in enumerate(names)
        ]
    return result


class _Rounds:
    """Every env runs the same number of episodes."""

    def __init__(self, env: TorchEnv, episodes: int) -> None:
        self._left = torch.full((env.num_envs,), math.ceil(episodes / env.num_envs), device=env.device)
        self.clips, self.is_counted = torch.zeros(env.num_envs, dtype=torch.int64), self._left > 0

    def go_on(self, ended: Tensor) -> dict[str, Tensor] | None:
        self._left -= ended.long()
        self.is_counted = self._left > 0
        return None


class _ClipTurns:
    """Every clip gets the same number of episodes. An env that is free takes the next, the longest first."""

    def __init__(self, env: TorchEnv, playlist: Playlist, episodes: int) -> None:
        self._env, self._play, seconds = env, playlist.play, torch.tensor(list(playlist.seconds.values()))
        self._waiting = seconds.argsort(descending=True, stable=True).repeat_interleave(
            math.ceil(episodes / len(seconds))
        )
        self.clips, self.is_counted = (
            torch.zeros(env.num_envs, dtype=torch.int64),
            torch.zeros(env.num_envs, dtype=torch.bool, device=env.device),
        )
        self._hand_out(~self.is_counted)

    def go_on(self, ended: Tensor) -> dict[str, Tensor] | None:
        """Returns the observations, if it has changed them."""
        taken = self._hand_out(ended) if ended.any() else ended
        return self._env.reset(mask=taken)[0] if taken.any() else None

    def _hand_out(self, is_free: Tensor) -> Tensor:
        taken = is_free & (is_free.cumsum(dim=0) <= len(self._waiting))
        self.clips[taken.cpu()], self._waiting = self._waiting.tensor_split([int(taken.sum())])
        self.is_counted = (self.is_counted & ~is_free) | taken
        self._play(self.clips.to(self._env.sim.device), None)
        return taken
