"""A trained policy is of use in another task only if its actions mean the same there."""

import logging
import math

import numpy as np

from unilab.common.quiet import quiet_log
from unilab.env.torch_env import TorchEnv
from unilab.errors import ConfigError
from unilab.learning.action_metadata import action_targets, actuator_targets
from unilab.learning.policy import load_env
from unilab.learning.runs.checkpoint import Checkpoint

log = logging.getLogger(__name__)


def require_same_actions(checkpoint: Checkpoint, env: TorchEnv) -> None:
    """Their number, names and order must agree. Another scale or control rate gives a warning."""
    try:
        with quiet_log("unilab"), load_env(checkpoint, None, None, {"num_envs": 1, "backend": "cpu"}) as trained:
            before = action_targets(trained)
    except ConfigError:  # its task's code is not at hand, but its model is
        before = None
    now, count = action_targets(env), checkpoint.layout["num_actions"]
    models = actuator_targets(checkpoint.model()), actuator_targets(env.sim.model)
    old_names, names = (before[0], now[0]) if before and now else models
    if count != env.num_actions or old_names != names:
        raise ConfigError(
            f"The policy in {checkpoint.path} has {count} actions, for {old_names}, and this task has "
            f"{env.num_actions}, for {names}. Give the task the same actions in the same order, or train from scratch."
        )
    if before and now and not np.allclose(before[1], now[1], rtol=1e-3):
        log.warning("The actions of %s had the scales %s, and now have %s.", checkpoint.path, before[1], now[1])
    if not math.isclose(env.dt, dt := checkpoint.layout["dt"]):
        log.warning("The policy in %s acted every %g s, and now acts every %g s.", checkpoint.path, dt, env.dt)
