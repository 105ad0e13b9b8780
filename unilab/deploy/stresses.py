"""The ways in which a real robot differs from its model, each as a change to the model's fields."""

from typing import NamedTuple

import mujoco
import numpy as np

from unilab.robots import anatomy
from unilab.robots.motors import DAMPING_COLUMN, STIFFNESS_COLUMN


class Stress(NamedTuple):
    values: tuple[float, ...]
    """From mild to harsh."""
    label: str


STRESSES = {
    "latency": Stress((0.01, 0.02, 0.03, 0.05, 0.08), "{:g} s"),
    "friction": Stress((0.5, 0.3, 0.15), "{:g}"),
    "payload": Stress((0.15, 0.3, 0.6), "{:.0%}"),
    "motor_strength": Stress((0.8, 0.6, 0.4), "{:.0%}"),
    "joint_damping": Stress((0.05, 3.0), "x{:g}"),
    "noise": Stress((2.0, 4.0), "x{:g}"),
    "pushes": Stress((0.6, 1.0, 1.5), "{:g} m/s"),
}


def changed_fields(model: mujoco.MjModel, stress: str, value: float) -> dict[str, np.ndarray]:
    if stress == "latency":
        return {"actuator_delay": model.actuator_delay + value}
    if stress == "friction":
        geoms, pairs = model.geom_friction.copy(), model.pair_friction.copy()
        geoms[:, 0] = pairs[:, :2] = value
        return {"geom_friction": geoms} | ({"pair_friction": pairs} if model.npair else {})
    if stress == "payload":
        return {"body_mass": _loaded(model, value)}
    if stress == "motor_strength":
        return _weakened(model, value)
    return {"dof_damping": value * model.dof_damping} if stress == "joint_damping" else {}


def _loaded(model: mujoco.MjModel, share: float) -> np.ndarray:
    """A fixed arm carries it at its tip, and any other robot on its heaviest body."""
    masses = model.body_mass.copy()
    for root in anatomy.robot_roots(model):
        bodies = [int(x) for x in np.flatnonzero(model.body_rootid == root) if model.body_weldid[x]]
        if model.body_jntnum[root]:
            masses[max(bodies, key=masses.__getitem__)] += share * model.body_subtreemass[root]
        else:
            tip = max(bodies, key=lambda x: len(anatomy.lineage(model, x)))
            fingers = np.count_nonzero(model.body_parentid == model.body_parentid[tip]) > 1
            masses[model.body_parentid[tip] if fingers else tip] += share * model.body_mass[bodies].sum()
    return masses


def _weakened(model: mujoco.MjModel, share: float) -> dict[str, np.ndarray]:
    """Their gains and their limits alike."""
    gain, bias, kinds = model.actuator_gainprm.copy(), model.actuator_biasprm.copy(), mujoco.mjtGain
    is_linear = np.isin(
        model.actuator_gaintype, [int(x) for x in (kinds.mjGAIN_FIXED, kinds.mjGAIN_AFFINE, kinds.mjGAIN_PID)]
    )
    is_dc, is_muscle = (model.actuator_gaintype == x for x in (kinds.mjGAIN_DCMOTOR, kinds.mjGAIN_MUSCLE))
    gain[is_linear, :3] *= share
    bias[is_linear, :3] *= share
    gain[is_muscle, 2:4] *= share  # its peak force, or else the scale from which that follows
    gain[np.ix_(is_dc, [STIFFNESS_COLUMN, DAMPING_COLUMN])] *= share
    gain[is_dc, 0] /= share  # the resistance, which sets its stall torque
    limits = {name: share * getattr(model, name) for name in ("actuator_forcerange", "jnt_actfrcrange")}
    return {"actuator_gainprm": gain, "actuator_biasprm": bias} | limits
