"""Finds an OpenGL library that works without a display."""

import os
import sys

from unilab.common.subprocesses import ChildError, run_module
from unilab.errors import ConfigError


def choose_gl() -> str:
    """A value for MUJOCO_GL: the user's own, or else the first that starts."""
    chosen, failures = os.environ.get("MUJOCO_GL"), []
    for name in [chosen] if chosen else ["egl", "osmesa"] if sys.platform == "linux" else [""]:
        try:
            run_module("unilab.viewing.render", timeout=120, MUJOCO_GL=name)
        except ChildError as error:
            failures.append(f"MUJOCO_GL={name}: {error}")
        else:
            return name
    way_out = "Unset MUJOCO_GL to let unilab choose, or install" if chosen else "Install"
    raise ConfigError(
        f"Video needs OpenGL, which did not start ({'; '.join(failures)}). "
        f"{way_out} EGL or OSMesa, as with `apt install libosmesa6`."
    )
