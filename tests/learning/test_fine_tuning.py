import logging
import math

import pytest
import torch
from users_learners import Replaying

import unilab
from support import BOX, ROOT, assert_same_training, checkpoint, random_actions, tiny_run
from users_code import Net, env_for

SAC = {"name": "sac", "replay_capacity": 99, "warmup_transitions": 8, "batch_size": 8, "updates_per_step": 1}
BEFORE = {"policy": ["qpos", "qvel"], "camera": ["image"]}
GROWN = {"policy": ["far", "qvel", "qpos"], "camera": ["negative", "image"]}


def tuned(run, **settings):
    env = {"backend": "cpu", "num_envs": 4} | settings.pop("env", {})
    return unilab.train(init_from=run, env=env, **{"iterations": 0, **settings})


def assert_acts_alike(first, second, **cfg):
    """Each in its own env, through the same states."""
    actions = []
    for run in (first, second):
        env, policy = unilab.load(run, backend="cpu", num_envs=3, **cfg)
        actions.append([policy(env.step(action).obs) for action in random_actions(env, 4)])
    torch.testing.assert_close(*actions, atol=1e-6, rtol=1e-5)  # the sums have another order


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "groups", "history"),
    [
        ({}, GROWN | {"other": ["negative"]}, {"policy": 3, "camera": 2}),
        ({"name": "ppo_recurrent", "rnn": "lstm", "rnn_size": 6}, GROWN, {}),
        (SAC, GROWN, {"policy": 4}),
        ({"actor": Net, "critic": Net}, BEFORE | {"policy": ["qvel", "qpos"]}, {}),
    ],
)
def test_with_terms_added_or_reordered_it_first_acts_as_before_and_then_learns(algo, groups, history):
    old = tiny_run(**env_for(BEFORE), algo=algo, env={"obs_history": 2})
    small = {"steps_per_env": 4} | (SAC if algo is SAC else {})
    new = tuned(old, **env_for(groups), env={"obs_history": history}, algo=small)
    assert_acts_alike(old, new)
    whole = tuned(old, **env_for(groups), env={"obs_history": history}, algo=small, iterations=2)
    assert_same_training(checkpoint(unilab.train(resume=new, iterations=2), 2), checkpoint(whole, 2))


def test_the_noise_the_optimiser_and_a_new_terms_normaliser_start_afresh(caplog):
    caplog.set_level(logging.INFO, "unilab")
    old = tiny_run(**env_for({"policy": ["qpos"]}), iterations=5)
    new = tuned(old, **env_for({"policy": ["far", "qpos"]}), algo={"init_std": 0.3, "steps_per_env": 2}, iterations=1)
    assert "actor: matched qpos; far added" in caplog.text and new.history[0]["iteration"] == 1
    before, start, end = (checkpoint(*x)["learner"] for x in ((old, 5), (new, 0), (new, 1)))
    assert start["actor_state_dict"]["log_std"].item() == pytest.approx(math.log(0.3))
    assert not any(x.any() for key, x in start["optimizer_state_dict"].items() if key not in ("learning_rate", "given"))
    first_layers = [x["critic_state_dict"]["network.mlp.0.weight"] for x in (before, start, end)]
    assert first_layers[1].equal(torch.cat([torch.zeros(8, 2), first_layers[0]], 1)) and first_layers[2][:, :2].any()
    assert end["actor_state_dict"]["normalizers.0.mean"][0] == pytest.approx(50, abs=1)


def test_an_own_network_can_be_reordered_twice():
    old = tiny_run(**env_for({"policy": ["qpos", "qvel", "far"]}), algo={"actor": Net})
    between = tuned(old, **env_for({"policy": ["qvel", "far", "qpos"]}))
    assert_acts_alike(old, tuned(between, **env_for({"policy": ["far", "qvel", "qpos"]})))


