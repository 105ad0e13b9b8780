"""The commands. Each prints for people, and returns what `--json` prints instead.

Each imports what it needs as late as it can, so that a typo is reported before torch has loaded.
"""

import argparse
import contextlib
import os
import shlex
import signal
import sys
import webbrowser
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from unilab.backends.registry import backend_names
from unilab.cli.overrides import run_settings, sweep, training_config
from unilab.cli.progress import progress_display
from unilab.env.config import Count
from unilab.errors import ConfigError, TrainingError, UnilabError
from unilab.files import output_path
from unilab.learning.config import TrainCfg
from unilab.tasks.registry import CONFIG_DIR, task_names

_SAVING = "Stopping after this iteration, with a checkpoint. Press Ctrl-C again to quit now."
_Side = Annotated[int, Field(ge=16, le=4096, multiple_of=2)]


@dataclass
class _EvalCfg:
    episodes: Count = 100
    env: dict[str, Any] = field(default_factory=dict)
    task: dict[str, Any] = field(default_factory=dict)


@dataclass
class _PlayCfg:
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
class _ExportCfg:
    out: str | None = None


def train(args: argparse.Namespace) -> dict[str, Any]:
    if args.multirun:
        return _train_sweep(args)
    cfg = training_config(args.settings, args.config_dir)
    with _stop_requests(_SAVING) as stop:
        return _train(cfg, stop)


def _train(cfg: TrainCfg, stop: Callable[[], bool]) -> dict[str, Any]:
    from unilab.learning.train import train as run_training

    with progress_display(cfg.iterations, sys.stdout) as show:
        result = run_training(cfg, show, stop)
    folder = shlex.quote(str(result.run_dir))
    print(f"Trained to iteration {result.iteration}, {result.env_steps:,} env steps, in {result.seconds:.0f} s.")
    if result.iteration < cfg.iterations:
        print(f"To carry on: unilab train resume={folder}")
    print(f"Next: unilab eval {folder}")
    return {
        "run_dir": str(result.run_dir),
        "iteration": result.iteration,
        "env_steps": result.env_steps,
        "seconds": result.seconds,
    }


def _train_sweep(args: argparse.Namespace) -> dict[str, Any]:
    """Every run's settings are checked before the first starts. A run that fails does not stop the rest."""
    jobs = sweep(args.settings)
    configs = [training_config(words, args.config_dir) for words in jobs]
    shares_folder = len({cfg.run_dir for cfg in configs}) < len(configs) or len(configs) == 1
    runs, failures = [], []
    with _stop_requests(_SAVING) as stop:
        for index, (words, cfg) in enumerate(zip(jobs, configs, strict=True)):
            if cfg.resume and not cfg.run_dir and sum(other.resume == cfg.resume for other in configs) > 1:
                raise ConfigError(
                    f"This sweep branches from {cfg.resume}. Give the branches a folder with run_dir=DIR."
                )
            cfg.run_dir = str(Path(cfg.run_dir, str(index))) if cfg.run_dir and shares_folder else cfg.run_dir
            print(f"Run {index + 1} of {len(jobs)}: {shlex.join(words)}")
            try:
                runs.append({"settings": words, **_train(cfg, stop)})
            except UnilabError as error:
                print(f"error: {error}", file=sys.stderr)
                failures.append(f"{shlex.join(words)}: {error}")
            if stop():
                break
    if failures:
        raise TrainingError(f"{len(failures)} of {len(jobs)} runs failed. The first was {failures[0]}")
    return {"runs": runs}


def evaluate(args: argparse.Namespace) -> dict[str, Any]:
    cfg = run_settings(_EvalCfg, args.settings)
    from unilab.learning.evaluate import envs_for
    from unilab.learning.evaluate import evaluate as run_evaluation
    from unilab.learning.policy import load

    env, policy = load(args.run, cfg.task, **{"num_envs": envs_for(cfg.episodes), **cfg.env})
    with env:
        result = run_evaluation(env, policy, cfg.episodes)
    print(f"{result['episodes']} episodes of the policy from iteration {result['iteration']}, on {env.cfg.backend}")
    rows = {"mean return": result["mean_return"], "mean length": result["mean_length"], **result["metrics"]}
    for name, value in rows.items():
        print(f"  {name:<{max(map(len, rows))}}  {value:.4g}")
    return result


