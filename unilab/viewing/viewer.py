"""A live view of one env in the browser, on mjviser."""

import copy
import queue
import time
from collections.abc import Callable

import mujoco
import numpy as np
import viser
from mjviser import ViserMujocoScene

from unilab.env.torch_env import TorchEnv
from unilab.viewing.pose import roaming_body, strike_pose, take_pose, viewing_distance

_FRAME_SECONDS = 1 / 60
_IN_MESHES = ("geom_size", "geom_pos", "geom_quat", "geom_rgba", "mat_rgba", "site_pos", "site_size")


class Viewer:
    """Serves the page from its construction to `close`. The env is touched only in `update`, by the caller's thread."""

    def __init__(
        self, env: TorchEnv, step: Callable[[], None], reset: Callable[[], None], host: str, port: int
    ) -> None:
        self._env, self._step = env, step
        self._requests: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._paused, self._due = False, time.monotonic()
        self.model = copy.copy(env.sim.model)
        self.data = mujoco.MjData(self.model)
        self._looks = self._strike_pose(0)

        self.server = viser.ViserServer(host, port, label="unilab", verbose=False)
        self.url = f"http://{host}:{self.server.get_port()}"
        gui = self.server.gui
        gui.configure_theme(show_share_button=False, show_logo=False)  # sharing would open a tunnel to the internet
        self._status = gui.add_markdown("")
        self._pause = gui.add_button("Pause")
        self._pause.on_click(lambda _: self._requests.put(self._toggle_pause))
        gui.add_button("Reset").on_click(lambda _: self._requests.put(reset))
        self.choice = gui.add_number("Env", 0, min=0, max=env.num_envs - 1, step=1)

        self.scene = ViserMujocoScene(self.server, self.model, num_envs=1)
        body = roaming_body(self.model)
        self.scene.camera_tracking_enabled = body is not None
        distance = 2 * self.model.stat.extent if body is None else viewing_distance(self.model, self.data, body)
        self.scene.create_scene_gui(camera_distance=distance)

    def update(self) -> None:
        """Obey the page, step as far as real time has gone, draw, and wait for the next frame."""
        began = time.monotonic()
        while not self._requests.empty():
            self._requests.get()()
        self._due = max(self._due, began - _FRAME_SECONDS)  # time that was lost is not made up
        while not self._paused and self._due <= began:
            self._step()
            self._due += self._env.dt

        index = min(max(int(self.choice.value), 0), self._env.num_envs - 1)
        looks = self._strike_pose(index)
        if not all(map(np.array_equal, looks, self._looks)):
            self._looks = looks
            self.scene.mj_data = copy.copy(self.data)  # it places what is fixed to the world from this
            self.scene.rebuild_visual_handles()
        self.scene.update_from_mjdata(self.data)
        self._status.content = f"env {index}, step {int(self._env.sim.episode_step[index])}"
        time.sleep(max(0.0, began + _FRAME_SECONDS - time.monotonic()))

    def close(self) -> None:
        self.server.stop()

    def _toggle_pause(self) -> None:
        self._paused = not self._paused
        self._pause.label = "Play" if self._paused else "Pause"

    def _strike_pose(self, index: int) -> list[np.ndarray]:
        """Returns the randomised values that mjviser bakes into its meshes."""
        pose = {name: values.cpu().numpy() for name, values in take_pose(self._env, index).items()}
        strike_pose(self.model, self.data, pose)
        return [values for name, values in pose.items() if name in _IN_MESHES]
