"""The commands for the way to a robot: `identify`, `robustness` and `record`."""

import argparse
import contextlib
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import rich.progress
from rich.console import Console

import unilab
from unilab.cli.arguments import RunCfg, command_settings
from unilab.cli.reports import table
from unilab.common.files import in_run, output_path
from unilab.config.env import Count
from unilab.errors import ConfigError


@dataclass
class RobustnessCfg(RunCfg):
    out: str | None = None
    episodes: Count = 20


@dataclass
class RecordCfg(RunCfg):
    out: str | None = None
    steps: Count | None = None


@dataclass
class IdentifyCfg:
    robot: str | None = None
    log: str | None = None
    out: str = "fitted.xml"
    kp: float | dict[str, float] | None = None
    kd: float | dict[str, float] | None = None


def robustness(args: argparse.Namespace) -> dict[str, Any]:
    task, cfg = command_settings(RobustnessCfg, args.settings)
    picture, run = cfg.out and output_path("out", cfg.out, ".png"), Path(args.run).expanduser()
    from unilab.deploy.pictures import draw_report
    from unilab.deploy.stresses import STRESSES

    if not picture and run.exists():
        picture = output_path("out", str(in_run(run, "robustness.png")), ".png")
    with _progress("conditions") as show:
        report = unilab.robustness(
            run, cfg.episodes, cfg.task, task=task, trust_code=cfg.trust_code, on_progress=show, **cfg.env
        )
    conditions = report["conditions"]
    metrics = [x for x in conditions[0]["metrics"] if x != "diverged" or any(y["metrics"][x] for y in conditions)]
    rows, broken = [["condition", "", "return", *metrics, ""]], dict[str, str]()
    for row in conditions:
        name, value = row["name"].replace("_", " "), ""
        if row["value"] is not None:
            value = STRESSES[row["name"]].label.format(row["value"])
        figures = [f"{row['mean_return']:.4g}", *(f"{row['metrics'][x]:.3f}" for x in metrics)]
        rows.append([name, value, *figures, "breaks" * row["breaks"]])
        if row["breaks"]:
            broken.setdefault(name, f"{name} {value}")
    print(f"{report['episodes']} episodes in each condition, with the policy from iteration {report['iteration']}")
    table(rows, left=(0,))
    print(f"It breaks at {'; '.join(broken.values())}." if broken else "It breaks in none of these conditions.")
    if margins := report["margins"]:
        print("Each joint in the nominal condition, over every substep, in N m and rad/s (N and m/s if it slides):")
        rows = [[name, *("-" if x is None else f"{x:.3g}" for x in row.values())] for name, row in margins.items()]
        table([["joint", "peak torque", "RMS torque", "its limit", "peak speed", "its limit"], *rows], left=(0,))
    assert isinstance(picture, Path)
    draw_report(report, picture)
    print(f"The picture is in {picture}.")
    return {**report, "plot": str(picture)}


def record(args: argparse.Namespace) -> dict[str, Any]:
    task, cfg = command_settings(RecordCfg, args.settings)
    import numpy as np

    path = unilab.record(args.run, cfg.out, cfg.steps, cfg.task, task=task, trust_code=cfg.trust_code, **cfg.env)
    with np.load(path) as arrays:
        (steps, envs), names = arrays["time"].shape, arrays.files
    print(f"Wrote {path}: {steps} steps of {envs} envs, with {', '.join(names)}.")
    return {"path": str(path), "steps": steps, "num_envs": envs, "arrays": names}


def identify(args: argparse.Namespace) -> dict[str, Any]:
    task, cfg = command_settings(IdentifyCfg, args.settings)
    if task or not (cfg.robot and cfg.log):
        raise ConfigError("Name the robot and its logs, and no task: unilab identify robot=FILE log=FILE_OR_FOLDER")
    with _progress("fitting") as show:
        result = unilab.identify(cfg.robot, cfg.log, cfg.out, kp=cfg.kp, kd=cfg.kd, on_progress=show)
    rows = [["joint", *(key.replace("_", " ") for key in next(iter(result["joints"].values())))]]
    for joint, values in result["joints"].items():
        rows.append(
            [joint, *(f"{x:.3g}{' ?'[f'{joint}.{key}' in result['undetermined']]}" for key, x in values.items())]
        )
    table(rows, left=(0,))
    print(f"The delay is {result['delay'] * 1e3:.1f} ms." + " Dry friction was made to stick." * result["sticks"])
    if result["undetermined"]:
        print(f"The logs do not determine {', '.join(result['undetermined'])}. Other values would fit as well.")
    if result["determined_sums"]:
        print(f"They do determine kd plus damping, for {', '.join(result['determined_sums'])}.")
    if any(name.endswith((".kp", ".kd")) for name in result["undetermined"]):
        print("If you send your drives their gains, fit again with kp= and kd=: a controller exports the fitted ones.")
    before, after = (
        f"{x:.3g} rad ({math.degrees(x):.2f} degrees)" for x in (result["error_before"], result["error_after"])
    )
    print(f"In the middle of each log, which was not fitted, the RMS error went from {before} to {after}.")
    print(f"Wrote {result['path']} and {result['plot']}. To train on it, set task.robot={result['path']}.")
    return dict(result)


@contextlib.contextmanager
def _progress(what: str) -> Iterator[Callable[[int, int], None]]:
    """A bar on a terminal, and plain lines anywhere else."""
    console = Console(file=sys.stderr)
    with rich.progress.Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        row = bar.add_task(what, total=None)

        def show(done: int, total: int) -> None:
            bar.update(row, completed=done, total=total)
            if not console.is_terminal:
                print(f"{what}: {done}/{total}", file=sys.stderr, flush=True)

        yield show
