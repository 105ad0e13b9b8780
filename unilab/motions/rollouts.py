"""Reads what `unilab record` wrote as motions: one for each episode that did not fail."""

import json
import zipfile
from pathlib import Path

import numpy as np

from unilab.errors import ConfigError
from unilab.motions.column_names import follow_names, names_by_column
from unilab.motions.recording import Recording, numbered_columns, require_short, require_small, require_width
from unilab.motions.skeleton import Skeleton

_ARRAYS = ("qpos", "terminated", "truncated", "metadata")
_SHORTEST_PART = 1.0  # s, of an episode that the recording's end cut off


def is_rollouts(path: Path) -> bool:
    if path.suffix.lower() != ".npz":
        return False
    with zipfile.ZipFile(path) as archive:
        return {f"{x}.npy" for x in _ARRAYS} <= set(archive.namelist())


def read_rollouts(path: Path, robot: Skeleton) -> dict[str, Recording]:
    """By "ENV.EPISODE"."""
    with np.load(path, allow_pickle=False) as file:
        require_small(path, sum(file.zip.getinfo(f"{x}.npy").file_size for x in _ARRAYS))
        qpos, terminated, truncated, text = (file[x] for x in _ARRAYS)
    try:
        metadata, found = json.loads(str(text)), {}
        fps, names, (_, envs, width) = 1 / metadata["control_period"], metadata["names"]["qpos"], qpos.shape
    except (LookupError, TypeError, ZeroDivisionError) as error:
        raise ValueError(f"it is not as `unilab record` writes it ({error!r})") from None
    columns = robot.qpos if width == robot.model.nq else slice(None)
    require_width(f"qpos in {path}", len(names[columns]), robot)
    for env in range(envs):
        ends = np.flatnonzero((terminated | truncated)[:, env]) + 1
        for number, steps in enumerate(np.split(np.arange(len(qpos)), ends)):
            is_whole = len(steps) > 1 and truncated[steps[-1], env]
            if is_whole or (len(steps) > _SHORTEST_PART * fps and not terminated[steps[-1], env]):
                require_short(path, len(steps), fps)
                frames = qpos[steps, env, columns].astype(float)
                recording = Recording(
                    path, frames, fps, "wxyz", numbered_columns(frames.shape[1], "qpos"), quat_evidence="bodies"
                )
                if names[columns][7:] != robot.names:
                    follow_names(recording, names_by_column(names[columns][7:], str(path), robot), robot)
                recording.knows_joint_order, found[f"{env}.{number}"] = True, recording
    if not found:
        raise ConfigError(
            f"Every episode in {path} fails, or is cut off at once. Record a policy that stays up, for longer."
        )
    return found
