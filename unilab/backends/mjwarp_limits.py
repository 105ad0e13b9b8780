"""What MuJoCo Warp will take, and how much room and work a given model needs there."""

import dataclasses
from typing import Any

import mujoco
import mujoco_warp as mjw
import numpy as np
import warp as wp

from unilab.errors import ConfigError
from unilab.models import can_collide

_GEOM, _SENSOR = mujoco.mjtGeom, mujoco.mjtSensor
_KINEMATIC_SENSORS = [
    int(getattr(_SENSOR, f"mjSENS_{name}"))
    for name in (
        *("VELOCIMETER", "GYRO", "MAGNETOMETER", "RANGEFINDER", "JOINTPOS", "JOINTVEL", "TENDONPOS", "BALLQUAT"),
        *("BALLANGVEL", "FRAMEPOS", "FRAMEQUAT", "FRAMEXAXIS", "FRAMEYAXIS", "FRAMEZAXIS", "FRAMELINVEL"),
        *("FRAMEANGVEL", "SUBTREECOM", "SUBTREELINVEL", "SUBTREEANGMOM", "INSIDESITE", "CLOCK"),
    )
]


def upload_model(model: mujoco.MjModel) -> mjw.Model:
    """The model on Warp's current device, or a `ConfigError` that names what Warp lacks."""
    try:
        if model.opt.enableflags & mujoco.mjtEnableBit.mjENBL_SLEEP:
            raise NotImplementedError("the sleep flag is unsupported, as checkpoints would lose what is asleep.")
        return mjw.put_model(model)
    except (NotImplementedError, ValueError) as error:
        raise ConfigError(
            f"The mjwarp backend cannot run this model: {error} Change that in the model, or use backend=mujoco."
        ) from None


def needs_full_refresh(model: mujoco.MjModel) -> bool:
    """Whether a position or velocity sensor needs collisions or transmissions, which triples a refresh's cost."""
    refreshed = model.sensor_needstage <= int(mujoco.mjtStage.mjSTAGE_VEL)
    return not np.isin(model.sensor_type[refreshed], _KINEMATIC_SENSORS).all()


def room_for(model: mujoco.MjModel) -> tuple[int | None, int | None]:
    """(nconmax, njmax): room for every possible contact in a small scene, and for a pile-up in a large one."""
    if model.nflex or (model.geom_type == _GEOM.mjGEOM_SDF).any():
        return None, None  # Warp's own rule of thumb covers these
    first, second = np.nonzero(np.triu(can_collide(model)))
    first, second = np.r_[first, model.pair_geom1], np.r_[second, model.pair_geom2]
    per_geom = np.select([model.geom_type == _GEOM.mjGEOM_SPHERE, model.geom_type == _GEOM.mjGEOM_CAPSULE], [1, 2], 8)
    per_pair = np.minimum(per_geom[first], per_geom[second])
    terrain = model.geom_type == _GEOM.mjGEOM_HFIELD
    per_pair[terrain[first] | terrain[second]] = 8
    bodies = len(np.unique(model.geom_bodyid[np.r_[first, second]]))
    contacts = max(1, min(int(per_pair.sum()), 16 + 8 * bodies))

    condim = int(np.r_[1, model.geom_condim[first], model.geom_condim[second], model.pair_dim].max())
    rows_per_contact = condim if model.opt.cone == mujoco.mjtCone.mjCONE_ELLIPTIC else max(1, 2 * (condim - 1))
    limits = int(model.jnt_limited.sum() + model.tendon_limited.sum())
    friction = model.nv + model.ntendon  # randomisation can turn it on for any of them
    return contacts, max(1, limits + friction + 6 * model.neq + rows_per_contact * contacts)


def bytes_per_world(model: mujoco.MjModel, room: dict[str, int | None]) -> int:
    """Twice the size of one world's data, since a step allocates about as much again in scratch arrays."""
    return 2 * _size(mjw.make_data(model, 1, **room))


def _size(item: Any) -> int:
    if dataclasses.is_dataclass(item):
        return sum(_size(getattr(item, field.name)) for field in dataclasses.fields(item))
    return item.capacity if isinstance(item, wp.array) else 0
