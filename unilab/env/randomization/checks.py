"""Refuses a `Randomize` that would break the physics, or would not do what its name says."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import mujoco
import numpy as np

from unilab.common.mjmodel import can_collide, colliders, fixed_bodies, geom_label
from unilab.config.env import Randomize
from unilab.errors import ConfigError

POSITIVE = ("body_mass", "body_inertia")
NOT_NEGATIVE = ("friction", "loss", "damping", "armature", "size", "stiffness", "delay", "density", "viscosity")
# An engine decides once, from the model, whether to compute these at all.
_NEEDS_NOMINAL = ("body_gravcomp", "tendon_stiffness", "tendon_damping", "opt.density", "opt.viscosity")
_MAY_NEED_NOMINAL = ("geom_surfacevel", "geom_adhesion", "pair_adhesion", "geom_fluid", "sensor_interval")
_MAY_NEED_NOMINAL_IN_EACH_ROW = (
    *("actuator_armature", "actuator_damping", "sensor_delay"),
    *("jnt_springyield", "tendon_springyield"),
)
_DERIVED = ("body_subtreemass", "body_margin", "bvh_aabb", "geom_aabb", "geom_rbound", "dof_length")
_UNUSED = ("sensor_noise", "cam_ipd", "opt.sleep_tolerance", "opt.o_", "key_")
# The field that must not be zero in a row, for this one to count there, and the MJCF attribute that sets it.
_SWITCHES = {
    "actuator_ctrlrange": ("actuator_ctrllimited", "ctrlrange"),
    "actuator_forcerange": ("actuator_forcelimited", "forcerange"),
    "actuator_actrange": ("actuator_actlimited", "actrange"),
    "actuator_biasprm": ("actuator_biastype", "biastype"),
    "actuator_dynprm": ("actuator_dyntype", "dyntype"),
    "jnt_actfrcrange": ("jnt_actfrclimited", "actuatorfrcrange"),
    "tendon_actfrcrange": ("tendon_actfrclimited", "actuatorfrcrange"),
    **dict.fromkeys(("jnt_range", "jnt_margin", "jnt_solref", "jnt_solimp"), ("jnt_limited", "range")),
    **{f"tendon_{x}": ("tendon_limited", "range") for x in ("range", "margin", "solref_lim", "solimp_lim")},
    **dict.fromkeys(("dof_solref", "dof_solimp"), ("dof_frictionloss", "frictionloss")),
    **dict.fromkeys(("tendon_solref_fri", "tendon_solimp_fri"), ("tendon_frictionloss", "frictionloss")),
    "tendon_lengthspring": ("tendon_stiffness", "stiffness"),
}
_FLAGS = {"opt.gravity": "gravity", "actuator_ctrlrange": "clampctrl", "jnt_range": "limit", "dof_damping": "damper"}
_FLAGS |= {"dof_frictionloss": "frictionloss", "jnt_stiffness": "spring"}
_CONTACT_PARAMS = ("friction", "solref", "solimp", "margin", "gap", "adhesion", "surfacevel")
_SHAPED_BY_AN_ASSET = [int(getattr(mujoco.mjtGeom, f"mjGEOM_{name}")) for name in ("PLANE", "HFIELD", "MESH", "SDF")]

_trained: ContextVar[Sequence[Randomize]] = ContextVar("trained", default=())


@contextlib.contextmanager
def trained_with(entries: Iterable[Mapping[str, Any]] | None) -> Iterator[None]:
    """Around building a stored run's env. The run must open, so what is wrong with its own entries is only told."""
    token = _trained.set([Randomize(**entry) for entry in entries or ()])
    try:
        yield
    finally:
        _trained.reset(token)


def trained_entries() -> Sequence[Randomize]:
    return _trained.get()


def moves_what_is_fixed(field: str, model: mujoco.MjModel, rows: np.ndarray) -> bool:
    """By a change to those rows. MuJoCo Warp would ignore it."""
    if field not in ("geom_pos", "geom_quat", "body_pos", "body_quat"):
        return False
    return bool(fixed_bodies(model)[model.geom_bodyid[rows] if field.startswith("geom") else rows].any())


