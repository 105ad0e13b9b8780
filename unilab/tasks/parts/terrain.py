"""Generated rough ground, and a curriculum over it that stays on the device.

The ground is a grid of tiles: one row per level of difficulty, and one column per kind. A tile's pattern repeats, and
a robot that walks out of one repeat is moved back by its width, which it cannot sense within the margin. So it
stays on its own tile, however far it walks.
"""

import inspect
import itertools
import math
from collections.abc import Callable
from typing import Annotated

import mujoco
import numpy as np
import torch
from pydantic import ConfigDict, Field
from pydantic.dataclasses import dataclass
from torch import Tensor

from unilab.config.env import Checked
from unilab.env.sim import Sim
from unilab.errors import ConfigError, suggest
from unilab.tasks.parts.tile import PERIOD, THICKNESS, Tile

_STARTS = "unilab_terrain_starts"
_STEPS, _STEP_TREAD = 4, 0.4  # m
_STAIRS, _STAIR_TREAD, _LANDING = 5, 0.3, 1.0
_STONE_PITCH = 0.5
_BOXES, _BOX_SIDES = 14, (0.3, 0.9)
_Height = Annotated[float, Field(gt=0, le=100)]


@dataclass(config=ConfigDict(extra="forbid", allow_inf_nan=False), kw_only=True)
class Terrain(Checked):
    """The sizes are those of the hardest level, in m. Level k of n has k/n of each."""

    kinds: Annotated[tuple[str, ...], Field(min_length=1, max_length=12)] = ("slopes", "steps", "bumps")
    """Or stairs_up, stairs_down, gaps, stones or boxes. Any other NAME is the task's method `terrain_NAME(tile)`."""
    levels: Annotated[int, Field(ge=1, le=16)] = 4
    slope_degrees: Annotated[float, Field(gt=0, le=45)] = 12.0
    step_height: _Height = 0.06
    bump_height: _Height = 0.06
    """From the lowest to the highest, with one bump every 25 cm."""
    stair_height: Annotated[float, Field(gt=0, le=THICKNESS)] = 0.12
    gap_width: Annotated[float, Field(gt=0, le=1)] = 0.2
    """Stepping stones are half as far apart, and up to 40 cm."""
    box_height: Annotated[float, Field(gt=0, le=THICKNESS)] = 0.1
    margin: Annotated[int, Field(ge=1, le=10)] = 1
    """How far a tile goes on beyond wherever the robot is. A sensor that sees further sees the tile's edge."""

    @property
    def tile_side(self) -> float:
        return PERIOD + 2 * self.margin

    @property
    def has_edges(self) -> bool:
        """That a shin or a belly may hit."""
        return not set(self.kinds) <= {"slopes", "steps", "bumps"}

    def add_to(self, spec: mujoco.MjSpec, rng: np.random.Generator, task: object = None) -> None:
        """For `build`: add the tiles to a scene. Pass the task's `self.rng`, and the task if it has kinds."""
        kinds, starts = self._kinds(task), []
        for level, (column, kind) in itertools.product(range(self.levels), enumerate(self.kinds)):
            if kind not in kinds:
                way_out = f"Or give the task a method terrain_{kind}(self, tile)."
                raise ConfigError(f"There is no kind of terrain {kind!r}. {suggest(kind, kinds)} {way_out}")
            centre = self.tile_side * np.array([level, column, 0.0])
            tile = Tile(spec, f"terrain_{level}_{column}", centre, self.tile_side, (level + 1) / self.levels, rng)
            _draw(kinds[kind], tile, kind)
            starts.append(min(tile.start_within, PERIOD / 2))
        if min(starts) < PERIOD / 2:
            spec.add_numeric(name=_STARTS, data=starts, size=len(starts))

    def _kinds(self, task: object) -> dict[str, Callable[[Tile], None]]:
        names = ("slopes", "steps", "bumps", "stairs_up", "stairs_down", "gaps", "stones", "boxes")
        own = {x.removeprefix("terrain_"): getattr(task, x) for x in dir(type(task)) if x.startswith("terrain_")}
        return {name: getattr(self, f"_{name}") for name in names} | {x: y for x, y in own.items() if callable(y)}

    def _slopes(self, tile: Tile) -> None:
        """A bowl of four faces, with a ridge where one repeat meets the next."""
        slope = math.tan(math.radians(tile.difficulty * self.slope_degrees))
        tile.add_heights(lambda x, y: slope * np.maximum(abs(x), abs(y)))

    def _bumps(self, tile: Tile) -> None:
        def heights(x: np.ndarray, _: np.ndarray) -> np.ndarray:
            drawn = tile.rng.random(x.shape) * tile.difficulty * self.bump_height
            return np.asarray(drawn - drawn.min())

        tile.add_heights(heights)

    def _steps(self, tile: Tile) -> None:
        _bowl(tile, tile.difficulty * self.step_height, _STEP_TREAD * (2 * np.arange(_STEPS)[::-1] + 1))

    def _stairs_up(self, tile: Tile) -> None:
        """From a landing at the bottom."""
        _bowl(tile, tile.difficulty * self.stair_height, PERIOD - _LANDING - 2 * _STAIR_TREAD * np.arange(_STAIRS))
        tile.start_within = _LANDING / 4

    def _stairs_down(self, tile: Tile) -> None:
        """From a landing at the top."""
        tile.add_box()
        for step in range(1, _STAIRS + 1):
            side = _LANDING + 2 * _STAIR_TREAD * (_STAIRS - step)
            tile.add_box(step * tile.difficulty * self.stair_height, length=side, width=side)
        tile.start_within = _LANDING / 4

    def _gaps(self, tile: Tile) -> None:
        tile.add_box(-THICKNESS)
        side = PERIOD / 2 - tile.difficulty * self.gap_width
        for x, y in itertools.product((0, PERIOD / 2), repeat=2):
            tile.add_box(0, x, y, side, side)
        tile.start_within = max(0, side / 2 - 0.6)

    def _stones(self, tile: Tile) -> None:
        """Around a platform of three by three."""
        tile.add_box(-THICKNESS)
        gap = min(tile.difficulty * self.gap_width / 2, 0.4)
        tile.add_box(0, 0, 0, 3 * _STONE_PITCH - gap, 3 * _STONE_PITCH - gap)
        for x, y in itertools.product(np.arange(-PERIOD / 2, PERIOD / 2, _STONE_PITCH), repeat=2):
            if max(abs(x), abs(y)) > _STONE_PITCH:
                tile.add_box(tile.rng.uniform(-0.02, 0) * tile.difficulty, x, y, *[_STONE_PITCH - gap] * 2)
        tile.start_within = 0.2

    def _boxes(self, tile: Tile) -> None:
        """Around a clearing."""
        tile.add_box()
        while len(tile) <= _BOXES:
            place, sides = tile.rng.uniform(-PERIOD / 2, PERIOD / 2, 2), tile.rng.uniform(*_BOX_SIDES, 2)
            if (abs(place) - sides / 2).max() > 0.6:
                tile.add_box(tile.rng.uniform(0.3, 1) * tile.difficulty * self.box_height, *place, *sides)
        tile.start_within = 0.2


