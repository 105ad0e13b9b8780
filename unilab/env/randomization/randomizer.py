"""Gives model fields a value per env, and keeps the constants that derive from them in step."""

import copy
import re
from collections.abc import Iterable

import mujoco
import numpy as np
import torch
from mujoco.batch import MODEL_FIELDS
from torch import Tensor

from unilab.common.mjmodel import model_field
from unilab.config.env import EnvCfg, Randomize
from unilab.env.randomization.given_values import SHORTCUT_FIELDS, require_possible, require_settable
from unilab.env.randomization.terms import Term, Uniform, Values, resolve
from unilab.env.sim import Sim
from unilab.env.step.context import StepContext
from unilab.env.step.random_numbers import rank_seed
from unilab.env.step.state_store import Lifetime
from unilab.errors import ConfigError

_POOL_SIZE = 2048  # variants in all; each costs one mj_setConst at start-up
_MIN_VARIANTS = 4  # per env, when start-up values make each env's pool its own


def prepare_spec(spec: mujoco.MjSpec, settings: Iterable[Randomize]) -> None:
    """MuJoCo compiles a shortcut for bodies whose inertia is centred and aligned, which moving it would break."""
    for setting in settings:
        if setting.field in SHORTCUT_FIELDS:
            for body in spec.bodies[1:]:
                if setting.field.startswith("jnt") or re.fullmatch(setting.names, body.name):
                    body.simple = False


