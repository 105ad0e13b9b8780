"""`TorchEnv`: a batch of episodes of one task, on one backend."""

import contextlib
import copy
import dataclasses
import itertools
import logging
from collections.abc import Iterator, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, Self

import mujoco
import torch
from torch import Tensor

from unilab.backends.registry import choose_backend, create_backend
from unilab.cuda.graphs import Graphs, Runner, State, run_eagerly
from unilab.env.config import EnvCfg, env_backend_kwargs
from unilab.env.delivery import deliver
from unilab.env.draws import Draws
from unilab.env.layout import Layout
from unilab.env.monitor import Counts, Monitor
from unilab.env.program import Program
from unilab.env.randomization import Randomizer
from unilab.env.recorder import Recorder
from unilab.env.scene import Scene, apply_time_step, build_scene, silence_mujoco, with_task_defaults
from unilab.env.sim import Sim, describe, require_mask
from unilab.env.task import Task
from unilab.errors import ConfigError, NonFiniteError
from unilab.settings import validated

log = logging.getLogger(__name__)

STATE_VERSION = 1


class StepResult(NamedTuple):
    obs: dict[str, Tensor]
    """float32 per group: (num_envs, n), or (num_envs, channels, height, width). After an ending, the next episode's."""
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    """The time limit ended the episode, and nothing else did."""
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

    # `unilab check` puts its own in their place.
    _sim_class = Sim
    _create_backend = staticmethod(create_backend)

    def __init__(self, task: Task, cfg: EnvCfg | None = None, *, model: mujoco.MjModel | None = None) -> None:
        """`model` stands in for the one that `task.build()` would give, as when a saved run is loaded."""
        if not isinstance(task, Task):
            raise ConfigError(f"TorchEnv needs an instance of a unilab.Task, not {task!r}. Or use unilab.make(name).")
        if task._in_use:
            task = copy.copy(task)  # its attributes are another env's buffers, which a second setup() would replace
        cfg = cfg or EnvCfg()
        name, self.device = choose_backend(cfg.backend, cfg.device)
        silence_mujoco()
        self._scene = build_scene(task, cfg) if model is None else Scene(model)
        self.task, model = task, self._scene.model
        self.cfg = cfg = dataclasses.replace(with_task_defaults(cfg, task), backend=name, device=str(self.device))
        apply_time_step(model, cfg)
        assert cfg.decimation is not None
        self.num_envs, self.decimation = cfg.num_envs, cfg.decimation
        self.dt: float = model.opt.timestep * cfg.decimation

        options = env_backend_kwargs(cfg)
        ignored = [key for key, value in options.items() if key.startswith("mjwarp_") and value]
        if ignored and name != "mjwarp":
            log.warning("backend=%s ignores %s.", name, " and ".join(ignored))
        self._strict = name == "mjwarp" and cfg.mjwarp_validate_tensor_finite
        self._closed = False
        with torch.inference_mode(False), torch.no_grad():  # the state must be writable in and out of that mode
            self.backend = self._create_backend(name, model, cfg.num_envs, self.device, **options)
            self._assemble()

    def _assemble(self) -> None:
        cfg, task, backend = self.cfg, self.task, self.backend
        self._on_host = backend.capabilities.on_host
        if cfg.graphs == "on" and (self._on_host or self._strict):
            obstacle = f"backend={cfg.backend}" if self._on_host else "mjwarp_validate_tensor_finite=True"
            raise ConfigError(f"graphs=on cannot be combined with {obstacle}, which runs eagerly. Use graphs=auto.")
        if cfg.compile and (cfg.graphs == "off" or self._strict):
            obstacle = "mjwarp_validate_tensor_finite=True" if self._strict else "graphs=off"
            raise ConfigError(f"compile=true cannot be combined with {obstacle}, which runs eagerly. Drop either.")
        self._draws = Draws(cfg.seed, backend.device)
        may_branch = self._on_host and not cfg.compile
        self.sim = self._sim_class(backend, self.dt, self._draws, task.reward_weights, may_branch)
        self._randomizer = Randomizer(cfg, self.sim, backend)
        task.setup(self.sim)
        self.num_actions = task.num_actions = getattr(task, "num_actions", self.sim.model.nu)
        self.action_limit = task.action_limit = getattr(task, "action_limit", 1.0)
        calls_per_step = self.decimation if hasattr(task, "control") else 1
        self._recorder = Recorder(self.sim, self._scene, cfg, self._randomizer, calls_per_step)
        self._program = Program(task, self.sim, backend, cfg, self._recorder, self._strict)
        if self._on_host and self.device.type == "cuda":  # the one copy down is faster into pinned memory
            self._program.action.data = self._program.action.pin_memory()
        self._monitor = Monitor(self._program.latch, self._recorder, backend, cfg)
        advice = "; keep all state in sim.buffer()s, and draw with sim.uniform()"
        self._graphs = Graphs(backend.device, cfg.graphs == "on", cfg.compile, advice)

        # One throwaway step shows every term, shape and random draw, and so every mistake in them. Off the host, a
        # second lets the backend capture the work for the fields that the first one declared.
        with self._leaving_no_trace():
            self._rehearse(run_eagerly, steps=1 if self._on_host else 2)
        self._draws.freeze()
        self.sim._touches.freeze()
        self.layout = self._describe()
        self._recorder.follow(self._program.ctrl)
        if self._wants_graphs():
            with self._leaving_no_trace():
                self._graphs.capture(self._rehearse, self._save, self._load, task)
        self._weights = dict(task.reward_weights)
        self._recorder.clear()
        self.reset()
        task._in_use = True
        self._graphs.watch(task)

    def _describe(self) -> Layout:
        observations, terms = self._program.observations, {}
        for group, widths in observations.layout.items():
            edges = itertools.pairwise(itertools.accumulate(widths.values(), initial=0))
            terms[group] = MappingProxyType(dict(zip(widths, itertools.starmap(slice, edges), strict=True)))
        history = {group: observations.frames(group) for group in terms}
        shapes = {group: tuple(latest.shape[1:]) for group, latest in observations.latest.items()}
        groups = MappingProxyType(terms), MappingProxyType(history), MappingProxyType(shapes)
        return Layout(*groups, self.num_actions, self.action_limit, self.dt)

    def _wants_graphs(self) -> bool:
        pays = self.sim.device.type == "cuda" and not self._strict
        return self.cfg.compile or self.cfg.graphs == "on" or (self.cfg.graphs == "auto" and pays)

    def step(self, action: Tensor) -> StepResult:
        """Apply `action`, (num_envs, num_actions). What this returns is the caller's: no later step changes it."""
        self._require_action(action)
        with torch.no_grad():
            self._program.action.copy_(action)
            self._step_in_place()
            return self._result()

    def _step_in_place(self) -> None:
        self.sim._check_views("between steps")
        self._follow_task()
        self._monitor.poll()
        if self.sim._written:  # by the caller, and `act` may read what derives from that
            self._refresh()
        with torch.no_grad():
            if self.cfg.defer_finite_validation and not self._strict:
                self._advance(self._graphs.run)
            else:
                self._advance_or_undo()
            if self.cfg.defer_finite_validation:
                self._monitor.request()
            else:
                self._monitor.check()

    def _follow_task(self) -> None:
        """Take in what the caller has set on the task since the last step."""
        self._graphs.drop_if_changed(self.task)
        if self._recorder.follow(self._program.ctrl):
            self._graphs.replays.pop("record", None)
        if self.task.reward_weights != self._weights:
            self._program.set_weights(self.task.reward_weights, self._weights)
            self._weights = dict(self.task.reward_weights)

    def _advance(self, run: Runner, rehearsal: bool = False) -> None:
        """One step. `run` calls a torch segment, or replays its graph; the backend replays its own."""
        program = self._program
        self._draws.refill()
        run(program.act)
        if hasattr(self.task, "control"):
            for _ in range(self.decimation):
                self._draws.refill("control")
                run(program.control)
                self._step_physics(1, run, rehearsal)
        else:
            self._step_physics(self.decimation, run, rehearsal)
        self.backend.render()
        run(program.score)
        if not self.sim._may_branch or rehearsal or program.ended.any():
            self._start_episodes(run)
        elif self.sim._written:  # on the host a branch is free
            self._refresh()
        else:
            program.observations.keep_final()
            return
        run(program.observe)

    def _step_physics(self, nsteps: int, run: Runner, rehearsal: bool) -> None:
        if self._recorder.is_laid_out:
            run(self._recorder.record)
        ctrl = self._program.ctrl
        if rehearsal:
            ctrl = ctrl.nan_to_num(0.0, 0.0, 0.0)
        elif not self.cfg.defer_finite_validation and not self._strict:
            self._monitor.check()
        self.sim._touches.step_physics(ctrl, nsteps)

    def _start_episodes(self, run: Runner) -> None:
        if self._randomizer.redrawn:
            run(self._randomize)
        self.backend.reset(self._program.ended)
        run(self._program.restart)
        self._refresh()

    def _refresh(self) -> None:
        self.backend.refresh()
        self.backend.render()
        self.sim._written.clear()

    def _randomize(self) -> None:
        self.sim._call("randomize", self._randomizer.redraw, self._program.ended)

    def _advance_or_undo(self) -> None:
        """A step that may be refused before physics. Its bad action must not stay in the queue or the task."""
        buffers = {name: buffer.clone() for name, buffer in self.sim._buffers.items()}
        generator = self._draws.generator.get_state()
        physics = self.backend.state_dict() if hasattr(self.task, "control") else None  # it may fail in any substep
        try:
            self._advance(self._graphs.run)
        except NonFiniteError as error:
            for name, saved in buffers.items():
                self.sim._buffers[name].copy_(saved)
            self._draws.generator.set_state(generator)
            if physics is not None:
                self.backend.load_state_dict(physics)
            if self._strict:
                error.step = int(self.sim.total_steps) + 1  # the backend counts its own calls
                error.dump = self._monitor.dump(error.env_ids[0], error.step, error.source)
            else:
                self._program.latch.clear()
            raise

    def reset(self, seed: int | None = None, mask: Tensor | None = None) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Start new episodes in all envs, or where the bool tensor `mask` is set. `seed` restarts the generator."""
        program = self._program
        if mask is None:
            program.ended.fill_(True)
        else:
            require_mask(mask, self.num_envs)
            program.ended.copy_(mask)
        if seed is not None:
            self._draws.seed(validated(EnvCfg, {"seed": seed}, "")["seed"])
        with torch.no_grad():
            self._draws.refill()
            program.latch.count_overflow(program.ended)
            self._start_episodes(run_eagerly)
            program.observations.record_start(program.ended)
        if not self.cfg.defer_finite_validation:
            self._monitor.check()
        return self.get_observations(), {}

    def get_observations(self) -> dict[str, Tensor]:
        """A copy of the latest observations."""
        return deliver(self._program.observations.latest, self.device)

    def _result(self) -> StepResult:
        observations = self._program.observations
        tensors = {f"obs/{group}": value for group, value in observations.latest.items()}
        tensors |= {f"final_obs/{group}": value for group, value in observations.final.items()}
        flat = deliver(tensors | self._program.results, self.device)
        info: dict[str, Any] = {name: flat[name] for name in ("episode_return", "episode_length", "diverged")}
        info |= {"final_obs": _under("final_obs/", flat), "metrics": _under("metric/", flat)}
        return StepResult(_under("obs/", flat), flat["reward"], flat["terminated"], flat["truncated"], info)

    def _require_action(self, action: Any) -> None:
        if self._closed:
            raise ConfigError("This env is closed. Build a new one.")
        shape = (self.num_envs, self.num_actions)
        if not isinstance(action, Tensor) or action.shape != shape:
            raise ConfigError(
                f"An action is a tensor of shape (num_envs, num_actions) = {shape}, not {describe(action)}."
            )
        if action.device not in (self.device, self.sim.device):
            raise ConfigError(f"The action is on {action.device}, and the env on {self.device}. Move it there.")

    def check(self) -> None:
        """Wait for the device, and raise the first fault since the last one raised. The env stays usable."""
        self._monitor.check()

    def stats(self, clear: bool = False) -> dict[str, float]:
        """Wait for the device, and return plain numbers. With `clear`, the means then start afresh.

        `diverged` and `overflow` count episodes since the env was built. `reward/NAME` (weighted) and a float
        `metric/NAME` are means over steps. `episode_return`, `episode_length`, `termination/NAME` and a bool
        `metric/NAME` are means over the `episodes` that ended.
        """
        means = self._program.step_means, self._program.episode_means
        stats = self._name_stats(self._monitor.counts(), *(x.sums.tolist() for x in means))
        if clear:
            torch._foreach_zero_([x.sums for x in means])
        return stats

    def _name_stats(
        self, counts: Counts, step_sums: Sequence[float], episode_sums: Sequence[float]
    ) -> dict[str, float]:
        steps, episodes = self._program.step_means.by_name(step_sums), self._program.episode_means.by_name(episode_sums)
        del steps["count"]
        totals = {"diverged": counts.diverged, "overflow": counts.overflow, "episodes": int(episodes.pop("count"))}
        return totals | episodes | steps

    def close(self) -> None:
        """Release the backend, and raise any fault that is still latched."""
        if not self._closed:
            self._closed, self.task._in_use = True, False
            with contextlib.closing(self.backend):
                self.check()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is not None:
            self._program.latch.clear()  # a later fault must not hide the error that is on its way out
        self.close()

    def state_dict(self) -> dict[str, Any]:
        """A copy of all that the next step depends on. It loads with `torch.load(weights_only=True)`."""
        tensors = self._save()
        del tensors["draws"]
        return {"version": STATE_VERSION, "settings": self._settings(), "tensors": tensors}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Carry on from a `state_dict` of an env with the same task, engine and settings."""
        if state.get("version") != STATE_VERSION:
            raise ConfigError(
                f"This env state has version {state.get('version')}, not {STATE_VERSION}. Upgrade unilab."
            )
        for name, value in self._settings().items():
            if state["settings"][name] != value:
                raise ConfigError(f"This env state does not fit: its {name} is {state['settings'][name]}, not {value}.")
        saved, own = dict(state["tensors"]), self.state_dict()["tensors"]
        if "buffer/env/touched" in own and "buffer/env/touched" not in saved:
            # The task has gained its force sensors since. Both are read afresh in the next step.
            saved = {key: x for key, x in saved.items() if not key.endswith("/sensordata") or x.shape == own[key].shape}
            saved["buffer/env/touched"] = torch.zeros_like(own["buffer/env/touched"])
        for key in sorted(saved.keys() | own.keys()):
            # A backend keeps only the fields that were read, so its keys may differ.
            optional = key.startswith("backend/") and not (key in saved and key in own)
            if not optional and getattr(saved.get(key), "shape", None) != getattr(own.get(key), "shape", None):
                raise ConfigError(
                    f"This env state does not fit: {key} differs. Use the same task, num_envs and settings."
                )
        with torch.inference_mode(False), torch.no_grad():
            self._load(saved)
        self._monitor.restart()

    def _start_afresh_from(self, state: dict[str, Any]) -> None:
        """Take a curriculum from the `state_dict` of an env with other settings, and start new episodes."""
        episodic = {id(buffer) for buffer in self.sim._episodic}
        for name, saved in _under("buffer/", state["tensors"]).items():
            own = self.sim._buffers.get(name)
            lasting = name == "env/total_steps" or not name.startswith(("env/", "randomize/"))
            if own is None or not lasting or id(own) in episodic or own.shape[1:] != saved.shape[1:]:
                continue
            own.copy_(saved[torch.arange(len(own)) % len(saved)] if own.ndim else saved)
        self.reset()

    def _settings(self) -> dict[str, Any]:
        """What a state depends on, but its tensors' shapes do not show."""
        randomized = sorted({setting.field for setting in self.cfg.randomize or ()})
        engine = type(self.backend).__name__
        return {"engine": engine, "sim_dt": self.cfg.sim_dt, "decimation": self.decimation, "randomize": randomized}

    def _save(self) -> State:
        state = {f"backend/{key}": value for key, value in self.backend.state_dict().items()}
        state |= {f"buffer/{name}": buffer.clone() for name, buffer in self.sim._buffers.items()}
        return state | {"generator": self._draws.generator.get_state(), "draws": self._draws.block.clone()}

    def _load(self, state: State) -> None:
        self.backend.load_state_dict({key: x.to(self.sim.device) for key, x in _under("backend/", state).items()})
        self.backend.render()
        for name, saved in _under("buffer/", state).items():
            self.sim._buffers[name].copy_(saved)
        self._draws.generator.set_state(state["generator"].cpu())
        if "draws" in state:
            self._draws.block.copy_(state["draws"])

    def _rehearse(self, run: Runner, steps: int = 3) -> None:
        """Take steps with random actions, in the second of which half of the envs run out of time."""
        program = self._program
        program.ended.fill_(True)
        self._start_episodes(run_eagerly)
        for step in range(steps):
            program.action.copy_(self.sim.uniform(-1.0, 1.0, program.action.shape))
            program.head_start[::2] = program.max_steps * (step == 1)
            self._advance(run, rehearsal=True)

    @contextlib.contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        state, attributes = self._save(), dict(vars(self.task))
        tensors = {name: (x, x._version, x.clone()) for name, x in attributes.items() if isinstance(x, Tensor)}
        yield
        vars(self.task).update(attributes)
        for name, (tensor, version, saved) in tensors.items():
            if tensor._version != version:
                tensor.copy_(saved)
                self.sim._adopt(f"task/{name}", tensor)
        self.sim._rewind(since=_under("buffer/", state))
        self._load(state)


def _under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
