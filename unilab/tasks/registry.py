"""Tasks by name: shipped presets, registered classes, entry points, `module:Class` and `file.py:Class`."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import sys
from collections.abc import Mapping
from importlib.metadata import entry_points
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import TYPE_CHECKING, Any

from unilab.env.config import EnvCfg
from unilab.env.task import Task, as_dataclass
from unilab.errors import ConfigError, suggest
from unilab.settings import validated

if TYPE_CHECKING:
    from unilab.env.torch_env import TorchEnv

# A wheel holds configs/ inside the package; a checkout, beside it.
CONFIG_DIR = next(folder for root in Path(__file__).parents[1:3] if (folder := root / "configs").is_dir())

_registered: dict[str, type[Task]] = {}
_code: dict[type[Task], bytes] = {}


def make(name: str, task_options: Mapping[str, Any] | None = None, **cfg: Any) -> TorchEnv:
    """Build an env. `name` is a task's, or `file.py:Class`; keywords are `EnvCfg` fields."""
    env_cfg = EnvCfg(**validated(EnvCfg, cfg, ""))
    options = merged(preset_options(name), task_options or {})
    task = create_task(find_task(name), options)
    from unilab.env.torch_env import TorchEnv

    return TorchEnv(task, env_cfg)


def register_task(name: str, task_class: type[Task]) -> None:
    """Make `task=name` build `task_class`. An installed package uses the entry-point group `unilab.tasks`."""
    if name in presets():
        raise ConfigError(f"The task name {name!r} belongs to unilab. Choose another.")
    _registered[name] = _require_task(task_class, name)


def presets() -> list[str]:
    return sorted(path.stem for path in (CONFIG_DIR / "task").glob("*.yaml"))


def task_names() -> list[str]:
    return list(dict.fromkeys([*presets(), *_registered, *entry_points(group="unilab.tasks").names]))


def read_preset(name: str) -> dict[str, Any]:
    """A task's YAML over those in its `defaults`. Not through Hydra, whose global state may be the caller's."""
    from omegaconf import OmegaConf

    preset: Any = OmegaConf.to_container(OmegaConf.load(CONFIG_DIR / "task" / f"{name}.yaml"))
    parents = [read_preset(parent) for parent in preset.pop("defaults", []) if parent != "_self_"]
    return functools.reduce(merged, [*parents, preset], {})


def preset_options(name: str) -> dict[str, Any]:
    return dict(read_preset(name).get("task", {})) if name in presets() else {}


def task_file(name: str) -> Path | None:
    """The file in `file.py:Class`, or None for any other kind of name."""
    path = name.rpartition(":")[0]
    return Path(path).expanduser() if path.endswith(".py") else None


def find_task(name: str, source: Path | None = None) -> type[Task]:
    """The class behind a name. For `file.py:Class`, `source` is a copy of that file to run in its place."""
    if path := task_file(name):
        return _import_task(path, name.rpartition(":")[2], source or path)
    if name.endswith(".py"):
        raise ConfigError(f"task={name} names no class. Write task={name}:ClassName.")
    if name in presets():
        return find_task(read_preset(name)["task_class"])
    if ":" in name:
        try:
            return _require_task(resolve_name(name), name)
        except (ImportError, AttributeError, ValueError) as error:
            raise ConfigError(f"Cannot import the task {name}: {error}. For a file, write file.py:Class.") from None
    if name not in task_names():
        raise ConfigError(f"Unknown task {name!r}. {suggest(name, task_names())} Your own is task=file.py:Class.")
    return _registered.get(name) or _require_task(entry_points(group="unilab.tasks")[name].load(), name)


def create_task(task_class: type[Task], options: Mapping[str, Any]) -> Task:
    """An instance with validated settings. A dict, such as `reward_weights`, changes only the entries that it has."""
    fields = dataclasses.fields(task_class)
    defaults = {f.name: f.default_factory() for f in fields if f.name in options and callable(f.default_factory)}
    return task_class(**validated(task_class, merged(defaults, options), "task."))


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`base` with `changes`, merging nested dicts."""
    result = dict(base)
    for key, value in changes.items():
        both = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        result.pop(key, None)  # so that it comes last, and wins where keys are patterns
        result[key] = merged(base[key], value) if both else value
    return result


def _import_task(path: Path, class_name: str, source: Path) -> type[Task]:
    if not source.is_file():
        raise ConfigError(f"The task file {source} does not exist. Give its path from {Path.cwd()}, or in full.")
    path = path.resolve()
    module = ModuleType(f"unilab_task_{hashlib.sha256(bytes(path)).hexdigest()[:12]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses and type hints look the module up
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # so that it can import its neighbours, as a script can
    try:
        code = compile(text := source.read_bytes(), source, "exec", dont_inherit=True)
    except SyntaxError as error:
        raise ConfigError(f"{source}, line {error.lineno}, is not valid Python: {error.msg}.") from None
    exec(code, vars(module))  # not an import, which would leave __pycache__ in the user's folder
    if not hasattr(module, class_name):
        tasks = [
            key for key, x in vars(module).items() if isinstance(x, type) and issubclass(x, Task) and x is not Task
        ]
        raise ConfigError(f"{source} has no task {class_name!r}. {suggest(class_name, tasks)}")
    task_class = _require_task(getattr(module, class_name), class_name)
    _code[task_class] = text
    return task_class


def task_code(task: Task) -> bytes | None:
    """For a task from `file.py:Class`, that file as it was when it ran."""
    return _code.get(type(task))


def _require_task(candidate: Any, name: str) -> type[Task]:
    if not (isinstance(candidate, type) and issubclass(candidate, Task)):
        raise ConfigError(f"The task {name!r} is {candidate!r}. It must be a subclass of unilab.Task.")
    return as_dataclass(candidate)
