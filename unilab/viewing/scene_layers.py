"""Draws a task's markers and ghosts in the viewer's 3D scene."""

import mujoco
import numpy as np
import trimesh
import viser
from mjviser.conversions import merge_geoms

from unilab.viewing.markers import GHOST_OPACITY, Shapes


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
