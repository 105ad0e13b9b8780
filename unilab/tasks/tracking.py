"""Motion tracking: any legged robot learns to perform a recorded motion, or a library of them.

To change more than a term or two, copy this file: unilab train task=my_tracking.py:Tracking
"""

import math
from typing import Annotated, Any, ClassVar, Literal

import mujoco
import torch
from pydantic import Field
from torch import Tensor

from unilab import ConfigError, Ghost, Playlist, Sim, Symmetry
from unilab.robots import Actions, JointAction
from unilab.robots.rotations import difference, from_rotvec, inverse, multiply, rotate_by_yaw, to_rotvec, unrotate
from unilab.tasks import parts
from unilab.tasks.parts import Inferred, Positive

GRAVITY = 9.81  # m/s²
MAX_ACTION = 6.0  # action scales: room for a recovery, and a bound on what the policy sees of its last action
# The most that is added to a reading either way, in its own units: about what a real robot's sensors have.
NOISE = {"gyro": 0.2, "up": 0.05, "turn": 0.05, "joint_errors": 0.01, "joint_velocities": 1.0, "foot_offsets": 0.005}
BIAS = {"gyro": 0.03, "up": 0.02, "turn": 0.02, "joint_errors": 0.015, "foot_offsets": 0.01}  # what is always off
# One noisy frame says little about how the robot is moving, so the policy also gets moving averages of these terms.
AVERAGED, AVERAGE_SECONDS = ("gyro", "turn", "joint_errors", "last_action"), 0.1
MOMENTA = {
    "unilab_centre_velocity": mujoco.mjtSensor.mjSENS_SUBTREELINVEL,
    "unilab_angular_momentum": mujoco.mjtSensor.mjSENS_SUBTREEANGMOM,
}
PUSH_INTERVAL = 0.3  # of `push_seconds`, in training: more recoveries to learn from

# Beyond any of these, the robot is no longer performing the motion.
MAX_TILT = 0.8  # rad from the reference's
MAX_HEADING_ERROR = 1.0  # rad
MAX_HEIGHT_ERROR = 1 / 3  # standing heights, of any one body or foot
MAX_BODY_ERROR = 0.4  # standing heights, on average

# Each reward falls to 37% at this error, which is about what a half-trained policy has.
BODY_TOLERANCE = 0.1  # standing heights
FOOT_TOLERANCE = 0.13  # standing heights
FOOT_HEIGHT_TOLERANCE = 0.06  # standing heights: tighter, so that a step is not replaced by a shuffle
ORIENTATION_TOLERANCE = 0.2  # as the sine of half the angle, so about 0.4 rad
VELOCITY_TOLERANCE = 0.55  # m/s for a robot 1 m tall. Speeds grow with the square root of the height
SPIN_TOLERANCE = 2.0  # rad/s
POSITION_TOLERANCE = 0.5  # standing heights: loose, since the policy has only its odometry
JOINT_TOLERANCE = 0.15  # rad
MOMENTUM_TOLERANCE = 0.35  # m/s of the centre of mass, likewise for a robot 1 m tall
RETURN_SECONDS = 1.0  # its velocity should also take the robot back to the motion's place, in about this time
BALANCE_TOLERANCE = 0.11  # standing heights
FOOT_HEADING_TOLERANCE = 0.5  # rad

# A limb is left to its servos if it is light, and stays off the ground.
LOW_LIMB = 0.2  # standing heights, below which it may have to carry weight

# On two legs, a motion takes the longer to learn, the further its feet move.
ITERATIONS, BIPED_ITERATIONS, MAX_ITERATIONS = 600, 650, 1600
DRILLED_MOTION = 20  # s. In a shorter one, whole episodes come to the hard passages often enough
LONG_MOTION = 40  # s, beyond which the iterations grow with the square root of the time
STRIDE, ITERATIONS_PER_STRIDE = 1 / 3, 200  # a stride, in standing heights
EASE_IN = 0.3  # of the iterations for one clip

Rate = Annotated[float, Field(gt=0, le=1_000)]


def _heading(turn: Tensor) -> Tensor:
    """How far it is about the vertical, either way."""
    return 2 * torch.atan2(turn[..., 3].abs(), turn[..., 0].abs())


