"""No accident loses training."""

import contextlib
import errno
import json
import os
import random
import shutil
import signal
import time
from pathlib import Path

import pytest
import yaml

import unilab
from support import assert_same_training, checkpoint, cli, cli_error, finish, start, tiny_run
from unilab.learning.runs.checkpoint import checkpoints_in, open_checkpoint
from unilab.learning.runs.folder import RunFolder

BUSY = ("task=support:Busy", "backend=cpu", "env.num_envs=8", "algo.steps_per_env=6", "algo.hidden_dims=[16]")
ENDLESS = (
    "-m",
    "unilab",
    "train",
    *BUSY,
    "task.reward_weights.jerk=0",
    "iterations=99999",
    "checkpoint_interval=99999",
)


def wait_until(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline, finish(process, 1).stderr
        time.sleep(0.001)


@contextlib.contextmanager
def files_limited_to(size):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.name != ".lock"}


def test_two_trainers_cannot_share_a_run(capsys):
    tiny_run(run_dir="run")
    with contextlib.closing(RunFolder(Path("run"))):
        assert "Another process is training run" in cli_error(capsys, "train", "resume=run", "iterations=3")


@pytest.mark.parametrize("winner_has_ended", [False, True])
def test_of_two_trainers_that_start_together_the_loser_writes_nothing(winner_has_ended):
    """The winner takes the folder while the loser, which found it unused, is still building its env."""
    stack, seen = contextlib.ExitStack(), {}

    class Slow(unilab.tasks.cartpole.Cartpole):
        def setup(self, sim):
            super().setup(sim)
            if winner_has_ended:
                tiny_run(run_dir="run")
            else:
                stack.enter_context(contextlib.closing(RunFolder.create("run", "winner")))
            seen.update(contents("run"))

    with stack, pytest.raises(unilab.ConfigError, match="is not empty" if winner_has_ended else "Another process"):
        tiny_run(Slow, run_dir="run")
    assert contents("run") == seen


def test_a_full_disk_leaves_the_last_checkpoint_whole(capsys):
    cli(capsys, "train", *BUSY, "iterations=1", "keep_checkpoints=1", "run_dir=run")
    with files_limited_to(Path("run/checkpoint_000001.pt").stat().st_size // 2):
        error = cli_error(capsys, "train", "resume=run", "iterations=2")
    assert "Cannot write run/checkpoint_000002.pt" in error and os.strerror(errno.EFBIG) in error
    assert [path.name for path in Path("run").glob("checkpoint*")] == ["checkpoint_000001.pt"]
    assert cli(capsys, "train", "resume=run", "iterations=2")["iteration"] == 2


def test_after_a_failed_first_write_the_same_command_works(capsys):
    command = ("train", *BUSY, "iterations=1", "run_dir=run")
    with files_limited_to(20_000):
        error = cli_error(capsys, *command)
    assert "run the same command again" in error and "resume" not in error and not contents("run")
    assert cli(capsys, *command)["iteration"] == 1


def test_a_failed_resume_leaves_its_settings_out_of_the_run(capsys):
    tiny_run(run_dir="run")
    unstable = ("env.sim_dt=50", "env.on_divergence=raise")
    assert "diverged" in cli_error(capsys, "train", "resume=run", "iterations=5", "algo.learning_rate=0.5", *unstable)
    assert yaml.safe_load(Path("run/config.yaml").read_text())["algo"]["learning_rate"] == 1e-3
    assert [row["iteration"] for row in unilab.train(resume="run", iterations=4).history] == [1, 2, 3, 4]


@pytest.mark.parametrize("accident", ["renamed", "deleted", "left"])
def test_training_outlives_a_change_to_its_folder(accident, tmp_path):
    def strike(progress):
        if progress.iteration == 2:
            Path("elsewhere").mkdir()
            {"renamed": lambda: Path("run").rename("elsewhere/kept"), "deleted": lambda: shutil.rmtree("run")}.get(
                accident, lambda: os.chdir("elsewhere")
            )()

    run = tiny_run(run_dir="run", iterations=4, callback=strike)
    assert run.dir.resolve() == tmp_path / ("elsewhere/kept" if accident == "renamed" else "run")
    assert unilab.load(run)[1].iteration == 4 and len((run.dir / "metrics.csv").read_text().splitlines()) == 5
    assert {"config.yaml", "run.json", "model.mjb.gz", "curves.png"} <= contents(run.dir).keys()


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_saves_and_exits_and_the_run_says_so(number):
    process = start(*ENDLESS, "run_dir=run", "--json")
    wait_until(Path("run/checkpoint_000000.pt").exists, process)
    process.send_signal(number)
    result = finish(process)
    assert result.returncode == 0 and "unilab train resume=run" in result.stderr
    assert open_checkpoint("run").iteration > 0
    assert json.loads(result.stdout)["stopped_by"] == json.loads(Path("run/run.json").read_text())["stopped_by"]
    assert json.loads(result.stdout)["stopped_by"] == number.name


@pytest.mark.slow
def test_a_closed_pipe_saves_and_exits():
    process = start(*ENDLESS, "run_dir=run")
    assert "iteration 1/" in process.stdout.readline()
    process.stdout.close()
    assert process.wait(120) == 0 and "Traceback" not in process.stderr.read()
    saved = open_checkpoint("run")
    assert saved.iteration > 1 and saved.run["stopped_by"] == "SIGPIPE"


@pytest.mark.release
def test_a_run_survives_twenty_kills(capsys):
    """Every other kill comes while a checkpoint is being written."""
    settings = (*BUSY, "algo.hidden_dims=[512,512]", "checkpoint_interval=1", "keep_checkpoints=1")
    cli(capsys, "train", *settings, "iterations=0", "run_dir=run")
    rng, reached, cut_saves = random.Random(0), 0, 0
    for kill in range(20):
        process = start("-m", "unilab", "train", "resume=run", "iterations=99999")
        wait_until(lambda last=reached: max(checkpoints_in(Path("run"))) > last, process)
        time.sleep(rng.uniform(0, 0.3))
        if kill % 2:
            wait_until(lambda: any(Path("run").glob("*.pt.partial")), process)
        process.kill()
        assert f"from iteration {reached}.\n" in finish(process).stderr
        cut_saves += any(Path("run").glob("*.pt.partial"))
        reached = open_checkpoint("run").iteration
    assert cut_saves >= 5
    cli(capsys, "train", "resume=run", f"iterations={reached + 1}")
    cli(capsys, "train", *settings, f"iterations={reached + 1}", "checkpoint_interval=999", "run_dir=calm")
    assert_same_training(checkpoint("run", reached + 1), checkpoint("calm", reached + 1))
    print(f"{cut_saves} of 20 kills cut a save short")
