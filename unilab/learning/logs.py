"""Where a run's figures go: TensorBoard's files, a picture of the curves and, if asked, Weights & Biases."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from unilab.errors import ConfigError, TrainingError
from unilab.learning.run import Run

_PANELS = {"episode/return": "return", "episode/length": "episode length", "reward/": "reward", "metric/": "metrics"}


def require_wandb() -> None:
    if not find_spec("wandb"):
        raise ConfigError(
            'wandb= needs an extra. In the clone, run `uv sync --extra wandb` or `pip install ".[wandb]"`.'
        )


class Logs:
    def __init__(self, run: Run, env_steps: int) -> None:
        """What was logged after `env_steps` belongs to iterations that no checkpoint kept, and is hidden."""
        self._folder = run.folder
        self._wandb = _start_wandb(run) if run.config["wandb"] else None
        with self._naming_a_full_disk():
            self._writer = SummaryWriter(str(run.folder), purge_step=env_steps + 1)

    def add(self, scalars: Mapping[str, float], env_steps: int) -> None:
        with self._naming_a_full_disk():
            for tag, value in scalars.items():
                self._writer.add_scalar(tag, value, env_steps)
        if self._wandb:
            self._wandb.log({**scalars, "env_steps": env_steps})

    def flush(self) -> None:
        with self._naming_a_full_disk():
            self._writer.flush()

    def draw_curves(self) -> None:
        self.flush()
        with self._naming_a_full_disk():
            _draw_curves(self._folder)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # `flush` has reported it, or another error is on its way out
            self._writer.close()
        if self._wandb:
            self._wandb.finish()

    @contextlib.contextmanager
    def _naming_a_full_disk(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise TrainingError(
                f"Cannot write the logs in {self._folder}: {error}. Free some space; its checkpoints are whole."
            ) from None


def _start_wandb(run: Run) -> Any:
    import wandb

    try:
        where = {"project": run.config["wandb"], "name": run.folder.name, "dir": run.folder, "id": run.record["id"]}
        session = wandb.init(**where, config=run.config, resume="allow")
    except wandb.Error as error:
        raise ConfigError(
            f"Weights & Biases did not start: {error} Run `wandb login`, or set WANDB_MODE=offline."
        ) from None
    session.define_metric("*", step_metric="env_steps")  # its own step could not go back at a resume
    return session


def _draw_curves(folder: Path) -> None:
    from matplotlib.figure import Figure
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    logging.getLogger("tensorboard").setLevel(logging.ERROR)  # it warns of the events that each resume replaces
    events = EventAccumulator(str(folder), size_guidance={"scalars": 2000}).Reload()
    tags = events.Tags()["scalars"]
    panels = {title: chosen for start, title in _PANELS.items() if (chosen := [x for x in tags if x.startswith(start)])}
    if not panels:
        return
    figure = Figure(figsize=(8, 2.6 * len(panels)))
    figure.subplots_adjust(left=0.1, right=0.76, top=0.97, bottom=0.2 / len(panels), hspace=0.12)
    column = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    for axes, (title, chosen) in zip(column, panels.items(), strict=True):
        lines = []
        for index, tag in enumerate(chosen):
            points = events.Scalars(tag)
            style = {"linestyle": "-" if index < 10 else "--", "marker": "." if len(points) < 20 else ""}
            lines += axes.plot([point.step for point in points], [point.value for point in points], **style)
        axes.set_ylabel(title)
        axes.grid(alpha=0.3)
        if not chosen[0].startswith("episode/"):
            names = [tag.partition("/")[2].replace("$", r"\$") for tag in chosen]
            axes.legend(lines, names, loc="upper left", bbox_to_anchor=(1, 1), fontsize=7, frameon=False)
    column[-1].set_xlabel("env steps")
    figure.savefig(folder / "curves.png", dpi=100)
