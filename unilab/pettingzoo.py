"""A `TorchEnv` with several agents behind PettingZoo's parallel interface, for other multi-agent learners."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from unilab.env.torch_env import TorchEnv, stepper_of
from unilab.errors import ConfigError, missing_extra

if not find_spec("pettingzoo"):
    raise ModuleNotFoundError(missing_extra("unilab.pettingzoo", "pettingzoo", "pettingzoo"), name="pettingzoo")

import pettingzoo

__all__ = ["ParallelEnv"]

_Arrays = dict[str, np.ndarray]


class ParallelEnv(pettingzoo.ParallelEnv):
    """An env with `num_envs=1`, in NumPy. When an episode ends, `agents` is empty until the next `reset`."""

    metadata = {"name": "unilab", "render_modes": []}
    render_mode = None

    def __init__(self, env: TorchEnv) -> None:
        if not stepper_of(env).context.agents:
            raise ConfigError(f"{type(env.task).__name__} adds no agents. For one, use unilab.gymnasium.Env.")
        if env.num_envs != 1:
            raise ConfigError(f"unilab.pettingzoo.ParallelEnv needs num_envs=1, not {env.num_envs}. Build it so.")
        self.env, layout, limit = env, env.layout, env.action_limit
        self.possible_agents, self.agents = list(layout.agents), list(layout.agents)
        self.observation_spaces = {x: Box(-np.inf, np.inf, layout.shapes[x], np.float32) for x in layout.agents}
        self.action_spaces = {x: Box(-limit, limit, (len(own),), np.float32) for x, own in layout.agents.items()}
        self._obs = env.get_observations()
        self.state_space = Box(-np.inf, np.inf, self.state().shape, np.float32)

    def observation_space(self, agent: str) -> Box:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> Box:
        return self.action_spaces[agent]

    def state(self) -> np.ndarray:
        """The group "critic", or else all the agents' groups side by side."""
        groups = ["critic"] if "critic" in self._obs else self.possible_agents
        return torch.cat([self._obs[group][0] for group in groups]).cpu().numpy()

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[_Arrays, dict[str, Any]]:
        self.agents = list(self.possible_agents)
        return self._observed(self.env.reset(seed)[0]), {agent: {} for agent in self.agents}

    def step(
        self, actions: Mapping[str, Any]
    ) -> tuple[_Arrays, dict[str, float], dict[str, bool], dict[str, bool], dict[str, Any]]:
        obs, reward, terminated, truncated, extra = self.env.step(self._joint_action(actions))
        agents, has_ended = self.agents, bool(terminated | truncated)
        self.agents = [] if has_ended else agents
        info = {name: value.item() for name, value in (extra["metrics"] | {"diverged": extra["diverged"]}).items()}
        return (
            self._observed(extra["final_obs"] if has_ended else obs),
            dict(zip(agents, reward[0].tolist(), strict=True)),
            dict.fromkeys(agents, bool(terminated)),
            dict.fromkeys(agents, bool(truncated)),
            {agent: dict(info) for agent in agents},
        )

    def close(self) -> None:
        self.env.close()

    def _observed(self, obs: dict[str, Tensor]) -> _Arrays:
        self._obs = obs
        return {agent: obs[agent][0].cpu().numpy().copy() for agent in self.possible_agents}

    def _joint_action(self, actions: Mapping[str, Any]) -> Tensor:
        if not self.agents:
            raise ConfigError("The episode has ended. Call reset() before the next step.")
        wanted = {agent: self.action_spaces[agent].shape for agent in self.agents}
        given = {agent: np.shape(x) for agent, x in actions.items()} if isinstance(actions, Mapping) else actions
        if not isinstance(given, dict) or given != wanted:
            raise ConfigError(f"step() takes a dict of actions with the shapes {wanted}, not {given!r}.")
        action = np.zeros((1, self.env.num_actions), np.float32)
        for agent, columns in self.env.layout.agents.items():
            action[0, columns] = actions[agent]
        return torch.as_tensor(action, device=self.env.device)
