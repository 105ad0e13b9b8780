"""From a checkpoint back to its env and, for a resume, to all that its next iteration depends on."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Collection, Iterator, Sequence
from typing import TypeVar

import mujoco
from torch import Tensor

from unilab.backends.registry import choose_backend
from unilab.common.global_seeds import generator_states, own_draws, set_generator_states
from unilab.common.torch_internals import tree_map_only
from unilab.config.env import EnvCfg
from unilab.config.training import TrainCfg
from unilab.config.validation import plain
from unilab.env.layout import PlainLayout, to_plain
from unilab.env.randomization.checks import trained_with
from unilab.env.saved_state import EnvState, load_curriculum, load_state, save_state
from unilab.env.scene import rebuilding
from unilab.env.task import Task
from unilab.env.torch_env import TorchEnv, stepper_of
from unilab.errors import ConfigError, one_line
from unilab.learning.driver import Driver
from unilab.learning.learner import Learner
from unilab.learning.runs.checkpoint import Checkpoint, RankState
from unilab.learning.runs.saved_settings import SavedTask

log = logging.getLogger(__name__)

T = TypeVar("T")

# A change in any of these makes other episodes, which a saved state cannot continue.
_EPISODE_SETTINGS = ("backend", "num_envs", "seed", "sim_dt", "decimation", "randomize", "action_delay")


def repeatable_env(task: Task, cfg: EnvCfg, seed: int, model: mujoco.MjModel | None = None) -> TorchEnv:
    """What the task draws from a global generator as it is set up, such as random features, follows from `seed`."""
    backend, device = choose_backend(cfg.backend, cfg.device)
    with own_draws(device, seed):
        return TorchEnv(task, dataclasses.replace(cfg, backend=backend, device=str(device)), model=model)


def restore_env(
    checkpoint: Checkpoint, saved: SavedTask, cfg: EnvCfg, learner: Learner | None, roles: Sequence[str] = ("actor",)
) -> TorchEnv:
    """An env that the `learner`'s networks fit, on the stored model unless a changed setting might shape the scene."""
    rebuild = checkpoint.run["needs_build"] or saved.changes_scene
    with (
        rebuilding(None if saved.is_edited else checkpoint.model, saved.named),
        trained_with(checkpoint.config["env"]["randomize"]),
    ):
        env = repeatable_env(saved.task, cfg, checkpoint.setup_seed, None if rebuild else checkpoint.model())
    stepper_of(env).attribute_state.learned.keeps_untrained = saved.changes_scene
    scene = stepper_of(env).scene
    scene.spec = scene.spec or checkpoint.files.get("model.mjz")
    if learner:
        require_same_inputs(checkpoint, env, learner, roles)
    if not math.isclose(env.dt, dt := checkpoint.layout["dt"]):
        log.warning("This policy was trained to act every %g s, and now acts every %g s.", dt, env.dt)
    return env


def require_same_inputs(checkpoint: Checkpoint, env: TorchEnv, learner: Learner, roles: Sequence[str]) -> None:
    for role in roles:
        trained, now = (_as_seen_by(role, x, learner) for x in (checkpoint.layout, to_plain(env.layout)))
        if trained != now:
            raise ConfigError(
                f"The {role} in {checkpoint.path} was trained with {trained}, but this env has {now}. "
                "Undo the settings or edits that change them, or start a new run."
            )


def _as_seen_by(role: str, layout: PlainLayout, learner: Learner) -> str:
    agents = layout.get("agents", {})
    groups = learner.inputs(role, layout["shapes"], list(agents))
    terms = [
        f"{group} observations {layout['observations'][group]} of shape {layout['shapes'][group]}" for group in groups
    ]
    return f"{', '.join(terms)} and {layout['num_actions']} actions" + (f" for the agents {agents}" if agents else "")


def continue_curriculum(checkpoint: Checkpoint, env: TorchEnv, rank: int = 0, stage: EnvState | None = None) -> None:
    """Start new episodes at the stage that training had reached, or at another."""
    names = load_curriculum(stepper_of(env), checkpoint.ranks[rank % len(checkpoint.ranks)]["env"], stage)
    others = [name for name in names if name != "env/total_steps"]
    if others or (names and stepper_of(env).context.reads_total_steps):
        reached = ", ".join([f"sim.total_steps={int(env.sim.total_steps)}", *others])
        log.info("The curriculum continues from the checkpoint's stage: %s.", reached)


def rank_state(driver: Driver) -> RankState:
    env = save_state(stepper_of(driver.env))
    return on_host(RankState(env=env, learner=driver.own_state(), generators=generator_states(driver.env.device)))


def on_host(state: T) -> T:
    copy: T = tree_map_only(Tensor, Tensor.cpu, state)
    return copy


def resume(checkpoint: Checkpoint, saved: SavedTask, cfg: TrainCfg, driver: Driver, named: Collection[str]) -> None:
    """Load the checkpoint, and then apply the run's settings. `named` has those of the algorithm that the user gave."""
    env, ranks, settings = driver.env, driver.ranks, plain(driver.env.cfg, "env")
    own = checkpoint.ranks[ranks.rank % len(checkpoint.ranks)]
    changes = [f"env.{key}" for key in _EPISODE_SETTINGS if settings[key] != checkpoint.config["env"][key]]
    changes += saved.changes
    changes += ["the number of ranks"] if len(checkpoint.ranks) != ranks.size else []
    changes += ["the kind of device"] if own["generators"].keys() != {"cpu", env.device.type} else []
    afresh = f" The learner is restored, but episodes start afresh, as {', '.join(changes)} changed." if changes else ""
    log.info("Resuming %s from iteration %d.%s", cfg.resume, checkpoint.iteration, afresh)
    with naming_a_mismatch(checkpoint):
        driver.load(checkpoint.learner, own["learner"], not changes, keep_rates="learning_rate" not in named)
        if changes:
            continue_curriculum(checkpoint, env, ranks.rank)
            stepper_of(env).stagger_time_limits()
        else:
            load_state(stepper_of(env), own["env"])
            set_generator_states(own["generators"], env.device)


@contextlib.contextmanager
def naming_a_mismatch(checkpoint: Checkpoint) -> Iterator[None]:
    """Around loading its state."""
    try:
        yield
    except (RuntimeError, KeyError, ValueError) as error:
        cause = one_line(error)[:200]
        raise ConfigError(
            f"{checkpoint.path} does not fit its task or its learner ({cause}). Undo any edits, or name another "
            "checkpoint."
        ) from None
