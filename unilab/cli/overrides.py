"""From `key=value` words to checked settings, through Hydra."""

import contextlib
import itertools
import logging
import math
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path
from typing import Any, Literal, TypeVar

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from unilab.backends.registry import check_backend_name, choose_backend
from unilab.env.config import FROM_TASK, EnvCfg
from unilab.errors import ConfigError, suggest
from unilab.learning.config import TrainCfg, train_cfg
from unilab.settings import validated
from unilab.tasks.registry import CONFIG_DIR, merged, task_code, task_file, task_names

log = logging.getLogger(__name__)

T = TypeVar("T")

_GROUPS = ("task", "backend", "algo")
_TAKEN_AS_TYPED = ("run_dir", "resume", "wandb", "video", "camera", "host", "out", "model", "plot")
MAX_SWEEP = 1000


@dataclass
class _Preset:
    task_class: str
    tuned: dict[Literal["cpu", "gpu"], dict[str, Any]] = field(default_factory=dict)


def training_config(words: Sequence[str], config_dir: Path | None) -> TrainCfg:
    """Defaults, then the task's preset, then its `tuned` section for this machine, then the command line."""
    names, given = read_settings(words)
    if isinstance(given.get("task"), dict):  # a preset's env.decimation must not hide task.decimation, and so on
        given = merged({"env": dict.fromkeys(given["task"].keys() & FROM_TASK)}, given)
    if given.get("resume") is not None:
        return _resumed_config(names, given)
    folders = [CONFIG_DIR, *([_own_folder(config_dir)] if config_dir else [])]
    algo, algos = names.get("algo", "ppo"), _choices("algo", folders)
    if algo not in algos:
        raise ConfigError(f"Unknown algo {algo!r}. {suggest(algo, algos)}")
    base = _defaults(names.get("task", "cartpole"), algo, names.get("backend", "auto"), folders)
    preset = _Preset(**validated(_Preset, {key: base.pop(key) for key in ("task_class", "tuned") if key in base}, ""))

    def settings(hardware: Literal["cpu", "gpu"]) -> TrainCfg:
        tuned = dict(preset.tuned.get(hardware, {}))
        by_algo = {name: {"algo": tuned.pop(name, {})} for name in algos}
        kinds = [name for name in algos if f"{algo}_".startswith(f"{name}_")]  # ppo's values serve ppo_recurrent too
        layers = [base, tuned, *(by_algo[name] for name in sorted(kinds)), given]
        return train_cfg(reduce(merged, layers, {"task_class": preset.task_class}))

    # Choosing a backend can import torch and Warp, so mistakes are looked for first.
    on_cpu, on_gpu = settings("cpu"), settings("gpu")
    name, device = choose_backend(on_cpu.env.backend, on_cpu.env.device)
    cfg = on_gpu if name == "mjwarp" and device.type == "cuda" else on_cpu
    cfg.env.backend, cfg.env.device = name, str(device)
    return cfg


def _resumed_config(names: dict[str, str], given: dict[str, Any]) -> TrainCfg:
    """The run's saved settings, then the command line."""
    from unilab.learning.edits import config_for_edited, is_edited
    from unilab.learning.run import open_run

    run = open_run(given["resume"])
    of_one_command: dict[str, Any] = {"run_dir": None, "max_seconds": None}
    if "backend" in given.get("env", ()):
        of_one_command["env"] = {"device": None, "graphs": "auto"}
    original = task_file(run.config["task_class"])
    named_again = original and task_file(names.get("task", ""))
    settings = config_for_edited(run, names["task"]) if named_again else run.config
    for group, saved in {"task": settings["task_name"], "algo": run.config["algo"]["name"]}.items():
        if names.get(group, saved) != saved:
            raise ConfigError(f"{run.folder} has {group}={saved}, not {names[group]}. Drop that, or start a new run.")
    cfg = train_cfg(reduce(merged, [settings, of_one_command, given]), None if named_again else run.folder / "task.py")
    if named_again:
        cfg.task._edited = is_edited(run, cfg)
    elif original and original.is_file() and original.read_bytes() != task_code(cfg.task):
        edited = shlex.quote(f"task={cfg.task_class}")
        log.warning("%s has been edited, but the run keeps to its copy. To use the edits, add %s", original, edited)
    name, device = choose_backend(cfg.env.backend, cfg.env.device)
    cfg.env.backend, cfg.env.device = name, str(device)
    return cfg


def sweep(words: Sequence[str]) -> list[list[str]]:
    """The words of each run that Hydra's sweep syntax describes: `a=1,2`, `a=range(3)` and so on."""
    choices = []
    for word in words:
        key, _, value = word.partition("=")
        try:
            override = OverridesParser.create().parse_override(f"key={value}")
            values = override.sweep_string_iterator() if override.is_sweep_override() else None
            choices.append([f"{key}={x}" for x in itertools.islice(values, MAX_SWEEP + 1)] if values else [word])
        except HydraException:  # as for a path with accents; a real mistake is reported with the run's settings
            choices.append([word])
    if not 0 < math.prod(map(len, choices)) <= MAX_SWEEP:
        raise ConfigError(f"A sweep has 1 to {MAX_SWEEP} runs, and {' '.join(words)} has not. Change its ranges.")
    return [list(job) for job in itertools.product(*choices)]


