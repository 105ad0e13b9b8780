"""From a legged robot's file and the user's settings to a scene, and to the values of the settings left out."""

import logging
import re
import warnings
from typing import Any, NamedTuple

import mujoco
import numpy as np

from unilab.config.env import MAX_SUBSTEPS
from unilab.env.scene import stored_model
from unilab.errors import ConfigError, suggest
from unilab.robots import actuators, anatomy, records, stance
from unilab.robots.armature import STABLE_STEP, describe
from unilab.robots.builder import Control, RobotBuilder
from unilab.robots.ground import add_floor, ground_geoms
from unilab.robots.legged import legs, physics, sensors, wheels
from unilab.robots.legged.randomization import default_randomization
from unilab.robots.legged.servos import Servo, infer_servos, wheel_servos
from unilab.robots.legged.settings import LeggedSettings
from unilab.robots.legged.stance_check import SECONDS, ankle_trim, stance_problem, stiffened
from unilab.robots.loading import absolute, read_robot
from unilab.robots.motors import LINEAR, SHORTEST_STEP, set_delays, shortest_delay, speed_lines
from unilab.robots.names import PerJoint, per_joint
from unilab.robots.solver import set_solver

log = logging.getLogger(__name__)

STAND = "unilab_stand"
"""The keyframe of the standing pose, with the soles at height zero."""
MIN_HEIGHT = 0.55
"""A base below this share of its standing height has fallen."""

_DEFAULT_ROBOT = "unilab:quadruped"
_CASTER_GAP = 0.01  # m above the ground, within which anything but a wheel props the robot up
_SHAKE = 0.5  # action scales: the noise of a new policy, which the time step must bear


class Idle(NamedTuple):
    """For the joints that walking does not need, in rad: as in `LeggedTask`."""

    action_scale: float
    give: float


def legged_scene(
    given: LeggedSettings, idle: Idle, keep_ground: bool, bumps_its_body: bool = False
) -> tuple[mujoco.MjSpec, dict[str, Any]]:
    """Unless `keep_ground`, the scene's own ground gives way to a floor. `given` stays as it is.

    With `bumps_its_body`, more than the feet will touch the ground, so by default the other colliders stay on.
    """
    draft = _Draft(given, given.pose, idle, keep_ground, bumps_its_body)
    feet = [draft.trial.body(name).id for name in draft.found["feet"]]
    balances = len(draft.found["wheels"]) == len(feet) <= 2 and not draft.has_casters  # no pose would keep it up

    def for_the_pose(trial: mujoco.MjModel) -> mujoco.MjModel:
        """On the gains of real drives, no pose keeps a biped up."""
        return stiffened(trial) if len(feet) <= 2 else trial

    problem = None if balances else stance_problem(for_the_pose(draft.trial))
    if problem and given.pose is None and (trim := ankle_trim(for_the_pose(draft.trial), feet)):
        source, pose = draft.report["pose"], {name: x + trim.get(name, 0.0) for name, x in draft.found["pose"].items()}
        draft = _Draft(given, pose, idle, keep_ground, bumps_its_body)
        draft.report["pose"] = f"{source}; the ankles then turned to keep it upright"
        problem = stance_problem(for_the_pose(draft.trial))
    tried = "zero actions" if len(feet) > 2 else "zero actions and stiff joints"
    outcome = problem or f"it stands for the {SECONDS:g} s that were tried"
    draft.report["stance"] = "it must balance on its wheels" if balances else f"with {tried}, {outcome}"
    if problem:
        advice = "A policy can still learn to balance. If it does not, raise task.kp, or set task.pose."
        log.warning("The robot cannot hold its standing pose: with %s, %s. %s", tried, problem, advice)
    rows = "".join(f"\n  {name:<12}{text}" for name, text in draft.report.items())
    log.info("Robot %s. A task.KEY setting replaces what was inferred.%s", draft.found["robot"] or _DEFAULT_ROBOT, rows)
    return draft.spec, draft.found


def standing(model: mujoco.MjModel) -> mujoco.MjData:
    """A built model in its standing pose."""
    data = mujoco.MjData(model)
    mujoco.mj_resetDataKeyframe(model, data, model.key(STAND).id)
    mujoco.mj_forward(model, data)
    return data


