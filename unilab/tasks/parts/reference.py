"""The motions that a legged robot is to perform: in its scene, and as tables on the device."""

import hashlib
import logging
import weakref
from collections.abc import Callable
from typing import Any

import mujoco
import numpy as np
import torch
from torch import Tensor

from unilab.common.memory import require_memory
from unilab.env.model_files import model_bytes
from unilab.env.playlist import Playlist
from unilab.env.scene import compile_model, is_inherited, stored_model
from unilab.env.sim import Sim
from unilab.env.symmetry import NotSymmetricError
from unilab.errors import ConfigError
from unilab.motions.demo_motion import demo_motion
from unilab.motions.files import Files, in_full
from unilab.motions.library import FrameRates, Library, read_library, skeleton_of
from unilab.motions.motion import Motion
from unilab.motions.notes import limit_notes
from unilab.motions.recording import QuatOrder
from unilab.motions.start_sampler import StartSampler
from unilab.motions.stored import StoredMotions
from unilab.motions.tables import FAR_AHEAD, LOOK_AHEAD, Recipe, Tables
from unilab.robots.names import PerJoint, select
from unilab.robots.rotations import inverse, multiply
from unilab.tasks.parts.height_map import HeightMap
from unilab.tasks.parts.legged_mirror import LeggedMirror
from unilab.tasks.parts.legged_task import LeggedTask

log = logging.getLogger(__name__)

_shared: weakref.WeakValueDictionary[object, Tables] = weakref.WeakValueDictionary()  # with trials and evaluations


def add_motion(
    spec: mujoco.MjSpec,
    task: LeggedTask,
    files: Files | None,
    fps: FrameRates = None,
    quat_order: QuatOrder | None = None,
    bodies: list[str] | None = None,
) -> tuple[str | list[str] | None, float, list[str]]:
    """For `build`: put motions into the scene, so that a run needs no file. With no `files`, one is generated.

    Returns the files' full paths, the longest clip's seconds, and the bodies to track: those that match `bodies`, or
    the usual ones.
    """
    robot, dt = skeleton_of(compile_model(spec), task.base), task.sim_dt * task.decimation
    paths, run = None if files is None else in_full(files), stored_model()
    source, stored = repr((paths, fps, quat_order, robot.names)), run and StoredMotions.of(run)
    if run and stored and stored.source == source and is_inherited("motion"):
        stored = stored.copy(run, spec)
    elif paths:
        is_lenient = is_inherited("motion_fps") or bool(run and isinstance(fps, dict))  # it is merged with the run's
        stored = StoredMotions.add(spec, library := read_library(paths, fps, quat_order, robot, dt, is_lenient), source)
        _describe(library)
        if fps and is_inherited("motion_fps"):
            log.info(
                "A file that states no frame rate has the run's, task.motion_fps=%s. Set that if it is wrong.", fps
            )
    elif fps or quat_order:
        setting = f"task.motion_fps={fps}" if fps else "task.motion_quat_order"
        raise ConfigError(f"{setting} is for a file. Name it with task.motion=FILE.")
    else:
        library = {"generated": demo_motion(robot, len(task.feet), task.height).resampled(robot, dt)}
        stored = StoredMotions.add(spec, library, source)
        _describe(library)
    names, usual = ([robot.model.body(body).name for body in x] for x in (robot.bodies, robot.key_bodies()))
    return paths, stored.longest, select(bodies or usual, names, "task.bodies", "body of the robot")


def _describe(library: Library) -> None:
    first, seconds = next(iter(library.values())), [x.seconds for x in library.values()]
    if len(library) == 1:
        log.info("The motion lasts %.2f s: %s.", first.seconds, "; ".join(first.changes))
    else:
        text = "The %d clips last %.0f s in all, from %.1f to %.1f s each. Each was resampled, and set on the ground."
        log.info(text, len(library), sum(seconds), min(seconds), max(seconds))


class Row:
    """One frame of the motion for each env. Each tensor is (num_envs, ...)."""

    joints: Tensor
    """The positions of the driven joints."""
    targets: Tensor
    """What the servos need to take those to the next frame."""
    base_position: Tensor
    base_quat: Tensor
    linear_velocity: Tensor
    """In the world."""
    angular_velocity: Tensor
    """In the base's frame, as are the next two."""
    own_velocity: Tensor
    feet_from_base: Tensor
    points: Tensor
    """The positions of the tracked bodies and then of the feet, less the base's x and y."""
    centre: Tensor
    """(2, 3), in the world: the centre of mass from the feet that bear the weight, and its velocity."""
    loads: Tensor
    """Each foot's share of the weight."""
    foot_quats: Tensor
    """Of the soles."""
    pose_now: Tensor
    """For a policy, as are the next two. None depends on the place or the heading."""
    pose_ahead: Tensor
    steps_ahead: Tensor


