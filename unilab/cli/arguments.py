"""From `key=value` words to nested settings, by Hydra's grammar. `unilab.config` checks and combines them."""

import functools
import inspect
import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from unilab.config.resolver import combined, env_cfg
from unilab.config.validation import Settings, merged, validated
from unilab.errors import ConfigError

T = TypeVar("T")

MAX_SWEEP = 1000
_PATHS = (
    "run_dir",
    "resume",
    "init_from",
    "algo.teacher",
    "algo.actor",
    "algo.critic",
    "video",
    "out",
    "model",
    "plot",
    "robot",
    "log",
)
_TAKEN_AS_TYPED = ("task", "backend", "algo", "wandb", "camera", "host", *_PATHS)


@dataclass
class RunCfg:
    """The settings of each command that builds a run's env again."""

    trust_code: bool = False
    env: dict[str, Any] = field(default_factory=dict)
    task: dict[str, Any] = field(default_factory=dict)


def read_settings(words: Sequence[str]) -> tuple[str | None, Settings]:
    """The task that was named, and the other settings. `algo=sac` is `algo.name`, and `backend=` is `env.backend`."""
    task, settings = None, Settings()
    for word in words:
        key, equals, text = word.lstrip("+").partition("=")
        if not equals or not key:
            raise ConfigError(
                f"Cannot read {word!r}. Settings are KEY=VALUE, such as env.num_envs=512 or task=cartpole."
            )
        if is_for_the_launcher(word):
            raise ConfigError(f"{key}= is for a sweep. Add -m: unilab train -m {word} env.seed=0,1,2")
        if key.partition(".")[0] in ("hydra", "task_name"):
            raise ConfigError(f"Unknown setting {key!r}. To choose the run's folder, set run_dir=DIR.")
        if key.startswith("hydra/"):
            raise ConfigError(
                f"Of Hydra's plugins, unilab takes hydra/launcher, and not {key}. For a search, use Optuna."
            )
        value = _value(key, text)
        if key == "task":
            task = str(value)
        else:
            path = {"algo": "algo.name", "backend": "env.backend"}.get(key, key).split(".")
            settings = merged(settings, functools.reduce(lambda inner, x: {x: inner}, reversed(path), value))  # type: ignore[arg-type]
            combined(settings)  # which reports a section that is no dict, and an env setting without its "env."
    return task, settings


def is_for_the_launcher(word: str) -> bool:
    return word.lstrip("+").startswith(("hydra/launcher=", "hydra.launcher."))


def _value(key: str, text: str) -> object:
    if key in _TAKEN_AS_TYPED and text != "null":
        if not text.strip("'\""):  # as when a shell variable is unset
            raise ConfigError(f"{key}= has no value. Give it one, or leave it out.")
        return text[1:-1] if text[0] == text[-1] in "'\"" else text
    if re.fullmatch(r"[\d.e+-]+(,[\d.e+-]+)+", text):
        raise ConfigError(f"{key}={text} has several values. For a list, write [{text}]; to sweep, use train -m.")
    parsed = _parsed(text)
    if parsed is None and text.startswith(("[", "{")):
        raise ConfigError(
            f"Cannot read the settings: {key}={text} is no whole list or dict. Check its brackets and quotes."
        )
    # Hydra's grammar has no room for accents or brackets in a bare path, or for a regular expression.
    return text if parsed is None or parsed.is_sweep_override() or "\\" in text else parsed.value()


def _parsed(text: str) -> Override | None:
    try:
        return OverridesParser.create().parse_override(f"key={text}")
    except HydraException:
        return None


def sweep(words: Sequence[str]) -> list[list[str]]:
    """The words of each run that Hydra's sweep syntax describes: `a=1,2`, `a=range(3)` and so on."""
    choices = []
    for word in words:
        key, _, text = word.partition("=")
        if (parsed := _parsed(text)) and parsed.is_sweep_override() and not parsed.is_interval_sweep():
            pairs = itertools.islice(
                zip(parsed.sweep_iterator(), parsed.sweep_string_iterator(), strict=True), MAX_SWEEP + 1
            )
            is_typed = key.lstrip("+") in _TAKEN_AS_TYPED  # Hydra's own words would escape the colon of FILE.py:Class
            choices.append([f"{key}={x if is_typed and isinstance(x, str) else word}" for x, word in pairs])
        else:  # a real mistake is reported with the run's settings
            choices.append([word])
    if not 0 < math.prod(map(len, choices)) <= MAX_SWEEP:
        raise ConfigError(f"A sweep has 1 to {MAX_SWEEP} runs, and {' '.join(words)} has not. Change its ranges.")
    return [list(job) for job in itertools.product(*choices)]


def command_settings(cls: type[T], words: Sequence[str]) -> tuple[str | None, T]:
    """The task that was named, and the rest as `cls`, a dataclass of one command's settings."""
    task, given = read_settings(words)
    if "algo" in given and "task" in inspect.signature(cls).parameters:
        raise ConfigError("A run fixes its algo. Change task.KEY, env.KEY or backend instead.")
    settings = validated(cls, given, "")
    env_cfg(settings.get("env", {}))
    return task, cls(**settings)
