"""From a policy's action to controls: joint positions, velocities and torques, and end-effector motions."""

import math
from typing import Literal

import mujoco
import numpy as np
import torch
from torch import Tensor

from unilab.errors import ConfigError
from unilab.robots.drives import Kind, can_be_servo, drives
from unilab.robots.ik import InverseKinematics
from unilab.robots.joints import Joints, parts_of
from unilab.robots.names import PerJoint, per_joint
from unilab.robots.robot import Robot
from unilab.robots.rotations import difference

MAX_LEAD = 0.2
"""How far a moving target may run ahead of a blocked joint, in rad or m."""


class _Part:
    """Some columns of an action, and the controls that they set."""

    size: int

    def __init__(self, joints: Joints, kind: Kind, clip: float) -> None:
        if not isinstance(joints, Joints):
            raise ConfigError(f"An action needs joints, not a {type(joints).__name__}. Pass robot.joints(PATTERN).")
        if kind not in ("position", "velocity", "torque", "raw"):
            raise ConfigError(f"There is no kind {kind!r}. Use 'position', 'velocity', 'torque' or 'raw'.")
        self.joints, self._clip = joints, _positive(clip, "clip")
        self._owner, ids = parts_of(joints)
        self._sim, model = self._owner.sim, self._owner.sim.model
        found = drives(model)
        for joint, name in zip(ids, joints.names, strict=True):
            if joint not in found:
                raise ConfigError(f"No actuator drives {name} alone. Leave it out of the action's joints.")
            if kind not in ("raw", found[joint].kind):
                on_tendon = model.actuator_trntype[found[joint].actuator] == mujoco.mjtTrn.mjTRN_TENDON
                way_out = f"Use add_robot(..., control={kind!r})"
                if on_tendon:
                    way_out = "It pulls a tendon, and so stays as it is"
                elif found[joint].kind == "raw" and not can_be_servo(model, found[joint].actuator):
                    way_out = "It is neither a motor nor a servo, and so stays as it is"
                raise ConfigError(
                    f"The actuator of {name} takes a {found[joint].kind} control, and the action is a {kind}. "
                    f"{way_out}. Or give this joint a JointAction of its own, with kind={found[joint].kind!r}."
                )
        self._slopes, self._offsets = np.transpose([(found[joint].slope, found[joint].offset) for joint in ids])
        self._targets: Tensor | None = None

    @property
    def targets(self) -> Tensor:
        """(num_envs, joints): where a moving target has got to. It starts each episode at the joints' positions."""
        if self._targets is None:
            raise ConfigError("Only an action that moves its targets keeps them. Use JointAction(..., relative=True).")
        return self._targets

    def _keep_targets(self) -> None:
        self._targets = self._sim.buffer(f"{self._owner.prefix}joint_targets", len(self.joints), numbered=True)
        self._slope, self._offset = self._sim.tensor(self._slopes), self._sim.tensor(self._offsets)
        self._sim.after_reset(self._start_targets)

    def _start_targets(self, mask: Tensor) -> None:
        torch.where(mask[:, None], self.joints.position, self.targets, out=self.targets)

    def _move_targets(self, speeds: Tensor) -> Tensor:
        positions = self.joints.position
        targets = (self.targets + speeds * self._sim.dt).clamp(positions - MAX_LEAD, positions + MAX_LEAD)
        self.targets.copy_(targets.clamp(*self.joints.position_limits))
        return torch.addcmul(self._offset, self.targets, self._slope)

    def _controls(self, action: Tensor) -> Tensor:
        raise NotImplementedError


class JointAction(_Part):
    """One number for each joint, clipped to ±`clip`.

    Args:
        kind: "position" is a target around the default pose, and "velocity" and "torque" are around zero. The actuators
            must be of that kind. "raw" is any actuator's own control, around the one for the default pose.
        scale: What an action of 1 stands for: one number, or numbers by regular expression, and 1 for other joints.
            By default, ±1 spans a joint's range or its torque limits.
        relative: The action moves a position target, at `scale` rad/s or m/s.

    Attributes:
        scale: (joints,): what an action of 1 adds to the control, or to a moving target in a second.
    """

    def __init__(
        self,
        joints: Joints,
        kind: Kind = "position",
        scale: PerJoint | None = None,
        *,
        clip: float = 1.0,
        relative: bool = False,
    ) -> None:
        super().__init__(joints, kind, clip)
        self.size, sim = len(joints), self._sim
        names = [name.removeprefix(self._owner.prefix) for name in joints.names]
        if isinstance(scale, dict):  # so that what `names` gives can be handed back
            scale = {dict(zip(joints.names, names, strict=True)).get(key, key): x for key, x in scale.items()}
        scales = np.array([_finite(x, "scale") for x in per_joint(scale, dict.fromkeys(names, 1.0), "scale").values()])
        if relative:
            if kind != "position":
                raise ConfigError(f"relative=True moves a position target. Drop it, or drop kind={kind!r}.")
            self._keep_targets()
            self.scale = sim.tensor(scales)
            return
        middle = joints.default_position.cpu().numpy() * (kind == "position")
        if scale is None and kind in ("position", "torque"):
            low, high = (joints.position_limits if kind == "position" else joints.torque_limits).cpu().numpy()
            if unlimited := [name for name, x in zip(joints.names, high - low, strict=True) if not np.isfinite(x)]:
                raise ConfigError(f"The joints {unlimited} have no {kind} limits for an action to span. Give a scale=.")
            middle, scales = (high + low) / 2, (high - low) / 2
        if kind == "raw":
            self._middle, self.scale = sim.tensor(self._owner.ctrl[_control_columns(joints)]), sim.tensor(scales)
        else:
            self._middle = sim.tensor(self._offsets + self._slopes * middle)
            self.scale = sim.tensor(self._slopes * scales)

    def _controls(self, action: Tensor) -> Tensor:
        action = action.clamp(-self._clip, self._clip)
        if self._targets is not None:
            return self._move_targets(action * self.scale)
        return torch.addcmul(self._middle, action, self.scale)


