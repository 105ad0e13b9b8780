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

_AT_ONCE = 16  # envs. So after a reset, few more are drawn than have changed


class HostCameras:
    def __init__(self, source: Backend) -> None:
        if not find_spec("mujoco_warp"):
            raise ConfigError(
                "The task uses a camera, which backend=cpu and backend=mujoco draw with mujoco-warp, and that is not "
                "installed. Run `pip install mujoco-warp`: it needs no NVIDIA GPU for this."
            )
        model = copy.copy(source.model)
        model.opt.solver = mujoco.mjtSolver.mjSOL_NEWTON  # Warp would refuse others, although it solves nothing here
        model.opt.disableflags &= ~int(mujoco.mjtDisableBit.mjDSBL_MIDPHASE)  # likewise
        name, host = choose_backend("mjwarp", "cpu")
        self._source, count = source, min(source.num_envs, _AT_ONCE)
        self._copy = create_backend(name, model, count, host, only_renders=True)
        self._everyone = torch.ones(count, dtype=torch.bool)
        self._images: list[tuple[Tensor, Tensor]] = []  # of all envs, and of the copy's

    def add(self, camera: int, width: int, height: int) -> tuple[Tensor, Tensor]:
        for drawn in self._copy.camera(camera, width, height):
            self._images.append((torch.zeros(self._source.num_envs, *drawn.shape[1:]), drawn))
        return self._images[-2][0], self._images[-1][0]

    def render(self, envs: Tensor, params: Iterable[str]) -> None:
        """`params` are the model fields that differ by env."""
        source, own = self._source, self._copy
        params = [x for x in params if own.has_param(x) and own.param(x).shape[1:] == source.param(x).shape[1:]]
        for some in envs.split(own.num_envs):
            padded = some[torch.arange(own.num_envs) % len(some)]
            for name in ("qpos", "mocap_pos", "mocap_quat"):
                own.write(name, source.field(name)[padded], self._everyone)
            for name in params:
                own.write_param(name, source.param(name)[padded], self._everyone)
            own.refresh()
            own.render()
            for images, drawn in self._images:
                images.numpy()[some.numpy()] = drawn[: len(some)].numpy()
