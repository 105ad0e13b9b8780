"""A trained policy and its env, from a run folder."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from unilab.backends.registry import check_backend_name
from unilab.env.config import EnvCfg
from unilab.env.torch_env import TorchEnv
from unilab.errors import ConfigError
from unilab.learning.algos.registry import load_actor
from unilab.learning.config import algo_cfg
from unilab.learning.restore import restore_env
from unilab.learning.run import open_checkpoint
from unilab.settings import validated
from unilab.tasks.registry import create_task, find_task, merged

# These describe the machine that trained the run, which may not be this one.
_OF_THE_MACHINE = ("backend", "device", "graphs", "compile", "num_threads", "dump_dir")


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


class WithMemory(torch.nn.Module):
    """Holds a trained actor's memory from one call to the next."""

    def __init__(self, actor: Any) -> None:
        super().__init__()
        self.actor = actor
        self._memory: tuple[Tensor, ...] = ()

    def forward(self, obs: Mapping[str, Tensor]) -> Tensor:
        like = obs["policy"]
        memory = self._memory or tuple(like.new_zeros(len(like), size) for size in self.actor.memory_sizes.values())
        action: Tensor
        action, self._memory = self.actor(obs, memory)
        return action

    def reset(self, mask: Tensor | None) -> None:
        if mask is None:
            self._memory = ()
        else:
            self._memory = tuple(x.masked_fill(mask.to(x.device, torch.bool)[:, None], 0.0) for x in self._memory)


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
    task_options = task_options or {}
    task_class = find_task(saved.config["task_class"], saved.folder / "task.py")
    task = create_task(task_class, merged(saved.config["task"], task_options))
    # The saved EnvCfg is resolved, so it would otherwise hide a new task.decimation and the like.
    kept = {key: value for key, value in saved.config["env"].items() if key not in (*_OF_THE_MACHINE, *task_options)}
    env = restore_env(saved, task, EnvCfg(**(validated(EnvCfg, kept, "env.") | cfg)))
    try:
        actor = load_actor(env, algo_cfg(saved.config["algo"]), checkpoint["learner"])
    except (RuntimeError, KeyError):
        raise ConfigError(f"The checkpoint in {run} does not fit its config.yaml. Use one from the same run.") from None
    return env, Policy(WithMemory(actor), checkpoint["iteration"])
