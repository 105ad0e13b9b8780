"""From `key=value` words to checked settings, through Hydra."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from unilab.backends.registry import check_backend_name, choose_backend
from unilab.env.config import Count, EnvCfg
from unilab.errors import ConfigError, suggest
from unilab.learning.config import TrainCfg, train_cfg
from unilab.settings import reject_unknown, validated
from unilab.tasks.registry import CONFIG_DIR, merged, task_names

_TEXT = ("task", "backend", "algo", "run_dir")  # names and paths, taken as typed


@dataclass
class EvalCfg:
    episodes: Count
    env: dict[str, Any]
    task: dict[str, Any]


def training_config(words: Sequence[str], config_dir: Path | None) -> TrainCfg:
    """Defaults, then the task's `tuned` section for this machine, then the command line."""
    names, overrides = _split(words)
    folders = [CONFIG_DIR]
    if config_dir is not None:
        if not config_dir.is_dir():
            raise ConfigError(f"--config-dir {config_dir} is not a folder. Name one that has a task/ folder in it.")
        folders.append(config_dir.resolve())
    task, algo, backend = names.get("task", "cartpole"), names.get("algo", "ppo"), names.get("backend", "auto")
    check_backend_name(backend)
    if algo not in (algos := _choices("algo", folders)):
        raise ConfigError(f"Unknown algo {algo!r}. {suggest(algo, algos)}")
    is_preset = task in (presets := _choices("task", folders))
    if not is_preset and ":" not in task and not task.endswith(".py") and task not in task_names():
        raise ConfigError(
            f"Unknown task {task!r}. {suggest(task, {*presets, *task_names()})} Your own is task=file.py:Class."
        )

    groups = [f"task@_global_={_quoted(task)}" if is_preset else "~task@_global_", f"algo={algo}"]
    groups += [f"backend={backend}" if backend in _choices("backend", folders) else f"++env.backend={_quoted(backend)}"]
    groups += [f"hydra.searchpath=[{','.join(_quoted(f'file://{folder}') for folder in folders[1:])}]"]
    base = {"task_name": task, "task_class": task} | _compose("train", groups)
    given = _compose(None, overrides) | ({"run_dir": names["run_dir"]} if "run_dir" in names else {})
    tuned: Any = base.pop("tuned", {})
    reject_unknown(tuned, ("cpu", "gpu"), "tuned.")

    # Choosing a backend can import torch and Warp, so mistakes are looked for first.
    env = train_cfg(merged(base, given)).env
    name, device = choose_backend(env.backend, env.device)
    tuned = tuned.get("gpu" if name == "mjwarp" and device.type == "cuda" else "cpu", {})
    tuned = {key: value for key, value in tuned.items() if key not in algos} | {"algo": tuned.get(algo, {})}
    chosen = {"env": {"backend": name, "device": str(device)}}
    return train_cfg(merged(merged(merged(base, tuned), given), chosen))


def evaluation_config(words: Sequence[str]) -> EvalCfg:
    names, overrides = _split(words)
    given = _compose(None, overrides)
    if "backend" in names:
        given = merged(given, {"env": {"backend": names.pop("backend")}})
    if names:
        raise ConfigError(
            f"A run fixes its {next(iter(names))}. Change task.KEY, env.KEY, backend or episodes instead."
        )
    cfg = EvalCfg(**validated(EvalCfg, {"episodes": 100, "env": {}, "task": {}} | given, ""))
    check_backend_name(validated(EnvCfg, cfg.env, "env.").get("backend", "auto"))
    return cfg


def _split(words: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """The names and paths, and the rest as Hydra overrides.

    Each override may add its key, with or without `+`: the settings' own classes know which keys exist.
    """
    names, overrides = {}, []
    for word in words:
        key, equals, value = word.lstrip("+").partition("=")
        if not equals or not key:
            raise ConfigError(
                f"Cannot read {word!r}. Settings are KEY=VALUE, such as env.num_envs=512 or task=cartpole."
            )
        if key in _TEXT and not (key == "run_dir" and value == "null"):
            names[key] = value[1:-1] if len(value) > 1 and value[0] == value[-1] in "'\"" else value
        elif key in EnvCfg.__dataclass_fields__:
            raise ConfigError(f"Unknown setting {key!r}. Did you mean 'env.{key}'?")
        else:
            overrides.append(f"++{key}={value if _is_hydra_value(value) else _quoted(value)}")
    return names, overrides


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


def _compose(root: str | None, overrides: list[str]) -> dict[str, Any]:
    with _readable_errors(), initialize_config_dir(str(CONFIG_DIR), version_base="1.3"):
        config: Any = OmegaConf.to_container(compose(root, overrides), resolve=root is not None)
    return dict(config)


@contextlib.contextmanager
def _readable_errors() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeError) as error:
        reason = " ".join(f"{error} {error.__cause__ or ''}".split()).partition("See https://")[0].strip()
        raise ConfigError(
            f"Cannot read the settings: {reason}. Check that override, or that UTF-8 YAML file."
        ) from None
