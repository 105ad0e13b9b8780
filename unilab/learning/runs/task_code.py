"""How a run finds its task again, if that was handed over in Python as a class or an object."""

import ast
import contextlib
import shlex
import sys
from pathlib import Path

from unilab.config.inferred import was_built
from unilab.config.task_registry import TaskSource, find_task, task_file, task_names
from unilab.config.task_settings import TaskSettings, create_task, plain_settings
from unilab.errors import ConfigError
from unilab.learning.runs.checkpoint import Checkpoint

FROM_A_SCRIPT = b"# The parts of a script that its task needs.\n"

_DEFINITIONS = (ast.FunctionDef, ast.ClassDef)
_IMPORTS = (ast.Import, ast.ImportFrom)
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
            if code := _parts_for(name, code) if module.__name__ == "__main__" else code:
                return TaskSource(cls, f"{Path(file).resolve()}:{name}", code)
    needs = (
        f"{name} was defined in a notebook, in a function or amid a script's other work, so the run has no copy of it. "
        f"Define it again, and pass it: unilab.load(RUN, task={name}). Or save it in a file, and add task=FILE.py:{name}."
    )
    return TaskSource(cls, f"{cls.__module__}:{cls.__qualname__}", to_load=needs)


def remember(run_id: str, source: TaskSource) -> None:
    """So that this process can load a run that could not store its task's code."""
    if source.to_load or (source.code or b"").startswith(FROM_A_SCRIPT):
        is_plain = isinstance(source.template, type) or _follows_from_its_settings(source.template)
        _handed_over[run_id] = source.task_class if is_plain else create_task(source.template, {})


def stored_task(checkpoint: Checkpoint) -> TaskSource:
    config, needs = checkpoint.config, checkpoint.run.get("to_load")
    name, code = config["task_class"], checkpoint.files.get("task.py")
    if (template := _handed_over.get(checkpoint.run["id"])) is not None:
        return TaskSource(template, name, code, needs)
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


def _follows_from_its_settings(task: TaskSettings) -> bool:
    settings = plain_settings(task)
    try:
        twin = vars(create_task(type(task), settings))
    except ConfigError:
        return False
    names = (twin if was_built(task) else vars(task)).keys() - settings.keys()  # `setup` has added attributes of its own
    return all(repr(vars(task).get(name)) == repr(twin.get(name)) for name in names)


def _parts_for(class_name: str, script: bytes) -> bytes | None:
    """The imports, definitions and assignments that the class needs. Running the whole script would train again.

    None if other statements have a hand in those values, as a loop or `table.append(x)` does.
    """
    statements, needed = ast.parse(script).body, {class_name, "*", "annotations"}
    while True:
        kept = [x for x in statements if _bound_by(x) & needed]
        used = {node.id for x in kept for node in ast.walk(x) if isinstance(node, ast.Name)}
        if used <= needed:
            break
        needed |= used
    plain = all(isinstance(x, (*_DEFINITIONS, *_IMPORTS, ast.Assign, ast.AnnAssign)) for x in kept)
    values = {name for x in kept if not isinstance(x, _IMPORTS) for name in _bound_by(x)}
    nodes = [node for x in statements if x not in kept for node in ast.walk(x)]
    changed = [x.value for x in nodes if isinstance(x, ast.Attribute | ast.Subscript) and isinstance(x.ctx, ast.Store)]
    changed += [x.value.func for x in nodes if isinstance(x, ast.Expr) and isinstance(x.value, ast.Call)]
    roots = {ast.unparse(x).partition(".")[0].partition("[")[0] for x in changed}
    roots |= {name for x in nodes if isinstance(x, ast.Global) for name in x.names}
    trains = any(isinstance(x, ast.Call) and ast.unparse(x.func).endswith("train") for y in kept for x in ast.walk(y))
    if not plain or trains or roots & values or any(getattr(x, "level", 0) for x in kept):
        return None
    return FROM_A_SCRIPT + ast.unparse(ast.Module(kept, [])).encode() + b"\n"


def _bound_by(node: ast.AST) -> set[str]:
    """The global names that a top-level statement sets."""
    if isinstance(node, _DEFINITIONS):
        return {node.name}
    if isinstance(node, ast.alias):
        return {node.asname or node.name.partition(".")[0]}
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        return {node.id}
    children = () if isinstance(node, ast.comprehension) else ast.iter_child_nodes(node)
    return {name for child in children for name in _bound_by(child)}
