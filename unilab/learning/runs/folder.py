"""The folder that one trainer writes: checkpoints, and copies of their settings and files for people."""

import contextlib
import itertools
import json
import logging
import os
import re
import shlex
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

import filelock
import yaml

from unilab.common.files import replacing
from unilab.env.assets import FOLDER, Asset
from unilab.errors import ConfigError, TrainingError
from unilab.learning.runs.checkpoint import RUN_VERSION, Checkpoint, checkpoints_in

log = logging.getLogger(__name__)

BEST = "best.pt"
_CONFIG_NOTE = "# A copy of the latest checkpoint's settings. unilab reads the checkpoint, so edits here do nothing.\n"


class RunFolder:
    """Holds a lock that keeps a second trainer out. The system releases it even if this process is killed."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._claim(path)

    def _claim(self, path: Path) -> None:
        self._lock = filelock.FileLock(path.resolve() / ".lock", blocking=False)
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
            self._marker = os.open(self._lock.lock_file, os.O_RDONLY)  # it moves with the folder
        except filelock.Timeout:
            raise ConfigError(f"Another process is training {path}. Stop it, or choose another run_dir=DIR.") from None
        except OSError as error:
            raise ConfigError(f"Cannot write the run in {path}: {error}. Choose another run_dir=DIR.") from None

    @classmethod
    def create(cls, run_dir: str | None, task_name: str) -> Self:
        """In `run_dir`, which must be new or empty, or else under runs/."""
        require_unused(run_dir)
        name = re.sub(r"[^\w-]", "_", task_name.rpartition(":")[2]) + time.strftime("-%Y%m%d-%H%M%S")
        folder = cls(Path(run_dir).expanduser() if run_dir else _new_folder(Path("runs", name)))
        try:
            require_unused(run_dir)  # another trainer may have come and gone meanwhile
        except ConfigError:
            folder.close()
            raise
        return folder

    @property
    def path(self) -> Path:
        """Where it is now. A folder that was renamed is followed, and one that cannot be found is made again."""
        claimed = Path(self._lock.lock_file).parent  # in full, since the working folder may change
        linked = Path(os.path.realpath(f"/proc/self/fd/{self._marker}")).parent
        for candidate in (self._path, claimed, linked):
            with contextlib.suppress(OSError):
                if os.path.samestat((candidate / ".lock").stat(), os.fstat(self._marker)):
                    break
        else:
            candidate = _new_folder(claimed)
            self.close()
            self._claim(candidate)
            log.warning("The run's folder is gone. Training continues in a new one, %s.", candidate)
        if candidate is linked:
            log.warning("The run's folder was moved. Training continues in %s.", candidate)
        self._path = candidate
        return candidate

    def write(self, what: str, work: Callable[[Path], object]) -> None:
        """Call `work` with the folder, and once more if that was moved meanwhile."""
        path = self.path
        try:
            work(path)
        except (OSError, RuntimeError) as error:
            if not path.is_dir() or self.path != path:
                return self.write(what, work)
            cause = error.__context__ if isinstance(error.__context__, OSError) else error  # torch buries it
            way_out = f"resume={shlex.quote(str(path))}: its checkpoints are whole"
            way_out = way_out if checkpoints_in(path) else "run the same command again"
            raise TrainingError(f"Cannot write {path / what}: {cause}. Free some space, then {way_out}.") from None

    def save(self, checkpoint: Checkpoint, keep: int, assets: Sequence[Asset] = ()) -> None:
        """All files are written before any takes its place, and older checkpoints go only after that."""
        name = f"checkpoint_{checkpoint.iteration:06d}.pt"
        record = {"version": RUN_VERSION, **checkpoint.run, **checkpoint.layout}
        texts = {
            "config.yaml": _CONFIG_NOTE + yaml.safe_dump(checkpoint.config, sort_keys=False, allow_unicode=True),
            "run.json": json.dumps(record, indent=2) + "\n",
        }

        def work(folder: Path) -> None:
            for abandoned in folder.glob("*.pt.partial"):
                abandoned.unlink()
            for asset in (x for x in assets if not (folder / FOLDER / x.digest).exists()):
                (folder / FOLDER).mkdir(exist_ok=True)
                with replacing(folder / FOLDER / asset.digest) as partial:
                    partial.write_bytes(asset.data)
            copies = {key: contents for key, contents in checkpoint.files.items() if not (folder / key).exists()}
            with contextlib.ExitStack() as stack:
                for key, contents in (copies | {key: text.encode() for key, text in texts.items()}).items():
                    stack.enter_context(replacing(folder / key)).write_bytes(contents)
                with replacing(folder / name) as partial, partial.open("wb") as file:
                    checkpoint.write(file)
            for old in list(checkpoints_in(folder).values())[:-keep]:
                old.unlink()

        self.write(name, work)

    def save_best(self, checkpoint: Checkpoint) -> None:
        def work(folder: Path) -> None:
            with replacing(folder / BEST) as partial, partial.open("wb") as file:
                checkpoint.write(file)

        self.write(BEST, work)

    def close(self) -> None:
        os.close(self._marker)
        self._lock.release()


def require_unused(run_dir: str | None) -> None:
    """A lock, assets and partly written files are all that a start leaves if it fails before its first checkpoint."""
    if not run_dir or not (folder := Path(run_dir).expanduser()).exists():
        return
    left = (".lock", FOLDER) if (folder / ".lock").exists() else ()
    if folder.is_file() or any(x.name not in left and x.suffix != ".partial" for x in folder.iterdir()):
        resume = ", or resume that run with resume=" if folder.is_dir() and checkpoints_in(folder) else ""
        raise ConfigError(
            f"run_dir={run_dir} exists and is not empty, and a run never overwrites. Choose a new folder{resume}."
        )


def _new_folder(wanted: Path) -> Path:
    """That one or, if it is taken, the same with a number."""
    for attempt in itertools.count(1):
        folder = wanted if attempt == 1 else wanted.with_name(f"{wanted.name}-{attempt}")
        try:
            wanted.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                folder.mkdir()
                break
        except OSError as error:
            raise ConfigError(f"Cannot write the run: {error}. Choose another folder with run_dir=DIR.") from None
    return folder
