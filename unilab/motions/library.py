"""Many motions at once: reading them for a robot."""

import dataclasses
import os
import re
from collections.abc import Mapping
from typing import NamedTuple

import mujoco
import numpy as np

from unilab.env.scene import compile_model
from unilab.errors import ConfigError
from unilab.motions.files import Files, find_files, in_full, reading
from unilab.motions.motion import Motion
from unilab.motions.recording import MAX_FPS, QuatOrder
from unilab.motions.rollouts import is_rollouts, read_rollouts
from unilab.motions.skeleton import Skeleton
from unilab.robots import anatomy
from unilab.robots.legged.scene import STAND
from unilab.robots.loading import read_robot
from unilab.robots.names import matches, select

MAX_HOURS = 12

Library = dict[str, Motion]
"""By each clip's name."""
FrameRates = float | Mapping[str, float] | None
"""One for all files that state none, or by regular expressions for the clips' names."""


class Clip(NamedTuple):
    """What `read` gives for each file, or for each episode of a recording."""

    name: str
    dt: float
    """Seconds between frames."""
    qpos: np.ndarray
    """(frames, nq), as `sim.qpos` has it, over ground at height zero."""
    qvel: np.ndarray
    """(frames, nv), by central differences."""
    robot: slice
    """The robot's columns of `qpos`: its base's position and quaternion, and then its joints."""


def read(
    files: Files,
    robot: mujoco.MjModel | str | os.PathLike[str],
    *,
    dt: float = 0.02,
    fps: FrameRates = None,
    quat_order: QuatOrder | None = None,
    base: str | None = None,
    setting: str = "",
) -> list[Clip]:
    """Read, check and resample motions, as `tracking` does.

    Args:
        files: A file, a folder, a glob or a list.
        robot: A model, such as `env.sim.model`, or a robot's file or "menagerie:NAME".
        dt: Seconds between the frames that are returned.
        fps, quat_order: As `task.motion_fps` and `task.motion_quat_order`.
        base: The robot's floating body, if the model has several.
        setting: What errors call `files`, such as "algo.Mine.motion". They add "_fps" and "_quat_order" to it.
    """
    if not dt > 0:
        raise ConfigError(f"dt={dt} must be over 0. Give the seconds between frames, such as env.dt.")
    if quat_order not in (None, "xyzw", "wxyz"):
        raise ConfigError(f"quat_order={quat_order!r} is unknown. Give 'xyzw' or 'wxyz'.")
    model = robot if isinstance(robot, mujoco.MjModel) else compile_model(read_robot(os.fspath(robot), floating=True))
    skeleton = skeleton_of(model, base)
    try:
        library = read_library(in_full(files), fps, quat_order, skeleton, dt)
    except ConfigError as error:
        text = re.sub(
            r"task\.motion(_(\w+))?", lambda x: setting + (x[1] or "") if setting else x[2] or "files", str(error)
        )
        raise ConfigError(text) from None
    return [
        Clip(name, dt, skeleton.in_scene(x.frames), x.velocities(skeleton), skeleton.qpos)
        for name, x in library.items()
    ]


def skeleton_of(model: mujoco.MjModel, base: str | None) -> Skeleton:
    body = anatomy.find_base(model) if base is None else anatomy.find_body(model, base, "base")
    if not anatomy.is_free(model, body):
        raise ConfigError(
            f"A motion moves a floating base, and {base!r} has no <freejoint/>. Add one, or name another."
        )
    key = mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_KEY, STAND)
    return Skeleton(model, body, model.key_qpos[max(key, 0)] if model.nkey else model.qpos0)


def read_library(
    entries: str | list[str],
    fps: FrameRates,
    quat_order: QuatOrder | None,
    robot: Skeleton,
    dt: float,
    fps_is_inherited: bool = False,
) -> Library:
    """An `fps` that was given for other files need not fit these."""
    paths, library, seconds = find_files(entries), Library(), 0.0
    rates: dict[str, float] = {}
    known = list(dict.fromkeys([*paths, *(x.stem for x in paths.values())]))
    for pattern, rate in (fps if isinstance(fps, Mapping) else {} if fps is None else {"(?s).*": fps}).items():
        if not (isinstance(rate, int | float) and 0 < rate <= MAX_FPS):
            raise ConfigError(f"task.motion_fps has {rate!r}. Give over 0 and up to {MAX_FPS} frames a second.")
        asked = "task.motion_fps"
        fitting = set(
            matches(pattern, known, asked) if fps_is_inherited else select([pattern], known, asked, "clip's name")
        )
        rates |= {name: rate for name, path in paths.items() if fitting & {name, path.stem}}
    for name, path in paths.items():
        alone = entries == str(path) and not fps_is_inherited
        with reading(path):
            episodes = read_rollouts(path, robot) if is_rollouts(path) else {}
        motions = {f"{name}/{episode}": Motion.of(x, robot, dt) for episode, x in episodes.items()}
        motions = motions or {name: Motion.read(path, rates.get(name), quat_order, robot, dt, alone)}
        library |= {name: dataclasses.replace(x, frames=x.frames.astype(np.float32)) for name, x in motions.items()}
        if (seconds := seconds + sum(x.seconds for x in motions.values())) > 3600 * MAX_HOURS:
            raise ConfigError(
                f"With {path}, the motions pass the limit of {MAX_HOURS} hours. Name fewer, or check task.motion_fps."
            )
    return library
