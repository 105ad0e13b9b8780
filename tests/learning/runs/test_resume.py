import os
import shutil
from pathlib import Path

import pytest
import torch

import unilab
from support import ROOT, assert_same_training, checkpoint, cli, cli_error, python
from unilab.cli.main import main
from unilab.learning.runs.checkpoint import checkpoints_in, open_checkpoint

BUSY = ("task=support:Busy", "backend=cpu", "env.num_envs=8", "algo.steps_per_env=6", "algo.hidden_dims=[16]")
SAC = ("algo=sac", "algo.batch_size=16", "algo.updates_per_step=2", "algo.replay_capacity=400")  # it wraps around
ALGOS = {
    "ppo": ("env.action_delay=[0,2]", "env.obs_history=2"),
    "gru": ("algo=ppo_recurrent",),
    "lstm": ("algo=ppo_recurrent", "algo.rnn=lstm"),
    "sac_after_warm_up": (*SAC, "algo.warmup_transitions=100"),
    "sac_in_warm_up": (*SAC, "algo.warmup_transitions=320"),
}
TEAMS = {
    "ippo": ("algo=ippo", "algo.share_weights=true"),
    "mappo": ("algo=mappo",),
    "isac": (*SAC[1:], "algo=isac", "algo.warmup_transitions=100"),
    "shared_isac": (*SAC[1:], "algo=isac", "algo.warmup_transitions=100", "algo.share_weights=true"),
}
ALGOS |= {name: ("task=support:Trio", *settings) for name, settings in TEAMS.items()}


@pytest.mark.release
def test_ten_iterations_equal_five_and_a_resume_of_five_in_a_new_process(capsys):
    for name, settings in ALGOS.items():
        for iterations in (5, 10):
            cli(
                capsys,
                "train",
                *BUSY[name in TEAMS :],
                *settings,
                f"iterations={iterations}",
                f"run_dir={name}{iterations}",
            )
    script = "import sys; from unilab.cli.main import main\n"
    script += "sys.exit(max(main(['train', f'resume={name}5', 'iterations=10']) for name in sys.argv[1:]))"
    result = python("-c", script, *ALGOS)
    assert result.returncode == 0 and result.stderr.count("from iteration 5.\n") == len(ALGOS), result.stderr
    for name in ALGOS:
        assert_same_training(checkpoint(f"{name}5", 10), checkpoint(f"{name}10", 10))
        states = [checkpoint(f"{name}5", x)["learner"]["actor_state_dict"] for x in (0, 5, 10)]
        actors = [next(x for key, x in state.items() if key.endswith("mlp.0.weight")) for state in states]
        assert torch.equal(*actors[:2]) == (name == "sac_in_warm_up") and not torch.equal(*actors[1:])


def test_a_new_learning_rate_or_reward_weight_takes_effect(capsys):
    cli(capsys, "train", *BUSY, "algo.desired_kl=null", "iterations=1", "run_dir=run")
    cli(capsys, "train", "resume=run", "iterations=2", "algo.learning_rate=0.007", "task.reward_weights.impulse=3")
    saved = checkpoint("run", 2)
    assert saved["learner"]["optimizer_state_dict"]["learning_rate"] == pytest.approx(0.007)
    buffers = saved["ranks"][0]["env"]["tensors"]
    assert buffers["buffer/weight/impulse"] == 3 and buffers["buffer/weight/jerk"] == pytest.approx(1.01**12)


def test_an_edited_task_is_mentioned_and_is_taken_up_only_when_named(capsys):
    def rewards(run):
        return checkpoint(run, 2)["ranks"][0]["env"]["tensors"]["buffer/env/result/reward"]

    for name in ("reacher.py", "reacher.xml"):
        shutil.copy(ROOT / "examples" / name, name)
    task, original = "task=reacher.py:Reacher", Path("reacher.py").read_text()
    cli(capsys, "train", task, *BUSY[1:], "iterations=1", "run_dir=run")
    Path("reacher.py").write_text(edited := original.replace('"distance": -', '"distance": +'))
    branch = Path(cli(capsys, "train", "resume=run", task, "iterations=2")["run_dir"])
    assert (branch / "task.py").read_text() == edited and (rewards(branch) > 0).all()
    assert main(["train", "resume=run", "iterations=2"]) == 0
    assert "reacher.py has been edited" in capsys.readouterr().err
    assert Path("run/task.py").read_text() == original and (rewards("run") < 0).all()


