"""A `TorchEnv` behind rsl_rl's interface, for its own runners and for code that was written against them."""

from typing import Any, Self

import rsl_rl.env
from tensordict import TensorDict
from torch import Tensor

from unilab.env.torch_env import TorchEnv, stepper_of

__all__ = ["VecEnv"]


class VecEnv(rsl_rl.env.VecEnv):
    """The task's observation groups keep their names. A step makes no host read.

    `extras` has `time_outs`, `final_obs` and a `log` of the task's metrics.
    """

    def __init__(self, env: TorchEnv) -> None:
        self._stepper = stepper_of(env)
        self.env, self.cfg, self.device, self.step_dt = env, env.cfg, env.device, env.dt
        self.num_envs, self.num_actions = env.num_envs, env.num_actions
        self.max_episode_length = self._stepper.segments.max_steps

    @property
    def unwrapped(self) -> Self:
        return self

    @property
    def episode_length_buf(self) -> Tensor:
        """The steps that count towards each time limit. Assigning to it moves the limits, and not the task's clock."""
        return (self.env.sim.episode_step + self._stepper.segments.head_start).to(self.device)

    @episode_length_buf.setter
    def episode_length_buf(self, steps: Tensor) -> None:
        self._stepper.segments.head_start.copy_(steps.to(self.env.sim.device) - self.env.sim.episode_step)

    def get_observations(self) -> TensorDict:
        return self._batch(self.env.get_observations())

    def reset(self) -> tuple[TensorDict, dict[str, Any]]:
        return self._batch(self.env.reset()[0]), {}

    def step(self, actions: Tensor) -> tuple[TensorDict, Tensor, Tensor, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(actions)
        log = {f"metric/{name}": value.float().mean() for name, value in info["metrics"].items()}
        extras = {"time_outs": truncated, "final_obs": self._batch(info["final_obs"]), "log": log}
        return self._batch(obs), reward, (terminated | truncated).long(), extras

    def close(self) -> None:
        self.env.close()

    def _batch(self, obs: dict[str, Tensor]) -> TensorDict:
        return TensorDict(obs, batch_size=[self.num_envs])
