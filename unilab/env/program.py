"""The torch segments of one step, between the backend's calls. `TorchEnv._advance` gives their order.

A segment takes no arguments and returns nothing: it reads and writes tensors whose addresses never change, so that it
can be replayed from a graph.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from unilab.backends.base import MAX_STATE, Backend
from unilab.env.config import EnvCfg
from unilab.env.latch import Latch
from unilab.env.means import Means, stack_as_float
from unilab.env.observations import Observations
from unilab.env.recorder import Recorder
from unilab.env.sim import Sim, describe
from unilab.env.task import Task
from unilab.env.terms import check_same_names, check_terms
from unilab.errors import ConfigError
from unilab.settings import reject_unknown


class Program:
    """The segments, and the tensors that pass between them.

    Attributes:
        action: The caller's action, copied here before `act`.
        ctrl: What `act` or `control` leaves for physics.
        ended: The envs that `score` ended, and `restart` starts again.
        results: What `step` returns besides observations, by name.
    """

    def __init__(self, task: Task, sim: Sim, backend: Backend, cfg: EnvCfg, recorder: Recorder, strict: bool) -> None:
        """With `strict`, a bad action reaches the backend untouched, for it to raise."""
        assert cfg.max_episode_seconds is not None
        self._task, self._sim, self._backend, self._cfg, self._strict = task, sim, backend, cfg, strict
        self.max_steps = max(1, math.ceil(min(cfg.max_episode_seconds / sim.dt, 2**60) - 1e-6))
        self._recorder = recorder
        self.latch = Latch(sim, backend, cfg)
        self.observations = Observations(task, sim, self.latch, cfg.obs_history)
        self.step_means, self.episode_means = Means(sim, "env/step_means"), Means(sim, "env/episode_means")
        self.results: dict[str, Tensor] = {}

        self.action = sim.buffer("env/action", task.num_actions, persistent=True)
        self.ctrl = sim.buffer("env/ctrl", sim.model.nu, persistent=True)
        self.ended = sim.buffer("env/ended", dtype=torch.bool, persistent=True)
        self.head_start = sim.buffer("env/head_start", dtype=torch.int64)  # steps taken off this episode's limit
        self._return = sim.buffer("env/return")
        self._target: Tensor | None = None
        self._episode_step, self._total_steps = sim._buffers["env/episode_step"], sim._buffers["env/total_steps"]

        self._delays = cfg.action_delay if isinstance(cfg.action_delay, tuple) else (cfg.action_delay,) * 2
        self._delay = sim.buffer("env/delay", dtype=torch.int64, persistent=True)  # `restart` draws it
        self._actions = sim.buffer("env/actions", (max(2, self._delays[1] + 1), task.num_actions))  # newest first
        sim.action = sim._read_only("action", self._actions[:, 0])
        sim.last_action = sim._read_only("last_action", self._actions[:, 1])

        self._action_columns = self.latch.columns("action", task.num_actions)
        self._ctrl_columns = self.latch.columns("ctrl", sim.model.nu)
        self._action_and_ctrl_columns = torch.cat([self._action_columns, self._ctrl_columns])
        self._reward_names: list[str] = []
        self._zeros: dict[torch.dtype, Tensor] = {}
        self._divergence_reward = sim.tensor(cfg.divergence_reward)

    def act(self) -> None:
        """Queue the action, and have the task turn the one that is due into a control or a target."""
        action = self.action if self._strict else self.action.nan_to_num(0.0, 0.0, 0.0)
        self._actions.copy_(torch.cat([action[:, None], self._actions[:, :-1]], dim=1))
        if self._delays[1]:
            action = self._actions.gather(1, self._delay[:, None, None].expand(-1, 1, action.shape[1])).squeeze(1)
        result = self._sim._call("act", self._task.act, action)
        if hasattr(self._task, "control"):
            self._set_target(result)
            self.latch.screen(self.action, self._action_columns)
        else:
            self._set_ctrl(result, "act()")
            self.latch.screen(torch.cat([self.action, self.ctrl], dim=1), self._action_and_ctrl_columns)
        self._sim._touches.clear()

    def _set_target(self, result: Tensor) -> None:
        if self._target is None:
            check_terms({"result": result}, "act()", self._sim.num_envs, scalar=False)
            self._target = self._sim.buffer("env/target", result.shape[1:], persistent=True)
        self._target.copy_(result)

    def control(self) -> None:
        assert self._target is not None
        self._set_ctrl(self._sim._call("control", self._task.control, self._target.clone()), "control()")
        self.latch.screen(self.ctrl, self._ctrl_columns)

    def _set_ctrl(self, ctrl: Tensor, method: str) -> None:
        if not isinstance(ctrl, Tensor) or ctrl.shape != self.ctrl.shape:
            shape = tuple(self.ctrl.shape)
            raise ConfigError(f"The task's {method} must return a control of shape {shape}, not {describe(ctrl)}.")
        self.ctrl.copy_(ctrl)  # the backend puts zeros for what is not finite

    def score(self) -> None:
        """Judge the state that physics left, and decide which episodes end."""
        sim, task, latch = self._sim, self._task, self.latch
        self._episode_step += 1
        self._total_steps += 1
        sim._written.clear()
        diverged = self._backend.diverged

        sim._call("measure", task.measure)
        reasons = self._terms("terminations")
        reward, rewards = self._reward(diverged)
        metrics = self._terms("metrics")
        terminated = torch.stack([diverged, latch.faulty, *reasons.values()]).any(dim=0)
        out_of_time = self._episode_step + self.head_start >= self.max_steps
        sim._call("advance", task.advance, terminated, out_of_time & ~terminated)

        written = None
        if sim._written & {"qpos", "qvel"} and not self._surely_in_range():  # the backend has not seen these values
            written = torch.cat([sim.qpos, sim.qvel], dim=1)
            diverged = diverged | ~(written.abs().amax(dim=1) < MAX_STATE)
        self.observations.record_final(diverged)
        self._recorder.freeze(faulty := diverged | latch.faulty, written)

        # Each result is computed straight into its buffer, which saves a kernel.
        results = self.results or self._allocate_results(metrics)
        check_same_names(metrics, self._metric_names, "metrics()")
        results["diverged"].copy_(diverged)
        terminated = torch.logical_or(terminated, faulty, out=results["terminated"])
        ended = torch.logical_or(terminated, out_of_time, out=self.ended)
        truncated = torch.logical_xor(ended, terminated, out=results["truncated"])
        self._return += torch.where(diverged, self._divergence_reward, reward, out=results["reward"])
        latch.count(ended, diverged)

        sound = ~diverged
        totals = {"episode_return": self._return, "episode_length": self._episode_step}
        episode = {name: torch.mul(total, ended, out=results[name]) for name, total in totals.items()}
        figures = {}
        for name, value in metrics.items():
            figure = figures[f"metric/{name}"] = results[f"metric/{name}"]
            torch.where(sound, value.to(figure.dtype), self._zeros[figure.dtype], out=figure)
        outcomes = {name: x for name, x in figures.items() if x.dtype == torch.bool}
        outcomes |= {f"termination/{name}": x.bool() & sound for name, x in reasons.items()}
        self.episode_means.add(episode | {"termination/time_limit": truncated} | outcomes, ended)
        self.step_means.add(rewards | {name: x for name, x in figures.items() if name not in outcomes}, sound)

    def _surely_in_range(self) -> bool:
        """On the host, a test of the whole batch is several times faster than one for each env."""
        sim = self._sim
        return sim._may_branch and all(float(x.abs().max()) < MAX_STATE for x in (sim.qpos, sim.qvel) if x.numel())

    def _allocate_results(self, metrics: Mapping[str, Tensor]) -> dict[str, Tensor]:
        self._metric_names = list(metrics)
        types = {"reward": torch.float32, **dict.fromkeys(("terminated", "truncated", "diverged"), torch.bool)}
        types |= {"episode_return": torch.float32, "episode_length": torch.int64}
        for name, dtype in (types | {f"metric/{name}": x.dtype for name, x in metrics.items()}).items():
            self.results[name] = self._sim.buffer(f"env/result/{name}", dtype=dtype, persistent=True)
            self._zeros[dtype] = self.results[name].new_zeros(())  # a Python number in `where` would cost a kernel
        return self.results

    def _terms(self, method: str) -> dict[str, Tensor]:
        terms = check_terms(self._sim._call(method, getattr(self._task, method)), f"{method}()", self._sim.num_envs)
        # `advance` may write to a state that a term is a view of.
        return {name: term.clone() if term._is_view() and method != "rewards" else term for name, term in terms.items()}

    def _reward(self, diverged: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The finite sum, and the weighted terms under their names in the logs."""
        terms = self._terms("rewards")
        if not self._reward_names:
            if not terms:
                raise ConfigError("The task's rewards() returned no terms. Return at least one.")
            weighed = [name.removeprefix("weight/") for name in self._sim._buffers if name.startswith("weight/")]
            reject_unknown([*self._task.reward_weights, *weighed], terms, "task.reward_weights.")
            self._reward_names = list(terms)
            self._reward_columns = self.latch.columns("reward", dict.fromkeys(terms, 1))
        check_same_names(terms, self._reward_names, "rewards()")
        weights = torch.stack([self._sim.reward_weight(name) for name in terms])
        weighted = (stack_as_float(list(terms.values())) * weights[:, None]).masked_fill_(diverged, 0.0)
        if self.latch.screen(weighted.T, self._reward_columns):
            weighted.nan_to_num_(0.0, 0.0, 0.0)
        named = {f"reward/{name}": row for name, row in zip(terms, weighted.unbind(), strict=True)}
        return weighted.sum(dim=0).nan_to_num_(), named

    def set_weights(self, weights: Mapping[str, float], previous: Mapping[str, float]) -> None:
        """Apply the weights that differ from `previous`, and leave those that a curriculum may have moved."""
        reject_unknown(weights, self._reward_names, "task.reward_weights.")
        for name in self._reward_names:
            if weights.get(name, 1.0) != previous.get(name, 1.0):
                self._sim.reward_weight(name).fill_(weights.get(name, 1.0))

    def stagger_time_limits(self) -> None:
        """Bring the running episodes' limits forward at random, so that envs do not all reset together for ever."""
        self.head_start.copy_(self._sim.randint(0, self.max_steps, self._sim.num_envs))

    def restart(self) -> None:
        """Start new episodes in the `ended` envs, which the backend has put in the model's initial state."""
        masks = {1: self.ended}
        for buffer in self._sim._episodic:
            if buffer.ndim not in masks:
                masks[buffer.ndim] = self.ended.view(-1, *[1] * (buffer.ndim - 1))
            buffer.masked_fill_(masks[buffer.ndim], 0)
        if self._delays[1]:
            delay = self._sim._call("delay", Sim.randint, self._delays[0], self._delays[1] + 1, self._sim.num_envs)
            torch.where(self.ended, delay, self._delay, out=self._delay)
        self._sim._call("reset", self._task.reset, self.ended.clone())

    def observe(self) -> None:
        self.observations.record_latest(self.ended)
