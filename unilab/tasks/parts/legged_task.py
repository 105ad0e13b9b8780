"""`LeggedTask`: the base of a task for any legged robot."""

from typing import Annotated, Any, ClassVar

import mujoco
import numpy as np
from pydantic import Field
from torch import Tensor

from unilab.env.sim import Sim
from unilab.env.symmetry import NotSymmetricError
from unilab.robots import Robot
from unilab.robots.anatomy import leg_joints, walking_joints
from unilab.robots.ground import FLOOR, bounds, on_a_slope
from unilab.robots.legged.scene import MIN_HEIGHT, STAND, Idle, legged_scene, standing
from unilab.robots.legged.settings import LeggedSettings
from unilab.robots.legged.wheels import only_rolls
from unilab.robots.names import PerJoint
from unilab.tasks.parts.height_map import VOID_DEPTH
from unilab.tasks.parts.terrain import Terrain

_TRIAL_SLOPE = 0.1  # rad


class LeggedTask(LeggedSettings):
    """Its `build` makes the robot stand, with a position servo on each joint, and fills in the settings left out."""

    terrain: Terrain | None = None
    """Generated ground, in place of the scene's."""
    void_depth: Annotated[float, Field(ge=0, le=100)] = VOID_DEPTH
    """Where there is no ground, it reads as this far below the lowest ground, in m."""

    idle_action_scale: ClassVar = 0.05
    """In rad: the action scale of a joint that walking does not need."""
    idle_give: ClassVar = 0.0
    """In rad: such a joint's inferred gains are so soft that it gives this far before its motor is at its limit."""
    fallen_height: ClassVar = MIN_HEIGHT
    """A base below this share of `height` has fallen."""
    lies_down: ClassVar = False
    """More than the feet touch the ground, so by default all colliders stay on."""

    def build(self) -> mujoco.MjSpec:
        bumps_its_body = self.lies_down or bool(self.terrain and self.terrain.has_edges)
        spec, inferred = legged_scene(
            self, Idle(self.idle_action_scale, self.idle_give), not self.terrain, bumps_its_body
        )
        self.fill_in(**inferred)
        if self.terrain:  # only now, so that it is compiled just once
            spec.delete(spec.geom(FLOOR))
            self.terrain.add_to(spec, self.rng, self)
        return spec

    def standing_robot(self, sim: Sim) -> Robot:
        """For `setup`. Its default pose is the standing one."""
        return Robot(sim, base=self.base, keyframe=STAND)

    def root_joint(self, sim: Sim) -> str:
        """The base's free joint."""
        return str(sim.model.joint(sim.model.body(self.base).jntadr[0]).name)

    def by_joint(self, setting: PerJoint) -> list[float]:
        """The values of `kp`, `action_scale` or the like, in the order of `joints`."""
        return [setting[name] if isinstance(setting, dict) else setting for name in self.joints]

    def standing_top(self, sim: Sim) -> float:
        """The height of the robot's highest point when it stands, in m."""
        model = sim.model
        own = np.flatnonzero(model.body_rootid[model.geom_bodyid] == model.body(self.base).id)
        return sim.once("standing top", lambda: float(bounds(model, standing(model), own)[1][:, 2].max()))

    def carrying_joints(self, sim: Sim, bodies: tuple[str, ...] = ()) -> list[str]:
        """Those that walking needs. With `bodies`, also all that lie between the base and those or the feet."""
        model, feet = sim.model, [sim.model.body(foot).id for foot in self.feet]
        ends = [*feet, *(model.body(name).id for name in bodies)] if bodies else []
        return [model.joint(x).name for x in walking_joints(model, feet).union(*(leg_joints(model, x) for x in ends))]

    def heavy_bodies(self, sim: Sim) -> np.ndarray:
        """bool (nbody,): those that weigh a fifth of the robot, with all that hangs from them: a trunk, but no arm."""
        model, base = sim.model, sim.model.body(self.base)
        return np.asarray((model.body_rootid == base.id) & (model.body_subtreemass >= base.subtreemass / 5))

    def rolls(self, sim: Sim) -> bool:
        """All of its feet are wheels."""
        return only_rolls(sim.model, [sim.model.body(foot).id for foot in self.feet], self.wheels)

    def mirror_state(self, sim: Sim) -> dict[str, Tensor]:
        """For `legged_symmetry`: the mirror image of the state, and of each buffer that is drawn at random."""
        raise NotSymmetricError("it has no method mirror_state")

    def trial_model(self, sim: Sim) -> mujoco.MjModel:
        """For verifying the task: its ground is the same left and right, and still differs under each foot."""
        return on_a_slope(sim.model, _TRIAL_SLOPE)

    def describe_scene(self, sim: Sim, max_action: float) -> dict[str, Any]:
        """For `export_metadata`: what every legged policy's file says. docs/export.md lists the keys."""
        joints = {"joints": self.joints}
        terms = {
            "joint_velocities": joints | {"units": "rad/s or m/s", "formula": "qvel"},
            "last_action": joints | {"units": "1", "formula": "the last output, within ±clip", "clip": max_action},
        }
        has_own_ground = not self.terrain and mujoco.mj_name2id(sim.model, mujoco.mjtObj.mjOBJ_GEOM, FLOOR) < 0
        return {"observations": terms, "root_joint": self.root_joint(sim), "has_own_ground": has_own_ground}
