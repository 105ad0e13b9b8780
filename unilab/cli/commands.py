"""The commands. Each prints for people, and returns what `--json` prints instead.

Each imports what it needs as late as it can, so that a typo is reported before torch has loaded.
"""

import argparse
import gc
import os
import shlex
import sys
import time
import webbrowser
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

import unilab
from unilab.backends.registry import backend_names
from unilab.cli.arguments import command_settings, read_settings, sweep
from unilab.cli.progress import progress_display
from unilab.common.files import output_path
from unilab.common.signals import stop_requests
from unilab.config.env import Count
from unilab.config.presets import CONFIG_DIR, Presets
from unilab.config.resolver import env_cfg
from unilab.config.task_registry import task_names
from unilab.errors import ConfigError, TrainingError, UnilabError

if TYPE_CHECKING:
    from unilab.learning.plan import Plan
    from unilab.learning.train import Progress

_Side = Annotated[int, Field(ge=16, le=4096, multiple_of=2)]


@dataclass
class EvalCfg:
    episodes: Count = 100
    env: dict[str, Any] = field(default_factory=dict)
    task: dict[str, Any] = field(default_factory=dict)


@dataclass
class PlayCfg:
    video: str | None = None
    frames: Annotated[int, Field(ge=1, le=100_000)] | None = None
    width: _Side = 640
    height: _Side = 480
    camera: str | None = None
    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = 8080
    browser: bool = True
    env: dict[str, Any] = field(default_factory=dict)
    task: dict[str, Any] = field(default_factory=dict)


@dataclass
class ExportCfg:
    out: str | None = None


def train(args: argparse.Namespace) -> dict[str, Any]:
    """A sweep checks every run's settings before the first starts. A run that fails does not stop the rest."""
    jobs = sweep(args.settings) if args.multirun else [args.settings]
    requests = [read_settings(words) for words in jobs]
    env_cfg(requests[0][1].get("env", {}))
    from unilab.learning.plan import plan_training

    plans = [plan_training(task, given, args.config_dir) for task, given in requests]
    if not args.multirun:
        return _train(plans[0])
    shares_folder = len({plan.cfg.run_dir for plan in plans}) < len(plans) or len(plans) == 1
    runs, failures = [], []
    for index, (words, plan) in enumerate(zip(jobs, plans, strict=True)):
        cfg = plan.cfg
        if cfg.resume and not cfg.run_dir and sum(other.cfg.resume == cfg.resume for other in plans) > 1:
            raise ConfigError(f"This sweep branches from {cfg.resume}. Give the branches a folder with run_dir=DIR.")
        cfg.run_dir = str(Path(cfg.run_dir, str(index))) if cfg.run_dir and shares_folder else cfg.run_dir
        print(f"Run {index + 1} of {len(jobs)}: {shlex.join(words)}")
        try:
            runs.append({"settings": words, **_train(plan)})
        except UnilabError as error:
            print(f"error: {error}", file=sys.stderr)
            failures.append(f"{shlex.join(words)}: {error}")
        gc.collect()  # the next run needs this one's memory
        if runs and runs[-1]["stopped_by"].startswith("SIG"):
            break
    if failures:
        raise TrainingError(f"{len(failures)} of {len(jobs)} runs failed. The first was {failures[0]}")
    return {"runs": runs}


def _train(plan: "Plan") -> dict[str, Any]:
    from unilab.learning.train import run_plan

    started, stream, requests = time.monotonic(), sys.stdout, list[str]()

    def report(progress: "Progress") -> None:
        show(progress.stats)
        if getattr(stream, "is_lost", False):
            requests.append("SIGPIPE")

    with progress_display(plan.cfg.iterations, plan.cfg.max_seconds, stream) as show:
        run = run_plan(plan, report, requests)
    folder, seconds = shlex.quote(str(run.dir)), time.monotonic() - started
    print(f"Trained to iteration {run.iteration}, {run.env_steps:,} env steps, in {seconds:.0f} s.")
    if run.iteration < plan.cfg.iterations:
        print(f"Stopped by {run.stopped_by}. To resume training: unilab train resume={folder}")
    print(f"Next: unilab eval {folder}")
    counts = {"iteration": run.iteration, "env_steps": run.env_steps, "seconds": seconds}
    return {"run_dir": str(run.dir), **counts, "stopped_by": run.stopped_by}