def test_naming_a_task_again_takes_up_its_defaults_and_its_model(capsys):
    def resumed(iterations):
        return cli(capsys, "train", "resume=run", task, f"iterations={iterations}")["run_dir"]

    def edit(name, old, new):
        Path(name).write_text(Path(name).read_text().replace(old, new))

    for name in ("reacher.py", "reacher.xml"):
        shutil.copy(ROOT / "examples" / name, name)
    cli(capsys, "train", task := "task=reacher.py:Reacher", *BUSY[1:], "iterations=1", "run_dir=run")
    assert resumed(2) == "run"
    edit("reacher.xml", 'gear="2"', 'gear="20"')
    assert [open_checkpoint(run).model().actuator_gear.max() for run in (resumed(3), "run")] == [20, 2]
    edit("reacher.py", "4, 2.0", "4, 1.0")
    assert open_checkpoint(resumed(3)).config["env"]["max_episode_seconds"] == 1.0


def test_a_resume_keeps_the_normaliser_the_curriculum_and_the_policy(capsys):
    cli(capsys, "train", *BUSY, "iterations=10", "run_dir=run")
    assert main(["train", "resume=run", "run_dir=branch", "env.num_envs=4", "backend=mujoco"]) == 0
    assert "learner is restored, but episodes start afresh, as env.backend, env.num_envs" in capsys.readouterr().err
    before, after = checkpoint("run", 10), checkpoint("branch", 10)
    torch.testing.assert_close(after["learner"]["actor_state_dict"], before["learner"]["actor_state_dict"])
    assert set(after["learner"]["actor_state_dict"]["normalizers.0.count"].tolist()) == {10 * 6 * 8}
    assert after["ranks"][0]["env"]["tensors"]["buffer/weight/jerk"] == pytest.approx(1.01**60)
    (env, first), (_, second) = (unilab.load(run, backend="cpu") for run in ("run", "branch"))
    assert torch.equal(first(env.get_observations()), second(env.get_observations()))


def test_sac_keeps_its_replay_buffer_with_another_env_count(capsys):
    cli(capsys, "train", *BUSY, *ALGOS["sac_after_warm_up"], "iterations=3", "run_dir=run")
    cli(capsys, "train", "resume=run", "env.num_envs=4", "iterations=4")
    before, after = (checkpoint("run", x)["ranks"][0]["learner"]["replay"]["reward"] for x in (3, 4))
    assert after.shape[:2] == (3 * 6 * 2 + 6, 4) and torch.isin(before, after).all()


def test_a_resume_never_quietly_starts_afresh(capsys):
    cli(capsys, "train", *BUSY, "iterations=1", "run_dir=run")
    cli(capsys, "train", *BUSY, "iterations=1", "run_dir=other", "env.obs_history=2")
    Path("empty").mkdir()
    for name in ("cut", "mixed"):
        shutil.copytree("run", name)
    os.truncate("cut/checkpoint_000001.pt", 3000)
    shutil.copy("other/checkpoint_000001.pt", "mixed")
    for path in ("missing", "empty", "cut", "mixed"):
        assert path in cli_error(capsys, "train", f"resume={path}", "iterations=2")
    assert "algo.hidden_dims=[16]" in cli_error(capsys, "train", "resume=run", "algo.hidden_dims=[8]")
    assert "is the total" in cli_error(capsys, "train", "resume=run", "iterations=0")
    assert not list(Path().rglob("checkpoint_000002.pt")) and not Path("runs").exists()


def test_old_checkpoints_are_pruned_and_an_earlier_one_resumes_into_a_new_folder(capsys):
    cli(capsys, "train", *BUSY, "iterations=6", "checkpoint_interval=1", "keep_checkpoints=3", "run_dir=run")
    assert list(checkpoints_in(Path("run"))) == [4, 5, 6]
    branch = cli(capsys, "train", "resume=run/checkpoint_000004.pt")["run_dir"]
    assert branch != "run"
    assert_same_training(checkpoint(branch, 6), checkpoint("run", 6))
