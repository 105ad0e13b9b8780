"""Training progress: a live bar on a terminal, and plain lines anywhere else."""

import contextlib
import math
import shlex
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TextIO

import rich.progress
from rich.console import Console

if TYPE_CHECKING:
    from unilab.config.training import TrainCfg
    from unilab.learning.plan import Plan
    from unilab.learning.train import Progress

_SECONDS_BETWEEN_LINES = 5.0


def train_with_progress(plan: "Plan", requests: list[str]) -> dict[str, Any]:
    """Returns what `--json` prints. `requests` gathers reasons to stop."""
    from unilab.learning.train import run_plan

    started, stream = time.monotonic(), sys.stdout

    def report(progress: "Progress") -> None:
        show(progress.stats)
        if getattr(stream, "is_lost", False):
            requests.append("SIGPIPE")

    with progress_display(plan.cfg, stream) as show:
        run = run_plan(plan, report, requests)
    folder, seconds = shlex.quote(str(run.dir)), time.monotonic() - started
    print(f"Trained to iteration {run.iteration}, {run.env_steps:,} env steps, in {seconds:.0f} s.")
    if run.iteration != plan.cfg.iterations:
        print(f"Stopped by {run.stopped_by}. To resume training: unilab train resume={folder}")
    counts = {"iteration": run.iteration, "env_steps": run.env_steps, "seconds": seconds}
    return {"run_dir": str(run.dir), **counts, "stopped_by": run.stopped_by}


@contextlib.contextmanager
def progress_display(cfg: "TrainCfg", stream: TextIO) -> Iterator[Callable[[Mapping[str, float]], None]]:
    """Gives a function that shows an iteration's stats."""
    started, printed_at, mean_return, unprinted = time.monotonic(), -math.inf, "-", ""
    first: Mapping[str, float] = {}
    columns = rich.progress.BarColumn(bar_width=None), rich.progress.TextColumn("{task.description}")
    bar = rich.progress.Progress(*columns, console=Console(file=stream), auto_refresh=False, expand=True)
    row = bar.add_task("", total=1.0)

    def show(stats: Mapping[str, float]) -> None:
        nonlocal first, printed_at, mean_return, unprinted
        first, seconds = first or stats, time.monotonic() - started
        iterations, max_seconds = cfg.iterations or 0, cfg.max_seconds  # the task may have set the first
        done = stats["iteration"] - first["iteration"]
        if done:
            pace = (stats["seconds"] - first["seconds"]) / done
        else:  # the time so far would include the setup
            pace = stats["env_steps"] / stats["iteration"] / stats["speed/steps_per_second"]
        left = max(0, min(pace * (iterations - stats["iteration"]), (max_seconds or math.inf) - seconds, 1e9))
        mean_return = f"{stats['episode/return']:.2f}" if "episode/return" in stats else mean_return
        line = (
            f"iteration {stats['iteration']}/{iterations}  {stats['speed/steps_per_second']:,.0f} steps/s  "
            f"return {mean_return}  {timedelta(seconds=round(left))} left"
        )
        if stream.isatty():
            bar.start()
            bar.update(row, description=line, completed=seconds / (seconds + left), refresh=True)
        elif seconds - printed_at >= _SECONDS_BETWEEN_LINES:
            printed_at, unprinted = seconds, ""
            print(line, file=stream, flush=True)
        else:
            unprinted = line

    try:
        yield show
    finally:
        if stream.isatty():
            bar.stop()
    if unprinted:
        print(unprinted, file=stream, flush=True)
