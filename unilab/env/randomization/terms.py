"""Resolves a `Randomize` against a model: which numbers it changes, which follow them, and whether it can work."""

import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import mujoco
import numpy as np
import torch
from mujoco.batch import MODEL_FIELDS
from torch import Tensor

from unilab.common.mjmodel import can_collide, model_field
from unilab.config.env import Randomize
from unilab.env.sim import Sim
from unilab.errors import ConfigError, suggest

_KINDS = {kind: kind for kind in ("body", "geom", "site", "actuator", "tendon", "pair", "light")} | {
    "jnt": "joint",
    "dof": "joint",
    "eq": "equality",
    "cam": "camera",
    "mat": "material",
}
_DEFAULT_COLUMNS = {"geom_friction": (0,), "pair_friction": (0, 1), "actuator_gainprm": (0,), "actuator_biasprm": (2,)}
_POSITIVE = ("body_mass", "body_inertia")
_NOT_NEGATIVE = ("_friction", "_frictionloss", "_damping", "_armature", "_size")
# An engine decides once, from the model, whether to compute these at all.
_NEEDS_NOMINAL = ("body_gravcomp", "tendon_stiffness", "tendon_damping", "opt.density", "opt.viscosity")


@dataclass
class Term:
    """Indices are into flattened fields."""

    setting: Randomize
    indices: Tensor
    follower: str | None
    """A field that keeps its ratio to this one: a body's inertia, or the bias that makes an actuator a servo."""
    leaders: Tensor
    followers: Tensor

    @property
    def fields(self) -> list[str]:
        return [self.setting.field, *filter(None, [self.follower])]

    @property
    def feeds_constants(self) -> bool:
        return self.setting.field in mujoco.MjModel._setconst_inputs

    def apply(self, values: dict[str, Tensor], uniform: Callable[[float, float, tuple[int, int]], Tensor]) -> None:
        rows = values[self.setting.field]
        drawn = uniform(*self.setting.range, (len(rows), len(self.indices)))
        if self.setting.op == "scale":
            ratio = drawn
            _scale_(rows, self.indices, ratio)
        else:
            old = rows.index_select(1, self.indices)
            rows.index_copy_(1, self.indices, new := _combine(self.setting.op, old, drawn))
            if self.follower:
                ratio = torch.where(old != 0, new / old, 1.0)
        if self.follower:
            _scale_(values[self.follower], self.followers, ratio.index_select(1, self.leaders))


def _scale_(rows: Tensor, columns: Tensor, factors: Tensor) -> None:
    rows.scatter_reduce_(1, columns.expand_as(factors), factors, "prod")


def _combine(op: str, nominal: Tensor, drawn: Tensor) -> Tensor:
    return nominal * drawn if op == "scale" else nominal + drawn if op == "add" else drawn


def resolve(setting: Randomize, all_settings: Sequence[Randomize], sim: Sim) -> Term:
    model, field = sim.model, setting.field
    if field not in MODEL_FIELDS:
        raise ConfigError(f"Cannot randomize {field!r}: the model has no such field. {suggest(field, MODEL_FIELDS)}")
    nominal = np.atleast_2d(np.transpose(model_field(model, field))).T
    if field.startswith("opt."):
        nominal = nominal.T  # one row, whose columns are the vector's components
    if nominal.dtype.kind != "f" or field == "opt.timestep" or nominal.ndim > 2:
        raise ConfigError(f"Cannot randomize {field}: it is part of the model's structure. Choose a physical value.")
    rows, width = _rows(setting, model, len(nominal)), nominal.shape[1]
    columns = np.array([*dict.fromkeys(setting.columns or ())] or _DEFAULT_COLUMNS.get(field) or range(width))
    if columns.min() < 0 or columns.max() >= width:
        raise ConfigError(f"Cannot randomize columns {setting.columns} of {field}: it has 0 to {width - 1}.")
    chosen = torch.tensor(nominal[np.ix_(rows, columns)])
    ends = torch.stack([_combine(setting.op, chosen, torch.full_like(chosen, end)) for end in setting.range]).numpy()
    _check_effect(setting, model, rows, chosen.numpy(), ends.min(axis=0))
    if field == "geom_friction":
        _warn_if_friction_is_hidden(model, rows, ends.min(axis=0)[:, 0], ends.max(axis=0)[:, 0], all_settings)

    follower, leaders, followers = None, np.arange(0), np.arange(0)
    if field == "body_mass" and setting.inertia:
        follower, leaders, followers = "body_inertia", np.arange(len(rows)).repeat(3), 3 * rows[:, None] + range(3)
    elif field == "actuator_gainprm" and columns[0] == 0:
        # A servo's force is gain * ctrl - gain * (position or velocity): scaling only the first moves its target.
        gain, bias = model.actuator_gainprm[rows, :1], model.actuator_biasprm[rows, :3]
        servos, terms = np.nonzero((bias == -gain) & (gain != 0))
        servos, first = np.unique(servos, return_index=True)
        follower, leaders = "actuator_biasprm", servos * len(columns)
        followers = rows[servos] * model.actuator_biasprm.shape[1] + terms[first]
    indices = rows[:, None] * width + columns
    indices_, leaders_, followers_ = (sim.tensor(x.ravel(), torch.int64) for x in (indices, leaders, followers))
    return Term(setting, indices_, follower, leaders_, followers_)


