"""Reads a motion from a CSV: a row for each frame, under any number of rows that describe it."""

import csv
import itertools
import re
from array import array
from pathlib import Path
from typing import cast

import numpy as np

from unilab.errors import ConfigError
from unilab.motions import statements as stated
from unilab.motions.column_names import follow_names, joints_meant, names_by_column, words
from unilab.motions.recording import (
    MAX_FPS,
    MAX_SECONDS,
    QuatOrder,
    Recording,
    numbered_columns,
    require_frames,
    require_width,
)
from unilab.motions.skeleton import Skeleton

_COMMENT = re.compile(r"#(?![A-Z/0]+[!?]$|N/A$)")  # and not a spreadsheet's error, such as #DIV/0!
_TIME = re.compile(r"t|time(stamp)?s?")
_COUNTER = re.compile(r"(frame|index|step)(id|no|number|idx|index)?|unnamed0|")  # pandas gives its index no name
_CLAUSE_BREAK = re.compile(r"[,;\t|#(]")
_RATE = re.compile(r"(?:.*(?:\bat|@) ?)?(\d+(?:\.\d+)?) ?(?:fps|frames (?:a|per) second)", re.IGNORECASE)
_MAX_HEADER_ROWS = 1000


def read_csv(path: Path, fps: float | None, quat_order: QuatOrder | None, robot: Skeleton) -> Recording:
    separator = _separator(path)
    header, frames, lines = _read_rows(path, separator)
    count = frames.shape[1]
    names, units = _labels(path, header, count, robot)
    statements, clocks = _statements(header, separator), _clock_columns(names, robot)
    require_width(f"{path}, row {lines[0]}{' (without its time or frame)' * bool(clocks)}", count - len(clocks), robot)
    for column in clocks:
        name = f"column {column + 1}"
        if _TIME.fullmatch("".join(words(names[column]))):
            statements.append(("fps", str(stated.rate_of_times(path, name, frames[:, column], units[column]))))
        else:
            stated.require_even_steps(path, name, frames[:, column])
    fps, origins = stated.frame_rate(path, fps, statements, len(frames)), numbered_columns(count)
    recording = Recording(path, frames, fps, "xyzw", origins, lines)
    recording.take(kept := [column for column in range(count) if column not in clocks])
    stated.follow_axes(recording, statements)
    follow_names(recording, [names[column] for column in kept], robot)
    stated.follow_units(recording, statements, robot, [units[origins.index(x)] for x in recording.origins])
    recording.give_quat_order(quat_order)
    return recording


def _separator(path: Path) -> str:
    with path.open(encoding="utf-8-sig") as file:
        sample = "".join(itertools.islice((x for x in file if not x.startswith("#")), 50))
    return next((x for x in ";\t|," if sample.count(x) >= 6), " ")


def _read_rows(path: Path, separator: str) -> tuple[list[list[str]], np.ndarray, list[int]]:
    """The cells above the numbers, the numbers, and the row of each frame."""
    numbers, lines, header, width = array("d"), list[int](), list[list[str]](), 0
    with path.open(encoding="utf-8-sig") as file:
        for cells in (reader := csv.reader(file, delimiter=separator, skipinitialspace=True)):
            cells = list(map(str.strip, cells))
            while cells and not cells[-1]:
                cells.pop()
            values = _numbers(cells)
            is_comment = not cells or bool(_COMMENT.match(cells[0]))
            if not lines and cells and (is_comment or _is_heading(values)):
                header += [cells[cells[0] == "#" :]] * (len(header) < _MAX_HEADER_ROWS)
            elif not is_comment:
                where, width = f"{path}, row {reader.line_num}", width or len(cells)
                if len(cells) != width:
                    problem = f"has {len(cells)} columns, and row {lines[0]} has {width}"
                    raise ConfigError(f"{where} {problem}. Fix or remove the one that is wrong.")
                if None in values:
                    column = values.index(None)
                    problem = f"column {column + 1} has {cells[column][:40]!r}, which is not a number"
                    raise ConfigError(f"{where}: {problem}. Fix or remove that row.")
                numbers.fromlist(cast(list[float], values))
                lines.append(reader.line_num)
                if len(lines) > MAX_SECONDS * MAX_FPS + 1:
                    raise ConfigError(f"{path} is longer than the limit of {MAX_SECONDS} s. Cut it into parts.")
    require_frames(path, len(lines))
    return header, np.array(numbers).reshape(-1, width), lines