class _Draft(RobotBuilder):
    """
    Attributes:
        found: The value of each setting.
        report: Where they came from, in words.
        trial: The finished robot on flat ground.
        has_casters: It stands on more than its driven wheels.
    """

    def __init__(
        self, given: LeggedSettings, pose: PerJoint | None, idle: Idle, keep_ground: bool, bumps_its_body: bool
    ) -> None:
        def find_base(model: mujoco.MjModel) -> int:
            return anatomy.find_base(model) if given.base is None else anatomy.find_body(model, given.base, "base")

        super().__init__(read_robot(given.robot or _DEFAULT_ROBOT, floating=True), find_base, True, "task.")
        model, base = self.model, self.model.body(self.base)
        physics.require_free_to_walk(model, self.base, self.disabled)
        for sensor in () if given.keep_sensors else list(self.spec.sensors):
            self.spec.delete(sensor)
        unwanted = "" if given.keep_sensors else f"sensors ({model.nsensor}) and "
        self._given, self.report = given, {"base": f"{base.name}, of a robot of {base.subtreemass[0]:.3g} kg"}
        self.report["removed"] = f"the model's {unwanted}keyframes ({model.nkey})"
        self.found: dict[str, Any] = {"robot": given.robot and absolute(given.robot), "base": base.name}
        feet = self._stand(pose)
        soles, height = self._measure(feet)
        self._make_servos(feet, height, idle)
        self._set_contacts(soles, feet, height, keep_ground, bumps_its_body or self.has_casters)
        self.trial = self._set_time_step()

    def _stand(self, pose: PerJoint | None) -> list[int]:
        """Put `data` in the standing pose, and return the feet."""
        model, data, base, key = self.model, self.data, self.base, self.take_keyframe(self._given.forward)
        forward = stance.face_forward(model, data, base, self._given.forward)
        mujoco.mj_fwdPosition(model, data)
        names = self._given.feet or [model.body(foot).name for foot in anatomy.find_feet(model, data, base)]
        feet = [anatomy.find_body(model, name, "feet") for name in names]
        anatomy.check_feet(model, base, feet)
        self._wheels = wheels.find_wheels(model, data, base, feet, self._given.wheels)
        has_legs = len(anatomy.walking_joints(model, feet)) > len(self._wheels)
        changes = ["the knees bent"] if has_legs and legs.bend_legs(model, data, base, feet, key is not None) else []
        if has_legs and legs.balance(model, data, base, feet, bool(self._wheels)):
            changes.append("the feet moved under the centre of mass")
        source = "the legs' geometry, for want of a keyframe that stands"
        if key is not None:
            source = f"keyframe {model.key(key).name!r}" + (f", with {' and '.join(changes)}" if changes else "")
        self.report |= {"forward": f"the base's {forward} axis", "feet": ", ".join(names)}
        if self._wheels:
            self.report["wheels"] = ", ".join(f"{name} (radius {x:.3g} m)" for name, x in self._wheels.items())
        self.report["pose"] = f"from {source}{'' if pose is None else ', then task.pose'}"
        positions = self.take_pose(pose, anatomy.actuators_by_joint(model, base))
        self.found |= {"forward": forward, "feet": names, "wheels": list(self._wheels), "pose": positions}
        return feet

    def _measure(self, feet: list[int]) -> tuple[np.ndarray, float]:
        """Stand it on the ground and add the sensors. Returns the soles' geoms, and its height."""
        model, data, base = self.model, self.data, self.base
        soles = anatomy.soles(model, data, base, feet, has_heels=not self._wheels)
        data.joint(model.body_jntadr[base]).qpos[2] -= anatomy.bottoms(model, data, np.concatenate(soles)).min()
        mujoco.mj_fwdPosition(model, data)
        others = np.setdiff1d(anatomy.solid_geoms(model, base), np.concatenate(soles))
        self.has_casters = bool(self._wheels) and bool((anatomy.bottoms(model, data, others) < _CASTER_GAP).any())
        # Some models have their root frame on the ground, where its height says nothing of a fall.
        centre = data.xpos[base] if data.xpos[base, 2] > 0.5 * data.subtree_com[base, 2] else data.subtree_com[base]
        if data.subtree_com[base, 2] < 1e-3:
            names = self.found["feet"]
            raise ConfigError(f"The feet {names} are not below the base when standing. Set task.pose or task.feet.")
        gap = np.mean([anatomy.bottoms(model, data, sole).min() for sole in soles])  # where the feet are uneven
        self.found["height"] = height = self._given.height or round(float(centre[2] - gap), 4)
        if MIN_HEIGHT * height > 0.9 * centre[2]:
            raise ConfigError(f"At task.height={height}, standing at {centre[2]:.3f} m is a fall. Lower it.")
        self.report["height"] = f"{height:.3f} m"
        sensors.add_sensors(self.spec, model, data, base, centre, soles)
        return np.concatenate(soles), height

    def _make_servos(self, feet: list[int], height: float, idle: Idle) -> None:
        """Leave one servo per driven joint, and a keyframe in which they hold the standing pose."""
        spec, model, given, pose, mains = self.spec, self.model, self._given, self.found["pose"], self.motors()
        joints, servos = self._choose_joints(list(mains)), dict[str, Servo]()
        dropped = [x.name or x.target for index, x in enumerate(spec.actuators) if index not in mains.values()]
        torques, walking = actuators.peak_torques(model, mains, given.motors), anatomy.walking_joints(model, feet)
        lines = speed_lines(given.motors, spec, model, torques)
        speeds = wheels.top_speeds(model, self.data, feet, height, self._wheels, {x: y.speed for x, y in lines.items()})
        self.found["top_speeds"] = speeds = given.top_speeds or speeds

        def gains(groups: dict[str, list[int]]) -> dict[str, tuple[float, float]]:
            fitted = records.fitted_joints(spec)
            servos.update(infer_servos(model, self.data, groups, feet, height, idle.action_scale, fitted))
            for joint, servo in servos.items():
                if model.joint(joint).id not in walking and servo.kp * idle.give > torques[joint] > 0:
                    excess = servo.kp * idle.give / torques[joint]
                    servos[joint] = servo._replace(kp=round(servo.kp / excess, 2), kd=round(servo.kd / excess, 3))
            servos.update(wheel_servos(model.body_subtreemass[self.base], self._wheels, speeds[0]))
            return {joint: (servo.kp, servo.kd) for joint, servo in servos.items()}

        controls: dict[str, Control] = {x: "velocity" if x in self._wheels else "position" for x in mains}
        driven = self.drive(controls, gains, given.kp, given.kd, given.armature, given.motors, walks=True)
        scales = per_joint(given.action_scale, {x: servos[x].action_scale for x in joints}, "task.action_scale")
        self.found |= {"joints": joints, "kd": driven.kd, "armature": driven.armature, "action_scale": scales}
        self.found["kp"] = {joint: kp for joint, kp in driven.kp.items() if joint not in self._wheels}
        for joint, (low, high) in ((joint, x.ctrlrange) for joint, x in driven.actuators.items()):
            if low < high and not low - 0.02 < pose[joint] < high + 0.02:
                problem = f"{joint} stands at {pose[joint]:.3g}, outside its servo's ctrlrange"
                warnings.warn(f"{problem}. Widen that, or set task.pose.", RuntimeWarning, stacklevel=2)
        for actuator in [x for x in spec.actuators if x not in driven.actuators.values()]:
            spec.delete(actuator)
        at_rest = {joint: 0.0 if joint in self._wheels else pose[joint] for joint in mains}
        lagging = [at_rest[joint] for joint, index in mains.items() if model.actuator_actnum[index]]
        spec.add_key(name=STAND, qpos=self.data.qpos, ctrl=list(at_rest.values()), act=lagging)

        self.report["removed"] += f"; actuators {', '.join(dropped)}" if dropped else ""
        motors = sum(not actuators.is_servo(model, index) for index in mains.values())
        rows = [f"{len(joints)} driven, {len(mains) - len(joints)} held; {motors} motors became servos"]
        if replaced := sum(x.replaces_own and driven.kp[joint] == x.kp for joint, x in servos.items()):
            rows[0] += f"; {replaced} servos got other gains than the model's, to suit the robot's weight"
        for joint in dict.fromkeys([*joints, *mains]):
            values = f"pose {pose[joint]:6.3f}  kp {driven.kp[joint]:<6.4g} kd {driven.kd[joint]:<6.3g}"
            role = f"action_scale {scales[joint]:.3g}" if joint in joints else "held"
            rows.append(f"{joint.ljust(max(map(len, mains)))}  {values} {role}")
        self.report["joints"] = "\n    ".join(rows)
        if driven.inferred_armature:
            self.report["armature"] = f"the model has none, so for stability: {describe(driven.inferred_armature)}"
        if rated := [line.speed for line in driven.rated_speeds.values()]:
            self.report["max_speed"] = f"{min(rated):g} to {max(rated):g}, from the URDF unless task.motors sets it"

    def _choose_joints(self, usable: list[str]) -> list[str]:
        own = [x for index, x in enumerate(self.spec.actuators) if not self._drives_another_robot(index)]
        odd = [actuator.name or actuator.target for actuator in own if actuator.target not in usable]
        if not usable or (odd and self._given.joints is None):
            way_out = ", or leave them out by listing the joints to drive in task.joints=[A,B]" if usable else ""
            raise ConfigError(
                f"The actuators {odd} are not motors or servos on a hinge or slide joint. Replace them{way_out}."
            )
        joints = self._given.joints or usable
        for name in joints:
            if name not in usable or joints.count(name) > 1:
                raise ConfigError(
                    f"task.joints lists {name!r} twice, or it has no motor or servo. {suggest(name, usable)}"
                )
        return joints

    def _drives_another_robot(self, actuator: int) -> bool:
        model = self.model
        on_joint = model.actuator_trntype[actuator] == mujoco.mjtTrn.mjTRN_JOINT
        return bool(on_joint and model.body_rootid[model.jnt_bodyid[model.actuator_trnid[actuator, 0]]] != self.base)

    def _set_contacts(
        self, soles: np.ndarray, foot_ids: list[int], height: float, keep_ground: bool, bumps_its_body: bool
    ) -> None:
        spec, model, report, geoms = self.spec, self.model, self.report, list(self.spec.geoms)
        ground, feet = [geoms[geom] for geom in ground_geoms(model)], [geoms[geom] for geom in soles]
        others = [geoms[geom] for geom in np.setdiff1d(anatomy.solid_geoms(model, self.base), soles)]
        collisions, randomize = self._given.collisions, self._given.randomize
        needs_all = bumps_its_body or len(foot_ids) <= 2
        overlap = physics.own_overlap(model, self.data, self.base) if needs_all and not collisions else None
        collisions = collisions or ("all" if needs_all and not overlap else "ground" if bumps_its_body else "feet")
        physics.set_colliders(spec, ground, feet, others, collisions)
        solid = [x.name for x in ground if x.type != mujoco.mjtGeom.mjGEOM_PLANE] if keep_ground else [""]
        for geom in () if keep_ground else ground:
            spec.delete(geom)
        report["ground"] = "the scene's own"
        if not (keep_ground and physics.has_ground(model, self.data, self.base, height)):
            add_floor(spec)
            report["ground"] = "a floor was added" if keep_ground else "generated terrain"

        report["colliders"] = f"{len(soles)} on the feet, with a friction of {feet[0].friction[0]:g}; {len(others)} "
        states = {"feet": "off (task.collisions=all keeps them)", "ground": "on for the ground alone", "all": "on"}
        report["colliders"] += f"others are {states[collisions]}"
        report["colliders"] += f", since {overlap} overlap when it stands" if overlap else ""
        if randomize is None:
            randomize = default_randomization(spec, model, self.base, feet, foot_ids, height, self._given.motors)
        sized = [x.names for x in randomize if x.field == "geom_size"]
        if (hit := [x for x in sized for name in solid if re.fullmatch(x, name)]) and stored_model() is None:
            raise ConfigError(
                f"Ground heights are measured once, and would not follow a random geom_size of {hit[0]!r}. "
                "Name only the robot's geoms."
            )
        report["randomize"] = "\n    ".join(f"{x.field} {x.op} {list(x.range)}" for x in randomize) or "nothing"
        self.found |= {"collisions": collisions, "randomize": randomize}

    def _set_time_step(self) -> mujoco.MjModel:
        spec, model, given, period = self.spec, self.model, self._given, physics.CONTROL_PERIOD
        is_stiff = bool(model.neq or model.jnt_stiffness.any())
        changes = [] if given.keep_solver is True else set_solver(spec, is_stiff, bool(given.keep_solver))
        on_flat_ground, sim_dt, decimation = physics.on_flat_ground(spec), given.sim_dt, given.decimation
        if sim_dt is None:
            shake = _SHAKE * np.array([self.found["action_scale"].get(x.target, 0) for x in spec.actuators])
            longest = min(shortest_delay(given.motors), physics.longest_step(model, self.found["height"]))
            longest = min([longest, *(x.delay for x in spec.actuators if x.delay and x.interp == LINEAR)])
            longest = min(longest, STABLE_STEP) if {"armature", "max_speed"} <= self.report.keys() else longest
            decimation = decimation or physics.fewest_substeps(on_flat_ground, shake, longest, self.found["randomize"])
            sim_dt = period / decimation
        if not decimation and period / sim_dt > MAX_SUBSTEPS:
            raise ConfigError(f"At sim_dt={sim_dt}, an action takes over {MAX_SUBSTEPS:,} physics steps. Raise it.")
        decimation = decimation or max(1, round(period / sim_dt))
        self.found |= {"sim_dt": sim_dt, "decimation": decimation}
        self.report["time step"] = f"sim_dt {model.opt.timestep:g} -> {sim_dt:g} s, decimation {decimation}"
        self.report["solver"] = f"{', '.join(changes)} (task.keep_solver=true keeps them)" if changes else "the model's"
        spec.option.timestep = on_flat_ground.opt.timestep = sim_dt
        if motors := given.motors:
            set_delays(motors, {actuator.target: actuator for actuator in spec.actuators}, min(sim_dt, SHORTEST_STEP))
            self.report["motors"] = ", ".join(f"{name} {x}" for name, x in vars(motors).items() if x is not None)
        return on_flat_ground
