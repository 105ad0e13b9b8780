import io
import re
from pathlib import Path
from types import SimpleNamespace
from typing import get_args

import pytest
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import unilab
from support import ROOT, cli, cli_error, python, training_config
from unilab.cli.commands import ExportCfg
from unilab.cli.main import main, parsers
from unilab.cli.progress import progress_display


@pytest.mark.parametrize("decimation", ["env.decimation=2", "task.decimation=2"])
def test_overrides_reach_the_run_and_its_saved_config(capsys, decimation):
    settings = ("env.num_envs=3", decimation, "task.reward_weights.upright=0")
    assert cli(capsys, "train", *settings, "iterations=1", "run_dir=run")["env_steps"] == 3 * 32
    saved = yaml.safe_load(Path("run/config.yaml").read_text())
    assert (saved["env"]["num_envs"], saved["env"]["decimation"], saved["task"]["reward_weights"]) == (
        3,
        2,
        {"upright": 0},
    )
    assert EventAccumulator("run").Reload().Scalars("reward/upright")[0].value == 0
    assert unilab.load("run")[0].dt == 0.02

    cli(capsys, "train", "iterations=0", "run_dir=plain")
    result = cli(capsys, "eval", "plain", "episodes=4", *settings)
    assert (result["episodes"], result["mean_length"]) == (6, 500)
    assert result["mean_return"] < 0  # only penalties are left


@pytest.mark.parametrize("plus", ["", "+", "++"])
@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("env.num_env=3", "'env.num_env'. Did you mean 'num_envs'"),
        ("task.decimaton=2", "'task.decimaton'. Did you mean 'decimation'"),
        ("task.reward_weights.uprite=0", "'task.reward_weights.uprite'. Did you mean 'upright'"),
        ("num_envs=3", "Did you mean 'env.num_envs'"),
        ("backend=mjwrap", "Did you mean 'mjwarp'"),
        ("env.num_envs=0", "env.num_envs=0: input should be greater than or equal to 1"),
    ],
)
def test_a_misspelt_key_is_named_by_every_command(capsys, plus, setting, message):
    assert message in cli_error(capsys, "train", plus + setting)
    assert not list(Path().iterdir())
    cli(capsys, "train", "iterations=0", "run_dir=run")
    assert message in cli_error(capsys, "eval", "run", plus + setting)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["trian"], "Did you mean 'train'"),
        (["train", "iteratons=3"], "Did you mean 'iterations'"),
        (["train", "algo=pop"], "Did you mean 'ppo'"),
        (["train", "cartpole"], "KEY=VALUE"),
        (["train", "algo.hidden_dims=[64"], "Cannot read the settings"),
        (["train", "env=3"], "env=3"),
        (["train", "env.num_envs=10000000000"], "GiB of memory"),
        (["train", "algo.steps_per_env=10000000000"], "Lower algo.steps_per_env"),
        (["train", "env.device=gpu"], "Unknown device 'gpu'"),
        (["train", "task=missing.py:Task"], "missing.py does not exist"),
        (["train", f"task={ROOT}/examples/reacher.py"], "names no class"),
        (["train", "env.seed=0,1"], "train -m"),
        (["train", "--iterations", "3"], "no dashes"),
        (["train", f"task={ROOT}/examples/reacher.py:Reach"], "Did you mean 'Reacher'"),
        (["train", "task=velocity", "task.robot=no such.xml"], "no such.xml does not exist"),
        (["train", "task=velocity", "task.robot=menagerie:unitree_go"], "Did you mean 'unitree_go"),
    ],
)
def test_bad_input_gets_one_clear_line(capsys, words, message):
    assert message in cli_error(capsys, *words)
    assert not list(Path().iterdir())


@pytest.mark.parametrize("xml", [None, "", "<mujoco><worldbody>", "<robot/>", "<mujoco><oops/></mujoco>"])
def test_a_missing_or_broken_mjcf_gets_one_clear_line(capsys, xml):
    Path("reacher.py").write_text((ROOT / "examples/reacher.py").read_text())
    if xml is not None:
        Path("reacher.xml").write_text(xml)
    assert cli_error(capsys, "train", "task=reacher.py:Reacher").startswith("error: ")
    assert {path.name for path in Path().iterdir()} <= {"reacher.py", "reacher.xml"}


@pytest.mark.slow
@pytest.mark.parametrize("typo", ["task=cartpol", "backend=mjwrap", "env.num_env=3", "task.decimaton=1", "algo.gama=1"])
def test_a_typo_is_reported_before_warp_or_the_learner_loads(typo):
    result = python("-X", "importtime", "-m", "unilab", "train", "backend=mjwarp", "env.device=cpu", typo)
    assert result.returncode == 2
    assert "Did you mean" in result.stderr and "Traceback" not in result.stderr
    assert not re.search(r"\| +(warp|mujoco_warp|rsl_rl)\b", result.stderr)


def test_the_backends_check_is_a_hydra_override(warp_cpu):
    cfg = training_config(["backend=mjwarp", "env.device=cpu", "env.mjwarp_validate_tensor_finite=true"], None)
    assert unilab.env_backend_kwargs(cfg.env)["mjwarp_validate_tensor_finite"] is True
    assert unilab.TorchEnv(cfg.task, cfg.env).backend._validate


def test_list_names_what_there_is(capsys):
    result = cli(capsys, "list")
    assert {"cartpole", "velocity", "go1"} <= set(result["tasks"])
    assert result["backends"][:3] == ["mjwarp", "mujoco", "cpu"]
    assert result["algos"] == ["distill", "ippo", "isac", "mappo", "ppo", "ppo_recurrent", "ppo_risk", "sac"]


def test_list_keeps_names_apart_from_their_summaries(capsys):
    assert main(["list"]) == 0 and re.search(r"half_cheetah  +Gymnasium's", capsys.readouterr().out)


def test_a_terminal_gets_one_live_line(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    with progress_display(SimpleNamespace(iterations=4, max_seconds=None), screen := Terminal()) as show:
        for iteration in (1, 2, 3):
            show(
                {
                    "iteration": iteration,
                    "env_steps": 123456 * iteration,
                    "seconds": 61 * iteration,
                    "speed/steps_per_second": 12345.6,
                    "episode/return": 7.5,
                }
            )
    assert "iteration 3/4  12,346 steps/s  return 7.50  0:01:01 left" in screen.getvalue()
    assert "iteration 1/4  12,346 steps/s  return 7.50  0:00:30 left" in screen.getvalue()
    assert screen.getvalue().count("\n") == 1


def test_text_on_the_command_line_stays_text():
    for text in ("${x", "${oc.env:HOME}", "a\\b", "é (1)"):
        assert training_config(["task=support:Box", "backend=cpu", f"task.xml={text}"]).task.xml == text


def test_the_help_of_export_names_each_format():
    formats = get_args(ExportCfg.__annotations__["format"])
    assert f"format={'|'.join(formats)}" in "".join(parsers()[1]["export"].format_help().split())
