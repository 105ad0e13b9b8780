"""Training progress: a live bar on a terminal, and plain lines anywhere else."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from typing import TextIO

import rich.progress
from rich.console import Console

_SECONDS_BETWEEN_LINES = 5.0


@contextlib.contextmanager
def progress_display(
    iterations: int, max_seconds: float | None, stream: TextIO
) -> Iterator[Callable[[Mapping[str, float]], None]]:
    """Gives a function that shows an iteration's stats."""
    started, printed_at, mean_return, unprinted = time.monotonic(), -math.inf, "-", ""
    first: Mapping[str, float] = {}
    columns = rich.progress.BarColumn(bar_width=None), rich.progress.TextColumn("{task.description}")
    bar = rich.progress.Progress(*columns, console=Console(file=stream), auto_refresh=False, expand=True)
    row = bar.add_task("", total=1.0)

    def show(stats: Mapping[str, float]) -> None:
        nonlocal first, printed_at, mean_return, unprinted
        first, seconds = first or stats, time.monotonic() - started
        done = stats["iteration"] - first["iteration"]
        pace = (stats["seconds"] - first["seconds"]) / done if done else seconds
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
