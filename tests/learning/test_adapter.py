import pytest
import torch

import unilab
from support import Busy, Counter, at, build, host_reads
from unilab.cli.overrides import training_config
from unilab.errors import TrainingError
from unilab.learning.rsl_adapter import make_runner


def runner_for(env, *settings):
    return make_runner(env, training_config([f"algo.{setting}" for setting in settings], None).algo)


def collect(runner):
    """One rollout, as the runner makes it, without the update."""
    with torch.inference_mode():
        obs = runner.env.get_observations()
        for _ in range(runner.cfg["num_steps_per_env"]):
            obs, *rest = runner.env.step(runner.alg.act(obs))
            runner.alg.process_env_step(obs, *rest)
        runner.alg.compute_returns(obs)
    return runner.alg.storage


def test_c7_a_time_out_bootstraps_from_the_final_observation_and_a_failure_does_not():
    class FailsOnce(Counter):
        def terminations(self, sim):
            return {"failed": at(sim, 5, 1)}

    runner = runner_for(build(FailsOnce(), num_envs=2), "steps_per_env=6", "gamma=0.99")
    runner.alg.critic.forward = lambda obs: 2.0 * obs["policy"]  # 10 for the final observation, 8 for the one before
    assert collect(runner).returns[4, :, 0].tolist() == pytest.approx([10.9, 1])


def test_c8_stored_log_probabilities_match_the_stored_observations():
    runner = runner_for(build(Busy(), num_envs=8, obs_history=2), "normalize_observations=false")
    storage, actor = collect(runner), runner.alg.actor
    actor(storage.observations.flatten(0, 1), stochastic_output=True)
    recomputed = actor.get_output_log_prob(storage.actions.flatten(0, 1))
    torch.testing.assert_close(recomputed, storage.actions_log_prob.flatten(), atol=1e-4, rtol=0)


def test_the_runners_rollout_makes_no_host_read(warp_cpu):
    runner = runner_for(build(Busy(), **warp_cpu), "steps_per_env=40")

    class RolloutOver(Exception):
        pass

    def stop():
        raise RolloutOver

    runner.alg.update = stop
    with host_reads() as reads, pytest.raises(RolloutOver):
        runner.learn(1, init_at_random_ep_len=True)
    assert runner.alg.storage.dones.any()
    assert reads == []


def test_c1_a_noise_scale_driven_to_zero_carries_on_and_a_bad_one_is_named():
    runner = runner_for(build(Busy()), "steps_per_env=4")
    log_std = runner.alg.actor.distribution.log_std_param
    log_std.data.fill_(-1e4)
    runner.learn(1)
    assert all(weight.isfinite().all() for weight in runner.alg.actor.parameters())
    log_std.data.fill_(0)
    log_std.register_hook(lambda grad: grad * torch.nan)
    with pytest.raises(TrainingError, match=r"noise scale \(std\) became non-finite in iteration 2"):
        runner.learn(1)
    with pytest.raises(unilab.ConfigError, match=r"algo\.init_std=0"):
        runner_for(build(Busy()), "init_std=0")


@pytest.mark.filterwarnings("ignore:The physics diverged")
def test_c2_a_diverged_env_leaves_weights_and_normalisers_sound():
    class Spoiler(Busy):
        def act(self, sim, action):
            sim.write("qvel", torch.nan, at(sim, 10, 3))
            sim.write("qvel", 1e8, at(sim, 12, 5))
            return action

    env = build(Spoiler(), num_envs=8)
    runner = runner_for(env)
    runner.learn(3)
    assert env.stats()["diverged"] == 2
    for network in (runner.alg.actor, runner.alg.critic):
        assert all(x.abs().max() < 1e4 for x in network.state_dict().values())
