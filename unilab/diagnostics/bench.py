"""Times a task on a backend, beside the bare engine, and gives no speed for a simulation that is unsound."""

import contextlib
import dataclasses
import gc
import itertools
import statistics
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from unilab.common.memory import free_memory
from unilab.config.env import EnvCfg
from unilab.cuda.rules import CudaRules
from unilab.diagnostics.check.findings import warp_speed_notes
from unilab.env.task import Task
from unilab.env.torch_env import TorchEnv, stepper_of
from unilab.errors import CapacityError, DivergenceError, NonFiniteError, PhysicsWarning

_ROUNDS = 5
_TRIAL_SECONDS = 1.0  # of simulated time, before any timing: an unstable model shows itself in this
_MIN_TRIAL_STEPS = 50
_PAYS = 0.9  # more envs have stopped paying at this share of the best speed


def sweep(make_task: Callable[[], Task], configs: list[EnvCfg], seconds: float) -> dict[str, Any]:
    """One backend at several sizes. `seconds` is about how long each is timed for."""
    began = time.perf_counter()
    env = TorchEnv(make_task(), dataclasses.replace(configs[0], num_envs=min(8, configs[0].num_envs), recorder_steps=0))
    result: dict[str, Any] = {"backend": env.cfg.backend, "device": str(env.sim.device)}
    result |= {"first_start_seconds": time.perf_counter() - began, "points": []}
    with _faults_into(result), env:
        _exercise(env, max(_MIN_TRIAL_STEPS, round(_TRIAL_SECONDS / env.dt)))
        _host_reads(env)  # its first use loads much of torch, which is not the env's memory
    result["compile_seconds"] = env.backend.compile_seconds()
    result["notes"] = warp_speed_notes(make_task(), configs[0]) if env.cfg.backend == "mjwarp" else []
    device, baseline = env.sim.device, _memory_in_use(env.sim.device)
    for cfg in [] if "fault" in result else sorted(configs, key=lambda cfg: cfg.num_envs):
        point: dict[str, Any] = {"num_envs": cfg.num_envs}
        with _faults_into(point):
            point |= _measure(make_task(), cfg, seconds, baseline)
        result["points"].append(point)
        if "fault" in point:
            return result | {"fault": point["fault"], "points": [point]}  # it casts doubt on the smaller sizes too
    if points := result["points"]:
        best = max(point["env_steps_per_second"] for point in points)
        enough = next(point for point in points if point["env_steps_per_second"] >= _PAYS * best)
        result["stops_paying_at"] = None if enough is points[-1] else enough["num_envs"]
        each = points[-1]["memory_bytes"] / points[-1]["num_envs"]
        telling = points[-1]["memory_bytes"] > 2**20 and points[-1]["num_envs"] >= 256  # else fixed costs swamp it
        result["fits_in_memory"] = int(free_memory(device) / each) if telling else None
    return result


