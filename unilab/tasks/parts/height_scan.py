"""`HeightScan`: the ground's height on a grid around a legged robot."""

import math
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import ConfigDict, Field
from pydantic.dataclasses import dataclass
from torch import Tensor

from unilab.common.mjmodel import colliders, geom_colours
from unilab.config.env import Checked
from unilab.env.markers import Sphere
from unilab.env.sim import Sim
from unilab.robots.ground import ground_geoms
from unilab.robots.legged.sensors import IMU
from unilab.tasks.parts.height_map import HeightMap
from unilab.tasks.parts.imu import Imu

_Place = Annotated[float, Field(ge=-100, le=100)]
_Line = tuple[_Place, _Place, Annotated[int, Field(ge=1, le=100)]]


@dataclass(config=ConfigDict(extra="forbid", allow_inf_nan=False), kw_only=True)
class ScanGrid(Checked):
    """Each is the first point and the last, in m from the base, and the number of points."""

    ahead: _Line | None = None
    """By default 7, within 0.9 m times the square root of the robot's height: that is how its stride grows."""
    left: _Line | None = None
    """Likewise 5, within 0.6."""
    sees_movers: bool = True
    """It also sees the tops of things that move, but not the robot."""


class HeightScan:
    """For `setup`. Fixed ground is looked up in the `HeightMap`, and rays find whatever else is solid.

    Attributes:
        points: (n, 2): ahead of the base and to its left, in m.
    """

    def __init__(self, sim: Sim, imu: Imu, ground: HeightMap, height: float, grid: ScanGrid | None = None) -> None:
        self._imu, self._ground, self._height, model = imu, ground, height, sim.model
        grid, root = grid or ScanGrid(sees_movers=False), math.sqrt(height)
        ahead = np.linspace(*grid.ahead or (-0.9 * root, 0.9 * root, 7))
        left = np.linspace(*grid.left or (-0.6 * root, 0.6 * root, 5))
        points = np.stack(np.meshgrid(ahead, left), axis=-1).reshape(-1, 2)
        self.points, self._drops = sim.tensor(points), None
        is_other = model.body_rootid[model.geom_bodyid] != model.body_rootid[model.site(IMU).bodyid]
        solid = np.setdiff1d(np.flatnonzero(colliders(model) & is_other), ground_geoms(model))
        is_clear = geom_colours(model)[solid, 3] == 0  # no ray hits those, so their bodies' other geoms stand in
        movers = np.union1d(solid, np.flatnonzero(np.isin(model.geom_bodyid, model.geom_bodyid[solid[is_clear]])))
        if grid.sees_movers and len(movers):
            self._top = 2 * height + 2 * float(model.geom_rbound[movers].max())  # so that no ray starts inside one
            self._drops = sim.rays(IMU, np.c_[points, np.full(len(points), self._top)], [0, 0, -1], True, movers)

    def read(self) -> Tensor:
        """(num_envs, n): how far the base is above each point, less its standing height."""
        above = self._imu.position[:, 2:] - self._ground(self._imu.around(self.points))
        if self._drops is not None:
            above = torch.where(self._drops < 0, above, above.minimum(self._drops - self._top))
        return above - self._height

    def marker(self) -> Sphere:
        tops = self._imu.position[:, 2:] - self.read() - self._height
        return Sphere(torch.cat([self._imu.around(self.points), tops[..., None]], dim=2), 0.04 * self._height)

    def meaning(self, void_depth: float) -> dict[str, Any]:
        """For `export_metadata`."""
        formula = "the frame's z - the ground's z - offset, at points (x, y) that turn with the frame's heading alone"
        grid = {"points": self.points.tolist(), "offset": self._height, "void_depth": void_depth}
        return self._imu.meaning("m", formula) | grid
