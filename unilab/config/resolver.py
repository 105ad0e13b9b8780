"""The one place where settings from several sources are combined. Later ones win:

1. configs/train.yaml, the defaults of `EnvCfg` and of the task's and the learner's classes, and the algorithm's file;
2. each preset, from the most general to the one that was named, and after each its `tuned` section;
3. what the user gave, in Python or on the command line.

For a saved run, the checkpoint's settings take the place of the first two.
"""

import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from unilab.backends.registry import check_backend_name, choose_backend
from unilab.config.configurable import class_defaults, create
from unilab.config.env import FROM_TASK, EnvCfg, frames_by_group
from unilab.config.learner_settings import (
    LearnerSettings,
    create_learner,
    find_extension,
    find_learner,
    is_a_preset_name,
    shipped_learners,
    shipped_lineage,
    with_objects_settings,
)
from unilab.config.presets import Presets, interpolated
from unilab.config.scaling import GPU_FACTOR, scaled
from unilab.config.task_registry import TaskChoice, TaskSource, find_task, task_names
from unilab.config.task_settings import TaskSettings
from unilab.config.training import TrainCfg
from unilab.config.validation import Settings, converted, merged, validated
from unilab.errors import ConfigError, suggest


@dataclasses.dataclass
class _Sections:
    env: dict[str, Any]
    algo: dict[str, Any]
    task: dict[str, Any]


def combined(*layers: Mapping[str, Any]) -> Settings:
    """One dict, which has the sections "env", "algo" and "task". A layer may name its `algo` and its `backend`."""
    result: Settings = {"env": {}, "algo": {}, "task": {}}
    for given in layers:
        layer = dict(given)
        if isinstance(layer.get("algo"), str | type | LearnerSettings):
            layer["algo"] = {"name": layer["algo"]}
        if isinstance(env := layer.get("env"), EnvCfg):  # it cannot tell which of its defaults were meant
            layer["env"] = {
                key: x for key in EnvCfg.__dataclass_fields__ if (x := getattr(env, key)) != getattr(EnvCfg, key)
            }
        layer |= converted(_Sections, {key: layer[key] for key in ("env", "algo", "task") if key in layer}, "")
        if "algo" in layer:
            layer["algo"] = with_objects_settings(layer["algo"])
        for key in layer.keys() & EnvCfg.__dataclass_fields__.keys() - {"backend"}:
            raise ConfigError(f"Unknown setting {key!r}. Did you mean 'env.{key}'?")
        if "backend" in layer:
            result["env"]["backend"] = layer.pop("backend")
        for key in layer.get("task", {}).keys() & FROM_TASK:  # an earlier env.decimation must not hide task.decimation
            result["env"].pop(key, None)
        histories = [x["obs_history"] for x in (result["env"], layer.get("env", {})) if "obs_history" in x]
        result = merged(result, layer)
        if any(isinstance(x, Mapping) for x in histories):
            result["env"]["obs_history"] = {group: n for x in histories for group, n in frames_by_group(x).items()}
    return result


def resolve_env(task: TaskChoice, task_options: Mapping[str, Any], env: Settings) -> tuple[TaskSettings, EnvCfg]:
    """For `unilab.make`, which leaves out `tuned`."""
    cfg, presets, source = env_cfg(env, ""), Presets(), find_task(task)
    named_by_class = source.task_class.preset if isinstance(source.template, type) else None
    name = task if isinstance(task, str) and task in presets.names("task") else named_by_class
    layers = presets.layers("task", name) if name else []
    return create(source.template, combined(*layers, {"task": task_options})["task"]), cfg


