"""Made-up motions of the shipped quadruped, as closed forms of time, and the real clips."""

import os
from pathlib import Path

import mujoco
import numpy as np
import pytest

import unilab
from legged_support import CALM, QUADRUPED
from support import menagerie
from unilab.motions.stored import StoredMotions

MODEL = mujoco.MjModel.from_xml_string(QUADRUPED)
JOINTS = [MODEL.joint(index).name for index in range(1, 13)]
BREADTH_FIRST = [0, 3, 6, 9, 1, 4, 7, 10, 2, 5, 8, 11]
STANDING_HEIGHT = 0.4 * np.cos(0.8) + 0.022


def qpos_at(time, heading=0.3):
    """It slides along x and turns, with three feet on the ground, and lifts the fourth."""
    time = np.asarray(time, float)
    qpos, yaw = np.tile(MODEL.key_qpos[0], (len(time), 1)), heading + 0.2 * time
    qpos[:, 0], qpos[:, 2], qpos[:, 3], qpos[:, 6] = 0.05 * time, STANDING_HEIGHT, np.cos(yaw / 2), np.sin(yaw / 2)
    qpos[:, 8:10] += np.outer(1 - np.cos(3 * time), [0.1, -0.2])
    return qpos


def rows_of(qpos):
    """As a CSV has them."""
    return np.c_[qpos[:, :3], qpos[:, [4, 5, 6, 3]], qpos[:, 7:]]


def csv_text(rows, separator=","):
    return "".join(separator.join(f"{x:.8f}" for x in row) + "\n" for row in rows)


def npz_arrays(qpos, fps=60):
    data, positions, quats = mujoco.MjData(MODEL), [], []
    for data.qpos[:] in qpos:
        mujoco.mj_kinematics(MODEL, data)
        positions.append(data.xpos[1:].copy())
        quats.append(data.xquat[1:].copy())
    return {"fps": [fps], "joint_pos": qpos[:, 7:], "body_pos_w": np.array(positions), "body_quat_w": np.array(quats)}


CLIP = qpos_at(np.arange(121) / 60)


def clip_options(qpos=CLIP, name="clip.npy"):
    np.save(name, qpos)
    return {"motion": name, "motion_fps": 60}


def tracking(options, num_envs=2, task="tracking", **cfg):
    return unilab.make(task, CALM | options, num_envs=num_envs, **{"backend": "cpu", **cfg})


def real_clip(name):
    menagerie("unitree_g1")
    if not os.getenv("MOTION_ROOT"):
        pytest.skip("needs MOTION_ROOT, a folder with clips from G1 Moves")
    return str(Path(os.environ["MOTION_ROOT"], name))


def stored_frames(model):
    (motion,) = StoredMotions.of(model).read(model).values()
    return motion.frames.astype(float)


def save_library(folder="clips"):
    """Three clips, each with its own length, heading, format and frame rate."""
    Path(folder, "more").mkdir(parents=True, exist_ok=True)
    Path(folder, "long.csv").write_text(csv_text(rows_of(CLIP)))
    np.savez(Path(folder, "more/other.npz"), **npz_arrays(qpos_at(np.arange(46) / 30, -2), 30))
    np.save(Path(folder, "short.npy"), qpos_at(np.arange(61) / 60, 1))
    return {"motion": folder, "motion_fps": 60}
