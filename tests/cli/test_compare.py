from pathlib import Path

import numpy as np
import pytest

import unilab
from support import ROOT, cli, cli_error, diagnose, tiny_run
from unilab.cli.main import main
from unilab.learning.compare import mean_and_band, runs_in, seeds_together, side_by_side

SHORT = {"max_episode_seconds": 0.4}


def test_runs_are_ranked_with_one_seed_and_show_what_differs(capsys):
    for index, (seed, gamma) in enumerate([(1, 0.5), (2, 0.5), (1, 0.9)]):
        tiny_run(task_options=SHORT, env={"seed": seed}, algo={"gamma": gamma}, run_dir=f"a=é/{index}")
    result = cli(capsys, "compare", "a=é", "episodes=4", "backend=cpu", "out=curves.png")
    expected = {str(x): unilab.evaluate(x, 4, backend="cpu", seed=0)["mean_return"] for x in Path("a=é").iterdir()}
    assert [(x["run"], x["mean_return"]) for x in result["runs"]] == sorted(expected.items(), key=lambda x: -x[1])
    assert {x["run"]: x["settings"] for x in result["runs"]}["a=é/2"] == {"env.seed": 1, "algo.gamma": 0.9}
    assert Path("curves.png").read_bytes().startswith(b"\x89PNG")
    groups = seeds_together(side_by_side(runs_in(["a=é"])))
    assert {name: len(x) for name, x in groups.items()} == {"algo.gamma=0.5": 2, "algo.gamma=0.9": 1}


def test_the_band_spans_the_seeds_that_reached_each_step():
    curves = [np.array([[0, 0], [2, 4.0]]), np.array([[0, 2], [1, 0], [3, 6.0]])]
    assert mean_and_band(curves).T.tolist() == [[0, 1, 0, 2], [1, 1, 0, 2], [2, 3.5, 3, 4], [3, 6, 6, 6]]


def test_other_rewards_give_a_warning_unless_one_value_replaces_them(capsys):
    for weight in (1, 2):
        tiny_run(task_options=SHORT | {"reward_weights": {"upright": weight}}, run_dir=f"sweep/{weight}")
    for words, warns in (([], True), (["task.reward_weights.upright=1"], False)):
        assert main(["compare", "sweep", "episodes=2", "backend=cpu", *words]) == 0
        output = capsys.readouterr()
        assert "task.reward_weights.upright=2" in output.out and ("may not mean the same" in output.err) == warns


def test_a_damaged_run_is_left_out_and_a_released_one_is_not(capsys):
    old, broken = ROOT / "tests/fixtures/run_v1", tiny_run()
    (broken.dir / "checkpoint_000002.pt").write_text("cut")
    status, result = diagnose(capsys, "compare", old, broken.dir, "episodes=2", "backend=cpu")
    assert status == 1 and [x["run"] for x in result["runs"]] == [str(old)]
    assert "damaged" in result["failed"][0]["error"]


@pytest.mark.parametrize(
    ("words", "expected"),
    [("nowhere", "does not exist"), (".", "has none in it"), ("episodes=2", "Only settings"), (". out=a.jpg", ".png")],
)
def test_bad_arguments_are_named(capsys, words, expected):
    assert expected in cli_error(capsys, "compare", *words.split())
