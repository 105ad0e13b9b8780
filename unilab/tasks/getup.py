"""Getting up: any legged robot goes from wherever it has fallen to its standing pose, gently.

To change more than a term or two, copy this file: unilab train task=my_getup.py:Getup
"""

import logging
import math
from typing import Annotated, Any, ClassVar

import mujoco
import torch
from pydantic import Field
from torch import Tensor

from unilab import ConfigError, Sim, Symmetry
from unilab.robots import Actions, JointAction
from unilab.tasks import parts
from unilab.tasks.parts import Inferred, Positive

log = logging.getLogger(__name__)

MAX_ACTION = 6.0
# An action is a speed, so that random actions add up to large, slow movements, such as turn a robot over.
ACTION_SPEED = 11.0  # action scales a second
RETURN_SECONDS = 0.4  # the time constant with which a target drifts back to the standing pose
FULL_ACTION = 1.5  # beyond which a target hardly moves faster, so that exploring would change nothing
# As it settles into standing, a leg's action becomes a position, which keeps still better, and other joints rest.
SETTLING_TILT, SETTLING_BEND = (0.6, 0.3), (1.1, 0.8)  # from and to, in rad: the second is of its most bent leg joint
SETTLING = 0.3  # of the way to that position, in a step
# The most that is added to a reading either way, in its own units, and the part of that which is always there.
NOISE = {"gyro": 0.2, "up": 0.05, "joint_positions": 0.01, "joint_velocities": 1.0}
BIAS = {"gyro": 0.03, "up": 0.02, "joint_positions": 0.015}

# It stands if all of these hold, with every foot down, for the episode's last STILL_SECONDS.
MAX_TILT = 0.2  # rad
MAX_SAG = 0.15  # standing heights
MAX_POSE_ERROR = 0.15  # rad, on average
MAX_SPEED, MAX_SPIN = 0.1, 0.5  # m/s and rad/s, of the base
STILL_SECONDS = 0.5

POSE_TOLERANCE = 0.3  # rad on average, at which `pose` falls to 37%
FAR_POSE = 1.5  # rad, as a root mean square, from which `unfold` pays
EASY_SHARE = 0.7  # of a limit of torque or speed, beyond which `strain` costs
ITERATIONS, BIPED_ITERATIONS = 900, 6400
EASE_IN, BIPED_EASE_IN = 400, 2400  # iterations
PRACTICE_SECONDS = 4.0  # an episode in training, where a hoist helps it up
RISEN = 0.8, 0.5  # standing heights, and rad of tilt: if it ends so, the hoist helps less
EARLY_COST = 0.3  # of what the limits cost a quadruped in the end. With more from the start, it learns to lie still
BIPED_COST = 25.0  # likewise, for a biped in the end: with less, it would rather be up sooner
ARM_EFFORT = 2 / 3  # of `effort`, for all but the legs: the body's weight knocks those joints about

# A biped rises only once its feet are under it. These are in standing heights.
FAR_FEET = 0.7  # from the centre of mass, from which `footing` pays
FOOT_SPREAD = 0.2  # from it, within which each foot is as good as under it
FOOT_LIFT = 0.2  # off the ground, at which `footing` falls to 37%
# With no cost beyond these, it settles on its back, in a knot or in a backbend, and cannot rise from there.
FREE_LEAN = 0.3  # rad backwards
FREE_TWIST, FREE_ARCH = 0.4, 0.1  # rad, and standing heights by which a foot is behind its back


