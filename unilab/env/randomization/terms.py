"""Resolves a `Randomize` against a model: which numbers it changes, and which follow them."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import mujoco
import numpy as np
import torch
from mujoco.batch import MODEL_FIELDS
from torch import Tensor

from unilab.common.mjmodel import model_field
from unilab.config.env import Randomize
from unilab.env.randomization.checks import check_values, require_effect, require_friction_to_count
from unilab.env.sim import Sim
from unilab.errors import ConfigError, suggest

Values = dict[str, Tensor]  # field: (batch, size), flattened
Uniform = Callable[[float, float, tuple[int, int]], Tensor]

_KINDS = {kind: kind for kind in ("body", "geom", "site", "actuator", "tendon", "pair", "light")} | {
    "jnt": "joint",
    "dof": "joint",
    "eq": "equality",
    "cam": "camera",
    "mat": "material",
}
_DEFAULT_COLUMNS = {"geom_friction": (0,), "pair_friction": (0, 1), "actuator_gainprm": (0,), "actuator_biasprm": (2,)}
_UNIT_VECTORS = {
    "jnt_axis": 3,
    "light_dir": 3,
    **{f"{x}quat": 4 for x in ("body_", "body_i", "geom_", "site_", "cam_")},
}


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

    def apply(self, values: Values, uniform: Uniform) -> None:
        rows = values[self.setting.field]
        (low, high), shape = self.setting.range, (len(rows), 1 if self.setting.shared else len(self.indices))
        drawn = uniform(math.log(low), math.log(high), shape).exp() if self.setting.log else uniform(low, high, shape)
        drawn = drawn.expand(-1, len(self.indices))
        if self.setting.op == "scale":
            ratio = drawn
            _scale_(rows, self.indices, ratio)
        else:
            old = rows.index_select(1, self.indices)
            rows.index_copy_(1, self.indices, new := old + drawn if self.setting.op == "add" else drawn)
            if self.follower:
                ratio = torch.where(old != 0, new / old, 1.0)
        if self.follower:
            _scale_(values[self.follower], self.followers, ratio.index_select(1, self.leaders))
        if width := _UNIT_VECTORS.get(self.setting.field):  # as MuJoCo's compiler does
            vectors = rows.view(len(rows), -1, width)
            vectors /= vectors.norm(dim=2, keepdim=True).clamp_(min=1e-12)


def _scale_(rows: Tensor, columns: Tensor, factors: Tensor) -> None:
    rows.scatter_reduce_(1, columns.expand_as(factors), factors, "prod")


def resolve(setting: Randomize, all_settings: Sequence[Randomize], sim: Sim) -> Term:
    model, field = sim.model, setting.field
    if field not in MODEL_FIELDS:
        raise ConfigError(f"Cannot randomize {field!r}: the model has no such field. {suggest(field, MODEL_FIELDS)}")
    if setting.log and setting.range[0] <= 0:
        raise ConfigError(f"Cannot draw the logarithm of {field} from {list(setting.range)}. Give a range above zero.")
    nominal = np.atleast_2d(np.transpose(model_field(model, field))).T
    if field.startswith("opt."):
        nominal = nominal.T  # one row, whose columns are the vector's components
    if nominal.dtype.kind != "f" or field == "opt.timestep" or nominal.ndim > 2:
        raise ConfigError(f"Cannot randomize {field}: it is part of the model's structure. Choose a physical value.")
    rows, width = _rows(setting, model, len(nominal)), nominal.shape[1]
    if not width:
        raise ConfigError(f"Cannot randomize {field}: it is empty in this model. Drop that entry.")
    columns = _columns(setting, width)
    low, high = (x[rows] for x in _extremes([x for x in all_settings if x.field == field], model, nominal))
    require_effect(setting, all_settings, model, rows)
    check_values(setting, model, rows, columns, nominal[rows], low, high)
    if field == "geom_friction" and 0 in columns:
        drawn = [_rows(other, model, model.ngeom) for other in all_settings if other.field == field]
        fixed, ends = ~np.isin(range(model.ngeom), np.hstack(drawn)), zip(low[:, 0], high[:, 0], strict=True)
        pairs_are_fixed = all(other.field != "pair_friction" for other in all_settings)
        require_friction_to_count(setting, model, rows, ends, fixed, pairs_are_fixed)

    follower, leaders, followers = None, np.arange(0), np.arange(0)
    if field == "body_mass" and setting.inertia:
        follower, leaders, followers = "body_inertia", np.arange(len(rows)).repeat(3), 3 * rows[:, None] + range(3)
    elif field == "actuator_gainprm" and 0 in columns:
        # A servo's force is gain * ctrl + bias, so with the gain alone its target would move.
        gain, bias = model.actuator_gainprm[rows, 0], model.actuator_biasprm[rows, :3]
        is_plain = (model.actuator_gaintype[rows] <= int(mujoco.mjtGain.mjGAIN_AFFINE)) & (gain != 0)
        is_plain &= model.actuator_biastype[rows] == mujoco.mjtBias.mjBIAS_AFFINE
        of_position = is_plain & (bias[:, 1] != 0)
        of_velocity = is_plain & ~of_position & (bias[:, 2] != 0)
        servos, terms = np.nonzero(np.c_[(of_position | of_velocity) & (bias[:, 0] != 0), of_position, of_velocity])
        follower, leaders = "actuator_biasprm", servos * len(columns) + columns.tolist().index(0)
        followers = rows[servos] * model.actuator_biasprm.shape[1] + terms
    indices = rows[:, None] * width + columns
    indices_, leaders_, followers_ = (sim.tensor(x.ravel(), torch.int64) for x in (indices, leaders, followers))
    return Term(setting, indices_, follower, leaders_, followers_)


def value_range(field: str, settings: Sequence[Randomize], model: mujoco.MjModel) -> tuple[np.ndarray, np.ndarray]:
    """The least and the most that each entry of a field with one column can become."""
    low, high = _extremes([x for x in settings if x.field == field], model, model_field(model, field)[:, None])
    return low[:, 0], high[:, 0]


def rows_of(setting: Randomize, model: mujoco.MjModel) -> np.ndarray:
    """The bodies, geoms, degrees of freedom or the like that it changes."""
    return _rows(setting, model, 1 if setting.field.startswith("opt.") else len(model_field(model, setting.field)))


def _columns(setting: Randomize, width: int) -> np.ndarray:
    columns = np.array([*dict.fromkeys(setting.columns or ())] or _DEFAULT_COLUMNS.get(setting.field) or range(width))
    if columns.min() < 0 or columns.max() >= width:
        raise ConfigError(f"Cannot randomize columns {setting.columns} of {setting.field}: it has 0 to {width - 1}.")
    return columns


def _extremes(settings: list[Randomize], model: mujoco.MjModel, nominal: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least and the most that each entry of a field can become, after all of its settings."""
    low, high = nominal.copy(), nominal.copy()
    for setting in sorted(settings, key=lambda x: x.when != "startup"):
        part = np.ix_(_rows(setting, model, len(nominal)), _columns(setting, nominal.shape[1]))
        ends = [
            {"scale": x * y, "add": x + y, "set": 0 * x + y}[setting.op]
            for x in (low[part], high[part])
            for y in setting.range
        ]
        low[part], high[part] = np.min(ends, axis=0), np.max(ends, axis=0)
    return low, high


