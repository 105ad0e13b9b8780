"""MP4 files of one env, with no display. Poses are collected on the device, and drawn afterwards."""

import json
import math
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import mujoco
import numpy as np
import torch
from torch import Tensor

from unilab.common.files import replacing
from unilab.common.subprocesses import run_module
from unilab.env.model_files import model_bytes
from unilab.env.torch_env import TorchEnv
from unilab.errors import UnilabError
from unilab.viewing.gl import choose_gl
from unilab.viewing.markers import Markers, copy_markers
from unilab.viewing.pose import copy_pose

_MAX_RATE = 60  # frames a second; a faster env has steps left out


class VideoWriter:
    """Finds a GL library that works, so build it before any long work."""

    def __init__(self, width: int = 640, height: int = 480, camera: int | None = None) -> None:
        self._job = {"width": width, "height": height, "camera": camera}
        self._gl = choose_gl()

    def write(
        self,
        model: mujoco.MjModel,
        poses: Sequence[Mapping[str, Any]],
        rate: float,
        path: Path,
        markers: Sequence[Markers] = (),
    ) -> None:
        """Each pose holds tensors or arrays, as `copy_pose` gives them. `markers` has each frame's, or is empty."""
        markers = markers or [Markers(torch.zeros(0, 11), torch.zeros(0, model.nq + 3))] * len(poses)
        arrays = {name: torch.stack([torch.as_tensor(x[name]) for x in poses]).cpu().numpy() for name in poses[0]}
        try:
            with tempfile.TemporaryDirectory() as name, replacing(path) as partial:
                folder = Path(name)
                (folder / "model.mjb").write_bytes(model_bytes(model))
                np.savez(folder / "poses.npz", allow_pickle=False, **arrays)
                for kind, rows in zip(Markers._fields, zip(*markers, strict=True), strict=True):
                    np.savez(folder / f"{kind}.npz", rows=torch.cat(rows).cpu().numpy(), counts=[*map(len, rows)])
                (folder / "job.json").write_text(json.dumps(self._job | {"rate": rate, "out": str(partial.resolve())}))
                run_module("unilab.viewing.render", name, MUJOCO_GL=self._gl)
        except OSError as error:
            raise UnilabError(f"Cannot write the video {path}: {error}. Check that the disk has room.") from None


class Clips:
    """Records env 0 of a batch, a clip at a time. `after_step` makes no host read."""

    def __init__(self, env: TorchEnv, writer: VideoWriter, seconds: float) -> None:
        self._env, self._video_writer = env, writer
        self._stride = math.ceil(1 / (_MAX_RATE * env.dt))
        self.rate = 1 / (self._stride * env.dt)
        self.frames = max(1, round(seconds * self.rate))
        self._path: Path | None = None
        self._poses: list[dict[str, Tensor]] = []
        self._markers: list[Markers] = []
        self._steps = 0

    @property
    def recording(self) -> bool:
        return 0 < len(self._poses) < self.frames

    def start(self, path: Path) -> None:
        """Begin with the present state, unless the last clip is still under way."""
        if self._path is None:
            self._path, self._steps = path, 0
            self._take_frame()

    def after_step(self) -> None:
        self._steps += 1
        if self.recording and self._steps % self._stride == 0:
            self._take_frame()

    def _take_frame(self) -> None:
        self._poses.append(copy_pose(self._env, 0))
        self._markers.append(copy_markers(self._env, 0))

    def write(self, folder: Path, only_if_full: bool = False) -> None:
        """A relative path that `start` was given is taken from `folder`."""
        if self._path and not (only_if_full and self.recording):
            (folder / self._path).parent.mkdir(exist_ok=True)
            self._video_writer.write(self._env.sim.model, self._poses, self.rate, folder / self._path, self._markers)
            self._path, self._poses, self._markers = None, [], []