def play(args: argparse.Namespace) -> dict[str, Any]:
    cfg = run_settings(_PlayCfg, args.settings)
    path = output_path("video", cfg.video, ".mp4") if cfg.video else None
    for key in ("host", "port") if path else ("frames", "width", "height", "camera"):
        if getattr(cfg, key) != getattr(_PlayCfg, key):
            raise ConfigError(f"{key}= is for {'the viewer. Drop' if path else 'a video. Add'} video=FILE.mp4.")
    from unilab.learning.play import Player
    from unilab.learning.policy import load
    from unilab.viewing.video import Painter

    def announce(url: str) -> None:
        print(f"The viewer is at {url}. Press Ctrl-C to end it.", flush=True)
        if cfg.browser and (sys.platform != "linux" or os.getenv("DISPLAY") or os.getenv("WAYLAND_DISPLAY")):
            webbrowser.open(url)

    env, policy = load(args.run, cfg.task, **{"num_envs": 1 if path else 4, **cfg.env})
    with env:
        if path is None:
            with _stop_requests("Closing the viewer.") as stop:
                return {"url": Player(env, policy).serve(cfg.host, cfg.port, announce, stop)}
        painter = Painter(cfg.width, cfg.height, env.sim._id("camera", cfg.camera) if cfg.camera else None)
        clips = Player(env, policy).record(painter, path, cfg.frames)
    print(f"Wrote {path}: {clips.frames} frames, {clips.frames / clips.rate:.1f} s.")
    return {"video": str(path), "frames": clips.frames, "frames_per_second": clips.rate}


def export(args: argparse.Namespace) -> dict[str, Any]:
    cfg = run_settings(_ExportCfg, args.settings)
    from unilab.learning.run import open_run

    path = output_path("out", cfg.out or str(open_run(args.run).folder / "policy.onnx"), ".onnx")
    from unilab.learning.export import export as write_onnx

    metadata = write_onnx(args.run, path)
    print(f"Wrote {path}: the policy from iteration {metadata['iteration']}.")
    if metadata["action_scale"] is None:
        print("The task's actions are not a fixed scale and offset of its controls, so the metadata gives none.")
    return {"path": str(path), "metadata": metadata}


def list_all(args: argparse.Namespace) -> dict[str, Any]:
    algos = sorted(path.stem for path in (CONFIG_DIR / "algo").glob("*.yaml"))
    result = {"tasks": task_names(), "backends": backend_names(), "algos": algos}
    for kind, names in result.items():
        print(f"{kind}:")
        for name in names:
            print(f"  {name:<12}{_summary(kind.removesuffix('s'), name)}".rstrip())
    return result


def _summary(group: str, name: str) -> str:
    """The comment that opens a shipped YAML file."""
    path = CONFIG_DIR / group / f"{name}.yaml"
    lines = path.read_text("utf-8").splitlines() if path.is_file() else []
    return next((line.removeprefix("# ") for line in lines if not line.startswith("# @")), "")


@contextlib.contextmanager
def _stop_requests(message: str) -> Iterator[Callable[[], bool]]:
    """The first Ctrl-C or SIGTERM asks the work to end in good order. A second Ctrl-C is obeyed at once."""
    received: list[int] = []

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def request(number: int, _frame: object) -> None:
        received.append(number)
        # A second SIGTERM changes nothing: Slurm and torchrun each send one.
        signal.signal(signal.SIGINT, previous[signal.SIGINT])
        os.write(2, f"\n{message}\n".encode())  # `print` may be what the signal interrupted

    previous = {number: signal.signal(number, request) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield lambda: bool(received)
    finally:
        restore()
