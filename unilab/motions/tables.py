"""All that a tracking task needs of each frame of its clips, worked out once."""

import dataclasses
from collections.abc import Callable, Collection

import numpy as np
import torch
from torch import Tensor

from unilab.motions.balance import balanced
from unilab.motions.flips import without_flips
from unilab.motions.motion import Motion
from unilab.motions.skeleton import Skeleton
from unilab.robots.legged.sensors import soles_of
from unilab.robots.rotations import difference, multiply, unrotate

LOOK_AHEAD, FAR_AHEAD = (0.1, 0.3), 0.6  # s

_CLEARANCE = 1e-5  # m, at a start. With none, rounding decides which feet touch, and each engine decides otherwise
_LIFTED = 0.025  # robot sizes, by which a foot's share of the weight falls to 37%


@dataclasses.dataclass(frozen=True)
class Recipe:
    """What the tables depend on, besides the model."""

    joints: tuple[str, ...]
    bodies: tuple[str, ...]
    kp: tuple[float, ...]
    kd: tuple[float, ...]
    ground: float
    """Its height."""
    lead: float | None
    """The seconds by which targets come early. With None, they also leave out the limbs' inertia."""
    adapt: bool
    """All but the tracked bodies and the base's position are of a version of the motion that is easier to follow."""


