"""What a run must store for another process to find a class that was handed over in Python."""

import ast
import contextlib
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

FROM_A_SCRIPT = b"# The parts of a script that one class needs.\n"

_DEFINITIONS = (ast.FunctionDef, ast.ClassDef)
_IMPORTS = (ast.Import, ast.ImportFrom)
_KINDS = (_IMPORTS, _DEFINITIONS)


def name_and_code(cls: type) -> tuple[str, bytes | None] | None:
    """`module:Class` for a class in a package, and else `file.py:Class` with the code. None for a notebook's, say."""
    module, name = sys.modules.get(cls.__module__), cls.__name__
    file = getattr(module, "__file__", None) or ""
    if module and getattr(module, cls.__qualname__, None) is cls and file.endswith(".py"):
        if module.__package__ and module.__name__ != "__main__":
            return f"{cls.__module__}:{name}", None
        with contextlib.suppress(OSError, SyntaxError):
            code = vars(module).get("__source__") or Path(file).read_bytes()
            if code := _parts_for(name, code, vars(module)) if _is_a_script(module) else code:
                return f"{Path(file).resolve()}:{name}", code
    return None


def _is_a_script(module: ModuleType) -> bool:
    """A module that trains while it is being imported counts as one."""
    callers = [frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "<module>"]
    return module.__name__ == "__main__" or any(frame.f_globals is vars(module) for frame in callers)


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
