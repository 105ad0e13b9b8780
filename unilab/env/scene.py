"""From a task and an `EnvCfg` to a compiled model and its settings, and from there to bytes and back."""

import dataclasses
import functools
import gzip
import logging
import tempfile
from collections.abc import Callable
from pathlib import Path

import mujoco
import numpy as np

from unilab.env.config import FROM_TASK, EnvCfg
from unilab.env.randomization import prepare_spec
from unilab.env.task import Task
from unilab.errors import ConfigError, UnilabError
from unilab.settings import validated

log = logging.getLogger(__name__)


@dataclasses.dataclass
class Scene:
    model: mujoco.MjModel
    spec: mujoco.MjSpec | Path | None = None
    """What it was compiled from: for a saved run, its model.mjz."""
    task_depends_on_build: bool = False
    """`build` left attributes on the task that are not settings, so a saved model cannot stand in for calling it."""

    @functools.cached_property
    def files(self) -> dict[str, bytes]:
        """What `load_model` reads: the compiled model, and its MJCF with assets for other versions of MuJoCo."""
        files = {"model.mjb.gz": gzip.compress(model_bytes(self.model), compresslevel=1)}
        try:
            with tempfile.TemporaryDirectory() as folder:
                path = self.spec if isinstance(self.spec, Path) else Path(folder, "model.mjz")
                if isinstance(self.spec, mujoco.MjSpec):
                    self.spec.encode(str(path), self.model)
                return files | {"model.mjz": path.read_bytes()}
        except (ValueError, FileNotFoundError, mujoco.FatalError) as error:
            log.warning("This model will load on MuJoCo %s only: it has no MJCF (%s).", mujoco.__version__, error)
            return files


def model_bytes(model: mujoco.MjModel) -> bytes:
    compiled = np.empty(mujoco.mj_sizeModel(model), np.uint8)
    mujoco.mj_saveModel(model, buffer=compiled)
    return compiled.tobytes()


def load_model(read: Callable[[str], bytes], saved_by: str) -> mujoco.MjModel:
    """From a scene's `files`. Only the version of MuJoCo that they were `saved_by` can read the compiled one."""
    if saved_by == mujoco.__version__:
        return mujoco.MjModel.from_binary_path("model.mjb", {"model.mjb": gzip.decompress(read("model.mjb.gz"))})
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model.mjz")).write_bytes(read("model.mjz"))
        return mujoco.MjSpec.from_file(str(path)).compile()


def compile_model(spec: mujoco.MjSpec) -> mujoco.MjModel:
    try:
        return spec.compile()
    except ValueError as error:
        reason = " ".join(str(error).split())
        raise ConfigError(f"Cannot compile the model {spec.modelname!r}: {reason}. Check its MJCF file.") from None


def build_scene(task: Task, cfg: EnvCfg) -> Scene:
    task.rng = np.random.default_rng(cfg.seed)  # the same on every rank, as a run stores one model
    attributes = dict(vars(task))
    try:
        spec = task.build()
        if not isinstance(spec, mujoco.MjSpec):
            raise ConfigError(f"{type(task).__name__}.build() must return a mujoco.MjSpec, not {type(spec).__name__}.")
        prepare_spec(spec, with_task_defaults(cfg, task).randomize or ())
        assigned = {name for name, value in vars(task).items() if value is not attributes.get(name)}
        return Scene(compile_model(spec), spec, bool(assigned - task.__dataclass_fields__.keys()))
    except UnilabError:
        raise
    except UnicodeError as error:
        raise ConfigError(f"The model of {type(task).__name__} is not UTF-8 ({error}). Save its MJCF so.") from error
    except (ValueError, OSError) as error:  # MuJoCo's parser raises ValueError
        reason = " ".join(str(error).split())
        raise ConfigError(f"Cannot load the model of {type(task).__name__}: {reason}. Check its MJCF file.") from error


def with_task_defaults(cfg: EnvCfg, task: Task) -> EnvCfg:
    """A copy of `cfg` in which the task's settings stand in for None."""
    defaults = {name: getattr(task, name) for name in FROM_TASK if getattr(cfg, name) is None}
    return dataclasses.replace(cfg, **validated(EnvCfg, defaults, "task."))


def apply_time_step(model: mujoco.MjModel, cfg: EnvCfg) -> None:
    """Make the model and `cfg` agree on the time step."""
    if cfg.sim_dt is None:
        cfg.sim_dt = float(model.opt.timestep)
    elif cfg.sim_dt != model.opt.timestep:
        log.info("sim_dt=%g replaces the model's timestep of %g s.", cfg.sim_dt, model.opt.timestep)
        model.opt.timestep = cfg.sim_dt


def silence_mujoco() -> None:
    """Stop MuJoCo from printing a line per env and leaving MUJOCO_LOG.TXT behind. The env reports those faults."""
    config = mujoco.MjLogConfig.get()
    config.logto_file = config.logto_console = False
    config.set()
