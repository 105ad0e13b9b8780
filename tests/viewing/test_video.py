import ctypes.util
import subprocess
from pathlib import Path

import numpy as np
import psutil
import pytest

import unilab
from support import cli, cli_error, menagerie, python, require_gl, video_frames

QUICK = ("backend=cpu", "env.num_envs=8", "iterations=2", "run_dir=run")


@pytest.fixture(autouse=True)
def no_display(monkeypatch):
    for name in ("DISPLAY", "MUJOCO_GL"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.slow
def test_a_video_needs_no_display_and_training_leaves_clips_and_curves(capsys):
    require_gl()
    cli(capsys, "train", *QUICK, "video_interval=2", "video_seconds=0.2")
    assert len(video_frames("run/videos/iteration_000000.mp4")) == 5
    assert Path("run/curves.png").read_bytes().startswith(b"\x89PNG")
    cli(capsys, "play", "run", "video=mon film é.mp4", "frames=20", "width=160", "height=120", "backend=cpu")
    frames = video_frames("mon film é.mp4")
    assert len(frames) == 20 and all(frame.std() > 5 for frame in frames)
    assert not np.array_equal(frames[0], frames[-1])
    assert np.median(frames[0]) > 100  # daylight, and no black sky


@pytest.mark.slow
def test_a_run_exports_where_the_user_has_chosen_osmesa(capsys):
    if not ctypes.util.find_library("OSMesa"):
        pytest.skip("needs OSMesa")
    cli(capsys, "train", *QUICK)
    python("-m", "unilab", "export", "run", MUJOCO_GL="osmesa")
    assert Path("run/policy.onnx").stat().st_size > 1000


def test_the_users_choice_of_gl_is_kept_and_without_gl_only_video_is_refused(capsys, monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "disable")
    error = cli_error(capsys, "train", *QUICK, "video_interval=1")
    assert "MUJOCO_GL=disable" in error and "osmesa:" not in error and not Path("run").exists()

    monkeypatch.delenv("MUJOCO_GL")
    missing = subprocess.CompletedProcess([], 1, "", "ImportError: Unable to load the library")
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: missing)
    cli(capsys, "train", *QUICK)
    assert "apt install libosmesa6" in cli_error(capsys, "play", "run", "video=out.mp4")


@pytest.mark.release
def test_memory_levels_off():
    require_gl()
    resident = {}
    unilab.train(
        "support:Busy",
        {"reward_weights": {"jerk": 0}},  # its curriculum is exponential, and would overflow
        env={"backend": "cpu", "num_envs": 64},
        algo={"steps_per_env": 50, "epochs": 1},
        iterations=400,
        video_interval=30,
        video_seconds=0.05,
        callback=lambda progress: resident.update({progress.iteration * 50: psutil.Process().memory_info().rss}),
    )
    print(f"resident: {resident[2000] / 1e6:.0f} MB at step 2,000 and {resident[20000] / 1e6:.0f} MB at 20,000")
    assert resident[20000] - resident[2000] < max(50e6, 0.05 * resident[2000])


@pytest.mark.slow
def test_a_randomised_robot_with_meshes_is_filmed(capsys):
    require_gl(), menagerie("unitree_go2")
    cli(capsys, "train", *QUICK[:2], "run_dir=run", "task=velocity", "task.robot=menagerie:unitree_go2", "iterations=0")
    cli(capsys, "play", "run", "video=go2.mp4", "frames=2", "width=96", "height=64", "backend=cpu")
    assert video_frames("go2.mp4")[1].std() > 5
