"""A run folder: all that is needed to load a policy, and no pickled code. docs/training.md gives its format."""

import contextlib
import dataclasses
import itertools
import json
import os
import pickle
import platform
import re
import time
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from importlib.metadata import distributions
from pathlib import Path
from typing import Any, Self

import filelock
import mujoco
import torch
import yaml

import unilab
from unilab.env.scene import load_model
from unilab.env.task import Task
from unilab.env.torch_env import TorchEnv
from unilab.errors import ConfigError, TrainingError
from unilab.files import replacing, require_version
from unilab.learning.config import TrainCfg
from unilab.learning.migrations import upgraded
from unilab.learning.networks.models import observation_groups
from unilab.settings import plain
from unilab.tasks.registry import task_code, task_file

RUN_VERSION = 1
CHECKPOINT_VERSION = 2
_PACKAGES = ("torch", "numpy", "mujoco", "mujoco-warp", "warp-lang", "rsl-rl-lib")


@dataclasses.dataclass
class Run:
    folder: Path
    config: dict[str, Any]
    """config.yaml: every setting, resolved."""
    record: dict[str, Any]
    """run.json: the format's version, the packages' versions and the observation layout."""

    @classmethod
    def create(cls, cfg: TrainCfg, env: TorchEnv) -> Self:
        task_settings(env.task)  # one that cannot be saved is refused before there is a folder
        try:
            run = cls(_new_folder(cfg), {}, {"id": uuid.uuid4().hex, "needs_build": env._scene.task_depends_on_build})
            run.record["versions"] = _versions()
            for name, contents in env._scene.files.items():
                (run.folder / name).write_bytes(contents)
            if code := task_code(env.task):
                (run.folder / "task.py").write_bytes(code)
        except OSError as error:
            raise ConfigError(f"Cannot write the run: {error}. Choose another folder with run_dir=DIR.") from None
        run.save_settings(cfg, env)
        return run

    def save_settings(self, cfg: TrainCfg, env: TorchEnv) -> None:
        source = task_file(cfg.task_class)
        task_class = f"{source.resolve()}:{cfg.task_class.rpartition(':')[2]}" if source else cfg.task_class
        resolved = {"task_class": task_class, "task": task_settings(env.task), "env": env.cfg}
        self.config = plain(vars(cfg) | resolved | {"run_dir": str(self.folder)}, "the config")
        self.record |= {
            "version": RUN_VERSION,
            "observations": env._program.observations.layout,
            "shapes": observation_shapes(env),
            "num_actions": env.num_actions,
            "dt": env.dt,
        }
        texts = {
            "config.yaml": yaml.safe_dump(self.config, sort_keys=False, allow_unicode=True),
            "run.json": json.dumps(self.record, indent=2) + "\n",
        }
        try:
            for name, text in texts.items():
                with replacing(self.folder / name) as partial:
                    partial.write_text(text, "utf-8")
        except OSError as error:
            raise ConfigError(f"Cannot write the run: {error}. Free some space, or set run_dir=DIR.") from None

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps a second trainer out. The system releases the lock even if this process is killed."""
        lock = filelock.FileLock(self.folder / ".lock", blocking=False)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise ConfigError(
                f"Another process is training {self.folder}. Stop it, or branch off with run_dir=DIR."
            ) from None
        except OSError as error:
            raise ConfigError(f"Cannot write in {self.folder}: {error}. Branch off with run_dir=DIR.") from None
        try:
            yield
        finally:
            lock.release()

    @classmethod
    def open(cls, folder: Path) -> Self:
        if not (folder / "run.json").is_file():
            problem = "has no run.json" if folder.is_dir() else "does not exist"
            raise ConfigError(f"{folder} {problem}. Name a folder that `unilab train` made, or a checkpoint in one.")
        try:
            record = json.loads((folder / "run.json").read_bytes())
            require_version(folder / "run.json", record, RUN_VERSION)
            config = yaml.safe_load((folder / "config.yaml").read_bytes())
        except (OSError, UnicodeError, json.JSONDecodeError, yaml.YAMLError) as error:
            raise ConfigError(f"The run {folder} is damaged: {error}. Restore it from a copy.") from None
        if not (isinstance(config, dict) and config.keys() >= {"task_class", "task", "env", "algo"}):
            raise ConfigError(f"{folder / 'config.yaml'} is cut off or is not a run's config. Restore it from a copy.")
        return cls(folder, config, record)

    def load_model(self) -> mujoco.MjModel:
        try:
            return load_model(lambda name: (self.folder / name).read_bytes(), self.record["versions"]["mujoco"])
        except (OSError, EOFError, ValueError, zlib.error) as error:
            raise ConfigError(
                f"Cannot read the run's model in {self.folder}: {error}. Restore it from a copy."
            ) from None

    def checkpoints(self) -> dict[int, Path]:
        """By iteration, oldest first."""
        names = [re.fullmatch(r"checkpoint_(\d+)\.pt", path.name) for path in self.folder.iterdir()]
        return dict(sorted((int(name[1]), self.folder / name[0]) for name in names if name))

    def save_checkpoint(self, iteration: int, contents: dict[str, Any], keep: int) -> None:
        """A checkpoint is either whole or absent, and older ones go only once it is there."""
        path = self.folder / f"checkpoint_{iteration:06d}.pt"
        try:
            for abandoned in self.folder.glob("checkpoint_*.partial"):
                abandoned.unlink()
            with replacing(path) as partial, partial.open("wb") as file:
                header = {"version": CHECKPOINT_VERSION, "iteration": iteration, "config": self.config}
                torch.save(header | contents, file)
            for old in list(self.checkpoints().values())[:-keep]:
                old.unlink()
        except (OSError, RuntimeError) as error:
            cause = error.__context__ if isinstance(error.__context__, OSError) else error  # torch buries it
            raise TrainingError(
                f"Cannot write {path}: {cause}. Free some space, then resume={self.folder}: its checkpoints are whole."
            ) from None


def open_run(path: str | os.PathLike[str]) -> Run:
    """The run at `path`, or the one that holds the checkpoint at `path`."""
    path = Path(path).expanduser()
    return Run.open(path.parent if path.is_file() else path)


def open_checkpoint(path: str | os.PathLike[str]) -> tuple[Run, dict[str, Any]]:
    """The run at `path` and its latest checkpoint, or the checkpoint at `path` and its run."""
    run, path = open_run(path), Path(path).expanduser()
    if path.is_dir():
        if not (saved := run.checkpoints()):
            raise ConfigError(f"The run {path} has no checkpoint: it stopped before its first. Train it again.")
        path = saved[max(saved)]
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch does not look at the checksums
                raise zipfile.BadZipFile
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except (OSError, RuntimeError, EOFError, LookupError, ValueError, pickle.UnpicklingError, zipfile.BadZipFile):
        raise ConfigError(f"{path} is damaged or is not a checkpoint. Name another of the run's checkpoints.") from None
    require_version(path, checkpoint, CHECKPOINT_VERSION)
    try:
        return run, upgraded(checkpoint)
    except (LookupError, TypeError, AttributeError):
        raise ConfigError(f"{path} is not a checkpoint of unilab's. Name one that `unilab train` wrote.") from None


def task_settings(task: Task) -> dict[str, Any]:
    names = [field.name for field in dataclasses.fields(task) if field.init]
    return {name: plain(getattr(task, name), f"task.{name}") for name in names}


def observation_shapes(env: TorchEnv) -> dict[str, list[int]]:
    """Of the groups that the policy sees."""
    return {group: list(env.layout.shapes[group]) for group in observation_groups(env.layout, "actor")}


def require_unused(run_dir: str | None) -> None:
    if run_dir and (folder := Path(run_dir).expanduser()).exists() and (folder.is_file() or any(folder.iterdir())):
        raise ConfigError(
            f"run_dir={run_dir} exists and is not empty, and a run never overwrites. "
            "Choose a new folder, or carry on in that one with resume=."
        )


def _new_folder(cfg: TrainCfg) -> Path:
    if cfg.run_dir:
        folder = Path(cfg.run_dir).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        return folder
    task = re.sub(r"[^\w-]", "_", cfg.task_name.rpartition(":")[2])
    name = f"{task}-{time.strftime('%Y%m%d-%H%M%S')}"
    Path("runs").mkdir(exist_ok=True)
    for attempt in itertools.count(1):
        folder = Path("runs", name if attempt == 1 else f"{name}-{attempt}")
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        break
    return folder


def _versions() -> dict[str, str]:
    installed = {name: package.version for name in _PACKAGES for package in distributions(name=name)}
    return {
        "python": platform.python_version(),
        "unilab": unilab.__version__,
        **installed,
        "mujoco": mujoco.__version__,
    }