@contextlib.contextmanager
def _faults_into(result: dict[str, Any]) -> Iterator[None]:
    """A single divergence or overflow counts, for which an env only warns."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", PhysicsWarning)
            yield
    except (PhysicsWarning, DivergenceError, CapacityError, NonFiniteError) as error:
        result["fault"] = str(error)


def _measure(task: Task, cfg: EnvCfg, seconds: float, baseline: int) -> dict[str, Any]:
    began = time.perf_counter()
    with TorchEnv(task, cfg) as env:
        start_seconds = time.perf_counter() - began - env.backend.compile_seconds()
        stepper_of(env).stagger_time_limits()  # as in training, nearly every step then has a reset
        _exercise(env, 2)
        pace = _timed(env, lambda: _exercise(env, 3)) / 3
        steps = min(max(3, round(seconds / _ROUNDS / pace)), 2000)
        usage = _peak_usage(env, min(20, 2 * steps))
        memory = max(0, _memory_in_use(env.sim.device) - baseline)
        ours, bare = zip(*(_round(env, steps) for _ in range(_ROUNDS)), strict=True)
        reads, segments = _host_reads(env), _segment_seconds(env, min(steps, 20))
    rate = steps * env.num_envs / statistics.median(ours)
    shares = [theirs / mine for mine, theirs in zip(ours, bare, strict=True) if theirs]
    return {
        "env_steps_per_second": rate,
        "physics_steps_per_second": rate * env.decimation,
        "real_time_factor": rate * env.dt,
        "share_of_bare_engine": statistics.median(shares) if shares else None,
        "segment_seconds": segments,
        "host_reads_per_step": reads,
        "usage": usage,
        "memory_bytes": memory,
        "start_seconds": start_seconds,
        "compile_seconds": env.backend.compile_seconds(),
    }


def _actions(env: TorchEnv, steps: int) -> list[Tensor]:
    """Random ones, of which a few are used in turn."""
    drawn = min(1.0, env.action_limit) * env.sim.uniform(-1.0, 1.0, (min(steps, 31), env.num_envs, env.num_actions))
    return list(itertools.islice(itertools.cycle(drawn.to(env.device)), steps))


def _exercise(env: TorchEnv, steps: int) -> None:
    for action in _actions(env, steps):
        env.step(action)


def _timed(env: TorchEnv, work: Callable[[], object]) -> float:
    wait = (lambda: None) if env.device.type == "cpu" else lambda: torch.accelerator.synchronize(env.device)
    wait()
    began = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - began


def _round(env: TorchEnv, steps: int) -> tuple[float, float | None]:
    """Seconds for the env, and for the engine alone from the same state with the same controls."""
    actions, controls = _actions(env, steps), []
    bare = env.backend.bare_stepper(env.decimation)

    def play() -> None:
        for action in actions:
            env.step(action)
            controls.append(stepper_of(env).segments.ctrl.clone())

    return _timed(env, play), bare and _timed(env, lambda: [bare(ctrl) for ctrl in controls])


def _host_reads(env: TorchEnv) -> float:
    """Per step, of tensors that are on a device or, for an engine that is not on the host, would be."""
    actions, reads = _actions(env, 4), []
    with CudaRules(lambda x: reads.append(x.tensor) if x.kind != "host copy" and x.tensor is not None else None):
        for action in actions:
            env.step(action)
    return sum(not env.backend.capabilities.on_host or x.device.type != "cpu" for x in reads) / len(actions)


def _peak_usage(env: TorchEnv, steps: int) -> dict[str, dict[str, float | None]]:
    peaks: dict[str, dict[str, Any]] = {}
    for action in _actions(env, steps):
        env.step(action)
        for name, (used, room) in env.backend.buffer_usage().items():
            peaks[name] = {"peak": max(used, peaks.get(name, {}).get("peak", 0)), "room": room}
    return peaks


def _segment_seconds(env: TorchEnv, steps: int) -> dict[str, float]:
    """Per step. It waits for the device around each part, so on a GPU they add up to more than a step."""
    seconds: dict[str, float] = defaultdict(float)

    def clocked(name: str, work: Callable[[], None]) -> None:
        seconds[name] += _timed(env, work) / steps

    stepper = stepper_of(env)
    unclocked, stepper.run_part = stepper.run_part, clocked
    total = _timed(env, lambda: _exercise(env, steps)) / steps
    stepper.run_part = unclocked
    return dict(seconds) | {"other": total - sum(seconds.values())}


def _memory_in_use(device: torch.device) -> int:
    gc.collect()
    if device.type != "cuda":
        return psutil.Process().memory_info().rss
    free, total = torch.cuda.mem_get_info(device)
    return total - free


def plot(results: list[dict[str, Any]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for result in results:
        sizes, rates = zip(*((x["num_envs"], x["env_steps_per_second"]) for x in result["points"]), strict=True)
        axes.plot(sizes, rates, marker="o", label=f"{result['backend']} on {result['device']}")
    axes.set_xscale("log", base=2)
    axes.set(xlabel="envs", ylabel="env steps per second", ylim=(0, None))
    axes.set_title(title, parse_math=False)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110, format="png")
