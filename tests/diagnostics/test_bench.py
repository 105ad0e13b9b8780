import itertools
import time
from pathlib import Path

import pytest

from support import BOX, ROOT, cli, cli_error, diagnose

STIFF = BOX.replace('timestep="0.005" integrator="implicitfast"', 'timestep="0.05"').replace('kp="3"', 'kp="3000"')
QUICK = "seconds=0.05"


def words(engine):
    return [f"env.{key}={value}" for key, value in engine.items()]


@pytest.mark.slow
def test_a_sweep_gives_every_figure_and_a_plot(engine, capsys):
    result = cli(capsys, "bench", "task=cartpole", "num_envs=4,8", QUICK, *words(engine))
    (sweep,) = result["backends"]
    assert [point["num_envs"] for point in sweep["points"]] == [4, 8]
    assert Path(result["plot"]).read_bytes().startswith(b"\x89PNG")
    for point in sweep["points"]:
        assert point["physics_steps_per_second"] == pytest.approx(4 * point["env_steps_per_second"])
        assert point["real_time_factor"] == pytest.approx(0.04 * point["env_steps_per_second"])
        assert point["host_reads_per_step"] == 0
        assert {"act", "physics", "score"} <= point["segment_seconds"].keys()


def test_the_rate_is_steps_over_the_clocks_time(capsys, monkeypatch):
    """The clock is the test's own, on which a step of n envs takes 1 + n ms."""
    import unilab

    now, step, ticks = [0.0], unilab.TorchEnv.step, itertools.count()

    def slow_step(env, action):
        now[0] += 1e-3 * (1 + env.num_envs)
        return step(env, action)

    monkeypatch.setattr(unilab.TorchEnv, "step", slow_step)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0] + 1e-9 * next(ticks))
    (sweep,) = cli(capsys, "bench", "task=cartpole", "backend=cpu", "num_envs=1,19,99", QUICK)["backends"]
    assert [x["env_steps_per_second"] for x in sweep["points"]] == pytest.approx([500, 950, 990], rel=1e-4)
    assert sweep["stops_paying_at"] == 19


def test_contacts_and_host_reads_are_counted(warp, capsys):
    Path("box.xml").write_text(BOX)
    (sweep,) = cli(capsys, "bench", "model=box.xml", "num_envs=4", QUICK, *words(warp))["backends"]
    usage = sweep["points"][0]["usage"]
    assert usage["contacts"]["peak"] == 4 < usage["contacts"]["room"]  # a box lies on its four corners
    assert usage["constraint_rows"]["peak"] == 16
    task = f"task={ROOT}/tests/diagnostics/planted.py:Item"
    (sweep,) = cli(capsys, "bench", task, "num_envs=4", QUICK, "env.graphs=off", *words(warp))["backends"]
    assert sweep["points"][0]["host_reads_per_step"] == 1


@pytest.mark.parametrize("backend", ["cpu", "mujoco", "mjwarp"])
def test_a_model_that_blows_up_gets_no_speed(backend, capsys):
    if backend == "mjwarp":
        pytest.importorskip("mujoco_warp")
    Path("stiff.xml").write_text(STIFF)
    status, result = diagnose(capsys, "bench", "model=stiff.xml", f"backend={backend}", "env.device=cpu", QUICK)
    assert status == 1
    assert "diverged" in result["backends"][0]["fault"]
    assert "per_second" not in str(result)
    assert result["plot"] is None


def test_an_overflow_gets_no_speed(warp, capsys):
    Path("box.xml").write_text(BOX)
    status, result = diagnose(capsys, "bench", "model=box.xml", "env.mjwarp_nconmax=1", QUICK, *words(warp))
    assert status == 1
    assert "mjwarp_nconmax" in result["backends"][0]["fault"]
    assert "per_second" not in str(result)


@pytest.mark.parametrize("command", ["bench", "tune"])
@pytest.mark.parametrize(
    ("contents", "cause"),
    [(None, "does not exist"), ("", "is empty"), (BOX[:200], "as MJCF"), ("<html/>", "as MJCF"), ("\0\1", "as MJCF")],
    ids=["missing", "empty", "cut off", "other xml", "binary"],
)
def test_a_bad_model_file_is_named(command, contents, cause, capsys):
    if contents is not None:
        Path("my é.xml").write_text(contents)
    message = cli_error(capsys, command, "model=my é.xml", "backend=cpu")
    assert "my é.xml" in message
    assert cause in message