def _draw(pattern: Callable[[Tile], None], tile: Tile, kind: str) -> None:
    try:
        inspect.signature(pattern).bind(tile)
    except TypeError:
        given = f"terrain_{kind} takes {inspect.signature(pattern)}"
        raise ConfigError(f"{given}, and is given a tile. Write it as terrain_{kind}(self, tile).") from None
    pattern(tile)
    if not len(tile):
        raise ConfigError(f"terrain_{kind}() made no ground. Call tile.add_box() or tile.add_heights().")
    if not tile.start_within >= 0:
        raise ConfigError(f"terrain_{kind}() set tile.start_within to {tile.start_within}. Give 0 m or more.")
    starts = min(tile.start_within, PERIOD) * (np.mgrid[:21, :21].reshape(2, -1).T / 10 - 1)
    if len(holes := starts[~tile.has_ground(starts)]):
        raise ConfigError(
            f"terrain_{kind}() has no ground at {holes[0].round(2).tolist()} m, where an episode may start. Lower "
            f"tile.start_within from {tile.start_within}, or add a floor with tile.add_box()."
        )


def _bowl(tile: Tile, rise: float, ridges: np.ndarray) -> None:
    """In boxes, since a heightfield has no upright risers. `ridges` are the widths of the steps, from the lowest."""
    tile.add_box()
    for step, width in enumerate(ridges, 1):
        tile.add_box(step * rise, x=PERIOD / 2, length=width)
        tile.add_box(step * rise, y=PERIOD / 2, width=width)


class Curriculum:
    """Each env keeps one kind of ground, and moves between its levels.

    Attributes:
        level: int64 (num_envs,), from 0. Envs start spread over the easier half.
    """

    def __init__(self, terrain: Terrain, sim: Sim, joint: str) -> None:
        """`joint` is the robot's free joint."""
        self._levels, self._side, self._joint = terrain.levels, terrain.tile_side, joint
        self.level = sim.buffer("terrain_level", dtype=torch.int64, persistent=True)
        self.level.copy_(sim.randint(0, (terrain.levels + 1) // 2, sim.num_envs))
        self._column = sim.tensor(np.arange(sim.num_envs) % len(terrain.kinds), torch.int64)
        has_starts = mujoco.mj_name2id(sim.model, mujoco.mjtObj.mjOBJ_NUMERIC, _STARTS) >= 0
        within = sim.model.numeric(_STARTS).data if has_starts else [PERIOD / 2] * terrain.levels * len(terrain.kinds)
        self._within = sim.tensor(within).view(terrain.levels, -1)

    def update(self, sim: Sim, passed: Tensor, failed: Tensor) -> None:
        """Move envs up or down. One that passes the hardest level goes to any, so that none is forgotten."""
        level = (self.level + passed.long() - failed.long()).clamp_(min=0)
        torch.where(level < self._levels, level, sim.randint(0, self._levels, sim.num_envs), out=self.level)

    def start_positions(self, sim: Sim) -> Tensor:
        """(num_envs, 2): anywhere on each env's tile that its kind allows."""
        self.level.clamp_(max=self._levels - 1)  # a run may be loaded with fewer levels than it was trained on
        centres = self._side * torch.stack([self.level, self._column], dim=1)
        return centres + self._within[self.level, self._column, None] * sim.uniform(-1.0, 1.0, (sim.num_envs, 2))

    def keep_on_tile(self, sim: Sim, running: Tensor) -> None:
        """For `advance`: move back the `running` robots that have walked out of one repeat of their pattern."""
        qpos = sim.joint(self._joint).qpos
        repeats = ((qpos[:, :2] - self._side * (qpos[:, :2] / self._side).round_()) / PERIOD).round_()
        moved = qpos - PERIOD * torch.nn.functional.pad(repeats, (0, 5))
        sim.write("qpos", moved, running & repeats.any(dim=1), joint=self._joint)
