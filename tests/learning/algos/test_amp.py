import contextlib

import numpy as np
import pytest
import torch

import unilab
from legged_support import CALM
from motion_support import clip_options, qpos_at
from support import ROOT, checkpoint, cli, cli_error, python, tiny_run
from unilab.learning.extensions import Amp

AMP = "algo.extensions=[unilab.learning.extensions:Amp]"


def still(bend):
    qpos = qpos_at(np.zeros(60))
    qpos[:, 8::3] += bend
    qpos[:, 9::3] -= 2 * bend
    qpos[:, 2] = 0.4 * np.cos(0.8 + bend) + 0.022
    qpos[:, 7:] += np.random.default_rng(0).normal(0, 0.02, (60, 12))
    return clip_options(qpos, f"{bend}.npy")


def test_a_step_looks_the_same_at_any_place_heading_and_level_speed():
    found = []
    tiny_run(
        "velocity",
        algo={"extensions": [Amp(**still(0))]},
        iterations=1,
        callback=lambda x: found.extend(x.learner.extensions),
    )
    poses = torch.tensor(np.stack([qpos_at([0.5, 0.52], heading) for heading in (0, 2)], axis=1)).float()
    poses[:, 1, :2] += torch.tensor([[3, 4], [3.1, 4]])
    features = found[-1].features(*poses)
    torch.testing.assert_close(*features, rtol=0, atol=1e-4)
    assert float(features[0, -11]) == pytest.approx(0.3 * np.sin(1.53), abs=1e-3)  # the speed of the joint that moves


@pytest.mark.slow
def test_the_posture_follows_the_clips():
    heights, options = [], CALM | {"forward_speed": [0, 0], "sideways_speed": [0, 0], "yaw_rate": [0, 0]}
    options["reward_weights"] = dict.fromkeys(("gait", "foot_lift", "height", "pose"), 0)
    for bend in (-0.2, 0.2):
        algo = {
            "extensions": [Amp(**still(bend), weight=10)],
            "hidden_dims": [32],
            "steps_per_env": 12,
            "init_std": 0.3,
        }
        run = tiny_run("velocity", options, env={"num_envs": 64}, algo=algo, iterations=120)
        heights.append(np.load(unilab.record(run, steps=40, num_envs=4))["qpos"][20:, :, 2].mean())
    assert heights[0] > heights[1] + 0.05


@pytest.mark.slow
def test_it_resumes_exactly(capsys):
    words = [
        "train",
        "task=velocity",
        "backend=cpu",
        "env.num_envs=4",
        "algo.steps_per_env=4",
        "algo.hidden_dims=[8]",
        AMP,
    ]
    words += [f"algo.Amp.{key}={x}" for key, x in still(0).items()]
    cli(capsys, *words, "iterations=3", "run_dir=whole")
    cli(capsys, *words, "iterations=1", "run_dir=parts")
    with contextlib.chdir("parts"):
        cli(capsys, "train", "resume=.", "iterations=3")
    whole, parts = (checkpoint(x, 3)["learner"]["Amp.discriminator_state_dict"] for x in ("whole", "parts"))
    torch.testing.assert_close(whole, parts, rtol=0, atol=0)


@pytest.mark.slow
def test_it_replays_from_graphs(warp_cpu):
    """With graphs=on, a segment that cannot be replayed is an error."""
    algo = {"extensions": [Amp(**still(0))], "symmetry": False}
    run = tiny_run("velocity", CALM, env=warp_cpu | {"graphs": "on"}, algo=algo, iterations=3)
    assert run.history[-1]["reward/style"] > 0


def test_it_says_what_it_needs(capsys):
    assert "algo.Amp.motion" in cli_error(capsys, "train", "task=velocity", "backend=cpu", "env.num_envs=4", AMP)
    words = "train", "task=velocity", "backend=cpu", "env.num_envs=4", AMP, f"algo.Amp.motion={still(0)['motion']}"
    assert "algo.Amp.motion_fps=30" in cli_error(capsys, *words)
    assert "free" in cli_error(capsys, "train", "backend=cpu", "env.num_envs=4", AMP, "algo.Amp.motion=x.csv")


@pytest.mark.release
def test_the_example_runs_and_its_run_opens():
    result = python(ROOT / "examples/amp.py", still(0)["motion"], "--fps=60", "--iterations=2", "--run-dir=run")
    assert "tracking_error" in result.stdout, result.stderr
    assert "clock" not in unilab.load("run")[0].layout.observations["policy"]
