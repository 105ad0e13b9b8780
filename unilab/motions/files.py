"""Finds motions' files, and reads each in the layout that its suffix says. See docs/motion-tracking.md."""

import collections
import contextlib
import csv
import glob
import os
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from unilab.errors import ConfigError
from unilab.motions.array_files import read_npy, read_npz
from unilab.motions.csv_files import read_csv
from unilab.motions.recording import QuatOrder, Recording, require_small
from unilab.motions.skeleton import Skeleton

_READERS = {".csv": read_csv, ".txt": read_csv, ".tsv": read_csv, ".npz": read_npz, ".npy": read_npy}
_IN_A_FOLDER = _READERS.keys() - {".txt"}  # which there is more likely a licence
_LFS = b"version https://git-lfs"

Files = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
"""A file, a folder, a glob, or a list of those."""


def in_full(files: Files) -> str | list[str]:
    """So that it means the same from any working folder."""
    entries = [files] if isinstance(files, str | os.PathLike) else list(files)
    if not entries or "" in entries:
        raise ConfigError(
            f"task.motion={files!r} names nothing. Name a file, or set it to null for a generated motion."
        )
    paths = [os.path.abspath(Path(x).expanduser()) for x in entries]  # noqa: PTH100 (a link keeps its own suffix)
    return paths[0] if isinstance(files, str | os.PathLike) else paths


def find_files(entries: str | list[str]) -> dict[str, Path]:
    """By each clip's name: its file's, with as much of its path as tells it from the others."""
    found = [x for entry in ([entries] if isinstance(entries, str) else entries) for x in _found(Path(entry))]
    paths = list({x.parent.resolve() / x.name: x for x in found}.values())
    root, stems = os.path.commonpath([x.parent for x in paths]), collections.Counter(x.stem for x in paths)
    names = [x.stem if stems[x.stem] == 1 else x.relative_to(root).as_posix() for x in paths]
    return {name.encode(errors="backslashreplace").decode(): x for name, x in zip(names, paths, strict=True)}


def _found(path: Path) -> list[Path]:
    """Hidden files are left out, and a folder that a glob matches gives all of its own."""
    folder = next(x for x in (path, *path.parents) if x.exists())
    pattern = "" if folder == path else str(path.relative_to(folder))
    if not folder.is_dir() or (pattern and not set(pattern) & set("*?[")):
        return [path]
    patterns = [pattern, f"{pattern}/**"] if pattern else ["**"]
    # Unlike Path.glob, it follows links to folders.
    found = {folder / x for own in patterns for x in glob.glob(own, root_dir=folder, recursive=True)}  # noqa: PTH207
    suffixes = _IN_A_FOLDER | ({path.suffix.lower()} & _READERS.keys() if pattern else set())
    if not (files := sorted(x for x in found if x.suffix.lower() in suffixes and not x.is_dir())):
        problem = "matches" if pattern else "has"
        raise ConfigError(f"{path} {problem} no .csv, .npz or .npy file. Set task.motion to where the motions are.")
    return files


def read_recording(path: Path, fps: float | None, quat_order: QuatOrder | None, robot: Skeleton) -> Recording:
    """In metres and radians, with the joints in the model's order. `fps` is for a file that states none."""
    with reading(path):
        return _READERS[path.suffix.lower()](path, fps, quat_order, robot)


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Whatever goes wrong inside is reported with the file's name."""
    try:
        _require_motion_file(path)
        yield
    except ConfigError:
        raise
    except UnicodeError:
        raise ConfigError(f"{path} has text that is not UTF-8. Save it in UTF-8.") from None
    except OSError as error:
        raise ConfigError(f"Cannot open the motion {path}: {error.strerror or error}. Check task.motion.") from None
    except (ValueError, EOFError, MemoryError, csv.Error, zipfile.BadZipFile, zlib.error) as error:
        raise ConfigError(f"Cannot read the motion {path}: {error}. Save it again, as plain numbers.") from None


def _require_motion_file(path: Path) -> None:
    if not path.exists():
        raise ConfigError(f"The motion file {path} does not exist. Set task.motion to a file, a folder or a glob.")
    if path.suffix.lower() not in _READERS or not path.is_file():
        raise ConfigError(f"{path} is not a .csv, .npz or .npy file. Save the motion as one of those.")
    require_small(path, path.stat().st_size)
    with path.open("rb") as file:
        if file.read(len(_LFS)) == _LFS:
            raise ConfigError(f"{path} is only a Git LFS pointer. Fetch the motion itself, with `git lfs pull`.")
