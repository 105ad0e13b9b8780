"""The `mujoco` and `cpu` backends: MuJoCo's C engine on a thread pool."""

import os
from collections.abc import Sequence
from typing import Any

import mujoco
import numpy as np
import torch
from mujoco.batch import MODEL_FIELDS, Batch, SimulationError
from torch import Tensor

from unilab.backends.base import FORCE_FIELDS, MAX_STATE, STATE_FIELDS, Backend, Capabilities, require_memory
from unilab.backends.host_cameras import HostCameras
from unilab.errors import CapacityError, UnilabError

_NONE, _VEL = int(mujoco.mjtStage.mjSTAGE_NONE), int(mujoco.mjtStage.mjSTAGE_VEL)
_WARNING = mujoco.mjtWarning
# On a huge control the engine would carry on with all of that env's motors off.
_BLOW_UPS = [int(getattr(_WARNING, f"mjWARN_BAD{name}")) for name in ("QPOS", "QVEL", "QACC", "CTRL")]
_OVERFLOWS = [int(_WARNING.mjWARN_CONTACTFULL), int(_WARNING.mjWARN_CNSTRFULL)]
_STATE_OUTSIDE_ROWS = mujoco.mjtEnableBit.mjENBL_SLEEP | mujoco.mjtEnableBit.mjENBL_IPC
_MJDATA_BYTES = 180_000  # resident size of an empty MjData, mostly solver statistics