class Tracking(parts.LeggedTask):
    """Actions are added to the joint targets that the motion needs. `LeggedTask` has the settings for the robot.

    Attributes:
        performer: The `Robot`.
        contacts: The `Contacts` of the feet, in the order of `feet`.
        reference: The `Reference`.
    """

    motion: str | list[str] | None = None
    """A .csv, .npz or .npy file, a folder, a glob or a list. None generates a short motion for the robot."""
    motion_fps: Rate | dict[str, Rate] | None = None
    """The frame rate of files that state none: one for all, or by regular expressions for their names."""
    motion_quat_order: Literal["xyzw", "wxyz"] | None = None
    """If the file does not show it: by default xyzw in a CSV and wxyz in an array."""
    mirror: bool | None = None
    """Train on each clip's mirror image too. By default a library or a biped does, if the robot is symmetric."""
    start_at: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    """The second at which episodes start. With None, training samples it, and `eval` and `play` take 0."""
    bodies: Inferred[Annotated[list[str], Field(min_length=1)]] = None
    """The tracked bodies: by default the base, those at which limbs branch off, and three on each limb."""
    max_joint_speed: Positive | dict[str, Positive] | None = None
    """What `unilab check` holds the motion to: by default the motors' top speeds, or else 30 rad/s."""
    adapt: bool = True
    """Follow a version of the motion that the robot can balance in, and reward that. Errors are from the motion."""
    drills: bool = True
    """With over 20 s of motion, half of the envs train on the passages that fail, in short episodes."""
    odometry: bool = True
    """The policy also sees its feet, its movement as its legs show it, and the next steps and targets."""
    lead: Annotated[float, Field(ge=0, le=1)] | None = 0.02
    """The seconds by which the joint targets come early, for latency. With None they also leave out inertia."""
    noise: Annotated[float, Field(ge=0, le=100)] = 1.0
    """A factor on all observation noise."""
    sensor_bias: Annotated[float, Field(ge=0, le=100)] = 1.0
    """A further factor on the part of it that is constant in each env."""
    push_speed: Annotated[float, Field(ge=0, le=100)] = 0.3
    """The most that a push adds to the base's velocity along x and along y, in m/s."""
    push_seconds: Positive = 8.0
    """The mean time between pushes."""

    wheels: Inferred[list[str]] = []  # a motion gives their angles, as for any joint
    max_episode_seconds: Inferred[Positive] = None
    reward_weights: dict[str, float] = {
        "bodies": 5.0,  # with less, a humanoid stands lower than the motion does
        "feet": 1.0,
        "foot_heights": 1.0,
        "orientation": 1.0,
        "velocity": 1.0,
        "spin": 0.3,
        "position": 1.0,
        "joints": 0.5,
        "action_rate": 0.5,  # with less, the feet rattle
        "fall": 150.0,  # about 0.5 s of reward. Much more drowns out the other terms, and slows learning
    }

    preset: ClassVar = "tracking"
    idle_action_scale: ClassVar = 0.12

    def build(self) -> mujoco.MjSpec:
        if self.terrain:
            raise ConfigError("A motion is tracked on the scene's own ground. Remove task.terrain.")
        spec = super().build()
        files, seconds, bodies = parts.add_motion(
            spec, self, self.motion, self.motion_fps, self.motion_quat_order, self.bodies
        )
        for name, kind in MOMENTA.items() if self.adapt else ():
            spec.add_sensor(name=name, type=kind, objtype=mujoco.mjtObj.mjOBJ_BODY, objname=self.base)
        self.fill_in(motion=files, bodies=bodies, max_episode_seconds=self.max_episode_seconds or round(seconds, 9))
        return spec

    def setup(self, sim: Sim) -> None:
        self.reference = parts.Reference(sim, self, self.bodies, self.start_at, self.mirror, self.lead, self.adapt)
        self.performer, self._root, self._feet = self.standing_robot(sim), self.root_joint(sim), parts.Feet(sim)
        self.contacts, self._soles = self._feet.contacts, self.performer.sites(*self._feet.sites)
        self._driven, self._tracked = self.performer.joints(*self.joints), self.performer.bodies(*self.bodies)
        servos = JointAction(self._driven, "raw", self.action_scale, clip=math.inf)
        self._actions, self._action_scales = Actions(servos), servos.scale
        self.num_actions, self.action_limit = len(self.joints), MAX_ACTION
        self._base_id, self._level, self._vertical = sim.model.body(self.base).id, *sim.tensor([[1, 1, 0], [0, 0, 1]])
        self._push_interval = sim.tensor(1.0)  # as a share of push_seconds

        self._offsets = sim.buffer("offsets", (len(self.bodies) + len(self.feet), 3))  # of the bodies, then the feet
        self._body_error, self._has_failed = sim.buffer("body_error"), sim.buffer("has_failed", dtype=torch.bool)
        self._turn = sim.buffer("turn", 4)  # from the reference's orientation to the base's, in the world
        if self.adapt:  # errors, in the world: of the centre of mass, and as rotation vectors of the soles
            self._lean, self._momentum = sim.buffer("centre_errors", (2, 3)).unbind(dim=1)
            self._foot_turns = sim.buffer("foot_turns", (len(self.feet), 3))
        sensed = self._sense(sim, self.reference.now())
        self._noise = parts.Noise(sim, sensed, NOISE, self.noise, {x: self.sensor_bias * y for x, y in BIAS.items()})
        self._drawn = sim.buffer("noise", self._noise.size)  # kept, so that the averages get what the policy gets
        self._averages = parts.MovingAverages(sim, {name: sensed[name] for name in AVERAGED}, AVERAGE_SECONDS)
        if self.odometry:
            self._odometry = parts.Odometry(sim, len(self.feet), self.height, POSITION_TOLERANCE * self.height)

        strides = int(self.reference.foot_travel / self.height / STRIDE)
        on_two_legs = min(MAX_ITERATIONS, BIPED_ITERATIONS + ITERATIONS_PER_STRIDE * strides)
        for_one_clip, seconds = ITERATIONS if len(self.feet) > 2 else on_two_legs, sum(self.reference.seconds.values())
        self.training_iterations = round(for_one_clip * math.sqrt(max(1, seconds / LONG_MOTION)))
        self.ease_in_iterations = round(EASE_IN * for_one_clip)
        self._has_drills = self.drills and seconds > DRILLED_MOTION

    def frame(self, sim: Sim) -> Tensor:
        """int64 (num_envs,): how far each env is into its clip, in control steps."""
        return self.reference.frame()

    # The step, in its order.

    def act(self, sim: Sim, action: Tensor) -> Tensor:
        feedforward = (self.reference.now().targets - self._driven.default_position) / self._action_scales
        return self._actions(feedforward + action.clamp(-MAX_ACTION, MAX_ACTION))

    def measure(self, sim: Sim) -> None:
        """Each point is compared with the reference's, once that has the base's ground position and heading."""
        now, base = self.reference.now(), self.performer.base
        self._turn.copy_(multiply(base.quat, inverse(now.base_quat)))
        points = torch.cat([self._tracked.position, self._soles.position], dim=1)
        wanted = (base.position * self._level)[:, None] + rotate_by_yaw(self._turn[:, None], now.points)
        self._offsets.copy_(points - wanted)
        self._body_error.copy_(self._offsets[:, : len(self.bodies)].norm(dim=2).mean(dim=1))
        is_tilted = self._turn[:, 1:3].norm(dim=1) > math.sin(MAX_TILT / 2)
        is_turned = _heading(self._turn) > MAX_HEADING_ERROR
        is_off = self._offsets[..., 2].abs().amax(dim=1) > MAX_HEIGHT_ERROR * self.height
        self._has_failed.copy_(is_tilted | is_turned | is_off | (self._body_error > MAX_BODY_ERROR * self.height))
        if self.adapt:
            support = (now.loads[..., None] * points[:, len(self.bodies) :]).sum(dim=1)
            lean, velocity = rotate_by_yaw(self._turn[:, None], now.centre).unbind(dim=1)
            self._lean.copy_(sim.subtree_com[:, self._base_id] - support - lean)
            self._momentum.copy_(sim.sensor("unilab_centre_velocity") - velocity)
            self._foot_turns.copy_(difference(self._soles.quat, now.foot_quats))

    def terminations(self, sim: Sim) -> dict[str, Tensor]:
        return {"fell": self._has_failed}

    def truncations(self, sim: Sim) -> dict[str, Tensor]:
        drills = {"practice_end": self.reference.starts.is_drill_over()} if self._has_drills else {}
        return {"motion_end": self.reference.is_at_end(), **drills}

    def rewards(self, sim: Sim) -> dict[str, Tensor]:
        now, height = self.reference.now(), self.height
        base, feet = sim.joint(self._root), self._offsets[:, len(self.bodies) :]
        velocity = rotate_by_yaw(self._turn, now.linear_velocity)
        errors = {
            "bodies": self._body_error / (BODY_TOLERANCE * height),
            "feet": feet.norm(dim=2).mean(dim=1) / (FOOT_TOLERANCE * height),
            "foot_heights": feet[..., 2].abs().mean(dim=1) / (FOOT_HEIGHT_TOLERANCE * height),
            "orientation": self._turn[:, 1:].norm(dim=1) / ORIENTATION_TOLERANCE,
            "velocity": (base.qvel[:, :3] - velocity).norm(dim=1) / (VELOCITY_TOLERANCE * math.sqrt(height)),
            "spin": (base.qvel[:, 3:] - now.angular_velocity).norm(dim=1) / SPIN_TOLERANCE,
            "position": (base.qpos[:, :3] - now.base_position).norm(dim=1) / (POSITION_TOLERANCE * height),
            "joints": (self._driven.position - now.joints).abs().mean(dim=1) / JOINT_TOLERANCE,
        }
        return {name: (-error).exp() for name, error in errors.items()} | {
            **(self._balance_rewards(now, feet) if self.adapt else {}),
            "action_rate": -(sim.action - sim.last_action).square().mean(dim=1),
            "fall": -self._has_failed.float(),
        }

    def _balance_rewards(self, now: parts.Row, feet: Tensor) -> dict[str, Tensor]:
        """Each pays at once for what would only show a step later, in a fall or a missed turn."""
        height, drift = self.height, (self.performer.base.position - now.base_position) * self._level
        momentum = (
            self._momentum + drift.clamp(-POSITION_TOLERANCE * height, POSITION_TOLERANCE * height) / RETURN_SECONDS
        )
        return {
            "momentum": 2 * (momentum.norm(dim=1) / (-MOMENTUM_TOLERANCE * math.sqrt(height))).exp(),
            "balance": 3 * (self._capture_error()[:, :2].norm(dim=1) / (-BALANCE_TOLERANCE * height)).exp(),
            "foot_headings": 2 * (self._foot_turns[..., 2].abs() / -FOOT_HEADING_TOLERANCE).exp().mean(dim=1),
            "foot_slip": -2 * (self.contacts.touching * self._feet.velocity[..., :2].norm(dim=2)).sum(dim=1),
            # It is linear, so that it still has a slope in a kick.
            "foot_lifts": 2 - feet[..., 2].abs().amax(dim=1) / (MAX_HEIGHT_ERROR * height / 2),
        }

    def _capture_error(self) -> Tensor:
        """Of the point that the robot would have to step on to stop, from the feet that bear its weight."""
        return self._lean + math.sqrt(self.height / GRAVITY) * self._momentum

    def metrics(self, sim: Sim) -> dict[str, Tensor]:
        return {
            "success": (self.reference.is_at_end() | self.reference.starts.is_drill_over()) & ~self._has_failed,
            "body_error": self._body_error,
            "drift": (self.performer.base.position - self.reference.now().base_position)[:, :2].norm(dim=1),
            "heading_error": _heading(self._turn),
        }

    def advance(self, sim: Sim, terminated: Tensor, truncated: Tensor) -> None:
        self.reference.note_failures(terminated)
        parts.push(sim, self._root, self.push_speed, self._push_interval * self.push_seconds)
        self._drawn.copy_(self._noise.draw())
        now = self.reference.now()
        seen = self._noise.add(self._sense(sim, now), self._drawn)
        self._averages.update(seen)
        if self.odometry:
            feet = now.feet_from_base + seen["foot_offsets"].unflatten(1, (-1, 3))
            quat = multiply(now.base_quat, from_rotvec(-seen["turn"]))
            self._odometry.update(feet, seen["gyro"], quat, now.own_velocity, now.linear_velocity)

    def observe(self, sim: Sim) -> dict[str, dict[str, Tensor]]:
        now, base = self.reference.now(), sim.joint(self._root)
        position, quat = base.qpos.split([3, 4], dim=1)
        sensed = self._sense(sim, now) | {"reference": now.pose_now, "reference_ahead": now.pose_ahead}
        if self.odometry:
            off_course = unrotate(now.base_quat, self._odometry.position_error)[:, :2]
            odometry = torch.cat([self._odometry.velocity_error, off_course], dim=1)
            sensed |= {
                "reference_steps": now.steps_ahead,
                "odometry": odometry,
                "feedforward": now.targets - now.joints,
            }
        averages = {f"average_{name}": x for name, x in self._averages.values.items()}
        soles, centre = self._soles.position, sim.subtree_com[:, self._base_id, None]
        foot_offsets = sensed["foot_offsets"].unflatten(1, (-1, 3)) if self.odometry else self._foot_offsets(sim, now)
        privileged = {
            "position_error": unrotate(quat, now.base_position - position),
            "stance": rotate_by_yaw(inverse(quat)[:, None], soles - centre)[..., :2].flatten(1),
            "foot_errors": foot_offsets[..., :2].flatten(1),
            "velocity_error": unrotate(quat, base.qvel[:, :3]) - now.own_velocity,
            "foot_height_errors": now.points[:, len(self.bodies) :, 2] - soles[..., 2],
            "foot_contacts": self.contacts.touching,
        }
        privileged |= self._balance_terms(sim, quat) if self.adapt else {}
        return {"policy": self._noise.add(sensed, self._drawn) | averages, "critic": sensed | privileged}

    def _balance_terms(self, sim: Sim, quat: Tensor) -> dict[str, Tensor]:
        """What the critic needs to see a fall coming, with the base's heading taken out."""
        centre = torch.stack(
            [self._lean, self._capture_error(), self._momentum, sim.sensor("unilab_angular_momentum")], 1
        )
        level = rotate_by_yaw(inverse(quat)[:, None], torch.cat([centre, self._foot_turns, self._feet.velocity], dim=1))
        sizes = {"balance": 2, "momenta": 2, "foot_turns": len(self.feet), "foot_velocities": len(self.feet)}
        terms = {name: x.flatten(1) for name, x in zip(sizes, level.split(list(sizes.values()), dim=1), strict=True)}
        return terms | {"earlier_action": sim.last_action.clamp(-MAX_ACTION, MAX_ACTION)}  # it may still be on its way

    def _sense(self, sim: Sim, now: parts.Row) -> dict[str, Tensor]:
        """What a real robot has."""
        base = sim.joint(self._root)
        sensed = {
            "gyro": base.qvel[:, 3:],
            "up": unrotate(base.qpos[:, 3:], self._vertical),
            "turn": to_rotvec(multiply(inverse(self.reference.aligned(base.qpos[:, 3:])), now.base_quat)),
            "joint_errors": now.joints - self._driven.position,
            "joint_velocities": self._driven.velocity,
            "last_action": sim.action.clamp(-MAX_ACTION, MAX_ACTION),
        }
        return sensed | ({"foot_offsets": self._foot_offsets(sim, now).flatten(1)} if self.odometry else {})

    def _foot_offsets(self, sim: Sim, now: parts.Row) -> Tensor:
        """The feet as seen from the base, less the motion's. They follow from the joints."""
        position, quat = sim.joint(self._root).qpos[:, None].split([3, 4], dim=2)
        return unrotate(quat, self._soles.position - position) - now.feet_from_base

    def reset(self, sim: Sim, mask: Tensor) -> None:
        self.reference.reset(mask)
        self._drawn.copy_(torch.where(mask[:, None], self._noise.draw(), self._drawn))

    # For the learner.

    def before_training(self, sim: Sim) -> None:
        self._push_interval.fill_(PUSH_INTERVAL)
        if self._has_drills:
            self.reference.starts.drill()

    def before_evaluation(self, sim: Sim) -> None:
        self._push_interval.fill_(1.0)
        self.reference.starts.play(torch.arange(sim.num_envs, device=sim.device) % len(self.reference.seconds))

    def ignored_columns(self, sim: Sim) -> dict[str, list[int]]:
        """A light limb that stays off the ground, such as an arm, follows the motion well without being learned."""
        model, low = sim.model, [name for name, z in self.reference.lowest.items() if z < LOW_LIMB * self.height]
        carrying, is_heavy = self.carrying_joints(sim, (*self.feet, *low)), self.heavy_bodies(sim)[model.jnt_bodyid]
        idle = [i for i, name in enumerate(self.joints) if name not in carrying and not is_heavy[model.joint(name).id]]
        terms = ("action", "last_action", "joint_errors", "joint_velocities", "reference", "reference_ahead")
        more = "feedforward", "earlier_action", "average_joint_errors", "average_last_action"
        claimed = dict.fromkeys((*terms, *more), idle)
        served = "bodies", "joints", "momentum", "balance", "fall"
        return parts.verified_idle_columns(self, sim, claimed, self.joints, served=served)

    def mirror_symmetry(self, sim: Sim) -> Symmetry | None:
        """With mirrored clips, the task may be symmetric. That is verified on mirrored rollouts."""
        return parts.legged_symmetry(self, sim) if self.reference.is_mirrored else None

    def mirror_state(self, sim: Sim) -> dict[str, Tensor]:
        """For that: the mirror image of the state, and of each buffer that is drawn at random."""
        return sim.once("mirror", lambda: parts.LeggedMirror(sim, self)).state() | self.reference.mirror_state()

    # For people.

    def playlist(self, sim: Sim) -> Playlist:
        return self.reference.playlist()

    def draw_markers(self, sim: Sim) -> dict[str, parts.Marker]:
        """The ghost stays beside the robot, however far that drifts."""
        x, y, _ = self.performer.base.position.unbind(dim=1)
        beside = torch.stack([x + 0.35 * self.reference.size, y + 0.75 * self.reference.size], dim=1)
        return {"reference": Ghost(self.reference.beside(beside))}

    def check_notes(self, sim: Sim) -> list[str]:
        return self.reference.notes(self.max_joint_speed)

    def export_metadata(self, sim: Sim) -> dict[str, Any]:
        """What a control loop on the robot must compute. Keep it true to `_sense` and `act`."""
        described, (tables, of_the_motion) = self.describe_scene(sim, MAX_ACTION), self.reference.describe()
        base = {"frame": {"body": self.base, "pos": [0, 0, 0], "quat": [1, 0, 0, 0]}}
        terms = described["observations"] | {
            "gyro": base | {"units": "rad/s", "formula": "the base's angular velocity"},
            "up": base | {"units": "1", "formula": "the world's +z axis: minus the projected gravity"},
            "turn": base
            | {"units": "rad", "formula": "the rotation vector from the base's orientation to the motion's"},
            "joint_errors": {"joints": self.joints, "units": "rad or m", "formula": "the motion's qpos - qpos"},
            "foot_offsets": base | {"units": "m", "formula": "each sole from the base, less the motion's"},
            "feedforward": {
                "joints": self.joints,
                "units": "rad or m",
                "formula": "moving_targets - the motion's qpos",
            },
            "odometry": {"units": "m/s, m", "formula": "see parts.Odometry, or export with format=controller"},
        }
        actions = {"action_scale": self.by_joint(self.action_scale), "action_clip": MAX_ACTION}
        return described | {
            "observations": terms | self._averages.meanings(terms) | of_the_motion,
            "moving_targets": actions | {"table": tables.pop("targets")} if type(self).act is Tracking.act else None,
            "motion": {"qpos": tables["qpos"], "qvel": tables["qvel"]},
        }
