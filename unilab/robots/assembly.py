"""`add_robot`: puts a robot into a scene, with actuators of the kind that the task wants."""

import dataclasses
import functools
import logging
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated

import mujoco
import numpy as np
from pydantic import Field

from unilab.config.validation import validated
from unilab.errors import ConfigError, one_line, suggest
from unilab.robots import actuators, anatomy, arms, editing, records, stance
from unilab.robots.actuators import Control, Damping, Stiffness
from unilab.robots.armature import Inertia, describe
from unilab.robots.builder import Drives, RobotBuilder
from unilab.robots.drives import drives
from unilab.robots.legged.legs import bend_legs
from unilab.robots.loading import read_robot
from unilab.robots.motors import SHORTEST_STEP, Motors, set_delays
from unilab.robots.names import PerJoint, select

log = logging.getLogger(__name__)

_INFERRED_TOOL = "unilab_end_effector"
_Number = Annotated[float, Field(ge=-1e6, le=1e6)]


@dataclasses.dataclass(frozen=True)
class AddedRobot:
    """What `add_robot` was told or worked out. Names are without the prefix."""

    base: str
    floating: bool
    joints: list[str]
    """The driven ones, in the order of their actuators."""
    pose: dict[str, float]
    kp: dict[str, float]
    kd: dict[str, float]
    end_effector: str | None
    """A site or a body, or None for a robot that is not one arm."""
    armature: dict[str, float] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class _Options:
    prefix: str
    pos: tuple[_Number, _Number, _Number]
    quat: tuple[_Number, _Number, _Number, _Number]
    floating: bool | None
    control: Control | dict[str, Control] | None
    pose: _Number | dict[str, _Number] | None
    kp: Stiffness | dict[str, Stiffness] | None
    kd: Damping | dict[str, Damping] | None
    armature: Inertia | dict[str, Inertia] | None
    motors: Motors | None
    end_effector: str | None


def add_robot(
    scene: mujoco.MjSpec,
    source: str | Path | mujoco.MjSpec,
    prefix: str = "",
    *,
    pos: Sequence[float] = (0, 0, 0),
    quat: Sequence[float] = (1, 0, 0, 0),
    floating: bool | None = None,
    control: Control | Mapping[str, Control] | None = "position",
    pose: PerJoint | None = None,
    kp: PerJoint | None = None,
    kd: PerJoint | None = None,
    armature: PerJoint | None = None,
    motors: Motors | None = None,
    end_effector: str | None = None,
    sensors: bool = True,
) -> AddedRobot:
    """For `build`. `source` is an MJCF or URDF file, `menagerie:NAME`, `unilab:NAME`, or a spec, which is copied.

    Args:
        prefix: Goes before each of the robot's names in the scene, as in "left/".
        pos: Of a fixed robot's origin, or of the ground under a floating one.
        floating: Whether the base has a free joint. By default, as in the file.
        control: What the joints' actuators become: one kind, or kinds by regular expression, and "position" for the
            other joints. None leaves them as they are.
        pose: Default joint positions, over those of the keyframe "home" or the like.
        kp: A position servo's stiffness. By default the model's, or for a motor one that suits the robot.
        kd: Its damping, or a velocity servo's gain.
        armature: A joint's rotor inertia. By default the model's, or if it has none, as much as keeps it stable.
        end_effector: A site or a body. By default it is inferred, for a fixed arm.
        sensors: Whether to keep the model's own.
    """
    given = locals() | {"pos": tuple(np.ravel(pos).tolist()), "quat": tuple(np.ravel(quat).tolist())}
    options = _Options(**validated(_Options, {x.name: given[x.name] for x in dataclasses.fields(_Options)}, ""))
    if not any(options.quat):
        raise ConfigError(f"quat={options.quat} is no rotation. Give (w, x, y, z), such as (1, 0, 0, 0).")
    if records.has_name(scene, prefix, "base"):
        raise ConfigError(
            f"The scene has a robot with the prefix {prefix!r} already. Give each its own, as in 'left/'."
        )
    spec = source.copy() if isinstance(source, mujoco.MjSpec) else read_robot(str(source), bool(floating))
    floors = [geom for geom in spec.worldbody.geoms if geom.type == mujoco.mjtGeom.mjGEOM_PLANE]
    for element in (*floors, *(() if sensors else spec.sensors)):
        spec.delete(element)
    builder = RobotBuilder(spec, functools.partial(_only_base, name=spec.modelname), floating, "")
    model, data, base = builder.model, builder.data, builder.base
    positions, driven = _default_pose(builder, options.pose), _set_actuators(builder, options)
    if options.motors:
        set_delays(options.motors, driven.actuators, min(scene.option.timestep, spec.option.timestep, SHORTEST_STEP))
    tool = _end_effector(spec, model, data, base, end_effector, prefix)

    name, is_free = model.body(base).name, anatomy.is_free(model, base)
    if is_free:
        body, root = spec.body(name), data.joint(model.body_jntadr[base]).qpos
        body.pos, body.quat, body.alt.type = root[:3], root[3:], mujoco.mjtOrientation.mjORIENTATION_QUAT
        body.set_frame(spec.worldbody.add_frame())  # out of any <frame> that it was in
    _attach(scene, spec, options)
    records.write_name(scene, prefix, "base", prefix + name)
    if tool:
        records.write_name(scene, prefix, "end_effector", tool)
    for joint in np.flatnonzero(model.jnt_type != mujoco.mjtJoint.mjJNT_FREE):
        records.write_pose(scene, prefix + model.joint(joint).name, data.joint(joint).qpos)
    return AddedRobot(name, is_free, list(positions), positions, driven.kp, driven.kd, tool, driven.armature)


