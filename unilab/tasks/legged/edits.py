"""What a legged task adds to a robot's MJCF: names, a free joint and sensors."""

from collections.abc import Sequence

import mujoco
import numpy as np

from unilab.errors import ConfigError
from unilab.tasks.ground import ignore_default_pose

IMU = "unilab_imu"
_NET_FORCE = 3  # a contact sensor's reduce="netforce", which on a GPU needs no sorting


def compile_with_names(spec: mujoco.MjSpec) -> mujoco.MjModel:
    """Sensors, settings and messages all need names."""
    spec.compiler.fusestatic = False  # it would renumber the bodies
    for kind, elements in {"body": spec.bodies, "joint": spec.joints, "geom": spec.geoms}.items():
        taken = {element.name for element in elements}
        for index, element in enumerate(elements):
            element.name = element.name or f"{'unnamed_' * (f'{kind}{index}' in taken)}{kind}{index}"
    return spec.compile()


def add_free_joint(spec: mujoco.MjSpec, model: mujoco.MjModel, base: int) -> mujoco.MjModel:
    name = model.body(base).name
    if model.body_parentid[base] or model.body_jntnum[base]:
        raise ConfigError(
            f"task.base={name!r} must be a child of the world, with a free joint or with no joint at all."
        )
    spec.body(name).add_freejoint(name="unilab_root")
    address = int(model.jnt_qposadr[model.jnt_bodyid > base].min(initial=model.nq))
    for key in spec.keys:
        key.qpos = np.insert(model.key_qpos[key.id], address, np.r_[model.body_pos[base], model.body_quat[base]])
        key.qvel = []
    return spec.compile()


def replace_sensors(
    spec: mujoco.MjSpec,
    model: mujoco.MjModel,
    data: mujoco.MjData,
    base: int,
    centre: np.ndarray,
    soles: Sequence[np.ndarray],
) -> None:
    """Replace the model's sensors, each of which would cost time in every substep, with those of a legged task.

    `data` is the standing pose, facing along x. The base gets a frame at `centre` that is upright in it. `velocity`,
    `gyro` and `up` (the world's vertical) are in that frame; its `position` and its x axis, `forward`, are in the
    world's. So are a sole's `footN_position` and `footN_velocity`. `footN_contact` counts the foot's contacts in
    the last substep, and `unilab_footN_force` is their net force.
    """
    for sensor in list(spec.sensors):
        spec.delete(sensor)
    kinds, objects = mujoco.mjtSensor, mujoco.mjtObj

    def on_site(name: str, kind: mujoco.mjtSensor, site: str) -> None:
        spec.add_sensor(name=name, type=kind, objtype=objects.mjOBJ_SITE, objname=site)

    def on_foot(name: str, data: mujoco.mjtConDataField, geoms: np.ndarray) -> None:
        """Without the reduction a count is a position sensor, and each refresh would have to detect collisions."""
        foot = model.body_weldid[model.geom_bodyid[geoms].min()]
        kind = objects.mjOBJ_XBODY if foot in model.body_parentid else objects.mjOBJ_BODY  # one body is matched faster
        where = {"objtype": kind, "objname": model.body(foot).name}
        spec.add_sensor(name=name, type=kinds.mjSENS_CONTACT, intprm=[1 << int(data), _NET_FORCE, 1], **where)

    def add_site(name: str, body: int, position: np.ndarray) -> None:
        """At `position` in the world, and aligned with the world's axes."""
        local = (position - data.xpos[body]) @ data.xmat[body].reshape(3, 3)
        shape = {"type": mujoco.mjtGeom.mjGEOM_SPHERE, "size": [0.01] * 3, "group": 5}
        owner = spec.body(model.body(body).name)
        ignore_default_pose(owner.add_site(name=name, pos=local, quat=data.xquat[body] * [1, -1, -1, -1], **shape))

    add_site(IMU, base, centre)
    on_site("position", kinds.mjSENS_FRAMEPOS, IMU)
    on_site("velocity", kinds.mjSENS_VELOCIMETER, IMU)
    on_site("gyro", kinds.mjSENS_GYRO, IMU)
    on_site("forward", kinds.mjSENS_FRAMEXAXIS, IMU)
    world = {"objtype": objects.mjOBJ_XBODY, "objname": "world"}
    spec.add_sensor(name="up", type=kinds.mjSENS_FRAMEZAXIS, **world, reftype=objects.mjOBJ_SITE, refname=IMU)
    for index, geoms in enumerate(soles):
        body, name = int(model.geom_bodyid[geoms].max()), f"foot{index}"
        add_site(f"unilab_{name}", body, data.geom_xpos[geoms].mean(axis=0))
        on_site(f"{name}_position", kinds.mjSENS_FRAMEPOS, f"unilab_{name}")
        on_site(f"{name}_velocity", kinds.mjSENS_FRAMELINVEL, f"unilab_{name}")
        on_foot(f"{name}_contact", mujoco.mjtConDataField.mjCONDATA_FOUND, geoms)
    for index, geoms in enumerate(soles):
        on_foot(f"unilab_foot{index}_force", mujoco.mjtConDataField.mjCONDATA_FORCE, geoms)
