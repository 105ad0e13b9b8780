"""Cameras for an engine on the host: MuJoCo Warp's ray tracer draws a copy of its poses, on one core."""

import copy
from collections.abc import Iterable
from importlib.util import find_spec

import mujoco
import torch
from torch import Tensor

from unilab.backends.base import Backend
from unilab.backends.registry import choose_backend, create_backend
from unilab.errors import ConfigError


class HostCameras:
    def __init__(self, source: Backend) -> None:
        if not find_spec("mujoco_warp"):
            raise ConfigError(
                "The task uses a camera, which backend=cpu and backend=mujoco draw with mujoco-warp, and that is not "
                "installed. Run `pip install mujoco-warp`: it needs no NVIDIA GPU for this."
            )
        model = copy.copy(source.model)
        model.opt.solver = mujoco.mjtSolver.mjSOL_NEWTON  # Warp would refuse others, although it solves nothing here
        name, host = choose_backend("mjwarp", "cpu")
        self._source = source
        self._copy = create_backend(name, model, source.num_envs, host, only_renders=True)
        self._everyone = torch.ones(source.num_envs, dtype=torch.bool)

    def add(self, camera: int, width: int, height: int) -> tuple[Tensor, Tensor]:
        return self._copy.camera(camera, width, height)

    def render(self, params: Iterable[str]) -> None:
        """`params` are the model fields that differ by env."""
        for name in ("qpos", "mocap_pos", "mocap_quat"):
            self._copy.write(name, self._source.field(name), self._everyone)
        for name in params:
            if self._copy.has_param(name) and self._copy.param(name).shape == self._source.param(name).shape:
                self._copy.write_param(name, self._source.param(name), self._everyone)
        self._copy.refresh()
        self._copy.render()
