"""Reads a motion's file: a CSV, mjlab's or BeyondMimic's NPZ, or an array of `qpos`. See docs/motion-tracking.md."""

import csv
import dataclasses
import itertools
import math
import re
import zipfile
import zlib
from array import array
from pathlib import Path
from typing import Literal

import numpy as np

from unilab.errors import ConfigError
from unilab.robots.motions.joint_order import joint_order
from unilab.robots.motions.skeleton import Skeleton

MAX_SECONDS, MAX_FPS, MAX_MEGABYTES = 600, 1000, 256
QuatOrder = Literal["xyzw", "wxyz"]
_NPZ_KEYS = ("joint_pos", "body_pos_w", "body_quat_w")
_COMMENT = re.compile(r"#(?![A-Z/0]+[!?]$|N/A$)")  # and not a spreadsheet's error, such as #DIV/0!


@dataclasses.dataclass
class Recording:
    """A file's numbers, with the joints in the model's order."""

    path: Path
    frames: np.ndarray
    fps: float
    quat_order: QuatOrder
    """As its format has it."""
    lines: list[int] | None = None
    """Of a CSV: each frame's row."""
    changes: list[str] = dataclasses.field(default_factory=list)

    def where(self, frame: int) -> str:
        return f"{self.path}, row {self.lines[frame]}" if self.lines else f"{self.path}, frame {frame}"


def read_recording(path: Path, fps: float | None, robot: Skeleton) -> Recording:
    readers = {".csv": _read_csv, ".txt": _read_csv, ".tsv": _read_csv, ".npz": _read_npz, ".npy": _read_npy}
    if not path.is_file():
        raise ConfigError(f"The motion file {path} does not exist. Set task.motion to a .csv, .npz or .npy file.")
    if path.suffix.lower() not in readers:
        raise ConfigError(f"{path} is not a .csv, .npz or .npy file. Save the motion as one of those.")
    _require_small(path, path.stat().st_size)
    try:
        recording = readers[path.suffix.lower()](path, fps, robot)
    except ConfigError:
        raise
    except UnicodeError:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as CSV in UTF-8.") from None
    except (OSError, ValueError, EOFError, MemoryError, csv.Error, zipfile.BadZipFile, zlib.error) as error:
        raise ConfigError(f"Cannot read the motion {path}: {error}. Save it again, as plain numbers.") from None
    if len(recording.frames) < 2:
        raise ConfigError(f"{path} has too few frames of numbers: {len(recording.frames)}. A motion needs at least 2.")
    return recording


def _read_csv(path: Path, fps: float | None, robot: Skeleton) -> Recording:
    fps, width = _frame_rate(path, fps), len(robot.standing)
    numbers, lines, headers = array("d"), list[int](), list[list[str]]()
    with path.open(encoding="utf-8-sig") as file:
        sample = "".join(x for x in itertools.islice(file, 50) if not x.startswith("#"))
        separator = next((x for x in ";\t" if sample.count(x) >= 6), "," if "," in sample else " ")
        file.seek(0)
        for cells in (reader := csv.reader(file, delimiter=separator, skipinitialspace=True)):
            cells = [cell.strip() for cell in cells]
            while cells and not cells[-1]:
                cells.pop()
            values = [_number(cell) for cell in cells]
            if not lines and cells and (values.count(None) > len(cells) / 2 or values == list(range(len(cells)))):
                headers.append(cells[cells[0] == "#" :])  # pandas numbers the columns of a bare array
            elif cells and not _COMMENT.match(cells[0]):
                _require_width(f"{path}, row {reader.line_num}", len(cells), robot)
                if None in values:
                    column = values.index(None)
                    problem = f"column {column + 1} has {cells[column][:40]!r}, which is not a number"
                    raise ConfigError(f"{path}, row {reader.line_num}: {problem}. Fix or remove that row.")
                numbers.extend(x for x in values if x is not None)
                lines.append(reader.line_num)
                _require_short(path, len(lines), fps)
    recording = Recording(path, np.array(numbers).reshape(-1, width), fps, "xyzw", lines)
    headers = [header for header in headers if len(header) >= width]
    if any([cell[-1:].lower() for cell in header[3:7]] == list("wxyz") for header in headers):
        recording.quat_order = "wxyz"
    for header in headers:
        if _follow_names(recording, header[7 - width :], robot):
            break
    return recording


def _number(cell: str) -> float | None:
    try:
        return float(cell.replace(",", "."))  # a comma within a cell is a decimal one
    except ValueError:
        return None


