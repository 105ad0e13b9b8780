"""Training progress: a live bar on a terminal, and plain lines anywhere else."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, TextIO

import rich.progress
from rich.console import Console

if TYPE_CHECKING:
    from unilab.learning.train import Progress

_SECONDS_BETWEEN_LINES = 5.0


@contextlib.contextmanager
def progress_display(iterations: int, stream: TextIO) -> Iterator[Callable[[Progress], None]]:
    last_line = -math.inf
    columns = rich.progress.BarColumn(bar_width=None), rich.progress.TextColumn("{task.description}")
    bar = rich.progress.Progress(*columns, console=Console(file=stream), auto_refresh=False, expand=True)
    row = bar.add_task("", total=1.0)

    def show(progress: Progress) -> None:
        nonlocal last_line
        mean_return = "-" if progress.mean_return is None else f"{progress.mean_return:.2f}"
        line = (
            f"iteration {progress.iteration}/{iterations}  {progress.steps_per_second:,.0f} steps/s  "
            f"return {mean_return}  {timedelta(seconds=round(progress.seconds_left))} left"
        )
        if stream.isatty():
            bar.start()
            done = progress.seconds / (progress.seconds + progress.seconds_left)
            bar.update(row, description=line, completed=done, refresh=True)
        elif progress.seconds - last_line >= _SECONDS_BETWEEN_LINES or progress.seconds_left == 0:
            last_line = progress.seconds
            print(line, file=stream, flush=True)

    try:
        yield show
    finally:
        if stream.isatty():
            bar.stop()
