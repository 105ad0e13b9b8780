"""Runs a task on the pretend GPU, to find what would fail or be slow on a real one, or be silently wrong."""

import dataclasses
import re
import traceback
from collections.abc import Callable
from typing import Any

import torch

from unilab.backends.registry import choose_backend
from unilab.diagnostics.gpu_stand_in import GpuStandIn
from unilab.diagnostics.watch import Finding, WatchedGpu, WatchedSim, is_the_tasks, locate
from unilab.env.config import EnvCfg
from unilab.env.scene import apply_time_step, build_scene, with_task_defaults
from unilab.env.task import Task
from unilab.env.torch_env import TorchEnv
from unilab.errors import ConfigError, UnilabError

_NUM_ENVS = 23  # a prime that no other size is likely to equal
_STEPS = 60
_TOLERANCE = 0.05  # of a term's size, in the median env: a few may differ by when a contact begins


def check(make_task: Callable[[], Task], cfg: EnvCfg, other_backends: list[str]) -> list[Finding]:
    """Only the lines that run in the first steps and resets are seen. `other_backends` are compared with cpu."""
    watched = WatchedGpu()

    class Sim(WatchedSim):
        gpu = watched

    class WatchedEnv(TorchEnv):
        _sim_class = Sim

        @staticmethod
        def _create_backend(name: str, *args: Any, **options: Any) -> GpuStandIn:
            return GpuStandIn(watched, *args, **options)

    cfg = dataclasses.replace(cfg, num_envs=_NUM_ENVS, backend="cpu", device=None, graphs="off", compile=False)
    task, as_on_a_gpu = make_task(), dataclasses.replace(cfg, backend="mujoco", device="cuda", on_divergence="raise")
    try:
        with watched, WatchedEnv(task, as_on_a_gpu) as env:
            _exercise(env)
        found_later = _misshapen(env, TorchEnv(make_task(), dataclasses.replace(cfg, num_envs=2)))
        for name in [] if watched.findings or found_later else other_backends:
            other = dataclasses.replace(cfg, backend=name, device="cpu", graphs="on" if name == "mjwarp" else "off")
            found_later += _disagreements(TorchEnv(make_task(), cfg), make_task(), other)
    except Exception as error:  # the task's own code may raise anything
        found_later = [_from_error(task, error)]
    return sorted({*watched.findings.values(), *found_later})


def warp_speed_notes(task: Task, cfg: EnvCfg) -> list[str]:
    """What keeps the task from MuJoCo Warp's fastest solver. Nothing if Warp cannot run it, which is said elsewhere."""
    try:
        choose_backend("mjwarp", "cpu")
        from unilab.backends.mjwarp_limits import speed_notes

        model = build_scene(task, cfg).model
        apply_time_step(model, with_task_defaults(cfg, task))
        return speed_notes(model, cfg.mjwarp_njmax, cfg.deterministic)
    except ConfigError:
        return []


def _exercise(env: TorchEnv) -> None:
    """Random play, with episodes that end in a few envs at a time. Following every line is slow, so not always."""
    program, generator = env._program, torch.Generator().manual_seed(0)
    for step in range(_STEPS):
        env.sim.following_lines = step % 20 < 2 or step == _STEPS - 1
        if step % 20 == 1:
            program.head_start[step % 3 :: 3] = program.max_steps
        env.step(_action(env, generator))


def _action(env: TorchEnv, generator: torch.Generator) -> torch.Tensor:
    drawn = torch.rand(env.num_envs, env.num_actions, generator=generator).to(env.device)
    return min(1.0, env.action_limit) * (2 * drawn - 1)


def _misshapen(env: TorchEnv, smaller: TorchEnv) -> list[Finding]:
    layout, other = env._program.observations.layout, smaller._program.observations.layout
    return [
        Finding(*locate(env.task, "observe", term), "wrong shape", f"the width of {term!r} grows with num_envs")
        for group, widths in layout.items()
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
        action = _action(env, generator)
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
    for group, widths in env._program.observations.layout.items():
        columns = final[group][:, -sum(widths.values()) :].split(list(widths.values()), dim=1)
        terms |= {("observe", term): values.flatten(1) for term, values in zip(widths, columns, strict=True)}
    rewards = env.sim._call("rewards", env.task.rewards)
    return terms | {("rewards", term): values.float()[:, None] for term, values in rewards.items()}


def _from_error(task: Task, error: Exception) -> Finding:
    message = str(error) if isinstance(error, UnilabError) else f"{type(error).__name__}: {error}"
    kind = "wrong shape" if re.search("shape|size of tensor", message) else "error"
    stack = list(traceback.walk_tb(error.__traceback__))
    if isinstance(error, ConfigError) and any(frame.f_code is build_scene.__code__ for frame, _ in stack):
        raise error  # a model or a setting, and no line of the task's
    if frames := [(frame, line) for frame, line in stack if is_the_tasks(frame)]:
        return Finding(frames[-1][0].f_code.co_filename, frames[-1][1], kind, message)
    method, term = re.search(r"(\w+)\(\)", message), re.search(r"[Tt]erm '([^']*)'", message)
    if not method and isinstance(error, ConfigError):
        raise error
    return Finding(*locate(task, method[1] if method else "build", term and term[1]), kind, message)
