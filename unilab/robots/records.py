"""What `add_robot` notes in the model for `Robot`. A stored run has its model, and does not call `build` again."""

import mujoco
import numpy as np

from unilab.common.mjmodel import texts
from unilab.robots.drives import holding_controls

_POSE, _SPEED, _FITTED = "unilab_pose/", "unilab_speed_limit/", "unilab_fitted/"


def write_name(scene: mujoco.MjSpec, prefix: str, key: str, name: str) -> None:
    scene.add_text(name=f"unilab_{key}/{prefix}", data=name)


def has_name(scene: mujoco.MjSpec, prefix: str, key: str) -> bool:
    return scene.text(f"unilab_{key}/{prefix}") is not None


def read_names(model: mujoco.MjModel, key: str) -> dict[str, str]:
    """By the robots' prefixes."""
    return texts(model, f"unilab_{key}/")


def write_pose(scene: mujoco.MjSpec, joint: str, qpos: np.ndarray) -> None:
    scene.add_numeric(name=_POSE + joint, data=qpos, size=len(qpos))


def default_qpos(model: mujoco.MjModel) -> np.ndarray:
    """The model's initial state, with every robot in its default pose."""
    qpos: np.ndarray = model.qpos0.copy()
    for record in map(model.numeric, range(model.nnumeric)):
        joint = mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_JOINT, record.name.removeprefix(_POSE))
        if record.name.startswith(_POSE) and joint >= 0:
            qpos[model.jnt_qposadr[joint] :][: len(record.data)] = record.data
    return qpos


def default_data(model: mujoco.MjModel) -> mujoco.MjData:
    """In that state, with the controls that hold it. Nothing is computed from those yet."""
    data = mujoco.MjData(model)
    data.qpos[:] = default_qpos(model)
    data.ctrl[:] = holding_controls(model, data.qpos)
    return data


def write_speed_limit(spec: mujoco.MjSpec, joint: str, speed: float) -> None:
    """MJCF has no place for one. It passes from a URDF to `motors.speed_lines` in this way."""
    spec.add_numeric(name=_SPEED + joint, data=[speed], size=1)


def speed_limits(spec: mujoco.MjSpec) -> dict[str, float]:
    return {x.name.removeprefix(_SPEED): float(x.data[0]) for x in spec.numerics if x.name.startswith(_SPEED)}


def mark_fitted(spec: mujoco.MjSpec, joint: str) -> None:
    """Its gains, damping, friction and armature were measured, and are no guess."""
    if joint not in fitted_joints(spec):
        spec.add_numeric(name=_FITTED + joint, data=[1], size=1)


def fitted_joints(spec: mujoco.MjSpec) -> set[str]:
    return {x.name.removeprefix(_FITTED) for x in spec.numerics if x.name.startswith(_FITTED)}