def check_values(
    setting: Randomize,
    model: mujoco.MjModel,
    rows: np.ndarray,
    columns: np.ndarray,
    nominal: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
) -> None:
    """The last three are (rows, all columns): the model's values, and the least and the most that they can become."""
    field, drawn = setting.field, (low != nominal) | (high != nominal)
    cause = f"op={setting.op} with range={setting.range} takes {field}"
    least = low[drawn].min(initial=np.inf)
    if (field in POSITIVE and least <= 0) or (field.endswith(NOT_NEGATIVE) and least < 0):
        raise ConfigError(f"{cause} down to {least:g}. Narrow it.")
    if not nominal.any() and drawn.any() and field in _NEEDS_NOMINAL:
        raise ConfigError(f"Cannot randomize {field} from zero, which switches it off. Give it a value in the model.")
    in_rows = field.startswith(_MAY_NEED_NOMINAL_IN_EACH_ROW) and (drawn.any(axis=1) & ~nominal.any(axis=1)).any()
    if in_rows or (field in _MAY_NEED_NOMINAL and drawn.any() and not nominal.any()):
        _refuse(setting, f"An engine may ignore {field} where the model has it at zero. Give it a value there.")
    if field == "opt.wind" and not (model.opt.density or model.opt.viscosity):
        raise ConfigError("Cannot randomize opt.wind in a vacuum. Give the model's <option> a density or a viscosity.")
    if moves_what_is_fixed(field, model, rows):
        raise ConfigError(f"Cannot randomize {field} of what is fixed to the world. Use a mocap body, or names=.")
    if field.endswith(("range", "lengthspring")) and (drawn.any(axis=1) & (high[:, 0] > low[:, 1])).any():
        _refuse(
            setting,
            f"{cause}'s lower end above its upper one. Use op=scale, or one entry each for columns=[0] and [1].",
        )
    if field == "actuator_biasprm" and ((high[:, 1:3] > 0) & (nominal[:, 1:3] <= 0)).any():
        _refuse(setting, f"{cause} above zero, which is unstable: its columns 1 and 2 are -kp and -kd. Use op=scale.")
    if field == "actuator_gainprm" and ((low[:, 0] < 0) & (nominal[:, 0] > 0)).any():
        _refuse(setting, f"{cause} below zero, which reverses the actuator and makes a servo unstable. Narrow it.")
    if field == "body_inertia" and (2 * high > (low.sum(axis=1)[:, None] - low + high) * (1 + 1e-6)).any():
        _warn(f"{cause} to moments that no body can have. Randomize body_mass, which scales all three together.")
    if field == "actuator_dynprm" and ((low[:, 0] <= 0) & (nominal[:, 0] > 0)).any():
        _refuse(setting, f"{cause}'s time constant to zero or below. Use op=scale.")
    if setting.op == "scale" and not drawn[:, columns].any() and not nominal[:, columns].any():
        _refuse(
            setting, f"Scaling {field} of {setting.names!r} has no effect, because it is zero. Use op=add or op=set."
        )


