"""Runs the file in a name such as `file.py:Class`, or a run's copy of it."""

import hashlib
import sys
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from unilab.errors import ConfigError, suggest


class UserFile(NamedTuple):
    module: ModuleType
    code: bytes
    kind: str
    """What it was run for: a "task", say."""
    shown: str
    """What messages call it."""

    def member(self, name: str, base: type) -> object:
        """If there is none of that name, the error suggests the subclasses of `base`."""
        if not hasattr(self.module, name):
            known = {key for key, x in vars(self.module).items() if isinstance(x, type) and issubclass(x, base)}
            raise ConfigError(f"{self.shown} has no {self.kind} {name!r}. {suggest(name, known - {'Task'})}")
        return getattr(self.module, name)

    def name(self, member: str) -> str:
        """It holds from any working folder."""
        return f"{self.module.__file__}:{member}"


def file_in(name: str) -> Path | None:
    """The file in `file.py:Class`, or None for any other kind of name."""
    path = name.rpartition(":")[0]
    return Path(path).expanduser() if path.lower().endswith(".py") else None


def run_file(path: Path, code: bytes | None, kind: str) -> UserFile:
    """`code` is a copy of the file to run in its place."""
    if code is None and not path.is_file():
        raise ConfigError(f"The {kind} file {path} does not exist. Give its path from {Path.cwd()}, or in full.")
    is_current = path.is_file() and code in (None, path.read_bytes())
    shown, code = str(path) if is_current else f"<the run's copy of {path.name}>", code or path.read_bytes()
    path = path.resolve()
    module = ModuleType(f"unilab_{kind}_{hashlib.sha256(bytes(path)).hexdigest()[:12]}")
    vars(module).update(__file__=str(path), __source__=code)
    sys.modules[module.__name__] = module  # dataclasses and type hints look the module up
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # so that it can import its neighbours, as a script can
    try:
        compiled = compile(code, shown, "exec", dont_inherit=True)
    except SyntaxError as error:
        raise ConfigError(f"{shown}, line {error.lineno}, is not valid Python: {error.msg}.") from None
    try:
        exec(compiled, vars(module))  # not an import, which would leave __pycache__ in the user's folder
    except ModuleNotFoundError as error:
        raise ConfigError(f"{shown} imports {error.name}. Install that, or put its folder on PYTHONPATH.") from error
    return UserFile(module, code, kind, shown)
