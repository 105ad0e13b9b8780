"""Motions in a scene, so that a stored run needs no motion file.

One clip is in the model itself, so each checkpoint has it. A library is an asset, which a run has once.
"""

import base64
import json
from pathlib import Path
from typing import Any, NamedTuple

import mujoco
import numpy as np

from unilab.env import assets
from unilab.motions.library import Library
from unilab.motions.motion import Motion
from unilab.robots import records

_KEY = "motion"


class StoredMotions(NamedTuple):
    source: str
    """What they were made from."""
    dt: float
    width: int
    clips: dict[str, int]
    """Each one's frames."""
    frames: str | None
    """Of a single clip: as base64, since MJCF would round numbers."""

    @classmethod
    def add(cls, spec: mujoco.MjSpec, library: Library, source: str) -> "StoredMotions":
        first, data = next(iter(library.values())), b"".join(x.frames.astype("<f4").tobytes() for x in library.values())
        counts, text = {name: len(x.frames) for name, x in library.items()}, None
        if len(library) == 1:
            text = base64.b64encode(data).decode()
            assets.set_asset(spec, _KEY, None)
        else:
            assets.set_asset(spec, _KEY, data)
        return cls(source, first.dt, first.frames.shape[1], counts, text)._written_to(spec)

    def copy(self, model: mujoco.MjModel, spec: mujoco.MjSpec) -> "StoredMotions":
        """From their model to another scene."""
        assets.copy_asset(model, _KEY, spec)
        return self._written_to(spec)

    def _written_to(self, spec: mujoco.MjSpec) -> "StoredMotions":
        if old := spec.text(f"unilab_{_KEY}/"):  # the robot is a tracking run's model.mjz
            spec.delete(old)
        records.write_name(spec, "", _KEY, json.dumps(self._asdict()))
        return self

    @classmethod
    def of(cls, model: mujoco.MjModel) -> "StoredMotions | None":
        record: dict[str, Any] | None = json.loads(records.read_names(model, _KEY).get("", "null"))
        if record and "clips" not in record:  # as the first release with motions wrote it
            file = record["source"].partition(", ")[0].strip("('\"")
            count = len(base64.b64decode(record["frames"])) // (4 * record["width"])
            record["clips"] = {"generated" if file == "None" else Path(file).stem: count}
        return cls(**record) if record else None

    @property
    def longest(self) -> float:
        """In seconds."""
        return (max(self.clips.values()) - 1) * self.dt

    def read(self, model: mujoco.MjModel) -> Library:
        data = base64.b64decode(self.frames) if self.frames else assets.read_asset(model, _KEY)
        frames = np.split(np.frombuffer(data, "<f4").reshape(-1, self.width), np.cumsum([*self.clips.values()])[:-1])
        return {name: Motion(x, self.dt) for name, x in zip(self.clips, frames, strict=True)}
