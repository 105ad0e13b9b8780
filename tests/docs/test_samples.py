"""Runs each page's code and commands in order, as a reader would, but with tiny runs.

A block that opens with a comment such as `# my_task.py` is saved as that file. A command marked "# fails" must.
"""

import glob
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import mujoco
import numpy as np
import pytest
from robot_support import hand, limbs_urdf

from motion_support import clip_options, csv_text, npz_arrays, rows_of
from support import PAGES, ROOT, finish, menagerie, python, require_gl, start
from unilab.cli.main import main

QUICK = ("debugging-nans.md", "tasks.md", "coming-from.md", "api.md")
LONGEST = ("README.md", "motion-tracking.md", "multi-gpu.md", "backends.md", "diagnostics.md", "experiments.md")
# tests/test_install.py, tests/test_gpu_check.py and .ci/run cover these.
RUN_ELSEWHERE = ("pip install", "uv sync", "source ", "git config", "pytest", ".ci/run", "uv run --group docs")
RUN_ELSEWHERE += ("python scripts/gpu_check.py",)
TINY_RUN = ["env.num_envs=4", "algo.steps_per_env=4", "eval_episodes=2", "env.max_episode_seconds=0.2"]
TINY = {
    "eval": ["episodes=2", "env.max_episode_seconds=0.1"],
    "compare": ["episodes=2"],
    "robustness": ["episodes=2", "env.max_episode_seconds=0.1"],
    "bench": ["seconds=0.1"],
    "check": ["backend=cpu"],
}
INSTEAD = {
    "hydra/launcher=submitit_slurm": "hydra/launcher=submitit_local",
    "hydra.launcher.gpus_per_node=1": "",
    "--set command 0.5 0 0": "--set command 0.5 0 0 --seconds 0.2",
    "examples/optuna_search.py": "examples/optuna_search.py 1",
    "env.seed=0,1,2,3": "env.seed=0,1",
    "env.seed=0,1,2": "env.seed=0",
    "num_envs=256,1024": "num_envs=4,8",
}


def blocks(page):
    return re.findall(r"^```(python|yaml|sh|bash)\n(.*?)^```", page.read_text(), flags=re.S | re.M)


@pytest.fixture
def readers_files(monkeypatch):
    """What the pages ask a reader to bring."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    for folder in ("examples", "benchmarks"):
        shutil.copytree(ROOT / folder, folder)
    shutil.copy(hand()["robot"], "my_hand.xml")
    shutil.copy(ROOT / "unilab/tasks/models/quadruped.xml", "my_robot.xml")
    shutil.copy(ROOT / "unilab/tasks/models/arm.xml", "my_arm.xml")
    for path, limbs in {"my_dog/urdf/dog.urdf": 4, "my_arm/urdf/arm.urdf": 1, "my_arm.urdf": 1}.items():
        save(path, limbs_urdf(limbs))
    joint, times = mujoco.MjSpec.from_file("my_robot.xml").actuators[0].target, np.arange(0, 3, 0.02)
    save(
        "logs/sweep.csv",
        f"time,{joint}.target,{joint}.position\n" + csv_text(np.c_[times, np.sin([times, times - 0.1]).T / 4]),
    )
    np.savez("jump.npz", **npz_arrays(np.load(clip_options()["motion"])))


def save(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def bring_real_robots(text):
    presets = {r"go1\w*": "unitree_go1", r"go2\w*": "unitree_go2", r"g1\w*": "unitree_g1", "lift": "franka_emika_panda"}
    names = re.findall(r"menagerie:(\w+)", text) + [x for task, x in presets.items() if re.search(f"task={task}", text)]
    for name in names:
        menagerie(name)
    if "dance.csv" in text:
        g1 = mujoco.MjSpec.from_file(str(menagerie("unitree_g1") / "g1.xml"))
        save("dance.csv", csv_text(rows_of(np.tile(g1.keys[0].qpos, (30, 1)))))
        for name in ("a", "b"):
            save(f"clips/{name}.csv", Path("dance.csv").read_text())


def shrunk(words):
    """Later settings win."""
    if words[0] == "train":
        resumes = any(word.startswith("resume=") for word in words)
        return [*words, "iterations=3"] if resumes else [*words, "iterations=2", *TINY_RUN]
    if words[0] == "play":
        return [*words, "frames=2", "width=64", "height=48"]
    return [*words, *TINY.get(words[0], [])]


def open_the_viewer(words):
    server = start("-m", "unilab", *words, "port=0", "browser=false")
    assert any("viewer is at" in line for line in server.stdout), finish(server).stderr
    server.send_signal(signal.SIGINT)
    return finish(server, timeout=60).returncode


def run_command(line, capsys):
    for old, new in INSTEAD.items():
        line = line.replace(old, new)
    program, *words = shlex.split(line, comments=True)
    words = [min(glob.glob(word)) if word.endswith("*.npz") else word for word in words]  # noqa: PTH207
    if "RUN" in line:
        latest = max(Path("runs").iterdir(), key=lambda run: run.name.partition("-")[2])
        words = [word.replace("RUN", str(latest)) for word in words]
    if has_video := any("video=" in word for word in words):
        require_gl()

    if program == "unilab" and words[0] == "play" and not has_video:
        status, output = open_the_viewer(words), ""
    elif program == "unilab":
        status, output = main(shrunk(words)), capsys.readouterr()
    else:
        if program == "torchrun":
            at = words.index("train")
            words = ["-m", "torch.distributed.run", *words[:at], *shrunk(words[at:])]
        else:
            assert program == "python", f"Teach this test to run {line}"
        result = python(*words)
        status, output = result.returncode, result.stderr
    assert status == (1 if "# fails" in line else 0), (line, output)


def marks_for(page):
    return [] if page.name in QUICK else [pytest.mark.release if page.name in LONGEST else pytest.mark.slow]


@pytest.mark.parametrize("page", [pytest.param(x, id=x.name, marks=marks_for(x)) for x in PAGES if blocks(x)])
def test_the_samples_run(page, readers_files, capsys):
    for language, text in blocks(page):
        if name := re.match(r"# (\S+\.(py|yaml))\n", text):
            save(name[1], text)
        elif language == "python":
            exec(text, {"__name__": __name__})
        elif language == "bash":  # it needs a cluster
            subprocess.run(["bash", "-n"], input=text, text=True, check=True)
        else:
            bring_real_robots(text)
            for line in text.splitlines():
                line = re.sub(r"^uv run (?!--)", "", line)
                if line and not line.startswith(RUN_ELSEWHERE):
                    run_command(line, capsys)
