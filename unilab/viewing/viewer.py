"""A live view of one env in the browser, on mjviser."""

import copy
import html
import time
from collections import deque
from collections.abc import Callable
from importlib import resources
from typing import Protocol

import mujoco
import numpy as np
import torch
import viser
from mjviser import ViserMujocoScene

from unilab.env.torch_env import TorchEnv, stepper_of
from unilab.viewing.markers import copy_markers, shapes_of
from unilab.viewing.panels import CameraChoice, ClipChoice, Requests, Steering, push
from unilab.viewing.plots import Plots
from unilab.viewing.pose import copy_pose, roaming_body, set_pose
from unilab.viewing.scene_layers import GeomLayer, GhostLayer, MarkerLayer

_FRAME_PERIOD, _PAUSED_PERIOD, _PLOT_PERIOD = 1 / 60, 0.1, 0.2
_TIMED_STEPS, _SLOW = 50, 0.9  # the page says so if the last so many steps ran below this share of real time
_IN_MESHES = ("geom_size", "geom_pos", "geom_quat", "geom_rgba", "mat_rgba", "site_pos", "site_size")


class Checkpoints(Protocol):
    """The run that the policy comes from."""

    follows: bool
    title: str
    problem: str | None
    """Why the latest checkpoint is not the one that is shown."""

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
        self._requests = Requests()
        self._paused, self._due, self._plots_due = False, time.monotonic(), 0.0
        self._step_times: deque[float] = deque(maxlen=_TIMED_STEPS)
        self.model = copy.copy(env.sim.model)
        self.data = mujoco.MjData(self.model)
        self._looks = self._set_pose(0)
        copy_markers(env, 0)  # a mistake in them is reported before the page is served

        self.server = viser.ViserServer(host, port, label="unilab", verbose=False)
        self.port = self.server.get_port()
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self.port}"
        self._add_controls(self.server.gui, reset)
        self.geoms = GeomLayer(self.server.scene, self.model)
        with self.geoms.taken_over():
            self.scene = ViserMujocoScene(self.server, self.model, num_envs=1)
        self.markers, self.ghosts = MarkerLayer(self.server.scene), GhostLayer(self.server.scene, self.model)

    def _add_controls(self, gui: viser.GuiApi, reset: Callable[[], None]) -> None:
        def button(label: str, action: Callable[[], None]) -> viser.GuiButtonHandle:
            (handle := gui.add_button(label)).on_click(self._requests.callback(lambda _: action()))
            return handle

        env = self._env
        # Sharing would open a tunnel to the internet.
        gui.configure_theme(show_share_button=False, show_logo=False, control_width="large")
        gui.main_panel.dock_right()  # floating, it would hide the robot in a narrow window
        gui.add_html(resources.files("unilab.viewing").joinpath("page.html").read_text("utf-8"))
        self.status = gui.add_html("")
        self._pause = button("Pause", self._toggle_pause)
        button("Reset", reset)
        self.choice = gui.add_number("Env", 0, min=0, max=env.num_envs - 1, step=1)
        self.camera = CameraChoice(self.server, self.model, self.data)
        self._follow = self._run and gui.add_checkbox(
            "Follow training", self._run.follows, hint="Load each new checkpoint."
        )
        self._shows_markers = gui.add_checkbox("Markers", True)
        if env.sim.model.nv:
            speed = gui.add_slider("Push, m/s", 0.1, 3.0, 0.1, 0.5)
            button("Push", lambda: push(env, self._index, speed.value))
        self._steering = Steering(gui, env) if Steering.suits(env) else None
        playlist = env.task.playlist(env.sim)
        self.clips = playlist and ClipChoice(gui, self._requests, playlist, reset)
        self.plots = {
            kind: Plots(gui, title, env.dt) for kind, title in {"metric/": "Metrics", "reward/": "Rewards"}.items()
        }

    @property
    def is_watched(self) -> bool:
        """Whether any browser has the page open. If none has, `update` is wasted."""
        return bool(self.server.get_clients())

    def update(self) -> None:
        """Apply the page's controls, step as far as real time has gone, draw, and wait for the next frame."""
        began = time.monotonic()
        self._apply_controls()
        if self._paused or began > self._due + 1:  # a break is no slowness
            self._step_times.clear()
        self._due = max(self._due, began - _FRAME_PERIOD)  # time that was lost is not made up
        while not self._paused and self._due <= began:
            self._step()
            self._note_figures()
            self._due += self._env.dt
        with self.server.atomic():
            self._draw()
        if self._paused or began >= self._plots_due:
            self._plots_due = began + _PLOT_PERIOD
            self._write_status()
            for plots in self.plots.values():
                plots.draw(self._index)
        time.sleep(max(0.0, began + (_PAUSED_PERIOD if self._paused else _FRAME_PERIOD) - time.monotonic()))

    def _apply_controls(self) -> None:
        self._index = min(max(int(self.choice.value), 0), self._env.num_envs - 1)
        self._requests.apply()
        if self._steering:
            self._steering.update(self._index)
        if self.clips:
            self.clips.update(self._index)
        if self._run and self._follow and self._follow.value:
            self._run.load_latest()

    def _note_figures(self) -> None:
        segments = stepper_of(self._env).segments
        for kind, plots in self.plots.items():
            if own := {x: y for x, y in (segments.reward_terms | segments.results).items() if x.startswith(kind)}:
                values = torch.stack([x.float() for x in own.values()]).cpu().numpy()
                plots.add([name.removeprefix(kind) for name in own], values)
        self._step_times.append(time.monotonic())

    def _draw(self) -> None:
        looks = self._set_pose(self._index)
        if not all(map(np.array_equal, looks, self._looks)):
            self._looks = looks
            self.scene.mj_data = copy.copy(self.data)  # it places what is fixed to the world from this
            with self.geoms.taken_over():
                self.scene.rebuild_visual_handles()
        self.scene.camera_tracking_enabled, body = self.camera.follows, roaming_body(self.model)
        self.scene.update_from_mjdata(self.data)
        self.geoms.draw(self.data)
        self.camera.update(self.model.stat.center if body is None else self.data.xpos[body])
        self.markers.frame.position = self.scene.fixed_bodies_frame.position  # the world moves past a tracked robot
        self.markers.frame.visible = self._shows_markers.value
        if self._shows_markers.value:
            shapes, ghosts = (x.cpu().numpy() for x in copy_markers(self._env, self._index))
            self.markers.draw(shapes_of(shapes))
            self.ghosts.draw(ghosts)

    def _write_status(self) -> None:
        env, run, times = self._env, self._run, self._step_times
        policy = f", policy from iteration {run.iteration}" if run else ""
        lines = [f"env {self._index}, step {int(env.sim.episode_step[self._index])}{policy}"]
        lines += [self.clips.place()] if self.clips else []
        if len(times) > 5 and (speed := (len(times) - 1) * env.dt / (times[-1] - times[0])) < _SLOW:
            lines.append(f"slower than real time: {speed:.2g} times its speed")
        lines += [run.problem] if run and run.problem else []
        title = html.escape(run.title if run else type(env.task).__name__)
        self.status.content = (
            f'<div class="unilab-status"><b>{title}</b><br>{"<br>".join(map(html.escape, lines))}</div>'
        )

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
