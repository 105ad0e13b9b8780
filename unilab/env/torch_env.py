"""`TorchEnv`: a batch of episodes of one task, on one backend. It checks what comes in, and copies what goes out."""

import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple, Self, cast

import mujoco
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from unilab.common.tensor_dicts import without_prefix
from unilab.config.env import EnvCfg
from unilab.config.resolver import env_cfg, resolve_env
from unilab.env.building import build_stepper
from unilab.env.saved_state import EnvState, load_state, save_state
from unilab.env.sim import describe, require_mask
from unilab.env.step.stepper import Stepper
from unilab.env.step.transfers import copy_to
from unilab.env.task import Task
from unilab.errors import ConfigError


class StepResult(NamedTuple):
    """What `env.step` returns. It unpacks as in Gymnasium."""

    obs: dict[str, Tensor]
    """float32 per group: (num_envs, n), or (num_envs, channels, height, width). After an ending, the next episode's."""
    reward: Tensor
    """(num_envs,), or (num_envs, num_agents) for a task with agents."""
    terminated: Tensor
    truncated: Tensor
    """The time limit or one of the task's `truncations` ended the episode, and nothing else did."""
    info: dict[str, Any]
    """`final_obs`, from before any reset; `episode_return` and `episode_length`, where an episode ended and else 0;
    `diverged`; and the task's `metrics`."""


