"""Joystick locomotion: any robot on legs or wheels learns to follow a commanded velocity.

To change more than a term or two, copy this file: unilab train task=my_velocity.py:Velocity
"""

import copy
import logging
import math
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

import mujoco
import torch
from pydantic import Field
from torch import Tensor

from unilab import Arrow, ConfigError, Mirror, Sim, Symmetry
from unilab.robots import Actions, JointAction, rotations
from unilab.tasks import parts
from unilab.tasks.parts import Inferred, Positive, Range

log = logging.getLogger(__name__)

MAX_ACTION = 6.0  # action scales: room for a recovery, and a bound on what the policy sees of its last action
MAX_TILT = 1.0  # rad from upright, beyond which no robot recovers
PUSH = 0.55  # of the top speed
START_NOISE = 0.4  # action scales, by which a joint may start away from the standing pose
# The most that is added to a reading either way, in its own units: about what a real robot's sensors have.
NOISE = {"gyro": 0.2, "up": 0.05, "joint_positions": 0.01, "joint_velocities": 1.0, "height_scan": 0.01}
BIAS = {"gyro": 0.03, "up": 0.02, "joint_positions": 0.015}  # likewise, for what is off all the time
# So that the joints do not tremble. A biped needs its quick reflexes more, and walks worse with that.
DENOISED = ["gyro", "up", "joint_positions", "joint_velocities"]

YAW_TOLERANCE = 2 / 3  # rad/s: the error at which `track_yaw` falls to 37%
MID_STANCE = -2 / math.pi  # the mean of the gait's sine while a foot is down, so that standing pays as walking does
OFF_ARC = -0.7, 1.2  # swing heights too high and too low, beyond which a foot costs no more: a stumble is no disaster
TREMBLE_AT_REST = 3.0  # a change of action counts this many times when told to stand
PASSING, FAILING = 0.55, 0.3  # of the commanded distance, at which an episode earns rougher ground, or easier
STUMBLE = 0.6  # rad from upright: on wheels or among edges, training goes back to the moments before that

# A biped needs more practice, most of all at standing.
ITERATIONS, BIPED_ITERATIONS = 400, 1600
EASE_IN, BIPED_EASE_IN = 90, 600  # iterations. One that falls from the start learns to stay up, and not to walk
STOPS, BIPED_STOPS = 0.5, 0.7  # commands to stand, in `command_seconds`
BIPED_PUSH_INTERVAL = 0.4  # of `push_seconds`, in training
BIPED_SWERVES = 1.5  # further commands in `command_seconds`, in training: a sudden reversal takes practice
CROSSING_COST = 4.0  # of feet that are closer than `foot_gap` by all of their standing distance
STANDING_BONUS = 10.0  # more than walking earns, so that it pays to come to a real stop
# The bonus falls to 37% at each of these.
LEAN_TOLERANCE = 0.05  # standing heights between the base and its place over the feet
TREMBLE_TOLERANCE = 1 / 3  # action scales of change in one step
CREEP_TOLERANCE = 0.4  # of `speed_tolerance`

# A robot on wheels steps only to move sideways.
ROLLING_ITERATIONS, ROLLING_EASE_IN = 960, 240
STRAIGHT_SHARE = 0.5  # of the commands, which ask for no sideways speed
FULL_STEPS = 0.1  # m/s sideways, from which its steps have their full height
PARKING_BONUS, PARKING_SPEED, PARKING_ROLL = 4.0, 0.1, 0.6  # it falls to 37% at so many m/s, or rad of the wheels
MAX_ROLL = 1.5  # rad. A robot that is pushed further parks where it is then
FALL_COST = 800.0  # about 2 s of reward. Or it risks spinning its wheels on a slippery floor, to reach its speed sooner

