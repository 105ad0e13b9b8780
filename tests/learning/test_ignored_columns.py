from pathlib import Path

import pytest
import torch

import unilab
from legged_support import biped, make
from support import checkpoint, tiny_run
from unilab.tasks.cartpole import Cartpole
from unilab.tasks.velocity import Velocity


@pytest.mark.parametrize("algo", [{}, {"name": "ppo_recurrent"}, {"optimizer": "soap"}], ids=["mlp", "gru", "soap"])
def test_a_walking_policy_neither_reads_nor_moves_its_arms(algo):
    Path("robot.xml").write_text(biped())  # whose first two joints are the arms
    run = tiny_run("velocity", {"robot": "robot.xml"}, env={"obs_history": 2}, algo=algo, iterations=3)
    env, policy = unilab.load(run, num_envs=3, backend="cpu")
    places, obs = env.layout.observations["policy"], env.get_observations()

    def actions(term=None, column=0, frame=0):
        changed = obs["policy"].clone()
        if term:
            changed.unflatten(1, (2, -1))[:, frame, places[term].start + column] += 1
        policy.reset()
        return policy({**obs, "policy": changed})

    assert not actions()[:, :2].any() and actions()[:, 2:].all()
    for term in ("joint_positions", "joint_velocities", "last_action"):
        for frame in (0, 1):
            assert [torch.equal(actions(term, x, frame), actions()) for x in (0, 1, 2)] == [True, True, False]


def test_fine_tuning_keeps_the_noise_of_idle_actions_small():
    Path("robot.xml").write_text(biped())
    first = tiny_run("velocity", {"robot": "robot.xml"}, iterations=0)
    run = tiny_run("velocity", algo={"init_std": 0.5}, init_from=first.dir, iterations=0)
    noise = checkpoint(run.dir, 0)["learner"]["actor_state_dict"]["log_std"].exp()
    assert noise[:3].tolist() == pytest.approx([0.05, 0.05, 0.5])


def test_an_arm_is_learned_if_it_has_room_to_move_or_a_subclass_may_need_it():
    class Waves(Velocity):
        def rewards(self, sim):
            return super().rewards(sim) | {"wave": sim.qvel[:, -1]}

    env = make(biped(), action_scale={"arm_l": 0.3, "knee.*": 0.05})
    assert env.task.ignored_columns(env.sim)["action"] == [0]
    env = unilab.make(Waves, {"robot": "robot.xml"}, num_envs=2, backend="cpu")
    assert env.task.ignored_columns(env.sim) == {}


@pytest.mark.parametrize(
    ("columns", "expected"), [({"acton": [0]}, "Did you mean 'action'"), ({"action": [1]}, "columns from 0 to 0")]
)
def test_wrong_columns_are_refused(columns, expected):
    class Wrong(Cartpole):
        def ignored_columns(self, sim):
            return columns

    with pytest.raises(unilab.UnilabError, match=expected):
        tiny_run(Wrong)