class TorchEnv:
    """Steps `cfg.num_envs` episodes at once. It starts reset, and resets envs that end inside the same step.

    Attributes:
        task: The task that was given or, if an open env already runs that one, a copy of it.
        cfg: The settings in force: `auto`, and each None that the task or the model fills in, are resolved.
        device: Where actions and outputs live. The task runs on `sim.device`.
        dt: Seconds per action.
        action_limit: Actions mean something up to this far from zero.
        layout: The names, places and shapes of the observations.
    """

    def __init__(self, task: Task, cfg: EnvCfg | None = None, *, model: mujoco.MjModel | None = None) -> None:
        """`model` stands in for the one that `task.build()` would give, as when a saved run is loaded."""
        if not isinstance(task, Task):
            raise ConfigError(f"TorchEnv needs an instance of a unilab.Task, not {task!r}. Or use unilab.make(name).")
        self._stepper = stepper = build_stepper(task, cfg or EnvCfg(), model)
        self.task, self.sim, self.backend = stepper.task, stepper.sim, stepper.backend
        self.cfg, self.device, self.layout = stepper.cfg, stepper.device, stepper.segments.observations.layout()
        self.num_envs, self.decimation, self.dt = self.cfg.num_envs, stepper.scene.decimation, self.layout.dt
        self.num_actions, self.action_limit = self.layout.num_actions, self.layout.action_limit

    def step(self, action: Tensor) -> StepResult:
        """Apply `action`, (num_envs, num_actions). What this returns is the caller's: no later step changes it."""
        self._require_open()
        self._require_action(action)
        segments = self._stepper.segments
        segments.action.copy_(action.detach())
        self._stepper.step()
        tensors = {f"obs/{group}": value for group, value in segments.observations.latest.items()}
        tensors |= {f"final_obs/{group}": value for group, value in segments.observations.final.items()}
        flat = copy_to(tensors | segments.results, self.device)
        info: dict[str, Any] = {name: flat[name] for name in ("episode_return", "episode_length", "diverged")}
        info |= {"final_obs": without_prefix("final_obs/", flat), "metrics": without_prefix("metric/", flat)}
        return StepResult(without_prefix("obs/", flat), flat["reward"], flat["terminated"], flat["truncated"], info)

    def reset(self, seed: int | None = None, mask: Tensor | None = None) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Start new episodes in all envs, or where the bool tensor `mask` is set. `seed` restarts the generator."""
        self._require_open()
        if mask is not None:
            require_mask(mask, self.num_envs)
        if seed is not None:
            self._stepper.context.random.seed(env_cfg({"seed": seed}, "").seed)
        self._stepper.reset(mask)
        return self.get_observations(), {}

    def get_observations(self) -> dict[str, Tensor]:
        """A copy of the latest observations."""
        return copy_to(self._stepper.segments.observations.latest, self.device)

    def set_param(self, name: str, values: Tensor | ArrayLike) -> None:
        """Set an `MjModel` field for each env, such as "dof_damping", until it is set again. This waits for the device.

        `values` is broadcast to the shape of `sim.param(name)`. The constants that MuJoCo derives follow, but no other
        field does: a mass does not scale an inertia, nor a servo's gain its bias.
        """
        self._require_open()
        try:
            numbers = self.sim.tensor(values)
        except (TypeError, ValueError):
            raise ConfigError(f"set_param({name!r}) takes numbers, not {values!r:.60}.") from None
        self._stepper.randomizer.set_values(name, numbers)
        self.backend.refresh()

    def check(self) -> None:
        """Wait for the device, and raise the first fault since the last one raised. The env stays usable."""
        self._stepper.monitor.check()

    def stats(self, clear: bool = False) -> dict[str, float]:
        """Wait for the device, and return plain numbers. With `clear`, the means then start afresh.

        `diverged` and `overflow` count episodes since the env was built. `reward/NAME` (weighted) and a float
        `metric/NAME` are means over steps. `episode_return`, `episode_length`, `termination/NAME` and a bool
        `metric/NAME` are means over the `episodes` that ended. A return or a reward is the mean over any agents, and
        `episode_return/AGENT` and `reward/NAME/AGENT` are each one's own.
        """
        stepper = self._stepper
        sums = [stepper.segments.step_means.sums, stepper.segments.episode_means.sums]
        stats = stepper.named_stats(stepper.monitor.counts(), *(x.tolist() for x in sums))
        for total in sums if clear else ():
            total.zero_()
        return stats

    def state_dict(self) -> dict[str, Any]:
        """A copy of all that the next step depends on. It loads with `torch.load(weights_only=True)`."""
        return dict(save_state(self._stepper))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a `state_dict` of an env with the same task, engine and settings."""
        load_state(self._stepper, cast(EnvState, state))

    def close(self) -> None:
        """Release the backend, and raise any fault that is still latched."""
        if not self._stepper.closed:
            self._stepper.closed = True
            with contextlib.closing(self.backend):
                self.check()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is not None:
            self._stepper.segments.latch.clear()  # a later fault must not hide the error that is on its way out
        self.close()

    def _require_open(self) -> None:
        if self._stepper.closed:
            raise ConfigError("This env is closed. Build a new one.")

    def _require_action(self, action: object) -> None:
        shape = (self.num_envs, self.num_actions)
        if not isinstance(action, torch.Tensor) or action.shape != shape:
            raise ConfigError(
                f"An action is a tensor of shape (num_envs, num_actions) = {shape}, not {describe(action)}."
            )
        if action.device not in (self.device, self.sim.device):
            raise ConfigError(f"The action is on {action.device}, and the env on {self.device}. Move it there.")


def make(name: str | type[Task] | Task, task_options: Mapping[str, Any] | None = None, **cfg: Any) -> TorchEnv:
    """Build an env. `name` is a task's, or `file.py:Class`, a class or an object; keywords are `EnvCfg` fields."""
    task, settings = resolve_env(name, task_options or {}, cfg)
    return TorchEnv(cast(Task, task), settings)


def require_one_agent(env: TorchEnv, adapter: str) -> None:
    if agents := list(stepper_of(env).context.agents):
        raise ConfigError(f"{adapter} is for one agent, and this task has {agents}. Use unilab.pettingzoo.ParallelEnv.")


def stepper_of(env: TorchEnv) -> Stepper:
    """For unilab's own learners, adapters and diagnostics."""
    if not isinstance(env, TorchEnv):
        raise ConfigError(f"This takes a TorchEnv, not {env!r}. Pass it unilab.make(NAME).")
    return env._stepper
