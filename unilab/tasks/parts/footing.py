"""`Footing`: how a biped's feet lie under its centre of mass, whichever way up it is."""

import numpy as np
from torch import Tensor

from unilab.env.sim import Sim
from unilab.robots import Robot
from unilab.robots.legged.scene import standing
from unilab.robots.rotations import rotate, unrotate
from unilab.tasks.parts.feet import Feet
from unilab.tasks.parts.legged_task import LeggedTask


class Footing:
    """For `setup`.

    Attributes:
        centre: (num_envs, 3): the centre of mass, in the world.
    """

    def __init__(self, sim: Sim, task: LeggedTask, robot: Robot, feet: Feet) -> None:
        model, stand, base = sim.model, standing(sim.model), sim.model.body(task.base)
        self.centre, self._base, self._feet = sim.subtree_com[:, base.id], robot.base, feet
        self._soles, self._vertical = robot.sites(*feet.sites), sim.tensor([0, 0, 1])
        left, legs = np.cross([0, 0, 1], stand.sensor("forward").data), task.carrying_joints(sim)
        is_heavy = task.heavy_bodies(sim)[model.jnt_bodyid]
        bearing = [name in legs or is_heavy[model.joint(name).id] for name in task.joints]
        self._twists = sim.tensor(bearing & (np.abs([stand.joint(name).xaxis @ left for name in task.joints]) < 0.5))
        self._joints = robot.joints(*task.joints)

    def offsets(self) -> Tensor:
        """(num_envs, feet, 3), in m: the soles from the centre of mass, along the world's axes."""
        return self._feet.position - self.centre[:, None]

    def stance(self) -> Tensor:
        """The same, along the base's axes."""
        return unrotate(self._base.quat[:, None], self.offsets())

    def flatness(self) -> Tensor:
        """(num_envs, feet): from 1 for a sole that faces down, to -1."""
        return rotate(self._soles.quat, self._vertical)[..., 2]

    def twists(self) -> Tensor:
        """(num_envs, joints), in rad from the standing pose: zero but for the legs' and the trunk's roll and yaw."""
        return (self._joints.position - self._joints.default_position).abs() * self._twists