def _is_heading(values: list[float | None]) -> bool:
    counting = list(range(len(values)))  # pandas numbers the columns of a bare array
    is_pair = values[0] is None and len(values) < 7
    return is_pair or values.count(None) > len(values) / 2 or values in (counting, [None, *counting[:-1]])


def _numbers(cells: list[str]) -> list[float | None]:
    try:
        return list(map(float, cells))  # as most rows are, and several times faster
    except ValueError:
        return [_number(cell) for cell in cells]


def _number(cell: str) -> float | None:
    try:
        return float(cell.replace(",", "."))  # a comma within a cell is a decimal one
    except ValueError:
        return None


def _labels(path: Path, header: list[list[str]], count: int, robot: Skeleton) -> tuple[list[str], list[str]]:
    """The name and the unit of each of `count` columns, or ""."""
    names, units, best, joints = [""] * count, [""] * count, -1, len(robot.names)
    for cells in header:
        if len(cells) < joints:  # a comment may list names with another separator
            cells = [x for x in re.split(r"[\s,;]+", " ".join(cells).rpartition(":")[2]) if x.strip("#")]
            if len(cells) < joints or len(set(joints_meant(cells, robot))) <= joints / 2:
                continue
        labels, own_units = map(list, zip(*map(stated.without_unit, cells), strict=True))
        labels = [cell if cell in robot.names else x for cell, x in zip(cells, labels, strict=True)]
        matches = len(set(joints_meant(labels, robot)) - {None})
        if len(labels) == count:
            units = [new or old for new, old in zip(own_units, units, strict=True)]
        is_names = matches > 1 or (len(set(labels)) > joints / 2 and len(labels) in (count, joints))
        if is_names and matches > best:
            if len(labels) not in (count, joints, len(robot.standing) - 7):
                raise ConfigError(
                    f"The header of {path} has {len(labels)} names, and its rows have {count} columns. Give each "
                    "column one name."
                )
            if len(labels) != count:
                labels = names_by_column(labels, f"The header of {path}", robot)
                units = [""] * (count - len(own_units)) + own_units if any(own_units) else units
            names, best = [""] * (count - len(labels)) + labels[-count:], matches
    return names, units


def _clock_columns(names: list[str], robot: Skeleton) -> list[int]:
    """Those that hold the time or the frame's number, and so are no part of the pose."""
    if not any(names):
        return []
    keys = ["".join(words(name)) for name in names]
    unnamed_first = not keys[0] and len(names) > len(robot.standing)
    return [i for i, key in enumerate(keys) if (key or (not i and unnamed_first)) and _is_clock(key)]


def _is_clock(key: str) -> bool:
    return bool(_TIME.fullmatch(key) or _COUNTER.fullmatch(key))


def _statements(header: list[list[str]], separator: str) -> stated.Statements:
    """From clauses such as `# fps: 30, units: mm`, `Frame rate,30` and `at 30 fps`, but not `source fps: 120`."""
    found, rates = [], set[str]()
    for cells in header:
        text = separator.join(cells)
        parts = re.split(r"\s*[:=]\s*", text)
        if len(parts) == 1 and len(cells) < 7:
            parts = [cells[0], " ".join(cells[1:])] if cells[1:] and separator != " " else text.rsplit(" ", 1)
        for index, (before, value) in enumerate(itertools.pairwise(parts)):
            clauses = _CLAUSE_BREAK.split(before)
            key = clauses[-1].partition(" ")[2] if index and len(clauses) == 1 else clauses[-1]  # less the last value
            if (topic := stated.topic_of(key)) and (topic not in ("fps", "dt") or value[:1].isdigit()):
                found.append((topic, value))
        rates |= {x[1] for clause in _CLAUSE_BREAK.split(text) if (x := _RATE.fullmatch(clause.strip(" .)")))}
    has_rate = any(topic in ("fps", "dt") for topic, _ in found)
    return found + [("fps", rate) for rate in sorted(rates) if not has_rate]
