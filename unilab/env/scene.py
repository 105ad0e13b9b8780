"""From a task and an `EnvCfg` to a compiled model and its settings."""

import contextlib
import dataclasses
import functools
import gzip
import logging
import tempfile
import warnings
from collections.abc import Callable, Collection, Iterator
from contextvars import ContextVar
from pathlib import Path

import mujoco
import numpy as np

from unilab.config.configurable import setting_names
from unilab.config.env import FROM_TASK, EnvCfg
from unilab.config.task_settings import RECORD, inferring
from unilab.config.validation import validated
from unilab.env.assets import assets_of
from unilab.env.delays import prepare_delays
from unilab.env.model_files import model_bytes
from unilab.env.randomization.randomizer import prepare_spec
from unilab.env.task import Task
from unilab.errors import ConfigError, UnilabError, one_line

log = logging.getLogger(__name__)

_stored: ContextVar[Callable[[], mujoco.MjModel] | None] = ContextVar("stored", default=None)
_named: ContextVar[Collection[str] | None] = ContextVar("named", default=None)


@dataclasses.dataclass
class Scene:
    model: mujoco.MjModel
    cfg: EnvCfg
    """With the task's and the model's values in place of None."""
    spec: mujoco.MjSpec | bytes | None = None
    """What it was compiled from: for a saved run, the contents of its model.mjz."""
    task_depends_on_build: bool = False
    """`build` left attributes on the task that are not settings, so a saved model cannot stand in for calling it."""

    def __post_init__(self) -> None:
        if self.cfg.sim_dt is None:
            self.cfg.sim_dt = float(self.model.opt.timestep)
        elif self.cfg.sim_dt != self.model.opt.timestep:
            log.info("sim_dt=%g replaces the model's timestep of %g s.", self.cfg.sim_dt, self.model.opt.timestep)
            self.model.opt.timestep = self.cfg.sim_dt
        self.decimation, self.assets = self.cfg.decimation or 1, assets_of(self.model)
        self.dt: float = self.model.opt.timestep * self.decimation

    @functools.cached_property
    def files(self) -> dict[str, bytes]:
        """What `load_model` reads: the compiled model, and its MJCF with assets for other versions of MuJoCo."""
        files = {"model.mjb.gz": gzip.compress(model_bytes(self.model), compresslevel=1)}
        if isinstance(self.spec, bytes):
            return files | {"model.mjz": self.spec}
        try:
            with tempfile.TemporaryDirectory() as folder:
                if self.spec:
                    self.spec.encode(str(Path(folder, "model.mjz")), self.model)
                return files | {"model.mjz": Path(folder, "model.mjz").read_bytes()}
        except (ValueError, FileNotFoundError, mujoco.FatalError) as error:
            log.warning("This model will load on MuJoCo %s only: it has no MJCF (%s).", mujoco.__version__, error)
            return files


def compile_model(spec: mujoco.MjSpec) -> mujoco.MjModel:
    try:
        with warnings.catch_warnings():  # of `add_robot` with no prefix, whose scenes are tested to save correctly
            warnings.filterwarnings("ignore", "Attaching a spec with an empty prefix")
            return spec.compile()
    except ValueError as error:
        raise ConfigError(
            f"Cannot compile the model {spec.modelname!r}: {one_line(error)}. Check its MJCF or URDF."
        ) from None


@contextlib.contextmanager
def rebuilding(stored: Callable[[], mujoco.MjModel] | None, named: Collection[str] | None = ()) -> Iterator[None]:
    """Around building a run's scene with other settings, so that `build` can take data from the run's own model.

    `named` are the settings that the user gave. With None, no setting comes from a run.
    """
    tokens = _stored.set(stored and functools.cache(stored)), _named.set(named)
    try:
        yield
    finally:
        _stored.reset(tokens[0])
        _named.reset(tokens[1])


def is_inherited(setting: str) -> bool:
    """For `build`: the settings come from a run, and the user has not given this one again."""
    named = _named.get()
    return named is not None and setting not in named


def stored_model() -> mujoco.MjModel | None:
    """For `build`: the model of the run that is being rebuilt, if any."""
    return (load := _stored.get()) and load()


def build_scene(task: Task, cfg: EnvCfg, model: mujoco.MjModel | None = None) -> Scene:
    """It fills in the task's inferred settings. With a `model`, they must be there already, and `build` is skipped."""
    with inferring(task, cfg, afresh=model is None):
        return _build(task, cfg) if model is None else Scene(model, _with_task_values(cfg, task))


def _build(task: Task, cfg: EnvCfg) -> Scene:
    task.rng = np.random.default_rng(cfg.seed)  # the same on every rank, as a run stores one model
    attributes = dict(vars(task))
    try:
        spec = task.build()
        if not isinstance(spec, mujoco.MjSpec):
            raise ConfigError(f"{type(task).__name__}.build() must return a mujoco.MjSpec, not {type(spec).__name__}.")
        cfg = _with_task_values(cfg, task)
        prepare_spec(spec, cfg.randomize or ())
        model = compile_model(spec)
        if prepare_delays(spec, model, cfg.randomize or (), cfg.sim_dt or model.opt.timestep, stored_model):
            model = compile_model(spec)
        assigned = {name for name, value in vars(task).items() if value is not attributes.get(name)}
        return Scene(model, cfg, spec, bool(assigned - {*setting_names(type(task)), RECORD}))
    except UnilabError:
        raise
    except UnicodeError as error:
        raise ConfigError(f"The model of {type(task).__name__} is not UTF-8 ({error}). Save its MJCF so.") from error
    except (ValueError, OSError) as error:  # MuJoCo's parser raises ValueError
        raise ConfigError(
            f"Cannot load the model of {type(task).__name__}: {one_line(error)}. Check its MJCF file."
        ) from error


def _with_task_values(cfg: EnvCfg, task: Task) -> EnvCfg:
    """A copy of `cfg` in which the task's settings stand in for None."""
    values = {name: getattr(task, name) for name in FROM_TASK if getattr(cfg, name) is None}
    return dataclasses.replace(cfg, **validated(EnvCfg, values, "task."))


def silence_mujoco() -> None:
    """Stop MuJoCo from printing a line per env and leaving MUJOCO_LOG.TXT behind. The env reports those faults."""
    config = mujoco.MjLogConfig.get()
    config.logto_file = config.logto_console = False
    config.set()
