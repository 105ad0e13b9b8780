"""The commands. Each prints for people, and returns what `--json` prints instead.

Each imports what it needs as late as it can, so that a typo is reported before torch has loaded.
"""

import argparse
import contextlib
import functools
import os
import shlex
import sys
import webbrowser
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

import unilab
from unilab.backends.registry import backend_names
from unilab.cli.arguments import RunCfg, command_settings, read_settings
from unilab.cli.progress import train_with_progress
from unilab.cli.reports import table
from unilab.cli.sweep import run_sweep
from unilab.common.files import output_path
from unilab.common.signals import stop_requests
from unilab.config.env import Count
from unilab.config.presets import CONFIG_DIR, Presets
from unilab.config.resolver import env_cfg
from unilab.config.task_registry import task_names
from unilab.errors import ConfigError

_Side = Annotated[int, Field(ge=16, le=4096, multiple_of=2)]


@dataclass
class EvalCfg(RunCfg):
    episodes: Count = 100


@dataclass
class PlayCfg(RunCfg):
    video: str | None = None
    frames: Annotated[int, Field(ge=1, le=100_000)] | None = None
    width: _Side = 640
    height: _Side = 480
    camera: str | None = None
    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = 8080
    browser: bool = True


@dataclass
class ExportCfg:
    format: Literal["policy", "controller", "unitree", "reference"] = "policy"
    out: str | None = None
    trust_code: bool = False
    task: dict[str, Any] = field(default_factory=dict)


def train(args: argparse.Namespace) -> dict[str, Any]:
    if args.multirun:
        return run_sweep(args.settings, args.config_dir)
    task, given = read_settings(args.settings)
    env_cfg(given.get("env", {}))
    from unilab.learning.plan import plan_training

    result = train_with_progress(plan_training(task, given, args.config_dir), [])
    print(f"Next: unilab eval {shlex.quote(result['run_dir'])}")
    return result


def evaluate(args: argparse.Namespace) -> dict[str, Any]:
    task, cfg = command_settings(EvalCfg, args.settings)
    result = unilab.evaluate(args.run, cfg.episodes, cfg.task, task=task, trust_code=cfg.trust_code, env=cfg.env)
    print(f"{result['episodes']} episodes of the policy from iteration {result['iteration']}")
    by_agent = {f"  of {agent}": value for agent, value in result.get("agent_returns", {}).items()}
    rows = {"mean return": result["mean_return"], **by_agent, "mean length": result["mean_length"], **result["metrics"]}
    for name, value in rows.items():
        print(f"  {name:<{max(map(len, rows))}}  {value:.4g}")
    if len(clips := result.get("clips", [])) > 1:
        lines = [[_printable(x["name"]), *(f"{value:.3g}" for value in x["metrics"].values())] for x in clips]
        print(f"By clip (episodes of each: {clips[0]['episodes']})")
        table([["clip", *clips[0]["metrics"]], *lines], left=(0,))
    return dict(result)


def play(args: argparse.Namespace) -> dict[str, Any]:
    task, cfg = command_settings(PlayCfg, args.settings)
    path = output_path("video", cfg.video, ".mp4") if cfg.video else None
    for key in ("host", "port") if path else ("frames", "width", "height", "camera"):
        if getattr(cfg, key) != getattr(PlayCfg, key):
            raise ConfigError(f"{key}= is for {'the viewer. Drop' if path else 'a video. Add'} video=FILE.mp4.")
    from unilab.common.mjmodel import object_id
    from unilab.learning.play import Player
    from unilab.viewing.video import VideoWriter

    def announce(url: str) -> None:
        print(f"The viewer is at {url}. Press Ctrl-C to end it.", flush=True)
        if cfg.browser and (sys.platform != "linux" or os.getenv("DISPLAY") or os.getenv("WAYLAND_DISPLAY")):
            webbrowser.open(url)

    settings = {"num_envs": 1 if path else 4, **cfg.env}
    load = functools.partial(unilab.load, task_options=cfg.task, task=task, trust_code=cfg.trust_code, **settings)
    with contextlib.closing(Player(Path(args.run).expanduser(), load, cfg.task)) as player:
        if path is None:
            with stop_requests("Closing the viewer.", []) as requests:
                return {"url": player.serve(cfg.host, cfg.port, announce, lambda: bool(requests))}
        writer = VideoWriter(
            cfg.width, cfg.height, object_id(player.env.sim.model, "camera", cfg.camera) if cfg.camera else None
        )
        clips = player.record(writer, path, cfg.frames)
    print(f"Wrote {path}: {clips.frames} frames, {clips.frames / clips.rate:.1f} s.")
    return {"video": str(path), "frames": clips.frames, "frames_per_second": clips.rate}


def export(args: argparse.Namespace) -> dict[str, Any]:
    task, cfg = command_settings(ExportCfg, args.settings)
    from unilab.deploy.export import write_export
    from unilab.deploy.policy_file import agent_path

    path, metadata = write_export(args.run, cfg.out, cfg.format, task, cfg.trust_code, cfg.task)
    if cfg.format == "reference":
        print(f"Wrote {path}: a row for each step of {', '.join(map(_printable, metadata['clips']))}.")
    else:
        print(f"Wrote {path}: the policy from iteration {metadata['iteration']}.")
    if cfg.format == "controller":
        print(f"It gives the env's targets. Its inputs are {', '.join(metadata['start'])} and state.")
    for agent in metadata.get("agents", ()):
        print(f"Wrote {agent_path(path, agent)}: {agent} alone.")
    if cfg.format == "policy" and metadata["action_scale"] is None and not metadata["task"].get("moving_targets"):
        print("The task's actions are not a fixed scale and offset of its controls, so the metadata gives none.")
    return {"path": str(path), "metadata": metadata}


def show_code(args: argparse.Namespace) -> dict[str, Any]:
    """From the checkpoint, since the copies in its folder need not be the same."""
    from unilab.learning.runs.checkpoint import open_checkpoint

    parts = {}
    for role, (name, code) in open_checkpoint(args.run).classes().items():
        # A terminal would obey control characters, and so could be made to hide a line.
        text = "\n".join(_printable(x.decode(errors="backslashreplace")) for x in (code or b"").splitlines())
        print(f"# The {role} is {name!r}, {'with this code:' if code else 'of which the run holds no code.'}\n{text}")
        parts[role] = {"name": name, "code": text if code else None}
    return parts


def _printable(line: str) -> str:
    return "".join(x if x.isprintable() or x == "\t" else ascii(x)[1:-1] for x in line.removeprefix("\ufeff"))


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
