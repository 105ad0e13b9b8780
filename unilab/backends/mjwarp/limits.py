"""What MuJoCo Warp will take, and how much room and work a given model needs there."""

import dataclasses
import math
from types import SimpleNamespace
from typing import Any

import mujoco
import mujoco_warp as mjw
import numpy as np
import warp as wp
from mujoco_warp._src import collision_convex, collision_driver, solver

from unilab.backends.mjwarp.heightfield_contacts import MAX_CONTACTS
from unilab.backends.mjwarp.heightfields import scratch_bytes, take_over_heightfields
from unilab.common.mjmodel import BLOW_UPS, can_collide, control_range
from unilab.errors import ConfigError

_GEOM = mujoco.mjtGeom
_ONE_TILE = 48  # degrees of freedom, beyond which the solver never keeps its rows on the chip
_HEADROOM = 2  # over the most constraint rows that a trial uses


def upload_model(model: mujoco.MjModel) -> mjw.Model:
    """The model on Warp's current device, or a `ConfigError` that names what Warp lacks."""
    try:
        if model.opt.enableflags & mujoco.mjtEnableBit.mjENBL_SLEEP:
            raise NotImplementedError("the sleep flag is unsupported, as checkpoints would lose what is asleep.")
        m = mjw.put_model(model)
        take_over_heightfields(model, m)
        if not (m.nsensorcollision or m.opt.enableflags & mjw.EnableBit.SPECULATIVE):  # which need the convex collider
            m.opt.disableflags |= mjw.DisableBit.NATIVECCD  # in Warp this only gives two boxes C MuJoCo's collider
        return m
    except (NotImplementedError, ValueError) as error:
        raise ConfigError(
            f"The mjwarp backend cannot run this model: {error} Change that in the model, or use backend=mujoco."
        ) from None


def default_buffer_sizes(model: mujoco.MjModel, m: mjw.Model) -> tuple[int | None, int | None]:
    """(nconmax, njmax). The second is cut to the on-chip solver's limit if the scene needs far fewer rows."""
    nconmax, njmax = worst_case_buffer_sizes(model)
    limit = _on_chip_rows(m) if solver._megakernel_supported(m) else None
    if njmax and limit and njmax > limit and _HEADROOM * _rows_in_use(model) <= limit:
        return nconmax, limit
    return nconmax, njmax


def speed_notes(model: mujoco.MjModel, njmax: int | None, deterministic: bool) -> list[str]:
    """What keeps this model from the solver that takes one launch and keeps its rows in the GPU's shared memory."""
    with wp.ScopedDevice("cpu"):
        m = upload_model(model)
    njmax = njmax or default_buffer_sizes(model, m)[1] or 0
    option, loses = model.opt, "loses MuJoCo Warp's one-launch solver on a GPU"
    causes = {
        f"integrator=discrete {loses}. Use implicitfast, if the task works with it.": (
            option.integrator == mujoco.mjtIntegrator.mjINT_DISCRETE
        ),
        f"solver=CG {loses}. Use Newton.": option.solver != mujoco.mjtSolver.mjSOL_NEWTON,
        f"env.deterministic=true {loses}. Turn it off where runs need not repeat exactly.": deterministic,
    }
    notes = [note for note, holds in causes.items() if holds]
    is_elliptic = option.cone == mujoco.mjtCone.mjCONE_ELLIPTIC
    if not notes and not solver._megakernel_supported(m):
        way_out = "Use cone=pyramidal, or fewer joints." if is_elliptic else "Use fewer joints, and no capstans."
        return [f"This model, with {model.nv} degrees of freedom, {loses}. {way_out}"]
    slower = "keeps MuJoCo Warp's solver out of the GPU's on-chip memory"
    if (limit := _on_chip_rows(m)) is None:
        cause = "cone=elliptic" if is_elliptic and model.nv <= _ONE_TILE else f"Having {model.nv} degrees of freedom"
        way_out = "Use cone=pyramidal." if model.nv <= _ONE_TILE else f"Fix or remove joints, down to {_ONE_TILE}."
        notes.append(f"{cause} {slower}. {way_out}")
    elif njmax > limit:
        notes.append(
            f"Room for {njmax} constraint rows {slower}. Set env.mjwarp_njmax={limit} if `unilab bench backend=mjwarp` "
            "shows a peak well below that, or turn colliders off."
        )
    return notes


