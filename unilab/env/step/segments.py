"""The torch segments of one step, between the backend's calls. `Stepper.advance` gives their order.

A segment takes no arguments and returns nothing: it reads and writes tensors whose addresses never change, so that it
can be replayed from a graph.
"""

import functools
import math
from collections.abc import Mapping

import torch
from torch import Tensor

from unilab.backends.base import MAX_STATE
from unilab.config.env import EnvCfg, frames_by_group
from unilab.env.agents import column_owners
from unilab.env.faults.latch import Latch, Span
from unilab.env.faults.recorder import Recorder
from unilab.env.sim import Sim, describe
from unilab.env.step.context import StepContext
from unilab.env.step.observations import Observations
from unilab.env.step.rewards import Rewards
from unilab.env.step.running_means import RunningMeans
from unilab.env.step.servo_start import ServoStart
from unilab.env.step.state_store import Lifetime
from unilab.env.step.term_checks import check_same_names, check_terms
from unilab.errors import TaskError


class Segments:
    """The segments, and the tensors that pass between them.

    Attributes:
        action: The caller's action, copied here before `act`.
        ctrl: What `act` or `control` leaves for physics.
        ended: The envs that `score` ended, and `restart` starts again.
        time_limit_offset: The steps that are taken off this episode's time limit.
        strict: A bad action reaches the backend untouched, for it to raise.
        reward_terms: The last step's, weighted, if `score` ran eagerly.
        results: What `step` returns besides observations, by name.
    """

    def __init__(self, context: StepContext, cfg: EnvCfg, recorder: Recorder, strict: bool) -> None:
        assert cfg.max_episode_seconds is not None
        task, sim, store = context.task, context.sim, context.store
        self._context, self._task, self._sim, self._recorder, self.strict = context, task, sim, recorder, strict
        self.max_steps = max(1, math.ceil(min(cfg.max_episode_seconds / sim.dt, 2**60) - 1e-6))
        self.latch = Latch(context, cfg)
        self.observations = Observations(context, self.latch, frames_by_group(cfg.obs_history))
        self.step_means = RunningMeans(store, "env/step_means")
        self.episode_means = RunningMeans(store, "env/episode_means")
        self.results: dict[str, Tensor] = {}
        self.reward_terms: dict[str, Tensor] = {}
        self.rewards = Rewards(context, self.latch)

        self.action = store.allocate("env/action", Lifetime.ENV, (task.num_actions,))
        self.ctrl = store.allocate("env/ctrl", Lifetime.ENV, (sim.model.nu,))
        self.ended = store.allocate("env/ended", Lifetime.ENV, dtype=torch.bool)
        self.time_limit_offset = store.allocate("env/head_start", Lifetime.EPISODE, dtype=torch.int64)
        self._return = store.allocate("env/return", Lifetime.EPISODE, self.rewards.shape)
        self._target: Tensor | None = None
        self._episode_step, self._total_steps = context.episode_step, context.total_steps

        self._delays = cfg.action_delay if isinstance(cfg.action_delay, tuple) else (cfg.action_delay,) * 2
        self._delay = store.allocate("env/delay", Lifetime.ENV, dtype=torch.int64)  # `restart` draws it
        self._actions, sim.action, sim.last_action = context.actions, sim.action, sim.last_action
        if self._actions.shape[2] != task.num_actions:
            raise TaskError("setup", "The task's setup() reads sim.action before it sets num_actions. Set that first.")

        by_agent = [Span(1, agent=name) for name in column_owners(context.agents, task.num_actions)]
        self._action_columns = self.latch.columns("action", by_agent or [Span(task.num_actions)])
        self._ctrl_columns = self.latch.columns("ctrl", [Span(sim.model.nu)])
        self._action_and_ctrl_columns = torch.cat([self._action_columns, self._ctrl_columns])
        self.servo_start = ServoStart(context)
        self._divergence_reward = sim.tensor(cfg.divergence_reward)

    def act(self) -> None:
        """Queue the action, and have the task turn the one that is due into a control or a target."""
        action = self.action if self.strict else self.action.nan_to_num(0.0, 0.0, 0.0)
        self._actions.copy_(torch.cat([action[:, None], self._actions[:, :-1]], dim=1))
        if self._delays[1]:
            action = self._actions.gather(1, self._delay[:, None, None].expand(-1, 1, action.shape[1])).squeeze(1)
        result = self._context.call("act", self._task.act, action)
        if callable(self._task.control):
            self._set_target(result)
            self.latch.check_finite(self.action, self._action_columns)
        else:
            self._set_ctrl(result, "act")
            self.latch.check_finite(torch.cat([self.action, self.ctrl], dim=1), self._action_and_ctrl_columns)
        self._context.touches.clear()

    def _set_target(self, result: Tensor) -> None:
        if self._target is None:
            check_terms({"result": result}, "act", self._sim.num_envs, scalar=False)
            self._target = self._context.store.allocate("env/target", Lifetime.ENV, result.shape[1:])
        self._target.copy_(result)

    def control(self) -> None:
        assert self._target is not None and self._task.control
        self._set_ctrl(self._context.call("control", self._task.control, self._target.clone()), "control")
        self.latch.check_finite(self.ctrl, self._ctrl_columns)

    def _set_ctrl(self, ctrl: Tensor, method: str) -> None:
        if not isinstance(ctrl, Tensor) or ctrl.shape != self.ctrl.shape:
            problem = f"must return a control of shape {tuple(self.ctrl.shape)}, not {describe(ctrl)}"
            raise TaskError(method, f"The task's {method}() {problem}.", wrong_shape=True)
        self.ctrl.copy_(ctrl)  # the backend puts zeros for what is not finite

    def score(self) -> None:
        """Judge the state that physics left, and decide which episodes end."""
        context, sim, task, latch = self._context, self._sim, self._task, self.latch
        self._episode_step += 1
        self._total_steps += 1
        diverged = context.backend.diverged

        context.run_hooks("after_physics")
        context.call("measure", task.measure)
        # A term may be a buffer or a view that a later method changes, so each is copied as soon as it is returned.
        reasons = self._terms("terminations")
        endings = torch.stack([diverged, latch.faulty, *reasons.values()])
        time_outs = self._time_outs(reasons)
        reward, self.reward_terms = self.rewards.compute(diverged)
        metrics = self._terms("metrics")
        results = self.results or self._allocate_results(metrics)
        check_same_names(metrics, self._metric_names, "metrics")
        figures = {f"metric/{name}": results[f"metric/{name}"].copy_(value) for name, value in metrics.items()}
        terminated = endings.any(dim=0)
        out_of_time = functools.reduce(torch.logical_or, time_outs.values())
        context.call("advance", task.advance, terminated, out_of_time & ~terminated)

        written = None
        if context.written & {"qpos", "qvel"} and not self._surely_in_range():  # the backend has not seen these values
            written = torch.cat([sim.qpos, sim.qvel], dim=1)
            diverged = diverged | ~(written.abs().amax(dim=1) < MAX_STATE)
        self.observations.record_final(diverged)
        self._recorder.freeze(faulty := diverged | latch.faulty, written)

        # Each result is computed straight into its buffer, which saves a kernel.
        results["diverged"].copy_(diverged)
        terminated = torch.logical_or(terminated, faulty, out=results["terminated"])
        ended = torch.logical_or(terminated, out_of_time, out=self.ended)
        truncated = torch.logical_xor(ended, terminated, out=results["truncated"])
        for_all = self.rewards.for_all_agents
        self._return += torch.where(for_all(diverged), self._divergence_reward, reward, out=results["reward"])
        latch.count(ended, diverged)

        sound = ~diverged
        returns = torch.mul(self._return, for_all(ended), out=results["episode_return"])
        episode = self.rewards.log_figures("episode_return", returns)
        episode["episode_length"] = torch.mul(self._episode_step, ended, out=results["episode_length"])
        for figure in figures.values():
            figure.masked_fill_(diverged, 0)
        outcomes = {name: x for name, x in figures.items() if x.dtype == torch.bool}
        outcomes |= {f"termination/{name}": x.bool() & sound for name, x in zip(reasons, endings[2:], strict=True)}
        ran_out = {
            f"termination/{name}": x & truncated if time_outs.keys() - {name} else truncated
            for name, x in time_outs.items()
        }
        self.episode_means.add(episode | ran_out | outcomes, ended)
        per_step = {name: x for name, x in figures.items() if name not in outcomes}
        self.step_means.add(self.reward_terms | per_step, sound)

    def _time_outs(self, terminations: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The time limit and the task's own, copied."""
        own = self._terms("truncations") if callable(self._task.truncations) else {}  # a task may so name a buffer
        for name in own.keys() & {"time_limit", *terminations}:
            message = f"truncations() returns {name!r}, which already names another reason to end. Rename it."
            raise TaskError("truncations", message, name)
        at_limit = self._episode_step + self.time_limit_offset >= self.max_steps
        return {"time_limit": at_limit} | {name: x != 0 for name, x in own.items()}

    def _surely_in_range(self) -> bool:
        """On the host, a test of the whole batch is several times faster than one for each env."""
        state = self._sim.qpos, self._sim.qvel
        return self._context.may_branch and all(float(x.abs().max()) < MAX_STATE for x in state if x.numel())

    def _allocate_results(self, metrics: Mapping[str, Tensor]) -> dict[str, Tensor]:
        self._metric_names = list(metrics)
        types = {"reward": torch.float32, **dict.fromkeys(("terminated", "truncated", "diverged"), torch.bool)}
        types |= {"episode_return": torch.float32, "episode_length": torch.int64}
        for name, dtype in (types | {f"metric/{name}": x.dtype for name, x in metrics.items()}).items():
            shape = self.rewards.shape if name in ("reward", "episode_return") else ()
            self.results[name] = self._context.store.allocate(f"env/result/{name}", Lifetime.ENV, shape, dtype)
        return self.results

    def _terms(self, method: str) -> dict[str, Tensor]:
        return check_terms(self._context.call(method, getattr(self._task, method)), method, self._sim.num_envs)

    def restart(self) -> None:
        """Start new episodes in the `ended` envs, which the backend has put in the model's initial state."""
        masks = {1: self.ended}
        for buffer in self._context.store.episodic:
            if buffer.ndim not in masks:
                masks[buffer.ndim] = self.ended.view(-1, *[1] * (buffer.ndim - 1))
            buffer.masked_fill_(masks[buffer.ndim], 0)
        if self._delays[1]:
            delay = self._context.call("delay", Sim.randint, self._delays[0], self._delays[1] + 1, self._sim.num_envs)
            torch.where(self.ended, delay, self._delay, out=self._delay)
        self._context.written.clear()
        self._context.call("reset", self._task.reset, self.ended.clone())
        self._context.run_hooks("after_reset", self.ended)
        self.servo_start.apply(self.ended)

    def rest_servos(self) -> None:
        self.servo_start.apply_measured(self.ended)

    def observe(self) -> None:
        self.observations.record_latest(self.ended)