class Tables:
    """They never change. With no `__dict__`, they are not searched for a task's state, and so not copied.

    Attributes:
        rows: (frames, width). `shapes` has the parts of a row, in order, and `widths` their sizes.
        states: (frames, nq + nv + 1): the scene's `qpos` and `qvel`, and how far to raise it out of the ground.
        lowest: Each body's least height above the ground.
        foot_travel: In m, of all feet in all clips.
    """

    __slots__ = ("__weakref__", "foot_travel", "lowest", "rows", "shapes", "states", "widths")

    def __init__(
        self,
        robot: Skeleton,
        recipe: Recipe,
        motions: Collection[Motion],
        mirror: Callable[[Motion], Motion] | None,
        device: torch.device,
    ) -> None:
        """With a `mirror`, the motions' images follow them all, in the same order."""
        self.lowest, self.foot_travel, start = np.full(robot.model.nbody, np.inf), 0.0, 0
        count, bodies = sum(len(x.frames) for x in motions), [robot.model.body(x).id for x in recipe.bodies]
        for recorded in motions:
            followed = balanced(robot, without_flips(robot, recorded, bodies)) if recipe.adapt else recorded
            sides = [(recorded, followed), *([(mirror(recorded), mirror(followed))] if mirror else [])]
            for side, both in enumerate(sides):
                parts, states = self._tabulate(robot, recipe, *both)
                if not (first := side * count + start):
                    self.shapes = {name: tuple(x.shape[1:]) for name, x in parts.items()}
                    self.widths = [x[0].numel() for x in parts.values()]
                    self.rows, self.states = (
                        torch.empty(len(sides) * count, x, device=device) for x in (sum(self.widths), states.shape[1])
                    )
                rows = torch.cat([x.flatten(1) for x in parts.values()], dim=1)
                self.rows[first : first + len(rows)] = rows.float().to(device)
                self.states[first : first + len(rows)] = states.float().to(device)
            start += len(recorded.frames)

    def _tabulate(
        self, robot: Skeleton, recipe: Recipe, as_recorded: Motion, motion: Motion
    ) -> tuple[dict[str, Tensor], Tensor]:
        model, dt, ground, sites = robot.model, motion.dt, recipe.ground, soles_of(robot.model)
        joints, bodies = [model.joint(x).id for x in recipe.joints], [model.body(x).id for x in recipe.bodies]
        recorded, frames = (x.frames + ground * np.eye(x.frames.shape[1])[2] for x in (as_recorded, motion))
        qvel = motion.velocities(robot)
        dofs, chunks = model.jnt_dofadr[joints], []
        accelerations = np.zeros_like(qvel)
        accelerations[1:-1, dofs] = (qvel[2:, dofs] - qvel[:-2, dofs]) / (2 * dt) * (recipe.lead is not None)
        for posed in robot.posed(frames, qvel):
            np.minimum(self.lowest, posed["xpos"][..., 2].min(axis=0) - ground, out=self.lowest)
            places, quats = posed["site_xpos"][:, sites], posed["xquat"][:, model.site_bodyid[sites]]
            own, accelerations = np.split(accelerations, [len(places)])
            needed = (posed["qfrc_bias"] + _accelerating(robot, posed["M"], own))[:, dofs]
            sunk = (ground + _CLEARANCE - robot.lowest_in(posed)).clip(min=0)
            chunks.append((places, quats, posed["subtree_com"][:, robot.base].copy(), needed, sunk))
        feet, foot_quats, centre, torques, lift = (torch.tensor(np.concatenate(x)) for x in zip(*chunks, strict=True))
        tracked = robot.gathered(recorded, {"xpos": bodies})[0] - recorded[:, None, :3] * [1, 1, 0]

        def later(values: Tensor, seconds: float) -> Tensor:
            return values[(torch.arange(len(values)) + round(seconds / dt)).clamp(0, len(values) - 1)]

        qpos = torch.tensor(robot.in_scene(frames))
        pose, (position, quat) = qpos[:, model.jnt_qposadr[joints]], torch.tensor(frames[:, :7]).split([3, 4], dim=1)
        velocity, spin = torch.tensor(qvel[:, robot.qvel][:, :6]).split(3, dim=1)
        change = later(pose, dt) - pose
        damping = torch.tensor(recipe.kd + model.dof_damping[dofs])
        targets = pose + change / 2 + (torques + damping * change / dt) / torch.tensor(recipe.kp)
        self.foot_travel += float(feet[::5].diff(dim=0).norm(dim=2).sum())  # not each frame, which would count jitter

        def seen_from_base(vectors: Tensor) -> Tensor:
            return unrotate(quat[:, None], vectors)

        def base_moves(seconds: float) -> list[Tensor]:
            moves = later(position, seconds) - position, difference(later(quat, seconds), quat)
            return [unrotate(quat, x) for x in moves]

        up, heights = unrotate(quat, torch.eye(3, dtype=torch.float64)[2]), feet[..., 2] - ground
        now = [pose, position[:, 2:] - ground, up, unrotate(quat, velocity), spin, heights]
        ahead = [later(pose, LOOK_AHEAD[0]) - pose]
        ahead += [x for time in LOOK_AHEAD for x in (*base_moves(time), later(heights, time) - heights)]
        centre_velocity = (later(centre, 2 * dt) - later(centre, -2 * dt)) / (4 * dt)
        loads = (
            -heights / (_LIFTED * robot.size)
            - ((feet - centre[:, None])[..., :2].norm(dim=2) + _LIFTED * robot.size).log()
        ).softmax(dim=1)
        steps = [loads, seen_from_base(feet - centre[:, None])[..., :2], unrotate(quat, centre_velocity)]
        steps += [seen_from_base(later(feet, x) - feet)[..., :2] for x in (*LOOK_AHEAD, FAR_AHEAD)]
        steps += [*base_moves(FAR_AHEAD), later(heights, FAR_AHEAD) - heights]
        parts: dict[str, Tensor] = {
            "base_quat": quat,
            "joints": pose,
            "targets": later(targets, recipe.lead or 0),
            "base_position": torch.tensor(recorded[:, :3]),
            "linear_velocity": velocity,
            "angular_velocity": spin,
            "own_velocity": unrotate(quat, velocity),
            "points": torch.cat([torch.tensor(tracked), feet - position[:, None] * torch.tensor([1, 1, 0])], dim=1),
            "centre": torch.stack([centre - (loads[..., None] * feet).sum(dim=1), centre_velocity], dim=1),
            "loads": loads,
            "foot_quats": multiply(foot_quats, torch.tensor(model.site_quat[sites])),
            "feet_from_base": seen_from_base(feet - position[:, None]),
            "pose_now": torch.cat(now, dim=1),
            "pose_ahead": torch.cat(ahead, dim=1),
            "steps_ahead": torch.cat([x.flatten(1) for x in steps], dim=1),
        }
        return parts, torch.cat([qpos, torch.tensor(qvel), lift[:, None]], dim=1)


def _accelerating(robot: Skeleton, inertias: np.ndarray, accelerations: np.ndarray) -> np.ndarray:
    """The torques, (frames, nv). `inertias` is MuJoCo's sparse lower triangle."""
    model = robot.model
    rows, full = np.repeat(np.arange(model.nv), model.M_rownnz), np.zeros((len(inertias), model.nv, model.nv))
    full[:, rows, model.M_colind] = full[:, model.M_colind, rows] = inertias
    return np.asarray(np.einsum("fij,fj->fi", full, accelerations))