def _on_chip_rows(m: mjw.Model) -> int | None:
    """The largest njmax with which the solver works in shared memory, or None if it never does."""
    if m.nv > _ONE_TILE or (m.opt.cone == mjw.ConeType.ELLIPTIC and (m.is_sparse or m.nv > 32)):
        return None
    return int(solver._ONCHIP_ROW_FACTOR * solver._onchip_rows(m, SimpleNamespace(njmax=2**20))[1])


def _rows_in_use(model: mujoco.MjModel) -> float:
    """The most constraint rows in plain MuJoCo, as the scene flails or collapses from each of its poses.

    A trial that diverges is left out: on its way, it drives bodies through each other as no episode does.
    """
    data, rng, peaks = mujoco.MjData(model), np.random.default_rng(0), []
    low, high = control_range(model)
    for trial in range(8):
        mujoco.mj_resetDataKeyframe(model, data, trial % (model.nkey + 1) - 1)
        peak = 0
        for step in range(min(round(2.0 / model.opt.timestep), 1000)):
            if step % 20 == 0 and trial >= 2:
                data.ctrl[:] = rng.uniform(low, high)
            mujoco.mj_step(model, data)
            peak = max(peak, data.nefc)
            if data.warning.number.any():
                break
        if not data.warning.number[BLOW_UPS].any():
            peaks.append(math.inf if data.warning.number.any() else peak)  # the other warnings are of running out
    return max(peaks, default=math.inf)


def worst_case_buffer_sizes(model: mujoco.MjModel) -> tuple[int | None, int | None]:
    """(nconmax, njmax): room for every possible contact in a small scene, and for a pile-up in a large one."""
    if model.nflex or (model.geom_type == _GEOM.mjGEOM_SDF).any():
        return None, None  # Warp's own rule of thumb covers these
    first, second = np.nonzero(np.triu(can_collide(model)))
    first, second = np.r_[first, model.pair_geom1], np.r_[second, model.pair_geom2]
    per_geom = np.select([model.geom_type == _GEOM.mjGEOM_SPHERE, model.geom_type == _GEOM.mjGEOM_CAPSULE], [1, 2], 8)
    per_pair = np.minimum(per_geom[first], per_geom[second])
    terrain = model.geom_type == _GEOM.mjGEOM_HFIELD
    per_pair[terrain[first] | terrain[second]] = MAX_CONTACTS
    bodies = len(np.unique(model.geom_bodyid[np.r_[first, second]]))
    cells = 2 * model.hfield_size[:, :2] / np.maximum(np.c_[model.hfield_ncol, model.hfield_nrow] - 1, 1)
    on_terrain = np.r_[second[terrain[first]], first[terrain[second]]]
    spans_cells = 2 * model.geom_rbound[on_terrain].max(initial=0) > cells.min(initial=np.inf)
    contacts = max(1, min(int(per_pair.sum()), 16 + 8 * bodies + MAX_CONTACTS * bool(spans_cells)))

    condim = int(np.r_[1, model.geom_condim[first], model.geom_condim[second], model.pair_dim].max())
    rows_per_contact = condim if model.opt.cone == mujoco.mjtCone.mjCONE_ELLIPTIC else max(1, 2 * (condim - 1))
    limits = int(model.jnt_limited.sum() + model.tendon_limited.sum())
    friction = model.nv + model.ntendon  # randomisation can turn it on for any of them
    return contacts, max(1, limits + friction + 6 * model.neq + rows_per_contact * contacts)


def bytes_per_world(model: mujoco.MjModel, m: mjw.Model, room: dict[str, int | None], num_envs: int) -> float:
    """One world's data, as much again for the solver's scratch arrays, and its share of convex collision's."""
    d = mjw.make_data(model, 1, **room)
    for_all = SimpleNamespace(ncollision=d.ncollision, naccdmax=num_envs * d.naccdmax)
    share = collision_convex._ccd_scratch_rows(m, for_all) / max(1, for_all.naccdmax)  # a GPU's threads reuse theirs
    return 2 * _size(d) + share * _size(collision_driver.prepare_collision_context(m, d)) + scratch_bytes(m)


def _size(item: Any) -> int:
    if dataclasses.is_dataclass(item):
        return sum(_size(getattr(item, field.name)) for field in dataclasses.fields(item))
    return item.capacity if isinstance(item, wp.array) else 0
