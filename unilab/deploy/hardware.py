"""What a real robot reads and is sent, and where its model has those."""

from collections.abc import Mapping
from typing import Any

import mujoco
import numpy as np
import torch
from torch import Tensor

from unilab.errors import ConfigError
from unilab.learning.action_metadata import describe_actuators
from unilab.robots import anatomy
from unilab.robots.drives import drives, mimics


class Hardware:
    """Each driven joint has an encoder, and a floating base has an IMU.

    Attributes:
        joints: Their names, in the order of the readings and the targets.
        base: The floating body, or None.
    """

    def __init__(self, model: mujoco.MjModel) -> None:
        self._model, self._drives = model, drives(model)
        if not self._drives:
            raise ConfigError("No actuator drives a hinge or a slide joint, so there are no joint targets to export.")
        ids = list(self._drives)
        self.joints: list[str] = [model.joint(x).name for x in ids]
        self.positions, self.velocities = (torch.tensor(x[ids]).long() for x in (model.jnt_qposadr, model.jnt_dofadr))
        self._places = {"joint_positions": ("qpos", self.positions), "joint_velocities": ("qvel", self.velocities)}
        root, *others = set(model.body_rootid[model.jnt_bodyid[ids]].tolist())
        self.base = model.body(root).name if not others and anatomy.is_free(model, root) else None
        if self.base is not None:
            position, velocity = (int(x[model.body_jntadr[root]]) + 3 for x in (model.jnt_qposadr, model.jnt_dofadr))
            imu = {"gyro": ("qvel", velocity + torch.arange(3)), "quat": ("qpos", position + torch.arange(4))}
            self._places = imu | self._places

        self._actuators = describe_actuators(model, [x.actuator for x in self._drives.values()])
        self.controls = torch.tensor([model.actuator_ctrladr[x.actuator] for x in self._drives.values()]).long()
        self._offset, self._slope = torch.tensor([(x.offset, x.slope) for x in self._drives.values()]).float().T
        ranges = torch.tensor([x or (-torch.inf, torch.inf) for x in self._actuators["ctrl_range"]]).float().T
        self.target_range = ((ranges - self._offset) / self._slope).sort(dim=0).values

    def read(self, qpos: Tensor, qvel: Tensor) -> dict[str, Tensor]:
        state = {"qpos": qpos, "qvel": qvel}
        return {name: state[field][:, columns] for name, (field, columns) in self._places.items()}

    def write(self, readings: Mapping[str, Tensor], qpos: Tensor, qvel: Tensor) -> None:
        """The opposite, in place. Joints that mimic a driven one follow."""
        state, model = {"qpos": qpos, "qvel": qvel}, self._model
        for name, (field, columns) in self._places.items():
            state[field].index_copy_(1, columns, readings[name])
        for joint, (leader, factor, offset) in mimics(model).items():
            if leader in self._drives and joint not in self._drives:
                qpos[:, model.jnt_qposadr[joint]] = offset + factor * qpos[:, model.jnt_qposadr[leader]]
                qvel[:, model.jnt_dofadr[joint]] = factor * qvel[:, model.jnt_dofadr[leader]]

    def targets(self, ctrl: Tensor) -> Tensor:
        """In the joints' own units, and within the controls' ranges."""
        return ((ctrl.index_select(1, self.controls) - self._offset) / self._slope).clamp(*self.target_range)

    def describe(self) -> dict[str, Any]:
        """For the metadata: each joint's drive."""
        own, gears = self._actuators, np.array([x.gear for x in self._drives.values()])
        torques = [x and sorted(gear * end for end in x) for x, gear in zip(own["force_range"], gears, strict=True)]
        return {
            "joints": self.joints,
            "base": self.base,
            "target_kinds": [x.kind for x in self._drives.values()],
            **{gain: (own[gain] * gears**2).tolist() for gain in ("kp", "kd")},
            "torque_range": torques,
            "max_speed": [x and x / abs(gear) for x, gear in zip(own["max_speed"], gears.tolist(), strict=True)],
            "stall_torque": [x and x * abs(gear) for x, gear in zip(own["stall_torque"], gears.tolist(), strict=True)],
            "delay": own["delay"],
        }
