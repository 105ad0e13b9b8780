"""`Joints`: some hinge or slide joints of one robot, read and written together."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from unilab.env.sim import Sim, index_for
from unilab.errors import TaskError
from unilab.robots import actuators
from unilab.robots.drives import drives, mimics


@dataclass(frozen=True)
class Owner:
    """What the parts of one robot share."""

    sim: Sim
    prefix: str
    qpos: np.ndarray
    """The whole scene's, with the robot in its default pose."""
    ctrl: np.ndarray
    """The controls that hold it there."""


class Joints:
    """Readings are (num_envs, n), in rad or m.

    Attributes:
        names: In the scene, so with the robot's prefix.
        default_position: (n,).
        position_limits: (2, n): low and high, which are infinite for a joint that has none.
        torque_limits: (2, n): what the model's actuators can exert at rest, before any randomisation.
        speed_limits: (n,): their motors' top speeds, which are infinite for a motor that has none.
    """

    def __init__(self, owner: Owner, ids: Sequence[int]) -> None:
        self._owner, self._ids, sim, model = owner, list(ids), owner.sim, owner.sim.model
        self.names: list[str] = [model.joint(joint).name for joint in ids]
        self._positions, self._velocities = (
            index_for(sim, model.jnt_qposadr[ids]),
            index_for(sim, model.jnt_dofadr[ids]),
        )
        self.default_position = sim.tensor(owner.qpos[model.jnt_qposadr[ids]])
        ranges = np.where(model.jnt_limited[ids, None], model.jnt_range[ids], [-np.inf, np.inf])
        self.position_limits = sim.tensor(ranges.T)
        driven, limits = drives(model), np.zeros((len(ids), 2))
        for row, joint in zip(limits, ids, strict=True):
            if joint in driven:
                row[:] = actuators.torque_limits(model, joint, driven[joint].actuator, driven[joint].gear)
        self.torque_limits = sim.tensor(limits.T)
        self.speed_limits = sim.tensor(
            [actuators.speed_limit(model, driven[x]) if x in driven else np.inf for x in ids]
        )

        ties = {x: tie for x, tie in mimics(model).items() if tie[0] in ids and x not in ids}
        moved = [*ids, *ties]
        self._written = {"qpos": model.jnt_qposadr[moved], "qvel": model.jnt_dofadr[moved]}
        self._written = {name: sim.tensor(x, torch.int64) for name, x in self._written.items()}
        self._leaders = sim.tensor([self._ids.index(leader) for leader, _, _ in ties.values()], torch.int64)
        self._factors, self._offsets = sim.tensor(np.reshape([tie[1:] for tie in ties.values()], (-1, 2)).T)

    def __len__(self) -> int:
        return len(self._ids)

    @property
    def position(self) -> Tensor:
        """In rad, or in m for a slide joint."""
        return self._owner.sim.qpos[:, self._positions]

    @property
    def velocity(self) -> Tensor:
        """In rad/s or m/s."""
        return self._owner.sim.qvel[:, self._velocities]

    @property
    def torque(self) -> Tensor:
        """What the actuators applied in the last substep, after every limit. Zero after a reset."""
        return self._owner.sim.qfrc_actuator[:, self._velocities]

    def write(
        self, mask: Tensor, position: Tensor | float | None = None, velocity: Tensor | float | None = None
    ) -> None:
        """Set them where `mask` is set. Joints that mimic these follow."""
        sim = self._owner.sim
        for field, given in {"qpos": position, "qvel": velocity}.items():
            if given is not None:
                values = broadcast(sim, given, len(self), f"The joints {self.names}")
                if len(self._leaders):
                    following = values.index_select(1, self._leaders) * self._factors
                    values = torch.cat([values, following + self._offsets if field == "qpos" else following], dim=1)
                sim.write(field, getattr(sim, field).index_copy(1, self._written[field], values), mask)


def parts_of(joints: Joints) -> tuple[Owner, list[int]]:
    return joints._owner, joints._ids


def broadcast(sim: Sim, values: Tensor | float, width: int, needed_by: str) -> Tensor:
    """To (num_envs, width)."""
    if isinstance(values, int | float):
        return torch.full((sim.num_envs, width), values, dtype=torch.float32, device=sim.device)
    try:
        return values.float().expand(sim.num_envs, width)
    except (RuntimeError, AttributeError):
        got = tuple(values.shape) if isinstance(values, Tensor) else f"a {type(values).__name__}"
        message = f"{needed_by}: values need the shape {(sim.num_envs, width)} or {(width,)}, not {got}. "
        raise TaskError(None, f"{message}Make a constant with sim.tensor() in setup().", wrong_shape=True) from None
