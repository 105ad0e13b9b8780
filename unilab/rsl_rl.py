"""A `TorchEnv` behind rsl_rl's interface, for its own runners and for code that was written against them."""

from importlib.util import find_spec
from typing import Any, Self

import torch
from torch import Tensor

from unilab.common.torch_internals import write_count
from unilab.env.torch_env import TorchEnv, require_one_agent, stepper_of
from unilab.errors import missing_extra

if not find_spec("rsl_rl"):
    raise ModuleNotFoundError(missing_extra("unilab.rsl_rl", "rsl-rl-lib", "rsl-rl"), name="rsl_rl")

import rsl_rl.env
from tensordict import TensorDict

__all__ = ["VecEnv"]


class VecEnv(rsl_rl.env.VecEnv):
    """The task's observation groups keep their names. A step makes no host read.

    `extras` has `time_outs`, `final_obs` and a `log` of the task's metrics.
    """

    def __init__(self, env: TorchEnv) -> None:
        require_one_agent(env, "unilab.rsl_rl")
        self._stepper = stepper_of(env)
        self.env, self.cfg, self.device, self.step_dt = env, env.cfg, env.device, env.dt
        self.num_envs, self.num_actions = env.num_envs, env.num_actions
        self.max_episode_length = self._stepper.segments.max_steps
        with torch.inference_mode(False):
            self._lengths = torch.zeros(env.num_envs, dtype=torch.int64, device=env.device)
        self._count_steps()

    @property
    def unwrapped(self) -> Self:
        return self

    @property
    def episode_length_buf(self) -> Tensor:
        """The steps that count towards each time limit. Changing it moves the limits, and not the task's clock."""
        return self._lengths

    @episode_length_buf.setter
    def episode_length_buf(self, steps: Tensor) -> None:
        self._lengths.copy_(steps)

    def get_observations(self) -> TensorDict:
        return self._batch(self.env.get_observations())

    def reset(self) -> tuple[TensorDict, dict[str, Any]]:
        obs, _ = self.env.reset()
        self._count_steps()
        return self._batch(obs), {}

    def step(self, actions: Tensor) -> tuple[TensorDict, Tensor, Tensor, dict[str, Any]]:
        if write_count(self._lengths) != self._own_writes:
            self._stepper.segments.time_limit_offset.copy_(
                self._lengths.to(self.env.sim.device) - self.env.sim.episode_step
            )
        obs, reward, terminated, truncated, info = self.env.step(actions)
        self._count_steps()
        log = {f"metric/{name}": value.float().mean() for name, value in info["metrics"].items()}
        extras = {"time_outs": truncated, "final_obs": self._batch(info["final_obs"]), "log": log}
        return self._batch(obs), reward, (terminated | truncated).long(), extras

    def close(self) -> None:
        self.env.close()

    def _count_steps(self) -> None:
        self._own_writes = write_count(
            self._lengths.copy_(self.env.sim.episode_step + self._stepper.segments.time_limit_offset)
        )

    def _batch(self, obs: dict[str, Tensor]) -> TensorDict:
        return TensorDict(obs, batch_size=[self.num_envs])