class Reference:
    """For `setup`: the clips that `add_motion` added, and each env's place in them.

    Attributes:
        seconds: Of each clip, by its name.
        is_mirrored: Half of the envs get mirror images in training.
        lowest: By the name of each of the robot's bodies: its least height above the ground, in any clip.
        foot_travel: How far the feet move in all clips together, in m.
        size: Of the robot, in m.
    """

    def __init__(
        self,
        sim: Sim,
        task: LeggedTask,
        bodies: list[str],
        start_at: float | None = None,
        mirror: bool | None = None,
        lead: float | None = 0.0,
        adapt: bool = False,
    ) -> None:
        """The settings are as in `Tracking`."""
        if rolling := [name for name in task.joints if name in task.wheels]:
            raise ConfigError(f"A motion gives angles, and the wheels {rolling} take speeds. Set task.wheels=[].")
        self._sim, self._robot, self._root = sim, skeleton_of(sim.model, task.base), task.root_joint(sim)
        library, robot, ground = self._library(), self._robot, HeightMap(sim)
        self.seconds, self.size = {name: x.seconds for name, x in library.items()}, robot.size
        lengths, first = [len(x.frames) for x in library.values()], start_at and round(min(start_at / sim.dt, 2**60))
        for name in (x for x in library if first and first >= len(library[x].frames) - 1):
            whose = f"the end of {name}" if len(library) > 1 else "the motion's end"
            raise ConfigError(f"task.start_at={start_at:g} is not before {whose}, {self.seconds[name]:g} s.")
        self.starts, self._count = StartSampler(sim, lengths, None if first is None else int(first)), sum(lengths)

        heights = ground(sim.tensor(np.array([x.frames[0, :2] for x in library.values()]))).tolist()
        if max(heights) - min(heights) > 1e-3:
            raise ConfigError(
                f"The clips start on ground from {min(heights):.3f} to {max(heights):.3f} m high. Give them one level."
            )
        is_worth_it = len(library) > 1 or len(task.feet) == 2
        image = self._mirror(task, ground, mirror) if mirror or (mirror is None and is_worth_it) else None
        self.is_mirrored, gains = image is not None, [tuple(task.by_joint(x)) for x in (task.kp, task.kd)]
        recipe = Recipe(tuple(task.joints), tuple(bodies), gains[0], gains[1], heights[0], lead, adapt)
        key = hashlib.sha256(model_bytes(sim.model)).digest(), recipe, sim.dt, sim.device, self.is_mirrored
        if (tables := _shared.get(key)) is None:
            count = self._count * (1 + self.is_mirrored)
            width = 2 * sim.model.nq + 4 * len(task.joints) + 6 * len(bodies) + 26 * len(task.feet) + 56
            require_memory(count, 4 * width, sim.device, setting="task.motion's frames")
            tables = _shared[key] = Tables(robot, recipe, library.values(), image, sim.device)
        self._tables, self.foot_travel = tables, tables.foot_travel / (1 + self.is_mirrored)
        self.lowest = {sim.model.body(body).name: float(tables.lowest[body]) for body in robot.bodies}

        self._first = sim.buffer("first_frame", dtype=torch.int64)  # in the tables, whose second half is mirrored
        self._image_offsets = sim.tensor(np.arange(sim.num_envs) % 2 * self.is_mirrored * self._count, torch.int64)
        ranges = np.tile([[-np.inf], [np.inf]], sim.model.nq)
        ranges[:, robot.qpos] = robot.ranges()
        self._low, self._high = sim.tensor(ranges)
        self._up, self._yaw = sim.tensor(np.eye(sim.model.nq)[robot.qpos.start + 2]), sim.tensor([1, 0, 0, 1])
        self._heading = sim.buffer("heading", 4) if len(library) > 1 else None

    def _library(self) -> Library:
        if (stored := StoredMotions.of(self._sim.model)) is None:
            raise ConfigError("The scene has no motion. Call add_motion() in build().")
        return {name: x.resampled(self._robot, self._sim.dt, name) for name, x in stored.read(self._sim.model).items()}

    def _mirror(self, task: LeggedTask, ground: HeightMap, must: bool | None) -> Callable[[Motion], Motion] | None:
        robot, sim = self._robot, self._sim
        try:
            if ground.level is None or sim.model.nq > len(robot.standing):
                raise NotSymmetricError("the scene has more than the robot and a level floor")
            if len(task.joints) < len(robot.joints):
                raise NotSymmetricError("some of the robot's joints are not driven")
            mirror = LeggedMirror(sim, task)
        except NotSymmetricError as cause:
            if must:
                raise ConfigError(f"The motion cannot be mirrored, since {cause}. Set task.mirror=null.") from None
            log.info("The clips are not mirrored, since %s.", cause)
            return None
        return lambda x: Motion(mirror.qpos(torch.tensor(x.frames)).numpy(), x.dt)

    # Where each env is.

    def clip(self) -> Tensor:
        """int64 (num_envs,): an index into `seconds`."""
        return self.starts.clip_at(self._first % self._count)

    def frame(self) -> Tensor:
        """int64 (num_envs,): how far into its clip, in control steps."""
        return self._index() % self._count - self.starts.firsts[self.clip()]

    def is_at_end(self) -> Tensor:
        """Of its clip."""
        return self._sim.episode_step >= self._steps_left()

    def now(self) -> Row:
        """With one clip, a controller holds these for all frames. With several, they are its input "reference"."""
        rows = self._tables.rows.index_select(0, self._index())
        return self._as_row(rows if self._heading is None else self._sim.controller_input("reference", rows))

    def aligned(self, quat: Tensor) -> Tensor:
        """An IMU's orientation in the motion's world. A real one may have any heading when the motion starts."""
        return quat if self._heading is None else multiply(self._heading, quat)

    def _steps_left(self) -> Tensor:
        """At the episode's start."""
        if len(self.seconds) == 1 and not self.is_mirrored:
            return self._count - 1 - self._first
        return self.starts.lasts[self.clip()] - self._first % self._count

    def _index(self) -> Tensor:
        return self._first + self._sim.episode_step.minimum(self._steps_left())

    def _as_row(self, rows: Tensor) -> Row:
        row, tables = Row(), self._tables
        for (name, shape), x in zip(tables.shapes.items(), rows.split_with_sizes(tables.widths, 1), strict=True):
            setattr(row, name, x.unflatten(1, shape) if len(shape) > 1 else x)
        return row

    def _state(self, index: Tensor) -> tuple[Tensor, ...]:
        model = self._sim.model
        return tuple(self._tables.states.index_select(0, index).split([model.nq, model.nv, 1], dim=1))

    # For the task's methods.

    def note_failures(self, failed: Tensor) -> None:
        """For `advance`: later episodes start more often before these places."""
        self.starts.note(self._index() % self._count, failed)

    def reset(self, mask: Tensor) -> None:
        """Choose a clip and a frame, and start in its state: within the joints' ranges, and out of the ground."""
        sim = self._sim
        drawn = self.starts.draw(sim) + self._image_offsets * self.starts.is_sampling
        self._first.copy_(torch.where(mask, drawn, self._first))
        qpos, qvel, lift = self._state(self._first)
        sim.write("qpos", qpos.clamp(self._low, self._high) + lift * self._up, mask)
        sim.write("qvel", qvel, mask)
        if self._heading is not None:
            turn = multiply(self.now().base_quat, inverse(sim.joint(self._root).qpos[:, 3:])) * self._yaw
            self._heading.copy_(torch.where(mask[:, None], torch.nn.functional.normalize(turn), self._heading))

    def mirror_state(self) -> dict[str, Tensor]:
        """For `mirror_state`: each env's place in the mirror image of its clip."""
        heading = {} if self._heading is None else {"heading": self._heading * self._sim.tensor([1, -1, 1, -1])}
        return heading | {"first_frame": (self._first + self._count) % (2 * self._count)}

    def playlist(self) -> Playlist:
        """For `playlist`."""

        def play(clips: Tensor | int, seconds: float | None = None) -> None:
            self.starts.play(clips, None if seconds is None else round(seconds / self._sim.dt))

        def inputs(clip: int) -> Tensor:
            return self._tables.rows[int(self.starts.firsts[clip]) : int(self.starts.lasts[clip]) + 1]

        return Playlist(self.seconds, play, lambda: (self.clip(), self.frame() * self._sim.dt), inputs)

    def beside(self, position: Tensor) -> Tensor:
        """For a `Ghost`: the scene's `qpos` in each env's frame, with the base at the x and y of `position`."""
        qpos = self._state(self._index())[0]
        qpos.narrow(1, self._robot.qpos.start, 2).copy_(position[:, :2])
        return qpos

    def notes(self, max_joint_speed: PerJoint | None) -> list[str]:
        """For `check_notes`: where the clips ask too much. By default a joint may move at its motor's top speed."""
        return limit_notes(self._robot, self._library(), max_joint_speed)

    def describe(self) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
        """For `export_metadata`: "qpos", "qvel" and "targets", and what the terms mean. A library has no tables."""
        row, is_one = self._as_row(self._tables.rows[: self._count]), len(self.seconds) == 1
        qpos, qvel, _ = self._state(torch.arange(self._count * is_one, device=self._sim.device))

        def table(values: Tensor) -> list[list[float]] | None:
            return values.cpu().double().round(decimals=6).tolist() if is_one else None

        def term(values: Tensor, **more: object) -> dict[str, Any]:
            return {"units": "m, rad, s", "formula": "table[frame]", "table": table(values), **more}

        terms = {"reference": term(row.pose_now), "reference_ahead": term(row.pose_ahead, seconds=LOOK_AHEAD)}
        terms["reference_steps"] = term(row.steps_ahead, seconds=(*LOOK_AHEAD, FAR_AHEAD))
        return {"qpos": table(qpos), "qvel": table(qvel), "targets": table(row.targets)}, terms
