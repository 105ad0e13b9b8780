"""From what the user asked for to a run that can start: a new one, a fine-tuning or a resume."""

import dataclasses
import logging
import os
import shlex
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import cast

from unilab.backends.registry import choose_backend
from unilab.common.quiet import quiet_log
from unilab.common.secrets import secret_in
from unilab.config.class_sources import Source
from unilab.config.configurable import class_defaults, plain_settings
from unilab.config.learner_settings import NETWORKS, find_extension, find_learner, plain_learner
from unilab.config.neighbours import differs_from_disk, split
from unilab.config.presets import Presets
from unilab.config.resolver import combined, resolve_training, train_cfg
from unilab.config.task_registry import TaskChoice, TaskSource
from unilab.config.task_settings import TaskSettings
from unilab.config.training import TrainCfg
from unilab.config.user_files import file_in
from unilab.config.validation import ReplacingDict, Settings, merged, plain
from unilab.errors import ConfigError
from unilab.learning.fine_tuning import inherited_settings
from unilab.learning.learner import Learner
from unilab.learning.runs.checkpoint import Checkpoint, open_checkpoint
from unilab.learning.runs.class_code import FROM_A_SCRIPT
from unilab.learning.runs.learner_code import (
    extension_names,
    find_source,
    stored_source,
    with_code,
    without_sections,
)
from unilab.learning.runs.saved_settings import SavedTask, with_changes
from unilab.learning.runs.task_code import replacement_task, stored_task, trained_here, with_import_path
from unilab.learning.runs.trust import trust, trusting
from unilab.learning.same_robot import robot_settings
from unilab.learning.teacher import TEACHER_ROLES

log = logging.getLogger(__name__)


@dataclasses.dataclass
class Plan:
    """It is small, so a sweep can hold one for each of its runs."""

    cfg: TrainCfg
    source: TaskSource
    resumes: tuple[Path, SavedTask] | None = None
    """The checkpoint's path, and its task with the user's changes."""
    branches: bool = False
    """The resumed run's folder holds copies of another scene, or of other code."""
    fine_tunes: tuple[Path, tuple[str, ...]] | None = None
    """The checkpoint's path, and the networks to take from it."""
    teacher: Path | None = None
    sweep_key: str | None = None
    """For a run of a sweep: by this it knows its folder again."""
    named: Collection[str] = ()
    """The settings of the algorithm that the user gave."""
    changed: Collection[str] | None = None
    """If the task's settings are an earlier run's: those that the user gave."""

    @property
    def learner(self) -> Learner:
        """It has not been set up."""
        return cast(Learner, self.cfg.algo)

    @property
    def sources(self) -> dict[str, TaskSource | Source]:
        """The task, and the user's other classes."""
        return {"task": self.source, **self.learner.sources}

    def trust_its_code(self) -> None:
        """It is the user's own, or has been trusted already."""
        for source in self.sources.values():
            if source.name and not source.to_load:
                trust(source.name, source.code)


def plan_training(task: TaskChoice | None, given: Settings, config_dir: str | os.PathLike[str] | None = None) -> Plan:
    """Every setting is checked here, and no run is written."""
    with trusting(given.get("trust_code", False)):
        return _plan(task, {key: x for key, x in given.items() if key != "trust_code"}, config_dir)


def _plan(task: TaskChoice | None, given: Settings, config_dir: str | os.PathLike[str] | None) -> Plan:
    if given.get("resume") is not None:
        plan = _plan_resume(open_checkpoint(given["resume"]), task, given)
    else:
        plan = _plan_new(task, given, config_dir)
        if plan.cfg.resume:  # from a preset
            return _plan(None, given | {"resume": plan.cfg.resume}, None)
        if plan.cfg.init_from and not plan.fine_tunes:  # likewise
            return _plan(task, given | {"init_from": plan.cfg.init_from}, config_dir)
    plan.named = list(combined(given)["algo"])
    plan.learner.sources = {role: with_code(source, role) for role, source in plan.learner.sources.items()}
    plan.learner.check_settings(plan.cfg.env.num_envs)
    for section, settings in {"task": plain_settings(plan.cfg.task), "algo": plain_learner(plan.learner)}.items():
        for key, variable in ((key, x) for key, value in settings.items() if (x := secret_in(str(value)))):
            raise ConfigError(
                f"{section}.{key} holds the value of ${variable}, and settings are stored in the run and in exported "
                "files. Drop that setting, and read the variable where it is used."
            )
    return plan


def _plan_new(task: TaskChoice | None, given: Settings, config_dir: str | os.PathLike[str] | None) -> Plan:
    chosen = combined(given)
    origin = open_checkpoint(given["init_from"]) if given.get("init_from") is not None else None
    teacher = open_checkpoint(chosen["algo"]["teacher"]) if chosen["algo"].get("teacher") else None
    layers: list[Settings] = [{"algo": "distill"}] if teacher else []
    roles: tuple[str, ...] = ()
    stored = None
    if task is None and (earlier := origin or teacher):
        stored, config = stored_task(earlier), earlier.config
        task = config["task_name"] if config["task_name"] in Presets(config_dir).names("task") else stored.template
        settings = config["task"] | config.get("inferred", {})
        layers.append({"task": {key: ReplacingDict(x) if isinstance(x, dict) else x for key, x in settings.items()}})
    if origin:
        inherited, roles = inherited_settings(origin, combined(*layers, given)["algo"])
        layers.append(inherited)
    cfg, source = resolve_training(task, combined(*layers, given) if layers else given, config_dir)
    if (path := getattr(cfg.algo, "teacher", None)) and not teacher:  # from a preset
        teacher = open_checkpoint(path)
    if earlier := origin or teacher:
        presets, name = Presets(config_dir), earlier.config["task_name"]
        usual = combined(*presets.layers("task", name))["task"].get("robot") if name in presets.names("task") else None
        layers.append(robot_settings(earlier, cfg, given, usual))
        with quiet_log("unilab.backends"):
            cfg, source = resolve_training(task, combined(*layers, given), config_dir)
    _find_networks(cfg, chosen["algo"], origin, roles)
    for name, role in TEACHER_ROLES.items():
        if teacher and (own := stored_source(teacher, role)):
            cfg.algo.sources[name] = own
    fine_tunes = (origin.path, roles) if origin else None
    source, changed = stored or with_import_path(source), list(chosen["task"]) if stored else None
    return Plan(cfg, source, fine_tunes=fine_tunes, teacher=teacher.path if teacher else None, changed=changed)