class MujocoBackend(Backend):
    """The engine works in float64, so each field in use has a float32 mirror, updated by every call."""

    capabilities = Capabilities(on_host=True, cameras=True)

    def __init__(
        self, model: mujoco.MjModel, num_envs: int, device: torch.device, num_threads: int | None = None, **_: Any
    ) -> None:
        host = torch.device("cpu")
        # An MjData per env lets a step reuse the last refresh. With no sensors, that does not pay for its cache misses.
        persistent = bool(model.nsensor or model.nplugin or model.opt.enableflags & _STATE_OUTSIDE_ROWS)
        require_memory(num_envs, _MJDATA_BYTES * persistent + 2 * mujoco.MjData(model).nbuffer, host)
        super().__init__(model, num_envs, host)
        self._batch = Batch(model, num_envs, num_threads or usable_cores(), persistent)
        self._fields: dict[str, tuple[np.ndarray, np.ndarray]] = {}  # name: (the engine's array, its mirror)
        self._params: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        self._cameras: HostCameras | None = None
        self._stage = _NONE  # no refresh until a derived field is in use
        self._stale = np.ones(num_envs, bool)
        self._refreshed_sensors = np.repeat(model.sensor_needstage <= _VEL, model.sensor_dim)
        self._ctrl, self._qpos, self._qvel = (self._batch.bind(name) for name in ("ctrl", "qpos", "qvel"))
        self._diverged, self._overflow = self.diverged.numpy(), self.overflow.numpy()
        for name in () if persistent else FORCE_FIELDS:  # a shared MjData could not give them later
            if name != "cfrc_ext":  # which needs a sensor
                engine = self._batch.bind(name)
                self._fields[name] = engine, engine.astype(np.float32)

    def step_tensor(self, ctrl: Tensor, nsteps: int = 1) -> None:
        self._require_control(ctrl)
        self._ctrl[:] = torch.nan_to_num(ctrl.detach(), 0.0, 0.0, 0.0).numpy()
        try:
            self._batch.step(nstep=nsteps, stage=self._stage)
        except SimulationError as error:
            if "memory" in str(error):
                raise CapacityError(f"{self.explain_overflow(())} {error}") from None
            raise UnilabError(str(error)) from None
        self._contain_faults()
        self._stale[:] = self._stage == _NONE
        for engine, mirror in self._fields.values():
            mirror[:] = engine
        if "cfrc_ext" in self._fields:
            self._batch.forward()
            engine, mirror = self._fields["cfrc_ext"]
            mirror[:] = engine

    def _contain_faults(self) -> None:
        counts = self._batch.warning[:, :, 1]
        # Whole-batch tests first: they are several times faster than the per-env ones, and nearly always pass.
        if not counts.any() and all(np.abs(x).max(initial=0) < MAX_STATE for x in (self._qpos, self._qvel)):
            return
        in_range = (np.abs(np.hstack([self._qpos, self._qvel])) < MAX_STATE).all(axis=1)
        blown = counts[:, _BLOW_UPS].any(axis=1) | ~in_range
        self._diverged |= blown
        self._overflow |= counts[:, _OVERFLOWS].any(axis=1)
        self._batch.warning[:] = 0
        self._batch.reset(blown, stage=self._stage)

    def reset(self, mask: Tensor) -> None:
        ids = np.flatnonzero(mask.numpy())
        self._batch.reset(ids, stage=_NONE)
        self._diverged[ids] = self._overflow[ids] = False
        self._stale[ids] = True
        for engine, mirror in self._fields.values():
            mirror[ids] = engine[ids]

    def refresh(self) -> None:
        if self._stage == _NONE or not self._stale.any():
            return
        ids = np.flatnonzero(self._stale)
        self._batch.forward(ids, stage=_VEL)
        self._stale[:] = False
        # Forces are left alone. The engine's may be another env's, or lost by `load_state_dict`.
        for name, (engine, mirror) in self._fields.items():
            if name == "sensordata":
                mirror[ids] = np.where(self._refreshed_sensors, engine[ids], mirror[ids])
            elif name not in FORCE_FIELDS:
                mirror[ids] = engine[ids]

    def field(self, name: str) -> Tensor:
        if name not in self._fields:
            engine = self._batch.bind(name)
            if name not in STATE_FIELDS:
                self._stage = _VEL
                self._batch.forward(stage=_VEL)  # a field reads zero until the first call after it is bound
            self._fields[name] = engine, engine.astype(np.float32, order="C")
        return torch.from_numpy(self._fields[name][1])

    def write(self, name: str, values: Tensor, mask: Tensor, columns: slice = slice(None)) -> None:
        self.field(name)
        ids = np.flatnonzero(mask.numpy())
        for array in self._fields[name]:
            array[ids, columns] = values.numpy()[ids]
        self._stale[ids] = True

    def param(self, name: str) -> Tensor:
        if name not in self._params:
            engine = self._batch.expand(name)
            self._params[name] = engine, engine.astype(np.float32, order="C")
        return torch.from_numpy(self._params[name][1])

    def has_param(self, name: str) -> bool:
        return name in MODEL_FIELDS

    def write_param(self, name: str, values: Tensor, mask: Tensor) -> None:
        self.param(name)
        (engine, mirror), ids = self._params[name], np.flatnonzero(mask.numpy())
        rows = values.numpy()[ids]
        # Unchanged entries keep their precision. The bounding box of a world with a plane in it is 1e10 m across, and
        # in float32 would lose whatever stands on that plane.
        engine[ids] = np.where(rows == mirror[ids], engine[ids], rows)
        mirror[ids] = rows
        self._stale[ids] = True

    def camera(self, camera: int, width: int, height: int) -> tuple[Tensor, Tensor]:
        self._cameras = self._cameras or HostCameras(self)
        return self._cameras.add(camera, width, height)

    def render(self) -> None:
        if self._cameras:
            self._cameras.render(self._params)

    def state_dict(self) -> dict[str, Tensor]:
        arrays = {"engine": self._batch.state, "diverged": self._diverged, "overflow": self._overflow}
        arrays |= {f"param/{name}": engine for name, (engine, _) in self._params.items()}
        arrays |= {f"field/{name}": mirror for name, (_, mirror) in self._fields.items() if name not in STATE_FIELDS}
        return {key: torch.tensor(array) for key, array in arrays.items()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self._batch.state[:] = state["engine"].numpy()
        self.diverged.copy_(state["diverged"])
        self.overflow.copy_(state["overflow"])
        for key, value in state.items():
            if (name := key.removeprefix("param/")) != key:
                self.param(name).copy_(value)
                self._params[name][0][:] = value.numpy()
        self._batch.forward(stage=_VEL)
        for engine, mirror in self._fields.values():
            mirror[:] = engine
        for key, value in state.items():
            if key.startswith("field/"):
                self.field(key.removeprefix("field/")).copy_(value)

    def explain_overflow(self, demand: Sequence[int]) -> str:
        return (
            f"MuJoCo's arena of {self.model.narena:,} bytes is full. "
            f'Raise it in the model: <size memory="{max(1, 4 * self.model.narena >> 20)}M"/>.'
        )


def usable_cores() -> int:
    """This process's share of the cores that it may use, which in a container or under Slurm is not all of them."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))  # torchrun's ranks on this machine
