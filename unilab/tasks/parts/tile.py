"""`Tile`: one square of generated ground, on which a kind of terrain draws a pattern that repeats."""

import itertools
import math
from collections.abc import Callable

import mujoco
import numpy as np

from unilab.errors import ConfigError
from unilab.robots.ground import add_ground

PERIOD = 4.0  # m, of each pattern
THICKNESS = 0.5  # m, of a box
_COLOURS = ([0.55, 0.6, 0.65, 1], [0.7, 0.72, 0.75, 1])


class Tile:
    """Draw from -2 to 2 m along x and y. That is repeated, so the ground has no end.

    Attributes:
        difficulty: k / n for level k of n, so 1 on the hardest.
        rng: For a random pattern.
        start_within: Episodes start within this many m of the middle, along x and y. Lower it to avoid holes.
    """

    def __init__(
        self,
        spec: mujoco.MjSpec,
        name: str,
        centre: np.ndarray,
        side: float,
        difficulty: float,
        rng: np.random.Generator,
    ) -> None:
        self._spec, self._name, self._centre, self._side = spec, name, centre, side
        self._tops: dict[float, int] = {}
        self._footprints: list[list[float]] = []
        self.difficulty, self.rng, self.start_within = difficulty, rng, PERIOD / 2

    def __len__(self) -> int:
        return len(self._footprints)

    def has_ground(self, places: np.ndarray) -> np.ndarray:
        """bool (n,), for (n, 2) places."""
        middles, sides = np.hsplit(np.reshape(self._footprints, (-1, 4)), 2)
        away = abs((places[:, None] - middles + PERIOD / 2) % PERIOD - PERIOD / 2)
        return np.asarray((away <= sides / 2 + 1e-6).all(axis=2).any(axis=1))

    def add_box(
        self, top: float = 0.0, x: float = 0.0, y: float = 0.0, length: float = math.inf, width: float = math.inf
    ) -> None:
        """Half a metre thick, with its top at that height. `length` is along x. By default it is a whole floor."""
        if not (np.isfinite([top, x, y]).all() and length > 0 and width > 0):
            given = f"top={top}, x={x}, y={y}, length={length}, width={width}"
            raise ConfigError(f"A terrain's box has {given}. Give it a finite place, and sizes above zero.")
        colour = _COLOURS[self._tops.setdefault(top, len(self._tops)) % 2]  # so that one step stands out from the next
        for ends in itertools.product(_repeats(x, length, self._side), _repeats(y, width, self._side)):
            low, high = np.transpose(ends)
            position, size = [*(low + high) / 2, top - THICKNESS / 2], [*(high - low) / 2, THICKNESS / 2]
            add_ground(self._spec, type=mujoco.mjtGeom.mjGEOM_BOX, pos=self._centre + position, size=size, rgba=colour)
        self._footprints.append([x, y, length, width])

    def add_heights(self, height: Callable[[np.ndarray, np.ndarray], np.ndarray], cell: float = 0.25) -> None:
        """A smooth surface, from `height(x, y)` on a grid. `cell` is in m, and goes into 1 a whole number of times."""
        if not 0.01 <= cell <= 1 or abs(1 / cell - round(1 / cell)) > 1e-6:
            raise ConfigError(f"A terrain's heights have cell={cell}. Give 1, 0.5, 0.25, 0.2 or the like, to 0.01.")
        if not callable(height):
            raise ConfigError(f"A terrain's heights are a {type(height).__name__}. Give a function of x and y.")
        repeat, points = round(PERIOD / cell), round(self._side / cell) + 1
        x, y = np.meshgrid(*[(np.arange(repeat) * cell - self._side / 2 + PERIOD / 2) % PERIOD - PERIOD / 2] * 2)
        heights = np.asarray(height(x, y), float)
        if heights.shape != x.shape or not np.isfinite(heights).all():
            raise ConfigError(f"A terrain's heights have the shape {heights.shape}. Return finite ones, of {x.shape}.")
        heights, name = heights[np.ix_(*[np.arange(points) % repeat] * 2)], self._name + "_" * len(self)
        size = [self._side / 2, self._side / 2, max(np.ptp(heights), 1e-6), THICKNESS]
        self._spec.add_hfield(name=name, size=size, nrow=points, ncol=points, userdata=heights.ravel())
        position = self._centre + np.array([0, 0, heights.min()])
        add_ground(self._spec, type=mujoco.mjtGeom.mjGEOM_HFIELD, hfieldname=name, pos=position, rgba=_COLOURS[0])
        self._footprints.append([0, 0, PERIOD, PERIOD])


def _repeats(middle: float, size: float, side: float) -> list[tuple[float, float]]:
    """The ends of each, as far as they are on the tile."""
    if size >= PERIOD:
        return [(-side / 2, side / 2)]
    most = math.ceil(side / PERIOD)
    middles = middle % PERIOD + PERIOD * np.arange(-most, most)
    ends = np.clip(middles[:, None] + [-size / 2, size / 2], -side / 2, side / 2)
    return [(low, high) for low, high in ends if high - low > 1e-6]
