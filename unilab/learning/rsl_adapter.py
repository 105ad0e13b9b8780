"""The one place that knows rsl_rl: its view of a `TorchEnv`, and its config for ours."""

import contextlib
import io
from typing import Any

import torch
from rsl_rl.algorithms import PPO
from rsl_rl.env import VecEnv
from rsl_rl.models import MLPModel
from rsl_rl.runners import OnPolicyRunner
from tensordict import TensorDict
from torch import Tensor

from unilab.env.torch_env import TorchEnv
from unilab.errors import TrainingError
from unilab.learning.config import PpoCfg


class RslEnv(VecEnv):
    def __init__(self, env: TorchEnv) -> None:
        self._env = env
        self.num_envs, self.num_actions, self.device, self.cfg = env.num_envs, env.num_actions, env.device, env.cfg
        self.max_episode_length = env._program.max_steps

    @property
    def episode_length_buf(self) -> Tensor:
        return self._env.sim.episode_step + self._env._program.head_start

    @episode_length_buf.setter
    def episode_length_buf(self, steps: Tensor) -> None:
        """Brings the running episodes' time limits forward, so that envs do not all reset together for ever."""
        self._env._program.head_start.copy_(steps - self._env.sim.episode_step)

    def get_observations(self) -> TensorDict:
        return self._batch(self._env.get_observations())

    def step(self, actions: Tensor) -> tuple[TensorDict, Tensor, Tensor, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self._env.step(actions)
        extras = {"time_outs": truncated, "final_obs": self._batch(info["final_obs"])}
        return self._batch(obs), reward, terminated | truncated, extras

    def _batch(self, obs: dict[str, Tensor]) -> TensorDict:
        return TensorDict(obs, batch_size=[self.num_envs])


class Ppo(PPO):
    def __init__(self, *args: Any, reward_scale: float, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.reward_scale, self.updates = reward_scale, 0

    def process_env_step(self, obs: TensorDict, rewards: Tensor, dones: Tensor, extras: dict[str, Any]) -> Any:
        """Bootstraps a time-out from its final observation; rsl_rl would use the one from before the step."""
        future = self.gamma * self.critic(extras["final_obs"]).squeeze(-1)
        rewards = self.reward_scale * rewards + torch.where(extras["time_outs"], future, 0.0)
        return super().process_env_step(obs, rewards, dones, {})

    def update(self) -> Any:
        self.updates += 1
        try:
            return super().update()
        finally:  # bad weights also make the action sampler raise, with an error that explains nothing
            self._require_finite_weights()

    def _require_finite_weights(self) -> None:
        networks = {"actor": self.actor, "critic": self.critic}
        weights = {f"{role}.{key}": x for role, net in networks.items() for key, x in net.state_dict().items()}
        finite = torch.stack([x.isfinite().all() for x in weights.values()]).tolist()
        if bad := [name for name, ok in zip(weights, finite, strict=True) if not ok]:
            what = "The policy's noise scale (std)" if "std_param" in bad[0] else f"The learner's {bad[0]}"
            raise TrainingError(
                f"{what} became non-finite in iteration {self.updates}; the env's outputs were finite. "
                "Lower algo.learning_rate, or scale very large rewards and observations down."
            ) from None


def make_runner(env: TorchEnv, cfg: PpoCfg) -> OnPolicyRunner:
    """A runner that neither logs nor saves: the trainer does both."""
    algorithm = {
        "class_name": Ppo,
        "num_learning_epochs": cfg.epochs,
        "num_mini_batches": cfg.minibatches,
        "learning_rate": cfg.learning_rate,
        "schedule": "fixed" if cfg.desired_kl is None else "adaptive",
        "desired_kl": cfg.desired_kl,
        "reward_scale": cfg.reward_scale,
        "gamma": cfg.gamma,
        "lam": cfg.lam,
        "clip_param": cfg.clip,
        "entropy_coef": cfg.entropy_coef,
        "value_loss_coef": cfg.value_coef,
        "max_grad_norm": cfg.max_grad_norm,
        "use_clipped_value_loss": False,  # the clip is in units of return, so it would tie learning to reward scale
    }
    critic_group = "critic" if "critic" in env.get_observations() else "policy"
    runner_cfg = {
        "num_steps_per_env": cfg.steps_per_env,
        "obs_groups": {"actor": ["policy"], "critic": [critic_group]},
        "check_for_nan": False,  # the env's outputs are always finite, and its own report says more
        "algorithm": algorithm,
        "actor": {"class_name": MLPModel, **_actor(cfg)},
        "critic": {"class_name": MLPModel, **_network(cfg)},
    }
    with contextlib.redirect_stdout(io.StringIO()):  # it prints its networks
        return OnPolicyRunner(RslEnv(env), runner_cfg, device=str(env.device))


def load_actor(env: TorchEnv, cfg: PpoCfg, learner_state: dict[str, Any]) -> torch.nn.Module:
    """The trained network. Called on a dict of observation groups, it gives the mean action."""
    with torch.random.fork_rng(devices=[]):  # initialising weights must not move the caller's generator
        actor: torch.nn.Module = MLPModel(
            env.get_observations(), {"actor": ["policy"]}, "actor", env.num_actions, **_actor(cfg)
        )
    actor.load_state_dict(learner_state["actor_state_dict"])
    return actor.to(env.device).eval()


def _network(cfg: PpoCfg) -> dict[str, Any]:
    return {
        "hidden_dims": cfg.hidden_dims,
        "activation": cfg.activation,
        "obs_normalization": cfg.normalize_observations,
    }


def _actor(cfg: PpoCfg) -> dict[str, Any]:
    # Learned as a logarithm, the noise scale cannot reach zero or go below it.
    distribution = {"class_name": "GaussianDistribution", "init_std": cfg.init_std, "std_type": "log"}
    return _network(cfg) | {"distribution_cfg": distribution}
