"""`Sim`: all that a task sees. It behaves the same on every backend."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar, cast

import mujoco
import numpy as np
import torch
from torch import Tensor

from unilab.backends.base import FIELDS, WRITABLE_FIELDS
from unilab.common.memory import require_memory
from unilab.common.mjmodel import control_range, object_id, require_model_field
from unilab.env.agents import checked_columns
from unilab.env.cameras import seeing_from
from unilab.env.rays import BYTES_PER_RAY, ray_bundle
from unilab.env.step.state_store import Lifetime
from unilab.errors import ConfigError, TaskError, suggest

if TYPE_CHECKING:
    from unilab.env.step.context import StepContext

T = TypeVar("T")
Shape = int | Sequence[int]

_ACTIONS = ("action", "last_action")
_JOINT_WIDTHS = {int(mujoco.mjtJoint.mjJNT_FREE): (7, 6), int(mujoco.mjtJoint.mjJNT_BALL): (4, 3)}
_BODY_FORCES = [int(getattr(mujoco.mjtSensor, f"mjSENS_{name}")) for name in ("ACCELEROMETER", "FORCE", "TORQUE")]
_BYTES_PER_PIXEL = 160  # the renderer's arrays, and the copies that an observation takes on its way out
MAX_IMAGE_SIDE = 4096


class Joint(NamedTuple):
    """What `sim.joint` returns."""

    qpos: Tensor
    """(num_envs, 1); 4 wide for a ball joint and 7 for a free one."""
    qvel: Tensor
    """(num_envs, 1); 3 wide for a ball joint and 6 for a free one."""


class Frame(NamedTuple):
    """What `sim.body` and `sim.site` return."""

    xpos: Tensor
    """(num_envs, 3), in metres, in the world's frame."""
    xquat: Tensor
    """(num_envs, 4), as (w, x, y, z)."""


class Actuator(NamedTuple):
    """What `sim.actuator` returns."""

    ctrl: Tensor
    force: Tensor
    """In the last substep."""


class Camera(NamedTuple):
    """What `sim.camera` returns."""

    rgb: Tensor
    """(num_envs, 3, height, width), in [0, 1]; the first row is the top one."""
    depth: Tensor
    """(num_envs, 1, height, width), in metres along the camera's axis, and 0 where nothing is seen."""


def _looked_up_once(method: Callable[["Sim", str], T]) -> Callable[["Sim", str], T]:
    @functools.wraps(method)
    def cached(sim: "Sim", name: str) -> T:
        return sim.once((method, name), lambda: method(sim, name))

    return cached