@pytest.mark.parametrize("name", ["velocity_v1", "gru_v1", "sac_v1"])
def test_a_released_run_is_fine_tuned_in_its_own_task_if_none_is_named(name):
    old = ROOT / "tests/fixtures" / name
    assert_acts_alike(old, tuned(old), seed=3)


def test_a_flat_walker_gains_a_height_scan_and_acts_as_before():
    old = ROOT / "tests/fixtures/velocity_v1"
    env, policy = unilab.load(tuned(old, task_options={"height_scan": True, "terrain": {"levels": 1}}), backend="cpu")
    obs, scan = env.get_observations(), env.layout.observations["policy"]["height_scan"]
    expected = unilab.load(old, backend="cpu")[1]({"policy": obs["policy"][:, : scan.start]})
    assert obs["policy"][:, scan].any()
    torch.testing.assert_close(policy(obs), expected, atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize(
    ("algo", "changes", "expected"),
    [
        ({}, env_for({"policy": ["qpos"]}), "actor in .* observes 'qvel', which is not in"),
        ({}, env_for({"policy": ["qpos"], "critic": ["qvel"]}), "It is in 'critic'"),
        ({}, {"env": {"obs_history": 1}}, "2 frames of 'qpos'"),
        ({"actor": Net}, env_for({"policy": ["qpos", "qvel", "far"]}), "your own Net.* adds far"),
        ({"actor": Net}, {"algo": {"actor_options": {"width": 3}}}, "has other layers.*network.frozen.weight"),
        ({}, {"algo": {"actor": Net}}, "algo.actor=None, and not a class of your own"),
        ({}, {"algo": {"activation": "relu"}}, "activation=elu, and not relu"),
        ({}, {"algo": "sac"}, "one for algo=ppo"),
        ({}, {"task": "hopper"}, "has 1 actions, .* and this task has 3"),
    ],
)
def test_what_would_change_the_policy_is_refused_by_name(algo, changes, expected, tmp_path):
    old = tiny_run(**env_for({"policy": ["qpos", "qvel"]}), algo=algo, env={"obs_history": 2}, run_dir="old")
    with pytest.raises(unilab.ConfigError, match=expected):
        tuned(old, **changes)
    assert not (tmp_path / "runs").exists()


def test_as_many_actions_in_another_order_are_refused():
    servo, push = '<position name="swing" joint="swing" kp="3" kv="0.1" ctrlrange="-1 1"/>', '<motor joint="root"/>'
    old = tiny_run("support:Box", {"xml": BOX.replace(servo, servo + push)})
    with pytest.raises(unilab.ConfigError, match=r"\['swing', 'root'\].*\['root', 'swing'\]"):
        tuned(old, task_options={"xml": BOX.replace(servo, push + servo)})


def test_a_critic_of_other_sizes_starts_afresh(caplog):
    caplog.set_level(logging.INFO, "unilab")
    old = tiny_run()
    assert_acts_alike(old, tuned(old, algo={"critic_options": {"hidden_dims": [3]}}))
    assert "critic: starts afresh" in caplog.text
    with pytest.raises(unilab.ConfigError, match="Give only one"):
        unilab.train(resume=old, init_from=old)


@pytest.mark.parametrize(("first", "second"), [("ppo", "ppo_risk"), ("ppo_risk", "ppo")])
def test_a_critic_with_other_outputs_starts_afresh(first, second, caplog):
    caplog.set_level(logging.INFO, "unilab")
    old = tiny_run(algo={"name": first})
    assert_acts_alike(old, tuned(old, algo={"name": second}))
    assert "critic: starts afresh" in caplog.text


class Sized(Replaying):
    rnn_size: int = 3


class Declaring(Replaying):
    width: int = 3
    network_settings = ("width",)


@pytest.mark.parametrize(("first", "second"), [(Sized, Sized), (Replaying, Declaring)])
def test_an_own_learner_is_fine_tuned_whatever_settings_it_has(first, second):
    old = tiny_run(algo={"name": first})
    assert_acts_alike(old, tuned(old, algo=second))
