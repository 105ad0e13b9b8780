"""A `TorchEnv` behind Gymnasium's interfaces, for other learners.

An observation is the "policy" group or, for a task with images, a dict of that and each image group.
"""

from typing import Any, Literal

import gymnasium
import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space
from torch import Tensor

from unilab.common.torch_internals import tree_map
from unilab.config.resolver import env_cfg
from unilab.env.layout import groups_seen_by
from unilab.env.torch_env import TorchEnv, require_one_agent
from unilab.errors import ConfigError

__all__ = ["Env", "VectorEnv"]


class VectorEnv(gymnasium.vector.VectorEnv):
    """All of an env's episodes, with same-step autoreset. Actions may be arrays of either kind.

    With `arrays="numpy"`, `info` is as Gymnasium's own vector envs give it. With "torch", results stay on the env's
    device and a step makes no host read: so `final_obs` is a whole batch, there in every step, of which `_final_obs`
    marks the rows that count.
    """

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}

    def __init__(self, env: TorchEnv, arrays: Literal["numpy", "torch"] = "numpy") -> None:
        require_one_agent(env, "unilab.gymnasium")
        if arrays not in ("numpy", "torch"):
            raise ConfigError(f'arrays={arrays!r} must be "numpy" or "torch".')
        self.env, self.num_envs, self._as_numpy = env, env.num_envs, arrays == "numpy"
        self.single_observation_space, self.single_action_space = _spaces(env)
        self.observation_space = batch_space(self.single_observation_space, env.num_envs)
        self.action_space = batch_space(self.single_action_space, env.num_envs)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """`options={"reset_mask": mask}` resets some envs. A list of seeds seeds the one generator of all envs."""
        if isinstance(seed, list | tuple | np.ndarray):
            if len(seed) != self.num_envs:
                raise ConfigError(
                    f"seed={seed} has {len(seed)} entries for {self.num_envs} envs. Give one each, or an int."
                )
            seeds = [env_cfg({"seed": x}, "").seed for x in seed if x is not None]
            seed = int(np.random.SeedSequence(seeds).generate_state(1)[0]) if seeds else None
        mask = (options or {}).get("reset_mask")
        obs, _ = self.env.reset(seed, None if mask is None else torch.as_tensor(mask))
        super().reset(seed=seed)
        return self._out(_seen(self.env, obs)), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        obs, reward, terminated, truncated, extra = self.env.step(_action(self.env, actions))
        results = _seen(self.env, obs), reward, terminated, truncated, _seen(self.env, extra["final_obs"])
        obs, reward, terminated, truncated, final, figures = self._out((*results, _figures(extra)))
        ended = terminated | truncated
        info = _masked(figures, ~ended)
        if self._as_numpy:
            if not ended.any():
                return obs, reward, terminated, truncated, info
            info = {} if ended.all() else info
            rows, final = final, np.full(self.num_envs, None, object)
            for index in np.flatnonzero(ended):
                final[index] = _row(rows, index)
        info |= _masked({"final_obs": final, "final_info": _masked(figures, ended)}, ended)
        return obs, reward, terminated, truncated, info

    def close_extras(self, **kwargs: Any) -> None:
        self.env.close()

    def _out(self, tensors: Any) -> Any:
        return _numpy(tensors) if self._as_numpy else tensors


class Env(gymnasium.Env):
    """An env with `num_envs=1`, in NumPy. As Gymnasium asks, call `reset` after an episode ends."""

    def __init__(self, env: TorchEnv) -> None:
        require_one_agent(env, "unilab.gymnasium")
        if env.num_envs != 1:
            raise ConfigError(f"unilab.gymnasium.Env needs num_envs=1, not {env.num_envs}. For more, use VectorEnv.")
        self.env = env
        self.observation_space, self.action_space = _spaces(env)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        obs, _ = self.env.reset(seed)
        return _row(_numpy(_seen(self.env, obs)), 0), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        _, reward, terminated, truncated, extra = self.env.step(_action(self.env, action)[None])
        obs = _row(_numpy(_seen(self.env, extra["final_obs"])), 0)
        if not (terminated or truncated):  # then it also shows what the task did after scoring, such as a push
            obs = _row(_numpy(_seen(self.env, self.env.get_observations())), 0)
        info = {name: value.item() for name, value in _figures(extra).items()}
        return obs, float(reward), bool(terminated), bool(truncated), info

    def close(self) -> None:
        self.env.close()


def _spaces(env: TorchEnv) -> tuple[gymnasium.Space[Any], gymnasium.Space[Any]]:
    seen = _seen(env, env.get_observations())
    boxes = tree_map(lambda obs: gymnasium.spaces.Box(-np.inf, np.inf, tuple(obs.shape[1:]), np.float32), seen)
    actions = gymnasium.spaces.Box(-env.action_limit, env.action_limit, (env.num_actions,), np.float32)
    return gymnasium.spaces.Dict(boxes) if isinstance(boxes, dict) else boxes, actions


def _seen(env: TorchEnv, obs: dict[str, Tensor]) -> Any:
    groups = groups_seen_by("actor", env.layout.shapes)
    return {group: obs[group] for group in groups} if len(groups) > 1 else obs["policy"]


def _figures(info: dict[str, Any]) -> dict[str, Tensor]:
    return {**info["metrics"], "diverged": info["diverged"]}


def _masked(values: dict[str, Any], mask: Any) -> dict[str, Any]:
    return values | {f"_{name}": mask for name in values}


def _action(env: TorchEnv, values: Any) -> Tensor:
    return torch.as_tensor(values, dtype=torch.float32, device=env.device)


def _numpy(tensors: Any) -> Any:
    return tree_map(lambda tensor: tensor.cpu().numpy(), tensors)


def _row(arrays: Any, index: Any) -> Any:
    return tree_map(lambda array: array[index], arrays)
