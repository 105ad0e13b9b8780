"""A trained policy, and `unilab.load`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from unilab.config.resolver import env_cfg
from unilab.config.task_registry import TaskChoice
from unilab.env.saved_state import EnvState
from unilab.env.task import Task
from unilab.env.torch_env import TorchEnv
from unilab.learning.learner import Learner
from unilab.learning.networks.builtin import Memory
from unilab.learning.networks.models import Actor
from unilab.learning.networks.policies import load_actor
from unilab.learning.runs.checkpoint import Checkpoint, RunPath, open_checkpoint
from unilab.learning.runs.learner_code import stored_learner
from unilab.learning.runs.restore import continue_curriculum, naming_a_mismatch, require_same_inputs, restore_env
from unilab.learning.runs.saved_settings import with_changes
from unilab.learning.runs.task_code import replacement_task, stored_task
from unilab.learning.runs.trust import trusting

# These describe the machine that trained the run, which may not be this one.
_MACHINE_SETTINGS = ("backend", "device", "graphs", "compile", "num_threads", "dump_dir")


class Policy:
    """Deterministic: the mean of the trained distribution. A recurrent one keeps its memory from call to call.

    Attributes:
        iteration: How many iterations it was trained for.
    """

    def __init__(self, actor: Actor, iteration: int) -> None:
        self._actor, self.iteration = actor, iteration
        self._memory: Memory = ()

    @torch.no_grad()
    def __call__(self, obs: Mapping[str, Tensor]) -> Tensor:
        """The action, (num_envs, num_actions), for observations as the env returns them."""
        like = obs[self._actor.groups[0]]
        memory = self._memory or tuple(like.new_zeros(len(like), size) for size in self._actor.memory_sizes.values())
        action, self._memory = self._actor.step(obs, memory)
        return action

    def reset(self, mask: Tensor | None = None) -> None:
        """Forget the episodes of the envs in `mask`, or of all. Call it with `terminated | truncated`."""
        if mask is None:
            self._memory = ()
        else:
            self._memory = tuple(x.masked_fill(mask.to(x.device, torch.bool)[:, None], 0.0) for x in self._memory)


def load(
    run: RunPath,
    task_options: Mapping[str, Any] | None = None,
    *,
    task: str | type[Task] | Task | None = None,
    trust_code: bool = False,
    **cfg: Any,
) -> tuple[TorchEnv, Policy]:
    """The env and the policy of a run, or of one checkpoint. Keywords replace its `EnvCfg` fields.

    The backend is chosen afresh for this machine, and any curriculum continues from the checkpoint's stage. `task` is
    for a run that could not store its task's code. Code that another user stored runs only with `trust_code`.
    """
    env_cfg(cfg)  # before anything slow
    checkpoint = open_checkpoint(run)
    with trusting(trust_code):
        env, actor = load_parts(checkpoint, task_options, task, cfg)
    return env, Policy(actor, checkpoint.iteration)


def load_parts(
    checkpoint: Checkpoint,
    task_options: Mapping[str, Any] | None,
    task: TaskChoice | None,
    cfg: Mapping[str, Any],
    stage: EnvState | None = None,
) -> tuple[TorchEnv, Actor]:
    learner = stored_learner(checkpoint)
    env = load_env(checkpoint, task_options, task, cfg, learner)
    continue_curriculum(checkpoint, env, stage=stage)
    return env, _actor(checkpoint, learner, env)


def policy_for(env: TorchEnv, checkpoint: Checkpoint) -> Policy:
    """Of another checkpoint of the run that `env` was loaded from."""
    require_same_inputs(checkpoint, env, learner := stored_learner(checkpoint), ["actor"])
    return Policy(_actor(checkpoint, learner, env), checkpoint.iteration)


def _actor(checkpoint: Checkpoint, learner: Learner, env: TorchEnv) -> Actor:
    with naming_a_mismatch(checkpoint):
        return load_actor(env.layout, learner, checkpoint.learner["actor_state_dict"], env.device)


def load_env(
    checkpoint: Checkpoint,
    task_options: Mapping[str, Any] | None,
    task: TaskChoice | None,
    cfg: Mapping[str, Any],
    learner: Learner | None = None,
) -> TorchEnv:
    """With its `learner`, one whose observations are not those of the policy is refused."""
    source, usual = stored_task(checkpoint) if task is None else replacement_task(checkpoint, task), env_cfg({})
    this_machine = {"env": {key: getattr(usual, key) for key in _MACHINE_SETTINGS}}
    saved = with_changes(checkpoint, source, this_machine, {"task": task_options or {}, "env": cfg}, rereads=True)
    return restore_env(checkpoint, saved, env_cfg(saved.settings["env"]), learner)
