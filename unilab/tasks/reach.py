"""Any arm moves its end effector to random targets."""

import logging
from typing import Annotated, Any

import mujoco
import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from unilab import Arrow, ConfigError, Sim, Task
from unilab.config.env import Substeps
from unilab.env.scene import compile_model
from unilab.robots import Actions, InverseKinematics, JointAction, Motors, Robot, add_robot
from unilab.robots.actuators import Damping, Stiffness
from unilab.robots.armature import Inertia
from unilab.robots.loading import absolute
from unilab.robots.motors import SHORTEST_STEP, shortest_delay
from unilab.robots.records import default_data
from unilab.robots.time_step import fewest_substeps
from unilab.robots.workspace import reachable_points
from unilab.tasks.parts import Inferred, Marker, Positive

log = logging.getLogger(__name__)

CONTROL_PERIOD = 0.05  # s
_TARGET = "unilab_target"


class Reach(Task):
    """Actions move the targets of the joints that carry the end effector. Servos hold any others, such as fingers.

    Targets are the end effector's positions at random poses in which the arm touches nothing.
    """

    robot: str | None = None
    """An MJCF or URDF file or `menagerie:NAME`. None is a small arm that ships with unilab."""
    end_effector: str | None = None
    """A site or a body. By default it is inferred."""
    kp: Stiffness | dict[str, Stiffness] | None = None
    kd: Damping | dict[str, Damping] | None = None
    armature: Inertia | dict[str, Inertia] | None = None
    """The inertia of each motor's rotor at its joint: the model's, or if it has none, as much as keeps it stable."""
    motors: Motors | None = None
    """The drives' delay, and their limits of torque and speed."""
    joint_speed: Annotated[float, Field(gt=0, le=100)] = 2.0
    """In rad/s, for an action of 1. A slide joint gets a quarter of it, in m/s."""
    joint_share: Annotated[float, Field(gt=0, le=1)] = 0.9
    """The middle share of each joint's range, over which the targets' poses are drawn."""
    tolerance: Annotated[float, Field(ge=1e-6, le=100)] = 0.02
    """An episode is a success if it ends this close to its target, in m."""

    decimation: Inferred[Substeps] = None
    max_episode_seconds: Positive = 4.0
    reward_weights: dict[str, float] = {
        "distance": 1.0,
        "near": 1.0,
        "on_target": 0.5,
        "action_rate": 0.05,
        "speed": 0.05,
    }

    def build(self) -> mujoco.MjSpec:
        scene, settings = mujoco.MjSpec(), ("kp", "kd", "armature", "motors", "end_effector")
        if self.sim_dt and self.sim_dt < SHORTEST_STEP:  # so that a delay has room
            scene.option.timestep = self.sim_dt
        given = {name: getattr(self, name) for name in settings}
        arm = add_robot(scene, self.robot or "unilab:arm", floating=False, sensors=False, **given)
        if arm.end_effector is None:
            raise ConfigError(f"{self.robot} is not a single arm. Name a site or a body with task.end_effector=NAME.")
        file = self.robot and absolute(self.robot)
        self.fill_in(robot=file, end_effector=arm.end_effector, kp=arm.kp, kd=arm.kd, armature=arm.armature)
        target = scene.worldbody.add_body(name=_TARGET, mocap=True)
        target.add_geom(size=[self.tolerance, 0, 0], rgba=[0.2, 0.8, 0.3, 0.5], contype=0, conaffinity=0)

        model = compile_model(scene)
        # So that the default camera sees the arm at full stretch.
        length = float(np.linalg.norm(model.body_pos, axis=1).sum())
        scene.stat.center, scene.stat.extent = [0, 0, 0.3 * length], max(1.7 * length, model.stat.extent)

        sim_dt, decimation = self.sim_dt, self.decimation
        if sim_dt is None:
            start, shake, longest = default_data(model), np.full(model.nu, 0.1), shortest_delay(self.motors)
            decimation = decimation or fewest_substeps(model, start, shake, CONTROL_PERIOD, (10, 25, 50), longest)
            sim_dt = CONTROL_PERIOD / decimation
        self.fill_in(sim_dt=sim_dt, decimation=decimation or max(1, round(min(CONTROL_PERIOD / sim_dt, 1e9))))
        scene.option.timestep = sim_dt
        return scene

    def setup(self, sim: Sim) -> None:
        self.arm = Robot(sim)
        self._ik = InverseKinematics(self.arm)
        self.joints, model = self._ik.joints, sim.model
        slides = [model.joint(name).type[0] == mujoco.mjtJoint.mjJNT_SLIDE for name in self.joints.names]
        speeds = {name: self.joint_speed / (4 if x else 1) for name, x in zip(self.joints.names, slides, strict=True)}
        self._servos = JointAction(self.joints, scale=speeds, relative=True)
        self._actions = Actions(self._servos)
        self.num_actions = self._actions.size

        points = reachable_points(model, self.joints.names, self.joint_share, self.end_effector or "")
        self._points, self._size = sim.tensor(points), float(np.ptp(points, axis=0).max()) / 2
        log.info("The end effector is %s. It reaches %.2g m, by %s.", self.end_effector, self._size, ", ".join(speeds))

    def act(self, sim: Sim, action: Tensor) -> Tensor:
        return self._actions(action)

    def rewards(self, sim: Sim) -> dict[str, Tensor]:
        miss = self._to_target(sim).norm(dim=1)
        return {
            "distance": -miss / self._size,
            "near": 1 - (miss / (0.15 * self._size)).tanh(),
            "on_target": 1 - (miss / self.tolerance).tanh(),
            "action_rate": -(sim.action - sim.last_action).square().mean(dim=1),
            "speed": -(self.joints.velocity / self._servos.scale).square().mean(dim=1),
        }

    def metrics(self, sim: Sim) -> dict[str, Tensor]:
        miss = self._to_target(sim).norm(dim=1)
        return {"success": miss < self.tolerance, "distance": miss}

    def observe(self, sim: Sim) -> dict[str, dict[str, Tensor]]:
        to_target = self._to_target(sim)
        step = self._ik.step(to_target) / (self._servos.scale * 4 * sim.dt)
        policy = {
            "joint_positions": self.joints.position,
            "joint_velocities": self.joints.velocity,
            "target_lead": self._servos.targets - self.joints.position,
            "target": sim.mocap_pos[:, -1],
            "to_target": to_target,
            "ik_step": step / step.abs().amax(dim=1, keepdim=True).clamp(min=1),
            "last_action": sim.action.clamp(-1.0, 1.0),
        }
        return {"policy": policy}

    def reset(self, sim: Sim, mask: Tensor) -> None:
        self.arm.reset(mask, noise=0.05)
        target = self._points[sim.randint(0, len(self._points), sim.num_envs)]
        sim.write("mocap_pos", torch.cat([sim.mocap_pos[:, :-1], target[:, None]], dim=1), mask)

    def draw_markers(self, sim: Sim) -> dict[str, Marker]:
        return {"to target": Arrow(self._ik.end_effector.position, self._to_target(sim), self.tolerance / 5)}

    def export_metadata(self, sim: Sim) -> dict[str, Any]:
        joints = {"joints": self.joints.names}
        world = {"frame": {"body": "world", "pos": [0, 0, 0], "quat": [1, 0, 0, 0]}, "units": "m"}
        ik = "J'(JJ' + 0.03^2 I)^-1 to_target / (4 control periods * speed), shrunk so that no entry is beyond ±1"
        terms = {
            "joint_positions": joints | {"units": "rad or m", "formula": "qpos"},
            "joint_velocities": joints | {"units": "rad/s or m/s", "formula": "qvel"},
            "target_lead": joints | {"units": "rad or m", "formula": "the servo's target - qpos"},
            "target": world | {"formula": "the target's position"},
            "to_target": world | {"formula": "the target - the end effector's position"},
            "ik_step": joints | {"units": "1", "formula": ik, "speed": self._servos.scale.tolist()},
            "last_action": joints | {"units": "1", "formula": "the last output, within ±clip", "clip": 1.0},
        }
        site = mujoco.mj_name2id(sim.model, mujoco.mjtObj.mjOBJ_SITE, self.end_effector)
        tool = {"body": self.end_effector, "pos": [0, 0, 0]}
        if site >= 0:
            tool = {"body": sim.model.body(sim.model.site_bodyid[site]).name, "pos": sim.model.site_pos[site].tolist()}
        return {"observations": terms, "end_effector": tool}

    def _to_target(self, sim: Sim) -> Tensor:
        return sim.mocap_pos[:, -1] - self._ik.end_effector.position
