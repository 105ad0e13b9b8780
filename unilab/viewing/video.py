"""MP4 files of one env, with no display. Poses are collected on the device, and drawn afterwards."""

import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import mujoco
import numpy as np
import torch
from torch import Tensor

from unilab.env.torch_env import TorchEnv
from unilab.errors import ConfigError, UnilabError
from unilab.files import replacing
from unilab.viewing.pose import take_pose

_MAX_RATE = 60  # frames a second; a faster env has steps left out


class Painter:
    """Finds a GL library that works, so build it before any long work."""

    def __init__(self, width: int = 640, height: int = 480, camera: int | None = None) -> None:
        self._job = {"width": width, "height": height, "camera": camera}
        chosen = os.environ.get("MUJOCO_GL")
        failures = []
        for self._gl in [chosen] if chosen else ["egl", "osmesa"] if sys.platform == "linux" else [""]:
            if (failure := self._run()) is None:
                return
            failures.append(f"MUJOCO_GL={self._gl}: {failure}")
        way_out = "Unset MUJOCO_GL to let unilab choose, or install" if chosen else "Install"
        raise ConfigError(
            f"Video needs OpenGL, which did not start ({'; '.join(failures)}). "
            f"{way_out} EGL or OSMesa, as with `apt install libosmesa6`."
        )

    def paint(self, model: mujoco.MjModel, poses: Sequence[Mapping[str, Tensor]], rate: float, path: Path) -> None:
        try:
            with tempfile.TemporaryDirectory() as name, replacing(path) as partial:
                folder = Path(name)
                compiled = np.empty(mujoco.mj_sizeModel(model), np.uint8)
                mujoco.mj_saveModel(model, buffer=compiled)
                (folder / "model.mjb").write_bytes(compiled.data)
                arrays = {name: torch.stack([pose[name] for pose in poses]).cpu().numpy() for name in poses[0]}
                np.savez(folder / "poses.npz", allow_pickle=False, **arrays)
                (folder / "job.json").write_text(json.dumps(self._job | {"rate": rate, "out": str(partial.resolve())}))
                if failure := self._run(name):
                    raise OSError(failure)
        except OSError as error:
            raise UnilabError(f"Cannot write the video {path}: {error}. Check that the disk has room.") from None

    def _run(self, *arguments: str) -> str | None:
        """The last words of the child, if it failed."""
        paths = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]))
        child = subprocess.run(
            [sys.executable, "-P", "-m", "unilab.viewing.paint", *arguments],
            env=os.environ | {"MUJOCO_GL": self._gl, "PYTHONPATH": paths},
            capture_output=True,
            start_new_session=True,  # Ctrl-C asks training to save, and must not kill a clip first
            check=False,
        )
        lines = child.stderr.decode(errors="replace").strip().splitlines() or [f"exit status {child.returncode}"]
        return lines[-1] if child.returncode else None


class Clips:
    """Records env 0 of a batch, a clip at a time. `after_step` makes no host read."""

    def __init__(self, env: TorchEnv, painter: Painter, seconds: float) -> None:
        self._env, self._painter = env, painter
        self._stride = math.ceil(1 / (_MAX_RATE * env.dt))
        self.rate = 1 / (self._stride * env.dt)
        self.frames = max(1, round(seconds * self.rate))
        self._path: Path | None = None
        self._poses: list[dict[str, Tensor]] = []
        self._steps = 0

    @property
    def recording(self) -> bool:
        return 0 < len(self._poses) < self.frames

    def start(self, path: Path) -> None:
        """Begin with the present state, unless the last clip is still under way."""
        if self._path is None:
            self._path, self._poses, self._steps = path, [take_pose(self._env, 0)], 0

    def after_step(self) -> None:
        self._steps += 1
        if self.recording and self._steps % self._stride == 0:
            self._poses.append(take_pose(self._env, 0))

    def write(self, only_if_full: bool = False) -> None:
        if self._path and not (only_if_full and self.recording):
            self._path.parent.mkdir(exist_ok=True)
            self._painter.paint(self._env.sim.model, self._poses, self.rate, self._path)
            self._path, self._poses = None, []
