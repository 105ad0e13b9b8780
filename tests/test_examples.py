import json
import re
import shutil
from pathlib import Path

import pytest

from support import ROOT, cli, menagerie, python

EXAMPLES = ROOT / "examples"


@pytest.mark.release
def test_the_reacher_example_learns(capsys):
    returns = []
    for iterations in (0, 30):
        task = f"task={EXAMPLES / 'reacher.py'}:Reacher"
        run = cli(capsys, "train", task, "backend=cpu", f"iterations={iterations}")["run_dir"]
        returns.append(cli(capsys, "eval", run, "backend=cpu")["mean_return"])
    assert returns[1] > 0.6 * returns[0]  # both are negative: a summed distance


@pytest.mark.slow
def test_the_torch_loop_example_improves():
    result = python(EXAMPLES / "torch_loop.py")
    assert result.returncode == 0, result.stderr
    returns = [float(number) for number in re.findall(r"return (\S+)", result.stdout)]
    assert returns[-1] > returns[0] + 10


@pytest.mark.release
def test_the_optuna_example_prunes_a_trial():
    result = python(EXAMPLES / "optuna_search.py", "6")
    assert "gamma" in result.stdout and "pruned" in result.stderr, result.stderr


@pytest.mark.release
def test_stable_baselines_learns_the_cartpole():
    result = python(EXAMPLES / "stable_baselines.py")
    before, after = map(float, re.findall(r"return \w+: (\S+)", result.stdout))
    assert after > before + 100


@pytest.mark.slow
def test_go1_learns_to_walk_and_its_exported_policy_walks_in_plain_mujoco(capsys):
    menagerie("unitree_go1")
    cli(capsys, "train", "task=go1", "backend=cpu", "iterations=200", "run_dir=run")
    ours = cli(capsys, "eval", "run", "env.randomize=[]", "task.push_speed=0")["metrics"]["tracking_error"]
    for name in ("unilab", "torch"):
        Path(f"{name}.py").write_text("raise ImportError")
    script = shutil.copy(EXAMPLES.parent / "tests/fixtures/go1_onnx.py", ".")  # so that those come first on its path
    result = python(script, cli(capsys, "export", "run")["path"])
    assert float(result.stdout.split()[2]) == pytest.approx(ours, abs=0.05) and ours < 0.2  # standing scores 0.59


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting",
    [f"algo={EXAMPLES / 'own_learner.py'}:A2c", f"algo.extensions=[{EXAMPLES / 'rnd.py'}:Rnd]"],
    ids=["a2c", "rnd"],
)
def test_the_learning_examples_learn_the_cartpole(setting, capsys):
    cli(capsys, "train", "task=cartpole", "backend=cpu", setting, "run_dir=run")
    assert cli(capsys, "eval", "run")["metrics"]["success"] > 0.9


@pytest.mark.release
def test_the_zoo_benchmark_trains_and_scores_a_robot():
    result = python(ROOT / "benchmarks/zoo.py", "unilab:quadruped", "--json", "zoo.json")
    assert result.returncode == 0, result.stderr
    (row,) = json.loads(Path("zoo.json").read_text())
    assert row["share"] < 0.25 and row["falls"] <= 0.02 and row["env_steps_millions"] <= 1.25
    assert row["stressed_falls"] <= 0.02
    assert row["feet_down"] > 0.99 and row["still"] == row["recover"] == 1


@pytest.mark.slow
def test_the_benchmark_runs():
    result = python(ROOT / "benchmarks/compare.py", "cartpole", "--rehearse", "--rounds=1")
    assert re.search(r"env .* [\d.]+ of bare", result.stdout), result.stderr


@pytest.mark.slow
def test_the_time_to_learn_is_not_claimed_for_a_policy_that_has_not_learned():
    words = "half_cheetah", "--rehearse", "--seeds=0", "--against", ROOT
    result = python(ROOT / "benchmarks/time_to_learn.py", *words)
    assert re.search(r"6,000 (\| not in \d+ s, 0.00 M env steps ){2}\|  \|", result.stdout), result.stderr