class Sim:
    """The state of all envs, as float32 tensors of shape (num_envs, ...).

    `sim.qpos`, `sim.qvel`, `sim.xpos` and so on are MuJoCo's `MjData` fields, which docs/tasks.md lists. The backend
    computes only those that the task reads.

    What is handed out for reading is a live view of memory that the simulator owns. The next step overwrites it:
    clone to keep, and never change it in place. To change the state, use `write`.

    Attributes:
        action: The latest action, before any delay; zero after a reset.
        last_action: The one before it.
        episode_step: int64 (num_envs,), the steps that physics has finished in this episode.
        total_steps: int64 (), the steps that physics has finished so far. A loaded run continues from its count.
        difficulty: (), 1 except while a training eases in. It scales what `randomize` draws at a reset, and pushes.
        dt: Seconds per action.
    """

    action: Tensor
    last_action: Tensor

    def __init__(self, context: "StepContext", dt: float) -> None:
        self._context, self._backend, self._random = context, context.backend, context.random
        self.model, self.num_envs, self.device = self._backend.model, self._backend.num_envs, self._backend.device
        self.dt = dt
        self._made: dict[Hashable, Any] = {}
        self.episode_step = context.view("episode_step", lambda: context.episode_step)
        self.total_steps = context.view("total_steps", lambda: context.total_steps)
        self.difficulty = context.view("difficulty", lambda: context.difficulty)
        low, high = control_range(self.model)
        self._ctrl_middle, self._ctrl_reach = self.tensor((high + low) / 2), self.tensor((high - low) / 2)

    def __getattr__(self, name: str) -> Tensor:
        if name in _ACTIONS:
            return self._context.view(name, lambda: self._context.actions[:, _ACTIONS.index(name)])
        if name not in FIELDS:
            known = [*FIELDS, *(key for key in [*vars(Sim), *vars(self)] if not key.startswith("_"))]
            raise AttributeError(f"Sim has no field {name!r}. {suggest(name, known)}")
        if (
            name == "cfrc_ext"
            and name not in self._context.views
            and not np.isin(self.model.sensor_type, _BODY_FORCES).any()
        ):
            raise ConfigError(
                "MuJoCo computes cfrc_ext only in a model with an accelerometer, force or torque sensor. "
                "Add one, or call unilab.tasks.parts.enable_contact_forces(spec) in build()."
            )
        return self._context.view(name, lambda: self._backend.field(name))

    def __setattr__(self, name: str, value: object) -> None:
        if name in FIELDS:
            raise ConfigError(f"sim.{name} cannot be assigned. To change the state, use sim.write(name, values, mask).")
        super().__setattr__(name, value)

    @_looked_up_once
    def sensor(self, name: str) -> Tensor:
        """(num_envs, dim), in the sensor's units. Force and contact sensors read zero after a reset."""
        sensor = object_id(self.model, "sensor", name)
        return self.sensordata.narrow(1, int(self.model.sensor_adr[sensor]), int(self.model.sensor_dim[sensor]))

    def touched(self, name: str | Sequence[str]) -> Tensor:
        """bool (num_envs,): whether a touch or contact sensor read a force in any substep of this step.

        For a list of sensors it is (num_envs, n). It is False after a reset. A contact sensor needs `data="force"` and
        `reduce="netforce"` or `"maxforce"`.
        """

        def find() -> tuple[Tensor, int | slice | Tensor]:
            touches = self._context.touches
            found = np.vectorize(lambda x: touches.index(object_id(self.model, "sensor", str(x))))(name)
            return self._context.view("touched", lambda: cast(Tensor, touches.flags)), index_for(self, found)

        flags, index = self.once(("touched", name if isinstance(name, str) else tuple(name)), find)
        return flags[:, index]

    @_looked_up_once
    def joint(self, name: str) -> Joint:
        """A joint's position and velocity."""
        positions, velocities = self._joint_columns(name)
        return Joint(self.qpos[:, positions], self.qvel[:, velocities])

    @_looked_up_once
    def body(self, name: str) -> Frame:
        """A body's pose in the world."""
        body = object_id(self.model, "body", name)
        return Frame(self.xpos[:, body], self.xquat[:, body])

    @_looked_up_once
    def site(self, name: str) -> Frame:
        """A site's pose in the world."""
        site = object_id(self.model, "site", name)
        return Frame(self.site_xpos[:, site], self.site_xquat[:, site])

    @_looked_up_once
    def actuator(self, name: str) -> Actuator:
        """An actuator's control and force."""
        model, i = self.model, object_id(self.model, "actuator", name)
        return Actuator(
            self.ctrl.narrow(1, int(model.actuator_ctrladr[i]), int(model.actuator_ctrlnum[i])),
            self.actuator_force.narrow(1, int(model.actuator_outadr[i]), int(model.actuator_outnum[i])),
        )

    def camera(self, name: str, width: int, height: int) -> Camera:
        """What a camera of the model sees in each env, fresh after a step and after a reset. Ask for it in `setup`."""
        key = f"camera({name!r}, {width}, {height})"
        if f"{key}.rgb" not in self._context.views:
            camera = object_id(self.model, "camera", name)
            if not self._backend.capabilities.cameras:
                raise ConfigError(
                    f"The task uses the camera {name!r}, and {type(self._backend).__name__} has no cameras. "
                    "Use backend=mjwarp or backend=cpu."
                )
            if not all(isinstance(side, int) and 1 <= side <= MAX_IMAGE_SIDE for side in (width, height)):
                raise ConfigError(f"sim.{key} needs a width and a height of 1 to {MAX_IMAGE_SIDE} pixels.")
            require_memory(self.num_envs, _BYTES_PER_PIXEL * width * height, self.device, "the camera's resolution")
            with seeing_from(self._backend.model, self._context.camera_near):
                images = self._backend.camera(camera, width, height)
            for kind, image in zip(Camera._fields, images, strict=True):
                self._context.view(f"{key}.{kind}", image.detach)
            self._context.cameras.append((name, width, height))
        return Camera(*(self._context.views[f"{key}.{kind}"] for kind in Camera._fields))

    def rays(
        self,
        frame: str,
        origins: np.typing.ArrayLike,
        directions: np.typing.ArrayLike,
        level: bool = False,
        geoms: Sequence[int] | np.ndarray | None = None,
    ) -> Tensor:
        """(num_envs, n): how far each ray goes, or -1, fresh after a step and after a reset. Ask for it in `setup`.

        `origins` and `directions`, (n, 3), are in the `frame` of a site or a body. With `level`, they turn only with
        its heading. They hit the `geoms` with these ids: by default all that are visible, but for that robot's own.
        """
        if not self._backend.capabilities.rays:
            raise ConfigError(f"{type(self._backend).__name__} casts no rays. Use backend=mjwarp or backend=cpu.")
        if self.is_built:
            raise ConfigError(f"The rays from {frame!r} are asked for too late. Do that in the task's setup().")
        bundle = ray_bundle(self.model, frame, origins, directions, level, geoms)
        require_memory(self.num_envs, BYTES_PER_RAY * len(bundle.origins), self.device, "the number of rays")
        return self._context.view(f"rays({frame!r}, {len(self._context.views)})", lambda: self._backend.rays(bundle))

    def param(self, name: str) -> Tensor:
        """Each env's value of an `MjModel` field, such as "body_mass" or "opt.gravity"."""
        require_model_field(name)
        return self._context.view(f"param({name!r})", lambda: self._backend.param(name))

    def write(self, name: str, values: Tensor | float, mask: Tensor, joint: str | None = None) -> None:
        """Set a state field where `mask` is set; with `joint`, only that joint's part of it.

        `values` is broadcast to all envs. Poses and sensors follow before the task next reads them. To read them in
        the same method costs a refresh, and keeps that part of the step out of a CUDA graph.
        """
        if name not in WRITABLE_FIELDS:
            raise ConfigError(f"sim.write cannot set {name!r}. {suggest(name, WRITABLE_FIELDS)}")
        columns = slice(None)
        if joint is not None:
            if name not in ("qpos", "qvel", "qfrc_applied"):
                raise ConfigError(f"{name!r} has no part for joint {joint!r}. Only qpos, qvel and qfrc_applied do.")
            columns = self._joint_columns(joint)[name != "qpos"]
        field = getattr(self, name)  # which declares it, to the flight recorder too
        shape = field.shape if joint is None else self.joint(joint)[name != "qpos"].shape
        require_mask(mask, self.num_envs)
        if not isinstance(values, Tensor):
            values = torch.full((), values, dtype=torch.float32, device=self.device)
        try:
            values = (values.detach() if values.requires_grad else values).float()
            values = values if values.shape == shape else values.expand(shape)
        except RuntimeError:
            message = f"sim.write({name!r}) needs shape {tuple(shape)}, not {tuple(values.shape)}."
            raise TaskError(None, message, wrong_shape=True) from None
        if self._context.drops_writes:
            return
        if not self._context.may_branch or self._context.is_dry_run or mask.any():
            self._backend.write(name, values, mask, columns)
            self._context.note_write(name)

    def buffer(
        self,
        name: str,
        shape: Shape = (),
        dtype: torch.dtype = torch.float32,
        persistent: bool | Literal["env"] = False,
        per_env: bool = True,
        numbered: bool = False,
    ) -> Tensor:
        """Allocate task state in `setup`: zeros of shape (num_envs, *shape), or just `shape` unless `per_env`.

        Change it in place. It is checkpointed and, if per env and not persistent, zeroed when an episode starts.
        `eval` takes over a persistent one, as a curriculum's stage, but not one with `persistent="env"`.
        With `numbered`, a name that is taken gets a number: that is for a part of which a task may have several.
        """
        if numbered:
            names = (f"{name}{number or ''}" for number in itertools.count())
            name = next(x for x in names if x not in self._context.store.tensors)
        lifetime = Lifetime.EPISODE if per_env and not persistent else Lifetime.CURRICULUM
        lifetime = Lifetime.ENV if persistent == "env" else lifetime
        return self._context.store.allocate(name, lifetime, _as_tuple(shape), dtype, per_env, initial=None)

    def controller_input(self, name: str, values: Tensor) -> Tensor:
        """Returns `values`, (num_envs, ...). An exported controller takes them as its input of this name."""
        return self._context.on_input(name, values)

    def after_physics(self, update: Callable[[], None]) -> None:
        """In `setup`: have a part's `update()` run in each step, before the task's `measure`."""
        self._context.add_hook(self._context.after_physics, update)

    def after_reset(self, start: Callable[[Tensor], None]) -> None:
        """In `setup`: have a part's `start(mask)` run after the task's `reset`."""
        self._context.add_hook(self._context.after_reset, start)

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make()` gave when `key` was first asked for. It is set-up work, even if a step is the first to ask."""
        if key not in self._made:
            self._made[key] = self._context.set_up(make)
        return cast(T, self._made[key])

    @property
    def is_built(self) -> bool:
        """The dry run is over, so the step can take on no more work."""
        return self._context.is_built

    @property
    def is_calm(self) -> bool:
        """In a check of symmetry or of an export: leave out all noise. Draws in `observe` are then their middle."""
        return self._random.is_calm

    def add_agent(self, name: str, actions: Iterable[int]) -> None:
        """In `setup`: an agent that chooses these action columns, and sees the observation group of its own name."""
        if self._context.is_set_up:
            raise ConfigError(f"The agent {name!r} is added too late. Call sim.add_agent() in the task's setup().")
        self._context.agents[name] = checked_columns(name, actions, self._context.agents)

    def tensor(self, values: Tensor | np.typing.ArrayLike, dtype: torch.dtype = torch.float32) -> Tensor:
        """A constant on the device. This copies from the host, so call it in `setup` only."""
        if isinstance(values, Tensor):
            return values.detach().to(self.device, dtype, copy=True)
        return torch.tensor(np.asarray(values), dtype=dtype, device=self.device)

    def reward_weight(self, term: str) -> Tensor:
        """The term's weight, of shape (). A curriculum may change it in place; it is checkpointed."""
        return self._context.reward_weight(term)

    def scale_action(self, action: Tensor) -> Tensor:
        """Clip to [-1, 1] and map that onto each control's range. A control with no range keeps [-1, 1]."""
        return torch.addcmul(self._ctrl_middle, action.clamp(-1.0, 1.0), self._ctrl_reach)

    def uniform(self, low: Tensor | float, high: Tensor | float, shape: Shape) -> Tensor:
        """Draws from [low, high). `shape` is the whole shape, such as (sim.num_envs, 3) or `sim.qpos.shape`."""
        drawn = self._random.take(_as_tuple(shape))
        if isinstance(low, Tensor) and isinstance(high, Tensor) and all(_alike(x, drawn) for x in (low, high)):
            return torch.lerp(low, high, drawn)
        if isinstance(low, Tensor) or isinstance(high, Tensor):
            return drawn * (high - low) + low
        return torch.rsub(drawn, low, alpha=low - high)  # the same, in one operation

    def normal(self, mean: Tensor | float, std: Tensor | float, shape: Shape) -> Tensor:
        """Gaussian draws. `shape` is the whole shape, as for `uniform`."""
        centred = self.uniform(-1.0, 1.0, shape).clamp_(min=2**-24 - 1)  # erfinv(-1) is infinite
        return centred.erfinv_() * (math.sqrt(2) * std) + mean

    def randint(self, low: int, high: int, shape: Shape) -> Tensor:
        """int64 draws from `low` up to, but not including, `high`."""
        return (self._random.take(_as_tuple(shape)) * (high - low)).long().clamp_(max=high - low - 1) + low

    def _joint_columns(self, name: str) -> tuple[slice, slice]:
        joint = object_id(self.model, "joint", name)
        nq, nv = _JOINT_WIDTHS.get(int(self.model.jnt_type[joint]), (1, 1))
        position, velocity = int(self.model.jnt_qposadr[joint]), int(self.model.jnt_dofadr[joint])
        return slice(position, position + nq), slice(velocity, velocity + nv)


def index_for(sim: Sim, ids: int | Sequence[int] | np.ndarray) -> int | slice | Tensor:
    """An index for the device: a slice if they follow one another, since that gives a view and costs no kernel."""
    array = np.asarray(ids)
    if not array.ndim:
        return int(array)
    return slice(int(array[0]), int(array[-1]) + 1) if (np.diff(array) == 1).all() else sim.tensor(array, torch.int64)


def require_mask(mask: object, num_envs: int) -> None:
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool or mask.shape != (num_envs,):
        message = f"A mask must be a bool tensor of shape ({num_envs},), not {describe(mask)}."
        raise TaskError(None, message, wrong_shape=True)


def describe(value: object) -> str:
    """A value's kind, for an error message."""
    if isinstance(value, Tensor):
        return f"a {str(value.dtype).removeprefix('torch.')} tensor of shape {tuple(value.shape)}"
    return f"a value of type {type(value).__name__}"


def _alike(first: Tensor, second: Tensor) -> bool:
    return (first.dtype, first.device) == (second.dtype, second.device)


def _as_tuple(shape: Shape) -> tuple[int, ...]:
    return tuple(shape) if isinstance(shape, Sequence) else (shape,)
