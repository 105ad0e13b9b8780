"""How a run finds its task again, if that was handed over in Python as a class or an object."""

import ast
import contextlib
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from unilab.config.inferred import was_built
from unilab.config.task_registry import TaskChoice, TaskSource, find_task, task_file, task_names
from unilab.config.task_settings import TaskSettings, create_task, plain_settings
from unilab.errors import ConfigError
from unilab.learning.runs.checkpoint import Checkpoint

FROM_A_SCRIPT = b"# The parts of a script that its task needs.\n"

_DEFINITIONS = (ast.FunctionDef, ast.ClassDef)
_IMPORTS = (ast.Import, ast.ImportFrom)
_KINDS = (_IMPORTS, _DEFINITIONS)
_handed_over: dict[str, type[TaskSettings] | TaskSettings] = {}  # in this process, by the run's id


def made_findable(source: TaskSource) -> TaskSource:
    """With the name and the code to store or, failing those, with what a later load needs to be given."""
    if source.name:
        return source
    cls, name = source.task_class, source.task_class.__name__
    if not isinstance(source.template, type) and not _follows_from_its_settings(source.template):
        needs = f"its {name} holds values that are not settings. Pass the same object: unilab.load(RUN, task=OBJECT)."
        return TaskSource(source.template, f"an object of {name}", to_load=needs)
    module = sys.modules.get(cls.__module__)
    file = getattr(module, "__file__", None) or ""
    if module and getattr(module, cls.__qualname__, None) is cls and file.endswith(".py"):
        if module.__package__ and module.__name__ != "__main__":
            return TaskSource(cls, f"{cls.__module__}:{name}")
        with contextlib.suppress(OSError, SyntaxError):
            code = vars(module).get("__source__") or Path(file).read_bytes()
            if code := _parts_for(name, code, vars(module)) if module.__name__ == "__main__" else code:
                return TaskSource(cls, f"{Path(file).resolve()}:{name}", code)
    needs = (
        f"{name} was defined in a notebook or a function, or needs values of a script's that cannot be stored, so the "
        f"run has no copy of it. Define it again, and pass it: unilab.load(RUN, task={name}). Or save it in a file, "
        f"and add task=FILE.py:{name}."
    )
    return TaskSource(cls, f"{cls.__module__}:{cls.__qualname__}", to_load=needs)


def remember(run_id: str, source: TaskSource) -> None:
    """So that this process can load a run that could not store its task's code."""
    if source.to_load:
        is_plain = isinstance(source.template, type) or _follows_from_its_settings(source.template)
        _handed_over[run_id] = source.task_class if is_plain else create_task(source.template, {})


def stored_task(checkpoint: Checkpoint) -> TaskSource:
    config, needs = checkpoint.config, checkpoint.run.get("to_load")
    name, code = config["task_class"], checkpoint.files.get("task.py")
    if source := trained_here(checkpoint):
        return source
    if needs:
        for known in [config["task_name"], name] if config["task_name"] in task_names() else [name]:
            with contextlib.suppress(ConfigError):
                return TaskSource(find_task(known).template, name, code, needs)
    elif task_file(name) and code is None:
        needs = f"its task.py is missing. Name the task's file: {shlex.quote(f'task={name}')}."
    elif ":" in name or name in task_names():
        return find_task(name, code)
    else:
        needs = f"it was registered as {name!r}. Call unilab.register_task first, or add task=FILE.py:Class."
    raise ConfigError(f"Cannot find the task of {checkpoint.path}: {needs}")


def stand_in_for(checkpoint: Checkpoint, task: TaskChoice) -> TaskSource:
    """The task that the user has named for a run. Only one of their own can be replaced."""
    config, source = checkpoint.config, made_findable(find_task(task))
    is_the_users = task_file(config["task_class"]) or checkpoint.run.get("to_load") or ":" not in config["task_class"]
    is_shipped = (source.name or "").startswith("unilab.tasks.")
    is_the_same = source.name == config["task_class"] and (not isinstance(task, str) or task == config["task_name"])
    if not is_the_same and (is_shipped or not (is_the_users or source.task_class.__name__ in config["task_class"])):
        raise ConfigError(f"A run fixes its task: this one has task={config['task_name']}, not {task}. Drop that.")
    return source


def trained_here(checkpoint: Checkpoint) -> TaskSource | None:
    """For a run that could not store its task's code, the class or the object that this process trained."""
    template, name = _handed_over.get(checkpoint.run["id"]), checkpoint.config["task_class"]
    return None if template is None else TaskSource(template, name, None, checkpoint.run.get("to_load"))


def _follows_from_its_settings(task: TaskSettings) -> bool:
    settings = plain_settings(task)
    create_task(task, settings)  # an attribute may have been set to a bad value
    try:
        twin = vars(create_task(type(task), settings))
    except ConfigError:
        return False
    names = (
        twin if was_built(task) else vars(task)
    ).keys() - settings.keys()  # `setup` has added attributes of its own
    return all(repr(vars(task).get(name)) == repr(twin.get(name)) for name in names)


def _parts_for(class_name: str, script: bytes, live: dict[str, object]) -> bytes | None:
    """The class with the definitions and imports that it needs, and the `live` values of its constants.

    Running the whole script would train again. None if a value cannot be written down, or a definition is ambiguous.
    """
    nodes = list(_outside_definitions(ast.parse(script)))
    changed = {ast.unparse(x.value) for x in nodes if isinstance(x, ast.Attribute) and isinstance(x.ctx, ast.Store)}
    kept: dict[ast.stmt, None] = {x: None for x in nodes if isinstance(x, _IMPORTS) and _binds(x, "*", "annotations")}
    constants, needed = [], [class_name]
    for name in needed:  # which grows
        found = [x for x in nodes if isinstance(x, (*_IMPORTS, *_DEFINITIONS)) and _binds(x, name)]
        if any(isinstance(x, ast.Name) and x.id == name and isinstance(x.ctx, ast.Store) for x in nodes):
            if name in live:
                constants.append(_assignment(name, live[name]))
        elif any(isinstance(x, _DEFINITIONS) for x in found) and (len(found) > 1 or name in changed):
            return None
        else:
            kept |= dict.fromkeys(found)
            needed += sorted({x.id for own in found for x in ast.walk(own) if isinstance(x, ast.Name)} - set(needed))
    if None in constants or any(getattr(x, "level", 0) for x in kept) or not any(_binds(x, class_name) for x in kept):
        return None
    imports, definitions = ([ast.unparse(x) for x in nodes if x in kept and isinstance(x, kind)] for kind in _KINDS)
    return FROM_A_SCRIPT + "\n".join([*imports, *filter(None, constants), *definitions, ""]).encode()


def _outside_definitions(node: ast.AST) -> Iterator[Any]:
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, (*_DEFINITIONS, ast.comprehension)):
            yield from _outside_definitions(child)


def _binds(statement: Any, *names: str) -> bool:
    if isinstance(statement, _DEFINITIONS):
        return statement.name in names
    return any((alias.asname or alias.name.partition(".")[0]) in names for alias in statement.names)


def _assignment(name: str, value: object) -> str | None:
    if isinstance(value, Path):
        return f"import pathlib\n{name} = pathlib.Path({str(value.resolve())!r})"
    with contextlib.suppress(ValueError, SyntaxError):
        ast.literal_eval(repr(value))
        return f"{name} = {value!r}"
    return None