def _rows(setting: Randomize, model: mujoco.MjModel, count: int) -> np.ndarray:
    field, prefix = setting.field, setting.field.split("_")[0]
    if prefix not in _KINDS or (prefix == "actuator" and count != model.nactuator):
        if setting.names != ".*":
            raise ConfigError(f"The rows of {field} have no names. Leave names={setting.names!r} out.")
        return np.arange(count)
    owners = model.dof_jntid if prefix == "dof" else np.arange(count)
    names = [getattr(model, _KINDS[prefix])(int(owner)).name for owner in owners]
    matches = np.array([re.fullmatch(setting.names, name) is not None for name in names], bool)
    if prefix == "body":
        matches &= model.body_mass > 0 if field in _POSITIVE else np.arange(count) > 0
    elif prefix == "dof" and setting.names == ".*":
        matches &= model.jnt_type[owners] != mujoco.mjtJoint.mjJNT_FREE  # damping there would be drag on the base
    if not matches.any():
        hint = suggest(setting.names, set(names))
        raise ConfigError(f"Cannot randomize {field}: names={setting.names!r} matches no {_KINDS[prefix]}. {hint}")
    return np.flatnonzero(matches)


def _check_effect(
    setting: Randomize, model: mujoco.MjModel, rows: np.ndarray, nominal: np.ndarray, lowest: np.ndarray
) -> None:
    field = setting.field
    if (field in _POSITIVE and lowest.min() <= 0) or (field.endswith(_NOT_NEGATIVE) and lowest.min() < 0):
        raise ConfigError(
            f"op={setting.op} with range={setting.range} takes {field} down to {lowest.min():g}. Narrow it."
        )
    if not nominal.any() and field in _NEEDS_NOMINAL:
        raise ConfigError(f"Cannot randomize {field} from zero, which switches it off. Give it a value in the model.")
    if field == "opt.wind" and not (model.opt.density or model.opt.viscosity):
        raise ConfigError("Cannot randomize opt.wind in a vacuum. Give the model's <option> a density or a viscosity.")
    if field in ("geom_pos", "geom_quat", "body_pos", "body_quat"):
        bodies = model.geom_bodyid[rows] if field.startswith("geom") else rows
        if ((model.body_weldid[bodies] == 0) & (model.body_mocapid[model.body_rootid[bodies]] < 0)).any():
            raise ConfigError(f"Cannot randomize {field} of what is fixed to the world. Use a mocap body, or names=.")
    if not nominal.any() and setting.op == "scale":
        _warn(f"Scaling {field} of {setting.names!r} has no effect, because it is zero. Use op=add or op=set.")


def _warn_if_friction_is_hidden(
    model: mujoco.MjModel, geoms: np.ndarray, lowest: np.ndarray, highest: np.ndarray, settings: Sequence[Randomize]
) -> None:
    """A contact takes the friction of the geom with the higher priority, and by default of a tie the larger."""
    fixed = np.ones(model.ngeom, bool)
    for setting in settings:
        if setting.field == "geom_friction":
            fixed[_rows(setting, model, model.ngeom)] = False
    partners, friction, mix = can_collide(model) & fixed, model.geom_friction[:, 0], int(model.opt.fricmix)
    for geom, low, high in zip(geoms, lowest, highest, strict=True):
        name = model.geom(geom).name or f"geom {geom}"
        if geom in model.pair_geom1 or geom in model.pair_geom2:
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