# Among stairs, gaps and boxes, a robot would rather stop at an edge than risk it.
EDGE_ITERATIONS = 2600
EDGE_EPISODE = 6.0  # s, in training. A level is earned once in an episode, so long ones keep it on easy ground
PROGRESS_BONUS = 6.0  # in full at a speed of `speed_tolerance`, so that haste gains nothing
ROLL_COST, STEEP_COST, FREE_TILT = 9.0, 20.0, 0.4  # per rad², and per rad beyond a staircase's slope


class Velocity(parts.LeggedTask):
    """Actions are joint targets around the standing pose, and wheels' speeds. `LeggedTask` has the robot's settings.

    A clock tells each foot when to swing. Told to stand, the clock fades out.

    Attributes:
        command: (num_envs, 3): forward and sideways speed in the base's frame, in m/s, and yaw rate, in rad/s.
        command_ranges: (3, 2): the low and the high end of each. A curriculum may change it in place.
        walker: The `Robot`.
        contacts: The `Contacts` of the feet, in the order of `feet`.
    """

    forward_speed: Inferred[Range] = None
    """By default up to 1 m/s either way, or 1.5 on wheels, and less for a small robot."""
    sideways_speed: Inferred[Range] = None
    """By default up to 0.5 m/s, and zero for a robot that cannot step aside."""
    yaw_rate: Range = (-1.0, 1.0)
    """In rad/s."""
    command_seconds: Positive = 10.0
    """A new command is drawn this often."""
    can_stand: bool = True
    """A command of zero means to stand still, rather than to step in place."""
    speed_tolerance: Inferred[Annotated[float, Field(ge=1e-4, le=100)]] = None
    """The error in velocity, in m/s, at which `track_velocity` falls to 37%."""
    gait_seconds: Inferred[Annotated[float, Field(ge=1e-3)]] = None
    """One stride. By default it grows with the square root of the robot's height, as a pendulum's swing does."""
    swing_height: Inferred[Annotated[float, Field(ge=1e-6, le=100)]] = None
    """How high a foot should lift, in m."""
    swing_lookahead: Annotated[float, Field(ge=0, le=1)] = 0.0
    """A foot should also lift that high over the ground that it will reach in so many seconds, as on stairs."""
    noise: Annotated[float, Field(ge=0, le=100)] = 1.0
    """A factor on all observation noise."""
    sensor_bias: Annotated[float, Field(ge=0, le=100)] = 1.0
    """A further factor on the part of it that is constant in each env."""
    push_speed: Inferred[Annotated[float, Field(ge=0, le=100)]] = None
    """The most that a push adds to the base's velocity along x and along y, in m/s: by default up to 0.55."""
    push_seconds: Positive = 8.0
    """The mean time between pushes. In training, a biped gets 2.5 times as many."""
    foot_gap: Annotated[float, Field(ge=0, le=10)] = 0.9
    """A biped pays for feet that are closer, sideways, than this share of their distance when it stands."""
    height_scan: bool | Literal["critic"] = False
    """Observe the ground's height on a grid around the base. With "critic", the policy stays blind."""
    scan_grid: parts.ScanGrid = parts.ScanGrid()

    reward_weights: dict[str, float] = {
        "alive": 1.5,  # more than the penalties take from a clumsy walk, so that falling never pays
        "track_velocity": 4.0,
        "track_yaw": 2.0,
        "gait": 1.0,
        "foot_lift": 2.5,
        "slip": 0.2,  # per (m/s)²
        "tilt": 4.0,  # per rad²
        "height": 12.0,  # per standing height²
        "bounce": 0.5,  # per (m/s)²
        "wobble": 0.02,  # per (rad/s)²
        "pose": 1.0,  # per rad²
        "action_rate": 0.2,
        "torque": 0.1,  # per (weight times height)²
    }

    preset: ClassVar = "velocity"
    command_names: ClassVar = ("forward, m/s", "left, m/s", "turn, rad/s")

    def build(self) -> mujoco.MjSpec:
        spec = super().build()
        if braked := [name for name in self.wheels if name not in self.joints]:
            raise ConfigError(f"task.joints leaves out the wheels {braked}, which would brake the robot. Add them.")
        if not self.height_scan and (self.scan_grid.ahead or self.scan_grid.left):
            log.warning("task.scan_grid is not used, since the scan is off. Set task.height_scan=true to use it.")
        (ahead, aside), (_, seconds, lift) = self.top_speeds, parts.default_gait(self.height, len(self.feet))
        speed = min(ahead, 1.0)
        self.fill_in(
            forward_speed=self.forward_speed or (-ahead, ahead),
            sideways_speed=self.sideways_speed or (0.0 - aside, aside),
            speed_tolerance=self.speed_tolerance or speed / 2,
            push_speed=round(PUSH * speed, 2) if self.push_speed is None else self.push_speed,
            gait_seconds=self.gait_seconds or round(seconds, 2),
            swing_height=self.swing_height or round(lift, 3),
        )
        return spec

    def setup(self, sim: Sim) -> None:
        gait = f"gait_seconds {self.gait_seconds}, swing_height {self.swing_height} m"
        log.info("The policy acts at %.4g Hz, with %s and forward_speed %s.", 1 / sim.dt, gait, self.forward_speed)
        self._rolls = self.rolls(sim)
        self._steps = not self._rolls or any(self.sideways_speed)
        self._is_biped = len(self.feet) <= 2 and not self._rolls
        self.training_iterations, self.ease_in_iterations = ITERATIONS, EASE_IN
        if self._is_biped:
            self.training_iterations, self.ease_in_iterations = BIPED_ITERATIONS, BIPED_EASE_IN
        elif self._rolls:
            self.training_iterations, self.ease_in_iterations = ROLLING_ITERATIONS, ROLLING_EASE_IN
        self._climbs = bool(self.terrain and self.terrain.has_edges)
        self.training_iterations = EDGE_ITERATIONS if self._climbs else self.training_iterations
        self.denoised_terms = [] if len(self.feet) <= 2 else DENOISED

        self.walker, self.root = self.standing_robot(sim), self.root_joint(sim)
        self._driven = self.walker.joints(*self.joints)
        self._posed = [name for name in self.joints if name not in self.wheels]  # a wheel's angle means nothing
        self._limbs = self.walker.joints(*self._posed) if self._posed else None
        servos = JointAction(self._driven, "raw", self.action_scale, clip=MAX_ACTION)
        self._actions, self._action_scales = Actions(servos), servos.scale
        self.num_actions, self.action_limit = len(self.joints), MAX_ACTION
        legs, scales = self.carrying_joints(sim), zip(self.joints, self.by_joint(self.action_scale), strict=True)
        is_active = [name in legs or scale > self.idle_action_scale for name, scale in scales]
        self._is_active, self._num_active = sim.tensor(is_active), max(1, sum(is_active))
        self._usual_torque = float(sim.model.body(self.base).subtreemass[0]) * 9.81 * self.height

        self.ground = parts.HeightMap(sim, self.void_depth)
        self.curriculum = parts.Curriculum(self.terrain, sim, self.root) if self.terrain else None
        self._imu, self._feet = parts.Imu(sim), parts.Feet(sim)
        self.contacts = self._feet.contacts
        self._scan = parts.HeightScan(
            sim, self._imu, self.ground, self.height, self.scan_grid if self.height_scan else None
        )
        self._gait = parts.Gait(sim, self._feet, self.gait_seconds)
        self._start = parts.StandingStart(sim, self, self.ground, START_NOISE * servos.scale)
        self._push_interval = sim.tensor(1.0)  # as a share of push_seconds

        self.command_ranges = sim.tensor([self.forward_speed, self.sideways_speed, self.yaw_rate])
        stops = (BIPED_STOPS if self._is_biped or self._rolls else STOPS) if self.can_stand else None
        zeros = (0, STRAIGHT_SHARE, 0) if self._rolls else ()
        self._joystick = parts.Joystick(sim, self.command_ranges, self.command_seconds, stops, zeros)
        self.command = self._joystick.command
        self._speed_error, self._yaw_error = sim.buffer("error", 2).unbind(dim=1)
        self.episode_error, self.base_height = sim.buffer("episode_error"), sim.buffer("base_height")
        if self.terrain:
            self._covered = sim.buffer("unilab_covered", 2)  # the sum of `_progress`
        seconds = EDGE_EPISODE if self._climbs else self.max_episode_seconds
        self._drills = (
            parts.Drills(sim, self.gait_seconds, self.command, seconds) if self._climbs or self._rolls else None
        )
        self._parks = self._rolls and self.can_stand  # feet hold a robot in its place, and wheels do not
        if self._parks:
            self._wheels, self._rolled = self.walker.joints(*self.wheels), sim.buffer("rolled", len(self.wheels))
        self._hidden = ["height_scan"] if self.height_scan == "critic" else []  # from the policy
        example = {name: x for name, x in self._sense(sim).items() if name not in self._hidden}
        self._noise = parts.Noise(sim, example, NOISE, self.noise, {x: self.sensor_bias * y for x, y in BIAS.items()})

    def steer(self, command: Tensor | Sequence[float] | None) -> None:
        """Hold a command, of shape (3,) or (num_envs, 3), through resets. With None, commands are random again."""
        self._joystick.steer(command)

    # The step, in its order.

    def act(self, sim: Sim, action: Tensor) -> Tensor:
        return self._actions(action)

    def measure(self, sim: Sim) -> None:
        self._speed_error.copy_((self.command[:, :2] - self._imu.velocity[:, :2]).norm(dim=1))
        self._yaw_error.copy_((self.command[:, 2] - self._imu.gyro[:, 2]).abs())
        self.episode_error.add_(self._speed_error)
        self.base_height.copy_(self.ground.clearance(self._imu.position))

    def terminations(self, sim: Sim) -> dict[str, Tensor]:
        return {"fell": self._has_fallen()}

    def _has_fallen(self) -> Tensor:
        return (self._imu.up[:, 2] < math.cos(MAX_TILT)) | (self.base_height < self.fallen_height * self.height)

    def truncations(self, sim: Sim) -> dict[str, Tensor]:
        return {"practice_end": self._drills.is_over()} if self._drills else {}

    def rewards(self, sim: Sim) -> dict[str, Tensor]:
        imu, touching, rest = self._imu, self.contacts.touching, self._joystick.rest
        stepping = self._stepping()
        swing = stepping * self._gait.swing + (1 - stepping) * MID_STANCE  # positive while a foot should be in the air
        heights = self._feet.heights(self.ground)
        heights = heights.minimum(self._heights_ahead()) if self.swing_lookahead else heights
        off_arc = (swing - heights / self.swing_height).clamp(*OFF_ARC)
        slip = self._feet.velocity[..., :2].square().sum(dim=2) * (not self.wheels)
        sag = (self._height_over_feet() if self._climbs else self.base_height) / self.height - 1
        if self.ground.level is None:  # striding over a gap is not a leap of its depth
            sag = sag.clamp(max=1)
        change = (sim.action - sim.last_action) * self._is_active
        trembling = change * (1 + (TREMBLE_AT_REST - 1) * rest)
        terms = {
            "alive": torch.ones_like(sag),
            "track_velocity": (-self._speed_error / self.speed_tolerance).exp(),
            "track_yaw": (-self._yaw_error / YAW_TOLERANCE).exp(),
            "gait": torch.where(touching, -swing, swing).mean(dim=1),
            "foot_lift": -(off_arc.square() * (swing > 0)).mean(dim=1),
            "slip": -(slip * touching).mean(dim=1),
            "tilt": -imu.up[:, :2].square().sum(dim=1),
            "height": -sag.square(),
            "bounce": -imu.velocity[:, 2].square(),
            "wobble": -imu.gyro[:, :2].square().sum(dim=1),
            "pose": -self._bends(sim).square().sum(dim=1) / self._num_active,
            "action_rate": -trembling.square().sum(dim=1) / self._num_active,
            "torque": -(self._driven.torque / self._usual_torque).square().sum(dim=1),
        }
        if self._climbs:
            progress = (self._progress()[:, 0] / self.speed_tolerance).clamp(max=1)
            terms["progress"] = PROGRESS_BONUS * progress * terms["track_yaw"]  # or it would turn away from an edge
            steepness = (imu.up[:, :2].norm(dim=1) - FREE_TILT).clamp(min=0)
            terms["tipping"] = -ROLL_COST * imu.up[:, 1].square() - STEEP_COST * steepness
        if self._rolls or self._climbs:  # these two ease in: from the start, they would teach it to stay where it is
            terms["fall"] = -FALL_COST * sim.difficulty * self._has_fallen()
        if self._parks:
            unrest = self._speed_error / PARKING_SPEED + self._rolled.abs().mean(dim=1) / PARKING_ROLL
            terms["standing"] = PARKING_BONUS * sim.difficulty * rest[:, 0] * (-unrest).exp()
        return terms | self._biped_rewards(change) if self._is_biped else terms

    def _stepping(self) -> Tensor:
        """(num_envs, 1): from 0 if the feet should stay down, to 1 for full steps."""
        moving = 1 - self._joystick.rest
        return moving * (self.command[:, 1:2].abs() / FULL_STEPS).clamp(max=1) if self._rolls else moving

    def _progress(self) -> Tensor:
        """(num_envs, 2), in m/s: its speed along the command, up to the commanded speed, and that speed."""
        speed = self.command[:, :2].norm(dim=1)
        along = (self.command[:, :2] * self._imu.velocity[:, :2]).sum(dim=1) / speed.clamp(min=1e-3)
        return torch.stack([along.minimum(speed), speed], dim=1)

    def _heights_ahead(self) -> Tensor:
        ahead = rotations.turn_to(self._imu.forward, self.swing_lookahead * self.command[:, :2])
        return self._feet.heights(self.ground, ahead)

    def _height_over_feet(self) -> Tensor:
        """Over the ground at their standing places. That under the base jumps by a whole step."""
        return self._imu.position[:, 2] - self.ground(self._imu.around(self._feet.standing[:, :2])).mean(dim=1)

    def _bends(self, sim: Sim) -> Tensor:
        """From the standing pose, of all joints but the wheels."""
        return self._limbs.position - self._limbs.default_position if self._limbs else sim.qpos[:, :0]

    def _biped_rewards(self, change: Tensor) -> dict[str, Tensor]:
        terms, feet = {}, self._feet.position[..., :2]
        places = self._imu.around(self._feet.standing[:, :2])  # of the feet, if the base were over them
        if self.foot_gap and len(self.feet) == 2:  # legs that pass close by trip each other after a push
            apart = places[:, 0] - places[:, 1]
            gap = ((feet[:, 0] - feet[:, 1]) * apart).sum(dim=1) / apart.square().sum(dim=1).clamp(min=1e-6)
            terms["crossing"] = -CROSSING_COST * (self.foot_gap - gap).clamp(0, 1)
        if self.can_stand:
            # A bonus, since a penalty would grow after a push, and forbid the step that prevents a fall.
            lean = (places - feet).mean(dim=1).norm(dim=1) / self.height
            tremble = (change * self._action_scales).norm(dim=1) / self._action_scales.norm()
            creep = self._speed_error / self.speed_tolerance
            unrest = lean / LEAN_TOLERANCE + tremble / TREMBLE_TOLERANCE + creep / CREEP_TOLERANCE
            is_down = self.contacts.touching.all(dim=1)
            terms["standing"] = STANDING_BONUS * self._joystick.rest[:, 0] * is_down * (-unrest).exp()
        return terms

    def metrics(self, sim: Sim) -> dict[str, Tensor]:
        metrics = {"tracking_error": self._speed_error, "yaw_error": self._yaw_error}
        return metrics | ({"terrain_level": self.curriculum.level.float()} if self.curriculum else {})

    def advance(self, sim: Sim, terminated: Tensor, truncated: Tensor) -> None:
        ended = terminated | truncated
        if self._drills:
            self._drills.note(terminated | (self._imu.up[:, 2] < math.cos(STUMBLE)))
        if self.curriculum:
            covered, asked = self._covered.add_(self._progress()).unbind(dim=1)
            follows = (covered >= PASSING * asked) & (self.episode_error < self.speed_tolerance * sim.episode_step)
            counts = ended & ~self._drills.is_drill if self._drills else ended
            failed = counts & (terminated | (covered < FAILING * asked))
            self.curriculum.update(sim, counts & follows & ~failed, failed)
            self.curriculum.keep_on_tile(sim, ~ended)
        self._joystick.advance(ended)
        if self._parks:
            self._rolled.add_(sim.dt * self._wheels.velocity).clamp_(-MAX_ROLL, MAX_ROLL).mul_(self._joystick.rest >= 1)
        parts.push(sim, self.root, self.push_speed, min(self.push_seconds, 1e30) * self._push_interval)

    def observe(self, sim: Sim) -> dict[str, dict[str, Tensor]]:
        sensed = self._sense(sim)
        privileged = {
            "velocity": self._imu.velocity,
            "height": self.ground.clearance(self._imu.position),
            "foot_heights": self._feet.heights(self.ground),
            "foot_contacts": self.contacts.touching,
            **({"foot_heights_ahead": self._heights_ahead()} if self.swing_lookahead else {}),
        }
        policy = {name: x for name, x in sensed.items() if name not in self._hidden}
        return {"policy": self._noise.add(policy), "critic": sensed | privileged}

    def _sense(self, sim: Sim) -> dict[str, Tensor]:
        """What a real robot has."""
        sensed = {
            "gyro": self._imu.gyro,
            "up": self._imu.up,
            **({"joint_positions": self._bends(sim)} if self._posed else {}),
            "joint_velocities": self._driven.velocity,
            "last_action": sim.action.clamp(-MAX_ACTION, MAX_ACTION),
            "command": self.command,
            **({"clock": self._gait.clock * self._stepping()} if self._steps else {}),
            **({"rolled": self._rolled} if self._parks else {}),
        }
        return sensed | ({"height_scan": self._scan.read()} if self.height_scan else {})

    def reset(self, sim: Sim, mask: Tensor) -> None:
        self._joystick.reset(mask)
        self._start.reset(mask, self.curriculum)
        if self._drills:
            self._drills.reset(mask)

    # For the learner.

    def before_training(self, sim: Sim) -> None:
        self._push_interval.fill_(BIPED_PUSH_INTERVAL if len(self.feet) <= 2 else 1.0)
        self._joystick.swerve(BIPED_SWERVES if len(self.feet) <= 2 else 0.0)
        if self._drills:
            self._drills.switch(on=True)

    def before_evaluation(self, sim: Sim) -> None:
        self._push_interval.fill_(1.0)
        self._joystick.swerve(0.0)
        self._joystick.leave_out_stops()  # standing still would be an easy way to a low error
        if self._drills:
            self._drills.switch(on=False)

    def ignored_columns(self, sim: Sim) -> dict[str, list[int]]:
        """An arm that hardly moves gives only noise, which would more than double the steps that walking takes."""
        idle = [column for column, is_active in enumerate(self._is_active.tolist()) if not is_active]
        claimed = dict.fromkeys(("action", "last_action", "joint_velocities"), idle)
        claimed["joint_positions"] = [self._posed.index(self.joints[column]) for column in idle]
        of_feet = "foot_lift", "slip", "standing"  # a waist above the legs moves them too, but the legs do that better
        return parts.verified_idle_columns(self, sim, claimed, self.joints, of_feet, self.trial_model(sim))

    def mirror_symmetry(self, sim: Sim) -> Symmetry | None:
        """It is verified on mirrored rollouts, which also give the mirror of each observation."""

        def known(mirror: parts.LeggedMirror) -> dict[str, Mirror]:
            """These may be zero all through a trial."""
            return {"command": Mirror([1, -1, -1])} | ({"rolled": mirror.of(self.wheels)} if self._parks else {})

        task = copy.copy(self)
        task.gait_seconds *= 1.001  # so that no step falls on the very start of a swing, where rounding decides
        return parts.legged_symmetry(task, sim, known, self.trial_model(sim))

    def mirror_state(self, sim: Sim) -> dict[str, Tensor]:
        """For that: the mirror image of the state, and of each buffer that is drawn at random."""
        mirror = sim.once("mirror", lambda: parts.LeggedMirror(sim, self))
        command = self.command * sim.tensor([1, -1, -1])
        return mirror.state() | self._gait.mirror_state(mirror.feet) | {"command": command}

    # For people.

    def draw_markers(self, sim: Sim) -> dict[str, parts.Marker]:
        imu, height, (ahead, left, up) = self._imu, self.height, torch.eye(3, device=sim.device)

        def arrows(name: str, velocity: Tensor, raised: float, color: tuple[float, float, float]) -> dict[str, Arrow]:
            """A turn is drawn ahead of the robot, as the speed that it gives a point there."""
            start, aside = imu.position + (above + raised) * up, velocity[:, 2:] * left
            nose, level = start + height * rotations.turn_to(imu.forward, ahead), velocity * (ahead + left)
            return {
                f"{name} velocity": Arrow(
                    start, math.sqrt(height) * rotations.turn_to(imu.forward, level), width, color
                ),
                f"{name} turn": Arrow(nose, height * rotations.turn_to(imu.forward, aside), width / 2, color),
            }

        above, width = self.standing_top(sim) - height + 0.15 * math.sqrt(height), 0.025 * height
        true = torch.cat([imu.velocity[:, :2], imu.gyro[:, 2:]], dim=1)
        markers: dict[str, parts.Marker] = {
            **arrows("commanded", self.command, 0.06 * height, (0.1, 0.8, 0.2)),
            **arrows("true", true, 0.0, (0.1, 0.4, 1.0)),
        }
        return markers | ({"height scan": self._scan.marker()} if self.height_scan else {})

    def export_metadata(self, sim: Sim) -> dict[str, Any]:
        """What a control loop on the robot must compute. Keep it true to `_sense` and `terminations`."""
        described, pose = self.describe_scene(sim, MAX_ACTION), [self._start.qpos()[x][0] for x in self._posed]
        clock, rolled = self._gait.meaning(), "qvel * control_period, summed within ±clip from 1 s after a stop; else 0"
        if self._rolls:
            clock["formula"] = f"{clock['formula']}, times min(1, |sideways command| / {FULL_STEPS})"
        described["observations"] |= {
            "gyro": self._imu.meaning("rad/s", "the base's angular velocity"),
            "up": self._imu.meaning("1", "the world's +z axis: minus the projected gravity"),
            "joint_positions": {"joints": self._posed, "units": "rad or m", "formula": "qpos - offset", "offset": pose},
            "command": self._imu.meaning("m/s, m/s, rad/s", "speed along x and y, and about z"),
            "clock": self._joystick.fading(clock),
            "rolled": {"joints": self.wheels, "units": "rad", "formula": rolled, "clip": MAX_ROLL},
            "height_scan": self._scan.meaning(self.void_depth),
        }
        fall = {"max_tilt": MAX_TILT, "min_height": self.fallen_height * self.height}
        is_usual = type(self).terminations is Velocity.terminations
        return described | {"standing_qpos": self._start.qpos(), "fall": fall if is_usual else None}
