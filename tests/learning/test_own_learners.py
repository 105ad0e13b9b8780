"""A user's learner and extensions get all that the shipped ones get."""

import csv
import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from users_learners import Everything, Replaying

import unilab
from legged_support import biped
from support import ROOT, Counter, assert_same_training, checkpoint, cli, cli_error, tiny_run
from unilab.cuda.pretend import PretendGpu
from unilab.learning.algos.ppo import Ppo
from unilab.learning.parts import Adam, Minibatch

RND, A2C = f"{ROOT / 'examples/rnd.py'}:Rnd", f"{ROOT / 'examples/own_learner.py'}:A2c"
ALGOS = {
    "a2c": {"name": A2C, "rollouts": 2},
    "rnd": {"extensions": [RND]},
    "everything": {"name": A2C, "rollouts": 2, "extensions": ["users_learners:Everything", RND]},
    "off-policy": {"name": "users_learners:Replaying", "extensions": ["unilab.learning.extensions:Ema"]},
}


@pytest.mark.parametrize("algo", ALGOS.values(), ids=ALGOS)
def test_a_resume_is_exact(algo):
    whole, part = (tiny_run(algo=algo, iterations=n, run_dir=f"run{n}") for n in (4, 2))
    unilab.train(resume=part, iterations=4)
    assert_same_training(checkpoint(part.dir, 4), checkpoint(whole.dir, 4))
    assert whole.env_steps == 4 * 4 * 4 * algo.get("rollouts", 1)


