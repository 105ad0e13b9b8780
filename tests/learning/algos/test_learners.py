import pytest
import torch

import unilab
from support import Busy, Counter, at, build, driver_for, host_reads
from unilab.errors import TrainingError


class FailsOnce(Counter):
    def terminations(self, sim):
        return {"failed": at(sim, 5, 1)}


def test_a_time_out_bootstraps_from_the_final_observation_and_a_failure_does_not():
    driver = driver_for(build(FailsOnce(), num_envs=2), "steps_per_env=6", "gamma=0.99")
    driver.learner.value.forward = lambda obs: 2.0 * obs["policy"]  # 10 for the final observation, and 8 before it
    driver.collect()
    assert driver.learner.rollout["return"][4, :, 0].tolist() == pytest.approx([10.9, 1])


@pytest.mark.parametrize("replayed", [False, True])
def test_the_stored_actions_were_chosen_on_the_stored_observations(replayed, request):
    cfg = request.getfixturevalue("warp_cpu") | {"graphs": "on"} if replayed else {}
    driver = driver_for(build(Busy(), num_envs=8, obs_history=2, **cfg))
    for iteration in (1, 2):  # a replay must follow the weights and the normalisers
        driver.iterate(iteration)
    assert bool(driver.graphs.replays) == replayed
    driver.collect()
    stored, actor = driver.learner.rollout, driver.learner.policy
    obs = {group: x.flatten(0, 1) for group, x in stored.obs.items()}
    torch.testing.assert_close(actor(obs), driver.learner.rollout["mean"].flatten(0, 1))
    torch.testing.assert_close(driver.learner.value(obs)[:, 0], driver.learner.rollout["value"].flatten())
    assert 0.7 < ((driver.learner.rollout["action"] - driver.learner.rollout["mean"]) / actor.log_std.exp()).std() < 1.3


def test_the_rollout_and_the_update_make_no_host_read(warp_cpu):
    driver = driver_for(build(Busy(), **warp_cpu), "steps_per_env=40")
    with host_reads() as reads:
        driver.collect()
        driver.update()
    assert not driver.learner.rollout["continues"].all()
    assert reads == []


def test_a_noise_scale_driven_to_zero_carries_on_and_a_bad_one_is_named():
    driver = driver_for(build(Busy()), "steps_per_env=4")
    log_std = driver.learner.policy.log_std
    log_std.data.fill_(-1e4)
    driver.iterate(1)
    assert all(weight.isfinite().all() for weight in driver.learner.policy.parameters())
    log_std.data.fill_(0)
    log_std.register_hook(lambda grad: grad * torch.nan)
    with pytest.raises(TrainingError, match=r"noise scale \(std\) became non-finite in iteration 2"):
        driver.iterate(2)
    with pytest.raises(unilab.ConfigError, match=r"algo\.init_std=0"):
        driver_for(build(Busy()), "init_std=0")


@pytest.mark.filterwarnings("ignore:The physics diverged")
def test_a_diverged_env_leaves_weights_and_normalisers_sound():
    class Spoiler(Busy):
        def act(self, sim, action):
            sim.write("qvel", torch.nan, at(sim, 10, 3))
            sim.write("qvel", 1e8, at(sim, 12, 5))
            return action

    env = build(Spoiler(), num_envs=8)
    driver = driver_for(env)
    for iteration in range(3):
        driver.iterate(iteration)
    assert env.stats()["diverged"] == 2
    for network in (driver.learner.policy, driver.learner.value):
        assert all(x.abs().max() < 1e4 for x in network.state_dict().values())
