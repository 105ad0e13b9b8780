"""Pins the keys that each command's --json prints. To record additions: python tests/test_json_output.py"""

import contextlib
import io
import json
import os
import tempfile
from pathlib import Path

import pytest

from support import BOX, ROOT, require_gl
from unilab.cli.main import main
from unilab.tasks.parts import load_robot

RECORD = ROOT / "tests/json_keys.txt"
RUN = ROOT / "tests/fixtures/velocity_v1"
TINY = ("backend=cpu", "env.num_envs=4", "algo.steps_per_env=2", "iterations=1")
COMMANDS = {
    "train": ("train", *TINY),
    "sweep": ("train", "-m", "env.seed=0,1", *TINY),
    "eval": ("eval", RUN, "episodes=2", "backend=cpu", "env.max_episode_seconds=0.1"),
    "compare": ("compare", RUN, "episodes=2", "backend=cpu", "env.max_episode_seconds=0.1"),
    "play": ("play", RUN, "video=out.mp4", "frames=2", "width=32", "height=32", "backend=cpu"),
    "export": ("export", RUN, "out=out.onnx"),
    "robustness": ("robustness", RUN, "out=out.png", "episodes=2", "backend=cpu", "env.max_episode_seconds=0.04"),
    "record": ("record", RUN, "out=out.npz", "steps=2", "backend=cpu"),
    "identify": ("identify", "robot=unilab:arm", "log=log.csv"),
    "list": ("list",),
    "bench": ("bench", "task=support:Busy", "backend=cpu", "num_envs=32,64", "seconds=0.05"),
    "check": ("check", f"task={ROOT}/tests/diagnostics/planted.py:Item", "backend=cpu"),
    "tune": ("tune", "model=box.xml", "backend=cpu"),
    "replay": ("replay", ROOT / "tests/fixtures/dump_v1.npz"),
    "doctor": ("doctor", "backend=cpu"),
}


def paths(value, path):
    """Such as "bench.backends[].points[].num_envs"."""
    yield path
    for key, item in value.items() if isinstance(value, dict) else ():
        yield from paths(item, f"{path}.{key}")
    for item in value if isinstance(value, list) else ():
        yield from paths(item, f"{path}[]") if isinstance(item, dict) else ()


def printed(name):
    Path("box.xml").write_text(BOX.replace('timestep="0.005"', 'timestep="0.001"'))
    joint = load_robot("unilab:arm").actuators[0].target
    Path("log.csv").write_text(
        f"time,{joint}.target,{joint}.position\n" + "".join(f"{i / 10},{i / 50},{i / 60}\n" for i in range(30))
    )
    with contextlib.redirect_stdout(io.StringIO()) as output:
        main([*map(str, COMMANDS[name]), "--json"])
    return set(paths(json.loads(output.getvalue()), name))


@pytest.mark.slow
@pytest.mark.parametrize("name", COMMANDS)
def test_json_keeps_every_released_key(name, monkeypatch):
    monkeypatch.setattr(
        "unilab.diagnostics.tune.search.Baseline.real_time_factor", lambda _, model, *a, **k: model.opt.timestep
    )
    if name == "play":
        require_gl()
    recorded = {line for line in RECORD.read_text().splitlines() if line.startswith(f"{name}.")}
    assert recorded and not recorded - printed(name), "Scripts written for a release read these. Put them back."


if __name__ == "__main__":
    recorded = RECORD.read_text().splitlines() if RECORD.exists() else []
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        keys = {key for name in COMMANDS for key in printed(name) if "." in key}
    RECORD.write_text("".join(f"{line}\n" for line in sorted({*recorded, *keys})))