@pytest.mark.parametrize("algo", [ALGOS["a2c"], ALGOS["off-policy"] | {"extensions": []}], ids=["a2c", "plain module"])
def test_the_trained_policy_is_what_is_loaded_exported_and_fine_tuned(algo):
    live = []
    run = tiny_run(algo=algo, callback=lambda progress: live.append(progress.learner.policy))
    obs = {"policy": torch.linspace(-1, 1, 15).view(3, 5)}
    expected = live[-1](obs).detach()
    torch.testing.assert_close(unilab.load(run)[1](obs), expected)
    session = pytest.importorskip("onnxruntime").InferenceSession(unilab.export(run))
    np.testing.assert_allclose(session.run(None, {"obs": obs["policy"].numpy()})[0], expected, atol=1e-5)
    torch.testing.assert_close(unilab.load(unilab.train(init_from=run, iterations=0))[1](obs), expected)
    assert "loss/imitation" in tiny_run(algo={"teacher": run}).history[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a2c", "rnd", "off-policy"])
def test_on_a_gpu_it_is_replayed_waits_once_and_learns_as_it_does_eagerly(name, recwarn):
    counts = {}
    for graphs in ("auto", "off"):

        def note(progress, graphs=graphs):
            counts[graphs] = gpu.eager_kernels.total(), gpu.waits.total()
            gpu.clear_counts()

        with PretendGpu() as gpu:
            tiny_run(
                algo=ALGOS[name],
                env={"backend": "mjwarp", "graphs": graphs},
                callback=note,
                iterations=3,
                run_dir=graphs,
            )
    torch.testing.assert_close(*(checkpoint(run, 3)["learner"] for run in counts))
    assert counts["auto"][1] == 1 and counts["auto"][0] < counts["off"][0] / 10
    assert not [str(x.message) for x in recwarn if "eagerly" in str(x.message)]


def test_an_extensions_reward_reaches_the_learner_and_not_the_episodes_return():
    class Bonus(unilab.Extension):
        size: float = 1.0

        def rewards(self, step):
            return {"bonus": self.size * (step.next_obs["policy"] - step.obs["policy"])[:, 0]}  # it counts up by 1

    seen = []
    run = tiny_run(
        Counter,
        algo={"extensions": [Bonus(size=3)]},
        iterations=3,
        callback=lambda x: seen.append(x.learner.rollout["reward"].clone()),
    )
    plain = tiny_run(Counter, iterations=3)
    assert seen[-1].unique().tolist() == [1 + 3] and run.history[-1]["reward/bonus"] == 3
    assert run.history[-1]["episode/return"] == plain.history[-1]["episode/return"]


def test_an_extensions_network_is_trained_as_torchs_adam_would():
    class Fits(unilab.Extension):
        def setup(self):
            self.guess = nn.Parameter(torch.zeros(3))
            self.optimizer = Adam(self.guess, 0.1)

        def losses(self, batch):
            return {"fit": (2.0, (self.guess - torch.arange(3)).square().sum())}

    got, expected = [], nn.Parameter(torch.zeros(3))
    run = tiny_run(
        algo={"extensions": [Fits], "epochs": 3, "minibatches": 1},
        callback=lambda x: got.append(x.learner.extensions[0].guess),
    )
    optimizer, losses = torch.optim.Adam([expected], 0.1), []
    for _ in range(6):
        optimizer.zero_grad()
        losses.append((expected - torch.arange(3)).square().sum())
        (2 * losses[-1]).backward()
        optimizer.step()
    torch.testing.assert_close(got[-1], expected)
    assert run.history[-1]["loss/fit"] == pytest.approx(sum(losses[3:]).item() / 3)


def test_constraints_hold():
    class Holds(unilab.Extension):
        def constrain_gradients(self, gradients):
            gradients[self.learner.policy.layers[0].bias].zero_()

        def constrain_weights(self):
            self.learner.policy.log_std.clamp_(max=-1)

    run = tiny_run(algo={"extensions": [Holds]})
    first, last = (checkpoint(run.dir, i)["learner"]["actor_state_dict"] for i in (0, 2))
    assert first["network.mlp.0.bias"].equal(last["network.mlp.0.bias"]) and last["log_std"].max() <= -1
    assert not first["network.mlp.0.weight"].equal(last["network.mlp.0.weight"])


@pytest.mark.slow
@pytest.mark.parametrize(("symmetry", "estimates", "ema"), list(itertools.product([True, False], repeat=3)))
def test_the_shipped_extensions_work_in_any_combination(symmetry, estimates, ema):
    Path("robot.xml").write_text(biped())  # whose first two joints are idle arms
    algo = {
        "symmetry": symmetry,
        "estimated_terms": ["velocity"] * estimates,
        "ema_share": 0.9 * ema,
        "extensions": [RND],
    }
    run = tiny_run(
        "velocity", {"robot": "robot.xml"}, algo=algo | {"optimizer": "soap" if ema else "adam"}, iterations=3
    )
    env, policy = unilab.load(run, num_envs=5, backend="cpu")
    mirrors, obs = env.task.mirror_symmetry(env.sim), torch.randn(5, *env.layout.shapes["policy"])

    def mirrored(mirror, values):
        return values[:, mirror.order or slice(None)] * torch.tensor(mirror.signs)

    terms = env.layout.observations["policy"].items()
    frames = obs.chunk(env.layout.history["policy"], dim=1)
    image = torch.cat([mirrored(mirrors.observations[name], x[:, place]) for x in frames for name, place in terms], 1)
    action, other = policy({"policy": obs}), policy({"policy": image})
    assert torch.allclose(mirrored(mirrors.action, action), other, atol=1e-4) == symmetry
    assert not action[:, :2].any() and action[:, 2:].all()
    assert ("loss/estimation" in run.history[-1]) == estimates and "loss/prediction" in run.history[-1]
    assert ("latest_actor_state_dict" in checkpoint(run.dir, 3)["learner"]) == ema


def test_a_subclass_of_ppo_gets_the_presets_settings_and_an_object_its_own():
    class Mine(Ppo):
        boost: float = 1.0

    run = unilab.train("cartpole", algo=Mine(boost=2, lam=0.5), iterations=0, env={"backend": "cpu"})
    algo = checkpoint(run.dir, 0)["config"]["algo"]
    assert (algo["hidden_dims"], algo["gamma"], algo["lam"], algo["boost"]) == ([64, 64], 0.98, 0.5, 2)


def test_a_run_keeps_the_code_and_a_stranger_needs_trust_only_for_what_is_run(capsys, monkeypatch, tmp_path):
    for file in ("rnd.py", "own_learner.py"):
        shutil.copy(ROOT / "examples" / file, file)
    tiny_run(algo={"extensions": ["rnd.py:Rnd"], "Rnd": {"features": 3}}, run_dir="rnd")
    tiny_run(algo={"name": "own_learner.py:A2c", "rollouts": 1}, run_dir="a2c")
    for file in ("rnd.py", "own_learner.py"):
        Path(file).unlink()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "stranger"))
    assert cli(capsys, "eval", "rnd", "episodes=1")["episodes"]
    assert "trust_code" in cli_error(capsys, "train", "resume=rnd", "iterations=3")
    assert "trust_code" in cli_error(capsys, "eval", "a2c")
    assert "class Rnd" in cli(capsys, "code", "rnd")["extension_Rnd"]["code"]
    for run in ("rnd", "a2c"):
        assert cli(capsys, "train", f"resume={run}", "iterations=3", "trust_code=true")["iteration"] == 3
    assert checkpoint("rnd", 3)["config"]["algo"]["Rnd"]["features"] == 3


def test_a_resume_can_add_change_and_drop_an_extension():
    run = tiny_run(iterations=1)
    assert (
        "reward/novelty"
        in unilab.train(resume=run, algo={"extensions": [RND]}, iterations=2, run_dir="added").history[-1]
    )
    changed = unilab.train(resume="added", algo={"Rnd": {"weight": 0, "learning_rate": 0.5}}, iterations=3)
    assert changed.history[-1]["reward/novelty"] == 0
    assert checkpoint("added", 3)["learner"]["Rnd.optimizer_state_dict"]["learning_rate"] == 0.5
    assert "reward/novelty" not in unilab.train(resume="added", algo={"extensions": []}, iterations=4).history[-1]