class EndEffectorAction(_Part):
    """Moves an end effector along the world's x, y and z, and then turns it about them: 6 numbers within ±1.

    It moves the joints' position targets, by `InverseKinematics`.

    Args:
        speed: In m/s, for an action of 1.
        turn_speed: In rad/s.
        orientation: Unless it is "driven", there are 3 numbers. "held" is a turn of zero, and "free" is any turn.
    """

    def __init__(
        self,
        robot: Robot,
        speed: float = 0.4,
        turn_speed: float = 1.0,
        *,
        orientation: Literal["driven", "held", "free"] = "driven",
        end_effector: str | None = None,
        joints: Joints | None = None,
    ) -> None:
        if orientation not in ("driven", "held", "free"):
            raise ConfigError(f"There is no orientation {orientation!r}. Use 'driven', 'held' or 'free'.")
        self._ik = InverseKinematics(robot, end_effector, joints)
        super().__init__(self._ik.joints, "position", 1.0)
        self._keep_targets()
        speeds = [_positive(speed, "speed")] * 3 + [_positive(turn_speed, "turn_speed")] * 3
        speeds = speeds if orientation == "driven" else speeds[:3]
        self.size, self._speeds, self._holds = len(speeds), self._sim.tensor(speeds), orientation == "held"

    def toward(self, position: Tensor, quat: Tensor | None = None) -> Tensor:
        """The action that heads for a pose in the world, and settles there: for a policy that gives poses."""
        frame = self._ik.end_effector
        errors = [position - frame.position]
        if self.size > 3:
            errors.append(torch.zeros_like(errors[0]) if quat is None else difference(quat, frame.quat))
        elif quat is not None:
            raise ConfigError("This action cannot turn the end effector. Use orientation='driven', or drop the quat.")
        action = torch.cat(errors, dim=1) / (self._speeds * max(0.25, 2 * self._sim.dt))  # s, to close the gap
        return action / action.abs().amax(dim=1, keepdim=True).clamp(min=1)

    def _controls(self, action: Tensor) -> Tensor:
        twist = self._speeds * action.clamp(-1.0, 1.0)
        turn = twist[:, 3:] if self.size > 3 else torch.zeros_like(twist) if self._holds else None
        return self._move_targets(self._ik.step(twist[:, :3], turn))


class Actions:
    """For `setup`: lays its parts side by side. In `act`, calling it gives the control, (num_envs, nu).

    Servos that no part drives hold their default pose, and other actuators rest.

    Attributes:
        size: The width of the whole action, for the task's `num_actions`.
    """

    def __init__(self, *parts: JointAction | EndEffectorAction) -> None:
        if not parts or not all(isinstance(part, _Part) for part in parts):
            got = ", ".join(type(part).__name__ for part in parts)
            raise ConfigError(f"Actions({got}) needs one or more JointActions or EndEffectorActions, and nothing else.")
        owner, _ = parts_of(parts[0].joints)
        self._controls, self._sizes, sim = [part._controls for part in parts], [part.size for part in parts], owner.sim
        self.size = sum(self._sizes)
        order = [column for part in parts for column in _control_columns(part.joints)]
        names = [name for part in parts for name in part.joints.names]
        if twice := sorted({name for name in names if names.count(name) > 1}):
            raise ConfigError(f"Two actions drive the joints {twice}. Give each joint to one.")
        self._columns = None if order == list(range(sim.model.nu)) else sim.tensor(order, torch.int64)
        self._rest = sim.tensor(owner.ctrl).expand(sim.num_envs, -1)

    def __call__(self, action: Tensor) -> Tensor:
        if action.shape[-1] != self.size:
            raise ConfigError(
                f"The actions take {self.size} numbers, not {action.shape[-1]}. In setup(), set num_actions to that."
            )
        if len(self._controls) == 1:
            controls = self._controls[0](action)
        else:
            pieces = zip(self._controls, action.split(self._sizes, dim=1), strict=True)
            controls = torch.cat([convert(piece) for convert, piece in pieces], dim=1)
        return controls if self._columns is None else self._rest.index_copy(1, self._columns, controls)


def _control_columns(joints: Joints) -> list[int]:
    owner, ids = parts_of(joints)
    found = drives(owner.sim.model)
    return [int(owner.sim.model.actuator_ctrladr[found[joint].actuator]) for joint in ids]


def _finite(value: float, name: str) -> float:
    if not isinstance(value, int | float) or not math.isfinite(value):
        raise ConfigError(f"An action's {name} is {value!r}. Give a finite number.")
    return value


def _positive(value: float, name: str) -> float:
    if not isinstance(value, int | float) or not value > 0:
        raise ConfigError(f"An action's {name} is {value!r}. Give a number above zero.")
    return value