def _find_networks(cfg: TrainCfg, given: Settings, run: Checkpoint | None, roles: Sequence[str]) -> None:
    """Those `roles` come from the earlier `run`, unless the user has named a class."""
    for role in (x for x in NETWORKS if hasattr(cfg.algo, f"{x}_options") and getattr(cfg.algo, x, None)):
        stored = stored_source(run, role) if run and role in roles and role not in given else None
        cfg.algo.sources[role] = stored or find_source(getattr(cfg.algo, role), role)


def _plan_resume(checkpoint: Checkpoint, task: TaskChoice | None, given: Settings) -> Plan:
    config, chosen = checkpoint.config, combined(given)
    algo = _algo_to_resume(checkpoint, chosen["algo"])
    if given.get("init_from") not in (None, config.get("init_from")):
        raise ConfigError("resume= continues a run, and init_from= starts a new one from its weights. Give only one.")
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
    cfg = train_cfg(
        saved.settings | {"algo": algo} | ({"task_name": task} if isinstance(task, str) else {}), saved.task
    )
    if cfg.iterations is not None and cfg.iterations < checkpoint.iteration:
        raise ConfigError(
            f"iterations={cfg.iterations} is the total, and {cfg.resume} is at {checkpoint.iteration}. Raise it."
        )
    backend, device = choose_backend(cfg.env.backend, cfg.env.device)
    cfg.env.backend, cfg.env.device = backend, str(device)
    _find_networks(cfg, chosen["algo"], checkpoint, NETWORKS)
    sources = cfg.algo.sources = {role: with_code(x, role) for role, x in cfg.algo.sources.items()}
    is_edited = any(x.code != checkpoint.files.get(f"{role}.py") for role, x in sources.items())
    sources |= {role: x for role in TEACHER_ROLES if (x := stored_source(checkpoint, role))}
    resumes, branches = (checkpoint.path, saved), saved.changes_scene or is_edited
    return Plan(cfg, source, resumes, branches, sweep_key=checkpoint.run.get("sweep_key"))


def _algo_to_resume(checkpoint: Checkpoint, given: Settings) -> Settings:
    """The run's settings with the user's changes, and with its stored classes unless the user names them again."""
    trained = checkpoint.config["algo"]
    learner = find_learner(given["name"]) if "name" in given else stored_source(checkpoint, "learner")
    learner = learner or find_learner(trained["name"])
    if "extensions" not in given:
        extensions = [stored_source(checkpoint, f"extension_{x}") for x in extension_names(trained)]
    elif isinstance(extensions := given["extensions"], list):
        extensions = [find_extension(x) for x in extensions]
        kept = [x.cls.__name__ for x in extensions if x]
        trained = without_sections(trained, [x for x in extension_names(trained) if x not in kept])
    usual = plain(class_defaults(learner.cls.__mro__) | {"extensions": []}, "the learner's defaults")
    wanted = merged(trained := usual | trained, given)
    short = [x.rpartition(":")[2] for x in (trained["name"], learner.name or learner.cls.__name__)]
    changes = [("name", *short)] if short[0] != short[1] else []
    for key in (x for x in (*learner.cls.network_settings, *learner.cls.start_settings) if x in usual):
        before, now = trained[key], wanted[key]
        is_changed = bool(before) != bool(now) if key in NETWORKS else plain(now, key) != before
        changes += [(key, before, now)] if is_changed else []
    for key, before, now in changes:
        raise ConfigError(
            f"{checkpoint.path} was trained with algo.{key}={before}, which a resume cannot change to {now}. "
            "Drop that setting, or start a new run."
        )
    return wanted | {"name": learner, "extensions": extensions}


def _task_to_resume(checkpoint: Checkpoint, task: TaskChoice | None) -> tuple[TaskSource, TaskSource | None]:
    """The task and, if the user's own was named again in order to take up edits, the one that was trained."""
    config, code = checkpoint.config, checkpoint.files.get("task.py")
    if task is None or (isinstance(task, str) and task == config["task_name"] and not file_in(task)):
        file = file_in(config["task_class"])
        if file and code and not code.startswith(FROM_A_SCRIPT) and (file := differs_from_disk(file, split(code))):
            edited = shlex.quote(f"task={config['task_class']}")
            log.warning("%s has been edited, but the run keeps to its copy. To use the edits, add %s", file, edited)
        return stored_task(checkpoint), None
    source = replacement_task(checkpoint, task)
    if code:
        return source, source if code == source.code else stored_task(checkpoint)
    if checkpoint.run.get("to_load"):  # another class may differ in any way, so it counts as edited
        original = trained_here(checkpoint)
        is_the_same = original and original.task_class is source.task_class
        return source, (original or source)._replace(code=source.code if is_the_same else b"unknown")
    return source, None
