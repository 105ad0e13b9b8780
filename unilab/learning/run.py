"""A run folder: all that is needed to load a policy, and no pickled code. docs/training.md gives its format."""

import dataclasses
import gzip
import itertools
import json
import logging
import os
import pickle
import platform
import re
import shutil
import time
from importlib.metadata import distributions
from pathlib import Path
from typing import Any, Self

import mujoco
import numpy as np
import torch
import yaml

import unilab
from unilab.env.torch_env import TorchEnv
from unilab.errors import ConfigError, TrainingError
from unilab.learning.config import TrainCfg
from unilab.settings import plain
from unilab.tasks.registry import task_file

log = logging.getLogger(__name__)

RUN_VERSION = 1
CHECKPOINT_VERSION = 1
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
        source = task_file(cfg.task_class)
        task_class = f"{source.resolve()}:{cfg.task_class.rpartition(':')[2]}" if source else cfg.task_class
        names = [field.name for field in dataclasses.fields(env.task) if field.init]
        settings = {name: plain(getattr(env.task, name), f"task.{name}") for name in names}
        config = plain(vars(cfg) | {"task_class": task_class, "task": settings, "env": env.cfg}, "the config")
        record = {
            "version": RUN_VERSION,
            "versions": _versions(),
            "observations": env._program.observations.layout,
            "num_actions": env.num_actions,
            "dt": env.dt,
            "needs_build": env._scene.task_depends_on_build,
        }
        try:
            folder = _new_folder(cfg)
            config["run_dir"] = str(folder)
            (folder / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False, allow_unicode=True), "utf-8")
            _save_model(env, folder)
            if source:
                shutil.copyfile(source, folder / "task.py")
            (folder / "run.json").write_text(json.dumps(record, indent=2) + "\n", "utf-8")
        except OSError as error:
            raise ConfigError(f"Cannot write the run: {error}. Choose another folder with run_dir=DIR.") from None
        return cls(folder, config, record)

    @classmethod
    def open(cls, folder: Path) -> Self:
        if not (folder / "run.json").is_file():
            problem = "has no run.json" if folder.is_dir() else "does not exist"
            raise ConfigError(f"{folder} {problem}. Name a folder that `unilab train` made, or a checkpoint in one.")
        try:
            record = json.loads((folder / "run.json").read_bytes())
            _require_version(folder / "run.json", record, RUN_VERSION)
            config = yaml.safe_load((folder / "config.yaml").read_bytes())
        except (OSError, UnicodeError, json.JSONDecodeError, yaml.YAMLError) as error:
            raise ConfigError(f"The run {folder} is damaged: {error}. Restore it from a copy.") from None
        if not (isinstance(config, dict) and config.keys() >= {"task_class", "task", "env", "algo"}):
            raise ConfigError(f"{folder / 'config.yaml'} is cut off or is not a run's config. Restore it from a copy.")
        return cls(folder, config, record)

    def load_model(self) -> mujoco.MjModel:
        """The compiled model, which only the same MuJoCo can read; on another, its source, compiled again."""
        exact = self.record["versions"]["mujoco"] == mujoco.__version__
        path = self.folder / ("model.mjb.gz" if exact else "model.mjz")
        try:
            if exact:
                return mujoco.MjModel.from_binary_path("model.mjb", {"model.mjb": gzip.decompress(path.read_bytes())})
            return mujoco.MjSpec.from_file(str(path)).compile()
        except (OSError, EOFError, ValueError) as error:
            raise ConfigError(f"Cannot read the run's model {path}: {error}. Restore it from a copy.") from None

    def save_checkpoint(self, iteration: int, contents: dict[str, Any]) -> Path:
        """Written under another name first, so that a checkpoint is either whole or absent."""
        path = self.folder / f"checkpoint_{iteration:06d}.pt"
        partial = path.with_suffix(".partial")
        try:
            with partial.open("wb") as file:
                torch.save({"version": CHECKPOINT_VERSION, "iteration": iteration, **contents}, file)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        except (OSError, RuntimeError) as error:
            partial.unlink(missing_ok=True)
            raise TrainingError(
                f"Cannot write {path}: {error}. Free some space; earlier checkpoints are whole."
            ) from None
        return path


def open_checkpoint(path: str | os.PathLike[str]) -> tuple[Run, dict[str, Any]]:
    """The run at `path` and its latest checkpoint, or the checkpoint at `path` and its run."""
    path = Path(path).expanduser()
    run = Run.open(path.parent if path.is_file() else path)
    if path.is_dir():
        saved = [file for file in path.iterdir() if re.fullmatch(r"checkpoint_\d+\.pt", file.name)]
        if not saved:
            raise ConfigError(f"The run {path} has no checkpoint: it stopped before its first. Train it again.")
        path = max(saved, key=lambda file: (len(file.name), file.name))
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except (OSError, RuntimeError, EOFError, KeyError, IndexError, ValueError, pickle.UnpicklingError):
        raise ConfigError(f"{path} is damaged or is not a checkpoint. Name another of the run's checkpoints.") from None
    _require_version(path, checkpoint, CHECKPOINT_VERSION)
    return run, checkpoint


def require_unused(run_dir: str | None) -> None:
    if run_dir and (folder := Path(run_dir).expanduser()).exists() and (folder.is_file() or any(folder.iterdir())):
        raise ConfigError(
            f"run_dir={run_dir} exists and is not empty, and a run never overwrites. Choose a new folder."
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


def _save_model(env: TorchEnv, folder: Path) -> None:
    model, spec = env.sim.model, env._scene.spec
    assert spec is not None
    compiled = np.empty(mujoco.mj_sizeModel(model), np.uint8)
    mujoco.mj_saveModel(model, buffer=compiled)
    (folder / "model.mjb.gz").write_bytes(gzip.compress(compiled.data, compresslevel=1))
    try:
        spec.encode(str(folder / "model.mjz"), model)
    except (ValueError, mujoco.FatalError) as error:
        log.warning("This run will load on MuJoCo %s only: its MJCF cannot be saved (%s).", mujoco.__version__, error)


def _require_version(path: Path, contents: Any, supported: int) -> None:
    version = contents.get("version") if isinstance(contents, dict) else None
    if not isinstance(version, int):
        raise ConfigError(f"{path} has no format version, so unilab did not write it. Name a run or its checkpoint.")
    if version > supported:
        raise ConfigError(f"{path} has format {version}, and this unilab reads up to {supported}. Upgrade unilab.")


def _versions() -> dict[str, str]:
    installed = {name: package.version for name in _PACKAGES for package in distributions(name=name)}
    return {
        "python": platform.python_version(),
        "unilab": unilab.__version__,
        **installed,
        "mujoco": mujoco.__version__,
    }
