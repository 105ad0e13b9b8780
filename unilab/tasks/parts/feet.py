"""`Feet`: where a legged robot's soles are, and what they touch."""

import mujoco
import numpy as np
import torch
from torch import Tensor

from unilab.env.sim import Sim
from unilab.robots import Contacts
from unilab.robots.legged.scene import standing
from unilab.robots.legged.sensors import soles_of
from unilab.tasks.parts.height_map import HeightMap


class Feet:
    """For the `setup` of a `LeggedTask`. They are in the order of its `feet`.

    Attributes:
        position, velocity: (num_envs, feet, 3), in the world.
        contacts: Their `Contacts` with anything.
        sites: The names of the soles' sites.
        standing: (feet, 3): each sole in the standing pose, from the point on the ground under the `Imu`.
    """

    def __init__(self, sim: Sim) -> None:
        model, stand = sim.model, standing(sim.model)
        self.sites = [model.site(site).name for site in soles_of(model)]
        # A foot's position, velocity and contact count lie side by side, so all the feet are one view.
        block = sim.sensordata.narrow(1, int(model.sensor("foot0_position").adr[0]), 7 * len(self.sites))
        self.position, self.velocity, _ = block.unflatten(1, (-1, 7)).split(3, dim=2)
        has_forces = mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_SENSOR, "unilab_foot0_force") >= 0
        sensor = "unilab_foot{}_force" if has_forces else "foot{}_contact"  # a stored run's model may have only these
        self.contacts = Contacts(sim, [sensor.format(index) for index in range(len(self.sites))])
        soles = np.array([stand.site(site).xpos for site in self.sites])
        self.standing = sim.tensor(soles - stand.sensor("position").data * [1, 1, 0])

    def heights(self, ground: HeightMap, ahead: Tensor | None = None) -> Tensor:
        """(num_envs, feet), in m: zero for a foot that stands on the ground. `ahead`, (num_envs, 2), moves them all."""
        position = self.position if ahead is None else self.position + torch.nn.functional.pad(ahead, (0, 1))[:, None]
        return ground.clearance(position) - self.standing[:, 2]
