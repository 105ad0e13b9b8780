"""`Trainer`: one rank's env and learner and, on the first rank, the run's folder, logs and clips."""

import contextlib
import dataclasses
import logging
import platform
import re
import statistics
import time
import uuid
from collections.abc import Iterator
from importlib.metadata import distributions
from pathlib import Path
from typing import cast

import mujoco
import numpy as np
import torch

import unilab
from unilab.common.global_seeds import generator_states, own_draws, set_generator_states
from unilab.config.configurable import plain_settings
from unilab.config.learner_settings import plain_learner
from unilab.config.task_settings import inferred_settings
from unilab.config.validation import plain
from unilab.env.layout import to_plain
from unilab.env.scene import rebuilding
from unilab.env.step.random_numbers import rank_seed
from unilab.env.task import Task
from unilab.env.torch_env import stepper_of
from unilab.errors import ConfigError
from unilab.learning.driver import Driver
from unilab.learning.fine_tuning import take_weights
from unilab.learning.networks.policies import load_actor
from unilab.learning.periodic_eval import Evaluator
from unilab.learning.plan import Plan
from unilab.learning.policy import Policy
from unilab.learning.ranks import Ranks
from unilab.learning.runs import learner_code, restore, task_code
from unilab.learning.runs.checkpoint import Checkpoint, History, RunRecord, checkpoints_in, id_of_run, open_checkpoint
from unilab.learning.runs.folder import RunFolder, require_unused
from unilab.learning.runs.logs import Logs, require_wandb
from unilab.learning.same_robot import naming_the_origin
from unilab.learning.teacher import as_teacher, read_teacher
from unilab.migrations.checkpoints import history_from_events
from unilab.viewing.video import Clips, VideoWriter

log = logging.getLogger(__name__)

_DEFAULT_ITERATIONS = 300
_PACKAGES = ("torch", "numpy", "mujoco-warp", "warp-lang")


