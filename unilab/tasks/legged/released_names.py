"""Attributes of `Velocity` that users' subclasses, and the env states of their runs, know from an earlier release."""

from operator import attrgetter
from typing import Any

import mujoco
import torch

from unilab.env.sim import Sim


def _stored_as(name: str) -> Any:
    return property(attrgetter(name), lambda task, value: setattr(task, name, value))


class ReleasedNames:
    """Each value stays under its released name, so a subclass that reads or assigns that one still works."""

    _standing_height = _stored_as("tall")
    _gait_seconds = _stored_as("stride")
    _swing_height = _stored_as("lift")
    _nominal_torque = _stored_as("usual_torque")
    _qpos_indices = _stored_as("positions")
    _qvel_indices = _stored_as("speeds")
    _action_scales = _stored_as("scales")

    def _keep_for_subclasses(self, sim: Sim, stand: mujoco.MjData, joints: list[int], num_feet: int) -> None:
        """`Velocity` itself reads none of these."""
        self.servos = sim.tensor([list(sim.model.actuator_trnid[:, 0]).index(joint) for joint in joints], torch.int64)
        self.stand_ctrl = sim.tensor(stand.ctrl)
        self.foot_sensors = {
            kind: [sim.sensor(f"foot{i}_{kind}") for i in range(num_feet)]
            for kind in ("position", "velocity", "contact")
        }
