"""The engines at their fastest. This file shares no code with unilab.

Each function takes a model, a start state and controls of shape (steps, num_envs, nu), and returns a function that
plays those controls from that state and gives the seconds that it took.
"""

import time
from collections.abc import Callable

import mujoco
import numpy as np
from mujoco.batch import Batch

State = dict[str, np.ndarray]


def on_threads(
    model: mujoco.MjModel, start: State, controls: np.ndarray, substeps: int, threads: int, refresh: bool = False
) -> Callable[[], float]:
    """With `refresh`, poses and sensors are brought up to date after each step, as any correct env needs them."""
    batch = Batch(model, controls.shape[1], threads)
    stage = mujoco.mjtStage.mjSTAGE_VEL if refresh else mujoco.mjtStage.mjSTAGE_NONE

    def play() -> float:
        for name, values in start.items():
            batch.bind(name)[:] = values
        began = time.perf_counter()
        for batch.ctrl in controls:
            batch.step(nstep=substeps, stage=stage)
        seconds = time.perf_counter() - began
        if batch.warning.any():
            raise SystemExit("The bare engine diverged, so it has no speed to report.")
        return seconds

    return play


def on_warp(
    model: mujoco.MjModel, start: State, controls: np.ndarray, substeps: int, device: str, room: dict[str, int]
) -> Callable[[], float]:
    """All substeps in one graph."""
    import mujoco_warp as mjw
    import warp as wp

    with wp.ScopedDevice(device):
        m, d = mjw.put_model(model), mjw.make_data(model, controls.shape[1], **room)
        m.opt.warn_overflow = False
        rows = [wp.array(row, dtype=float) for row in controls]
        mjw.step(m, d)
        with wp.ScopedCapture() as capture:
            for _ in range(substeps):
                mjw.step(m, d)

    def play(_keep_alive: object = m) -> float:
        for name, values in start.items():
            getattr(d, name).assign(values)
        wp.synchronize_device(device)
        began = time.perf_counter()
        for row in rows:
            wp.copy(d.ctrl, row)
            wp.capture_launch(capture.graph)
        wp.synchronize_device(device)
        seconds = time.perf_counter() - began
        if not np.isfinite(d.qvel.numpy()).all() or d.nefc.numpy().max() > d.njmax or d.nacon.numpy()[0] > d.naconmax:
            raise SystemExit("The bare engine diverged or overflowed, so it has no speed to report.")
        return seconds

    return play