def require_effect(setting: Randomize, others: Sequence[Randomize], model: mujoco.MjModel, rows: np.ndarray) -> None:
    """With the default `names`, it is enough that it counts somewhere."""
    field, (kind, _, name) = setting.field, setting.field.partition("_")
    idle, why = np.zeros(len(rows), bool), ""
    if field in _DERIVED or (field.endswith("0") and field != "qpos0"):
        idle, why = ~idle, "MuJoCo derives it from masses, sizes and poses. Randomize those"
    elif field.startswith(_UNUSED):
        idle, why = ~idle, "the simulation does not use it. For noisy readings, use unilab.tasks.parts.noisy"
    elif field in _FLAGS and model.opt.disableflags & getattr(mujoco.mjtDisableBit, f"mjDSBL_{_FLAGS[field].upper()}"):
        idle, why = ~idle, f'the model has <flag {_FLAGS[field]}="disable"/>. Remove that'
    elif field in _SWITCHES and all(other.field != _SWITCHES[field][0] for other in others):
        idle, why = getattr(model, _SWITCHES[field][0])[rows] == 0, f"the model gives no {_SWITCHES[field][1]}. Add one"
    elif field == "actuator_gainprm" and setting.columns and min(setting.columns) > 0:
        idle, why = model.actuator_gaintype[rows] == mujoco.mjtGain.mjGAIN_FIXED, "this gain has only column 0"
    elif field == "qpos_spring":
        idle, why = idle | (not model.jnt_stiffness.any()), "no joint has a stiffness. Add one"
    elif field == "actuator_gainprm" and setting.columns is None:
        idle = model.actuator_gaintype[rows] == mujoco.mjtGain.mjGAIN_PID
        why = "in a <pid> it is ki. For its stiffness, randomize actuator_biasprm with columns=[1]"
        if (motors := model.actuator_gaintype[rows] == mujoco.mjtGain.mjGAIN_DCMOTOR).any():
            idle, why = motors, "in a motor with a top speed it is the resistance. For its stiffness, set columns=[4]"
    elif field == "geom_size":
        idle, why = np.isin(model.geom_type[rows], _SHAPED_BY_AN_ASSET), "a plane, mesh or heightfield ignores it"
    elif field in ("body_pos", "body_quat"):
        idle = np.isin(rows, model.jnt_bodyid[model.jnt_type == mujoco.mjtJoint.mjJNT_FREE])
        why = "a free body starts at its qpos. Write that in reset()"
    elif kind == "geom" and name in _CONTACT_PARAMS:
        idle, why = ~colliders(model)[rows], "it does not collide. Name a geom that does"
        if name == "friction" and not idle.all():
            widest = np.maximum(model.geom_condim, (can_collide(model) * model.geom_condim).max(axis=1))[rows]
            idle |= widest < (3, 4, 6)[min(setting.columns or [0])]
            why = "it does not collide, or its condim leaves that kind of friction out"
    if idle.all() or (idle.any() and setting.names != ".*"):
        _refuse(
            setting, f"Randomizing {field} of {setting.names!r} does not have the effect that its name says: {why}."
        )


def require_friction_to_count(
    setting: Randomize,
    model: mujoco.MjModel,
    geoms: np.ndarray,
    ends: Iterable[tuple[float, float]],
    fixed: np.ndarray,
    pairs_are_fixed: bool,
) -> None:
    """A contact takes its <pair>'s friction, or that of the geom with the higher priority, or by default the larger.

    `ends` are each geom's least and most. `fixed` is a mask of the geoms whose friction is not randomised. It is
    refused if it is hidden in a contact with the ground, or in all. Some other object may be meant to have its own.
    """
    collides, friction, mix = can_collide(model), model.geom_friction[:, 0], mujoco.mjtFricMix(model.opt.fricmix)
    paired, is_ground = np.zeros_like(collides), model.body_weldid[model.geom_bodyid] == 0
    has_friction = model.pair_dim > 1
    collides[model.pair_geom1, model.pair_geom2] = collides[model.pair_geom2, model.pair_geom1] = has_friction
    paired[model.pair_geom1, model.pair_geom2] = paired[model.pair_geom2, model.pair_geom1] = True
    roots, told = model.body_rootid[model.geom_bodyid], ""
    for geom, (low, high) in zip(geoms, ends, strict=True):
        wins_tie = {mujoco.mjtFricMix.mjFRICMIX_MAX: friction > low, mujoco.mjtFricMix.mjFRICMIX_MIN: friction < high}
        lead = model.geom_priority - model.geom_priority[geom]
        outranked = fixed & ((lead > 0) | ((lead == 0) & wins_tie.get(mix, False)))
        hidden = collides[geom] & np.where(paired[geom], pairs_are_fixed, outranked)
        if not hidden.any():
            continue
        on_ground = hidden & (is_ground | is_ground[geom])
        other = int((on_ground if on_ground.any() else hidden).argmax())
        name, others = geom_label(model, geom), geom_label(model, other)
        if paired[geom, other]:
            message = f"The friction of {name!r} has no effect in its <pair> with {others!r}. Randomize pair_friction."
        else:
            message = (
                f"The friction of {others!r}, {friction[other]:g}, can hide the randomized geom_friction of {name!r}, "
                f"{low:g} to {high:g}. Give {name!r} a higher priority in the model, or randomize both."
            )
        outside = collides[geom] & (roots != roots[geom])
        if on_ground.any() or hidden[outside if outside.any() else collides[geom]].all():
            _refuse(setting, message)
            return
        told = told or message
    if told:
        _warn(told)


def _refuse(setting: Randomize, message: str) -> None:
    if setting not in trained_entries():
        raise ConfigError(message)
    _warn(message)


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
