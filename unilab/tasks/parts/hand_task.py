"""`HandTask`: the base of a task in which any hand holds a cube."""

import logging
from typing import Annotated, Any

import mujoco
import numpy as np
from pydantic import Field

from unilab.common.mjmodel import colliders, longest_motor_steps
from unilab.common.quiet import quiet_log
from unilab.config.env import Positive, Randomize, Substeps
from unilab.config.task_settings import Inferred
from unilab.env.scene import compile_model
from unilab.env.task import Task
from unilab.errors import ConfigError
from unilab.robots import AddedRobot, Motors, add_robot, editing, hands, records
from unilab.robots.actuators import Damping, Stiffness
from unilab.robots.armature import Inertia
from unilab.robots.drives import drives
from unilab.robots.ground import EVERYTHING
from unilab.robots.loading import absolute, read_robot
from unilab.robots.motors import shortest_delay
from unilab.robots.names import PerJoint, any_of
from unilab.robots.randomization import drive_randomization
from unilab.robots.solver import set_solver
from unilab.robots.time_step import fewest_substeps

log = logging.getLogger(__name__)

CONTROL_PERIOD = 0.05  # s
CUBE = "cube"
"""The name of its body, its geom and its free joint. Its body's `pos` is where episodes start."""

_SIDE = 0.58  # of a finger's length
_DENSITY = 300.0  # kg/m³, as of a hollow print
_SIZES, _FRICTION = (0.92, 1.08), (0.2, 0.5)
_REST_SECONDS, _MOST_SINKING = 1.0, 0.75  # the second in cube sizes, which leaves room for weaker motors
_CURL = 0.7  # of the way to the middle of each joint's range
_Side = Annotated[float, Field(ge=0.005, le=1)]


