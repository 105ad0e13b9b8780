"""The changes that `tune` tries on a model."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import mujoco
import numpy as np

from unilab.diagnostics.tune.model_costs import COSTLY_HULL, generated_pairs, hulls
from unilab.diagnostics.tune.trials import Baseline


@dataclass(frozen=True)
class Change:
    """Changes of one `kind` are alternatives. `options` go to the backend, for what an MJCF cannot say."""

    kind: str
    label: str
    apply: Callable[[mujoco.MjSpec], None]
    options: dict[str, int] = field(default_factory=dict)


def candidates(baseline: Baseline, on_warp: bool) -> list[Change]:
    return [*_time_steps(baseline), *_solver_settings(baseline.original.opt), *_collisions_and_room(baseline, on_warp)]


def _option(kind: str, label: str, **values: Any) -> Change:
    def apply(spec: mujoco.MjSpec) -> None:
        for name, value in values.items():
            setattr(spec.option, name, value)

    return Change(kind, label, apply)


def _time_steps(baseline: Baseline) -> Iterator[Change]:
    """Those that divide the control period, from the model's own upwards."""
    own = round(baseline.period / baseline.original.opt.timestep)
    for count in (100, 80, 50, 40, 32, 25, 20, 16, 10, 8, 5, 4, 2, 1):
        if count < own:
            yield _option("time step", f"timestep {baseline.period / count:g}", timestep=baseline.period / count)


def _solver_settings(now: mujoco.MjOption) -> Iterator[Change]:
    for name in ("Euler", "implicitfast", "discrete"):
        if (integrator := getattr(mujoco.mjtIntegrator, f"mjINT_{name.upper()}")) != now.integrator:
            yield _option("integrator", f"integrator {name}", integrator=integrator)
    if now.solver != mujoco.mjtSolver.mjSOL_NEWTON:
        yield _option("solver", "solver Newton", solver=mujoco.mjtSolver.mjSOL_NEWTON)
    if now.noslip_iterations:
        yield _option("noslip", "noslip_iterations 0", noslip_iterations=0)
    for count in (10, 4, 2):
        if count < now.iterations:
            searches = min(now.ls_iterations, 4 + count)
            label = f"iterations {count}, ls_iterations {searches}"
            yield _option("iterations", label, iterations=count, ls_iterations=searches)
    for tolerance in (1e-5, 1e-3):
        if tolerance > now.tolerance:
            yield _option("tolerance", f"tolerance {tolerance:g}", tolerance=tolerance)
    if now.cone == mujoco.mjtCone.mjCONE_ELLIPTIC:
        yield _option("cone", "cone pyramidal", cone=mujoco.mjtCone.mjCONE_PYRAMIDAL)
    if now.integrator == mujoco.mjtIntegrator.mjINT_EULER:
        flags = now.disableflags | mujoco.mjtDisableBit.mjDSBL_EULERDAMP
        if flags != now.disableflags:
            yield _option("eulerdamp", "eulerdamp disabled", disableflags=flags)


def _collisions_and_room(baseline: Baseline, on_warp: bool) -> Iterator[Change]:
    model, (touched, peaks) = baseline.original, baseline.touched()
    for size in (COSTLY_HULL, COSTLY_HULL // 2) if (costly := hulls(model)) else ():
        yield Change("hulls", f"maxhullvert {size}", partial(_limit_hulls, list(costly), size))

    pairs = generated_pairs(model)
    if model.npair and len(pairs):
        yield Change("collisions", "only the explicit <pair>s collide", _zero_masks)
    # Only within one robot: that a link never met the floor or an object says little about a task.
    bodies = {tuple(sorted(x)) for x in model.geom_bodyid[pairs].tolist() if len(set(model.body_rootid[x])) == 1}
    apart = sorted(bodies - {tuple(sorted(model.geom_bodyid[list(pair)].tolist())) for pair in touched})
    if apart:
        label = f"<exclude> {len(apart)} of the robot's {len(bodies)} body pairs, which never met"
        yield Change("collisions", label, partial(_exclude, apart))

    if on_warp:
        room = {"mjwarp_nconmax": 2 * peaks["contacts"] + 8, "mjwarp_njmax": 2 * peaks["rows"] + 16}
        yield Change("buffers", " ".join(f"env.{key}={value}" for key, value in room.items()), lambda _: None, room)
    elif (memory := 2 ** int(np.ceil(np.log2(max(8 * peaks["bytes"], 2**20))))) < model.narena:
        yield Change("buffers", f"memory {memory >> 20}M", lambda spec: setattr(spec, "memory", memory))


def _limit_hulls(names: list[str], size: int, spec: mujoco.MjSpec) -> None:
    for name in names:
        spec.mesh(name).maxhullvert = size


def _zero_masks(spec: mujoco.MjSpec) -> None:
    for geom in spec.geoms:
        geom.contype = geom.conaffinity = 0


def _exclude(pairs: list[tuple[int, ...]], spec: mujoco.MjSpec) -> None:
    bodies = list(spec.bodies)
    for index in set(itertools.chain(*pairs)):
        bodies[index].name = bodies[index].name or f"unilab_body_{index}"
    for first, second in pairs:
        spec.add_exclude(bodyname1=bodies[first].name, bodyname2=bodies[second].name)
