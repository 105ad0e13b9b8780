"""A live view of one env in the browser, on mjviser."""

import copy
import queue
import time
from collections.abc import Callable
from typing import Protocol

import mujoco
import numpy as np
import torch
import viser
from mjviser import ViserMujocoScene

from unilab.env.torch_env import TorchEnv, stepper_of
from unilab.viewing.markers import copy_markers, shapes_of
from unilab.viewing.panels import ClipChoice, Plot, Steering, push
from unilab.viewing.pose import copy_pose, roaming_body, set_pose, viewing_distance
from unilab.viewing.scene_layers import GhostLayer, MarkerLayer

_FRAME_PERIOD, _PLOT_PERIOD = 1 / 60, 0.2
_IN_MESHES = ("geom_size", "geom_pos", "geom_quat", "geom_rgba", "mat_rgba", "site_pos", "site_size")


class Checkpoints(Protocol):
    """The run that the policy comes from."""

    follows: bool

    @property
    def iteration(self) -> int: ...

    def load_latest(self) -> None: ...


class Viewer:
    """Serves the page from its construction to `close`. The env is touched only in `update`, by the caller's thread."""

    def __init__(
        self,
        env: TorchEnv,
        step: Callable[[], None],
        reset: Callable[[], None],
        host: str,
        port: int,
        run: Checkpoints | None = None,
    ) -> None:
        self._env, self._step, self._run, self._index = env, step, run, 0
        stepper_of(env).graphs.replays.clear()  # only an eager step shows each env's reward terms
        self._requests: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._paused, self._due, self._plots_due = False, time.monotonic(), 0.0
        self.model = copy.copy(env.sim.model)
        self.data = mujoco.MjData(self.model)
        self._looks = self._set_pose(0)
        copy_markers(env, 0)  # a mistake in them is reported before the page is served

        self.server = viser.ViserServer(host, port, label="unilab", verbose=False)
        self.url = f"http://{host}:{self.server.get_port()}"
        self._add_controls(self.server.gui, reset)
        self.scene = ViserMujocoScene(self.server, self.model, num_envs=1)
        self.markers, self.ghosts = MarkerLayer(self.server.scene), GhostLayer(self.server.scene, self.model)
        body = roaming_body(self.model)
        self.scene.camera_tracking_enabled = body is not None
        distance = 2 * self.model.stat.extent if body is None else viewing_distance(self.model, self.data, body)
        self.scene.create_scene_gui(camera_distance=distance)

    def _add_controls(self, gui: viser.GuiApi, reset: Callable[[], None]) -> None:
        def button(label: str, action: Callable[[], None]) -> viser.GuiButtonHandle:
            (handle := gui.add_button(label)).on_click(lambda _: self._requests.put(action))
            return handle

        env = self._env
        # Sharing would open a tunnel to the internet.
        gui.configure_theme(show_share_button=False, show_logo=False, control_width="large")
        gui.main_panel.dock_right()  # floating, it would hide the robot in a narrow window
        self._status = gui.add_markdown("")
        self._pause = button("Pause", self._toggle_pause)
        button("Reset", reset)
        self.choice = gui.add_number("Env", 0, min=0, max=env.num_envs - 1, step=1)
        self._follow = self._run and gui.add_checkbox(
            "Follow training", self._run.follows, hint="Load each new checkpoint."
        )
        self._shows_markers = gui.add_checkbox("Markers", True)
        if env.sim.model.nv:
            speed = gui.add_slider("Push, m/s", 0.1, 3.0, 0.1, 0.5)
            button("Push", lambda: push(env, self._index, speed.value))
        self._steering = Steering(gui, env) if Steering.suits(env) else None
        playlist = env.task.playlist(env.sim)
        self.clips = playlist and ClipChoice(gui, playlist, reset)
        self.plots = {
            kind: Plot(gui, title, env.dt) for kind, title in {"metric/": "Metrics", "reward/": "Rewards"}.items()
        }

    def update(self) -> None:
        """Apply the page's controls, step as far as real time has gone, draw, and wait for the next frame."""
        began = time.monotonic()
        self._apply_controls()
        self._due = max(self._due, began - _FRAME_PERIOD)  # time that was lost is not made up
        while not self._paused and self._due <= began:
            self._step()
            self._note_figures()
            self._due += self._env.dt
        with self.server.atomic():
            self._draw()
        if began >= self._plots_due:
            self._plots_due = began + _PLOT_PERIOD
            for plot in self.plots.values():
                plot.draw()
        time.sleep(max(0.0, began + _FRAME_PERIOD - time.monotonic()))

    def _apply_controls(self) -> None:
        if (index := min(max(int(self.choice.value), 0), self._env.num_envs - 1)) != self._index:
            self._index = index
            for plot in self.plots.values():
                plot.clear()
        while not self._requests.empty():
            self._requests.get()()
        if self._steering:
            self._steering.update(index)
        if self.clips:
            self.clips.update(index)
        if self._run and self._follow and self._follow.value:
            self._run.load_latest()

    def _note_figures(self) -> None:
        segments = stepper_of(self._env).segments
        figures = segments.reward_terms | {
            name: x for name, x in segments.results.items() if name.startswith("metric/")
        }
        values = dict(
            zip(figures, torch.stack([x[self._index].float() for x in figures.values()]).tolist(), strict=True)
        )
        for kind, plot in self.plots.items():
            plot.add({name.removeprefix(kind): x for name, x in values.items() if name.startswith(kind)})

    def _draw(self) -> None:
        env, index = self._env, self._index
        looks = self._set_pose(index)
        if not all(map(np.array_equal, looks, self._looks)):
            self._looks = looks
            self.scene.mj_data = copy.copy(self.data)  # it places what is fixed to the world from this
            self.scene.rebuild_visual_handles()
        self.scene.update_from_mjdata(self.data)
        self.markers.frame.position = self.scene.fixed_bodies_frame.position  # the world moves past a tracked robot
        self.markers.frame.visible = self._shows_markers.value
        if self._shows_markers.value:
            shapes, ghosts = (x.cpu().numpy() for x in copy_markers(env, index))
            self.markers.draw(shapes_of(shapes))
            self.ghosts.draw(ghosts)
        policy = f", policy from iteration {self._run.iteration}" if self._run else ""
        self._status.content = f"env {index}, step {int(env.sim.episode_step[index])}{policy}"

    def close(self) -> None:
        self.server.stop()

    def _toggle_pause(self) -> None:
        self._paused = not self._paused
        self._pause.label = "Play" if self._paused else "Pause"

    def _set_pose(self, index: int) -> list[np.ndarray]:
        """Returns the randomised values that mjviser bakes into its meshes."""
        pose = {name: values.cpu().numpy() for name, values in copy_pose(self._env, index).items()}
        set_pose(self.model, self.data, pose)
        return [values for name, values in pose.items() if name in _IN_MESHES]
