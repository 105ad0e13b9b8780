"""Whether a `Randomize` can do what its name says. What would break the physics is refused, and what would do nothing
gets a warning, since a stored run may have it and must still load."""

import warnings
from collections.abc import Sequence

import mujoco
import numpy as np

from unilab.common.mjmodel import can_collide, colliders
from unilab.config.env import Randomize
from unilab.errors import ConfigError

_POSITIVE = ("body_mass", "body_inertia")
_NOT_NEGATIVE = ("friction", "loss", "damping", "armature", "size", "stiffness", "delay", "density", "viscosity")
# An engine decides once, from the model, whether to compute these at all.
_NEEDS_NOMINAL = ("body_gravcomp", "tendon_stiffness", "tendon_damping", "opt.density", "opt.viscosity")
_MAY_NEED_NOMINAL = ("geom_surfacevel", "geom_adhesion", "pair_adhesion", "geom_fluid", "sensor_interval")
_MAY_NEED_NOMINAL_IN_EACH_ROW = ("actuator_armature", "actuator_damping", "jnt_springyield", "tendon_springyield")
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
    if (field in _POSITIVE and least <= 0) or (field.endswith(_NOT_NEGATIVE) and least < 0):
        raise ConfigError(f"{cause} down to {least:g}. Narrow it.")
    if not nominal.any() and drawn.any() and field in _NEEDS_NOMINAL:
        raise ConfigError(f"Cannot randomize {field} from zero, which switches it off. Give it a value in the model.")
    in_rows = field.startswith(_MAY_NEED_NOMINAL_IN_EACH_ROW) and (drawn.any(axis=1) & ~nominal.any(axis=1)).any()
    if in_rows or (field in _MAY_NEED_NOMINAL and drawn.any() and not nominal.any()):
        _warn(f"An engine may ignore {field} where the model has it at zero. Give it a value in the model.")
    if field == "opt.wind" and not (model.opt.density or model.opt.viscosity):
        raise ConfigError("Cannot randomize opt.wind in a vacuum. Give the model's <option> a density or a viscosity.")
    if field in ("geom_pos", "geom_quat", "body_pos", "body_quat"):
        bodies = model.geom_bodyid[rows] if field.startswith("geom") else rows
        if ((model.body_weldid[bodies] == 0) & (model.body_mocapid[model.body_rootid[bodies]] < 0)).any():
            raise ConfigError(f"Cannot randomize {field} of what is fixed to the world. Use a mocap body, or names=.")
    if field.endswith(("range", "lengthspring")) and (drawn.any(axis=1) & (high[:, 0] > low[:, 1])).any():
        _warn(f"{cause}'s lower end above its upper one. Use op=scale, or one entry each for columns=[0] and [1].")
    if field == "actuator_biasprm" and ((high[:, 1:3] > 0) & (nominal[:, 1:3] <= 0)).any():
        _warn(f"{cause} above zero, which is unstable: its columns 1 and 2 are -kp and -kd. Use op=scale.")
    if field == "actuator_gainprm" and ((low[:, 0] < 0) & (nominal[:, 0] > 0)).any():
        _warn(f"{cause} below zero, which reverses the actuator and makes a servo unstable. Narrow it.")
    if field == "body_inertia" and (2 * high > (low.sum(axis=1)[:, None] - low + high) * (1 + 1e-6)).any():
        _warn(f"{cause} to moments that no body can have. Randomize body_mass, which scales all three together.")
    if field.endswith("_delay"):
        room = getattr(model, field.replace("delay", "history"))[rows, 0] * model.opt.timestep
        if (high[:, 0] > room + 1e-9).any() and not model.sensor_interval.any():
            _warn(f"{cause} beyond what nsample holds. Set nsample={np.ceil(high.max() / model.opt.timestep):.0f}.")
    if field == "actuator_dynprm" and ((low[:, 0] <= 0) & (nominal[:, 0] > 0)).any():
        _warn(f"{cause}'s time constant to zero or below. Use op=scale.")
    if setting.op == "scale" and not drawn[:, columns].any() and not nominal[:, columns].any():
        _warn(f"Scaling {field} of {setting.names!r} has no effect, because it is zero. Use op=add or op=set.")


def warn_if_unused(setting: Randomize, others: Sequence[Randomize], model: mujoco.MjModel, rows: np.ndarray) -> None:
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
        _warn(f"Randomizing {field} of {setting.names!r} does not have the effect that its name says: {why}.")


def warn_if_friction_is_hidden(
    model: mujoco.MjModel, geoms: np.ndarray, lowest: np.ndarray, highest: np.ndarray, fixed: np.ndarray
) -> None:
    """A contact takes the friction of the geom with the higher priority, and by default of a tie the larger.

    `fixed` is a mask of the geoms whose friction is not randomised.
    """
    partners, friction, mix = can_collide(model) & fixed, model.geom_friction[:, 0], int(model.opt.fricmix)
    for geom, low, high in zip(geoms, lowest, highest, strict=True):
        name = model.geom(geom).name or f"geom {geom}"
        if geom in np.r_[model.pair_geom1, model.pair_geom2][np.tile(model.pair_dim > 1, 2)]:  # others have none
            _warn(f"The friction of {name!r} has no effect in its <pair> contacts. Randomize pair_friction instead.")
            return
        wins_tie = {mujoco.mjtFricMix.mjFRICMIX_MAX: friction > low, mujoco.mjtFricMix.mjFRICMIX_MIN: friction < high}
        lead = model.geom_priority - model.geom_priority[geom]
        hidden = partners[geom] & ((lead > 0) | ((lead == 0) & wins_tie.get(mujoco.mjtFricMix(mix), False)))
        if hidden.any():
            other = int(hidden.argmax())
            _warn(
                f"The friction of {model.geom(other).name or f'geom {other}'!r}, {friction[other]:g}, can hide the "
                f"randomized geom_friction of {name!r}, {low:g} to {high:g}. Give {name!r} a higher priority."
            )
            return


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
