"""What every stored file needs: to be written whole or not at all, and to carry a format version."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from unilab.errors import ConfigError


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives another path to write to, which takes the place of `path` once it is safely on the disk."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_file(path: Path, contents: bytes) -> None:
    """For what a command's `out` names."""
    try:
        with replacing(path) as unfinished:
            unfinished.write_bytes(contents)
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error}. Choose another with out=FILE.") from None


@contextlib.contextmanager
def refusing_long_paths() -> Iterator[None]:
    """Even asking whether such a path exists is an error."""
    try:
        yield
    except OSError as error:
        if error.errno != errno.ENAMETOOLONG:
            raise
        raise ConfigError(
            f"The path {str(error.filename)[:60]}... is too long for the file system, at {len(str(error.filename))} "
            "characters. Keep each name in it under 255 bytes."
        ) from None


def output_path(setting: str, value: str, suffix: str) -> Path:
    """A file that a command is to write, checked before the work starts."""
    path = Path(value).expanduser()
    if path.suffix.lower() != suffix or path.is_dir():
        raise ConfigError(f"{setting}={value} must name a file that ends in {suffix}.")
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        problem = "is read-only" if path.parent.is_dir() else "does not exist"
        raise ConfigError(f"{setting}={value} is in a folder that {problem}. Choose another.")
    return path


def in_run(run: str | os.PathLike[str], name: str) -> Path:
    """In a run's folder, or beside a checkpoint."""
    path = Path(run).expanduser()
    return (path if path.is_dir() else path.parent) / name


def require_version(path: Path, contents: Any, supported: int) -> None:
    version = contents.get("version") if isinstance(contents, dict) else None
    if not isinstance(version, int):
        raise ConfigError(f"{path} has no format version, so unilab did not write it. Name a file that it wrote.")
    if version > supported:
        raise ConfigError(f"{path} has format {version}, and this unilab reads up to {supported}. Upgrade unilab.")
