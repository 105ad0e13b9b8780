"""What a task can draw in videos and in the viewer. Positions are in the world's frame, in metres."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

Color = tuple[float, float, float]
"""Red, green and blue, each from 0 to 1."""


@dataclasses.dataclass(frozen=True)
class Sphere:
    """A ball, such as a goal, for `draw_markers`."""

    position: Tensor
    """(num_envs, 3), or (num_envs, n, 3) for several."""
    radius: float = 0.02
    color: Color = (1.0, 0.8, 0.1)


@dataclasses.dataclass(frozen=True)
class Arrow:
    """A vector, such as a velocity, for `draw_markers`."""

    position: Tensor
    """Of its tail: (num_envs, 3), or (num_envs, n, 3) for several."""
    vector: Tensor
    """From its tail to its tip, in the same shape."""
    radius: float = 0.01
    color: Color = (0.1, 0.8, 0.2)


@dataclasses.dataclass(frozen=True)
class Ghost:
    """A see-through copy of all that moves in the scene."""

    qpos: Tensor
    """(num_envs, nq)."""
    color: Color = (0.2, 0.8, 0.5)


Marker = Arrow | Ghost | Sphere