def _rows(setting: Randomize, model: mujoco.MjModel, count: int) -> np.ndarray:
    field, prefix = setting.field, setting.field.split("_")[0]
    if prefix not in _KINDS or (prefix == "actuator" and count != model.nactuator):
        if setting.names != ".*":
            raise ConfigError(f"The rows of {field} have no names. Leave names={setting.names!r} out.")
        if not count:
            raise ConfigError(f"Cannot randomize {field}: this model has none. Drop that entry.")
        return np.arange(count)
    owners = model.dof_jntid if prefix == "dof" else np.arange(count)
    names = [getattr(model, _KINDS[prefix])(int(owner)).name for owner in owners]
    matches = np.array([re.fullmatch(setting.names, name) is not None for name in names], bool)
    if prefix == "body":
        matches &= model.body_mass > 0 if field in ("body_mass", "body_inertia") else np.arange(count) > 0
    elif prefix in ("dof", "jnt") and setting.names == ".*":
        matches &= model.jnt_type[owners] != mujoco.mjtJoint.mjJNT_FREE  # damping there would be drag on the base
    if not matches.any():
        hint = suggest(setting.names, set(names))
        raise ConfigError(f"Cannot randomize {field}: names={setting.names!r} matches no {_KINDS[prefix]}. {hint}")
    return np.flatnonzero(matches)
