"""`LeggedMirror`: a legged robot's left and right, found from its model."""

import logging
from collections.abc import Callable

import mujoco
import numpy as np
import torch
from torch import Tensor

from unilab.env.sim import Sim
from unilab.env.symmetry import Mirror, NotSymmetricError, Symmetry
from unilab.env.trials.mirrored import verified_symmetry
from unilab.robots import rotations
from unilab.robots.legged.even_randomization import require_even_randomization
from unilab.robots.legged.mirror import compare_soles, mirror_joints, mirror_points, try_mirror
from unilab.robots.legged.scene import standing
from unilab.robots.legged.sensors import IMU, soles_of
from unilab.tasks.parts.legged_task import LeggedTask

log = logging.getLogger(__name__)

_MAX_FOOT_GAP = 0.05  # between a sole and its partner's image, as a share of the height
_VECTOR, _QUAT = (1, -1, 1), (1, -1, 1, -1)  # the signs of a mirror image


class LeggedMirror:
    """It raises `NotSymmetricError` if a driven joint or a foot has no partner.

    Attributes:
        joints: Of an action, or of anything else with a column for each driven joint.
        feet: Each foot's partner.
    """

    def __init__(self, sim: Sim, task: LeggedTask) -> None:
        self._sim, self._task, self._stand = sim, task, standing(sim.model)
        model, middle = sim.model, self._stand.site(IMU).xpos
        self._ids = [model.joint(name).id for name in task.joints]
        self._order, self._signs = mirror_joints(model, self._stand, self._ids, middle)
        self.joints = Mirror(self._signs, self._order)
        self.feet = mirror_points(self._stand.site_xpos[soles_of(model)] - middle, _MAX_FOOT_GAP * middle[2], "feet")

    def of(self, joints: list[str]) -> Mirror:
        """Of a term with a column for each of these driven joints, which must include their partners."""
        columns = [self._task.joints.index(name) for name in joints]
        return Mirror([self._signs[x] for x in columns], [columns.index(self._order[x]) for x in columns])

    def apply(self, values: Tensor) -> Tensor:
        """The mirror image of (n, driven joints), which are zero in the standing pose."""
        return values[:, self._order] * values.new_tensor(self._signs)

    def require_even(self) -> None:
        """Compare the two sides' dynamics, limits, soles and randomisation."""
        model, stand, task = self._sim.model, self._stand, self._task
        actuators = [list(model.actuator_trnid[:, 0]).index(joint) for joint in self._ids]
        scales = np.array(task.by_joint(task.action_scale))
        try_mirror(model, stand, actuators, scales, (self._order, self._signs), IMU)
        compare_soles(model, stand, model.site_bodyid[soles_of(model)].tolist(), self.feet)
        require_even_randomization(model, stand, model.body(task.base).id, stand.site(IMU).xpos, task.randomize)

    def qpos(self, qpos: Tensor) -> Tensor:
        """(n, nq): the driven joints and the free bodies mirrored in y = 0, and NaN for the rest."""
        model, stand, image = self._sim.model, qpos.new_tensor(self._stand.qpos), torch.full_like(qpos, torch.nan)
        positions = model.jnt_qposadr[self._ids]
        image[:, positions] = (
            stand[positions] + qpos.new_tensor(self._signs) * (qpos - stand)[:, positions[self._order]]
        )
        for at in model.jnt_qposadr[model.jnt_type == mujoco.mjtJoint.mjJNT_FREE]:
            upright = stand[at + 3 : at + 7]
            turn = rotations.multiply(qpos[:, at + 3 : at + 7], rotations.inverse(upright)) * qpos.new_tensor(_QUAT)
            image[:, at : at + 3] = qpos[:, at : at + 3] * qpos.new_tensor(_VECTOR)
            image[:, at + 3 : at + 7] = rotations.multiply(turn, upright.expand_as(turn))
        return image

    def state(self) -> dict[str, Tensor]:
        """For `mirror_state`: likewise `qpos`, `qvel` and the forces on the free bodies."""
        sim, model = self._sim, self._sim.model
        qvel, forces = torch.full_like(sim.qvel, torch.nan), torch.full_like(sim.xfrc_applied, torch.nan)
        dofs, vector, rotation = model.jnt_dofadr[self._ids], sim.tensor(_VECTOR), sim.tensor(_QUAT[1:])
        qvel[:, dofs] = sim.tensor(self._signs) * sim.qvel[:, dofs[self._order]]
        for joint in np.flatnonzero(model.jnt_type == mujoco.mjtJoint.mjJNT_FREE):
            at, dof, body = model.jnt_qposadr[joint], model.jnt_dofadr[joint], model.jnt_bodyid[joint]
            upright, spin = sim.tensor(self._stand.qpos[at + 3 : at + 7]), sim.qvel[:, dof + 3 : dof + 6]
            spin = rotations.unrotate(upright, rotations.rotate(upright, spin) * rotation)  # in the body's own frame
            qvel[:, dof : dof + 6] = torch.cat([sim.qvel[:, dof : dof + 3] * vector, spin], dim=1)
            forces[:, body] = sim.xfrc_applied[:, body] * torch.cat([vector, rotation])
        return {"qpos": self.qpos(sim.qpos), "qvel": qvel, "xfrc_applied": forces}


def legged_symmetry(
    task: LeggedTask,
    sim: Sim,
    known: Callable[[LeggedMirror], dict[str, Mirror]] | None = None,
    model: mujoco.MjModel | None = None,
) -> Symmetry | None:
    """For `mirror_symmetry`: `verified_symmetry` by the task's method `mirror_state`, or None with a logged cause.

    `known` gives the mirrors of terms that a trial cannot find.
    """
    try:
        mirror = LeggedMirror(sim, task)
        mirror.require_even()
        claimed = Symmetry(mirror.joints, known(mirror) if known else {})
        return verified_symmetry(task, sim, claimed, type(task).mirror_state, model)
    except NotSymmetricError as difference:
        log.info("Symmetry is not used, since the task is not left-right symmetric: %s.", difference)
        return None