def test_a_resume_with_other_envs_keeps_what_fits():
    run, seen = tiny_run(algo={"extensions": [Everything]}), []
    unilab.train(resume=run, iterations=3, env={"num_envs": 8}, callback=lambda x: seen.extend(x.learner.extensions))
    assert (seen[0].calls, int(seen[0].steps), seen[0].by_env.tolist()) == (3, 12, [4] * 8)


@pytest.mark.slow
def test_a_sweep_varies_an_extensions_setting(capsys):
    words = "backend=cpu", "env.num_envs=4", "iterations=1", "eval_episodes=1", "run_dir=sweep"
    cli(capsys, "train", "-m", f"algo.extensions=[{RND}]", "algo.Rnd.weight=0,1", *words)
    assert [checkpoint(f"sweep/{i}", 1)["config"]["algo"]["Rnd"]["weight"] for i in (0, 1)] == [0, 1]


def test_a_callback_gets_the_env_and_the_learner_and_what_it_adds_is_logged():
    def note(progress):
        progress.stats |= {"steps": progress.env.sim.total_steps, "=1+1": progress.learner.gamma}

    run = tiny_run(callback=note)
    with (run.dir / "metrics.csv").open() as file:
        assert [(row["steps"], row["'=1+1"]) for row in csv.DictReader(file)] == [("4.0", "0.98"), ("8.0", "0.98")]
    assert checkpoint(run.dir, 2)["history"]["columns"][-2:] == ["steps", "=1+1"]
    with pytest.raises(unilab.ConfigError, match=r"stats\['x'\] to 'high'"):
        tiny_run(callback=lambda progress: progress.stats.update(x="high"))


def _extension(**methods):
    return {"extensions": [type("Mine", (unilab.Extension,), methods)]}


def _untrained(self):
    self.layer = nn.Linear(5, 1)


@pytest.mark.parametrize(
    ("algo", "message"),
    [
        (_extension(rewards=lambda self, step: step.reward), r"Mine.rewards\(\) must return a dict"),
        (
            _extension(rewards=lambda self, step: {"x": step.obs["policy"]}),
            r"reward 'x' must be .* \(4,\), not .*\(4, 5\)",
        ),
        (
            _extension(rewards=lambda self, step: {"upright": step.reward}),
            "logs 'reward/upright', and so does the task",
        ),
        (_extension(losses=lambda self, batch: {"x": batch["acton"]}), "no 'acton'. Did you mean 'action'"),
        (
            _extension(setup=_untrained, losses=lambda self, x: {"x": self.layer(x.obs["policy"])}),
            "Mine.layer.weight, which no",
        ),
        ({"extensions": [RND], "Rnd": {"wieght": 1}}, "'algo.Rnd.wieght'. Did you mean 'weight'"),
        (_extension(losses=lambda self, batch: {"value": batch["reward"]}), "loss 'value', and that name is taken"),
        (_extension(losses=lambda self, batch: {"x": batch.next_obs}), r"write batch\['next_obs'\]"),
        (_extension(record=lambda self, step: self.learner.rollout.write("value", step.action)), "which is Ppo's"),
        ({"extensions": [RND, RND]}, "two of Rnd"),
        ({"extensions": RND}, "is no list"),
        ({"extensions": [A2C]}, "subclass of unilab.Extension"),
        ({"extensions": ["unilab.learning.extensions:Symmetric"]}, "Symmetric needs a task"),
        ({"name": "ppo_recurrent", "minibatches": 3}, "num_envs=4 is not a multiple of algo.minibatches=3"),
        ({"name": RND}, "subclass of unilab.Learner"),
        ({"name": type("Bare", (Replaying,), {"act": unilab.Learner.act})}, "Bare has no act"),
    ],
)
def test_a_mistake_is_refused_by_name(algo, message):
    with pytest.raises(unilab.ConfigError, match=message):
        tiny_run(algo=algo)


def test_a_minibatch_of_ones_own_takes_plain_means():
    batch = Minibatch({"policy": torch.ones(3, 2)}, {"x": torch.tensor([1.0, 2.0, 6.0])})
    assert (len(batch), float(batch.mean(batch["x"]))) == (3, 3)


def test_a_misspelt_method_and_a_reward_that_is_not_finite_are_named():
    with pytest.warns(RuntimeWarning, match="defines 'loss'.*Did you mean 'losses'"):
        _extension(loss=lambda self, batch: {})
    with pytest.raises(unilab.TrainingError, match="reward/bad was not finite"):
        tiny_run(algo=_extension(rewards=lambda self, step: {"bad": step.reward * torch.nan}))
