"""The child process that draws a video: `python -m unilab.viewing.paint [FOLDER]`. With no folder, it only tries GL.

It is a process of its own because MuJoCo chooses its GL library once, on import, and because OSMesa crashes beside the
LLVM that torch brings.
"""

import json
import sys
from fractions import Fraction
from pathlib import Path

import mujoco
import numpy as np

from unilab.viewing.pose import roaming_body, strike_pose, viewing_distance


def paint(folder: Path) -> None:
    import av

    job, poses = json.loads((folder / "job.json").read_bytes()), dict(np.load(folder / "poses.npz"))
    model = mujoco.MjModel.from_binary_path(str(folder / "model.mjb"))
    model.vis.global_.offwidth, model.vis.global_.offheight = job["width"], job["height"]
    model.vis.quality.shadowsize = min(model.vis.quality.shadowsize, 2048)  # larger is slow without a GPU
    if not model.nlight:  # as in any URDF
        model.vis.headlight.ambient[:], model.vis.headlight.diffuse[:] = 0.25, 0.8
    data, camera = mujoco.MjData(model), job["camera"]
    with mujoco.Renderer(model, job["height"], job["width"]) as renderer, av.open(job["out"], "w", "mp4") as file:
        stream = file.add_stream("h264", rate=Fraction(job["rate"]).limit_denominator(1000))
        stream.width, stream.height, stream.pix_fmt = job["width"], job["height"], "yuv420p"
        for frame in range(len(poses["qpos"])):
            strike_pose(model, data, {name: values[frame] for name, values in poses.items()})
            camera = _default_camera(model, data) if camera is None else camera
            renderer.update_scene(data, camera)
            file.mux(stream.encode(av.VideoFrame.from_ndarray(renderer.render(), format="rgb24")))
        file.mux(stream.encode())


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
        paint(Path(sys.argv[1]))
    else:
        with mujoco.Renderer(mujoco.MjModel.from_xml_string("<mujoco/>"), 16, 16) as probe:
            probe.render()