def evaluate(args: argparse.Namespace) -> dict[str, Any]:
    task, cfg = command_settings(EvalCfg, args.settings)
    result = unilab.evaluate(args.run, cfg.episodes, cfg.task, task=task, env=cfg.env)
    print(f"{result['episodes']} episodes of the policy from iteration {result['iteration']}")
    rows = {"mean return": result["mean_return"], "mean length": result["mean_length"], **result["metrics"]}
    for name, value in rows.items():
        print(f"  {name:<{max(map(len, rows))}}  {value:.4g}")
    return dict(result)


def play(args: argparse.Namespace) -> dict[str, Any]:
    task, cfg = command_settings(PlayCfg, args.settings)
    path = output_path("video", cfg.video, ".mp4") if cfg.video else None
    for key in ("host", "port") if path else ("frames", "width", "height", "camera"):
        if getattr(cfg, key) != getattr(PlayCfg, key):
            raise ConfigError(f"{key}= is for {'the viewer. Drop' if path else 'a video. Add'} video=FILE.mp4.")
    from unilab.common.mjmodel import object_id
    from unilab.learning.play import Player
    from unilab.viewing.video import Painter

    def announce(url: str) -> None:
        print(f"The viewer is at {url}. Press Ctrl-C to end it.", flush=True)
        if cfg.browser and (sys.platform != "linux" or os.getenv("DISPLAY") or os.getenv("WAYLAND_DISPLAY")):
            webbrowser.open(url)

    env, policy = unilab.load(args.run, cfg.task, task=task, **{"num_envs": 1 if path else 4, **cfg.env})
    with env:
        if path is None:
            with stop_requests("Closing the viewer.", []) as requests:
                return {"url": Player(env, policy).serve(cfg.host, cfg.port, announce, lambda: bool(requests))}
        painter = Painter(cfg.width, cfg.height, object_id(env.sim.model, "camera", cfg.camera) if cfg.camera else None)
        clips = Player(env, policy).record(painter, path, cfg.frames)
    print(f"Wrote {path}: {clips.frames} frames, {clips.frames / clips.rate:.1f} s.")
    return {"video": str(path), "frames": clips.frames, "frames_per_second": clips.rate}


def export(args: argparse.Namespace) -> dict[str, Any]:
    task, cfg = command_settings(ExportCfg, args.settings)
    from unilab.learning.export import write_onnx

    path, metadata = write_onnx(args.run, cfg.out, task)
    print(f"Wrote {path}: the policy from iteration {metadata['iteration']}.")
    if metadata["action_scale"] is None:
        print("The task's actions are not a fixed scale and offset of its controls, so the metadata gives none.")
    return {"path": str(path), "metadata": metadata}


def list_all(args: argparse.Namespace) -> dict[str, Any]:
    result = {"tasks": task_names(), "backends": backend_names(), "algos": Presets().names("algo")}
    for kind, names in result.items():
        print(f"{kind}:")
        for name in names:
            print(f"  {name:<{max(map(len, names))}}  {_summary(kind.removesuffix('s'), name)}".rstrip())
    return result


def _summary(group: str, name: str) -> str:
    """The comment that opens a shipped YAML file."""
    path = CONFIG_DIR / group / f"{name}.yaml"
    lines = path.read_text("utf-8").splitlines() if path.is_file() else []
    return next((line.removeprefix("# ") for line in lines if not line.startswith("# @")), "")
