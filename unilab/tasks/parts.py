"""Parts that any task can use. Those for the step are mask-only, and draw from its random block."""

import mujoco
import torch
from torch import Tensor

from unilab.env.sim import Sim
from unilab.robots.loading import load_robot
from unilab.tasks.ground import HeightMap, add_floor
from unilab.tasks.terrain import Curriculum, Terrain

__all__ = ["Curriculum", "HeightMap", "Terrain", "add_floor", "enable_contact_forces", "load_robot", "noisy", "push"]


def enable_contact_forces(spec: mujoco.MjSpec) -> mujoco.MjSpec:
    """Add the sensor without which MuJoCo does not compute `sim.cfrc_ext`. For `build`."""
    site = spec.worldbody.first_body().add_site(name="unilab_forces", group=5)
    spec.add_sensor(type=mujoco.mjtSensor.mjSENS_ACCELEROMETER, objtype=mujoco.mjtObj.mjOBJ_SITE, objname=site.name)
    return spec


def noisy(sim: Sim, value: Tensor, amount: float) -> Tensor:
    """`value` plus uniform noise of up to `amount` either way. For `observe`."""
    return value + sim.uniform(-amount, amount, value.shape) if amount else value


def push(sim: Sim, joint: str, speed: float, every_seconds: float | Tensor) -> None:
    """Kick a free `joint` by up to `speed` m/s along the world's x and y, at random moments. For `advance`.

    Each env is kicked once in `every_seconds` on average: a number, or one for each env.
    """
    if speed:
        period = every_seconds if isinstance(every_seconds, Tensor) else min(every_seconds, 1e30)
        due = sim.uniform(0.0, period, sim.num_envs) < sim.dt
        kick = torch.nn.functional.pad(sim.uniform(-speed, speed, (sim.num_envs, 2)), (0, 4))
        sim.write("qvel", sim.joint(joint).qvel + kick, due, joint=joint)
