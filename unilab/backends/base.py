"""What a physics engine must provide to run under `TorchEnv`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import mujoco
import numpy as np
import torch
from torch import Tensor

from unilab.common.mjmodel import model_field
from unilab.errors import ConfigError

MAX_STATE = 1e6
"""A position or velocity this large has diverged, even though it is finite."""

WRITABLE_FIELDS = ("qpos", "qvel", "act", "xfrc_applied", "qfrc_applied", "mocap_pos", "mocap_quat")
STATE_FIELDS = (*WRITABLE_FIELDS, "ctrl", "time")
KINEMATIC_FIELDS = (
    *("xpos", "xquat", "xipos", "xiquat", "xanchor", "xaxis", "geom_xpos", "geom_xquat", "site_xpos", "site_xquat"),
    *("subtree_com", "cinert", "cdof", "cvel", "ten_length"),
)
DYNAMIC_FIELDS = ("actuator_length", "actuator_velocity", "ten_velocity", "qfrc_bias", "qfrc_passive")
FORCE_FIELDS = ("actuator_force", "qfrc_actuator", "qfrc_constraint", "qacc", "cfrc_ext")
"""These, like force and contact sensors, hold the last substep's values, and zero after a reset.

`cfrc_ext` alone is solved again at the step's final state, under its control, which costs about one more substep.
"""
FIELDS = (*STATE_FIELDS, *KINEMATIC_FIELDS, *DYNAMIC_FIELDS, *FORCE_FIELDS, "sensordata")


@dataclass(frozen=True)
class Capabilities:
    """What a backend can do, beside `has_param`. The env refuses, when it is built, any setting that needs more."""

    on_host: bool = True
    """Fields live in host memory, so the env may branch on them. If False, it never reads them and can use graphs."""
    cameras: bool = False
    """It has `camera` and `render`. Videos and the viewer need neither: they draw any backend's state."""
    history: bool = False
    """`field` and `write` take "history" too, so that a delayed servo can start an episode at rest."""
    rays: bool = False
    """It has `rays` and `render`."""


@dataclass(frozen=True)
class RayBundle:
    """Rays that move with a frame, which is at `pos` and `quat` in a `body`."""

    body: int
    pos: np.ndarray
    quat: np.ndarray
    level: bool
    """They turn only with the heading of the frame's x axis, and not with its tilt."""
    origins: np.ndarray
    directions: np.ndarray
    """(n, 3) in that frame, as `origins` is. Each has length 1."""
    geoms: np.ndarray
    """bool (ngeom,): those that they can hit."""