class Trainer:
    """What it opens is closed by `stack`. `started` is when the run began, by `time.monotonic`."""

    def __init__(self, plan: Plan, ranks: Ranks, stack: contextlib.ExitStack, started: float) -> None:
        self.cfg, self.ranks, self.started, self._plan, self._stack = plan.cfg, ranks, started, plan, stack
        self.iteration = self.env_steps = self._evaluated = 0
        self.history: History = []
        self._folder: RunFolder | None = None
        self._logs: Logs | None = None
        self._clips: Clips | None = None
        self._evaluator: Evaluator | None = None
        self._run_id, cfg, leads = uuid.uuid4().hex, plan.cfg, ranks.rank == 0
        with ranks.together():
            parent = self._open_parent(plan.resumes[0], plan.branches) if plan.resumes else None
            if leads and not self._folder:
                require_unused(cfg.run_dir)
            if cfg.wandb:
                require_wandb()
            self._video_writer = VideoWriter() if cfg.video_interval and leads else None
            self._build(parent)
        if parent is None and ranks.size > 1:
            self.driver.share_weights()
        self._seconds_before = self.history[-1].get("seconds", 0.0) if self.history else 0.0

    def start(self) -> None:
        """Claim the folder, and write the first checkpoint and the logs."""
        cfg, ranks, plan, stack, leads = self.cfg, self.ranks, self._plan, self._stack, self.ranks.rank == 0
        is_new, self._run_id = ranks.share((self._folder is None, self._run_id))[0]
        plan.trust_its_code()
        task_code.remember(self._run_id, plan.source)
        learner_code.remember(self._run_id, plan.learner.sources)
        with ranks.together():
            if leads and is_new:
                self._folder = stack.enter_context(contextlib.closing(RunFolder.create(cfg.run_dir, cfg.task_name)))
        self._find_folder()
        if is_new:
            self.save("iterations" if self.iteration == cfg.iterations else None)  # it can be resumed from the start
        with ranks.together():
            if self._folder:
                logs = Logs(self._folder, self.history, self.env_steps, self._config, self._run_id)
                self._logs = stack.enter_context(contextlib.closing(logs))
            if self._video_writer:
                self._clips = Clips(self.env, self._video_writer, cfg.video_seconds)
                self.driver.on_step = self._clips.after_step
        envs = f"{self.env.num_envs} envs" + (f" on each of {ranks.size} ranks," if ranks.size > 1 else "")
        where = f"the {self.env.cfg.backend} backend (device {self.env.device}), in {self.run_dir}"
        log.info("Training %s with %s: %s on %s", cfg.task_name, cfg.algo.name, envs, where)
        for source in plan.sources.values() if leads else ():
            if source.to_load:
                log.warning("To load %s in another process, note that %s", self.run_dir, source.to_load)

    def _open_parent(self, path: Path, branches: bool) -> Checkpoint:
        """Read what is resumed, and decide whether to continue in its folder."""
        cfg, parent, folder = self.cfg, open_checkpoint(path), path.parent
        self.iteration, self.env_steps = parent.iteration, parent.env_steps
        self.history = parent.history or history_from_events(folder, parent.iteration, parent.env_steps)
        if cfg.run_dir and Path(cfg.run_dir).expanduser().resolve() == folder.resolve():
            cfg.run_dir = None

        def is_latest() -> bool:
            return [path] == list(checkpoints_in(folder).values())[-1:]

        # Continuing in place would otherwise overwrite later checkpoints, or leave a copy of another model there.
        was_named = Path(str(cfg.resume)).expanduser() != path
        is_at_home = was_named or (id_of_run(folder) == parent.run["id"] and is_latest())
        if self.ranks.rank == 0 and is_at_home and not (cfg.run_dir or branches):
            self._folder = self._stack.enter_context(contextlib.closing(RunFolder(folder)))
            self._run_id = parent.run["id"]
            if not is_latest():
                raise ConfigError(f"Another process has just trained {folder} further. Run this again.")
        return parent

    def _build(self, parent: Checkpoint | None) -> None:
        cfg, saved = self.cfg, self._plan.resumes and self._plan.resumes[1]
        settings = dataclasses.replace(cfg.env, device=self.ranks.own_device(cfg.env.device))
        if parent and saved:
            self.env = restore.restore_env(parent, saved, settings, self._plan.learner, self._plan.learner.roles)
        else:
            origin = self._plan.fine_tunes[0] if self._plan.fine_tunes else self._plan.teacher
            with naming_the_origin(origin), rebuilding(None, self._plan.changed):
                self.env = restore.repeatable_env(cast(Task, cfg.task), settings, settings.seed)
        env = self._stack.enter_context(self.env)
        self._setup_seed = parent.setup_seed if parent else settings.seed
        self._random_scene = parent.run.get("random_scene", True) if parent else _has_drawn(env.task, settings.seed)
        env.task.before_training(env.sim)
        if cfg.iterations is None:
            cfg.iterations = max(self.iteration, getattr(env.task, "training_iterations", _DEFAULT_ITERATIONS))
        if cfg.ease_in is None:  # a policy that starts from another has nothing to gain, and much to forget
            is_new = not (self._plan.fine_tunes or self._plan.teacher)
            cfg.ease_in = getattr(env.task, "ease_in_iterations", 0) if is_new else 0
        inferred = inferred_settings(env.task) | (saved.inferred if saved else {})
        resolved = {
            "algo": plain_learner(cfg.algo),
            "task_class": self._plan.source.name,
            "task": plain_settings(env.task),
            "env": env.cfg,
        }
        self._config = plain(vars(cfg) | resolved | {"inferred": inferred}, "the config")

        self._other_generators = generator_states(env.device)
        self._stack.callback(self._swap_generators)
        # A learner is set up alike on every rank, and in every resume, so that its random constants need no saving.
        with own_draws(env.device, rank_seed(self._setup_seed, stream=2, rank=0)):
            self._set_up_learner(parent)
        torch.manual_seed(rank_seed(cfg.env.seed, stream=3 + self.iteration))
        if parent and saved:
            restore.resume(parent, saved, cfg, self.driver, self._plan.named)
            return
        if self._ease_in():
            stepper_of(env).reset()
        stepper_of(env).stagger_time_limits()

    def _ease_in(self) -> bool:
        """The difficulty stays at 0 for a third of that time. Returns whether that time is still running."""
        if not self.cfg.ease_in or self.iteration > self.cfg.ease_in:
            return False
        stepper_of(self.env).context.difficulty.fill_(max(0.0, 1.5 * self.iteration / self.cfg.ease_in - 0.5))
        return True

    def _set_up_learner(self, parent: Checkpoint | None) -> None:
        plan = self._plan
        self._teacher = read_teacher(plan.teacher, self.env) if plan.teacher else None
        self._teacher = parent.learner.get("teacher") if parent else self._teacher
        teacher = as_teacher(self._teacher, plan.learner.sources) if self._teacher else None
        self.driver = Driver(plan.learner, self.env, self.ranks, teacher)
        if plan.fine_tunes:
            take_weights(*plan.fine_tunes, self.driver)
        if parent:
            with restore.naming_a_mismatch(parent):
                self.driver.load_networks(parent.learner)
        self.driver.extend(plan.named)

    @contextlib.contextmanager
    def with_the_callers_generators(self) -> Iterator[None]:
        """The learner draws from torch's global generators. Its draws and the caller's must not shift each other."""
        self._swap_generators()
        try:
            yield
        finally:
            self._swap_generators()

    def _swap_generators(self) -> None:
        states, self._other_generators = self._other_generators, generator_states(self.env.device)
        set_generator_states(states, self.env.device)

    def _find_folder(self) -> None:
        self.run_dir = self.ranks.share(self._folder.path if self._folder else Path())[0]
        if not self.cfg.env.dump_dir:
            stepper_of(self.env).recorder.folder = self.run_dir / "dumps"

    def iterate(self) -> None:
        cfg, before = self.cfg, time.monotonic()
        if self._clips and cfg.video_interval and self.iteration % cfg.video_interval == 0:
            self._clips.start(Path("videos", f"iteration_{self.iteration:06d}.mp4"))
        self._ease_in()
        taken, report = stepper_of(self.env).steps_taken, self.driver.iterate(self.iteration + 1)
        scalars, now = self._env_scalars(report.env_stats) | report.scalars, time.monotonic()
        steps = self.env.num_envs * (stepper_of(self.env).steps_taken - taken) * self.ranks.size
        self.iteration, self.env_steps = self.iteration + 1, self.env_steps + steps
        row = {"iteration": self.iteration, "env_steps": self.env_steps}
        row_of_times = {
            "seconds": self._seconds_before + now - self.started,
            "speed/steps_per_second": steps / (now - before),
        }
        self.history.append(row | row_of_times | {name: float(value) for name, value in scalars.items()})

    def evaluate_if_due(self, is_last: bool) -> bool:
        """Add a score to this iteration's row, and keep the checkpoint if it is the best. Returns whether it did."""
        interval = self.cfg.eval_interval
        if not interval or self._evaluated == self.iteration or (self.iteration % interval and not is_last):
            return False
        self._evaluated = self.iteration
        checkpoint, scalars = self._checkpoint(None), {}
        with self.ranks.together():
            if checkpoint and self._folder:
                if not self._evaluator:
                    evaluator = Evaluator(checkpoint, self._plan, self.env, self._folder)
                    self._evaluator = self._stack.enter_context(contextlib.closing(evaluator))
                scalars = self._evaluator.evaluate(checkpoint)
        self.history[-1] |= self.ranks.share(scalars)[0]
        return True

    def _env_scalars(self, own_stats: dict[str, float]) -> dict[str, float]:
        """The env's statistics for this iteration, over all ranks."""
        stats, per_episode = self.ranks.share(own_stats), stepper_of(self.env).segments.episode_means.names
        episodes = [own.pop("episodes") for own in stats]
        scalars: dict[str, float] = {}
        for name in stats[0]:
            values = [own[name] for own in stats]
            if name not in per_episode:
                scalars |= {name: statistics.fmean(values)} if "/" in name else {f"faults/{name}": sum(values)}
            elif any(episodes):
                scalars[re.sub("^episode_", "episode/", name)] = statistics.fmean(values, episodes)
        return scalars

    def write_logs(self) -> None:
        if self._logs:
            self._logs.add_latest()
        if self._clips and self._folder:
            self._clips.write(self._folder.path, only_if_full=True)

    def amend_logs(self) -> None:
        """With a score that came after the rest of its row."""
        with self.ranks.together():
            if self._logs:
                self._logs.add_latest(only="eval/")

    def policy(self) -> Policy:
        weights = self.driver.shared_state()["actor_state_dict"]
        return Policy(load_actor(self.env.layout, self._plan.learner, weights, self.env.device), self.iteration)

    def save(self, stopped_by: str | None) -> None:
        checkpoint = self._checkpoint(stopped_by)
        with self.ranks.together():
            if checkpoint and self._folder:
                self._folder.save(checkpoint, self.cfg.keep_checkpoints, stepper_of(self.env).scene.assets)
        self._find_folder()

    def _checkpoint(self, stopped_by: str | None) -> Checkpoint | None:
        """Every rank takes part, and the first gets it."""
        with self.ranks.together():
            self.env.check()  # no checkpoint is written past a latched fault
            own = restore.rank_state(self.driver)
        states, scene, plan = self.ranks.gather(own), stepper_of(self.env).scene, self._plan
        if not self._folder:
            return None
        record = RunRecord(
            id=self._run_id,
            stopped_by=stopped_by,
            needs_build=scene.task_depends_on_build,
            to_load=plan.source.to_load,
            sweep_key=plan.sweep_key,
            setup_seed=self._setup_seed,
            random_scene=self._random_scene,
            versions=_versions(),
        )
        code = {f"{name}.py": x.code for name, x in plan.sources.items() if x.code}
        learner = restore.on_host(self.driver.shared_state()) | ({"teacher": self._teacher} if self._teacher else {})
        config, layout = self._config | {"run_dir": str(self._folder.path)}, to_plain(self.env.layout)
        counts, files = (self.iteration, self.env_steps), scene.files | code
        return Checkpoint(*counts, config, layout, record, files, self.history, learner, states)

    def finish(self) -> None:
        with self.ranks.together():
            if self._logs:
                self._logs.draw_curves()
            if self._clips and self._folder:
                self._clips.write(self._folder.path)
        self._find_folder()


def _has_drawn(task: Task, seed: int) -> bool:
    return bool(task.rng.bit_generator.state != np.random.default_rng(seed).bit_generator.state)


def _versions() -> dict[str, str]:
    installed = {name: package.version for name in _PACKAGES for package in distributions(name=name)}
    return {
        "python": platform.python_version(),
        "unilab": unilab.__version__,
        "mujoco": mujoco.__version__,
        **installed,
    }
