import shutil

import pytest
import torch

import unilab
from support import ROOT, assert_same_training, checkpoint, tiny_run
from unilab import Mirror, Symmetry
from unilab.learning.algos.ppo import Ppo
from unilab.tasks.cartpole import Cartpole


class Mirrored(Cartpole):
    def observe(self, sim):
        tilt = sim.qpos[:, 1:]
        return {"policy": {"qpos": sim.qpos, "qvel": sim.qvel, "walls": torch.cat([1 + tilt, 1 - tilt], dim=1)}}

    def mirror_symmetry(self, sim):
        return Symmetry(Mirror(-1), {"qpos": Mirror(-1), "qvel": Mirror([-1, -1]), "walls": Mirror(order=[1, 0])})


def asymmetry(run):
    """How far the action for the mirror image of some observations is from the mirrored action, over three steps."""
    env, policy = unilab.load(run, backend="cpu")
    frames = torch.randn(3, 16, env.layout.history["policy"], 6, generator=torch.Generator().manual_seed(0))
    images, actions = torch.cat([-frames[..., :4], frames[..., 4:].flip(-1)], dim=-1), []
    for steps in (frames, images):
        policy.reset()
        actions.append(torch.stack([policy({"policy": x.flatten(1)}) for x in steps]))
    return float((actions[0] + actions[1]).abs().max() / actions[0].abs().max())


@pytest.mark.parametrize(
    ("algo", "env"),
    [
        ({"hidden_dims": [16, 7]}, {}),
        ({}, {"obs_history": 3}),
        ({"name": "ppo_recurrent", "rnn": "gru"}, {}),
        ({"name": "ppo_recurrent", "rnn": "lstm", "rnn_size": 9}, {}),
        ({}, {"backend": "mjwarp", "device": "cpu", "graphs": "on"}),
        ({"optimizer": "soap"}, {}),
    ],
    ids=["odd width", "history", "gru", "lstm", "replayed", "soap"],
)
def test_a_trained_policy_is_exactly_symmetric(algo, env):
    run = tiny_run(Mirrored, env=env, algo=algo, iterations=3)
    assert asymmetry(run) < 1e-5
    weights = [checkpoint(run.dir, i)["learner"]["actor_state_dict"]["network.mlp.0.weight"] for i in (0, 3)]
    assert (weights[0] != weights[1]).float().mean() > 0.9


def test_it_can_be_turned_off_and_weights_trained_without_it_are_left_as_they_are(caplog):
    plain = tiny_run(Mirrored, algo={"symmetry": False}, iterations=2, run_dir="plain")
    assert asymmetry(plain) > 0.1
    with caplog.at_level("INFO", "unilab"):
        tuned = tiny_run(Mirrored, init_from=plain.dir, iterations=2, run_dir="tuned")
    same = tiny_run(Mirrored, algo={"symmetry": False}, init_from=plain.dir, iterations=2, run_dir="same")
    assert "trained without it" in caplog.text
    torch.testing.assert_close(*(checkpoint(x.dir, 2)["learner"] for x in (tuned, same)), rtol=0, atol=0)


def test_a_resume_and_a_fine_tuning_keep_it():
    whole, part = (tiny_run(Mirrored, iterations=n, run_dir=f"run{n}") for n in (4, 2))
    unilab.train(resume=part.dir, iterations=4)
    assert_same_training(checkpoint(part.dir, 4), checkpoint(whole.dir, 4))
    assert asymmetry(tiny_run(Mirrored, init_from=whole.dir, iterations=2, run_dir="tuned")) < 1e-5


class WithOffset(Ppo):
    def make_value(self):
        value = super().make_value()
        value.offset = torch.nn.Parameter(torch.zeros(()))
        return value


def test_a_resume_keeps_it_for_a_network_that_has_a_further_parameter():
    part = tiny_run(Mirrored, algo={"name": WithOffset})
    assert asymmetry(unilab.train(resume=part.dir, iterations=3)) < 1e-5


def test_a_released_run_resumes_without_it():
    run = unilab.train(resume=shutil.copytree(ROOT / "tests/fixtures/velocity_v1", "run"), iterations=4)
    assert not checkpoint(run.dir, 4)["config"]["algo"].get("symmetry")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"walls": None}, "no Mirror for the observation 'walls'"),
        ({"qvel": Mirror([1, -1, 1])}, "each of its 2 columns"),
        ({"qvel": Mirror(0.5)}, "must be 1 or -1"),
        ({"walls": Mirror(order=[0, 0])}, "list each of its 2 columns once"),
        ({"walls": Mirror([1, -1], [1, 0])}, "Mirroring twice"),
        ({"qpos": -1}, "Give it a unilab.Mirror"),
    ],
)
def test_a_declaration_that_is_no_mirror_is_refused(change, message):
    class Wrong(Mirrored):
        def mirror_symmetry(self, sim):
            terms = super().mirror_symmetry(sim).observations | change
            return Symmetry(Mirror(-1), {name: x for name, x in terms.items() if x is not None})

    with pytest.raises(unilab.UnilabError, match=message):
        tiny_run(Wrong, iterations=1)
