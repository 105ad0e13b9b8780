"""A checkpoint's task with the user's changes. What was inferred follows what it was inferred from."""

import functools
import logging
import math
from collections.abc import Collection
from typing import NamedTuple, cast

import mujoco

from unilab.common.quiet import quiet_log
from unilab.config.configurable import class_defaults, create, plain_settings, setting_names
from unilab.config.env import FROM_TASK, EnvCfg
from unilab.config.resolver import combined, env_cfg
from unilab.config.task_registry import TaskSource
from unilab.config.task_settings import TaskSettings, is_a_full_path
from unilab.config.validation import Settings, plain
from unilab.env.model_files import model_bytes
from unilab.env.scene import build_scene, rebuilding
from unilab.env.task import Task
from unilab.errors import ConfigError
from unilab.learning.runs.checkpoint import Checkpoint
from unilab.migrations.checkpoints import probably_inferred

log = logging.getLogger(__name__)


class SavedTask(NamedTuple):
    source: TaskSource
    task: Task
    settings: Settings
    """All of the run's, with the changes."""
    inferred: Settings
    """As under "inferred" in a checkpoint's config."""
    changes: list[str]
    """What differs in the task, in words. Episodes cannot continue over any of it."""
    changes_scene: bool
    is_edited: bool
    """Its code, or a file that it reads, differs from the run's."""
    named: Collection[str] = ()
    """The task's settings that the user gave."""


def with_changes(
    checkpoint: Checkpoint,
    source: TaskSource,
    *layers: Settings,
    original: TaskSource | None = None,
    rereads: bool = False,
) -> SavedTask:
    """With the `original` task, `source` is a version of it whose defaults, code or files may have been edited.

    With `rereads`, a path that is given counts as a change even if the run had it: its files may have changed.
    """
    config, given = checkpoint.config, combined(*layers)
    stored, is_recorded = config["task"], "inferred" in config
    edited_defaults = _edited_defaults(original, source) if original else set()
    kept = {key: value for key, value in stored.items() if key not in edited_defaults}
    # The stored EnvCfg repeats the task's values, and the model's time step, which would hide a change in them.
    repeated = {key for key in FROM_TASK if config["env"][key] == stored[key] or (is_recorded and stored[key] is None)}
    env = {key: value for key, value in config["env"].items() if key not in repeated | edited_defaults & {*FROM_TASK}}
    settings = combined({key: x for key, x in config.items() if key != "inferred"} | {"task": kept, "env": env}, given)
    cfg = env_cfg(settings["env"])

    overrides = {key: plain(value, key) for key in FROM_TASK if (value := getattr(cfg, key)) is not None}
    wanted = plain_settings(_task(source, settings["task"])) | overrides
    paths = {key for key, value in given["task"].items() if rereads and is_a_full_path(value)}
    named = given["task"].keys() | overrides.keys() | edited_defaults
    inferred = config["inferred"] if is_recorded else probably_inferred(config)
    inferred, is_edited = {key: value for key, value in inferred.items() if key not in named}, False
    if original:
        built, model = _built(source, wanted | (inferred if is_recorded else {}), cfg.seed)
        is_edited = source.code != original.code or model_bytes(model) != model_bytes(checkpoint.model())
        settings["task"] |= {key: built[key] for key in inferred if key in built}
    elif inferred and (_changed(stored, wanted) | paths) - {"reward_weights", "randomize"}:
        settings["task"] |= _inferred_anew(checkpoint, source, wanted, inferred, given["task"].keys(), cfg.seed)

    if cleared := [key for key in given["task"] if wanted[key] is None and stored.get(key) is not None]:
        with rebuilding(None if is_edited else checkpoint.model, given["task"].keys()):
            built, _ = _built(source, settings["task"] | overrides, cfg.seed)
        inferred |= {key: None for key in cleared if built[key] is not None}
        settings["task"] |= {key: built[key] for key in cleared}

    task = _task(source, settings["task"])
    changed = _changed(stored, now := plain_settings(task)) | paths
    randomize = overrides.get("randomize", now["randomize"])
    randomizes_anew = bool(randomize) and randomize != config["env"]["randomize"]
    needs_own_time_step = "sim_dt" in changed and now["sim_dt"] is None  # the stored model has the run's
    is_finer = (overrides.get("sim_dt", now["sim_dt"]) or math.inf) < config["env"]["sim_dt"]
    needs_more_samples = is_finer and any(x["field"] == "actuator_delay" for x in randomize or ())
    changes_scene = is_edited or randomizes_anew or needs_own_time_step or needs_more_samples
    changes_scene |= bool(changed - set(setting_names(TaskSettings)))
    changes = [f"task.{key}" for key in sorted(changed - {"reward_weights"})]
    changes += ["the task's code or model"] if is_edited else []
    return SavedTask(source, task, settings, inferred, changes, changes_scene, is_edited, list(given["task"]))


def _inferred_anew(
    checkpoint: Checkpoint, source: TaskSource, wanted: Settings, inferred: Settings, named: Collection[str], seed: int
) -> Settings:
    """What the task infers from the `wanted` settings, where from the stored ones it still infers what it did.

    The other values stay as the policy knows them, even if this release would infer better ones.
    """
    stored, following, model = checkpoint.config["task"], {}, functools.cache(checkpoint.model)
    if "decimation" in inferred and wanted["sim_dt"] and stored["sim_dt"]:  # failing all else, the control rate holds
        following["decimation"] = max(1, round(stored["decimation"] * stored["sim_dt"] / wanted["sim_dt"]))
    if "sim_dt" in inferred and wanted["decimation"] not in (None, stored["decimation"]):
        following["sim_dt"] = stored["decimation"] * stored["sim_dt"] / wanted["decimation"]
    try:
        with rebuilding(model):
            before, _ = _built(source, stored | inferred, seed)
    except ConfigError:  # the model's files are gone. That is reported later, if the changes need them
        return following
    with rebuilding(model, named):
        after, _ = _built(source, wanted | inferred, seed)
    for key in inferred:
        if before[key] == stored[key]:
            following[key] = after[key]
        elif before[key] != after[key] and following.get(key, stored[key]) == stored[key]:
            log.warning(
                "task.%s stays as it was trained. To have it inferred from the new settings, set it to null.", key
            )
    return following


def _task(source: TaskSource, settings: Settings) -> Task:
    return cast(Task, create(source.template, settings, exactly=True))


def _built(source: TaskSource, settings: Settings, seed: int) -> tuple[Settings, mujoco.MjModel]:
    with quiet_log("unilab"):
        scene = build_scene(task := _task(source, settings), EnvCfg(seed=seed))
    return plain_settings(task), scene.model


def _edited_defaults(original: TaskSource, edited: TaskSource) -> set[str]:
    """Compared as text, since the two classes come from two runs of a file, which share no types."""
    old, new = (class_defaults(source.task_class.__mro__) for source in (original, edited))
    dropped = set(setting_names(original.task_class)) - set(setting_names(edited.task_class))
    if keys := dropped | {key for key in old if repr(old[key]) != repr(new.get(key))}:
        log.info("The edited task replaces the run's %s.", ", ".join(sorted(keys)))
    return keys


def _changed(stored: Settings, now: Settings) -> set[str]:
    return {key for key in stored if stored[key] != now.get(key)}
