"""Files that a release wrote. They are never regenerated: a new format gets new ones beside them."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import unilab
from support import ROOT, checkpoint, cli, diagnose

FIXTURES = ROOT / "tests/fixtures"
RECORDED = json.loads((FIXTURES / "run_v1_actions.json").read_text())
OBS, ACTIONS = torch.tensor(RECORDED["obs"]), torch.tensor(RECORDED["actions"])


@pytest.fixture(params=["as saved", "under another MuJoCo"])
def run(request):
    folder = shutil.copytree(FIXTURES / "run_v1", Path("old run"))
    if request.param != "as saved":
        record = json.loads((folder / "run.json").read_text())
        record["versions"]["mujoco"] = "1.0"
        (folder / "run.json").write_text(json.dumps(record))
    return folder


def test_a_released_run_gives_the_actions_that_it_gave_then(run):
    env, policy = unilab.load(run, backend="cpu")
    torch.testing.assert_close(policy({"policy": OBS}), ACTIONS)
    assert (env.num_envs, policy.iteration, env.cfg.randomize[0].field) == (4, 3, "body_mass")


def test_a_released_run_resumes_its_episodes(run, capsys):
    assert cli(capsys, "train", f"resume={run}", "iterations=4", "keep_checkpoints=2")["env_steps"] == 4 * 4 * 8
    before, after = (checkpoint(run, i)["ranks"][0]["env"]["tensors"] for i in (3, 4))
    assert after["buffer/env/episode_step"].tolist() == (before["buffer/env/episode_step"] + 8).tolist() == [32] * 4
    assert torch.equal(after["backend/param/body_mass"], before["backend/param/body_mass"])


@pytest.mark.parametrize("run", ["as saved"], indirect=True)
def test_a_released_run_exports(run, capsys):
    session = pytest.importorskip("onnxruntime").InferenceSession(cli(capsys, "export", run)["path"])
    torch.testing.assert_close(torch.tensor(session.run(None, {"obs": OBS.numpy()})[0]), ACTIONS)


def test_a_released_dump_replays(capsys):
    """A force of 1e12 was put on the pole's hinge of env 2, before step 6."""
    status, found = diagnose(capsys, "replay", FIXTURES / "dump_v1.npz")
    assert (status, found["env"], found["recorded_steps"], found["c_engine_fails"]) == (1, 2, [1, 6], True)
    assert (found["first_wrong"]["step"], found["first_wrong"]["joint"]) == (6, "hinge")


# Each was trained for 3 iterations of 8 steps in 4 envs. Its actions.npz has three steps of observations for two envs,
# and the actions that the policy gave for them in turn.
KINDS = ["sac", "gru", "lstm", "cnn", "cnn_lstm", "velocity", "velocity_mjwarp", "file_task", "velocity_subclass"]
KINDS = [*(f"{kind}_v1" for kind in KINDS), "lstm_v2", "shared_isac_v2", "extended_v3", "own_learner_v3"]
# These also have a steps.npz: actions for three steps from the checkpoint's state, and the observations and rewards
# that followed, with NaN wherever a random draw changes the value. The last six are the manual's Velocity subclasses.
WITH_STEPS = ["tracking", "rough", "student", "reach", "mappo", "isac", "custom_actor", "soap_ema"]
WITH_STEPS += ["high_steps", "even_steps", "ramp", "tilted", "crouch", "long_strides"]
WITH_STEPS = [f"{kind}_v2" for kind in WITH_STEPS]


@pytest.fixture(params=KINDS + WITH_STEPS)
def kind(request, monkeypatch):
    if "cnn" in request.param or "mjwarp" in request.param:
        pytest.importorskip("mujoco_warp")
    monkeypatch.setenv("UNILAB_TRUST_CODE", "1")
    folder = shutil.copytree(FIXTURES / request.param, Path(request.param))
    if request.param == "even_steps_v2":  # it imports its neighbour, which a run does not store
        monkeypatch.syspath_prepend(folder.resolve())
    yield folder
    sys.modules.pop("high_steps", None)


def recorded_steps(folder):
    arrays = dict(np.load(folder / "actions.npz"))
    return [
        ({group: x[step] for group, x in arrays.items() if group != "actions"}, arrays["actions"][step])
        for step in range(3)
    ]


