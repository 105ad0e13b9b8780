"""A dump: one env's last steps before a fault, with its model. docs/debugging-nans.md gives the format."""

import dataclasses
import json
import zipfile
import zlib
from pathlib import Path
from typing import Annotated, Any, Self

import mujoco
import numpy as np
from pydantic import Field, TypeAdapter

from unilab.backends.base import WRITABLE_FIELDS
from unilab.common.files import replacing, require_version
from unilab.common.mjmodel import model_field
from unilab.config.env import Positive
from unilab.env.model_files import load_model
from unilab.env.scene import Scene
from unilab.errors import ConfigError

DUMP_VERSION = 1
MAX_DUMP_BYTES = 2**31


@dataclasses.dataclass
class Fault:
    env: int
    step: int
    source: str
    term: str | None
    backend: str
    substeps: Annotated[int, Field(ge=1, le=100_000)]
    """That follow each row."""


@dataclasses.dataclass
class _Header:
    version: int
    mujoco: str
    sim_dt: Positive
    fault: Fault


def save_dump(
    path: Path, scene: Scene, fault: Fault, rows: dict[str, np.ndarray], params: dict[str, np.ndarray]
) -> None:
    header = _Header(DUMP_VERSION, mujoco.__version__, scene.model.opt.timestep, fault)
    files = {"header.json": TypeAdapter(_Header).dump_json(header), **scene.files}
    arrays: dict[str, Any] = {name: np.frombuffer(contents, np.uint8) for name, contents in files.items()}
    arrays |= {f"rows/{name}": x for name, x in rows.items()} | {f"params/{name}": x for name, x in params.items()}
    with replacing(path) as partial, partial.open("wb") as file:
        np.savez(file, **arrays)


@dataclasses.dataclass
class Dump:
    model: mujoco.MjModel
    """With the env's randomised values."""
    fault: Fault
    rows: dict[str, np.ndarray]
    """`step`, `time`, `ctrl` and each writable field, as physics was handed them, oldest first."""

    @classmethod
    def open(cls, path: Path) -> Self:
        if not path.is_file():
            problem = "is a folder" if path.is_dir() else "does not exist"
            raise ConfigError(f"The dump {path} {problem}. Name the .npz file that an error or a warning gave.")
        try:
            with zipfile.ZipFile(path) as archive:
                if (size := sum(entry.file_size for entry in archive.infolist())) > MAX_DUMP_BYTES:
                    raise ConfigError(f"{path} unpacks to {size:,} bytes, and a dump to at most 2 GiB. Name another.")
            with np.load(path, allow_pickle=False) as arrays:
                header = json.loads(arrays["header.json"].tobytes())
                require_version(path, header, DUMP_VERSION)
                return cls._from(TypeAdapter(_Header).validate_python(header), dict(arrays))
        except ConfigError:
            raise
        except (OSError, EOFError, LookupError, ValueError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
            cause = str(error).partition("\n")[0]
            raise ConfigError(f"{path} is cut off, damaged or not a dump ({cause}). Copy it again.") from None

    @classmethod
    def _from(cls, header: _Header, arrays: dict[str, np.ndarray]) -> Self:
        model = load_model(lambda name: arrays[name].tobytes(), header.mujoco)
        model.opt.timestep = header.sim_dt
        for key in [key for key in arrays if key.startswith("params/")]:
            name, values = key.removeprefix("params/"), arrays[key]
            if isinstance(own := model_field(model, name), float):
                setattr(model.opt, name.removeprefix("opt."), values.item())
            else:  # what was not randomised keeps its precision
                changed = np.flatnonzero(own.flat[: values.size].astype(np.float32) != values)
                own.flat[changed] = values[changed]
        rows, rest = {"step": arrays["rows/step"]}, mujoco.MjData(model)
        if missing := {"rows/qpos", "rows/qvel", "rows/ctrl"} - arrays.keys():
            raise ValueError(f"it lacks {min(missing)}")
        for name in ("time", "ctrl", *WRITABLE_FIELDS):
            nominal = getattr(rest, name)
            shape = (len(rows["step"]), *np.shape(nominal))
            rows[name] = arrays.get(f"rows/{name}", np.full(shape, nominal)).reshape(shape)
        return cls(model, header.fault, rows)
