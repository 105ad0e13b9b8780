"""rsl_rl's algorithms on a `TorchEnv`. The trainer knows them only as a `Learner`."""

import contextlib
import io
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from rsl_rl.algorithms import PPO, SAC
from tensordict import TensorDict
from torch import Tensor
from torch.utils._pytree import tree_map_only

from unilab.env.torch_env import TorchEnv
from unilab.errors import ConfigError, TrainingError
from unilab.learning.acting import ReplayedActing
from unilab.learning.config import AlgoCfg, PpoCfg, SacCfg
from unilab.learning.networks import network_settings, observation_groups
from unilab.learning.ranks import Ranks
from unilab.learning.replay_buffer import load_replay, save_replay
from unilab.memory import require_memory


class Learner(ABC):
    """An algorithm at work on one rank's env.

    Attributes:
        alg: rsl_rl's algorithm. What its `save` returns is the same on every rank.
        on_step: Called after each env step.
    """

    def __init__(self, env: TorchEnv, cfg: AlgoCfg, ranks: Ranks, algorithm: dict[str, Any]) -> None:
        self.env, self.ranks = env, ranks
        self.on_step: Callable[[], None] = lambda: None
        settings = {
            "algorithm": algorithm,
            "num_steps_per_env": cfg.steps_per_env,
            "obs_groups": observation_groups(env),
            "multi_gpu": {"global_rank": ranks.rank, "world_size": ranks.size} if ranks.size > 1 else None,
            **{role: network_settings(env, cfg, role) for role in ("actor", "critic")},
        }
        obs = self._batch(env.get_observations())
        with contextlib.redirect_stdout(io.StringIO()):  # it prints its networks
            self.alg = algorithm["class_name"].construct_algorithm(obs, env, settings, str(env.device))
        self.alg.train_mode()
        self._act: Callable[[TensorDict], Tensor] = self.alg.act

    def iterate(self, iteration: int) -> dict[str, float]:
        """Take `steps_per_env` steps, learn from them, and return what there is to log."""
        try:
            losses, stats = self._iterate()
        finally:  # bad weights also make the action sampler raise, with an error that explains nothing
            self._require_finite_weights(iteration)
        scalars = {f"loss/{name}": value for name, value in losses.items()}
        return scalars | {f"learner/{name.rpartition('/')[2]}": value for name, value in stats.items()}

    def collect(self, steps: int) -> None:
        """The rollout. It makes no host read."""
        with self.ranks.together(), torch.inference_mode():
            obs = self._batch(self.env.get_observations())
            for _ in range(steps):
                groups, reward, terminated, truncated, info = self.env.step(self._act(obs))
                obs = self._batch(groups)
                self._store(obs, reward, terminated | truncated, truncated, self._batch(info["final_obs"]))
                self.on_step()
            self.alg.compute_returns(obs)

    def load(self, shared: dict[str, Any], own: dict[str, Any], same_episodes: bool) -> None:
        """Restore what `alg.save` and `own_state` gave."""
        self.alg.load(shared, None, True)

    @abstractmethod
    def own_state(self) -> dict[str, Any]:
        """What this rank alone holds."""

    @abstractmethod
    def set_learning_rate(self, rate: float) -> None: ...

    @abstractmethod
    def _iterate(self) -> tuple[dict[str, float], dict[str, float]]: ...

    @abstractmethod
    def _store(self, obs: TensorDict, reward: Tensor, ended: Tensor, truncated: Tensor, final: TensorDict) -> None: ...

    def _batch(self, obs: dict[str, Tensor]) -> TensorDict:
        return TensorDict(obs, batch_size=[self.env.num_envs])

    def _require_finite_weights(self, iteration: int) -> None:
        saved = self.alg.save()
        weights = {f"{role}.{key}": x for role in ("actor", "critic") for key, x in saved[f"{role}_state_dict"].items()}
        finite = torch.stack([x.isfinite().all() for x in weights.values()]).tolist()
        if bad := [name for name, ok in zip(weights, finite, strict=True) if not ok]:
            what = "The policy's noise scale (std)" if "std_param" in bad[0] else f"The learner's {bad[0]}"
            raise TrainingError(
                f"{what} became non-finite in iteration {iteration}; the env's outputs were finite. "
                "Lower algo.learning_rate, or scale very large rewards and observations down."
            ) from None


