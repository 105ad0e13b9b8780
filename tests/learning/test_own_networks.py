import re
import shutil
from pathlib import Path

import onnxruntime
import pytest
import torch

import unilab
import users_code
from support import ROOT, assert_same_training, checkpoint, cli, cli_error, python, rollout, tiny_run
from unilab.cuda.pretend import PretendGpu
from users_code import Net, env_for

ENCODER = f"{ROOT}/examples/history_encoder.py:HistoryEncoder"
GROUPS = {"policy": ["qpos"], "extra": ["qvel", "far"], "camera": ["image"]}


def assert_exports_as_it_acts(run):
    env, policy = unilab.load(run, num_envs=3, backend="cpu")
    obs, session = rollout(env, 2)[-1].obs, onnxruntime.InferenceSession(unilab.export(run))
    inputs = {x.name: obs["policy" if x.name == "obs" else x.name].numpy() for x in session.get_inputs()}
    assert session.run(None, inputs)[0] == pytest.approx(policy(obs).numpy(), abs=1e-5)
    return set(inputs)


def test_the_history_encoder_resumes_exactly_and_exports_after_its_file_is_gone():
    file = shutil.copy(ENCODER.partition(":")[0], "é net.py")
    algo = {"actor": f"{file}:HistoryEncoder", "actor_options": {"frames": 5}, "critic": Net}
    for name, iterations in (("whole", 2), ("parts", 1)):
        tiny_run(algo=algo, env={"obs_history": 5}, iterations=iterations, run_dir=name)
    Path(file).unlink()
    unilab.train(resume="parts", iterations=2)
    assert_same_training(checkpoint("parts", 2), checkpoint("whole", 2))
    assert_exports_as_it_acts(shutil.copy("parts/checkpoint_000002.pt", "alone.pt"))


def test_it_gets_normalised_groups_and_only_its_trainable_weights_move():
    run = tiny_run(**env_for(GROUPS), algo={"actor": Net, "actor_groups": ["extra"], "actor_options": {"width": 3}})
    first, last = (checkpoint(run, i)["learner"]["actor_state_dict"] for i in (0, 2))
    moved = {key.split(".")[1] for key in first if key.startswith("network.") and not first[key].equal(last[key])}
    assert moved == {"head"}
    plain = Net({"extra": (4,)}, 1, width=3)
    plain.load_state_dict({key.removeprefix("network."): x for key, x in last.items() if key.startswith("network.")})
    env, policy = unilab.load(run, backend="cpu")
    values, mean, var = env.get_observations()["extra"], last["normalizers.0.mean"], last["normalizers.0.var"]
    assert mean[2] == pytest.approx(50, abs=1)
    torch.testing.assert_close(policy({"extra": values}), plain({"extra": (values - mean) / (var.sqrt() + 0.01)}))


def test_a_network_that_writes_to_its_input_harms_nothing():
    algos = [{"actor": x, "normalize_observations": False} for x in (users_code.Scribbles, users_code.Doubles)]
    assert_same_training(*(checkpoint(tiny_run(algo=algo), 2) for algo in algos))


@pytest.mark.parametrize("algo", [{"name": "ppo"}, {"name": "sac", "replay_capacity": 99, "warmup_transitions": 8}])
def test_each_network_has_its_own_groups_and_sizes(algo):
    own = {"actor_groups": ["camera", "extra"], "critic_groups": ["extra", "policy"]}
    own |= {"critic_options": {"hidden_dims": [5, 7]}}
    run = tiny_run(**env_for(GROUPS), algo=algo | own, env={"obs_history": {"extra": 2, "camera": 3}})
    layers = [tuple(x.shape) for key, x in checkpoint(run, 2)["learner"]["critic_state_dict"].items() if x.ndim == 2]
    assert (5, 10 + (algo["name"] == "sac")) in layers and (7, 5) in layers
    assert assert_exports_as_it_acts(run) == {"camera", "extra"}


