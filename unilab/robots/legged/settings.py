"""A task's settings for its legged robot."""

from typing import Annotated, Literal

from pydantic import Field

from unilab.config.env import Positive, Randomize, Substeps
from unilab.config.task_settings import Inferred
from unilab.env.task import Task
from unilab.robots.actuators import Damping, Stiffness
from unilab.robots.armature import Inertia
from unilab.robots.motors import Motors
from unilab.robots.names import PerJoint

_Names = Annotated[list[str], Field(min_length=1)]
_Reach = Annotated[float, Field(gt=0, le=100)]


class LeggedSettings(Task):
    """One that is None is worked out from the model."""

    robot: str | None = None
    """An MJCF or URDF file or `menagerie:NAME`, with or without a floor. None is a small quadruped that ships here."""
    base: Inferred[str] = None
    forward: Inferred[Literal["x", "y", "z", "-x", "-y", "-z"]] = None
    """The axis of the base that points ahead."""
    feet: Inferred[_Names] = None
    wheels: Inferred[list[str]] = None
    """The joints of those feet that roll. Their actions are speeds, and `kd` is their servos' gain."""
    joints: Inferred[_Names] = None
    """The joints that actions drive, in order. Servos hold the robot's other driven joints in the standing pose."""
    pose: Inferred[PerJoint] = None
    """Standing angles, in rad."""
    height: Inferred[Annotated[float, Field(ge=1e-3, le=1e3)]] = None
    """Of the base above the ground when standing, in m."""
    top_speeds: Inferred[tuple[_Reach, Annotated[float, Field(ge=0, le=100)]]] = None
    """What may be asked of the robot, ahead and sideways, in m/s."""
    kp: Inferred[Stiffness | dict[str, Stiffness]] = None
    kd: Inferred[Damping | dict[str, Damping]] = None
    armature: Inferred[Inertia | dict[str, Inertia]] = None
    """The inertia of each motor's rotor at its joint: the model's, or if it has none, as much as keeps it stable."""
    action_scale: Inferred[_Reach | dict[str, _Reach]] = None
    """How far an action of 1 moves a joint's target from the standing pose."""
    motors: Motors | None = None
    """The drives' delay, and their limits of torque and speed."""
    keep_sensors: bool = False
    """Keep the model's own sensors, each of which costs time in every substep."""
    collisions: Inferred[Literal["feet", "ground", "all"]] = None
    """Only the feet collide; all colliders meet the ground; or they also meet each other, as a biped's legs may."""
    keep_solver: bool | Literal["contacts"] = False
    """Keep the model's integrator, solver and friction cone, in place of faster ones. "contacts" keeps the last two."""

    sim_dt: Inferred[Positive] = None
    decimation: Inferred[Substeps] = None
    randomize: Inferred[list[Randomize]] = None
