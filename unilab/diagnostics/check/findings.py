"""Runs a task on the pretend GPU, to find what would fail or be slow on a real one, or be silently wrong."""

import dataclasses
import functools
import re
import traceback
from collections.abc import Callable

import torch

from unilab.backends.registry import choose_backend
from unilab.config.env import EnvCfg
from unilab.diagnostics.check.line_tracing import Finding, WatchedContext, WatchedGpu, is_the_tasks, locate
from unilab.diagnostics.check.pretend_backend import PretendGpuBackend
from unilab.diagnostics.check.start_states import start_state_notes
from unilab.env.building import build_stepper
from unilab.env.layout import Layout, to_plain
from unilab.env.scene import build_scene
from unilab.env.task import Task
from unilab.env.torch_env import TorchEnv, stepper_of
from unilab.errors import ConfigError, NonFiniteError, TaskError, UnilabError

_NUM_ENVS = 23  # a prime that no other size is likely to equal
_STEPS = 60
_METHODS = {"action": "act", "ctrl": "act", "reward": "rewards", "observation": "observe"}  # by a NaN's source
_TOLERANCE = 0.05  # of a term's size, in the median env: a few may differ by when a contact begins


def check(make_task: Callable[[], Task], cfg: EnvCfg, other_backends: list[str]) -> list[Finding]:
    """Only the lines that run in the first steps and resets are seen. `other_backends` are compared with cpu."""
    watched, cfg = WatchedGpu(), _on_the_cpu(cfg)
    task, as_on_a_gpu = make_task(), dataclasses.replace(cfg, backend="mujoco", device="cuda", on_divergence="raise")
    try:
        with watched:
            layout = _exercise(task, as_on_a_gpu, watched)
        found_later = _misshapen(task, layout, TorchEnv(make_task(), dataclasses.replace(cfg, num_envs=2)).layout)
        for name in [] if watched.findings or found_later else other_backends:
            other = dataclasses.replace(cfg, backend=name, device="cpu", graphs="on" if name == "mjwarp" else "off")
            found_later += _disagreements(TorchEnv(make_task(), cfg), make_task(), other)
    except Exception as error:  # the task's own code may raise anything
        found_later = [_from_error(task, error)]
    return sorted({*watched.findings.values(), *found_later})


def notes(make_task: Callable[[], Task], cfg: EnvCfg) -> list[str]:
    """What is no fault, but worth knowing."""
    env = TorchEnv(make_task(), _on_the_cpu(cfg))
    return [*env.task.check_notes(env.sim), *start_state_notes(env), *warp_speed_notes(make_task(), cfg)]


def warp_speed_notes(task: Task, cfg: EnvCfg) -> list[str]:
    """What keeps the task from MuJoCo Warp's fastest solver. Nothing if Warp cannot run it, which is said elsewhere."""
    try:
        choose_backend("mjwarp", "cpu")
        from unilab.backends.mjwarp.limits import speed_notes

        return speed_notes(build_scene(task, cfg).model, cfg.mjwarp_njmax, cfg.deterministic)
    except ConfigError:
        return []


def _on_the_cpu(cfg: EnvCfg) -> EnvCfg:
    return dataclasses.replace(cfg, num_envs=_NUM_ENVS, backend="cpu", device=None, graphs="off", compile=False)


def _exercise(task: Task, cfg: EnvCfg, gpu: WatchedGpu) -> Layout:
    """Random play, with episodes that end in a few envs at a time. Following every line is slow, so not always."""
    backend, context = functools.partial(PretendGpuBackend.create, gpu), functools.partial(WatchedContext, gpu)
    stepper = build_stepper(task, cfg, make_backend=backend, make_context=context)
    segments, generator = stepper.segments, torch.Generator().manual_seed(0)
    for step in range(_STEPS):
        gpu.following_lines = step % 20 < 2 or step == _STEPS - 1
        if step % 20 == 1:
            segments.time_limit_offset[step % 3 :: 3] = segments.max_steps
        segments.action.copy_(_action(task, generator))
        stepper.step()
    stepper.monitor.check()
    return segments.observations.layout()


def _action(task: Task, generator: torch.Generator) -> torch.Tensor:
    return min(1.0, task.action_limit) * (2 * torch.rand(_NUM_ENVS, task.num_actions, generator=generator) - 1)


def _misshapen(task: Task, layout: Layout, with_fewer_envs: Layout) -> list[Finding]:
    other = to_plain(with_fewer_envs)["observations"]
    return [
        Finding(*locate(task, "observe", term), "wrong shape", f"the width of {term!r} grows with num_envs")
        for group, widths in to_plain(layout)["observations"].items()
        for term, width in widths.items()
        if width != other[group][term]
    ]


def _disagreements(env: TorchEnv, task: Task, cfg: EnvCfg) -> list[Finding]:
    """Single steps from the same state, so that chaos has no time to act."""
    try:
        other = TorchEnv(task, cfg)
    except ConfigError as error:
        return [Finding(*locate(task, "build"), "backends disagree", str(error))]
    generator, everyone = torch.Generator().manual_seed(0), torch.ones(env.num_envs, dtype=torch.bool)
    findings = {}
    for _ in range(3):
        for name in ("qpos", "qvel"):
            other.sim.write(name, getattr(env.sim, name), everyone)
        action = _action(env.task, generator)
        ours, theirs = _terms(env, action), _terms(other, action)
        for (method, term), values in ours.items():
            gap = float((values - theirs[method, term]).norm(dim=1).median())
            if gap > 1e-4 + _TOLERANCE * float(values.norm(dim=1).mean()):
                detail = f"after one step from the same state, {term!r} differs by {gap:.3g} on {cfg.backend} and cpu"
                findings[term] = Finding(*locate(task, method, term), "backends disagree", detail)
    return list(findings.values())


def _terms(env: TorchEnv, action: torch.Tensor) -> dict[tuple[str, str], torch.Tensor]:
    final = env.step(action).info["final_obs"]
    terms: dict[tuple[str, str], torch.Tensor] = {}
    for group, places in env.layout.observations.items():
        latest = final[group].chunk(env.layout.history[group], dim=1)[-1]
        terms |= {("observe", term): latest[:, place].flatten(1) for term, place in places.items()}
    rewards = stepper_of(env).context.call("rewards", env.task.rewards)
    return terms | {("rewards", term): values.float()[:, None] for term, values in rewards.items()}


def _from_error(task: Task, error: Exception) -> Finding:
    message = str(error) if isinstance(error, UnilabError) else f"{type(error).__name__}: {error}"
    is_misshapen = error.wrong_shape if isinstance(error, TaskError) else _is_torchs_shape_error(error)
    kind, stack = "wrong shape" if is_misshapen else "error", list(traceback.walk_tb(error.__traceback__))
    if isinstance(error, ConfigError) and any(frame.f_code is build_scene.__code__ for frame, _ in stack):
        raise error  # a model or a setting, and no line of the task's
    if frames := [(frame, line) for frame, line in stack if is_the_tasks(frame)]:
        return Finding(frames[-1][0].f_code.co_filename, frames[-1][1], kind, message)
    if isinstance(error, TaskError):
        return Finding(*locate(task, error.method or "build", error.term), kind, message)
    if isinstance(error, NonFiniteError):
        return Finding(*locate(task, _METHODS[error.source], error.term), kind, message)
    if isinstance(error, ConfigError):
        raise error
    return Finding(*locate(task, "build"), kind, message)


def _is_torchs_shape_error(error: Exception) -> bool:
    """Torch has no class of error for it."""
    return not isinstance(error, UnilabError) and bool(re.search("shape|size of tensor", str(error)))
