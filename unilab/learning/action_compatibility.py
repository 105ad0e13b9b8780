"""A trained policy is of use in another task only if its actions mean the same there."""

import logging
import math
from typing import Any

import numpy as np

from unilab.common.quiet import quiet_log
from unilab.config.configurable import plain_settings
from unilab.env.torch_env import TorchEnv
from unilab.errors import ConfigError
from unilab.learning.action_metadata import action_targets, actuator_targets, controls_for
from unilab.learning.policy import load_env
from unilab.learning.runs.checkpoint import Checkpoint

log = logging.getLogger(__name__)


def require_same_actions(checkpoint: Checkpoint, env: TorchEnv, are_copied: bool = False) -> None:
    """Their number, names and order must agree and, if they `are_copied` as a teacher's are, so must their meaning."""
    try:
        with quiet_log("unilab"), load_env(checkpoint, None, None, {"num_envs": 8, "backend": "cpu"}) as trained:
            before, old_rest = action_targets(trained), _rest(trained)
    except ConfigError:  # its task's code is not at hand or not trusted, but its model and its settings are
        before, old_rest = None, None
    now, count = action_targets(env), checkpoint.layout["num_actions"]
    models = actuator_targets(checkpoint.model()), actuator_targets(env.sim.model)
    old_names, names = (before[0], now[0]) if before and now else models
    if count != env.num_actions or old_names != names:
        raise ConfigError(
            f"The policy in {checkpoint.path} has {count} actions, for {old_names}, and this task has "
            f"{env.num_actions}, for {names}. Give the task the same actions in the same order, or train from scratch."
        )
    old, new = checkpoint.config["task"], plain_settings(env.task)
    meanings = {f"task.{x}": (old[x], new[x]) for x in ("pose", "action_scale", "joint_speed") if x in old and x in new}
    if before and now:
        meanings["the scales"] = before[1], now[1]
    if old_rest and (rest := _rest(env)) and len(rest) == len(old_rest):
        meanings["for an action of zero the controls"] = old_rest, rest
    for what, (was, value) in [x for x in meanings.items() if not _is_close(*x[1])][:1]:
        difference = f"The actions of {checkpoint.path} had {what} {was}, and here they have {value}."
        if are_copied:
            raise ConfigError(f"{difference} A student would command other targets. Give it the teacher's.")
        log.warning("%s The policy has to learn what they mean now.", difference)
    if not math.isclose(env.dt, dt := checkpoint.layout["dt"]):
        log.warning("The policy in %s acted every %g s, and now acts every %g s.", checkpoint.path, dt, env.dt)


def _rest(env: TorchEnv) -> list[float] | None:
    """What `act` gives for an action of zero, unless that depends on an env's state. The env stays as it was."""
    controls = controls_for(env, np.zeros(env.num_actions)).flatten(1)
    return controls[0].round(decimals=4).tolist() if controls.allclose(controls[:1]) else None


def _is_close(first: Any, second: Any) -> bool:
    if isinstance(first, dict) and isinstance(second, dict):
        return all(_is_close(x, second[key]) for key, x in first.items() if key in second)
    try:
        return bool(np.allclose(first, second, rtol=1e-3, atol=2e-4))
    except (TypeError, ValueError):  # they are given in different forms
        return True
