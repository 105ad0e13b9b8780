"""The viewer's controls and plots. Each reads or changes the env only when the viewer's own thread calls it."""

import math
import random
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, cast

import mujoco
import numpy as np
import torch
import viser
from matplotlib import color_sequences
from matplotlib.colors import to_hex

from unilab.env.playlist import Playlist
from unilab.env.torch_env import TorchEnv

_PLOT_SECONDS = 5.0
_PALETTE = [*color_sequences["tab10"], *color_sequences["Dark2"]]


class Steering:
    """A slider for each command of a task that has `steer`, `command` and `command_ranges`."""

    def __init__(self, gui: viser.GuiApi, env: TorchEnv) -> None:
        self._task = cast(Any, env.task)
        ranges = self._task.command_ranges.tolist()
        names = env.task.command_names or [f"command {i}" for i in range(len(ranges))]
        self._held: list[float] | None = None
        with gui.add_folder("Commands"):
            self._is_on = gui.add_checkbox("Steer", False, hint="Off, the task draws its own commands.")
            self._sliders = [_slider(gui, name, *ends) for name, ends in zip(names, ranges, strict=True)]
            gui.add_button("Stop").on_click(lambda _: self._stop())
        for slider in self._sliders:
            slider.on_update(self._take_over)

    @staticmethod
    def suits(env: TorchEnv) -> bool:
        return callable(env.task.steer) and all(hasattr(env.task, name) for name in ("command", "command_ranges"))

    def update(self, index: int) -> None:
        """Until the user takes over, the sliders show the env's own command."""
        wanted = [float(slider.value) for slider in self._sliders] if self._is_on.value else None
        if wanted != self._held:
            self._held = wanted
            self._task.steer(None if wanted is None else torch.tensor(wanted, device=self._task.command.device))
        if wanted is None:
            for slider, value in zip(self._sliders, self._task.command[index].tolist(), strict=True):
                if math.isfinite(value) and slider.value != round(value, 2) and not self._is_on.value:
                    slider.value = round(value, 2)

    def _take_over(self, event: viser.GuiEvent) -> None:
        if event.client:  # and not `update`
            self._is_on.value = True

    def _stop(self) -> None:
        self._is_on.value = True
        for slider in self._sliders:
            slider.value = 0.0


def _slider(gui: viser.GuiApi, name: str, low: float, high: float) -> viser.GuiSliderHandle:
    """It always reaches zero."""
    low, high = round(min(low, 0.0), 2), round(max(high, 0.0), 2)
    return gui.add_slider(name, low, max(high, low + 0.01), 0.01, 0.0)


class ClipChoice:
    """A list of the task's clips, and a slider that shows the time in one and jumps to another."""

    def __init__(self, gui: viser.GuiApi, playlist: Playlist, restart: Callable[[], None]) -> None:
        self._playlist, self._restart, self._names = playlist, restart, list(playlist.seconds)
        self._wanted: tuple[int, float] | None = None
        with gui.add_folder("Motion"):
            self.clip = gui.add_dropdown("Clip", self._names)
            self.time = gui.add_slider("Time, s", 0.0, self._length(self._names[0]), 0.1, 0.0)
        self.clip.on_update(lambda event: self._want(event, 0.0))
        self.time.on_update(lambda event: self._want(event, self.time.value))

    def update(self, index: int) -> None:
        wanted, self._wanted = self._wanted, None
        if wanted:
            self._playlist.play(*wanted)
            self._restart()
            self._playlist.play(wanted[0], 0.0)  # the episodes after that play all of it
        clip, seconds = (x[index].item() for x in self._playlist.place())
        if not self._wanted:
            self.clip.value = self._names[int(clip)]
            self.time.max, self.time.value = self._length(self.clip.value), round(seconds, 1)

    def _want(self, event: viser.GuiEvent, seconds: float) -> None:
        if event.client:  # and not `update`
            self._wanted = self._names.index(self.clip.value), seconds

    def _length(self, name: str) -> float:
        return math.ceil(10 * self._playlist.seconds[name]) / 10


def push(env: TorchEnv, index: int, speed: float) -> None:
    """Add to the velocity of the largest robot's first joint: if that is free, in a random level direction."""
    model, sim, angle = env.sim.model, env.sim, random.uniform(0, 2 * math.pi)
    roots = model.body_rootid[model.dof_bodyid]
    dof = int(np.argmax(roots == np.bincount(roots).argmax()))
    is_free = model.jnt_type[model.dof_jntid[dof]] == mujoco.mjtJoint.mjJNT_FREE
    kick = np.zeros(model.nv)
    kick[dof : dof + 1 + is_free] = [math.cos(angle), math.sin(angle)] if is_free else math.copysign(1, math.sin(angle))
    sim.write("qvel", sim.qvel + sim.tensor(speed * kick), torch.arange(env.num_envs, device=sim.device) == index)


class Plot:
    """The last few seconds of some named figures. A click on a name in the legend hides its line."""

    def __init__(self, gui: viser.GuiApi, title: str, dt: float) -> None:
        self._gui, self._dt = gui, dt
        self._chart: Any = None
        self._folder = gui.add_folder(title)
        self.rows: deque[list[float]] = deque(maxlen=max(2, min(round(_PLOT_SECONDS / dt), 1000)))
        self.names: list[str] = []

    def add(self, figures: Mapping[str, float]) -> None:
        self.names = list(figures)
        self.rows.append(list(figures.values()))

    def clear(self) -> None:
        self.rows.clear()

    def draw(self) -> None:
        self._folder.visible = bool(self.names)
        if not (self.rows and self.names):
            return
        data = (self._dt * np.arange(1 - len(self.rows), 1), *np.nan_to_num(self.rows).T)
        if self._chart is None:
            lines = [
                {"label": name, "stroke": to_hex(_PALETTE[i % len(_PALETTE)]), "width": 1.5}
                for i, name in enumerate(self.names)
            ]
            with self._folder:
                self._chart = self._gui.add_uplot(
                    data, ({"label": "s"}, *lines), scales={"x": {"time": False}}, height=170
                )
        self._chart.data = data
