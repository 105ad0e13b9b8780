import json
import os
import signal
import time
from pathlib import Path

import psutil
import pytest

import unilab
from support import assert_same_training, checkpoint, cli, cli_error, diagnose, finish, start
from unilab.cli.arguments import sweep
from unilab.cli.launcher import _Supervisor
from unilab.cli.main import main

TINY = ("backend=cpu", "env.num_envs=4", "algo.steps_per_env=2", "algo.hidden_dims=[8]", "eval_episodes=2")
TASK = """
import os, pathlib, time
from support import Counter

class Fragile(Counter):
    fault: str = ""
    pause_at: int = -1

    def measure(self, sim):
        if sim.total_steps == 3 and self.fault == "raises":
            raise RuntimeError("a bug")
        if sim.total_steps == 3 and self.fault == "crashes":
            os.kill(os.getpid(), 9)
        if sim.total_steps == self.pause_at and not (note := pathlib.Path("paused")).exists():
            note.write_text(str(os.getpid()))
            while not pathlib.Path("go").exists():
                time.sleep(0.05)
"""


@pytest.fixture
def fragile():
    Path("fragile.py").write_text(TASK)
    return ("task=fragile.py:Fragile", *TINY)


def paused():
    """The process that trains, once it is in the middle of its run."""
    deadline = time.monotonic() + 120
    while not (Path("paused").exists() and Path("paused").read_text()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return psutil.Process(int(Path("paused").read_text()))


def go_on():
    time.sleep(1.5)  # for the request to pass from process to process
    Path("go").touch()


@pytest.mark.slow
def test_a_sweep_scores_each_run_outlives_a_bug_and_carries_on_when_given_again(capsys, fragile):
    words = ("train", "-m", *fragile, "task.fault=raises,none", "env.seed=4", "run_dir=sweep")
    status, result = diagnose(capsys, *words, "iterations=2")
    (run,), (failed,) = result["runs"], result["failed"]
    assert status == 1 and failed["error"] == "RuntimeError: a bug" and Path("sweep/compare.png").exists()
    assert run["mean_return"] == unilab.evaluate("sweep/1", 2, backend="cpu", seed=0)["mean_return"] == 5
    assert diagnose(capsys, *words, "iterations=3")[1]["runs"][0]["iteration"] == 3
    Path("fragile.py").write_text(TASK + "# edited")
    assert "never overwrites" in cli_error(capsys, *words, "iterations=3")
    status, result = diagnose(capsys, "compare", "sweep", "episodes=1")
    assert (status, len(result["runs"]), result["failed"]) == (1, 1, [{"run": "sweep/0", "error": "a bug"}])
    main(["compare", "sweep/0", "episodes=1", "task.fault=none"])
    assert "sweep/0 has failed or is still training" in capsys.readouterr().err
    assert "sweep/0" in cli_error(capsys, "eval", "sweep")


def test_a_sweep_takes_classes_in_files():
    assert sweep(["task=a.py:A,b.py:B", "algo.actor=n.py:N"]) == [
        ["task=a.py:A", "algo.actor=n.py:N"],
        ["task=b.py:B", "algo.actor=n.py:N"],
    ]


@pytest.mark.release
def test_joblib_trains_as_one_process_does_and_a_crash_ends_only_its_run(capsys, fragile):
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    launcher = ("hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "run_dir=é ${x}'s")
    result = finish(
        start("-m", "unilab", "train", "-m", *fragile, "iterations=2", "task.fault=crashes,none", *launcher, "--json")
    )
    printed = json.loads(result.stdout)
    assert result.returncode == 1 and "SIGKILL" in printed["failed"][0]["error"], result.stderr
    assert printed["runs"][0]["mean_return"] == 5 and "settings that differ" in result.stderr
    cli(capsys, "train", *fragile, "iterations=2", "task.fault=none", "run_dir=alone")
    assert_same_training(checkpoint("é ${x}'s/1", 2), checkpoint("alone", 2))


@pytest.mark.release
def test_under_submitit_a_pre_empted_run_saves_and_resumes(capsys, fragile):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    words = (*fragile, "iterations=6", "task.pause_at=7")
    sweep = start("-m", "unilab", "train", "-m", "hydra/launcher=submitit_local", *words, "run_dir=sweep", "--json")
    paused().parent().send_signal(signal.SIGUSR2)
    go_on()
    result = finish(sweep)
    assert json.loads(result.stdout)["runs"][0]["mean_return"] == 5, result.stderr
    assert "from iteration 4" in Path("sweep/logs/0.log").read_text()
    cli(capsys, "train", *words, "run_dir=alone")
    assert_same_training(checkpoint("sweep/0", 6), checkpoint("alone", 6))


@pytest.mark.release
def test_ctrl_c_stops_a_launchers_runs_with_a_checkpoint_and_starts_no_more(fragile):
    words = (*fragile, "iterations=99999", "task.pause_at=7", "env.seed=0,1,2", "run_dir=sweep", "--json")
    sweep = start("-m", "unilab", "train", "-m", "hydra/launcher=joblib", "hydra.launcher.n_jobs=2", *words)
    for process in (paused().parent(), sweep):
        process.send_signal(signal.SIGINT)
    go_on()
    result = finish(sweep, timeout=120)
    assert {x["stopped_by"] for x in json.loads(result.stdout)["runs"]} == {"SIGTERM"}, result.stderr
    assert not Path("sweep/2").exists() and "To resume, give the same command" in result.stderr


def test_jobs_that_run_at_once_get_different_gpus(tmp_path):
    supervisor = _Supervisor([], tmp_path, tmp_path, tmp_path, 3, ["4", "7"], False, os.getpid())
    with supervisor._a_gpu() as first:
        with supervisor._a_gpu() as second, supervisor._a_gpu() as third:
            pass
        with supervisor._a_gpu() as later:
            assert [x["CUDA_VISIBLE_DEVICES"] for x in (first, second, third, later)] == ["4", "7", "4", "7"]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("hydra/launcher=joblib", "Add -m"),
        ("-m hydra/launcher=joblb", "joblib"),
        ("-m hydra/launcher=joblib hydra.launcher.n_jbs=2", "n_jbs"),
        ("-m hydra/launcher=submitit_local hydra.launcher.nodes=2", "one process"),
        ("-m hydra/sweeper=optuna", "use Optuna"),
    ],
)
def test_a_launchers_mistakes_are_named(capsys, words, expected):
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    assert expected in cli_error(capsys, "train", *words.split())
