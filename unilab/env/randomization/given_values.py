"""Refuses values for `env.set_param` that MuJoCo would ignore, or get wrong without a word."""

import mujoco
import numpy as np

from unilab.common.mjmodel import model_field, require_model_field
from unilab.env.randomization.checks import NOT_NEGATIVE, POSITIVE, moves_what_is_fixed
from unilab.errors import ConfigError

SHORTCUT_FIELDS = ("body_ipos", "body_iquat", "body_pos", "body_quat", "jnt_pos", "jnt_axis")
"""MuJoCo's shortcut for a simple body rests on these."""


def require_settable(name: str, model: mujoco.MjModel) -> None:
    require_model_field(name)
    if np.asarray(model_field(model, name)).dtype.kind != "f" or name == "opt.timestep":
        raise ConfigError(f"Cannot set {name}: it is part of the model's structure. Choose a physical value.")


def require_possible(name: str, rows: np.ndarray, model: mujoco.MjModel) -> None:
    """`rows` is (num_envs, size)."""
    own = np.ravel(model_field(model, name))[: rows.shape[1]]
    is_lost = (rows == 0) & (own > 0) & (name in POSITIVE)
    if (bad := ~np.isfinite(rows) | is_lost | (rows < 0) & name.endswith((*POSITIVE, *NOT_NEGATIVE))).any():
        raise ConfigError(f"{name} cannot be {rows[bad][0]:g}. Give a physical value.")
    changed = ~np.isclose(rows, own).all(axis=0)
    if moves_what_is_fixed(name, model, np.flatnonzero(changed) // (4 if name.endswith("quat") else 3)):
        raise ConfigError(f"Cannot set {name} of what is fixed to the world. Use a mocap body.")
    way_out = f"Make the env with a `Randomize` of {name} that covers those values, and when='startup'"
    if name == "actuator_delay" and (rows > model.actuator_history[:, 0] * model.opt.timestep + 1e-6)[:, changed].any():
        raise ConfigError(f"The model keeps too few past controls for a delay of {rows.max():g} s. {way_out}.")
    if name in SHORTCUT_FIELDS:
        bodies = model.jnt_bodyid if name.startswith("jnt") else np.arange(model.nbody)
        moved = bodies[changed.reshape(len(bodies), -1).any(axis=1)]
        if (model.body_simple[moved] & (model.body_dofnum[moved] > 0)).any():
            raise ConfigError(f"MuJoCo has compiled a shortcut that rests on {name}. {way_out}.")
