"""A task's markers for one env, as rows of numbers that a video or the viewer can draw."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from unilab.env.markers import Arrow, Ghost, Marker
from unilab.errors import TaskError

if TYPE_CHECKING:
    from torch import Tensor

    from unilab.env.torch_env import TorchEnv

MAX_MARKERS, MAX_GHOSTS = 5000, 8
GHOST_OPACITY = 0.45


class Markers(NamedTuple):
    shapes: "Tensor"
    """(n, 11), for `shapes_of`."""
    ghosts: "Tensor"
    """(n, nq + 3): each one's qpos and colour."""


class Shapes(NamedTuple):
    """Each has one row for a shape."""

    is_arrow: np.ndarray
    start: np.ndarray
    end: np.ndarray
    radius: np.ndarray
    color: np.ndarray


def copy_markers(env: "TorchEnv", index: int) -> Markers:
    """They stay on the device."""
    import torch  # which the process that draws a video must not load

    markers, rows = env.task.draw_markers(env.sim), [torch.zeros(0, 11, device=env.sim.device)]
    ghosts = [torch.zeros(0, env.sim.model.nq + 3, device=env.sim.device)]
    if not isinstance(markers, dict):
        raise TaskError(
            "draw_markers", 'draw_markers() must return named shapes, such as {"goal": unilab.Sphere(self.goal)}.'
        )
    for name, marker in markers.items():
        _check(name, marker, env.num_envs, env.sim.model.nq)
        if isinstance(marker, Ghost):
            qpos = marker.qpos[index, None].detach().float()
            ghosts.append(torch.cat([qpos, *(qpos.new_full((1, 1), x) for x in marker.color)], dim=1))
            continue
        start = marker.position[index].detach().reshape(-1, 3).float()
        end = start + marker.vector[index].detach().reshape(-1, 3) if isinstance(marker, Arrow) else start
        looks = (isinstance(marker, Arrow), marker.radius, *marker.color)
        rows.append(torch.cat([start, end.float(), *(start.new_full((len(start), 1), x) for x in looks)], dim=1))
    if (count := sum(map(len, rows))) > MAX_MARKERS:
        raise TaskError(
            "draw_markers", f"draw_markers() gives {count:,} shapes for an env. Draw at most {MAX_MARKERS:,}."
        )
    if (count := len(ghosts) - 1) > MAX_GHOSTS:
        raise TaskError("draw_markers", f"draw_markers() gives {count} ghosts. Draw at most {MAX_GHOSTS}.")
    return Markers(torch.cat(rows), torch.cat(ghosts))


def shapes_of(rows: np.ndarray) -> Shapes:
    """Without those that are not finite, and arrows of no length."""
    rows = rows[np.isfinite(rows).all(axis=1)]
    rows = rows[(rows[:, 6] == 0) | (np.linalg.norm(rows[:, 3:6] - rows[:, :3], axis=1) > 1e-6)]
    return Shapes(rows[:, 6] > 0, rows[:, :3], rows[:, 3:6], rows[:, 7], rows[:, 8:])


def _check(name: str, marker: object, num_envs: int, nq: int) -> None:
    from torch import Tensor

    def refuse(problem: str) -> TaskError:
        return TaskError("draw_markers", f"In draw_markers(), {name!r} {problem}.", name)

    if not isinstance(marker, Marker):
        raise refuse(f"is a {type(marker).__name__}. Give a unilab.Arrow, a unilab.Ghost or a unilab.Sphere")
    if len(marker.color) != 3 or not all(0 <= x <= 1 for x in marker.color):
        raise refuse(f"has color={marker.color}. Give 3 numbers from 0 to 1")
    if isinstance(marker, Ghost):
        if not isinstance(marker.qpos, Tensor) or marker.qpos.shape != (num_envs, nq):
            raise refuse(f"needs as its qpos a tensor of shape ({num_envs}, {nq})")
        return
    tensors = [marker.position, *([marker.vector] if isinstance(marker, Arrow) else [])]
    shapes = [tuple(x.shape) if isinstance(x, Tensor) else type(x).__name__ for x in tensors]
    if len(set(shapes)) > 1 or shapes[0][:1] != (num_envs,) or shapes[0][1:][-1:] != (3,):
        given = " and ".join(map(str, shapes))
        raise refuse(f"has {given}. It needs tensors of one shape, ({num_envs}, 3) or ({num_envs}, n, 3)")
    if not marker.radius > 0:
        raise refuse(f"has radius={marker.radius}. Give one over 0")
