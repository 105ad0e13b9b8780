"""Reads a real robot's logs: CSV files with the columns `time`, `JOINT.target` and `JOINT.position`."""

import csv
import math
from array import array
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from unilab.errors import ConfigError, suggest

MAX_BYTES = 200 * 2**20
"""Of all the logs together."""
_MAX_PERIOD, _MIN_SECONDS = 0.25, 2.0
_KINDS = ("target", "position")


class Log(NamedTuple):
    path: Path
    joints: list[str]
    time: np.ndarray
    """From zero, in s."""
    targets: np.ndarray
    """(rows, joints). Each holds from its time until the next."""
    positions: np.ndarray
    """NaN where a reading is missing."""


def read_logs(source: Path, ranges: Mapping[str, tuple[float, float]]) -> list[Log]:
    """Of a file or a folder. `ranges` has the robot's joints, in the order that the logs' will have."""
    paths = (
        sorted(x for x in source.iterdir() if x.suffix.lower() == ".csv" and x.name[0] != ".")
        if source.is_dir()
        else [source]
    )
    if not (paths and all(x.is_file() for x in paths)):
        raise ConfigError(f"log={source} is neither a file nor a folder with .csv files. Check the path.")
    if (size := sum(x.stat().st_size for x in paths)) > MAX_BYTES:
        raise ConfigError(f"log={source} has {size >> 20} MiB, and the limit is {MAX_BYTES >> 20}. A few minutes do.")
    logs = [_read(path, ranges) for path in paths]
    for log in (x for x in logs if x.joints != logs[0].joints):
        odd = sorted(set(log.joints) ^ set(logs[0].joints))[0]
        raise ConfigError(f"Only one of {logs[0].path} and {log.path} has {odd}. Log the same joints in every file.")
    return logs


def _read(path: Path, ranges: Mapping[str, tuple[float, float]]) -> Log:
    try:
        lines = path.read_text("utf-8-sig").splitlines()
        # A header may be a comment, as numpy.savetxt writes it.
        first = next((i for i, x in enumerate(lines) if ".target" in x.lower() or ".position" in x.lower()), None)
        if first is None:
            raise ConfigError(f"{path} has no header with time, JOINT.target and JOINT.position. Add one.")
        separator = max(",;\t", key=lines[first].count) if set(",;\t") & set(lines[first]) else " "
        lines[first] = lines[first].lstrip("# ")
        header, *rows = csv.reader(lines[first:], delimiter=separator, skipinitialspace=True)
    except (UnicodeDecodeError, csv.Error):
        raise ConfigError(f"{path} is not text in UTF-8. Save it as a CSV in UTF-8.") from None
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None
    joints, columns = _columns(path, [x.strip() for x in header], ranges)
    rows_at = [(i, x) for i, x in enumerate(rows, first + 2) if "".join(x).strip() and not x[0].startswith("# ")]
    if rows_at and len(rows_at[-1][1]) < len(rows_at[0][1]):  # the logger was stopped in the middle of a line
        rows_at.pop()
    numbers = array("d")
    for number, row in rows_at:
        if len(row) <= max(columns) or any(x.strip() for x in row[len(header) :]):
            raise ConfigError(f"{path}, row {number} has {len(row)} columns, not {len(header)}. Fix or remove it.")
        try:
            numbers.extend(float(row[x].replace(",", ".").strip() or "nan") for x in columns)
        except ValueError as error:
            raise ConfigError(f"{path}, row {number}: {str(error)[:80]}. Fix or remove that row.") from None
    table = np.array(numbers).reshape(-1, len(columns))
    table[~np.isfinite(table)] = math.nan
    time, (targets, positions) = table[:, 0], np.split(table[:, 1:], 2, axis=1)
    _require_seconds(path, time, [number for number, _ in rows_at])
    for index, joint in enumerate(joints):
        for kind, values in zip(_KINDS, (targets[:, index], positions[:, index]), strict=True):
            _require_radians(f"{path}: {joint}.{kind}", values, ranges[joint])
        given = np.flatnonzero(~np.isnan(targets[:, index]))  # an empty target is the one before it
        targets[:, index] = targets[given[(given.searchsorted(np.arange(len(time)), "right") - 1).clip(0)], index]
        _require_following(f"{path}: {joint}", targets[:, index], positions[:, index])
    return Log(path, joints, time - time[0], targets, positions)


def _columns(path: Path, header: list[str], known: Mapping[str, object]) -> tuple[list[str], list[int]]:
    """The joints, and the columns of the time, their targets and their positions."""
    names = [f"{joint}{dot}{kind.lower()}" for joint, dot, kind in (x.rpartition(".") for x in header)]
    logged = {joint for joint, _, kind in (x.rpartition(".") for x in names) if kind == "target"}
    for joint in sorted(logged - known.keys()):
        raise ConfigError(f"{path} has {joint}.target, and the robot drives no such joint. {suggest(joint, known)}")
    joints = [x for x in known if x in logged]
    wanted = ["time", *(f"{joint}.{kind}" for kind in _KINDS for joint in joints or ["JOINT"])]
    for name in (x for x in wanted if names.count(x) != 1):
        raise ConfigError(f"{path} needs one column {name!r}, and has {names.count(name)}. {suggest(name, names)}")
    return joints, [names.index(x) for x in wanted]


def _require_seconds(path: Path, time: np.ndarray, rows: list[int]) -> None:
    steps = np.diff(time, prepend=time[:1])
    for row in np.flatnonzero(np.isnan(time)):
        raise ConfigError(f"{path}, row {rows[row]} has no time. Fix or remove that row.")
    for row in np.flatnonzero(steps < 0):
        raise ConfigError(f"{path}, row {rows[row]}: the time goes back. Give each recording its own file.")
    if len(time) > 1 and (period := (time[-1] - time[0]) / (len(time) - 1)) > _MAX_PERIOD:
        raise ConfigError(f"The rows of {path} are {period:.3g} apart. Give the time in seconds, at 4 Hz or more.")
    if len(time) < 2 or time[-1] - time[0] < _MIN_SECONDS:
        raise ConfigError(f"{path} has {len(time)} rows, and lasts under {_MIN_SECONDS:g} s. Log for longer.")


def _require_radians(what: str, values: np.ndarray, limits: tuple[float, float]) -> None:
    if np.isnan(values).all():
        raise ConfigError(f"{what} is empty. Remove that joint's columns.")
    low, high = limits
    if (np.abs(values - (low + high) / 2) > high - low + 1).mean() > 0.02:
        span = f"{np.nanmin(values):.3g} to {np.nanmax(values):.3g}"
        raise ConfigError(f"{what} goes from {span}, and the joint from {low:.3g} to {high:.3g}. Give it in radians.")


def _require_following(what: str, targets: np.ndarray, positions: np.ndarray) -> None:
    """On the whole, a servo moves towards its target."""
    targets, positions = targets[~np.isnan(positions)], positions[~np.isnan(positions)]
    moves, errors = np.diff(positions), targets[1:] - (positions[1:] + positions[:-1]) / 2
    if np.ptp(targets) and errors @ moves < -0.1 * np.linalg.norm(errors) * np.linalg.norm(moves):
        raise ConfigError(f"{what} moves away from its target. Check the signs, and that the columns are not swapped.")