class HandTask(Task):
    """Its `build` mounts the hand with its palm up, puts a cube over it, and fills in the settings left out."""

    robot: str = "menagerie:leap_hand"
    """An MJCF or URDF file or `menagerie:NAME`."""
    palm: Inferred[str] = None
    fingertips: Inferred[list[str]] = None
    """The last body of each finger."""
    joints: Inferred[Annotated[list[str], Field(min_length=1)]] = None
    """Those that actions drive: by default the fingers'. Servos hold the others, such as a wrist's."""
    mounting: Inferred[tuple[float, float, float, float]] = None
    """The quaternion that turns the model so that its palm faces up."""
    pose: Inferred[PerJoint] = None
    kp: Inferred[Stiffness | dict[str, Stiffness]] = None
    kd: Inferred[Damping | dict[str, Damping]] = None
    armature: Inferred[Inertia | dict[str, Inertia]] = None
    motors: Motors | None = None
    """The drives' delay, and their limits of torque and speed."""
    cube_size: Inferred[_Side] = None
    """Its side, in m: about half of a finger's length."""

    sim_dt: Inferred[Positive] = None
    decimation: Inferred[Substeps] = None
    randomize: Inferred[list[Randomize]] = None

    def build(self) -> mujoco.MjSpec:
        if tied := hands.tie_shared_joints(robot := read_robot(self.robot)):
            log.warning("Each of %s shares a tendon's servo, and is simulated as joints that turn alike.", tied)
        with quiet_log("unilab"):
            model, added = self._with_hand(mujoco.MjSpec(), robot, quat=(1, 0, 0, 0), pose=None)
        hand, data = hands.find_hand(model, model.body(added.base).id, self.palm, self.fingertips), mujoco.MjData(model)
        side = self.cube_size or round(_SIDE * hands.finger_length(model, data, hand), 3)
        mujoco.mju_quatZ2Vec(upright := np.zeros(4), hands.palm_normal(model, data, hand))
        mounting = self.mounting or tuple((upright * [1, -1, -1, -1]).round(6).tolist())
        hands.curl(model, data, hand, _CURL)
        driven = [model.joint(x).name for x in drives(model) if x in hand.joints(model)]
        curled = {x: round(float(data.joint(x).qpos[0]), 4) for x in driven}
        pose = {} if self.pose is None else self.pose
        if isinstance(pose, dict):  # the last to match wins, so the given ones come last and keep their order
            pose = {name: x for name, x in curled.items() if name not in pose} | pose

        scene = mujoco.MjSpec()
        model, added = self._with_hand(scene, robot, quat=mounting, pose=pose)
        data = records.default_data(model)
        mujoco.mj_forward(model, data)
        for index, pad in enumerate(tips := hands.tip_geoms(model, data, hand)):
            link = scene.body(model.body(model.geom_bodyid[pad]).name)
            editing.add_marker(link, f"fingertip{index}", model.geom_pos[pad], np.eye(4)[0])
        for geom, body in zip(scene.geoms, model.geom_bodyid, strict=True):
            # A contact has the higher friction of its two geoms. Only the fingertips' is to exceed the cube's.
            geom.friction[0] = geom.friction[0] if model.body_weldid[body] in hand.tips else _FRICTION[0]
        self._add_cube(scene, np.r_[hands.knuckles(data, hand), data.geom_xpos[tips]], side)
        self._set_time_step(scene)
        _warn_unless_it_rests(compile_model(scene), side)
        self.fill_in(
            robot=absolute(self.robot),
            palm=model.body(hand.palm).name,
            fingertips=[model.body(tip).name for tip in hand.tips],
            joints=self.joints or driven,
            mounting=mounting,
            pose=added.pose,
            kp=added.kp,
            kd=added.kd,
            armature=added.armature,
            cube_size=side,
            randomize=self._usual_randomization(scene, model, hand) if self.randomize is None else self.randomize,
        )
        found = self.palm, ", ".join(self.fingertips), len(self.joints), 100 * side, self.sim_dt
        log.info(
            "The palm is %s, and the fingertips are %s. It drives %d joints, with a cube of %.1f cm, in steps of %g s.",
            *found,
        )
        return scene

    def _with_hand(
        self, scene: mujoco.MjSpec, robot: mujoco.MjSpec, **placing: Any
    ) -> tuple[mujoco.MjModel, AddedRobot]:
        drives = {name: getattr(self, name) for name in ("kp", "kd", "armature", "motors")}
        added = add_robot(scene, robot, floating=False, sensors=False, **placing, **drives)
        return compile_model(scene), added

    def _add_cube(self, scene: mujoco.MjSpec, around: np.ndarray, side: float) -> None:
        """Low, and amid the points `around`, where the largest cube touches nothing, however it is turned."""
        if scene.body(CUBE) or scene.geom(CUBE) or scene.joint(CUBE):
            raise ConfigError(f"{self.robot} has a {CUBE!r} already. Set task.robot to the file with the hand alone.")
        body, place = (
            scene.worldbody.add_body(name=CUBE),
            np.r_[around[:, :2].mean(axis=0), around[:, 2].max() + side],
        )
        body.add_freejoint(name=CUBE)
        looks = {"type": mujoco.mjtGeom.mjGEOM_BOX, "rgba": [0.85, 0.3, 0.15, 1], "friction": [0.3, 0.005, 1e-4]}
        cube = body.add_geom(
            name=CUBE,
            size=[_SIZES[1] * side / 2] * 3,
            density=_DENSITY,
            contype=EVERYTHING,
            conaffinity=EVERYTHING,
            **looks,
        )
        for axis, colour in enumerate(
            [(1, 1, 1, 1), (0.1, 0.3, 0.9, 1), (0.95, 0.85, 0.1, 1)]
        ):  # so that it can be seen to turn
            body.add_site(pos=0.44 * side * np.eye(3)[axis], size=[0.16 * side, 0, 0], rgba=colour)
        model = compile_model(scene)
        data = records.default_data(model)

        def touches(position: np.ndarray, yaw: float) -> bool:
            data.joint(CUBE).qpos = [*position, np.cos(yaw / 2), 0, 0, np.sin(yaw / 2)]
            mujoco.mj_fwdPosition(model, data)
            return bool((data.contact.geom == model.geom(CUBE).id).any())

        def lowered(position: np.ndarray) -> np.ndarray | None:
            step = np.array([0, 0, side / 12])
            while not any(touches(position - step, yaw) for yaw in np.arange(4) * np.pi / 8):
                if (position := position - step)[2] < around[:, 2].min() - side:
                    return None
            return position

        shifts = side / 4 * (np.argwhere(np.ones((5, 5, 1))) - [2, 2, 0])
        if not (places := [x for shift in shifts if (x := lowered(place + shift)) is not None]):
            raise ConfigError(
                f"A cube of {side:g} m falls through the hand. Raise task.cube_size, or set task.mounting so that the "
                "palm faces up."
            )
        body.pos = place = min(places, key=lambda x: x[2] + np.linalg.norm((x - place)[:2]))
        cube.size = [side / 2] * 3
        scene.stat.center, scene.stat.extent = place, 5 * side
        scene.worldbody.add_light(pos=[0, 0, 2], type=mujoco.mjtLightType.mjLIGHT_DIRECTIONAL)

    def _set_time_step(self, scene: mujoco.MjSpec) -> None:
        set_solver(scene, stiff=True)  # a finger is very light for its servo
        # With a walker's 10 iterations, a third of a grasp's steps do not converge, and the engines then disagree.
        scene.option.iterations = scene.option.ls_iterations = 50
        sim_dt, decimation = self.sim_dt, self.decimation
        if sim_dt is None:
            model = compile_model(scene)
            start = records.default_data(model)
            start.joint(CUBE).qpos[2] = -10  # out of the way
            model.opt.gravity[:], longest = (
                0,
                min(0.01, shortest_delay(self.motors), *longest_motor_steps(model).values()),
            )
            decimation = decimation or fewest_substeps(
                model, start, np.full(model.nu, 0.1), CONTROL_PERIOD, (5, 10, 25, 50), longest
            )
            sim_dt = CONTROL_PERIOD / decimation
        self.fill_in(sim_dt=sim_dt, decimation=decimation or max(1, round(min(CONTROL_PERIOD / sim_dt, 1e9))))
        scene.option.timestep = sim_dt

    def _usual_randomization(self, scene: mujoco.MjSpec, model: mujoco.MjModel, hand: hands.Hand) -> list[Randomize]:
        pads = [
            model.geom(x).name
            for x in np.flatnonzero(colliders(model))
            if model.body_weldid[model.geom_bodyid[x]] in hand.tips
        ]
        joints = any_of(model.joint(x).name for x in hand.joints(model) if model.joint(x).damping[0])
        once: dict[str, Any] = {"when": "startup", "shared": True}
        entries = [
            Randomize(field="geom_size", names=CUBE, range=_SIZES, **once),
            Randomize(field="body_mass", names=CUBE, range=(0.6, 1.5), **once),
            Randomize(field="geom_friction", names=CUBE, op="set", range=_FRICTION),
            Randomize(field="geom_friction", names=any_of(pads), op="set", range=(0.5, 1.0), shared=True),
        ]
        damping = [Randomize(field="dof_damping", names=joints, range=(0.6, 1.5), **once)] * bool(joints)
        return [*entries, *damping, *drive_randomization(scene, self.motors)]


def _warn_unless_it_rests(model: mujoco.MjModel, side: float) -> None:
    data, lowest = records.default_data(model), np.inf
    for _ in range(min(round(_REST_SECONDS / model.opt.timestep), 10_000)):
        mujoco.mj_step(model, data)
        lowest = min(lowest, data.joint(CUBE).qpos[2])
    if lowest < model.body(CUBE).pos[2] - _MOST_SINKING * side:
        log.warning(
            "With zero actions, the cube does not rest in the hand. If a wrist sags, raise its task.kp. Or set "
            "task.mounting, task.pose or task.cube_size, and look at the result with unilab play."
        )