def _own_folder(config_dir: Path) -> Path:
    if not config_dir.is_dir():
        raise ConfigError(f"--config-dir {config_dir} is not a folder. Name one that has a task/ folder in it.")
    for path in config_dir.glob("task/*.yml"):
        raise ConfigError(f"Hydra does not read {path}. Rename it to end in .yaml.")
    for path in config_dir.glob("*/*.yaml"):
        if (CONFIG_DIR / path.relative_to(config_dir)).exists():
            raise ConfigError(f"{path} has the name of a shipped file, which would hide it. Rename it.")
    return config_dir.resolve()


def _defaults(task: str, algo: str, backend: str, folders: list[Path]) -> dict[str, Any]:
    """What Hydra composes for these names. A task or a backend needs no YAML of its own."""
    check_backend_name(backend)
    is_preset = task in (presets := _choices("task", folders))
    if not is_preset and ":" not in task and not task.endswith(".py") and task not in task_names():
        hint = suggest(task, {*presets, *task_names()})
        raise ConfigError(f"Unknown task {task!r}. {hint} Your own is task=file.py:Class.")
    groups = [f"task@_global_={_quoted(task)}" if is_preset else "~task@_global_", f"algo={algo}"]
    groups += [f"backend={backend}"] * (backend in _choices("backend", folders))
    groups += [f"hydra.searchpath=[{','.join(_quoted(f'file://{folder}') for folder in folders[1:])}]"]
    config = _compose("train", groups, f"the preset {task}.yaml")
    if is_preset and "task_class" not in config:
        raise ConfigError(
            f"The preset {task}.yaml names no task. Add `task_class: file.py:Class` or `defaults: [NAME]`."
        )
    return {"task_name": task, "task_class": task} | config


def run_settings(cls: type[T], words: Sequence[str]) -> T:
    """The settings of a command that works on a saved run. `cls` is a dataclass with all their defaults."""
    names, given = read_settings(words)
    if fixed := names.keys() - {"backend"}:
        raise ConfigError(f"A run fixes its {min(fixed)}. Change task.KEY, env.KEY or backend instead.")
    settings = validated(cls, given, "")
    check_backend_name(validated(EnvCfg, settings.get("env", {}), "env.").get("backend", "auto"))
    return cls(**settings)


def read_settings(words: Sequence[str]) -> tuple[dict[str, str], dict[str, Any]]:
    """The choice made in each of Hydra's groups, and the other settings as nested dicts.

    Each word may add its key, with or without `+`: the settings' own classes know which keys exist.
    """
    names, texts, overrides = {}, {}, []
    for word in words:
        key, equals, value = word.lstrip("+").partition("=")
        if not equals or not key:
            raise ConfigError(
                f"Cannot read {word!r}. Settings are KEY=VALUE, such as env.num_envs=512 or task=cartpole."
            )
        text = value[1:-1] if len(value) > 1 and value[0] == value[-1] in "'\"" else value
        if key in _GROUPS:
            names[key] = text
        elif key in _TAKEN_AS_TYPED and value != "null":
            if not text:  # as when a shell variable is unset
                raise ConfigError(f"{key}= has no value. Give it one, or leave it out.")
            texts[key] = text
        elif key.partition(".")[0] in ("hydra", "task_name"):
            raise ConfigError(f"Unknown setting {key!r}. To choose the run's folder, set run_dir=DIR.")
        elif key in EnvCfg.__dataclass_fields__:
            raise ConfigError(f"Unknown setting {key!r}. Did you mean 'env.{key}'?")
        elif re.fullmatch(r"[\d.e+-]+(,[\d.e+-]+)+", value):
            raise ConfigError(f"{word} has several values. For a list, write [{value}]; to sweep, use train -m.")
        else:
            overrides.append(f"++{key}={value if _is_hydra_value(value) else _quoted(value)}")
    backend = {"env": {"backend": names["backend"]}} if "backend" in names else {}
    return names, merged(backend, _compose(None, overrides) | texts)


def _is_hydra_value(value: str) -> bool:
    """Hydra's grammar has no room for accents or brackets in a bare path, or for a regular expression."""
    try:
        override = OverridesParser.create().parse_override(f"key={value}")
    except HydraException:
        return value.startswith(("[", "{"))  # a broken list is reported as one
    return not override.is_sweep_override() and "\\" not in value


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _choices(group: str, folders: list[Path]) -> list[str]:
    return [path.stem for folder in folders for path in (folder / group).glob("*.yaml")]


def _compose(root: str | None, overrides: list[str], what: str = "the settings") -> dict[str, Any]:
    with _readable_errors(what), initialize_config_dir(str(CONFIG_DIR), version_base="1.3"):
        config: Any = OmegaConf.to_container(compose(root, overrides), resolve=root is not None)
    return dict(config)


@contextlib.contextmanager
def _readable_errors(what: str) -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeError) as error:
        reason = " ".join(f"{error} {error.__cause__ or ''}".split()).partition("See https://")[0].strip()
        raise ConfigError(f"Cannot read {what}: {reason}. Check its syntax, and that any file is UTF-8.") from None
