"""What the viewer draws beside mjviser's scene: markers, ghosts, and the geoms that mjviser draws wrongly."""

import contextlib
from collections.abc import Iterator

import mujoco
import numpy as np
import trimesh
import viser
from mjviser.conversions import merge_geoms
from trimesh.visual import ColorVisuals

from unilab.common.mjmodel import geom_colours
from unilab.viewing.markers import GHOST_OPACITY, Shapes

_SUN = np.array([-0.6, 0.35, 0.72])


class MarkerLayer:
    """Draws `Shapes` as balls, and arrows' shafts and heads.

    A batch has one colour. A page that opens later could get a batch's colours and places at different lengths.
    """

    def __init__(self, scene: viser.SceneApi) -> None:
        self._scene, self.frame = scene, scene.add_frame("/markers", show_axes=False)
        shaft = trimesh.creation.cylinder(1.0, segment=[[0, 0, 0], [0, 0, 1]], sections=12)
        self._meshes = {
            "balls": trimesh.creation.icosphere(1),
            "shafts": shaft,
            "heads": trimesh.creation.cone(1, 1, 12),
        }
        self.batches: dict[tuple[str, tuple[int, ...]], viser.BatchedMeshHandle] = {}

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
        colours, unused = (255 * shapes.color).astype(np.uint8), set(self.batches)
        for name, (chosen, positions, scales) in parts.items():
            for colour in np.unique(colours[chosen], axis=0):
                own, key, mesh = (
                    chosen & (colours == colour).all(axis=1),
                    (name, tuple(colour.tolist())),
                    self._meshes[name],
                )
                unused.discard(key)
                if key not in self.batches:
                    self.batches[key] = self._scene.add_batched_meshes_simple(
                        f"/markers/{name}{bytes(colour).hex()}",
                        *(mesh.vertices, mesh.faces, turns[own], positions[own]),
                        batched_colors=colour,
                        lod="off",
                        cast_shadow=False,
                    )
                batch = self.batches[key]
                batch.batched_positions, batch.batched_wxyzs, batch.batched_scales = (
                    positions[own],
                    turns[own],
                    scales[own],
                )
        for key in unused:
            self.batches.pop(key).remove()


class GeomLayer:
    """Draws heightfields with their slopes shaded, and see-through geoms. mjviser has them flat, and solid."""

    def __init__(self, scene: viser.SceneApi, model: mujoco.MjModel) -> None:
        self._scene, self._model = scene, model
        self.meshes: dict[int, viser.MeshHandle | viser.GlbHandle] = {}

    @contextlib.contextmanager
    def taken_over(self) -> Iterator[None]:
        """Makes its meshes anew. Inside it, their geoms are invisible, so that mjviser leaves them out."""
        model, kinds, rgba = self._model, mujoco.mjtGeom, geom_colours(self._model)
        is_own = ((rgba[:, 3] < 1) | (model.geom_type == kinds.mjGEOM_HFIELD)) & (model.geom_type != kinds.mjGEOM_PLANE)
        while self.meshes:
            self.meshes.popitem()[1].remove()
        for geom in np.flatnonzero(is_own & (model.geom_group < 3) & (rgba[:, 3] > 0)).tolist():
            self.meshes[geom] = self._add(geom, rgba[geom])
        opacity = model.geom_rgba[:, 3].copy()
        model.geom_rgba[is_own, 3] = 0
        yield
        model.geom_rgba[:, 3] = opacity

    def _add(self, geom: int, rgba: np.ndarray) -> viser.MeshHandle | viser.GlbHandle:
        name, shape = f"/fixed_bodies/unilab/{geom}", merge_geoms(self._model, [geom])  # in its body's frame
        if rgba[3] < 1:
            colour = (255 * rgba[:3]).astype(np.uint8)
            return self._scene.add_mesh_simple(
                name, shape.vertices, shape.faces, color=colour, opacity=float(rgba[3]), cast_shadow=False
            )
        faces = trimesh.Trimesh(
            shape.triangles.reshape(-1, 3), np.arange(shape.faces.size).reshape(-1, 3), process=False
        )
        light = (0.55 + 2.2 * (faces.face_normals @ _SUN - _SUN[2])).clip(0.15, 1.1).repeat(3)
        faces.visual = ColorVisuals(faces, None, (255 * light[:, None] * rgba[:3]).clip(0, 255).astype(np.uint8))
        return self._scene.add_mesh_trimesh(name, faces, cast_shadow=False, receive_shadow=0.2)

    def draw(self, data: mujoco.MjData) -> None:
        for geom, mesh in self.meshes.items():
            body = data.body(self._model.geom_bodyid[geom])
            mesh.position, mesh.wxyz = body.xpos, body.xquat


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
