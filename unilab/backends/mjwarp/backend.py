"""The `mjwarp` backend: MuJoCo Warp, shared with torch without copies and always replayed from graphs.

Eager Warp reads the solver's loop condition on the host, so after construction no physics is launched eagerly.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import mujoco
import mujoco_warp as mjw
import torch
import warp as wp
from torch import Tensor

from unilab.backends.base import (
    DYNAMIC_FIELDS,
    FORCE_FIELDS,
    STATE_FIELDS,
    Backend,
    Capabilities,
    RayBundle,
    masked_copy_,
)
from unilab.backends.mjwarp import kernels
from unilab.backends.mjwarp.camera import WarpCamera
from unilab.backends.mjwarp.compile_progress import CompileProgress
from unilab.backends.mjwarp.limits import bytes_per_world, default_buffer_sizes, upload_model
from unilab.backends.mjwarp.rays import WarpRays
from unilab.backends.sensor_history import ALL_ACTUATOR_GROUPS, delays_a_force, history_slots
from unilab.common.memory import require_memory
from unilab.common.mjmodel import model_field, needs_full_refresh
from unilab.cuda.capture import no_garbage_collection
from unilab.errors import NonFiniteError

_Eye = TypeVar("_Eye", WarpCamera, WarpRays)

# Beyond the fields that tasks see, one step hands these to the next.
_CARRIED = (
    *("qacc_warmstart", "eq_active", "history", "userdata", "plastic", "ten_tref", "sensordata"),
    *("flexvert_lambda", "flexvert_conage", *FORCE_FIELDS),
)


class MjwarpBackend(Backend):
    """Runs on CUDA, on the caller's current torch stream, or slowly on Warp's CPU device."""

    capabilities = Capabilities(on_host=False, cameras=True, history=True, rays=True)

    def __init__(
        self,
        model: mujoco.MjModel,
        num_envs: int,
        device: torch.device,
        mjwarp_validate_tensor_finite: bool = False,
        mjwarp_nconmax: int | None = None,
        mjwarp_njmax: int | None = None,
        deterministic: bool = False,
        only_renders: bool = False,
        **_: Any,
    ) -> None:
        self._validate = mjwarp_validate_tensor_finite
        self._calls = 0
        wp.init()
        self._warp_device = wp.device_from_torch(str(device))
        self._progress = CompileProgress()
        self._graphs: dict[str, wp.Graph] = {}
        self._fields: dict[str, Tensor] = {}
        self._params: dict[str, Tensor] = {}
        self._eyes: list[WarpCamera | WarpRays] = []
        self._history_slots: list[wp.array] = []
        with wp.ScopedDevice(self._warp_device), self._progress.shown():
            self._m = upload_model(model)
            self._m.opt.warn_overflow = False  # the kernels would print; the env reports instead
            self._m.opt.deterministic = deterministic
            nconmax, njmax = default_buffer_sizes(model, self._m)
            room = {"nconmax": mjwarp_nconmax or nconmax, "njmax": mjwarp_njmax or njmax}
            require_memory(num_envs, bytes_per_world(model, self._m, room, num_envs), device)
            self._d = mjw.make_data(model, num_envs, **room)
            super().__init__(model, num_envs, device)
            self.demand = torch.zeros(kernels.DEMAND_SIZE, dtype=torch.int32, device=device)
            self._mask = torch.zeros_like(self.diverged)
            self._wp_mask, self._wp_diverged, self._wp_overflow, self._wp_demand = map(
                wp.from_torch, (self._mask, self.diverged, self.overflow, self.demand)
            )
            self._touch_columns, self._touched = wp.zeros(0, dtype=wp.vec2i), wp.zeros((0, 0), dtype=wp.bool)
            if not only_renders:
                mjw.step(self._m, self._d)  # scratch arrays that the engine keeps must not be born inside a graph
                mjw.reset_data(self._m, self._d)
            for name in FORCE_FIELDS:
                getattr(self._d, name).zero_()
            wp.synchronize_device()
        self._ctrl = self.field("ctrl")

    def step_tensor(self, ctrl: Tensor, nsteps: int = 1) -> None:
        self._require_control(ctrl)
        self._calls += 1
        if self._validate and not (finite := ctrl.isfinite().all(dim=1)).all():
            raise NonFiniteError(self._calls, "ctrl", None, (~finite).nonzero().flatten().tolist())
        torch.nan_to_num(ctrl.detach().float(), 0.0, 0.0, 0.0, out=self._ctrl)
        for _ in range(nsteps):
            self._replay(self._substep)
        self._replay(self._finish_step)

    def track_touches(self, touched: Tensor, columns: Sequence[tuple[int, int]]) -> bool:
        self._touch_columns = wp.array(columns, dtype=wp.vec2i, device=self._warp_device)
        self._touched = wp.from_torch(touched)
        self._graphs.pop("_substep", None)
        return True

    def start_delayed_sensors(self) -> bool:
        self._history_slots = [wp.array(x, dtype=int, device=self._warp_device) for x in history_slots(self.model)]
        self.field("sensordata")
        return True

    def reset(self, mask: Tensor) -> None:
        self._mask.copy_(mask)
        self._replay(self._reset)

    def refresh(self) -> None:
        if self._history_slots:
            self._replay(self._fill_sensor_history)
        if self._has_derived_fields():
            self._replay(self._refresh)

    def _has_derived_fields(self) -> bool:
        return bool(self._fields.keys() - {*STATE_FIELDS, *FORCE_FIELDS, "history"})

    def _substep(self) -> None:
        d = self._d
        mjw.step(self._m, d)
        inputs = [d.nacon, d.ncollision, d.nefc, d.overflow, d.sensordata, self._touch_columns]
        wp.launch(kernels.after_substep, d.nworld, inputs, [self._wp_demand, self._touched])

    def _finish_step(self) -> None:
        self._restore(kernels.contain_faults)
        if "cfrc_ext" in self._fields:
            self._solve_contact_forces()
        if self._has_derived_fields():
            self._refresh()

    def _solve_contact_forces(self) -> None:
        held = {name: wp.clone(getattr(self._d, name)) for name in (*FORCE_FIELDS, "sensordata") if name != "cfrc_ext"}
        mjw.forward(self._m, self._d)
        mjw.rne_postconstraint(self._m, self._d)
        for name, saved in held.items():
            wp.copy(getattr(self._d, name), saved)

    def _reset(self) -> None:
        self._restore(kernels.reset)

    def _restore(self, kernel: wp.Kernel) -> None:
        """The engine's own reset takes six launches, so it is kept for the rarer kinds of state."""
        m, d = self._m, self._d
        worlds = kernels.filled(kernels.Worlds, d, m)
        wp.launch(kernel, d.nworld, [worlds, self._wp_mask, self._wp_diverged, self._wp_overflow])
        if m.nhistory or m.nplastic or m.nflex or m.ncap:
            mjw.reset_data(m, d, self._wp_mask)

    def _fill_sensor_history(self) -> None:
        m, d = copy.copy(self._m), self._d
        m.sensor_history_stages, m.has_sensor_collision_interval, m.opt = 0, False, copy.copy(m.opt)
        m.opt.disableactuator = ALL_ACTUATOR_GROUPS
        has_forces = delays_a_force(self.model)
        held = {name: wp.clone(getattr(d, name)) for name in ("sensordata", *FORCE_FIELDS * has_forces)}
        if has_forces:
            mjw.forward(m, d)
        else:
            self._refresh(m)
        inputs = [d.time, d.sensordata, *self._history_slots]
        wp.launch(kernels.fill_history, (d.nworld, self._history_slots[0].size), inputs, [d.history])
        for name, saved in held.items():
            wp.copy(getattr(d, name), saved)

    def _refresh(self, model: mjw.Model | None = None) -> None:
        m, d = model or self._m, self._d
        sensors = "sensordata" in self._fields
        if self._fields.keys() & DYNAMIC_FIELDS or (sensors and needs_full_refresh(self.model)):
            mjw.step1(m, d)
            return
        mjw.fwd_kinematics(m, d)
        mjw.com_vel(m, d)
        if sensors:
            mjw.sensor_pos(m, d)
            mjw.sensor_vel(m, d)

    def _replay(self, launches: Callable[[], None]) -> None:
        """Run `launches` as a graph, captured at its first use."""
        name = launches.__name__
        if name not in self._graphs:
            self._graphs[name] = self._capture(launches)
        self._launch(self._graphs[name])

    def _capture(self, launches: Callable[[], None]) -> wp.Graph:
        with wp.ScopedDevice(self._warp_device), self._progress.shown():
            with no_garbage_collection(), wp.ScopedCapture() as capture:
                launches()
            return capture.graph

    def _launch(self, graph: wp.Graph) -> None:
        if self.device.type != "cuda":
            wp.capture_launch(graph)
            return
        # Every GPU's default stream has the handle 0, and Warp launches on whichever GPU is current.
        with torch.cuda.device(self.device):
            wp.capture_launch(graph, stream=_warp_stream(torch.cuda.current_stream(self.device)))

    def _tensor(self, name: str) -> Tensor:
        """A field of the engine's data, sharing its memory."""
        array = getattr(self._d, name)
        # An empty array has a null pointer, which torch will not wrap on CUDA.
        tensor: Tensor = wp.to_torch(array) if array.size else torch.from_numpy(array.numpy()).to(self.device)
        return tensor

    def field(self, name: str) -> Tensor:
        if name not in self._fields:
            self._fields[name] = self._tensor(name)
            if name not in (*STATE_FIELDS, "history"):
                for stale in ("_refresh", "_finish_step"):  # they may need more stages now
                    self._graphs.pop(stale, None)
                self.refresh()
        return self._fields[name]

    def write(self, name: str, values: Tensor, mask: Tensor, columns: slice = slice(None)) -> None:
        masked_copy_(self.field(name), values, mask, columns)

    def param(self, name: str) -> Tensor:
        if name not in self._params:
            if not self.has_param(name):
                return super().param(name)
            shared = model_field(self._m, name)
            self._params[name] = wp.to_torch(shared).repeat_interleave(self.num_envs, dim=0)
            owner = self._m.opt if name.startswith("opt.") else self._m
            setattr(owner, name.removeprefix("opt."), wp.from_torch(self._params[name], dtype=shared.dtype))
            self._graphs.clear()  # they hold the shared array's address
        return self._params[name].view(self.num_envs, *getattr(model_field(self.model, name), "shape", ()))

    def has_param(self, name: str) -> bool:
        owner = mjw.Option if name.startswith("opt.") else mjw.Model
        types = {field.name: field.type for field in dataclasses.fields(owner)}
        per_world = getattr(types.get(name.removeprefix("opt.")), "shape", ())[:1] == ("*",)
        return per_world and model_field(self._m, name).size > 0

    def write_param(self, name: str, values: Tensor, mask: Tensor) -> None:
        target = self.param(name)
        masked_copy_(target, values.to(target.dtype), mask)

    def camera(self, camera: int, width: int, height: int) -> tuple[Tensor, Tensor]:
        new = self._add_eye(lambda: WarpCamera(self.model, self.num_envs, camera, width, height))
        return new.rgb, new.depth

    def rays(self, bundle: RayBundle) -> Tensor:
        return self._add_eye(lambda: WarpRays(bundle, self.num_envs)).distances

    def _add_eye(self, make: Callable[[], _Eye]) -> _Eye:
        self.field("geom_xpos")  # from now on, a refresh poses geoms, cameras and lights
        with wp.ScopedDevice(self._warp_device), self._progress.shown():
            self._eyes.append(new := make())
            new.render(self._m, self._d)  # as with a step, the first must be outside a graph
            wp.synchronize_device()
        self._graphs.pop("_render", None)
        return new

    def render(self) -> None:
        if self._eyes:
            self._replay(self._render)

    def _render(self) -> None:
        for eye in self._eyes:
            eye.render(self._m, self._d)

    def state_dict(self) -> dict[str, Tensor]:
        live = {f"data/{name}": self._tensor(name) for name in (*STATE_FIELDS, *_CARRIED)}
        live |= {f"param/{name}": self.param(name) for name in self._params}
        live |= {"diverged": self.diverged, "overflow": self.overflow, "demand": self.demand}
        return {key: tensor.clone() for key, tensor in live.items()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for key, value in state.items():
            kind, _, name = key.partition("/")
            if kind == "data":
                self._tensor(name).copy_(value)
            else:
                (self.param(name) if kind == "param" else getattr(self, key)).copy_(value)
        self.refresh()

    def compile_seconds(self) -> float:
        return self._progress.seconds

    def bare_stepper(self, nsteps: int) -> Callable[[Tensor], None]:
        with wp.ScopedDevice(self._warp_device):
            d = mjw.make_data(self.model, self.num_envs, naconmax=self._d.naconmax, njmax=self._d.njmax)
            mjw.step(self._m, d)
            for name in (*STATE_FIELDS, "qacc_warmstart"):
                wp.copy(getattr(d, name), getattr(self._d, name))

        def substeps() -> None:
            for _ in range(nsteps):
                mjw.step(self._m, d)

        graph = self._capture(substeps)

        def step(ctrl: Tensor) -> None:
            if d.ctrl.size:
                wp.to_torch(d.ctrl).copy_(ctrl)
            self._launch(graph)

        return step

    def buffer_usage(self) -> dict[str, tuple[float, float | None]]:
        d = self._d
        contacts = int(max(self._tensor("nacon"), self._tensor("ncollision")))  # one pool holds both, for all envs
        rows = int(self._tensor("nefc").max())
        return {"contacts": (contacts / d.nworld, d.naconmax / d.nworld), "constraint_rows": (rows, d.njmax)}

    def explain_overflow(self, demand: Sequence[int]) -> str:
        contacts, rows, bits = demand
        advice = []
        if contacts > self._d.naconmax:
            have, need = self._d.naconmax // self.num_envs, -(-contacts // self.num_envs)
            advice.append(f"mjwarp_nconmax from {have} to at least {need}")
        if rows > self._d.njmax:
            advice.append(f"mjwarp_njmax from {self._d.njmax} to at least {rows}")
        if advice:
            return f"Raise {' and '.join(advice)}."
        return (
            f"MuJoCo Warp reports {mjw.OverflowType(bits).name}. Raise mjwarp_nconmax and mjwarp_njmax, simplify the "
            "colliding shapes, or use backend=mujoco."
        )


@functools.cache
def _warp_stream(stream: torch.cuda.Stream) -> wp.Stream:
    return wp.stream_from_torch(stream)
