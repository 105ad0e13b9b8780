"""Where a camera is and what it sees, for someone who must mount a real one."""

import math
from typing import Any

import mujoco


def describe_camera(model: mujoco.MjModel, name: str, width: int, height: int) -> dict[str, Any]:
    """It looks along its frame's -z axis, with y up. Angles are in degrees, and the values are the nominal ones."""
    camera = model.camera(name)
    frame = {"body": model.body(camera.bodyid[0]).name, "pos": camera.pos.tolist(), "quat": camera.quat.tolist()}
    fovy = float(camera.fovy[0])
    fovx = 2 * math.degrees(math.atan(math.tan(math.radians(fovy) / 2) * width / height))
    return {"camera": name, "frame": frame, "fovy": fovy, "fovx": round(fovx, 6), "width": width, "height": height}
