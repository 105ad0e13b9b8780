"""The `mujoco` and `cpu` backends: MuJoCo's C engine on a thread pool."""

import ctypes
import os
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any

import mujoco
import numpy as np
import torch
from mujoco.batch import MODEL_FIELDS, Batch, SimulationError
from torch import Tensor

from unilab.backends.base import FORCE_FIELDS, MAX_STATE, STATE_FIELDS, Backend, Capabilities, RayBundle
from unilab.backends.mujoco.cameras import HostCameras
from unilab.backends.mujoco.float32_copies import Float32Copy, PendingWrites
from unilab.backends.mujoco.rays import HostRays
from unilab.backends.mujoco.refresh import Refresher, model_for_stepping
from unilab.backends.mujoco.sensor_start import SensorStart
from unilab.backends.mujoco.touches import TouchTracker
from unilab.common.cores import usable_cores
from unilab.common.memory import require_memory
from unilab.common.mjmodel import BLOW_UPS, refreshed_sensors
from unilab.errors import CapacityError, UnilabError

_NONE = int(mujoco.mjtStage.mjSTAGE_NONE)
_WARNING = mujoco.mjtWarning
_OVERFLOWS = [int(_WARNING.mjWARN_CONTACTFULL), int(_WARNING.mjWARN_CNSTRFULL)]
_STATE_OUTSIDE_ROWS = mujoco.mjtEnableBit.mjENBL_SLEEP | mujoco.mjtEnableBit.mjENBL_IPC
_STATE = (*STATE_FIELDS, "history")
_STEPPED = (*_STATE, *FORCE_FIELDS, "sensordata")  # what a step leaves for the copies; a refresh gives the rest
_INITIAL_STATE_PARAMS = {"qpos0", "body_pos", "body_quat", "eq_active0"}
_OMP_PAUSE_SOFT = 1
_MJDATA_BYTES = 180_000  # resident size of an empty MjData, mostly solver statistics
_BYTES_PER_NUMBER = 600  # per degree of freedom and per body: the state, its copies and a usual task's tensors


