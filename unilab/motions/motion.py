"""`Motion`: a robot's frames at a fixed rate."""

import dataclasses
import math
from pathlib import Path

import numpy as np

from unilab.errors import ConfigError
from unilab.motions.checks import checked_frames, ground_gap
from unilab.motions.files import read_recording
from unilab.motions.recording import QuatOrder, Recording
from unilab.motions.skeleton import Skeleton

MAX_FRAMES = 120_000
"""At the control rate."""


@dataclasses.dataclass(frozen=True)
class Motion:
    frames: np.ndarray
    """(frames, the robot's part of qpos), over ground at height zero."""
    dt: float
    changes: tuple[str, ...] = ()
    """What was done to it, in words."""

    @property
    def seconds(self) -> float:
        return (len(self.frames) - 1) * self.dt

    @classmethod
    def read(
        cls, path: Path, fps: float | None, quat_order: QuatOrder | None, robot: Skeleton, dt: float, alone: bool = True
    ) -> "Motion":
        """`fps` is for a file that states none. If it is for this file `alone`, the two must agree."""
        recording = read_recording(path, fps, quat_order, robot)
        if alone and fps and not math.isclose(fps, recording.fps, rel_tol=5e-3):
            raise ConfigError(
                f"{path} states {recording.fps:g} frames a second, but task.motion_fps={fps:g}. Set that to null, or "
                "correct the file."
            )
        return cls.of(recording, robot, dt)

    @classmethod
    def of(cls, recording: Recording, robot: Skeleton, dt: float) -> "Motion":
        frames, changes = checked_frames(recording, robot), list(recording.changes)
        flips = np.einsum("ij,ij->i", frames[1:, 3:7], frames[:-1, 3:7]) < 0
        frames[1:, 3:7] *= np.cumprod(1 - 2 * flips)[:, None]
        changes += [f"the quaternion's sign flipped {flips.sum()} times, and was fixed"] if flips.any() else []
        return cls(frames, 1 / recording.fps, tuple(changes)).resampled(robot, dt, str(recording.path)).grounded(robot)

    def resampled(self, robot: Skeleton, dt: float, name: str = "The motion") -> "Motion":
        if dt == self.dt:
            return self
        if not 2 <= (count := int(self.seconds / dt + 1e-6) + 1) <= MAX_FRAMES:
            raise ConfigError(
                f"{name}, of {self.seconds:.3g} s, lasts {count - 1:,} control steps of {dt:.3g} s. It must last "
                f"from 1 to {MAX_FRAMES:,}. Check task.motion_fps, or change task.decimation."
            )
        places = np.arange(count) * dt / self.dt
        before = places.astype(int).clip(max=len(self.frames) - 2)
        frames = robot.between(
            self.frames[before].astype(float), self.frames[before + 1].astype(float), places - before
        )
        done = f"{len(self.frames):,} frames at {1 / self.dt:.4g} Hz were resampled to {count:,} at {1 / dt:.4g} Hz"
        return Motion(frames, dt, (*self.changes, done))

    def grounded(self, robot: Skeleton) -> "Motion":
        """One shift for all frames, so that jumps stay. The robot must be on the ground a quarter of the time."""
        frames, gap = self.frames.copy(), ground_gap(robot.lowest_points(self.frames[:: len(self.frames) // 1000 + 1]))
        frames[:, 2] -= gap
        done = f"it was {'lowered' if gap > 0 else 'raised'} by {100 * abs(gap):.1f} cm, to set it on the ground"
        return Motion(frames, self.dt, (*self.changes, done))

    def velocities(self, robot: Skeleton) -> np.ndarray:
        """The scene's whole `qvel` in each frame, by central differences."""
        before, after = ((np.arange(len(self.frames)) + x).clip(0, len(self.frames) - 1) for x in (-1, 1))
        change = robot.change(self.frames[before].astype(float), self.frames[after].astype(float))
        return np.asarray(change / ((after - before) * self.dt)[:, None])
