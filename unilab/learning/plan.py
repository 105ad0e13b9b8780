"""From what the user asked for to a run that can start: a new one, or a resume."""

import dataclasses
import logging
import os
import shlex
from pathlib import Path

from unilab.backends.registry import choose_backend
from unilab.config.resolver import combined, resolve_training, train_cfg
from unilab.config.task_registry import TaskChoice, TaskSource, task_file
from unilab.config.task_settings import TaskSettings, class_defaults, plain_settings
from unilab.config.training import FIXED_BY_WEIGHTS, TrainCfg, check_sizes
from unilab.config.validation import Settings, plain
from unilab.errors import ConfigError
from unilab.learning.runs.checkpoint import Checkpoint, open_checkpoint
from unilab.learning.runs.saved_settings import SavedTask, with_changes
from unilab.learning.runs.task_code import FROM_A_SCRIPT, made_findable, stand_in_for, stored_task, trained_here

log = logging.getLogger(__name__)


@dataclasses.dataclass
class Plan:
    """It is small, so a sweep can hold one for each of its runs."""

    cfg: TrainCfg
    source: TaskSource
    resumes: tuple[Path, SavedTask] | None = None
    """The checkpoint's path, and its task with the user's changes."""


def plan_training(task: TaskChoice | None, given: Settings, config_dir: str | os.PathLike[str] | None = None) -> Plan:
    """Every setting is checked here, and nothing is written."""
    if given.get("resume") is not None:
        plan = _plan_resume(open_checkpoint(given["resume"]), task, given)
    else:
        cfg, source = resolve_training(task, given, config_dir)
        if cfg.resume:  # from a preset
            return plan_training(None, given | {"resume": cfg.resume})
        plan = Plan(cfg, made_findable(source))
    check_sizes(plan.cfg.algo, plan.cfg.env.num_envs)
    return plan


def _plan_resume(checkpoint: Checkpoint, task: TaskChoice | None, given: Settings) -> Plan:
    config, chosen = checkpoint.config, combined(given)
    for key in FIXED_BY_WEIGHTS:
        if (value := plain(chosen["algo"].get(key, trained := config["algo"].get(key)), key)) != trained:
            raise ConfigError(
                f"{checkpoint.path} was trained with algo.{key}={trained}, which a resume cannot change to {value}. "
                "Drop that setting, or start a new run."
            )
    if "task_class" in given:
        raise ConfigError("A resume cannot set task_class. To take up an edited file, give task=FILE.py:Class.")
    of_one_command: Settings = {"run_dir": None, "max_seconds": None}
    if "backend" in chosen["env"]:
        of_one_command["env"] = {"device": None, "graphs": "auto"}
    source, original = _task_to_resume(checkpoint, task)
    if isinstance(task, TaskSettings):  # where an object differs from its class, that is a change
        own, usual = plain_settings(task), plain(class_defaults(type(task).__mro__), "the task's defaults")
        of_one_command["task"] = {key: x for key, x in own.items() if key not in usual or x != usual[key]}
    saved = with_changes(checkpoint, source, of_one_command, given, original=original)
    cfg = train_cfg(saved.settings | ({"task_name": task} if isinstance(task, str) else {}), saved.task)
    if cfg.iterations < checkpoint.iteration:
        raise ConfigError(
            f"iterations={cfg.iterations} is the total, and {cfg.resume} is at {checkpoint.iteration}. Raise it."
        )
    backend, device = choose_backend(cfg.env.backend, cfg.env.device)
    cfg.env.backend, cfg.env.device = backend, str(device)
    return Plan(cfg, source, (checkpoint.path, saved))


def _task_to_resume(checkpoint: Checkpoint, task: TaskChoice | None) -> tuple[TaskSource, TaskSource | None]:
    """The task and, if the user's own was named again in order to take up edits, the one that was trained."""
    config, code = checkpoint.config, checkpoint.files.get("task.py")
    if task is None or (isinstance(task, str) and task == config["task_name"] and not task_file(task)):
        file = task_file(config["task_class"])
        if file and code and file.is_file() and file.read_bytes() != code and not code.startswith(FROM_A_SCRIPT):
            edited = shlex.quote(f"task={config['task_class']}")
            log.warning("%s has been edited, but the run keeps to its copy. To use the edits, add %s", file, edited)
        return stored_task(checkpoint), None
    source = stand_in_for(checkpoint, task)
    if code:
        return source, stored_task(checkpoint)
    if checkpoint.run.get("to_load"):  # another class may differ in any way, so it counts as edited
        original = trained_here(checkpoint)
        is_the_same = original and original.task_class is source.task_class
        return source, (original or source)._replace(code=source.code if is_the_same else b"unknown")
    return source, None
