"""Questions about a compiled `MjModel` that several packages ask."""

from functools import reduce
from typing import Any

import mujoco
import numpy as np
from mujoco.batch import MODEL_FIELDS

from unilab.errors import ConfigError, suggest

BLOW_UPS = [int(getattr(mujoco.mjtWarning, f"mjWARN_BAD{name}")) for name in ("QPOS", "QVEL", "QACC", "CTRL")]
"""The warnings that mean divergence. On a huge control the engine would continue with all of that env's motors off."""

_SENSOR = mujoco.mjtSensor
_KINEMATIC_SENSORS = [
    int(getattr(_SENSOR, f"mjSENS_{name}"))
    for name in (
        *("VELOCIMETER", "GYRO", "MAGNETOMETER", "RANGEFINDER", "JOINTPOS", "JOINTVEL", "TENDONPOS", "BALLQUAT"),
        *("BALLANGVEL", "FRAMEPOS", "FRAMEQUAT", "FRAMEXAXIS", "FRAMEYAXIS", "FRAMEZAXIS", "FRAMELINVEL"),
        *("FRAMEANGVEL", "SUBTREECOM", "SUBTREELINVEL", "SUBTREEANGMOM", "INSIDESITE", "CLOCK"),
    )
]
_FOUND, _FORCE = 1, 2  # a contact sensor's first two kinds of data, as bits
_MAX_FORCE, _NET_FORCE = 2, 3  # the ways to reduce its contacts that cannot leave out one that pushes


def model_field(model: mujoco.MjModel, name: str) -> Any:
    """`model.body_mass` for "body_mass", `model.opt.gravity` for "opt.gravity"."""
    return reduce(getattr, name.split("."), model)


def require_model_field(name: str) -> None:
    if name not in MODEL_FIELDS:
        raise ConfigError(f"The model has no field {name!r}. {suggest(name, MODEL_FIELDS)}")


def object_id(model: mujoco.MjModel, kind: str, name: str) -> int:
    """Of a "joint", "body", "site", "actuator", "sensor" or "camera"."""
    index = mujoco.mj_name2id(model, mujoco.mju_str2Type(kind), name)
    if index < 0:
        count = getattr(model, {"joint": "njnt", "camera": "ncam"}.get(kind, f"n{kind}"))
        names = [getattr(model, kind)(i).name for i in range(count)]
        raise ConfigError(f"The model has no {kind} {name!r}. {suggest(name, names)} Add one in build().")
    return int(index)


def colliders(model: mujoco.MjModel) -> np.ndarray:
    """A mask of the geoms that can collide, by `contype` and `conaffinity` or in a <pair>."""
    collides: np.ndarray = (model.geom_contype | model.geom_conaffinity) != 0
    collides[np.r_[model.pair_geom1, model.pair_geom2]] = True
    return collides


def fixed_bodies(model: mujoco.MjModel) -> np.ndarray:
    """A mask of the bodies that neither a joint nor a mocap body moves."""
    return np.asarray((model.body_weldid == 0) & (model.body_mocapid[model.body_rootid] < 0))


def control_range(model: mujoco.MjModel) -> np.ndarray:
    """(2, nu): each control's least and most, or -1 and 1 if it has no range."""
    return np.where(model.actuator_ctrllimited[:, None], model.actuator_ctrlrange, [-1, 1]).T


def longest_motor_steps(model: mujoco.MjModel) -> dict[str, float]:
    """By joint. A DC motor at its voltage limit brakes it as a damper would, and MuJoCo integrates that explicitly."""
    is_dc, steps = model.actuator_gaintype == mujoco.mjtGain.mjGAIN_DCMOTOR, {}
    for actuator in np.flatnonzero(is_dc & (model.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT)):
        resistance, constant, *_, voltage = model.actuator_gainprm[actuator, :8]
        joint = model.joint(model.actuator_trnid[actuator, 0])
        damping = (model.actuator_gear[model.actuator_outadr[actuator], 0] * constant) ** 2 / resistance
        if voltage and damping:
            steps[joint.name] = float(2 / (damping * model.dof_invweight0[joint.dofadr[0]]))
    return steps


def geom_colours(model: mujoco.MjModel) -> np.ndarray:
    """(ngeom, 4), from each geom's material if it has one. Rays pass through a geom that has no opacity."""
    rgba = np.array(model.geom_rgba)
    rgba[model.geom_matid >= 0] = model.mat_rgba[model.geom_matid[model.geom_matid >= 0]]
    return rgba


def can_collide(model: mujoco.MjModel) -> np.ndarray:
    """A symmetric bool (ngeom, ngeom) matrix of the geoms that `contype` and `conaffinity` pair up."""
    affine = (model.geom_contype[:, None] & model.geom_conaffinity) != 0
    weld = model.body_weldid[model.geom_bodyid]
    pairs: np.ndarray = (affine | affine.T) & (weld[:, None] != weld)
    return pairs


def refreshed_sensors(model: mujoco.MjModel) -> np.ndarray:
    """A mask of the position and velocity sensors. The others read forces."""
    return np.asarray(model.sensor_needstage <= int(mujoco.mjtStage.mjSTAGE_VEL))


def needs_full_refresh(model: mujoco.MjModel) -> bool:
    """Whether a position or velocity sensor needs collisions or transmissions, which triples a refresh's cost."""
    return not np.isin(model.sensor_type[refreshed_sensors(model)], _KINEMATIC_SENSORS).all()


def contact_force_columns(model: mujoco.MjModel) -> dict[int, tuple[int, int]]:
    """For each sensor that reads a contact force, where that starts and stops in `sensordata`."""
    columns = {}
    for sensor, start in enumerate(model.sensor_adr.tolist()):
        kind, (data, reduction) = model.sensor_type[sensor], model.sensor_intprm[sensor, :2].tolist()
        if kind == _SENSOR.mjSENS_TOUCH:
            columns[sensor] = start, start + 1
        elif kind == _SENSOR.mjSENS_CONTACT and data & _FORCE and reduction in (_MAX_FORCE, _NET_FORCE):
            columns[sensor] = start + (data & _FOUND), start + (data & _FOUND) + 3
    return columns


def geom_label(model: mujoco.MjModel, geom: int) -> str:
    return str(model.geom(geom).name or f"geom {geom} of {model.body(model.geom_bodyid[geom]).name or 'a body'}")


def texts(model: mujoco.MjModel, prefix: str) -> dict[str, str]:
    """The model's custom texts whose names start so, by the rest of their names."""
    found = {}
    for index in range(model.ntext):
        if (label := mujoco.mj_id2name(model, mujoco.mjtObj.mjOBJ_TEXT, index)).startswith(prefix):
            text = model.text_data[model.text_adr[index] :][: model.text_size[index] - 1]
            found[label.removeprefix(prefix)] = bytes(text).decode()
    return found
