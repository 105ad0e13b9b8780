"""The training loop: a learner's iterations, with logs, checkpoints, clips and a time limit around them."""

import contextlib
import dataclasses
import logging
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from unilab.env.draws import rank_seed
from unilab.env.torch_env import TorchEnv
from unilab.errors import ConfigError
from unilab.learning import restore
from unilab.learning.config import TrainCfg, check_sizes
from unilab.learning.ranks import Ranks
from unilab.learning.run import Run, open_checkpoint, require_unused
from unilab.viewing.video import Clips, Painter

if TYPE_CHECKING:
    from unilab.learning.logs import Logs

log = logging.getLogger(__name__)

_PER_EPISODE = {"episode_return": "episode/return", "episode_length": "episode/length"}


@dataclasses.dataclass
class Progress:
    run_dir: Path
    iteration: int = 0
    env_steps: int = 0
    """On all ranks together."""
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
    check_sizes(cfg.algo, cfg.env.num_envs)
    ranks = Ranks.join(cfg.env.device)
    with ranks.naming_a_lost_peer(), contextlib.ExitStack() as stack:
        trainer = _Trainer(cfg, ranks, stack)
        progress = trainer.progress
        first, loop_started = progress.iteration, time.monotonic()
        if cfg.resume and first == cfg.iterations:
            log.warning("This run has had its %d iterations. To train more, raise iterations=.", first)
        while progress.iteration < cfg.iterations:
            trainer.iterate()
            now = time.monotonic()
            pace, left = (now - loop_started) / (progress.iteration - first), cfg.iterations - progress.iteration
            if cfg.max_seconds is not None:
                left = min(left, max(0, int((cfg.max_seconds - (now - started)) / pace)))
            left = min(ranks.share(0 if stop() else left))
            progress.seconds, progress.seconds_left = now - started, left * pace
            report(progress)
            if not left or progress.iteration % cfg.checkpoint_interval == 0:
                trainer.save()
            if not left:
                break
        trainer.finish()
    return progress


