"""`Rays`: a range sensor, such as a lidar, on any body."""

import math
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from unilab.config.validation import checked_arguments
from unilab.env.markers import Sphere
from unilab.env.rays import ray_bundle
from unilab.env.sim import Sim
from unilab.errors import ConfigError
from unilab.robots.rotations import multiply, rotate, turn_to
from unilab.tasks.parts.range_noise import RangeNoise

_Count = Annotated[int, Field(ge=1, le=4096)]
_Span = Annotated[float, Field(ge=0, le=1e4)]
_Angle = Annotated[float, Field(ge=-90, le=90)]


class Pattern(NamedTuple):
    """Each is (n, 3), in a frame with x ahead and z up."""

    origins: np.ndarray
    directions: np.ndarray


class Rays:
    """For `setup`: rays from a site or a body. They hit all that is visible, moving or not, but for their own robot.

    Args:
        max_range: In m. A ray that hits nothing nearer reads this.
        noise: The most that is added to a distance either way, in m.
        dropout: The chance that a ray is lost in a step, and so reads `max_range`.
        level: The pattern turns with the frame's heading, and does not tilt.
    """

    def __init__(
        self,
        sim: Sim,
        frame: str,
        pattern: Pattern,
        *,
        max_range: float = 10.0,
        noise: float = 0.0,
        dropout: float = 0.0,
        level: bool = False,
    ) -> None:
        if not isinstance(pattern, tuple | list) or len(pattern) != 2:
            given = type(pattern).__name__
            raise ConfigError(f"The rays' pattern is a {given}. Give (origins, directions), such as Rays.fan(30).")
        self._sim, self._noise, self._level = sim, RangeNoise(max_range=max_range, noise=noise, dropout=dropout), level
        self._found = sim.rays(frame, *pattern, level)
        bundle = ray_bundle(sim.model, frame, pattern[0], pattern[1], level, None)
        self._body, pos, quat = bundle.body, bundle.pos, bundle.quat
        self._pattern = Pattern(bundle.origins, bundle.directions)
        self._frame = {"body": sim.model.body(self._body).name, "pos": pos.tolist(), "quat": quat.tolist()}
        self._pos, self._quat, self._origins, self._directions = map(sim.tensor, (pos, quat, *self._pattern))
        self._ahead = sim.tensor([1, 0, 0])

    @staticmethod
    @checked_arguments
    def grid(length: _Span, width: _Span, rows: _Count, columns: _Count) -> Pattern:
        """Straight down, over `length` by `width` m. Rows run from back to front, and each from right to left."""
        x, y = np.meshgrid(_spread(length, rows), _spread(width, columns), indexing="ij")
        return Pattern(np.stack([x, y, 0 * x], axis=2).reshape(-1, 3), np.tile([0, 0, -1.0], (x.size, 1)))

    @staticmethod
    @checked_arguments
    def fan(count: _Count, degrees: Annotated[float, Field(ge=0, le=360)] = 180, elevation: _Angle = 0) -> Pattern:
        """From right to left about the x axis, and `elevation` degrees above the level."""
        return _from_one_point(_spread(degrees - 360 / count * (degrees == 360), count), np.array([elevation]))

    @staticmethod
    @checked_arguments
    def lidar(count: _Count, rings: _Count = 1, elevations: tuple[_Angle, _Angle] = (-15, 15)) -> Pattern:
        """`count` rays all round, anticlockwise from the x axis, in each ring. Rings run upwards; one is the middle."""
        low, high = elevations
        return _from_one_point(np.arange(count) * 360 / count, (low + high) / 2 + _spread(high - low, rings))

    @property
    def distances(self) -> Tensor:
        """(num_envs, n), in m, with no noise."""
        return self._noise.limited(self._found, self._found.clone().ge_(0))

    def read(self) -> Tensor:
        """For `observe`: the same, with noise and dropouts."""
        return self._noise.add(self._sim, self.distances)

    @property
    def points(self) -> Tensor:
        """(num_envs, n, 3): where the rays end, in the world."""
        position, quat = self._sim.xpos[:, self._body, None], self._sim.xquat[:, self._body, None]
        ends, frame = self._origins + self.distances[..., None] * self._directions, multiply(quat, self._quat)
        turned = turn_to(rotate(frame, self._ahead), ends) if self._level else rotate(frame, ends)
        return position + rotate(quat, self._pos) + turned

    def marker(self, radius: float = 0.015) -> Sphere:
        """For `draw_markers`: a dot where each ray hits. The others' are at the sensor."""
        hits = self.distances[..., None] < self._noise.max_range
        return Sphere(torch.where(hits, self.points, self._sim.xpos[:, self._body, None]), radius)

    def meaning(self) -> dict[str, Any]:
        """For `export_metadata`: of `read`."""
        formula = "the distance along each ray, and max_range if that is less or there is no return"
        pattern = {name: x.round(6).tolist() for name, x in self._pattern._asdict().items()}
        limits = {"level": self._level, "max_range": self._noise.max_range}
        return {"frame": self._frame, "units": "m", "formula": formula} | pattern | limits


def _spread(span: float, count: int) -> np.ndarray:
    return np.linspace(-span / 2, span / 2, count) if count > 1 else np.zeros(1)


def _from_one_point(azimuths: np.ndarray, elevations: np.ndarray) -> Pattern:
    up, around = (x.ravel() * math.pi / 180 for x in np.meshgrid(elevations, azimuths, indexing="ij"))
    directions = np.c_[np.cos(up) * np.cos(around), np.cos(up) * np.sin(around), np.sin(up)]
    return Pattern(np.zeros_like(directions), directions)