class Getup(parts.LeggedTask):
    """Actions move the joints' targets, within the limits below. Left alone, those return to the standing pose.

    Attributes:
        body: The `Robot`.
        contacts: The `Contacts` of the feet, in the order of `feet`.
    """

    target_speed: Annotated[float, Field(gt=0, le=1000)] = 6.0
    """The fastest that a joint's target moves, in rad/s, and at most half of `max_joint_speed`."""
    effort: Annotated[float, Field(gt=0, le=1)] = 0.6
    """A target stays so near its joint that the servo asks for at most this share of the motor's torque."""
    max_joint_speed: Annotated[float, Field(gt=0, le=1000)] = 20.0
    """In rad/s. An episode fails if a joint goes faster than this, or than its motor's top speed."""
    noise: Annotated[float, Field(ge=0, le=100)] = 1.0
    """A factor on all observation noise."""

    max_episode_seconds: Inferred[Positive] = None
    reward_weights: dict[str, float] = {
        "upright": 3.0,
        "height": 2.0,
        "unfold": 3.0,
        "pose": 8.0,
        "calm": 8.0,
        "action_rate": 0.004,
        "excess": 0.02,
        "strain": 10.0,
        "over_limit": 20.0,
    }

    preset: ClassVar = "getup"
    idle_action_scale: ClassVar = 0.4  # arms must push too
    idle_give: ClassVar = 0.7  # or a knock on the ground would overload an arm or a waist
    lies_down: ClassVar = True

    def build(self) -> mujoco.MjSpec:
        if self.terrain:
            raise ConfigError("A robot gets up on the scene's own ground. Remove task.terrain.")
        spec, is_biped = super().build(), len(self.feet) <= 2
        if set(self.joints) <= set(self.wheels):
            raise ConfigError(
                f"The robot has only the wheels {self.wheels}, and no limb to get up with. Use task=velocity."
            )
        if is_biped and self.wheels:
            raise ConfigError(f"On the wheels {self.wheels}, the robot cannot stand still. Use task=velocity.")
        scales = dict(zip(self.joints, self.by_joint(self.action_scale), strict=True))
        scales = {name: x for name, x in scales.items() if name not in self.wheels}  # whose servos brake them
        self.fill_in(joints=list(scales), action_scale=scales)
        if self.max_episode_seconds and self.max_episode_seconds < STILL_SECONDS:
            log.warning("No episode of %g s can succeed. Raise task.max_episode_seconds.", self.max_episode_seconds)
        seconds = 8 if is_biped else max(4, math.ceil(7 * math.sqrt(self.height)))  # a tall robot rolls over slowly
        self.fill_in(max_episode_seconds=self.max_episode_seconds or float(seconds))
        return spec

    def setup(self, sim: Sim) -> None:
        self._is_biped = len(self.feet) <= 2
        self.training_iterations, self.ease_in_iterations = ITERATIONS, EASE_IN
        if self._is_biped:
            self.training_iterations, self.ease_in_iterations = BIPED_ITERATIONS, BIPED_EASE_IN
        self.body, self.ground = self.standing_robot(sim), parts.HeightMap(sim, self.void_depth)
        self._driven, self._imu = self.body.joints(*self.joints), parts.Imu(sim)
        self._actions = Actions(JointAction(self._driven, "raw", 1.0, clip=math.inf))
        self.num_actions, self.action_limit = len(self.joints), MAX_ACTION
        self._feet, self._start = parts.Feet(sim), parts.FallenStart(sim, self, self.ground)
        self.contacts = self._feet.contacts
        if self._is_biped:
            self._footing = parts.Footing(sim, self, self.body, self._feet)
        self._hoist = parts.Hoist(sim, self, PRACTICE_SECONDS)

        self._scale, self._kp, self._kd = (sim.tensor(self.by_joint(x)) for x in (self.action_scale, self.kp, self.kd))
        self._max_torque = self._driven.torque_limits.abs().amin(dim=0)
        self._max_speed = self._driven.speed_limits.clamp(max=self.max_joint_speed)
        self._reach = (self._max_speed / 2).clamp(max=self.target_speed) * sim.dt
        legs = self.carrying_joints(sim)
        self._is_leg = sim.tensor([name in legs for name in self.joints])
        self._lead = self.effort * (ARM_EFFORT + (1 - ARM_EFFORT) * self._is_leg) * self._max_torque / self._kp

        self._targets, self._load = sim.buffer("targets", self.num_actions), sim.buffer("load", (2, self.num_actions))
        self._still_steps, self._was_over = sim.buffer("still_steps"), sim.buffer("was_over", dtype=torch.bool)
        self._most_upright = sim.buffer("most_upright")
        self._noise = parts.Noise(sim, self._sense(sim), NOISE, self.noise, BIAS)

    # The step, in its order.

    def act(self, sim: Sim, action: Tensor) -> Tensor:
        joints, last = self._driven, self._last_targets(sim)
        scaled, settled = self._scale * action.clamp(-MAX_ACTION, MAX_ACTION), self._settled()[:, None]
        speed = (1 - settled) * ACTION_SPEED * scaled - (last - joints.default_position) / RETURN_SECONDS
        wanted = (last + sim.dt * speed).lerp(joints.default_position + scaled, SETTLING * settled * self._is_leg)
        targets = wanted.clamp(*joints.position_limits).clamp(last - self._reach, last + self._reach)
        coasting = joints.position + self._kd / self._kp * joints.velocity  # the target that asks for no torque
        targets = targets.clamp(coasting - self._lead, coasting + self._lead)
        self._targets.copy_(targets.clamp(joints.position - self._lead, joints.position + self._lead))
        return self._actions(self._targets - joints.default_position)

    def _last_targets(self, sim: Sim) -> Tensor:
        return torch.where(sim.episode_step[:, None] > 0, self._targets, self._driven.position)

    def _settled(self) -> Tensor:
        """From 0 to 1, by what a real robot can sense."""
        bend = ((self._driven.position - self._driven.default_position).abs() * self._is_leg).amax(dim=1)
        return _ramp(self._tilt(), *SETTLING_TILT) * _ramp(bend, *SETTLING_BEND)

    def measure(self, sim: Sim) -> None:
        """A motor cuts its torque off at the limit, so what counts is the torque that its servo asks for."""
        joints, imu, tilt = self._driven, self._imu, self._tilt()
        torque = self._kp * (self._targets - joints.position) - self._kd * joints.velocity
        self._load.copy_(torch.stack([torque / self._max_torque, joints.velocity / self._max_speed], dim=1).abs())
        self._was_over.logical_or_(self._load.amax(dim=(1, 2)) > 1)
        self._most_upright.copy_(self._most_upright.maximum(1 - tilt / math.pi))
        is_posed = (tilt < MAX_TILT) & (self._rise() > 1 - MAX_SAG) & (self._pose_error() < MAX_POSE_ERROR)
        is_still = (imu.velocity.norm(dim=1) < MAX_SPEED) & (imu.gyro.norm(dim=1) < MAX_SPIN)
        self._still_steps.add_(1).mul_(is_posed & is_still & self.contacts.touching.all(dim=1))

    def _tilt(self) -> Tensor:
        return self._imu.up[:, 2].clamp(-1, 1).acos()

    def _rise(self) -> Tensor:
        return self.ground.clearance(self._imu.position) / self.height

    def _pose_error(self) -> Tensor:
        return (self._driven.position - self._driven.default_position).abs().mean(dim=1)

    def truncations(self, sim: Sim) -> dict[str, Tensor]:
        return {"practice_end": self._hoist.is_over()}

    def rewards(self, sim: Sim) -> dict[str, Tensor]:
        """Each stage pays only once the one before it is reached: turn over, rise, take the pose, and keep still."""
        turned, rise = self._imu.up[:, 2].clamp(min=0).square(), self._rise().clamp(0, 1)
        risen = _ramp(rise, 0.5, 1) * _ramp(self._tilt(), math.pi / 2, 0)
        is_down = (1 + self.contacts.touching.float().mean(dim=1)) / 2
        bends = (self._driven.position - self._driven.default_position).square().mean(dim=1).sqrt()
        sway = self._imu.gyro.norm(dim=1) + 2 * self._imu.velocity.norm(dim=1)
        cost = EARLY_COST + (1 - EARLY_COST) * sim.difficulty + self._is_biped * (BIPED_COST - 1) * sim.difficulty**4
        terms = {
            "upright": self._most_upright,  # the best so far, or it would rather prop itself up than swing and roll
            "height": turned * rise,
            "unfold": (rise if self._is_biped else turned) * (1 - bends / FAR_POSE).clamp(min=0),
            "pose": risen * (-self._pose_error() / POSE_TOLERANCE).exp(),
            "calm": risen * is_down / (1 + sway + self._driven.velocity.abs().mean(dim=1)),
            "action_rate": -(sim.action - sim.last_action).square().sum(dim=1),
            "excess": -(sim.action.abs() - FULL_ACTION).clamp(min=0).square().sum(dim=1),
            "strain": -cost * (self._load - EASY_SHARE).clamp(0, 1).square().sum(dim=(1, 2)),
            "over_limit": -cost * (self._load.amax(dim=(1, 2)) > 1).float(),
        }
        return terms | self._biped_rewards() if self._is_biped else terms

    def _biped_rewards(self) -> dict[str, Tensor]:
        """To sit is upright too, but leads nowhere. It should roll face down, and lift its weight over flat feet."""
        rise = self._rise().clamp(0, 1)
        head = (self.ground.clearance(self._hoist.hook) / self._hoist.height).clamp(0, 1)
        offsets = self._footing.offsets() / self.height
        feet, behind = offsets[..., :2], -(offsets * self._imu.forward[:, None]).sum(dim=2)
        away = feet.mean(dim=1).norm(dim=1) + (feet.norm(dim=2).mean(dim=1) - FOOT_SPREAD).clamp(min=0) / 2
        lift = self._feet.heights(self.ground).clamp(min=0).mean(dim=1) / self.height
        planted = (-lift / FOOT_LIFT).exp() * (1 + self._footing.flatness().mean(dim=1)) / 2
        supine = (self._imu.forward[:, 2].clamp(-1, 1).asin() - FREE_LEAN).clamp(min=0) / (math.pi / 2 - FREE_LEAN)
        return {
            "upright": 2 * rise * head,
            "height": rise + head,
            "supine": -3 * supine,
            "footing": 3 * planted * (1 - supine) * (1 - away / FAR_FEET).clamp(min=0),
            "arch": -5 * (behind - FREE_ARCH).clamp(min=0).mean(dim=1),
            "twist": -(self._footing.twists() - FREE_TWIST).clamp(min=0).sum(dim=1),
        }

    def metrics(self, sim: Sim) -> dict[str, Tensor]:
        stands = self._still_steps >= round(STILL_SECONDS / sim.dt)
        metrics = {"success": stands & ~self._was_over, "stands": stands, "over_limit": self._was_over}
        return metrics | {"hoist": self._hoist.share}

    def advance(self, sim: Sim, terminated: Tensor, truncated: Tensor) -> None:
        self._hoist.advance(truncated, (self._rise() > RISEN[0]) & (self._tilt() < RISEN[1]))

    def observe(self, sim: Sim) -> dict[str, dict[str, Tensor]]:
        sensed = self._sense(sim)
        privileged = {"velocity": self._imu.velocity, "height": self._rise(), "foot_contacts": self.contacts.touching}
        if self._is_biped:
            privileged |= {
                "stance": self._footing.stance().flatten(1),
                "flatness": self._footing.flatness(),
                "centre_height": self.ground.clearance(self._footing.centre),
            }
        else:
            privileged["most_upright"] = self._most_upright
        return {"policy": self._noise.add(sensed), "critic": sensed | privileged | {"hoist": self._hoist.share}}

    def _sense(self, sim: Sim) -> dict[str, Tensor]:
        """What a real robot has."""
        return {
            "gyro": self._imu.gyro,
            "up": self._imu.up,
            "joint_positions": self._driven.position - self._driven.default_position,
            "joint_velocities": self._driven.velocity,
            "targets": self._last_targets(sim) - self._driven.default_position,
        }

    def reset(self, sim: Sim, mask: Tensor) -> None:
        self._start.reset(mask)

    # For the learner.

    def before_training(self, sim: Sim) -> None:
        self._hoist.switch(on=True)

    def before_evaluation(self, sim: Sim) -> None:
        self._hoist.switch(on=False)

    def mirror_symmetry(self, sim: Sim) -> Symmetry | None:
        """It is verified on mirrored rollouts, which also give the mirror of each observation."""
        return parts.legged_symmetry(self, sim)

    def mirror_state(self, sim: Sim) -> dict[str, Tensor]:
        """For that: the mirror image of the state."""
        mirror, pose = sim.once("mirror", lambda: parts.LeggedMirror(sim, self)), self._driven.default_position
        return mirror.state() | {"targets": pose + mirror.apply(self._targets - pose)}

    # For people.

    def export_metadata(self, sim: Sim) -> dict[str, Any]:
        """What the policy sees. To drive a robot, export with format=controller, which also limits the targets."""
        described, pose = self.describe_scene(sim, MAX_ACTION), self._driven.default_position.tolist()
        joints = {"joints": self.joints, "units": "rad or m", "offset": pose}
        described["observations"] |= {
            "gyro": self._imu.meaning("rad/s", "the base's angular velocity"),
            "up": self._imu.meaning("1", "the world's +z axis: minus the projected gravity"),
            "joint_positions": joints | {"formula": "qpos - offset"},
            "targets": joints | {"formula": "the last step's joint targets, or at the start qpos, less offset"},
        }
        return described


def _ramp(x: Tensor, zero: float, one: float) -> Tensor:
    return ((x - zero) / (one - zero)).clamp(0, 1)
