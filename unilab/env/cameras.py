"""Where a camera is and what it sees."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import mujoco
import numpy as np


@contextlib.contextmanager
def seeing_from(model: mujoco.MjModel, near: float | None) -> Iterator[None]:
    """Around making a camera. MuJoCo's sees through all that is nearer than a hundredth of the scene's size."""
    own = model.vis.map.znear
    if near and own == mujoco.MjSpec().visual.map.znear:
        model.vis.map.znear = min(own, near / model.stat.extent)
    try:
        yield
    finally:
        model.vis.map.znear = own


def describe_camera(model: mujoco.MjModel, name: str, width: int, height: int) -> dict[str, Any]:
    """It looks along its frame's -z axis, with y up. Angles are in degrees, and the values are the nominal ones."""
    camera = model.camera(name)
    frame = {"body": model.body(camera.bodyid[0]).name, "pos": camera.pos.tolist(), "quat": camera.quat.tolist()}
    if (sensor := model.cam_sensorsize[camera.id])[1]:  # calibrated: the sensor is cropped to the image's shape
        pixel, (focal, principal) = min(sensor / (width, height)), model.cam_intrinsic[camera.id].reshape(2, 2)
        focal, offset = focal / pixel, principal / pixel
    else:
        focal, offset = np.full(2, height / 2 / math.tan(math.radians(camera.fovy[0]) / 2)), np.zeros(2)
    size = np.array([width, height])
    centre = size / 2 - offset
    fovx, fovy = np.degrees(np.arctan(centre / focal) + np.arctan((size - centre) / focal))
    lens = dict(
        zip(("fovx", "fovy", "fx", "fy", "cx", "cy"), np.round([fovx, fovy, *focal, *centre], 5).tolist(), strict=True)
    )
    mode = mujoco.mjtCamLight(camera.mode[0]).name.removeprefix("mjCAMLIGHT_").lower()
    return {"camera": name, "frame": frame, "mode": mode, "width": width, "height": height} | lens