def resolve_training(
    task: TaskChoice | None, given: Settings, config_dir: str | os.PathLike[str] | None = None
) -> tuple[TrainCfg, TaskSource]:
    """The settings of a new run. They are `scaled` if physics will run on a GPU."""
    presets, chosen = Presets(config_dir), combined(given)
    env_cfg(chosen["env"])  # importing a task takes seconds, so what can be checked without it comes first
    defaults, *default_choices = presets.layers("", "train")
    choices = {group: name for choice in default_choices for group, name in choice.items()}
    task = str(choices["task"]) if task is None else task
    if isinstance(task, str) and task.lower().endswith((".yaml", ".yml")):
        name = Path(task).stem
        raise ConfigError(
            f"task={task} is a preset's file. Put it in DIR/task/, and give task={name} --config-dir DIR."
        )
    is_preset = isinstance(task, str) and task in presets.names("task")
    if isinstance(task, str) and not (is_preset or ":" in task or task.lower().endswith(".py") or task in task_names()):
        hint = suggest(task, {*presets.names("task"), *task_names()})
        raise ConfigError(f"Unknown task {task!r}. {hint} Your own is task=file.py:Class.")
    named = presets.layers("task", str(task)) if is_preset else []
    own_class = interpolated({"task_class": presets.task_class(str(task))}, {})["task_class"] if is_preset else task
    source = find_task(chosen.get("task_class") or own_class)
    inherited = presets.name_for(source.task_class)
    files = [*(presets.layers("task", inherited) if inherited else []), *named]
    names = {
        "task_name": task if isinstance(task, str) else source.task_class.__name__,
        "task_class": source.name or "",
    }

    learner_named, extension_named = functools.cache(find_learner), functools.cache(find_extension)  # files run once

    def settings_for(gpu_factor: float | None) -> TrainCfg:
        algo = combined({"algo": choices["algo"]}, *_with_tuned(files, gpu_factor, presets), given)["algo"]["name"]
        is_file = is_a_preset_name(algo)
        algo_files = presets.layers("algo", algo) if is_file else [{"name": algo}]
        algo_files = [{"algo": {key: x for key, x in file.items() if key != "learner_class"}} for file in algo_files]
        name = combined(*algo_files)["algo"].get("name", "")  # a file of the user's may build on another
        learner = learner_named(name) if isinstance(name, str) else find_learner(name)
        usual = [{"env": {"num_envs": EnvCfg.num_envs}, "algo": class_defaults(learner.cls.__mro__)}, *algo_files]
        in_samples, backend = learner.cls.counted_in_samples, chosen["env"].get("backend", choices["backend"])
        groups = [scaled(layer, gpu_factor or 1, in_samples) for layer in usual]
        groups += (
            [{"env": x} for x in presets.layers("backend", backend)] if backend in presets.names("backend") else []
        )
        tuned = combined(*({"tuned": file["tuned"]} for file in files if "tuned" in file))  # for ${tuned.cpu.KEY}
        lineage = _lineage(algo, presets) if is_file else shipped_lineage(learner.cls)
        from_files = combined(defaults, *groups, *_with_tuned(files, gpu_factor, presets, lineage, in_samples))
        settings = combined(interpolated(from_files, combined(tuned, from_files, given)), given)
        settings["algo"]["name"] = learner
        if isinstance(listed := settings["algo"]["extensions"], list):
            settings["algo"]["extensions"] = [extension_named(x) if isinstance(x, str) else x for x in listed]
        return train_cfg(settings | names, create(source.template, settings["task"]))

    # Choosing a backend can import torch and Warp, so mistakes are looked for first.
    cfg, gpu_envs = settings_for(None), settings_for(GPU_FACTOR).env.num_envs
    backend, device = choose_backend(cfg.env.backend, cfg.env.device)
    if backend == "mjwarp" and device.type == "cuda":
        cpu_envs = combined(*_with_tuned(files, None, presets))["env"].get("num_envs", EnvCfg.num_envs)
        cfg = settings_for(max(1, gpu_envs / cpu_envs) if isinstance(cpu_envs, int) else 1)
        cfg.env.num_envs = gpu_envs
    cfg.env.backend, cfg.env.device = backend, str(device)
    return cfg, source


def _lineage(algo: str, presets: Presets) -> list[str]:
    """The keys in `tuned` that apply to an algorithm's file: "ppo" serves "mappo" too, and a user's "ppo_mine"."""
    names = [name for name in sorted(presets.names("algo")) if f"{algo}_".startswith(f"{name}_")]
    bases = [shipped_lineage(find_learner(name).cls) for name in names if name in shipped_learners()]
    return list(dict.fromkeys([*(name for own in bases for name in own), *names]))


def _with_tuned(
    files: list[Settings],
    gpu_factor: float | None,
    presets: Presets,
    lineage: Sequence[str] = (),
    in_samples: Sequence[str] = (),
) -> Iterator[Settings]:
    """Each file, and then its `tuned.cpu`. For a GPU that is scaled, and any `tuned.gpu` follows."""
    algos = presets.names("algo")
    for file in files:
        yield {key: value for key, value in file.items() if key != "tuned"}
        for hardware, factor in ({"cpu": gpu_factor, "gpu": 1} if gpu_factor else {"cpu": 1}).items():
            tuned = file.get("tuned", {}).get(hardware, {})
            yield scaled({key: value for key, value in tuned.items() if key not in algos}, factor, in_samples)
            yield from (scaled({"algo": tuned[name]}, factor, in_samples) for name in lineage if name in tuned)


def env_cfg(settings: Mapping[str, Any], prefix: str = "env.") -> EnvCfg:
    cfg = EnvCfg(**validated(EnvCfg, settings, prefix))
    check_backend_name(cfg.backend)
    return cfg


def train_cfg(settings: Settings, task: TaskSettings) -> TrainCfg:
    """From `combined` settings."""
    rest = {key: value for key, value in settings.items() if key not in ("env", "algo", "task")}
    checked = validated(TrainCfg, rest, "", given_elsewhere=("env", "algo", "task"))
    return TrainCfg(env=env_cfg(settings["env"]), algo=create_learner(settings["algo"]), task=task, **checked)
