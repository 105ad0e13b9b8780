"""The viewer's controls. Each reads or changes the env only when the viewer's own thread calls it."""

import math
import queue
import random
from collections.abc import Callable, Coroutine
from typing import Any, cast

import mujoco
import numpy as np
import torch
import viser

from unilab.env.playlist import Playlist
from unilab.env.torch_env import TorchEnv
from unilab.viewing.pose import roaming_body, viewing_distance

_FROM, _FOVY = np.array([0.47, -0.81, 0.34]), 55  # a free view's first direction, and its degrees


class Requests:
    """What was done on the page, in its order. viser keeps that order only for callbacks that are coroutines."""

    def __init__(self) -> None:
        self._waiting: queue.SimpleQueue[tuple[Callable[[Any], None], Any]] = queue.SimpleQueue()

    def callback(self, action: Callable[[Any], None]) -> Callable[[viser.GuiEvent], Coroutine[None, None, None]]:
        """For `on_click` or `on_update`. In `apply`, `action` gets the value that the user gave the control."""

        async def note(event: viser.GuiEvent) -> None:
            if event.client:  # and not the viewer itself
                self._waiting.put((action, event.target.value))

        return note

    def apply(self) -> None:
        while not self._waiting.empty():
            action, value = self._waiting.get()
            action(value)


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
            gui.add_button("Stop").on_click(self._stop)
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
                if math.isfinite(value) and not self._is_on.value:
                    slider.value = round(value, 2)

    async def _take_over(self, event: viser.GuiEvent) -> None:
        if event.client:  # and not `update`
            self._is_on.value = True

    async def _stop(self, _: viser.GuiEvent) -> None:
        self._is_on.value = True
        for slider in self._sliders:
            slider.value = 0.0


def _slider(gui: viser.GuiApi, name: str, low: float, high: float) -> viser.GuiSliderHandle:
    """It always reaches zero."""
    low, high = round(min(low, 0.0), 2), round(max(high, 0.0), 2)
    return gui.add_slider(name, low, max(high, low + 0.01), 0.01, 0.0)


class ClipChoice:
    """A list of the task's clips, and a slider that shows the time in one and jumps to another."""

    def __init__(self, gui: viser.GuiApi, requests: Requests, playlist: Playlist, restart: Callable[[], None]) -> None:
        self._playlist, self._restart, self._names, self._clip = playlist, restart, list(playlist.seconds), 0
        with gui.add_folder("Motion"):
            self.clip = gui.add_dropdown("Clip", self._names)
            self.time = gui.add_slider("Time, s", 0.0, self._length(self._names[0]), 0.1, 0.0)
        self.clip.on_update(requests.callback(lambda name: self._jump(self._names.index(name), 0.0)))
        self.time.on_update(requests.callback(lambda seconds: self._jump(self._clip, seconds)))

    def update(self, index: int) -> None:
        clip, seconds = (x[index].item() for x in self._playlist.place())
        self._clip, self.clip.value = int(clip), self._names[int(clip)]
        self.time.max, self.time.value = self._length(self._names[self._clip]), round(seconds, 1)

    def place(self) -> str:
        return f"{self.clip.value} at {self.time.value:.1f} of {self._playlist.seconds[self.clip.value]:.1f} s"

    def _jump(self, clip: int, seconds: float) -> None:
        self._clip = clip
        self._playlist.play(clip, seconds)
        self._restart()
        self._playlist.play(clip, 0.0)  # the episodes after that play all of it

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


class CameraChoice:
    """A free view, which may follow the robot, or one of the model's cameras, wherever that goes."""

    def __init__(self, server: viser.ViserServer, model: mujoco.MjModel, data: mujoco.MjData) -> None:
        self._server, self._model, self._data, body = server, model, data, roaming_body(model)
        self._distance = 2 * model.stat.extent if body is None else viewing_distance(model, data, body)
        self._own = {f"camera {model.camera(index).name or index}": index for index in range(model.ncam)}
        views = ["fixed"] if body is None else ["following", "fixed"]
        self.choice = server.gui.add_dropdown("View", [*views, *self._own])
        self._placed: dict[int, str] = {}  # what each page was last given

    @property
    def follows(self) -> bool:
        """The scene then moves, so that the robot stays at its origin."""
        return self.choice.value == "following"

    def update(self, robot: np.ndarray) -> None:
        """`robot` is where that is in the world."""
        view = self.choice.value
        for number, client in self._server.get_clients().items():
            if view in self._own:
                index = self._own[view]
                position, (_, up, back) = self._data.cam_xpos[index], self._data.cam_xmat[index].reshape(3, 3).T
                _place(client, position, position - back, up, self._model.cam_fovy[index])
            elif self._placed.get(number) != view:
                target = np.zeros(3) if self.follows else robot
                distance = self._distance / min(1, max(client.camera.aspect, 0.3))  # a phone is narrow
                _place(client, target + distance * _FROM, target, np.eye(3)[2], _FOVY)
            self._placed[number] = view


def _place(client: viser.ClientHandle, position: np.ndarray, target: np.ndarray, up: np.ndarray, fovy: float) -> None:
    with client.atomic():
        camera = client.camera
        camera.position, camera.look_at, camera.up_direction = position.copy(), target.copy(), up.copy()
        camera.fov = math.radians(fovy)
