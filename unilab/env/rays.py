"""From what `sim.rays` is given to what a backend casts."""

from collections.abc import Sequence

import mujoco
import numpy as np

from unilab.backends.base import RayBundle
from unilab.common.mjmodel import geom_colours
from unilab.errors import ConfigError, suggest

BYTES_PER_RAY = 120


def frame_in_body(model: mujoco.MjModel, name: str) -> tuple[int, np.ndarray, np.ndarray]:
    """A site's body, and its position and quaternion there. A name that is no site's is a body's."""
    if not isinstance(name, str):
        raise ConfigError(f"The rays start from {name!r}. Give the name of a site or a body.")
    if (site := mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_SITE, name)) >= 0:
        return int(model.site_bodyid[site]), model.site_pos[site], model.site_quat[site]
    if (body := mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_BODY, name)) >= 0:
        return body, np.zeros(3), np.eye(4)[0]
    names = [*(model.site(x).name for x in range(model.nsite)), *(model.body(x).name for x in range(model.nbody))]
    raise ConfigError(f"The model has no site or body {name!r}. {suggest(name, names)}")


def ray_bundle(
    model: mujoco.MjModel,
    frame: str,
    origins: np.typing.ArrayLike,
    directions: np.typing.ArrayLike,
    level: bool,
    geoms: Sequence[int] | np.ndarray | None,
) -> RayBundle:
    body, pos, quat = frame_in_body(model, frame)
    try:
        starts, ways = np.broadcast_arrays(*(np.array(x, float, ndmin=2) for x in (origins, directions)))
    except (TypeError, ValueError):
        starts = ways = np.zeros((0, 0))
    lengths = np.linalg.norm(ways, axis=-1, keepdims=True)
    if ways.shape[1:] != (3,) or not len(ways) or not (np.isfinite(starts + ways).all() and lengths.all()):
        raise ConfigError(
            f"The rays from {frame!r} need finite origins and directions of shape (n, 3) or (3,), with no direction of "
            "length zero."
        )
    if geoms is None:
        is_target = (model.body_rootid[model.geom_bodyid] != model.body_rootid[body]) | (body == 0)
    else:
        ids = np.asarray(geoms)
        if ids.size and (ids.dtype.kind not in "iu" or not 0 <= ids.min() <= ids.max() < model.ngeom):
            way_out = f"Give ids from 0 to {model.ngeom - 1}, such as sim.model.geom(NAME).id."
            raise ConfigError(f"The rays from {frame!r} have geoms={ids.tolist()}. {way_out}")
        is_target = np.isin(np.arange(model.ngeom), ids)
    is_target &= geom_colours(model)[:, 3] > 0
    return RayBundle(body, pos, quat, bool(level), starts.copy(), ways / lengths, is_target)