class PpoLearner(Learner):
    def __init__(self, env: TorchEnv, cfg: PpoCfg, ranks: Ranks) -> None:
        self.cfg = cfg
        floats = _observed_floats(env) * (1 + 2 / cfg.minibatches) + 3 * env.num_actions + 6
        activations = 4 * sum(cfg.hidden_dims) / cfg.minibatches
        require_memory(env.num_envs, 4 * cfg.steps_per_env * (floats + activations), env.device, "algo.steps_per_env")
        algorithm = {
            "class_name": PPO,
            "num_learning_epochs": cfg.epochs,
            "num_mini_batches": cfg.minibatches,
            "learning_rate": cfg.learning_rate,
            "schedule": "fixed" if cfg.desired_kl is None else "adaptive",
            "desired_kl": cfg.desired_kl,
            "gamma": cfg.gamma,
            "lam": cfg.lam,
            "clip_param": cfg.clip,
            "entropy_coef": cfg.entropy_coef,
            "value_loss_coef": cfg.value_coef,
            "max_grad_norm": cfg.max_grad_norm,
            "use_clipped_value_loss": False,  # the clip is in units of return, so it would depend on the reward's scale
        }
        super().__init__(env, cfg, ranks, algorithm)
        self._networks = {"actor": self.alg.actor, "critic": self.alg.critic}
        if env._graphs.replays and not env._on_host and not self.alg.actor.is_recurrent:
            self._act = ReplayedActing(self.alg, self._batch(env.get_observations()), env.num_actions, env.device)

    def _iterate(self) -> Any:
        self.collect(self.cfg.steps_per_env)
        return self.alg.update()

    def _store(self, obs: TensorDict, reward: Tensor, ended: Tensor, truncated: Tensor, final: TensorDict) -> None:
        """Bootstraps a time-out from its final observation; rsl_rl would use the one from before the step."""
        critic, reward = self.alg.critic, self.cfg.reward_scale * reward
        if truncated.device.type != "cpu" or not self.env._on_host or truncated.any():
            memory = critic.get_hidden_state()
            reward += torch.where(truncated, self.cfg.gamma * critic(final).squeeze(-1), 0.0)
            critic.reset(hidden_state=memory)
        self.alg.process_env_step(obs, reward, ended, {})

    def own_state(self) -> dict[str, Any]:
        return {role: network.get_hidden_state() for role, network in self._networks.items()}

    def load(self, shared: dict[str, Any], own: dict[str, Any], same_episodes: bool) -> None:
        super().load(shared, own, same_episodes)
        for role, network in self._networks.items() if same_episodes else ():
            network.reset(hidden_state=tree_map_only(Tensor, lambda x: x.to(self.env.device), own[role]))

    def set_learning_rate(self, rate: float) -> None:
        self.alg.learning_rate = self.alg.optimizer.param_groups[0]["lr"] = rate


class SacLearner(Learner):
    _PER_ENV = ("_returns", "_noise", "_noise_steps_left")  # which rsl_rl's own `save` leaves out

    def __init__(self, env: TorchEnv, cfg: SacCfg, ranks: Ranks) -> None:
        self.cfg = cfg
        transition = 4 * (2 * _observed_floats(env) + env.num_actions + 3)
        activations = 40 * sum(cfg.hidden_dims) + transition
        # A checkpoint needs room for a second copy of the buffer.
        require_memory(cfg.replay_capacity, 2 * transition, env.device, setting="algo.replay_capacity")
        require_memory(cfg.batch_size, activations, env.device, setting="algo.batch_size")
        algorithm = {
            "class_name": SAC,
            "num_updates": cfg.updates_per_step,
            "batch_size": cfg.batch_size,
            "replay_buffer_capacity": cfg.replay_capacity,
            "num_warmup_transitions": cfg.warmup_transitions,
            "num_return_steps": cfg.return_steps,
            "gamma": cfg.gamma,
            "tau": cfg.tau,
            "init_alpha": cfg.init_alpha,
            "target_entropy_std": cfg.target_std,
            "critic_loss_type": "mse",
            "actor_update_interval": min(2, cfg.updates_per_step),  # it divides by the actor's updates in a step
            **{f"{part}_learning_rate": cfg.learning_rate for part in ("actor", "critic", "alpha")},
        }
        super().__init__(env, cfg, ranks, algorithm)

    def _iterate(self) -> Any:
        for _ in range(self.cfg.steps_per_env):
            self.collect(1)
            logged = self.alg.update()
        return logged

    def _store(self, obs: TensorDict, reward: Tensor, ended: Tensor, truncated: Tensor, final: TensorDict) -> None:
        self.alg.process_env_step(obs, reward, ended, {"time_outs": truncated, "final_obs": final})

    def own_state(self) -> dict[str, Any]:
        return {"replay": save_replay(self.alg.storage), **{name: getattr(self.alg, name) for name in self._PER_ENV}}

    def load(self, shared: dict[str, Any], own: dict[str, Any], same_episodes: bool) -> None:
        super().load(shared, own, same_episodes)
        load_replay(self.alg.storage, own["replay"], same_episodes)
        # rsl_rl ends the random actions of the warm-up at any load.
        self.alg._actor_loaded = self.alg.num_critic_updates > 0
        if not self.alg._actor_loaded:
            self.alg.num_env_steps = self.alg.storage.num_steps
        for name in self._PER_ENV if same_episodes else ():
            getattr(self.alg, name).copy_(own[name])

    def set_learning_rate(self, rate: float) -> None:
        for part in ("actor", "critic", "alpha"):
            getattr(self.alg, f"{part}_optimizer").param_groups[0]["lr"] = rate


def make_learner(env: TorchEnv, cfg: AlgoCfg, ranks: Ranks) -> Learner:
    if env.num_actions == 0:
        raise ConfigError(
            f"The task {type(env.task).__name__} has no actions to learn. Add an <actuator> to its model."
        )
    if isinstance(cfg, SacCfg):
        return SacLearner(env, cfg, ranks)
    assert isinstance(cfg, PpoCfg)
    return PpoLearner(env, cfg, ranks)


def _observed_floats(env: TorchEnv) -> int:
    return sum(math.prod(obs.shape[1:]) for obs in env._program.observations.latest.values())
