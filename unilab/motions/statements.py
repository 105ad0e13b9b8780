"""What a file states about its frame rate, units and axes: in an NPZ's small arrays, or above a CSV's numbers."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from unilab.errors import ConfigError
from unilab.motions.column_names import words
from unilab.motions.recording import MAX_FPS, Recording, require_short
from unilab.motions.skeleton import Skeleton

_KEYS = {
    "fps": r"(mocap|motion)?(fps|framerate|framespersecond|frequency|freq|samplerate|samplingrate|rate|hz)(hz)?",
    "dt": r"dt|timestep|frametime|frameduration",
    "quat_order": r"(quat|quaternion|rot|rotation)s?(order|format|convention|layout)?",
    "units": r"(length|position|pos|distance|angle|angular|joint)?units?",
    "up_axis": r"up(axis)?",
}
_METRES = {"m|met(er|re)s?": 1.0, "cm|centimet(er|re)s?": 0.01, "mm|millimet(er|re)s?": 0.001}
_METRES |= {"inch(es)?": 0.0254, "ft|feet": 0.3048}
_RADIANS = {"rad(ian)?s?": 1.0, "deg(ree)?s?": math.pi / 180}
_SECONDS = {"s|sec(ond)?s?": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
_UNIT = "|".join([*_METRES, *_RADIANS, *_SECONDS])
_UNIT_AT_THE_END = re.compile(rf"(.*?)(?:^|[\s_/(\[]+)({_UNIT}|-)[)\]]?", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?\d*[.,]?\d+(e[-+]?\d+)?")

Statements = list[tuple[str, str]]
"""Pairs of a topic and what the file says of it."""


def topic_of(key: str) -> str | None:
    return next((topic for topic, pattern in _KEYS.items() if re.fullmatch(pattern, "".join(words(key)))), None)


def without_unit(label: str) -> tuple[str, str]:
    """`knee (deg)` gives "knee" and "deg"."""
    found = _UNIT_AT_THE_END.fullmatch(label.replace("°", " deg"))
    return (found[1], found[2].lower()) if found else (label, "")


def rate_of_times(path: Path, name: str, times: np.ndarray, unit: str = "") -> float:
    times = times * (_factor(_SECONDS, [unit]) or 1.0)
    require_even_steps(path, name, times)
    seconds = float(times[-1] - times[0])
    if (rate := (len(times) - 1) / seconds) < 2:
        raise ConfigError(f"In {path}, {name} goes up by {1 / rate:.4g} in each frame. Give it in seconds.")
    return round(rate) if abs(round(rate) - rate) * seconds < 0.1 else rate  # the times were rounded


def require_even_steps(path: Path, name: str, values: np.ndarray) -> None:
    for frame in np.flatnonzero(~np.isfinite(values))[:1]:
        raise ConfigError(f"In {path}, {name} has {values[frame]} in frame {frame}. Fix that frame.")
    even, step = np.linspace(values[0], values[-1], len(values), retstep=True)
    if not (np.abs(values - even) < 0.45 * step).all():
        frame = int(np.argmax(np.abs(np.diff(values) - step)))
        raise ConfigError(
            f"In {path}, {name} does not go up in even steps: after frame {frame}, it goes from {values[frame]:g} to "
            f"{values[frame + 1]:g}. Resample the motion to one frame rate."
        )


def frame_rate(path: Path, given: float | None, statements: Statements, frames: int) -> float:
    """The one that the file states, or else the one that is `given`."""
    rates = [_rate(path, topic, text) for topic, text in statements if topic in ("fps", "dt")]
    if not rates and given is None:
        advice = "Give the one at which it was recorded, such as task.motion_fps=30 or task.motion_fps=60."
        raise ConfigError(f"{path} does not state its frame rate. {advice}")
    own = rates[0] if rates else given
    assert own
    for other in rates:
        if not math.isclose(other, own, rel_tol=5e-3):
            raise ConfigError(f"{path} states both {own:g} and {other:g} frames a second. Remove the wrong one.")
    require_short(path, frames, own)
    return own


def _rate(path: Path, topic: str, text: str) -> float:
    number = _NUMBER.match(text)
    value = float(number[0].replace(",", ".")) if number else 0.0
    if number and value and topic == "dt":
        value = 1 / (value * (_factor(_SECONDS, words(text[number.end() :])) or 1.0))
    if not 0 < value <= MAX_FPS:
        raise ConfigError(
            f"{path} has {topic}={text[:40]}. Give one number, for over 0 and up to {MAX_FPS} frames a second."
        )
    return value


def follow_axes(recording: Recording, statements: Statements) -> None:
    for topic, text in statements:
        said = "".join(words(text))
        if topic == "up_axis" and said in ("x", "y"):
            raise ConfigError(f"{recording.path} states that {said} is up. Export it with z up.")
        if topic == "quat_order" and re.search("wxyz|(scalar|real|w)first", said):
            recording.state_quat_order("wxyz")
        elif topic == "quat_order" and re.search("xyzw|(scalar|real|w)last", said):
            recording.state_quat_order("xyzw")


def follow_units(recording: Recording, statements: Statements, robot: Skeleton, units: Sequence[str] = ()) -> float:
    """Convert to metres and radians. `units` has each column's own, or "". Returns the file's unit of length, in m."""
    general = [word for topic, text in statements if topic == "units" for word in words(text)]
    factors = np.ones(len(robot.standing))
    for columns, table in (([0, 1, 2, *robot.slides], _METRES), (robot.hinges.tolist(), _RADIANS)):
        for column in columns:
            factors[column] = _factor(table, [*units[column : column + 1], *general]) or 1.0
    if (factors != 1).any():
        recording.frames *= factors
        recording.changes.append("it was converted to metres and radians, from the units that the file states")
    return float(factors[0])


def _factor(table: dict[str, float], units: Sequence[str]) -> float | None:
    return next((factor for unit in units for pattern, factor in table.items() if re.fullmatch(pattern, unit)), None)