class MujocoBackend(Backend):
    """The engine works in float64, so each field in use has a float32 copy, updated by every call."""

    capabilities = Capabilities(on_host=True, cameras=True, history=True, rays=True)

    def __init__(
        self, model: mujoco.MjModel, num_envs: int, device: torch.device, num_threads: int | None = None, **_: Any
    ) -> None:
        host = torch.device("cpu")
        # An MjData per env would let a step reuse the last refresh, but costs more than that in cache misses.
        persistent = bool(model.nplugin or model.opt.enableflags & _STATE_OUTSIDE_ROWS)
        data_bytes = _MJDATA_BYTES + mujoco.MjData(model).nbuffer
        require_memory(num_envs, data_bytes if persistent else _BYTES_PER_NUMBER * (model.nv + model.nbody), host)
        super().__init__(model, num_envs, host)
        stepped = model if persistent else model_for_stepping(model)
        self._batch = Batch(stepped, num_envs, num_threads or usable_cores(), persistent)
        # An MjData that envs share could not give forces later, so they are kept from the start.
        forces = [name for name in (*FORCE_FIELDS, "sensordata") if name != "cfrc_ext"]
        self._fields = {name: Float32Copy.of(self._batch.bind(name)) for name in ("qpos", "qvel", *forces)}
        self._initial_state = None if persistent or model.nhistory or model.nplastic else self._batch.state[0].copy()
        self._params: dict[str, Float32Copy] = {}
        self._state_writes, self._param_writes = PendingWrites(num_envs), PendingWrites(num_envs)
        self._cameras: HostCameras | None = None
        self._rays: list[HostRays] = []
        self._unseen = np.ones(num_envs, bool)  # changed since the last `render`
        self._refresher: Refresher | None = None  # until a derived field is in use
        self._touches: TouchTracker | None = None
        self._sensor_start: SensorStart | None = None
        self._stale = np.ones(num_envs, bool)
        self._refreshed_sensors = np.repeat(refreshed_sensors(model), model.sensor_dim)
        self._ctrl = self._batch.bind("ctrl")
        self._pause_torch_threads = _thread_pauser()
        self._diverged, self._overflow = self.diverged.numpy(), self.overflow.numpy()

    def step_tensor(self, ctrl: Tensor, nsteps: int = 1) -> None:
        self._require_control(ctrl)
        self._flush()
        self._ctrl[:] = torch.nan_to_num(ctrl, 0.0, 0.0, 0.0).numpy(force=True)
        self._pause_torch_threads()
        try:
            (self._touches or self._batch).step(nstep=nsteps)
        except SimulationError as error:
            if "memory" in str(error):
                raise CapacityError(f"{self.explain_overflow(())} {error}") from None
            raise UnilabError(str(error)) from None
        self._update_copies()
        # Whole-batch tests on the copies are several times faster than the per-env ones, and nearly always pass.
        sizes = [np.abs(self._fields[name].array).max(initial=0) for name in ("qpos", "qvel")]
        if self._batch.warning.any() or not np.max(sizes) < MAX_STATE:
            self._contain_faults()
        self._stale[:] = True
        if "cfrc_ext" in self._fields:
            self._batch.forward()
            self._fields["cfrc_ext"].array[:] = self._fields["cfrc_ext"].engine
        self.refresh()

    def track_touches(self, touched: Tensor, columns: Sequence[tuple[int, int]]) -> bool:
        self._touches = TouchTracker(self._batch, touched.numpy(), columns)
        return True

    def start_delayed_sensors(self) -> bool:
        self._sensor_start = SensorStart(self._batch, self.model)
        self._share_params(self._params, slice(None))
        self._stale[:] = True
        self.field("sensordata")
        return True

    def _update_copies(self) -> None:
        with np.errstate(over="ignore"):  # of a state that has blown up
            for name, (engine, array, _) in self._fields.items():
                if name in _STEPPED:
                    array[:] = engine

    def _contain_faults(self) -> None:
        counts = self._batch.warning[:, :, 1]
        in_range = (np.abs(np.hstack([self._batch.qpos, self._batch.qvel])) < MAX_STATE).all(axis=1)
        blown = counts[:, BLOW_UPS].any(axis=1) | ~in_range
        self._diverged |= blown
        self._overflow |= counts[:, _OVERFLOWS].any(axis=1)
        self._batch.warning[:] = 0
        self._batch.reset(blown, stage=_NONE)
        self._update_copies()

    def _flush(self) -> None:
        self._stale[self._state_writes.flush()[0]] = True
        ids, names = self._param_writes.flush()
        self._stale[ids] = True
        self._share_params(names, ids)

    def _share_params(self, names: Collection[str], ids: np.ndarray | slice) -> None:
        for batch in (self._refresher, self._sensor_start):
            if batch:
                for name in names:
                    batch.take_param(name, self._params[name].engine, ids)

    def reset(self, mask: Tensor) -> None:
        ids = np.flatnonzero(mask.numpy())
        if self._params.keys() & _INITIAL_STATE_PARAMS:
            self._flush()
        if self._initial_state is None or self._params.keys() & _INITIAL_STATE_PARAMS:
            self._batch.reset(ids, stage=_NONE)
        else:  # the same, without waking the threads
            self._batch.state[ids] = self._initial_state
        self._diverged[ids] = self._overflow[ids] = False
        self._stale[ids] = True
        for name, (engine, array, _) in self._fields.items():
            if name in _STEPPED:
                array[ids] = engine[ids] if name in _STATE else 0.0

    def refresh(self) -> None:
        self._flush()
        self._unseen |= self._stale
        if not self._refresher or not self._stale.any():
            return
        if self._sensor_start:
            started = self._sensor_start.fill(self._stale)
            if history := self._fields.get("history"):
                history.array[started] = history.engine[started]
        ids = slice(None) if self._stale.all() else self._stale.nonzero()[0]
        self._refresher.refresh(ids)
        self._stale[:] = False
        for name, engine in self._refresher.fields.items():
            array = self._fields[name].array
            if name != "sensordata":
                array[ids] = engine[ids]
            elif isinstance(ids, slice):  # forces are left alone
                np.copyto(array, engine, "same_kind", where=self._refreshed_sensors)
            else:
                array[ids] = np.where(self._refreshed_sensors, engine[ids], array[ids])

    def field(self, name: str) -> Tensor:
        if name in (*_STATE, *FORCE_FIELDS):
            if name not in self._fields:
                self._fields[name] = Float32Copy.of(self._batch.bind(name))
        elif name not in (derived := self._refresher.fields if self._refresher else {}):
            self._refresher = Refresher(self._batch, self.model, [*derived, name])
            self._fields.setdefault(name, Float32Copy.of(self._refresher.fields[name]))
            self._share_params(self._params, slice(None))
            self._stale[:] = True
            self.refresh()
        return self._fields[name].tensor

    def write(self, name: str, values: Tensor, mask: Tensor, columns: slice = slice(None)) -> None:
        self.field(name)
        self._state_writes.add(name, self._fields[name], values, mask, columns)

    def param(self, name: str) -> Tensor:
        if name not in self._params:
            self._params[name] = Float32Copy.of(self._batch.expand(name))
            for rays in self._rays:
                rays.follow(self, self._params)
        return self._params[name].tensor

    def has_param(self, name: str) -> bool:
        return name in MODEL_FIELDS

    def write_param(self, name: str, values: Tensor, mask: Tensor) -> None:
        self.param(name)
        self._param_writes.add(name, self._params[name], values, mask)

    def camera(self, camera: int, width: int, height: int) -> tuple[Tensor, Tensor]:
        self.field("xpos")  # from now on, a refresh tells which envs have changed
        self._cameras, self._unseen[:] = self._cameras or HostCameras(self), True
        return self._cameras.add(camera, width, height)

    def rays(self, bundle: RayBundle) -> Tensor:
        self._rays.append(new := HostRays(self, bundle, self._params, self._batch.nthread))
        new.cast(np.arange(self.num_envs))
        return new.distances

    def render(self) -> None:
        if not (self._rays or self._cameras) or not len(envs := np.flatnonzero(self._unseen)):
            return
        self._unseen[:] = False
        for rays in self._rays:
            rays.cast(envs)
        if self._cameras:
            self._cameras.render(torch.from_numpy(envs), self._params)

    def state_dict(self) -> dict[str, Tensor]:
        self._flush()
        arrays = {"engine": self._batch.state, "diverged": self._diverged, "overflow": self._overflow}
        arrays |= {f"param/{name}": field.engine for name, field in self._params.items()}
        arrays |= {f"field/{name}": field.array for name, field in self._fields.items() if name not in _STATE}
        return {key: torch.tensor(array) for key, array in arrays.items()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self._flush()
        self._batch.state[:] = state["engine"].numpy()
        self.diverged.copy_(state["diverged"])
        self.overflow.copy_(state["overflow"])
        for key, value in state.items():
            if (name := key.removeprefix("param/")) != key:
                self.param(name).copy_(value)
                self._params[name].engine[:] = value.numpy()
        self._share_params(self._params, slice(None))
        self._update_copies()
        self._stale[:] = True
        self.refresh()
        for key, value in state.items():
            if (name := key.removeprefix("field/")) != key:
                (self._fields[name].tensor if name in self._fields else self.field(name)).copy_(value)

    def bare_stepper(self, nsteps: int) -> Callable[[Tensor], None]:
        batch = Batch(self.model, self.num_envs, self._batch.nthread, self._batch.persistent)
        batch.step()  # so that its memory and its threads are warm
        batch.state[:] = self._batch.state

        def step(ctrl: Tensor) -> None:
            batch.ctrl = ctrl.numpy()
            batch.step(nstep=nsteps)

        return step

    def buffer_usage(self) -> dict[str, tuple[float, float | None]]:
        """In a sample of the envs. Contacts and rows have no room of their own here, but share an arena."""
        data, peaks = mujoco.MjData(self.model), np.zeros(3, int)
        for row in self._batch.state[:: max(1, self.num_envs // 64)]:
            mujoco.mj_setState(self.model, data, row, mujoco.mjtState.mjSTATE_INTEGRATION)
            mujoco.mj_forward(self.model, data)
            peaks = np.maximum(peaks, [data.ncon, data.nefc, data.maxuse_arena])
        rooms = {"contacts": None, "constraint_rows": None, "arena_bytes": self.model.narena}
        return {name: (peak, room) for (name, room), peak in zip(rooms.items(), peaks.tolist(), strict=True)}

    def explain_overflow(self, demand: Sequence[int]) -> str:
        return (
            f"MuJoCo's arena of {self.model.narena:,} bytes is full. "
            f'Raise it in the model: <size memory="{max(1, 4 * self.model.narena >> 20)}M"/>.'
        )


def _thread_pauser() -> Callable[[], object]:
    """After a parallel operation, torch's OpenMP threads spin for milliseconds, on the cores that physics needs next.

    The spin can be shortened only before torch is imported, as the command line does. Otherwise they are paused.
    """
    if sys.platform != "linux" or "GOMP_SPINCOUNT" in os.environ:
        return lambda: None
    pause = getattr(ctypes.CDLL(None), "omp_pause_resource_all", lambda kind: None)
    return lambda: pause(_OMP_PAUSE_SOFT)