class Backend(ABC):
    """`num_envs` simulations of one model. `unilab.testing.check_backend` tests an implementation.

    A mask is a bool tensor of shape (num_envs,). Every tensor handed out keeps its address for the backend's life.
    `write` and `write_param` may run inside a captured torch graph, so off the host, or for `compile=True`, they use
    torch operations only.

    Attributes:
        device: Where fields live, and so where the task runs.
        diverged: Mask of the envs whose physics blew up since their last `reset`.
        overflow: Mask of the envs that lost contacts or constraints since their last `reset`.
        demand: int32 (k,) peak figures for `explain_overflow`.
    """

    capabilities = Capabilities()

    def __init__(self, model: mujoco.MjModel, num_envs: int, device: torch.device) -> None:
        self.model, self.num_envs, self.device = model, num_envs, device
        self.diverged = torch.zeros(num_envs, dtype=torch.bool, device=device)
        self.overflow = torch.zeros(num_envs, dtype=torch.bool, device=device)
        self.demand = torch.zeros(0, dtype=torch.int32, device=device)

    @abstractmethod
    def step_tensor(self, ctrl: Tensor, nsteps: int = 1) -> None:
        """Hold `ctrl`, (num_envs, nu), for `nsteps` physics steps, then refresh every env.

        Non-finite controls act as zeros. An env that blows up is flagged in `diverged` and put back in the model's
        initial state, so fields are always finite afterwards.
        """

    @abstractmethod
    def reset(self, mask: Tensor) -> None:
        """Restore the model's initial state and clear both flags. Derived fields follow at `refresh`."""

    @abstractmethod
    def refresh(self) -> None:
        """Bring poses, velocities and their sensors up to date with every `write` and `reset`."""

    @abstractmethod
    def field(self, name: str) -> Tensor:
        """The live, float32, (num_envs, ...) value of the `MjData` field `name`, one of `FIELDS`. Never write to it.

        A backend need only keep the fields that were asked for, so the first call for a name may be slow.
        """

    @abstractmethod
    def write(self, name: str, values: Tensor, mask: Tensor, columns: slice = slice(None)) -> None:
        """Set `field(name)[:, columns]` to `values`, of that same shape, where `mask` is set."""

    def param(self, name: str) -> Tensor:
        """The float32, (num_envs, ...) value of an `MjModel` field such as "body_mass" or "opt.gravity"."""
        nominal = torch.tensor(model_field(self.model, name), dtype=torch.float32, device=self.device)
        return nominal.expand(self.num_envs, *nominal.shape)

    def has_param(self, name: str) -> bool:
        """Whether `write_param` can give this model field a value per env."""
        return False

    def write_param(self, name: str, values: Tensor, mask: Tensor) -> None:
        """Set `param(name)` where `mask` is set. The caller also writes the constants that derive from it."""
        raise NotImplementedError

    def camera(self, camera: int, width: int, height: int) -> tuple[Tensor, Tensor]:
        """A camera's live colours, (num_envs, 3, height, width) in [0, 1], and depth, (num_envs, 1, height, width).

        Depth is in metres along the camera's axis, and 0 where nothing is seen. Both change only in `render`.
        """
        raise NotImplementedError

    def rays(self, bundle: RayBundle) -> Tensor:
        """The live distances, (num_envs, n), as `mj_ray` gives them: -1 for a miss. They change only in `render`."""
        raise NotImplementedError

    def render(self) -> None:  # noqa: B027  (optional for subclasses)
        """Bring every `camera` and all `rays` that were asked for up to date with the refreshed state."""

    def track_touches(self, touched: Tensor, columns: Sequence[tuple[int, int]]) -> bool:
        """From now on, set `touched[env, i]` in each substep in which `sensordata[env, start:stop]` is not all zero.

        `columns[i]` is (start, stop). The caller clears `touched`. A backend that returns False does none of this, and
        is then stepped one substep at a time, which is slower.
        """
        return False

    def start_delayed_sensors(self) -> bool:
        """From now on, `refresh` fills the history of each sensor with a delay or an interval, in envs at time zero.

        It gets what the sensor would read without them, while no actuator exerts a force. With a backend that returns
        False, a model that has such a sensor is refused.
        """
        return False

    @abstractmethod
    def state_dict(self) -> dict[str, Tensor]:
        """A copy of all that the next step depends on, in the engine's own precision."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Restore a `state_dict` in place."""

    def _require_control(self, ctrl: Tensor) -> None:
        if ctrl.shape != (shape := (self.num_envs, self.model.nu)):
            raise ConfigError(f"A control has shape (num_envs, nu) = {shape}, not {tuple(ctrl.shape)}.")

    def explain_overflow(self, demand: Sequence[int]) -> str:
        """Which setting to raise, and how far, given a host copy of `demand`."""
        return "Give the engine more room for contacts and constraints."

    def close(self) -> None:  # noqa: B027  (optional for subclasses)
        """Release what garbage collection would not."""

    # The rest is optional, is for `unilab bench`, and may wait for the device.

    def compile_seconds(self) -> float:
        """How long it has spent compiling kernels so far."""
        return 0.0

    def bare_stepper(self, nsteps: int) -> Callable[[Tensor], None] | None:
        """A step of a copy of the engine alone, which starts from the present state."""
        return None

    def buffer_usage(self) -> dict[str, tuple[float, float | None]]:
        """How much of each of the engine's buffers is in use, and their room."""
        return {}


def masked_copy_(target: Tensor, values: Tensor, mask: Tensor, columns: slice = slice(None)) -> None:
    """`target[mask, columns] = values[mask]`, without the host read that boolean indexing makes."""
    target = target if columns == slice(None) else target[:, columns]
    torch.where(mask.view(-1, *[1] * (target.ndim - 1)), values, target, out=target)