def test_each_kind_of_released_run_gives_its_actions(kind):
    _, policy = unilab.load(kind, num_envs=2, backend="cpu")
    for obs, actions in recorded_steps(kind):
        got = policy({group: torch.tensor(x) for group, x in obs.items()})
        np.testing.assert_allclose(got, actions, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("kind", WITH_STEPS, indirect=True)
def test_each_kind_of_released_run_gets_the_observations_and_rewards_that_it_got(kind):
    env, recorded = unilab.load(kind, backend="cpu")[0], dict(np.load(kind / "steps.npz"))
    env.load_state_dict(checkpoint(kind, 3)["ranks"][0]["env"])
    env.task.before_evaluation(env.sim)  # which leaves out random stops
    steps = [env.step(action) for action in torch.tensor(recorded.pop("actions"))]
    assert recorded.keys() == {"reward", *steps[0].obs}
    for name, expected in recorded.items():
        got, is_known = np.stack([(x.obs | {"reward": x.reward})[name] for x in steps]), ~np.isnan(expected)
        assert is_known.mean() > 0.2
        np.testing.assert_allclose(got[is_known], expected[is_known], rtol=1e-4, atol=1e-4, err_msg=name)


def test_each_kind_of_released_run_resumes_its_episodes(kind, capsys):
    assert cli(capsys, "train", f"resume={kind}", "iterations=4", "keep_checkpoints=2")["env_steps"] == 4 * 4 * 8
    before, after = (checkpoint(kind, i)["ranks"][0]["env"]["tensors"] for i in (3, 4))
    assert (after["buffer/env/episode_step"] == before["buffer/env/episode_step"] + 8).any()
    assert after["buffer/env/total_steps"] == 32


@pytest.mark.slow
def test_each_kind_of_released_run_exports(kind, capsys):
    session = pytest.importorskip("onnxruntime").InferenceSession(cli(capsys, "export", kind)["path"])
    memory = {x.name: np.zeros((2, x.shape[1]), np.float32) for x in session.get_inputs() if x.name.endswith("_in")}
    for obs, actions in recorded_steps(kind):
        named = {"obs" if group == "policy" else group: x for group, x in obs.items()} | memory
        got, *carried = session.run(None, {x.name: named[x.name] for x in session.get_inputs()})
        memory = dict(zip(memory, carried, strict=True))
        np.testing.assert_allclose(got, actions, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", ["velocity", "velocity_mjwarp"])
def test_a_released_env_state_loads_into_todays_task(name):
    """Its model has since gained the feet's force sensors, and its commands their stops."""
    engine = {"backend": "mjwarp", "device": "cpu"} if "mjwarp" in name else {"backend": "cpu"}
    pytest.importorskip("mujoco_warp" if "mjwarp" in name else "mujoco")
    state = checkpoint(FIXTURES / f"{name}_v1", 3)["ranks"][0]["env"]
    then = unilab.load(FIXTURES / f"{name}_v1", **engine)[0]
    servos = {key: getattr(then.task, key) for key in ("kp", "kd", "action_scale", "sim_dt", "randomize")}
    now = unilab.make("velocity", servos, num_envs=4, **engine)
    for env in (then, now):
        env.load_state_dict(state)
    steps = [env.step(torch.ones(4, 12)) for env in (then, now)]
    assert now.sim.model.nsensor == then.sim.model.nsensor + 4 and now.sim.total_steps == 25
    torch.testing.assert_close(steps[1].obs["critic"][:, :47], steps[0].obs["critic"][:, :47], rtol=1e-4, atol=1e-4)


def test_stored_code_that_imports_a_module_which_has_moved_still_runs():
    run = shutil.copytree(FIXTURES / "velocity_subclass_v1", Path("run"))
    imports = "from unilab.env.config import Positive\nfrom unilab.tasks.legged.robot import LeggedTask\n"
    (run / "task.py").write_text(imports + (run / "task.py").read_text())
    assert unilab.load(run, backend="cpu", trust_code=True)[1].iteration == 3


def test_a_released_average_goes_on_from_where_it_was():
    """With an average over the whole run, iteration 4 has a share of a quarter."""
    run = shutil.copytree(FIXTURES / "soap_ema_v2", Path("run"))
    unilab.train(resume=run, iterations=4, algo={"ema_share": 1.0}, keep_checkpoints=2, trust_code=True)
    before, after = (checkpoint(run, i)["learner"] for i in (3, 4))
    expected = before["actor_state_dict"]["log_std"].lerp(after["latest_actor_state_dict"]["log_std"], 0.25)
    torch.testing.assert_close(after["actor_state_dict"]["log_std"], expected, rtol=0, atol=1e-7)
