"""Our SAC against rsl_rl's, which shares no code with it, and against sums written out by hand."""

import itertools

import numpy as np
import pytest
import torch
from rsl_rl.algorithms import SAC
from tensordict import TensorDict

import unilab
from support import ROOT, Busy, Counter, at, build, checkpoint, driver_for, host_reads, tiny_run
from unilab.config.learner_settings import plain_learner
from unilab.env.layout import to_plain
from unilab.learning.replay import Transitions
from unilab.learning.runs.checkpoint import open_checkpoint
from unilab.migrations import sac as migration
from users_code import Net

SMALL = {"name": "sac", "replay_capacity": 200, "warmup_transitions": 8, "batch_size": 8, "updates_per_step": 2}


class FailsOnce(Counter):
    def terminations(self, sim):
        return {"failed": at(sim, 5, 1)}


def oracle_for(env, cfg, bins):
    sees_images = len(env.layout.shapes) > 2
    network = {"hidden_dims": cfg.hidden_dims, "activation": "relu", "obs_normalization": True}
    if sees_images:
        network["cnn_cfg"] = {
            "output_channels": cfg.cnn_channels,
            "kernel_size": 3,
            "stride": 2,
            "padding": "zeros",
            "activation": "relu",
        }
    kind, groups = "CNNModel" if sees_images else "MLPModel", cfg.inputs("actor", env.layout.shapes)
    noise = {"class_name": "SquashedGaussianDistribution", "action_range": (-env.action_limit, env.action_limit)}
    algorithm = {"class_name": SAC, "gamma": cfg.gamma, "num_warmup_transitions": 8, "batch_size": 8, "num_updates": 2}
    algorithm |= {
        "critic_loss_type": "mse" if bins == 1 else "categorical",
        "replay_buffer_capacity": 200,
        "init_alpha": 0.3,
    }
    settings = {
        "algorithm": algorithm,
        "actor": network | {"class_name": kind, "distribution_cfg": noise},
        "critic": network | {"class_name": f"Q{kind}"},
        "obs_groups": {"actor": groups, "critic": groups},
        "num_steps_per_env": 1,
        "multi_gpu": None,
    }
    oracle = SAC.construct_algorithm(TensorDict(env.get_observations(), [env.num_envs]), env, settings, "cpu")
    for _ in range(5):
        step = env.step(oracle.act(TensorDict(env.get_observations(), [env.num_envs])))
        extras = {"time_outs": step.truncated, "final_obs": TensorDict(step.info["final_obs"], [env.num_envs])}
        oracle.process_env_step(
            TensorDict(step.obs, [env.num_envs]), step.reward, step.terminated | step.truncated, extras
        )
        oracle.update()
    return oracle


class Seeing(Busy):
    def setup(self, sim):
        super().setup(sim)
        self.action_limit = 2.0

    def observe(self, sim):
        image = (sim.qpos[:, :1] + torch.arange(40.0)).sin().view(-1, 2, 4, 5)
        return super().observe(sim) | {"pixels": {"image": image}}


@pytest.mark.parametrize(("task", "bins"), [(Busy, 1), (Busy, 101), (Seeing, 1)])
def test_losses_agree_with_rsl_rl(task, bins):
    env = build(task())
    groups = "[policy,pixels]" if task is Seeing else "[policy]"
    driver = driver_for(
        env,
        "blocks=0",
        f"bins={bins}",
        "hidden_dims=[9,7]",
        f"critic_groups={groups}",
        "tau=0",
        "replay_capacity=20000",
        algo="sac",
    )
    ours, oracle = driver.learner, oracle_for(env, driver.learner, bins)
    driver.state.load(migration.shared_state(oracle.save(), plain_learner(ours), to_plain(env.layout)), {}, True)
    theirs = oracle._sample_batch()
    theirs.bootstrap_discounts[::3] = 0
    records = {"action": theirs.actions, "return": theirs.rewards, "discount": theirs.bootstrap_discounts}
    batch = Transitions(dict(theirs.observations), records, dict(theirs.next_observations))
    theirs.rewards = theirs.rewards / max(oracle._return_normalizer._std.item(), oracle._max_abs_return.item() / 5)

    for optimizer in (oracle.actor_optimizer, oracle.critic_optimizer, oracle.alpha_optimizer):
        optimizer.param_groups[0]["lr"] = 0
    for own, other in (
        (ours.critic_losses, oracle._update_critics),
        (ours.actor_losses, oracle._update_actor_and_alpha),
    ):
        with torch.random.fork_rng():
            expected = other(theirs)
        for name, value in own(batch).items():
            assert value.mean().item() == pytest.approx(expected[name].item(), abs=1e-5), name


