"""A trained policy and its env, from a run folder."""

import logging
import math
import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from unilab.backends.registry import check_backend_name
from unilab.env.config import EnvCfg
from unilab.env.task import Task
from unilab.env.torch_env import TorchEnv
from unilab.errors import ConfigError
from unilab.learning.config import PpoCfg
from unilab.learning.run import Run, open_checkpoint
from unilab.settings import validated
from unilab.tasks.registry import create_task, find_task, merged

log = logging.getLogger(__name__)

# These describe the machine that trained the run, which may not be this one.
_OF_THE_MACHINE = ("backend", "device", "graphs", "num_threads")


class Policy:
    """Deterministic: the mean of the trained distribution.

    Attributes:
        iteration: How many iterations it was trained for.
    """

    def __init__(self, actor: torch.nn.Module, iteration: int) -> None:
        self._actor, self.iteration = actor, iteration

    @torch.no_grad()
    def __call__(self, obs: Mapping[str, Tensor]) -> Tensor:
        """The action, (num_envs, num_actions), for observations as the env returns them."""
        action: Tensor = self._actor(obs)
        return action

    def reset(self, mask: Tensor | None = None) -> None:
        """Forget the episodes of the envs in `mask`, or of all. Call it with `terminated | truncated`."""
        self._actor.reset(mask)  # type: ignore[operator]


def load(
    run: str | os.PathLike[str], task_options: Mapping[str, Any] | None = None, **cfg: Any
) -> tuple[TorchEnv, Policy]:
    """The env and the policy of a run folder, or of one checkpoint in it. Keywords replace its `EnvCfg` fields.

    The backend is chosen afresh for this machine. A run of a task that was given as a file imports its copy of that
    file, so load only such runs as you trust.
    """
    cfg = validated(EnvCfg, cfg, "env.")
    check_backend_name(cfg.get("backend", "auto"))
    saved, checkpoint = open_checkpoint(run)
    env = _restore_env(saved, task_options or {}, cfg)
    from unilab.learning.rsl_adapter import load_actor

    algo = PpoCfg(**validated(PpoCfg, saved.config["algo"], "algo."))
    try:
        actor = load_actor(env, algo, checkpoint["learner"])
    except (RuntimeError, KeyError):
        raise ConfigError(f"The checkpoint in {run} does not fit its config.yaml. Use one from the same run.") from None
    return env, Policy(actor, checkpoint["iteration"])


def _restore_env(run: Run, task_options: Mapping[str, Any], changes: dict[str, Any]) -> TorchEnv:
    config = run.config
    task = create_task(find_task(config["task_class"], run.folder / "task.py"), merged(config["task"], task_options))
    # The saved EnvCfg is resolved, so it would otherwise hide a new task.decimation and the like.
    kept = {key: value for key, value in config["env"].items() if key not in (*_OF_THE_MACHINE, *task_options)}
    cfg = EnvCfg(**(validated(EnvCfg, kept, "env.") | changes))
    # Any setting of the task's own might shape the scene, so changing one builds it again, from the original files.
    own_settings = task_options.keys() - Task.__dataclass_fields__.keys()
    rebuild = run.record["needs_build"] or own_settings or changes.get("randomize") or task_options.get("randomize")
    env = TorchEnv(task, cfg, model=None if rebuild else run.load_model())

    trained = run.record["observations"]["policy"], config["env"]["obs_history"], run.record["num_actions"]
    now = env._program.observations.layout["policy"], cfg.obs_history, env.num_actions
    if (list(trained[0]), *trained) != (list(now[0]), *now):
        raise ConfigError(
            f"The policy in {run.folder} was trained with (observation terms, obs_history, actions) = {trained}, "
            f"but this env has {now}. Drop the settings that change them."
        )
    if not math.isclose(env.dt, run.record["dt"]):
        log.warning("This policy was trained to act every %g s, and now acts every %g s.", run.record["dt"], env.dt)
    return env
