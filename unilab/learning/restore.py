"""From a saved run back to its env and, for a resume, to all that its next iteration depends on."""

import dataclasses
import logging
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from unilab.env.config import EnvCfg
from unilab.env.scene import with_task_defaults
from unilab.env.task import Task
from unilab.env.torch_env import TorchEnv
from unilab.errors import ConfigError
from unilab.learning.config import FIXED_BY_WEIGHTS, TrainCfg
from unilab.learning.run import Run, observation_shapes, task_settings
from unilab.settings import plain

if TYPE_CHECKING:
    from unilab.learning.algos.learner import Learner

log = logging.getLogger(__name__)

# A change in any of these makes other episodes, which a saved state cannot continue.
_OF_THE_EPISODES = ("backend", "num_envs", "seed", "sim_dt", "decimation", "randomize", "action_delay")


def restore_env(run: Run, task: Task, cfg: EnvCfg) -> TorchEnv:
    """An env that the run's policy fits, on the run's own model unless a changed setting might shape the scene."""
    rebuild = run.record["needs_build"] or changes_scene(run, task, cfg)
    env = TorchEnv(task, cfg, model=None if rebuild else run.load_model())
    env._scene.spec = env._scene.spec or run.folder / "model.mjz"
    observations = env._program.observations
    trained = run.record["observations"]["policy"], run.record["shapes"], run.record["num_actions"]
    now = observations.layout["policy"], observation_shapes(env), env.num_actions
    if (list(trained[0]), *trained) != (list(now[0]), *now):
        raise ConfigError(
            f"The policy in {run.folder} was trained with (observation terms, shapes, actions) = {trained}, "
            f"but this env has {now}. Undo the settings or edits that change them, or start a new run."
        )
    if not math.isclose(env.dt, run.record["dt"]):
        log.warning("This policy was trained to act every %g s, and now acts every %g s.", run.record["dt"], env.dt)
    return env


def changes_scene(run: Run, task: Task, cfg: EnvCfg) -> bool:
    own_settings = _changed(run.config["task"], task_settings(task)) - Task.__dataclass_fields__.keys()
    randomize = plain(with_task_defaults(cfg, task).randomize, "env.randomize")
    return bool(own_settings or task._edited or (randomize and randomize != run.config["env"]["randomize"]))


def require_same_networks(run: Run, cfg: TrainCfg) -> None:
    saved, now = run.config["algo"], dataclasses.asdict(cfg.algo)
    for key in FIXED_BY_WEIGHTS:
        if saved.get(key) != now.get(key):
            raise ConfigError(
                f"{run.folder} was trained with algo.{key}={saved.get(key)}, which a resume cannot change to "
                f"{now.get(key)}. Drop that setting, or start a new run."
            )


def rank_state(learner: "Learner") -> dict[str, Any]:
    """This rank's entry in a checkpoint."""
    device = learner.env.device
    generators = {"cpu": torch.get_rng_state()}
    if device.type != "cpu":  # the env's own GPU, which need not be the current one
        generators[device.type] = torch.get_device_module(device).get_rng_state(device)
    return on_host({"env": learner.env.state_dict(), "learner": learner.own_state(), "generators": generators})


def on_host(state: dict[str, Any]) -> dict[str, Any]:
    copy: dict[str, Any] = tree_map_only(Tensor, Tensor.cpu, state)
    return copy


def resume(checkpoint: dict[str, Any], cfg: TrainCfg, learner: "Learner") -> None:
    """Load the checkpoint, and then apply the settings that differ from those that it was saved under."""
    env, ranks = learner.env, learner.ranks
    try:
        saved, settings = checkpoint["config"], plain(env.cfg, "env")
        changes = [f"env.{key}" for key in _OF_THE_EPISODES if settings[key] != saved["env"][key]]
        changes += [f"task.{key}" for key in _changed(saved["task"], task_settings(env.task)) - {"reward_weights"}]
        changes += ["the task's code or model"] * env.task._edited
        states = checkpoint["ranks"]
        own = states[ranks.rank % len(states)]
        changes += ["the number of ranks"] * (len(states) != ranks.size)
        changes += ["the kind of device"] * (own["generators"].keys() != {"cpu", env.device.type})
        learner.load(checkpoint["learner"], own["learner"], same_episodes=not changes)
        if changes:
            env._start_afresh_from(own["env"])
        else:
            env.load_state_dict(own["env"])
            torch.set_rng_state(own["generators"]["cpu"])
            if env.device.type != "cpu":
                torch.get_device_module(env.device).set_rng_state(own["generators"][env.device.type], env.device)
    except (RuntimeError, KeyError, ValueError) as error:
        raise ConfigError(
            f"The checkpoint at resume={cfg.resume} does not fit its run's config.yaml "
            f"({' '.join(str(error).split())[:200]}). Name one that this run wrote."
        ) from None

    env._program.set_weights(env.task.reward_weights, saved["task"]["reward_weights"])
    if cfg.algo.learning_rate != saved["algo"]["learning_rate"]:
        learner.set_learning_rate(cfg.algo.learning_rate)
    if changes:
        env._program.stagger_time_limits()
    afresh = f" The learner is restored, but episodes start afresh, as {', '.join(changes)} changed." * bool(changes)
    log.info("Resuming %s from iteration %d.%s", cfg.resume, checkpoint["iteration"], afresh)


def _changed(saved: Mapping[str, Any], now: Mapping[str, Any]) -> set[str]:
    return {key for key in saved if saved[key] != now.get(key)}