def test_any_group_can_have_a_history():
    task = users_code.Terms(groups=GROUPS)
    frames = {"extra": 3, "camera": 2}
    single, stacked = (unilab.make(task, backend="cpu", num_envs=2, obs_history=x) for x in (1, frames))
    seen = [single.get_observations()] * 3
    for plain, step in zip(rollout(single, 12), rollout(stacked, 12), strict=True):
        final = [*seen, plain.info["final_obs"]]
        seen = [plain.obs] * 3 if plain.truncated.all() else [*seen, plain.obs]
        for group, count in (frames | {"policy": 1}).items():
            assert step.obs[group].equal(torch.cat([x[group] for x in seen[-count:]], dim=1))
            assert step.info["final_obs"][group].equal(torch.cat([x[group] for x in final[-count:]], dim=1))
    with pytest.raises(unilab.ConfigError, match="Did you mean 'extra'"):
        unilab.make(task, backend="cpu", obs_history={"extre": 2})


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("algo.critic=users_code:Squeezes", "critic Squeezes returned a torch.float32 tensor of shape (3,)"),
        ("algo.actor=users_code:Pair", "actor Pair returned"),
        ("algo.actor=users_code:WrongGroup", "raised KeyError at " + users_code.__file__),
        ("algo.actor=users_code:Net algo.actor_options.depth=2", "unexpected keyword argument 'depth'"),
        ("algo.actor=users_code:Terms", "subclass of torch.nn.Module"),
        (f"algo.actor={users_code.__file__}:Nett", "Did you mean 'Net'"),
        ("algo.actor=net.py", "names no class"),
        ("algo.critic=users_code:Net algo=distill", "takes no critic"),
        ("algo.actor=users_code:Net algo=ppo_recurrent", "keeps no memory"),
        ("algo.actor_groups=[polcy]", "Did you mean 'policy'"),
        ("algo.critic_options.hiden_dims=[4]", "Did you mean 'hidden_dims'"),
    ],
)
def test_a_mistake_is_refused_by_name_before_anything_is_written(capsys, words, expected):
    assert expected in cli_error(capsys, "train", "backend=cpu", "env.num_envs=4", *words.split())
    assert not Path("runs").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("actor", "warning"),
    [
        (ENCODER, None),
        ("users_code:Branches", r"users_code.py:\d+"),
        ("users_code:Counts", "network.calls"),
    ],
)
def test_on_a_gpu_it_is_replayed_or_else_warns_and_learns_the_same(actor, warning, recwarn):
    algo = {"actor": actor, "actor_options": {"frames": 4} if actor == ENCODER else {}, "epochs": 1, "minibatches": 2}
    runs, launches = [], []
    for graphs in ("auto", "off"):
        with PretendGpu() as gpu:
            env = {"backend": "mujoco", "device": "cuda", "graphs": graphs, "obs_history": 4}
            runs.append(tiny_run(algo=algo, env=env, run_dir=graphs))
            launches.append(gpu.graph_launches)
    torch.testing.assert_close(*(checkpoint(run, 2)["learner"] for run in runs))
    said = [str(x.message) for x in recwarn if "runs eagerly" in str(x.message)]
    if warning:
        assert said and all(re.search(warning, x) for x in said)
    else:
        assert not said and launches[0] > launches[1] == 0


def test_one_that_onnx_cannot_hold_is_refused_with_its_line():
    with pytest.raises(unilab.ConfigError, match=r"cannot be exported at .*users_code.py:\d+"):
        unilab.export(tiny_run(algo={"actor": users_code.Branches}))


@pytest.mark.slow
def test_a_notebooks_network_loads_here_and_says_what_another_process_needs(capsys, caplog):
    class Local(Net):
        pass

    run = tiny_run(algo={"actor": Local})
    assert "Local was defined in a notebook or a function" in caplog.text
    score = unilab.evaluate(run, 2, backend="cpu")
    assert "algo.actor=FILE.py:Local" in python("-m", "unilab", "eval", run.dir).stderr
    cli(capsys, "train", f"resume={run.dir}", "run_dir=new", f"algo.actor={users_code.__file__}:Net")
    assert Path("new/actor.py").exists() and unilab.evaluate("new", 2, backend="cpu") == score


def test_a_resume_branches_to_take_up_an_edited_network():
    file = Path(shutil.copy(users_code.__file__, "net.py"))
    tiny_run(algo={"actor": "net.py:Net"}, run_dir="run")
    file.write_text(file.read_text().replace(".tanh()", ".sin()"))
    assert unilab.train(resume="run", iterations=3).dir == Path("run")
    edited = unilab.train(resume="run", iterations=4, algo={"actor": "net.py:Net"})
    assert ".sin()" in (edited.dir / "actor.py").read_text() and ".tanh()" in Path("run/actor.py").read_text()
