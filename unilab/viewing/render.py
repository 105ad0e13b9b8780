"""The child process that draws a video: `python -m unilab.viewing.render [FOLDER]`. With no folder, it only tries GL.

It is a process of its own because MuJoCo chooses its GL library once, on import, and because OSMesa crashes beside the
LLVM that torch brings.
"""

import json
import sys
from fractions import Fraction
from pathlib import Path

import mujoco
import numpy as np

from unilab.viewing.markers import GHOST_OPACITY, Markers, Shapes, shapes_of
from unilab.viewing.pose import roaming_body, set_pose, viewing_distance

_SKY, _SUN = (0.72, 0.82, 0.93, 1.0), np.array([0.35, -0.4, 0.847])


def render(folder: Path) -> None:
    import av

    job, poses = json.loads((folder / "job.json").read_bytes()), dict(np.load(folder / "poses.npz"))
    shapes, ghosts = (_by_frame(folder / f"{kind}.npz") for kind in Markers._fields)
    model = mujoco.MjModel.from_binary_path(str(folder / "model.mjb"))
    model.vis.global_.offwidth, model.vis.global_.offheight = job["width"], job["height"]
    data = mujoco.MjData(model)
    set_pose(model, data, {name: values[0] for name, values in poses.items()})
    camera, body = _default_camera(model, data) if job["camera"] is None else job["camera"], roaming_body(model)
    size = model.stat.extent if body is None else viewing_distance(model, data, body)
    _set_daylight(model, size)
    with mujoco.Renderer(model, job["height"], job["width"]) as renderer, av.open(job["out"], "w", "mp4") as file:
        stream = file.add_stream("h264", rate=Fraction(job["rate"]).limit_denominator(1000))
        stream.width, stream.height, stream.pix_fmt = job["width"], job["height"], "yuv420p"
        for frame in range(len(poses["qpos"])):
            set_pose(model, data, {name: values[frame] for name, values in poses.items()})
            renderer.update_scene(data, camera)
            _add_sun(renderer.scene, model.stat.center if body is None else data.subtree_com[body], size)
            _add_sky(renderer.scene, size)
            _add_markers(renderer.scene, shapes_of(shapes[frame]))
            for ghost in ghosts[frame]:
                _add_ghost(renderer.scene, model, data, ghost)
            file.mux(stream.encode(av.VideoFrame.from_ndarray(renderer.render(), format="rgb24")))
        file.mux(stream.encode())


def _set_daylight(model: mujoco.MjModel, size: float) -> None:
    """In place of the model's own lights. `size` is that of what is looked at, and scales the haze and the shadows."""
    model.stat.extent, model.light_active[:] = size, 0
    lamp, scales = model.vis.headlight, model.vis.map
    lamp.active, lamp.ambient[:], lamp.diffuse[:], lamp.specular[:] = 1, 0.35, 0.35, 0.1
    model.vis.rgba.fog[:], scales.fogstart, scales.fogend = _SKY, 3, 14
    scales.znear, scales.zfar, scales.shadowclip = 0.02, 20, 1.0
    model.vis.quality.shadowsize = 2048  # larger is slow without a GPU


def _add_sun(scene: mujoco.MjvScene, target: np.ndarray, size: float) -> None:
    """It goes with the robot, so that all of its shadow map is spent there."""
    sun, flags = scene.lights[scene.nlight], mujoco.mjtRndFlag
    sun.type, sun.castshadow, sun.headlight = mujoco.mjtLightType.mjLIGHT_DIRECTIONAL, 1, 0
    sun.pos[:], sun.dir[:] = target + 2 * size * _SUN, -_SUN
    sun.diffuse[:], sun.specular[:], sun.ambient[:] = 0.55, 0.15, 0
    scene.nlight += 1
    for flag in (flags.mjRND_FOG, flags.mjRND_SKYBOX, flags.mjRND_HAZE, flags.mjRND_REFLECTION):
        scene.flags[flag] = flag == flags.mjRND_FOG


def _add_sky(scene: mujoco.MjvScene, size: float) -> None:
    """A wall across the view, deep in the haze: a compiled model cannot be given a skybox."""
    camera, wall = scene.camera[0], scene.geoms[scene.ngeom]
    axes = np.c_[np.cross(camera.up, camera.forward), camera.up, camera.forward].astype(float)
    place, extent = camera.pos + 16 * size * axes[:, 2], size * np.array([200, 200, 0.01])
    mujoco.mjv_initGeom(wall, mujoco.mjtGeom.mjGEOM_BOX, extent, place, axes.ravel(), np.array(_SKY, np.float32))
    wall.category, scene.ngeom = mujoco.mjtCatBit.mjCAT_DECOR, scene.ngeom + 1


def _by_frame(path: Path) -> list[np.ndarray]:
    with np.load(path) as saved:
        return np.split(saved["rows"], np.cumsum(saved["counts"])[:-1])


def _add_ghost(scene: mujoco.MjvScene, model: mujoco.MjModel, data: mujoco.MjData, ghost: np.ndarray) -> None:
    """It moves `data`, of which the scene already has what it needs."""
    if not np.isfinite(ghost).all():
        return
    set_pose(model, data, {"qpos": ghost[:-3]})
    first, options = scene.ngeom, mujoco.MjvOption()
    options.sitegroup[:] = 0
    mujoco.mjv_addGeoms(model, data, options, mujoco.MjvPerturb(), mujoco.mjtCatBit.mjCAT_DYNAMIC, scene)
    for geom in scene.geoms[first : scene.ngeom]:
        geom.rgba[:], geom.matid, geom.category = [*ghost[-3:], GHOST_OPACITY], -1, mujoco.mjtCatBit.mjCAT_DECOR


def _add_markers(scene: mujoco.MjvScene, shapes: Shapes) -> None:
    for is_arrow, start, end, radius, color in zip(*shapes, strict=True):
        if scene.ngeom == scene.maxgeom:
            return
        geom, kind = scene.geoms[scene.ngeom], mujoco.mjtGeom.mjGEOM_ARROW if is_arrow else mujoco.mjtGeom.mjGEOM_SPHERE
        mujoco.mjv_initGeom(
            geom, kind, np.full(3, radius, float), start.astype(float), np.eye(3).ravel(), np.r_[color, 1]
        )
        if is_arrow:  # MuJoCo draws one over half of this span
            mujoco.mjv_connector(geom, kind, radius, start.astype(float), (2 * end - start).astype(float))
        geom.category, geom.emission = mujoco.mjtCatBit.mjCAT_DECOR, 0.4
        scene.ngeom += 1


def _default_camera(model: mujoco.MjModel, data: mujoco.MjData) -> int | mujoco.MjvCamera:
    """One that follows a robot that roams; or else the model's first that is fixed to the world; or the whole scene."""
    camera = mujoco.MjvCamera()
    mujoco.mjv_defaultFreeCamera(model, camera)
    if (body := roaming_body(model)) is None:
        return next((index for index in range(model.ncam) if model.cam_bodyid[index] == 0), camera)
    camera.type, camera.trackbodyid = mujoco.mjtCamera.mjCAMERA_TRACKING, body
    camera.distance, camera.azimuth, camera.elevation = viewing_distance(model, data, body), 110, -15
    return camera


if __name__ == "__main__":
    if sys.argv[1:]:
        render(Path(sys.argv[1]))
    else:
        with mujoco.Renderer(mujoco.MjModel.from_xml_string("<mujoco/>"), 16, 16) as probe:
            probe.render()
