"""Robots as parts of a task: add them in `build`, then read, drive and reset them by name. See docs/robots.md."""

from unilab.robots import rotations
from unilab.robots.actions import Actions, EndEffectorAction, JointAction
from unilab.robots.assembly import AddedRobot, add_robot
from unilab.robots.contacts import Contacts, add_contacts
from unilab.robots.frames import Frames
from unilab.robots.ik import InverseKinematics
from unilab.robots.joints import Joints
from unilab.robots.motors import Motors
from unilab.robots.robot import Robot

__all__ = [
    "Actions",
    "AddedRobot",
    "Contacts",
    "EndEffectorAction",
    "Frames",
    "InverseKinematics",
    "JointAction",
    "Joints",
    "Motors",
    "Robot",
    "add_contacts",
    "add_robot",
    "rotations",
]