def _follow_names(recording: Recording, names: list[str], robot: Skeleton) -> bool:
    """Reorder the joints if `names`, one for each column, ask for it. A name may have a prefix or a suffix."""
    own = [name.lower().removesuffix("_joint") for name in robot.names]
    meant = [max((x for x in own if x in name.lower()), key=len, default=None) for name in names]
    if len(names) != len(own) or len(own) != recording.frames.shape[1] - 7:
        return False
    if not (misplaced := [(i, name) for i, name in enumerate(meant) if name not in (None, own[i])]):
        return False
    if missing := [full for name, full in zip(own, robot.names, strict=True) if name not in meant]:
        index = misplaced[0][0]
        raise ConfigError(
            f"{recording.path} has {names[index]!r} in column {index + 8}, where the model has {robot.names[index]}, "
            f"and cannot be reordered, since it names no {missing[0]}. Give the joints the model's names."
        )
    recording.frames[:, 7:] = recording.frames[:, [7 + meant.index(name) for name in own]]
    recording.changes.append("the joints were put in the model's order, by their names in the file")
    return True


def _read_npy(path: Path, fps: float | None, robot: Skeleton) -> Recording:
    return _from_qpos(path, np.lib.format.open_memmap(path, "r"), _frame_rate(path, fps), robot)


def _read_npz(path: Path, fps: float | None, robot: Skeleton) -> Recording:
    with zipfile.ZipFile(path) as archive:
        _require_small(path, sum(x.file_size for x in archive.infolist() if x.filename[:-4] in ("qpos", *_NPZ_KEYS)))
    with np.load(path, allow_pickle=False) as arrays:
        fps = _frame_rate(path, fps, arrays.get("fps"))
        if not arrays.keys() >= {*_NPZ_KEYS}:
            if "qpos" not in arrays:
                raise ConfigError(
                    f"{path} has the arrays {list(arrays)}. It needs 'qpos', or all of {list(_NPZ_KEYS)}."
                )
            recording = _from_qpos(path, arrays["qpos"], fps, robot)
            names = np.ravel(arrays.get("joint_names", [])).astype(str).tolist()
            _follow_names(recording, names[-len(robot.names) :], robot)
            return recording
        joints, positions, quats = (arrays[key].astype(float) for key in _NPZ_KEYS)
    bodies = (*joints.shape[:1], *positions.shape[1:2])
    if joints.ndim != 2 or (positions.shape, quats.shape) != ((*bodies, 3), (*bodies, 4)) or not positions.size:
        shapes = ", ".join(f"{key} {x.shape}" for key, x in zip(_NPZ_KEYS, (joints, positions, quats), strict=True))
        raise ConfigError(f"{path} has {shapes}. They must be (frames, joints), (frames, bodies, 3) and (..., 4).")
    return _from_bodies(_from_qpos(path, np.c_[positions[:, 0], quats[:, 0], joints], fps, robot), positions, robot)


def _from_bodies(recording: Recording, positions: np.ndarray, robot: Skeleton) -> Recording:
    if np.isfinite(recording.frames).all():  # which is otherwise reported later, with its frame
        order, name = joint_order(recording.path, recording.frames, positions, robot)
        recording.frames[:, 7:] = recording.frames[:, 7 + order]
        recording.changes += [f"the joints were in {name}, and were put in the model's"] if name else []
    return recording


def _from_qpos(path: Path, qpos: np.ndarray, fps: float, robot: Skeleton) -> Recording:
    if qpos.ndim != 2 or qpos.dtype.kind not in "fiu":
        raise ConfigError(f"{path} holds {qpos.dtype} of shape {qpos.shape}. It needs numbers, a row for each frame.")
    _require_width(f"{path}, frame 0", qpos.shape[1], robot)
    _require_short(path, len(qpos), fps)
    return Recording(path, np.array(qpos, float), fps, "wxyz")


def _frame_rate(path: Path, given: float | None, stated: np.ndarray | None = None) -> float:
    if stated is None:
        if given is None:
            advice = "Give the one at which it was recorded, such as task.motion_fps=30 or task.motion_fps=60."
            raise ConfigError(f"{path} does not state its frame rate. {advice}")
        return given
    if stated.size != 1 or not 0 < (own := float(stated.item())) <= MAX_FPS:
        raise ConfigError(f"{path} has an fps of {stated.ravel()[:3]}. Give one number, over 0 and up to {MAX_FPS}.")
    if given is not None and not math.isclose(given, own, rel_tol=1e-3):
        raise ConfigError(f"{path} states {own:g} frames a second, but task.motion_fps={given:g}. Drop that setting.")
    return own


def _require_width(where: str, count: int, robot: Skeleton) -> None:
    if count != (width := len(robot.standing)):
        raise ConfigError(
            f"{where} has {count} columns, and this robot needs {width}: the base's position (3) and quaternion (4), "
            f"then {width - 7} for the joints from {robot.names[0]} to {robot.names[-1]}. Fix the file, or set "
            "task.robot to the robot that it was made for."
        )


def _require_short(path: Path, frames: int, fps: float) -> None:
    if (frames - 1) / fps > MAX_SECONDS:
        raise ConfigError(
            f"At {fps:g} frames a second, {path} is longer than the limit of {MAX_SECONDS} s. Cut it into parts."
        )


def _require_small(path: Path, size: int) -> None:
    if size > MAX_MEGABYTES * 1e6:
        raise ConfigError(f"{path} holds {size / 1e6:,.0f} MB, over the limit of {MAX_MEGABYTES}. Cut it into parts.")
