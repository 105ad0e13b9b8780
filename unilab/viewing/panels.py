"""The parts of the viewer's page. Each reads or changes the env only when the viewer's own thread calls it."""

import colorsys
import math
import random
from collections import deque
from collections.abc import Mapping
from typing import Any, cast

import mujoco
import numpy as np
import torch
import trimesh
import viser
from mjviser.conversions import merge_geoms

from unilab.env.torch_env import TorchEnv
from unilab.viewing.markers import GHOST_OPACITY, Shapes

_PLOT_SECONDS = 5.0


class Steering:
    """A slider for each command of a task that has `steer`, `command` and `command_ranges`."""

    def __init__(self, gui: viser.GuiApi, env: TorchEnv) -> None:
        self._task = cast(Any, env.task)
        ranges = self._task.command_ranges.tolist()
        names = getattr(env.task, "command_names", None) or [f"command {i}" for i in range(len(ranges))]
        self._held: list[float] | None = None
        with gui.add_folder("Commands"):
            self._is_on = gui.add_checkbox("Steer", False, hint="Off, the task draws its own commands.")
            self._sliders = [_slider(gui, name, *ends) for name, ends in zip(names, ranges, strict=True)]
            gui.add_button("Stop").on_click(lambda _: self._stop())
        for slider in self._sliders:
            slider.on_update(self._take_over)

    @staticmethod
    def suits(env: TorchEnv) -> bool:
        return all(hasattr(env.task, name) for name in ("steer", "command", "command_ranges"))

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
        self._names: list[str] = []

    def add(self, figures: Mapping[str, float]) -> None:
        self._names = list(figures)
        self.rows.append(list(figures.values()))

    def clear(self) -> None:
        self.rows.clear()

    def draw(self) -> None:
        self._folder.visible = bool(self._names)
        if not (self.rows and self._names):
            return
        data = (self._dt * np.arange(1 - len(self.rows), 1), *np.nan_to_num(self.rows).T)
        if self._chart is None:
            lines = [{"label": name, "stroke": _color(i), "width": 1.5} for i, name in enumerate(self._names)]
            with self._folder:
                self._chart = self._gui.add_uplot(
                    data, ({"label": "s"}, *lines), scales={"x": {"time": False}}, height=170
                )
        self._chart.data = data


def _color(index: int) -> str:
    """Neighbours differ in hue and in brightness."""
    return (
        "#"
        + bytes(
            round(255 * x) for x in colorsys.hsv_to_rgb(index * 0.382 % 1, 0.85, (0.85, 0.55)[index // 5 % 2])
        ).hex()
    )


class MarkerLayer:
    """Draws `Shapes` as three batches of meshes: balls, and arrows' shafts and heads."""

    def __init__(self, scene: viser.SceneApi) -> None:
        self.frame = scene.add_frame("/markers", show_axes=False)
        shaft = trimesh.creation.cylinder(1.0, segment=[[0, 0, 0], [0, 0, 1]], sections=12)
        meshes = {"balls": trimesh.creation.icosphere(1), "shafts": shaft, "heads": trimesh.creation.cone(1.0, 1.0, 12)}
        nowhere = np.zeros((0, 4)), np.zeros((0, 3))
        self.batches = {
            name: scene.add_batched_meshes_simple(
                f"/markers/{name}", x.vertices, x.faces, *nowhere, lod="off", cast_shadow=False
            )
            for name, x in meshes.items()
        }

    def draw(self, shapes: Shapes) -> None:
        is_arrow, start, end, radius, _ = shapes
        length, turns = np.linalg.norm(end - start, axis=1), np.zeros((len(start), 4))
        for turn, vector in zip(turns, (end - start).astype(float), strict=True):
            mujoco.mju_quatZ2Vec(turn, vector)
        head = np.minimum(5 * radius, length / 2)
        neck = end - (end - start) * (head / length.clip(min=1e-9))[:, None]
        parts = {
            "balls": (~is_arrow, start, np.c_[radius, radius, radius]),
            "shafts": (is_arrow, start, np.c_[radius, radius, length - head]),
            "heads": (is_arrow, neck, np.c_[2 * radius, 2 * radius, head]),
        }
        for name, (chosen, positions, scales) in parts.items():
            batch = self.batches[name]
            batch.batched_positions, batch.batched_wxyzs = positions[chosen], turns[chosen]
            batch.batched_scales, batch.batched_colors = scales[chosen], (255 * shapes.color[chosen]).astype(np.uint8)


class GhostLayer:
    """Draws ghosts, with a mesh for each moving body. A ghost's meshes are sent when it is first needed."""

    def __init__(self, scene: viser.SceneApi, model: mujoco.MjModel) -> None:
        self._scene, self._model, self._data = scene, model, mujoco.MjData(model)
        self.ghosts: list[dict[int, viser.MeshHandle]] = []

    def draw(self, rows: np.ndarray) -> None:
        rows = rows[np.isfinite(rows).all(axis=1)]
        while len(self.ghosts) < len(rows):
            self.ghosts.append(self._add_ghost())
        for index, meshes in enumerate(self.ghosts):
            for mesh in meshes.values():
                mesh.visible = index < len(rows)
        for row, meshes in zip(rows, self.ghosts, strict=False):
            self._data.qpos[:] = row[:-3]
            mujoco.mj_kinematics(self._model, self._data)
            red, green, blue = (round(255 * float(x)) for x in row[-3:])
            for body, mesh in meshes.items():
                mesh.position, mesh.wxyz, mesh.color = self._data.xpos[body], self._data.xquat[body], (red, green, blue)

    def _add_ghost(self) -> dict[int, viser.MeshHandle]:
        model, meshes = self._model, {}
        is_shown = (model.geom_group < 3) & (model.geom_rgba[:, 3] > 0) & (model.body_weldid[model.geom_bodyid] > 0)
        for body in np.unique(model.geom_bodyid[is_shown]).tolist():
            shape = merge_geoms(model, np.flatnonzero(is_shown & (model.geom_bodyid == body)).tolist())
            name = f"/markers/ghost{len(self.ghosts)}/{body}"
            meshes[body] = self._scene.add_mesh_simple(
                name, shape.vertices, shape.faces, opacity=GHOST_OPACITY, cast_shadow=False
            )
        return meshes