def _only_base(model: mujoco.MjModel, name: str) -> int:
    bases = anatomy.robot_roots(model)
    if len(bases) != 1:
        found = f"has several robots, {[model.body(x).name for x in bases]}. Put them under one body, or in a file each"
        none = "has no actuator that is switched on. Give it a moving joint in a URDF, or in MJCF a <motor>"
        raise ConfigError(f"The model {name!r} {found if bases else none}.")
    return bases[0]


def _default_pose(builder: RobotBuilder, pose: PerJoint | None) -> dict[str, float]:
    model, data, base, key = builder.model, builder.data, builder.base, builder.take_keyframe()
    if key is None and builder.is_free and len(feet := anatomy.lowest_limbs(model, data, base)) > 1:
        bend_legs(model, data, base, feet)
    elif key is None:
        stance.bring_into_range(model, data, list(drives(model)))
    positions = builder.take_pose(pose, drives(model))
    if builder.is_free:
        lowest = anatomy.bottoms(model, data, anatomy.solid_geoms(model, base)).min(initial=data.xpos[base, 2])
        data.joint(model.body_jntadr[base]).qpos[:3] = 0, 0, data.xpos[base, 2] - lowest
    mujoco.mj_fwdPosition(model, data)
    return positions


def _set_actuators(builder: RobotBuilder, options: _Options) -> Drives:
    spec, model, data, control = builder.spec, builder.model, builder.data, options.control
    controls: dict[str, Control] = dict.fromkeys(builder.motors() if control else (), "position")
    for pattern, kind in control.items() if isinstance(control, dict) else ():
        controls |= dict.fromkeys(select([pattern], controls, "control", "joint with a motor or a servo"), kind)
    controls = dict.fromkeys(controls, control) if isinstance(control, str) else controls
    kinds: set[str] = {control} if isinstance(control, str) else set(controls.values())
    for name, needs in {"kp": {"position"}, "kd": {"position", "velocity"}, "motors": kinds}.items():
        if getattr(options, name) is not None and kinds.isdisjoint(needs):
            raise ConfigError(f"{name} has no effect with control={control!r}. Drop it, or use control='position'.")

    def gains(groups: dict[str, list[int]]) -> dict[str, tuple[float, float]]:
        if not builder.is_free:
            return {joint: arms.gains(model, data, ids) for joint, ids in groups.items()}
        size = model.body_subtreemass[builder.base], max(data.subtree_com[builder.base, 2], 0.05)
        return {joint: actuators.gains(model, ids, *size) for joint, ids in groups.items()}

    driven = builder.drive(controls, gains, options.kp, options.kd, options.armature, options.motors, options.prefix)
    if any(driven.kd.values()) and spec.option.integrator == mujoco.mjtIntegrator.mjINT_EULER:
        spec.option.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST  # Euler is unstable with a servo's damping
    if driven.inferred_armature:
        log.info(
            "%s has no armature, so for stability it gets: %s.", spec.modelname, describe(driven.inferred_armature)
        )
    return driven


def _end_effector(
    spec: mujoco.MjSpec, model: mujoco.MjModel, data: mujoco.MjData, base: int, name: str | None, prefix: str
) -> str | None:
    if name not in (None, _INFERRED_TOOL):
        sites = [model.site(x).name for x in np.flatnonzero(model.body_rootid[model.site_bodyid] == base)]
        names = [*sites, *(model.body(x).name for x in np.flatnonzero(model.body_rootid == base))]
        name = name if name in names else str(name).removeprefix(prefix)
        if not name or name not in names:
            raise ConfigError(f"end_effector={name!r} is no site or body of the robot. {suggest(name, names)}")
        return name
    if anatomy.is_free(model, base) or (hand := arms.find_hand(model, data, base)) is None:
        return None
    if name := arms.named_tool(model, hand):
        return name
    name = _INFERRED_TOOL
    editing.add_marker(spec.body(model.body(hand).name), name, arms.tip(model, data, hand), np.array([1, 0, 0, 0]))
    return name


def _attach(scene: mujoco.MjSpec, spec: mujoco.MjSpec, options: _Options) -> None:
    """The scene takes the robot's <option>s wherever it has none of its own."""
    default = mujoco.MjSpec()
    for name in (x for x in dir(default.option) if not x.startswith("_")):
        if np.array_equal(getattr(scene.option, name), getattr(default.option, name)):
            setattr(scene.option, name, getattr(spec.option, name))
        setattr(spec.option, name, getattr(scene.option, name))
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Attaching a spec with an empty prefix")
            frame = scene.worldbody.add_frame(pos=options.pos, quat=options.quat)
            scene.attach(spec, prefix=options.prefix, frame=frame)
    except ValueError as error:
        raise ConfigError(
            f"Cannot add {spec.modelname!r} to the scene: {one_line(error)}. Give it a prefix, as in 'arm/'."
        ) from None