class Randomizer:
    """Most fields are drawn afresh at each reset. Those that feed `mj_setConst`, such as masses, would cost that call
    in every step, so they come from a pool of variants, made at start-up with their derived constants.
    """

    def __init__(self, cfg: EnvCfg, context: StepContext) -> None:
        sim, backend, self._may_branch = context.sim, context.backend, context.may_branch
        self._backend, self._model, self._device = backend, sim.model, sim.device
        self._derived: set[str] = set()
        settings = cfg.randomize or []
        terms = [resolve(setting, settings, sim) for setting in settings]
        self.written = _fields(terms)
        """The fields that were drawn or set, without the constants that followed."""
        for name in self.written:
            if not backend.has_param(name):
                raise ConfigError(f"backend={cfg.backend} cannot randomize {name}. Drop that, or use backend=mujoco.")
        generator = torch.Generator().manual_seed(rank_seed(cfg.seed, stream=1))

        def uniform(low: float, high: float, shape: tuple[int, int]) -> Tensor:
            return torch.empty(shape).uniform_(low, high, generator=generator).to(sim.device)

        def keep(kind: str, values: Values) -> Values:
            """In the state store, so that a checkpoint holds them."""
            return {
                name: context.store.allocate(f"randomize/{kind}/{name}", Lifetime.ENV, x.shape, per_env=False).copy_(x)
                for name, x in values.items()
            }

        direct = [term for term in terms if not term.feeds_constants]
        start = _perturbed(self._nominal(direct, sim.num_envs), _when("startup", direct), uniform)
        self._direct = _when("reset", direct)
        self._start = keep("start", {name: start[name] for name in _fields(self._direct)})

        pooled = [term for term in terms if term.feeds_constants]
        groups = sim.num_envs if _when("startup", pooled) else 1
        self._variants = max(_MIN_VARIANTS, _POOL_SIZE // groups) if _when("reset", pooled) else 1
        pool = _perturbed(self._nominal(pooled, groups), _when("startup", pooled), uniform)
        pool = {name: values.repeat_interleave(self._variants, dim=0) for name, values in pool.items()}
        pool = _perturbed(pool, _when("reset", pooled), uniform)
        pool |= self._constants(pool)
        self._first_variant = torch.arange(sim.num_envs, device=sim.device) % groups * self._variants
        self._pool = keep("pool", pool) if self._variants > 1 else {}

        self._fields, self.redrawn = list(start | pool), list(self._start | self._pool)
        first = {name: values[self._first_variant] for name, values in pool.items()}
        self._write(start | first, torch.ones(sim.num_envs, dtype=torch.bool, device=sim.device))

    @property
    def varied(self) -> list[str]:
        """All fields that it has written so far, with the constants that followed."""
        return list(dict.fromkeys([*self._fields, *sorted(self._derived)]))

    def set_values(self, name: str, values: Tensor) -> None:
        """For each env, with the constants that follow."""
        backend, model, is_input = self._backend, self._model, name in mujoco.MjModel._setconst_inputs
        require_settable(name, model)
        if not backend.has_param(name):
            raise ConfigError(f"This backend has one {name} for all envs. Use backend=mujoco or backend=cpu.")
        if name in self.redrawn or (is_input and self._pool):
            drawn = name if name in self.redrawn else next(iter(self._pool))
            raise ConfigError(f"env.randomize draws {drawn} at each reset, which would undo that. Use randomize=[].")
        shape = backend.param(name).shape
        try:
            rows = values.expand(shape).reshape(shape[0], -1).to(self._device)
        except RuntimeError:
            raise ConfigError(f"{name} needs the shape {tuple(shape)}, not {tuple(values.shape)}.") from None
        require_possible(name, rows.cpu().numpy(), model)
        self._fields, self.written = (list(dict.fromkeys([*x, name])) for x in (self._fields, self.written))
        inputs = [x for x in self._fields if x in mujoco.MjModel._setconst_inputs] if is_input else []
        new = {x: backend.param(x).flatten(1).clone() for x in inputs} | {name: rows}
        new |= self._constants(new, probes=shape[0]) if is_input else {}
        self._write(new, torch.ones(shape[0], dtype=torch.bool, device=self._device))

    def redraw(self, sim: Sim, mask: Tensor) -> None:
        if self._may_branch:
            self._redraw_few(sim, mask)
            return
        values = self._drawn(sim, self._start, sim.uniform)
        self._write(values | self._pooled(sim, slice(None)), mask)

    def _redraw_few(self, sim: Sim, mask: Tensor) -> None:
        """The same values, computed only for the envs that need them. It reads the mask on the host."""
        ids = mask.nonzero()[:, 0]
        start = {name: rows.index_select(0, ids) for name, rows in self._start.items()}
        values = self._drawn(sim, start, lambda low, high, x: sim.uniform(low, high, (len(mask), x[1]))[ids])
        values |= self._pooled(sim, ids)
        self._write(
            {name: x.new_empty(len(mask), x.shape[1]).index_copy_(0, ids, x) for name, x in values.items()}, mask
        )

    def _drawn(self, sim: Sim, start: Values, uniform: Uniform) -> Values:
        return {
            name: start[name].lerp(x, sim.difficulty) for name, x in _perturbed(start, self._direct, uniform).items()
        }

    def _pooled(self, sim: Sim, envs: Tensor | slice) -> Values:
        if not self._pool:
            return {}
        rows = (self._first_variant + sim.randint(0, self._variants, sim.num_envs))[envs]
        return {name: pool.index_select(0, rows) for name, pool in self._pool.items()}

    def _write(self, values: Values, mask: Tensor) -> None:
        for name, rows in values.items():
            self._backend.write_param(name, rows.view_as(self._backend.param(name)), mask)

    def _nominal(self, terms: list[Term], batch: int) -> Values:
        arrays = {name: np.ravel(model_field(self._model, name)) for name in _fields(terms)}
        return {
            name: torch.tensor(x, dtype=torch.float32, device=self._device).repeat(batch, 1)
            for name, x in arrays.items()
        }

    def _constants(self, pool: Values, probes: int = 4) -> Values:
        """What `mj_setConst` derives for each variant, for the fields in which the variants differ from the model."""
        if not pool:
            return {}
        model = copy.copy(self._model)
        data = mujoco.MjData(model)
        inputs = {name: values.cpu().numpy() for name, values in pool.items()}
        count = len(next(iter(inputs.values())))

        def derive(variant: int) -> None:
            for name, values in inputs.items():
                getattr(model, name).flat[:] = values[variant]
            try:
                mujoco.mj_setConst(model, data)
            except mujoco.FatalError as error:
                raise ConfigError(f"Cannot randomize {', '.join(pool)} in this model: {error}") from None

        outputs = [name for name in MODEL_FIELDS if "." not in name and self._backend.has_param(name)]
        changed = self._derived
        for variant in range(min(count, probes)):
            derive(variant)
            changed |= {name for name in outputs if (getattr(model, name) != getattr(self._model, name)).any()}
        # The backend may hold only the start of a field: the bodies' bounding boxes, without the meshes'.
        table = {name: np.empty((count, self._backend.param(name)[0].numel()), np.float32) for name in sorted(changed)}
        for variant in range(count):
            derive(variant)
            for name, rows in table.items():
                rows[variant] = getattr(model, name).flat[: rows.shape[1]]
        return {name: torch.from_numpy(rows).to(self._device) for name, rows in table.items()}


def _when(moment: str, terms: list[Term]) -> list[Term]:
    return [term for term in terms if term.setting.when == moment]


def _fields(terms: list[Term]) -> list[str]:
    return list(dict.fromkeys(name for term in terms for name in term.fields))


def _perturbed(start: Values, terms: list[Term], uniform: Uniform) -> Values:
    values = {name: rows.clone() for name, rows in start.items()}
    for term in terms:
        term.apply(values, uniform)
    return values