class _Trainer:
    """One rank's part in a run. Only rank 0 has the `run`, `logs` and `clips`, and so only it writes."""

    def __init__(self, cfg: TrainCfg, ranks: Ranks, stack: contextlib.ExitStack) -> None:
        self.cfg, self.ranks, self.stack = cfg, ranks, stack
        self.run: Run | None = None
        self.logs: Logs | None = None
        self.clips: Clips | None = None
        self.progress = Progress(Path())
        with ranks.together():
            parent, checkpoint = self._open_parent() if cfg.resume else (None, {})
            if ranks.rank == 0 and self.run is None:
                require_unused(cfg.run_dir)
            painter = Painter() if cfg.video_interval and ranks.rank == 0 else None
            self._build(parent)
            if parent:
                restore.resume(checkpoint, cfg, self.learner)
            else:
                self.env._program.stagger_time_limits()
        if parent is None and ranks.size > 1:
            self.learner.share_weights()

        is_new = ranks.share(self.run is None)[0]
        with ranks.together():
            if ranks.rank == 0:
                self._open_folder(painter)
        self.progress.run_dir = ranks.share(self.progress.run_dir)[0]
        self.env._recorder.folder = self.env._recorder.folder or self.progress.run_dir / "dumps"
        if is_new:
            self.save()  # so that it can be resumed from its first moment
        envs = f"{self.env.num_envs} envs" + f" on each of {ranks.size} ranks," * (ranks.size > 1)
        where = f"{self.env.cfg.backend} ({self.env.device}), in {self.progress.run_dir}"
        log.info("Training %s with %s: %s on %s", cfg.task_name, cfg.algo.name, envs, where)

    def _open_parent(self) -> tuple[Run, dict[str, Any]]:
        """Read what is resumed, and decide whether to carry on in its folder."""
        cfg = self.cfg
        assert cfg.resume is not None
        parent, checkpoint = open_checkpoint(cfg.resume)
        restore.require_same_networks(parent, cfg)
        self.progress.iteration, self.progress.env_steps = checkpoint["iteration"], checkpoint["env_steps"]
        if cfg.iterations < checkpoint["iteration"]:
            raise ConfigError(
                f"iterations={cfg.iterations} is the total, and {cfg.resume} is at {checkpoint['iteration']}. Raise it."
            )
        if cfg.run_dir and Path(cfg.run_dir).expanduser().resolve() == parent.folder.resolve():
            cfg.run_dir = None
        # Carrying on in place would otherwise overwrite later checkpoints, or the model of earlier ones.
        is_latest = checkpoint["iteration"] == max(parent.checkpoints(), default=-1)
        if self.ranks.rank == 0 and is_latest and not (cfg.run_dir or restore.changes_scene(parent, cfg.task, cfg.env)):
            self.stack.enter_context(parent.locked())
            self.run = parent
        return parent, checkpoint

    def _build(self, parent: Run | None) -> None:
        cfg = self.cfg
        settings = dataclasses.replace(cfg.env, device=self.ranks.own_device(cfg.env.device))
        self.env = restore.restore_env(parent, cfg.task, settings) if parent else TorchEnv(cfg.task, settings)
        self.stack.enter_context(self.env)
        # Imported late, so that a mistake in the task or the model is reported without this wait.
        from unilab.learning.algos.registry import make_learner
        from unilab.learning.logs import require_wandb

        if cfg.wandb:
            require_wandb()
        torch.manual_seed(rank_seed(cfg.env.seed, stream=2 + self.progress.iteration))
        self.learner = make_learner(self.env, cfg.algo, self.ranks)

    def _open_folder(self, painter: Painter | None) -> None:
        from unilab.learning.logs import Logs

        if self.run:
            self.run.save_settings(self.cfg, self.env)
        else:
            self.run = Run.create(self.cfg, self.env)
            self.stack.enter_context(self.run.locked())
        self.progress.run_dir = self.run.folder
        self.logs = self.stack.enter_context(contextlib.closing(Logs(self.run, self.progress.env_steps)))
        if painter:
            self.clips = Clips(self.env, painter, self.cfg.video_seconds)
            self.learner.on_step = self.clips.after_step

    def iterate(self) -> None:
        cfg, progress, before = self.cfg, self.progress, time.monotonic()
        if self.clips and cfg.video_interval and progress.iteration % cfg.video_interval == 0:
            self.clips.start(progress.run_dir / "videos" / f"iteration_{progress.iteration:06d}.mp4")
        report = self.learner.iterate(progress.iteration + 1)
        scalars = report.scalars | self._env_scalars(report.env_stats)
        steps = self.env.num_envs * cfg.algo.steps_per_env * self.ranks.size
        progress.iteration += 1
        progress.env_steps += steps
        progress.steps_per_second = steps / (time.monotonic() - before)
        progress.mean_return = scalars.get("episode/return", progress.mean_return)
        with self.ranks.together():
            if self.logs:
                self.logs.add(scalars | {"speed/steps_per_second": progress.steps_per_second}, progress.env_steps)
            if self.clips:
                self.clips.write(only_if_full=True)

    def _env_scalars(self, own_stats: dict[str, float]) -> dict[str, float]:
        """The env's statistics for this iteration, over all ranks."""
        stats = self.ranks.share(own_stats)
        episodes = [own.pop("episodes") for own in stats]
        scalars: dict[str, float] = {}
        for name in stats[0]:
            values = [own[name] for own in stats]
            if name not in self.env._program.episode_means.names:
                scalars |= {name: statistics.fmean(values)} if "/" in name else {f"faults/{name}": sum(values)}
            elif any(episodes):
                scalars[_PER_EPISODE.get(name, name)] = statistics.fmean(values, episodes)
        return scalars

    def save(self) -> None:
        with self.ranks.together():
            self.env.check()  # no checkpoint is written past a latched fault
            own = restore.rank_state(self.learner)
        states = self.ranks.gather(own)
        with self.ranks.together():
            if self.run and self.logs:
                shared = restore.on_host(self.learner.shared_state())
                contents = {"env_steps": self.progress.env_steps, "learner": shared, "ranks": states}
                self.run.save_checkpoint(self.progress.iteration, contents, self.cfg.keep_checkpoints)
                self.logs.flush()

    def finish(self) -> None:
        with self.ranks.together():
            if self.logs:
                self.logs.draw_curves()
            if self.clips:
                self.clips.write(only_if_full=False)