def test_a_transition_stops_at_an_episodes_end_and_only_a_time_out_is_bootstrapped():
    """The observation counts the steps, and each pays 1. Env 1 fails in step 5, where env 0 runs out of time."""
    driver = driver_for(build(FailsOnce(), num_envs=2), "replay_capacity=14", "warmup_transitions=0", algo="sac")
    driver.collect(8)  # the first step has dropped out
    batch = driver.learner.replay.sample(2000, 0.5, 3)
    found = torch.stack(
        [batch.obs["policy"][:, 0], batch.next_obs["policy"][:, 0], batch["return"], batch["discount"]], 1
    )
    expected = {(1, 4, 1.75, 1 / 8), (0, 3, 1.75, 1 / 8), (1, 3, 1.5, 1 / 4), (2, 3, 1, 1 / 2)}
    expected |= {(5 - n, 5, 2 - 0.5 ** (n - 1), is_cut * 0.5**n) for n, is_cut in itertools.product((1, 2, 3), (0, 1))}
    assert set(map(tuple, found.tolist())) == expected and len(driver.learner.replay) == 14


def test_the_actors_loss_trains_no_critic_and_the_slow_critics_follow():
    driver = driver_for(build(Busy()), "replay_capacity=99", "warmup_transitions=0", "tau=0.25", algo="sac")
    learner = driver.learner
    driver.collect(4)

    def critics():
        return [torch.cat([x.flatten() for x in own.parameters()]).detach() for own in learner.value.network]

    before = critics()
    learner.update(learner.actor_losses)
    assert all(map(torch.equal, critics(), before))
    learner.update(learner.critic_losses)
    moved = critics()
    learner.update(learner.critic_losses)
    assert not moved[0].equal(before[0])
    torch.testing.assert_close(critics()[2], 0.75 * before[0] + 0.25 * moved[0])


@pytest.mark.slow
def test_an_iteration_is_replayed_with_no_host_read_and_equals_an_eager_one(warp_cpu):
    weights = []
    for graphs in ("on", "off"):
        torch.manual_seed(0)
        settings = (f"{key}={x}" for key, x in SMALL.items() if key != "name")
        driver = driver_for(
            build(Busy(), **warp_cpu | {"graphs": graphs}), *settings, "steps_per_env=4", "hidden_dims=[8]", algo="sac"
        )
        for iteration in (1, 2, 3):
            driver.iterate(iteration)
        weights.append(driver.weights())
        assert len(driver.graphs.replays) == 8 * (graphs == "on")
    torch.testing.assert_close(*weights)
    with host_reads() as reads:
        driver.learner.iterate()
    assert reads == []


def test_it_takes_networks_and_an_extension_of_the_users():
    algo = SMALL | {"actor": Net, "critic": Net, "extensions": [f"{ROOT}/examples/rnd.py:Rnd"]}
    run = tiny_run(algo=algo, iterations=3, keep_checkpoints=9)
    before, after = (checkpoint(run, x)["learner"] for x in (0, 3))
    for name in ("actor_state_dict", "critic_state_dict", "Rnd.predictor_state_dict"):
        assert any(not x.equal(before[name][key]) for key, x in after[name].items() if key.endswith("weight"))
    assert run.history[-1]["reward/novelty"] > 0
    env, policy = unilab.load(run, backend="cpu")
    assert policy(env.get_observations()).abs().max() <= 1


@pytest.mark.parametrize("name", ["sac_v1", "isac_v2", "shared_isac_v2"])
def test_a_released_run_keeps_its_replay_buffer_and_its_optimisers(name):
    path = ROOT / "tests/fixtures" / name
    stored = torch.load(path / "checkpoint_000003.pt")
    first = [x.get("agents", [x])[0] for x in (stored["learner"], stored["ranks"][0]["learner"])]
    old, group = first[1]["replay"], next(iter(open_checkpoint(path).layout["shapes"]))
    resumed = checkpoint(unilab.train(resume=path, iterations=4, run_dir="run", algo={"replay_capacity": 200}), 4)
    replay, count = resumed["ranks"][0]["learner"]["replay"], len(old["rewards"])
    assert len(replay["reward"]) == count + 8
    np.testing.assert_array_equal(replay["reward"][:count].view(count, 4, -1)[..., 0], old["rewards"][:, :4])
    np.testing.assert_array_equal(replay["action"][:count, :, 0], old["actions"][:, :4, 0])
    seen = replay[f"next_obs/{group}"][:count]
    np.testing.assert_array_equal(seen, old["next_observations/policy"][:, :4, : seen.shape[2]])
    steps = resumed["learner"]["critic_descent_state_dict"]["critic.network.0.0.mlp.0.weight.step"]
    assert steps == first[0]["num_critic_updates"] + 8 * stored["config"]["algo"]["updates_per_step"]
