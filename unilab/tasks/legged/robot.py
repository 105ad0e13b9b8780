"""`LeggedTask`: a task's settings for its robot, and the `build` that infers those left out."""

import logging
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import mujoco
import numpy as np
from pydantic import Field

from unilab.env.config import Count, Positive, Randomize
from unilab.env.task import Task
from unilab.errors import ConfigError, suggest
from unilab.tasks.ground import ground_geoms
from unilab.tasks.legged import anatomy, edits, physics, servos, stance
from unilab.tasks.legged.servos import PerJoint
from unilab.tasks.robots import load_robot
from unilab.tasks.terrain import Terrain

log = logging.getLogger(__name__)

STAND = "unilab_stand"
"""The keyframe of the standing pose, with the soles at height zero."""

_DEFAULT_ROBOT = Path(__file__).parents[1] / "models" / "quadruped.xml"
_Names = Annotated[list[str], Field(min_length=1)]
_Gain = Annotated[float, Field(ge=0)]


class LeggedTask(Task):
    """A setting that is None is worked out from the model, and filled in by `build`."""

    robot: str | None = None
    """An MJCF file or `menagerie:NAME`, with or without a floor. None is a small quadruped that ships with unilab."""
    base: str | None = None
    feet: _Names | None = None
    joints: _Names | None = None
    """The joints that actions drive, in order. Servos hold the robot's other driven joints in the standing pose."""
    pose: PerJoint | None = None
    """Standing angles, in rad."""
    height: Positive | None = None
    """Of the base above the ground when standing, in m."""
    kp: Positive | dict[str, Positive] | None = None
    kd: _Gain | dict[str, _Gain] | None = None
    action_scale: Positive | dict[str, Positive] | None = None
    """How far an action of 1 moves a joint's target from the standing pose."""
    collisions: Literal["feet", "all"] = "feet"
    """Which of the robot's colliders stay on. With "feet", a fall is told from the base's height and tilt."""
    keep_solver: bool = False
    """Keep the model's integrator, solver and friction cone, in place of faster ones."""
    terrain: Terrain | None = None
    """Generated ground, in place of the scene's."""

    decimation: Count | None = None  # type: ignore[assignment]
    randomize: list[Randomize] | None = None  # type: ignore[assignment]

    def build(self) -> mujoco.MjSpec:
        spec = load_robot(self.robot or str(_DEFAULT_ROBOT))
        self.robot = self.robot and _absolute(self.robot)
        model = edits.compile_with_names(spec)
        base = anatomy.find_base(model) if self.base is None else anatomy.find_id(model, "body", self.base, "base")
        self.base = model.body(base).name
        if not anatomy.is_free(model, base):
            model = edits.add_free_joint(spec, model, base)
        report = {"base": f"{self.base}, of a robot of {model.body_subtreemass[base]:.3g} kg"}
        report["removed"] = f"the model's sensors ({model.nsensor}) and keyframes ({model.nkey})"

        data, feet = self._stand(model, base, report)
        soles = anatomy.soles(model, data, base, feet)
        clearance = data.xpos[base, 2] - anatomy.bottoms(model, data, np.concatenate(soles)).min()
        if clearance < 1e-3:
            raise ConfigError(f"The feet {self.feet} are not below the base when standing. Set task.pose or task.feet.")
        self.height = self.height or round(float(clearance), 4)
        report["height"] = f"{self.height:.3f} m"
        data.qpos[model.jnt_qposadr[model.body_jntadr[base]] + 2] = clearance
        mujoco.mj_kinematics(model, data)

        edits.replace_sensors(spec, model, data, base, soles)
        targets, shake = self._make_servos(spec, model, data, base, report)
        self._set_contacts(spec, model, base, np.concatenate(soles), report)
        for key in list(spec.keys):
            spec.delete(key)
        spec.add_key(name=STAND, qpos=data.qpos, ctrl=targets)
        self._set_time_step(spec, model, shake, report)
        if self.terrain:  # only now, since the time step was tried on a flat floor
            spec.delete(spec.geom(physics.FLOOR))
            self.terrain.add_to(spec, self.rng)

        rows = "".join(f"\n  {name:<12}{text}" for name, text in report.items())
        log.info("Robot %s. A task.KEY setting replaces what was inferred.%s", self.robot or _DEFAULT_ROBOT.name, rows)
        return spec

    def _stand(self, model: mujoco.MjModel, base: int, report: dict[str, str]) -> tuple[mujoco.MjData, list[int]]:
        """The standing pose, and the feet."""
        model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_CONTACT  # this model only serves to measure
        data, key = mujoco.MjData(model), stance.standing_key(model)
        if key is not None:
            data.qpos[:] = model.key_qpos[key]
        mujoco.mj_normalizeQuat(model, data.qpos)
        driven = {model.joint(joint).name: model.jnt_qposadr[joint] for joint in anatomy.joint_actuators(model, base)}

        def apply_setting() -> dict[str, float]:
            pose = servos.per_joint(self.pose, {name: data.qpos[address] for name, address in driven.items()}, "pose")
            data.qpos[list(driven.values())] = list(pose.values())
            mujoco.mj_kinematics(model, data)
            return pose

        apply_setting()
        if self.feet is None:
            self.feet = [model.body(foot).name for foot in anatomy.find_feet(model, data, base)]
        feet = [anatomy.find_id(model, "body", name, "feet") for name in self.feet]
        for foot in feet:
            if model.body_rootid[foot] != base or not anatomy.leg_joints(model, foot):
                raise ConfigError(
                    f"task.feet names {model.body(foot).name!r}, which is not on a limb of {self.base!r}."
                )
            if not len(anatomy.link_geoms(model, anatomy.solid_geoms(model, base), foot)):
                raise ConfigError(f"task.feet names {model.body(foot).name!r}, which has no collider. Name its parent.")
        source = "task.pose over " * (self.pose is not None)
        if key is None and self.pose is None:
            stance.bend_legs(model, data, base, feet)
            source += "the legs' geometry (no keyframe is named home or stand)"
        else:
            source += "the model as drawn" if key is None else f"keyframe {model.key(key).name or key!r}"
        self.pose = apply_setting()
        stance.close_loops(model, data, base)
        report |= {"feet": ", ".join(self.feet), "pose": f"from {source}"}
        return data, feet

    def _make_servos(
        self, spec: mujoco.MjSpec, model: mujoco.MjModel, data: mujoco.MjData, base: int, report: dict[str, str]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Leave one servo per driven joint. Returns each one's standing target, and its action scale."""
        assert self.height is not None
        driven = {model.joint(joint).name: index for joint, index in anatomy.joint_actuators(model, base).items()}
        actuators = list(spec.actuators)
        usable = {joint: index for joint, index in driven.items() if servos.can_be_servo(model, index)}
        odd = [
            x.name or x.target
            for x in actuators
            if x.target not in usable and not _drives_another_robot(model, x.id, base)
        ]
        if odd and self.joints is None:
            raise ConfigError(
                f"The actuators {odd} are not motors or servos on a hinge or slide joint. "
                "Replace them, or leave them out by listing the joints to drive in task.joints=[A,B]."
            )
        self.joints = self.joints or list(usable)
        for name in self.joints:
            if name not in usable or self.joints.count(name) > 1:
                raise ConfigError(
                    f"task.joints lists {name!r} twice, or it has no motor or servo. {suggest(name, usable)}"
                )

        inferred = {
            joint: servos.gains(model, i, model.body_subtreemass[base], self.height) for joint, i in usable.items()
        }
        self.kp = kp = servos.per_joint(self.kp, {joint: gains[0] for joint, gains in inferred.items()}, "kp")
        self.kd = kd = servos.per_joint(self.kd, {joint: gains[1] for joint, gains in inferred.items()}, "kd")
        slides = {name: model.joint(name).type == mujoco.mjtJoint.mjJNT_SLIDE for name in self.joints}
        scales = {name: 0.25 * (self.height / 3 if slide else 1) for name, slide in slides.items()}
        self.action_scale = scales = servos.per_joint(self.action_scale, scales, "action_scale")
        for joint, index in usable.items():
            servos.make_servo(actuators[index], model, index, kp[joint], kd[joint])
        dropped = [actuator for index, actuator in enumerate(actuators) if index not in usable.values()]
        if dropped:
            report["removed"] += f"; actuators {', '.join(actuator.name or actuator.target for actuator in dropped)}"
        for actuator in dropped:
            spec.delete(actuator)

        motors = sum(not servos.is_servo(model, index) for index in usable.values())
        report["joints"] = (
            f"{len(self.joints)} driven, {len(usable) - len(self.joints)} held; {motors} motors became servos"
        )
        for joint in self.joints:
            values = f"pose {data.joint(joint).qpos[0]:6.3f}  kp {kp[joint]:<6.4g} kd {kd[joint]:<6.3g}"
            name = joint.ljust(max(map(len, self.joints)))
            report["joints"] += f"\n    {name}  {values} action_scale {scales[joint]:.3g}"
        return np.array([data.joint(joint).qpos[0] for joint in usable]), np.array(
            [scales.get(joint, 0) for joint in usable]
        )

    def _set_contacts(
        self, spec: mujoco.MjSpec, model: mujoco.MjModel, base: int, soles: np.ndarray, report: dict[str, str]
    ) -> None:
        geoms = list(spec.geoms)
        ground = [geoms[geom] for geom in ground_geoms(model)]
        report["ground"] = "generated terrain" if self.terrain else "the scene's own" if ground else "a floor was added"
        others = [geoms[geom] for geom in np.setdiff1d(anatomy.solid_geoms(model, base), soles)]
        feet = [geoms[geom] for geom in soles]
        if self.terrain:
            for geom in ground:
                spec.delete(geom)
        if self.terrain or not ground:
            ground = [physics.add_floor(spec)]
        physics.set_colliders(spec, ground, feet, others, self.collisions == "feet")
        off = f"with sliding friction only; {len(others)} others are off (task.collisions=all keeps them)"
        report["colliders"] = (
            f"{len(soles)} on the feet, {off if self.collisions == 'feet' else f'and {len(others)} others'}"
        )
        if self.randomize is None:
            self.randomize = _usual_randomization(self.base or "", [geom.name for geom in feet], self.height or 0)

    def _set_time_step(
        self, spec: mujoco.MjSpec, model: mujoco.MjModel, shake: np.ndarray, report: dict[str, str]
    ) -> None:
        changes = [] if self.keep_solver else physics.set_solver(spec, bool(model.neq or model.jnt_stiffness.any()))
        if self.sim_dt is None:
            self.decimation = self.decimation or physics.fewest_substeps(spec.compile(), 0, shake)
            self.sim_dt = physics.CONTROL_PERIOD / self.decimation
        self.decimation = self.decimation or max(1, round(physics.CONTROL_PERIOD / self.sim_dt))
        report["time step"] = f"sim_dt {model.opt.timestep:g} -> {self.sim_dt:g} s, decimation {self.decimation}"
        report["solver"] = f"{', '.join(changes)} (task.keep_solver=true keeps them)" if changes else "the model's"
        spec.option.timestep = self.sim_dt


def _absolute(robot: str) -> str:
    return robot if robot.startswith("menagerie:") else str(Path(robot).expanduser().resolve())


def _drives_another_robot(model: mujoco.MjModel, actuator: int, base: int) -> bool:
    on_joint = model.actuator_trntype[actuator] == mujoco.mjtTrn.mjTRN_JOINT
    return bool(on_joint and model.body_rootid[model.jnt_bodyid[model.actuator_trnid[actuator, 0]]] != base)


def _usual_randomization(base: str, soles: Sequence[str], height: float) -> list[Randomize]:
    shift = round(0.03 * math.sqrt(height), 4)
    return [
        Randomize(field="geom_friction", names="|".join(map(re.escape, soles)), range=(0.7, 1.3)),
        Randomize(field="actuator_gainprm", range=(0.9, 1.1)),
        Randomize(field="body_mass", range=(0.9, 1.1), when="startup"),
        Randomize(field="body_ipos", names=re.escape(base), op="add", range=(-shift, shift), when="startup"),
    ]
