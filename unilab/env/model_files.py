"""A model as the files that runs and dumps store, and back."""

import gzip
import tempfile
from collections.abc import Callable
from pathlib import Path

import mujoco
import numpy as np


def model_bytes(model: mujoco.MjModel) -> bytes:
    compiled = np.empty(mujoco.mj_sizeModel(model), np.uint8)
    mujoco.mj_saveModel(model, buffer=compiled)
    return compiled.tobytes()


def load_model(read: Callable[[str], bytes], saved_by: str) -> mujoco.MjModel:
    """From a scene's `files`. Only the version of MuJoCo that they were `saved_by` can read the compiled one."""
    if saved_by == mujoco.__version__:
        return mujoco.MjModel.from_binary_path("model.mjb", {"model.mjb": gzip.decompress(read("model.mjb.gz"))})
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model.mjz")).write_bytes(read("model.mjz"))
        return mujoco.MjSpec.from_file(str(path)).compile()
