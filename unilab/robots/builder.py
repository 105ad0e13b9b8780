"""`RobotBuilder`: gives a robot its base, its default pose, and a kind of control for each joint."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping

import mujoco
import numpy as np

from unilab.errors import ConfigError
from unilab.robots import actuators, anatomy, editing, records, stance
from unilab.robots.actuators import Control
from unilab.robots.armature import Armatures
from unilab.robots.drives import can_be_servo, follow_leaders, mimics
from unilab.robots.legged.legs import upright_key
from unilab.robots.motors import Motors, SpeedLine, set_limits, speed_lines
from unilab.robots.names import PerJoint, per_joint

Gains = Callable[[dict[str, list[int]]], Mapping[str, tuple[float, float]]]
"""From each joint's actuators to the kp and kd that would suit it as a position servo."""

_VELOCITY_LAG = 0.1  # s. A velocity servo holds a load as a position servo would after this long


@dataclasses.dataclass(frozen=True)
class Drives:
    """All are by the joint's name."""

    actuators: dict[str, mujoco.MjsActuator]
    kp: dict[str, float]
    kd: dict[str, float]
    armature: dict[str, float]
    inferred_armature: dict[str, float]
    rated_speeds: dict[str, SpeedLine]
    """Of the joints whose URDF has a speed limit."""


class RobotBuilder:
    """It edits `spec`. Errors put `section` before a setting's name.

    Attributes:
        model, data: The robot as it came, with no contacts. They only serve to measure.
        base: Its root body.
        disabled: The flags that its file turns off.
    """

    def __init__(
        self, spec: mujoco.MjSpec, find_base: Callable[[mujoco.MjModel], int], floating: bool | None, section: str
    ) -> None:
        """With `floating`, the base gets a free joint or loses it."""
        self.spec, self._section = spec, section
        self.model = editing.compile_with_names(spec)
        self.base = find_base(self.model)
        if floating is not None and floating != self.is_free:
            self.model = self._with_free_joint() if floating else self._without_free_joint()
        self.disabled = self.model.opt.disableflags
        self.model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_CONTACT
        self.data = mujoco.MjData(self.model)

    @property
    def is_free(self) -> bool:
        return anatomy.is_free(self.model, self.base)

    def _with_free_joint(self) -> mujoco.MjModel:
        if self.model.body_parentid[self.base] or self.model.body_jntnum[self.base]:
            name, problem = self.model.body(self.base).name, "with a free joint or with no joint at all"
            way_out = f"Name another with {self._section}base" if self._section else "Drop floating=True"
            raise ConfigError(f"To float, {name} must be a child of the world, {problem}. {way_out}.")
        return editing.add_free_joint(self.spec, self.model, self.base)

    def _without_free_joint(self) -> mujoco.MjModel:
        spec, model, joint = self.spec, self.model, self.model.joint(self.model.body_jntadr[self.base])
        keys = [(key.name, np.delete(model.key_qpos[key.id], joint.qposadr[0] + np.arange(7))) for key in spec.keys]
        for element in (*spec.keys, spec.joint(joint.name)):
            spec.delete(element)
        for name, qpos in keys:
            spec.add_key(name=name, qpos=qpos)
        return editing.compile_with_names(spec)

    def take_keyframe(self, forward: str | None = None) -> int | None:
        """Put `data` in the keyframe in which the robot stands, if it has one."""
        if (key := upright_key(self.model, self.base, forward)) is not None:
            self.data.qpos[:] = self.model.key_qpos[key]
        mujoco.mj_normalizeQuat(self.model, self.data.qpos)
        mujoco.mj_fwdPosition(self.model, self.data)
        return key

    def take_pose(self, pose: PerJoint | None, joints: Iterable[int]) -> dict[str, float]:
        """Apply the user's `pose` to those `joints`, and move the others to fit. Returns the positions of the first."""
        model, data, setting = self.model, self.data, f"{self._section}pose"
        stance.clip_to_reach(model, data, self.base)
        positions = per_joint(pose, {model.joint(x).name: data.joint(x).qpos[0] for x in joints}, setting)
        for name, position in positions.items():
            data.joint(name).qpos = position
        follow_leaders(model, data.qpos, mimics(model))
        stance.close_loops(model, data, self.base, setting)
        stance.warn_if_out_of_range(model, positions, setting)
        return positions

    def actuators_by_joint(self) -> dict[str, list[int]]:
        return {self.model.joint(x).name: ids for x, ids in anatomy.actuators_by_joint(self.model, self.base).items()}

    def motors(self) -> dict[str, int]:
        """The joints that can be given any kind of control, each with its main actuator, in the order of those."""
        mains = {joint: actuators.main_actuator(self.model, ids) for joint, ids in self.actuators_by_joint().items()}
        return {x: mains[x] for x in sorted(mains, key=mains.__getitem__) if can_be_servo(self.model, mains[x])}

    def drive(
        self,
        controls: Mapping[str, Control],
        usual_gains: Gains,
        kp: PerJoint | None,
        kd: PerJoint | None,
        armature: PerJoint | None,
        motors: Motors | None,
        prefix: str = "",
        walks: bool = False,
    ) -> Drives:
        """Leave one actuator of the given kind on each joint in `controls`. Others, such as rotors, stay."""
        spec, model, mains, elements = self.spec, self.model, self.motors(), list(self.spec.actuators)
        groups = self.actuators_by_joint()
        armatures = Armatures(model, groups, armature, f"{self._section}armature")
        torques = actuators.peak_torques(model, mains, motors)
        lines = speed_lines(motors, spec, model, torques)
        rated = {joint: lines[joint] for joint in lines if joint in records.speed_limits(spec)}
        armatures.allow_speed_limits(rated)
        mujoco.mj_fwdPosition(model, self.data)

        usual = usual_gains({joint: groups[joint] for joint in controls})
        usual = {x: (p, d + _VELOCITY_LAG * p * (controls[x] == "velocity")) for x, (p, d) in usual.items()}
        armatures.allow_gains(usual, torques)
        armatures.allow_ground(usual if walks else {})
        stiffness = {x: usual[x][0] for x, kind in controls.items() if kind == "position"}
        damping = {x: usual[x][1] for x, kind in controls.items() if kind != "torque"}
        if kp and not stiffness:
            instead = f", or set {self._section}kd, which is the gain of {list(damping)}" if damping else ""
            raise ConfigError(f"{self._section}kp is for position servos, and the robot has none. Drop it{instead}.")
        stiffness = per_joint(kp, stiffness, f"{self._section}kp", "driven joint with a position servo")
        stiffness = dict.fromkeys(controls, 0.0) | stiffness
        damping = dict.fromkeys(controls, 0.0) | per_joint(kd, damping, f"{self._section}kd")
        for joint, kind in controls.items():
            if kind == "velocity" and not damping[joint]:
                raise ConfigError(f"With kd=0, the velocity servo of {joint} would do nothing. Raise it.")
            actuators.convert(elements[mains[joint]], model, mains[joint], stiffness[joint], damping[joint])
        actuators.warn_if_unlimited(model, {joint: mains[joint] for joint in controls}, torques)
        driven = {joint: elements[main] for joint, main in mains.items()}
        set_limits(motors, lines, spec, driven)
        spare = sorted(x for joint in controls for x in groups[joint] if x != mains[joint])
        for element in (*spec.keys, *(elements[index] for index in spare)):
            spec.delete(element)
        return Drives(driven, stiffness, damping, armatures.write(spec, prefix), armatures.inferred(), rated)
