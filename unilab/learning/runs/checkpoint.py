"""A checkpoint: all that is needed to load or resume a run, in one file. docs/training.md gives its format."""

import dataclasses
import json
import math
import os
import pickle
import re
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any, NotRequired, TypedDict

import mujoco
import torch
from torch import Tensor

from unilab.common.files import refusing_long_paths, require_version
from unilab.config.learner_settings import NETWORKS
from unilab.config.validation import Settings
from unilab.env.assets import load_assets
from unilab.env.layout import PlainLayout
from unilab.env.model_files import load_model
from unilab.env.saved_state import EnvState
from unilab.errors import ConfigError
from unilab.migrations.checkpoints import CHECKPOINT_VERSION, migrated

RUN_VERSION = 1

RunPath = str | os.PathLike[str]
"""A run folder, a checkpoint, or what `unilab.train` returned."""
History = list[dict[str, float]]


class RunRecord(TypedDict):
    """With the layout, it is also run.json."""

    id: str
    versions: dict[str, str]
    needs_build: bool
    """The task's `build` sets attributes, so the stored model cannot stand in for it."""
    to_load: NotRequired[str | None]
    """What another process must do first, if the run cannot hold its task's code."""
    stopped_by: NotRequired[str | None]
    """Why training ended here. None if it went on."""
    sweep_key: NotRequired[str | None]
    """A digest of the settings and the code that a sweep started it with."""
    setup_seed: NotRequired[int]
    """Of the global generators while the task is set up. It stays the first `env.seed`."""
    random_scene: NotRequired[bool]
    """The task's `build` draws from its `rng`, so the model depends on the seed."""


class RankState(TypedDict):
    env: EnvState
    learner: dict[str, Any]
    generators: dict[str, Tensor]


@dataclasses.dataclass
class Checkpoint:
    iteration: int
    env_steps: int
    config: Settings
    """Every setting, resolved. Under "inferred" are those that the task filled in, with what they were before."""
    layout: PlainLayout
    run: RunRecord
    files: dict[str, bytes]
    """The model, and the user's code, as ROLE.py for each of its `classes`."""
    history: History
    learner: dict[str, Any]
    ranks: list[RankState]
    path: Path = Path()

    def write(self, file: IO[bytes]) -> None:
        columns = columns_of(self.history)
        rows = [[row.get(name, math.nan) for name in columns] for row in self.history]
        contents = {name: value for name, value in vars(self).items() if name != "path"}
        contents["history"] = {"columns": columns, "rows": torch.tensor(rows, dtype=torch.float64)}
        contents["files"] = {name: torch.frombuffer(bytearray(x), dtype=torch.uint8) for name, x in self.files.items()}
        torch.save({"version": CHECKPOINT_VERSION, **contents}, file)

    @property
    def setup_seed(self) -> int:
        return self.run.get("setup_seed", int(self.config["env"]["seed"]))

    def classes(self) -> dict[str, tuple[str, bytes | None]]:
        """The name and the stored code of its "task", and of each class of the user's in `Learner.sources`."""
        algo, teacher = self.config["algo"], self.learner["teacher"]["algo"] if "teacher" in self.learner else {}
        names = {"task": self.config["task_class"], "teacher": teacher.get("actor")}
        for role, settings in {"learner": algo, "teacher_learner": teacher}.items():
            names[role] = settings["name"] if ":" in settings.get("name", "") else None
        names |= {role: algo.get(role) for role in NETWORKS if f"{role}_options" in algo}
        names |= {f"extension_{name.rpartition(':')[2]}": name for name in algo["extensions"]}
        return {role: (name, self.files.get(f"{role}.py")) for role, name in names.items() if name}

    def model(self) -> mujoco.MjModel:
        try:
            model = load_model(self.files.__getitem__, self.run["versions"]["mujoco"])
            load_assets(model, self.path.parent)
            return model
        except (OSError, EOFError, KeyError, ValueError, zlib.error) as error:
            raise ConfigError(
                f"Cannot read the run's model for {self.path}: {error}. Restore it from a copy."
            ) from None


def columns_of(history: History) -> list[str]:
    return list({name: None for row in history for name in row})


def checkpoints_in(folder: Path) -> dict[int, Path]:
    """By iteration, oldest first."""
    names = [re.fullmatch(r"checkpoint_(\d+)\.pt", path.name) for path in folder.iterdir()]
    return dict(sorted((int(name[1]), folder / name[0]) for name in names if name))


def id_of_run(folder: Path) -> str | None:
    """None if its run.json is missing or damaged."""
    try:
        record = json.loads((folder / "run.json").read_bytes())
    except (OSError, ValueError):
        return None
    require_version(folder / "run.json", record, RUN_VERSION)
    return str(record.get("id"))


@refusing_long_paths()
def open_checkpoint(run: RunPath) -> Checkpoint:
    """The checkpoint at that path, or the latest in that folder."""
    if not isinstance(run, str | os.PathLike):
        raise ConfigError(f"A run is a path, or what unilab.train returned, and not {run!r}.")
    path, advice = Path(run).expanduser(), "Name a folder that `unilab train` made, or a checkpoint."
    if not path.exists():
        raise ConfigError(f"{path} does not exist. {advice}")
    if not path.is_dir():
        return _read(path)
    own_id, saved = id_of_run(path), checkpoints_in(path)
    if not saved and (path / "0").is_dir():
        raise ConfigError(
            f"{path} is a sweep's folder. Name a run in it, such as {path / '0'}, or use `unilab compare`."
        )
    if not saved:
        raise ConfigError(f"{path} has no checkpoint. {advice}")
    checkpoint = _read(saved[max(saved)])
    if own_id not in (None, checkpoint.run["id"]):
        raise ConfigError(f"{checkpoint.path} is from another run than {path}. Move it out, or name that file itself.")
    return checkpoint


def _read(path: Path) -> Checkpoint:
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch does not look at the checksums
                raise zipfile.BadZipFile
        contents = torch.load(path, map_location="cpu", weights_only=True)
    except (OSError, RuntimeError, EOFError, LookupError, ValueError, pickle.UnpicklingError, zipfile.BadZipFile):
        raise ConfigError(f"{path} is damaged or is not a checkpoint. Name another of the run's checkpoints.") from None
    require_version(path, contents, CHECKPOINT_VERSION)
    try:
        if (version := contents.pop("version")) > 1:
            columns, rows = contents["history"]["columns"], contents["history"]["rows"].tolist()
            history = [{name: x for name, x in zip(columns, row, strict=True) if not math.isnan(x)} for row in rows]
            contents["history"] = [row | {x: int(row[x]) for x in ("iteration", "env_steps")} for row in history]
            contents["files"] = {name: x.numpy().tobytes() for name, x in contents["files"].items()}
        return Checkpoint(**migrated(contents, version, path.parent), path=path)
    except (LookupError, TypeError, AttributeError):
        raise ConfigError(f"{path} is not a checkpoint of unilab's. Name one that `unilab train` wrote.") from None
