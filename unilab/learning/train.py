"""The training loop: rsl_rl's iterations, with logs, checkpoints and a time limit around them."""

import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from unilab.backends.base import require_memory
from unilab.env.draws import rank_seed
from unilab.env.torch_env import TorchEnv
from unilab.errors import ConfigError
from unilab.learning.config import TrainCfg
from unilab.learning.run import Run, require_unused

log = logging.getLogger(__name__)

_PER_EPISODE = {"episode_return": "episode/return", "episode_length": "episode/length"}


@dataclass
class Progress:
    run_dir: Path
    iteration: int = 0
    env_steps: int = 0
    seconds: float = 0.0
    seconds_left: float = 0.0
    steps_per_second: float = 0.0
    mean_return: float | None = None
    """Of the latest iteration in which episodes ended."""


def train(
    cfg: TrainCfg, report: Callable[[Progress], None] = lambda _: None, stop: Callable[[], bool] = lambda: False
) -> Progress:
    """Train until `iterations`, `max_seconds` or `stop()`, calling `report` after each iteration."""
    started = time.monotonic()
    require_unused(cfg.run_dir)
    with TorchEnv(cfg.task, cfg.env) as env:
        _check_rollout(cfg, env)
        # Imported late, so that a mistake in the task or the model is reported without this wait.
        from torch.utils.tensorboard import SummaryWriter

        from unilab.learning.rsl_adapter import make_runner

        torch.manual_seed(rank_seed(cfg.env.seed, stream=2))
        runner = make_runner(env, cfg.algo)
        run = Run.create(cfg, env)
        log.info(
            "Training %s: %d envs on %s (%s), in %s",
            cfg.task_name,
            env.num_envs,
            env.cfg.backend,
            env.device,
            run.folder,
        )
        progress = Progress(run.folder)

        def save() -> None:
            env.check()  # no checkpoint is written past a latched fault
            contents = {"env_steps": progress.env_steps, "learner": runner.alg.save(), "env": env.state_dict()}
            run.save_checkpoint(progress.iteration, contents)

        with SummaryWriter(str(run.folder)) as writer:
            for scalars in _iterations(runner, env, cfg, progress, started):
                for tag, value in scalars.items():
                    writer.add_scalar(tag, value, progress.env_steps)
                report(progress)
                if stop() or progress.seconds_left == 0:
                    break
                if progress.iteration % cfg.checkpoint_interval == 0:
                    save()
        save()
    return progress


def _iterations(
    runner: Any, env: TorchEnv, cfg: TrainCfg, progress: Progress, started: float
) -> Iterator[dict[str, float]]:
    """Run one iteration at a time, update `progress`, and yield what there is to log."""
    scalars: dict[str, float] = {}

    def keep(_runner: Any, _iteration: int, losses: dict[str, float], stats: dict[str, float]) -> None:
        scalars.update({f"loss/{name}": value for name, value in losses.items()})
        scalars.update({f"learner/{name.rpartition('/')[2]}": value for name, value in stats.items()})

    runner.iteration_callbacks.append(keep)
    steps, loop_started = env.num_envs * cfg.algo.steps_per_env, time.monotonic()
    for iteration in range(1, cfg.iterations + 1):
        scalars.clear()
        before = time.monotonic()
        runner.learn(1, init_at_random_ep_len=iteration == 1)
        scalars |= _env_scalars(env)
        now = time.monotonic()
        pace = (now - loop_started) / iteration
        left = cfg.iterations - iteration
        if cfg.max_seconds is not None:
            left = min(left, max(0, int((cfg.max_seconds - (now - started)) / pace)))
        progress.iteration, progress.env_steps = iteration, iteration * steps
        progress.seconds, progress.seconds_left = now - started, left * pace
        progress.steps_per_second = steps / (now - before)
        progress.mean_return = scalars.get("episode/return", progress.mean_return)
        yield scalars | {"speed/steps_per_second": progress.steps_per_second}


def _env_scalars(env: TorchEnv) -> dict[str, float]:
    stats = env.stats(clear=True)
    if not stats.pop("episodes"):  # these means are over nothing
        stats = {name: value for name, value in stats.items() if name not in env._program.episode_means.names}
    return {_PER_EPISODE.get(name, name if "/" in name else f"faults/{name}"): value for name, value in stats.items()}


def _check_rollout(cfg: TrainCfg, env: TorchEnv) -> None:
    algo = cfg.algo
    if env.num_actions == 0:
        raise ConfigError(f"The task {cfg.task_name} has no actions to learn. Add an <actuator> to its model.")
    if env.num_envs * algo.steps_per_env < algo.minibatches:
        raise ConfigError(
            f"{env.num_envs} envs x algo.steps_per_env={algo.steps_per_env} is too few samples for "
            f"algo.minibatches={algo.minibatches}. Lower that, or collect more."
        )
    floats = sum(obs.shape[1] for obs in env.get_observations().values()) + 3 * env.num_actions + 6
    activations = 4 * sum(algo.hidden_dims) / algo.minibatches
    require_memory(env.num_envs, 4 * algo.steps_per_env * (floats + activations), env.device, "algo.steps_per_env")
