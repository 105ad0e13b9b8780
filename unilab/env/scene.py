"""From a task and an `EnvCfg` to a compiled model and the settings that it will run with."""

import dataclasses
import logging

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
    spec: mujoco.MjSpec | None = None
    task_depends_on_build: bool = False
    """`build` left attributes on the task that are not settings, so a saved model cannot stand in for calling it."""


def build_scene(task: Task, cfg: EnvCfg) -> Scene:
    task.rng = np.random.default_rng(cfg.seed)  # the same on every rank, as a run stores one model
    attributes = dict(vars(task))
    try:
        spec = task.build()
        if not isinstance(spec, mujoco.MjSpec):
            raise ConfigError(f"{type(task).__name__}.build() must return a mujoco.MjSpec, not {type(spec).__name__}.")
        prepare_spec(spec, with_task_defaults(cfg, task).randomize or ())
        assigned = {name for name, value in vars(task).items() if value is not attributes.get(name)}
        return Scene(spec.compile(), spec, bool(assigned - task.__dataclass_fields__.keys()))
    except UnilabError:
        raise
    except (ValueError, OSError) as error:  # MuJoCo's parser and compiler raise ValueError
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
