import pytest
import torch

import unilab
from support import Busy, Counter, at, build, host_reads, learner_for
from unilab.errors import TrainingError


class FailsOnce(Counter):
    def terminations(self, sim):
        return {"failed": at(sim, 5, 1)}


def test_a_time_out_bootstraps_from_the_final_observation_and_a_failure_does_not():
    learner = learner_for(build(FailsOnce(), num_envs=2), "steps_per_env=6", "gamma=0.99")
    learner.critic.forward = lambda obs, _: (2.0 * obs["policy"], ())  # 10 for the final observation, and 8 before it
    learner.collect()
    assert learner.returns[4, :, 0].tolist() == pytest.approx([10.9, 1])


def test_sac_stores_a_time_out_with_its_final_observation_and_as_not_terminal():
    learner = learner_for(build(FailsOnce(), num_envs=2), algo="sac")
    for _ in range(6):
        learner.collect()
    stored = learner.agents[0].alg.storage
    assert stored.observations["policy"][:6, 0, 0].tolist() == [0, 1, 2, 3, 4, 0]
    assert stored.next_observations["policy"][4].flatten().tolist() == [5, 5]
    assert stored.terminated[4].flatten().tolist() == [False, True]


@pytest.mark.parametrize("replayed", [False, True])
def test_the_stored_actions_were_chosen_on_the_stored_observations(replayed, request):
    cfg = request.getfixturevalue("warp_cpu") | {"graphs": "on"} if replayed else {}
    learner = learner_for(build(Busy(), num_envs=8, obs_history=2, **cfg))
    assert bool(learner.graphs.replays) == replayed
    learner.iterate(1)  # a replay must follow the weights and the normalisers
    learner.collect()
    stored, actor = learner.rollout, learner.actor
    obs = {group: x.flatten(0, 1) for group, x in stored.obs.items()}
    torch.testing.assert_close(actor(obs)[0], learner.mean_actions.flatten(0, 1))
    torch.testing.assert_close(learner.critic(obs)[0][:, 0], learner.values.flatten())
    assert 0.7 < ((learner.actions - learner.mean_actions) / actor.log_std.exp()).std() < 1.3


def test_the_rollout_and_the_update_make_no_host_read(warp_cpu):
    learner = learner_for(build(Busy(), **warp_cpu), "steps_per_env=40")
    with host_reads() as reads:
        learner.collect()
        learner.update()
    assert not learner.rollout.continues.all()
    assert reads == []


def test_a_noise_scale_driven_to_zero_carries_on_and_a_bad_one_is_named():
    learner = learner_for(build(Busy()), "steps_per_env=4")
    log_std = learner.actor.log_std
    log_std.data.fill_(-1e4)
    learner.iterate(1)
    assert all(weight.isfinite().all() for weight in learner.actor.parameters())
    log_std.data.fill_(0)
    log_std.register_hook(lambda grad: grad * torch.nan)
    with pytest.raises(TrainingError, match=r"noise scale \(std\) became non-finite in iteration 2"):
        learner.iterate(2)
    with pytest.raises(unilab.ConfigError, match=r"algo\.init_std=0"):
        learner_for(build(Busy()), "init_std=0")


@pytest.mark.filterwarnings("ignore:The physics diverged")
def test_a_diverged_env_leaves_weights_and_normalisers_sound():
    class Spoiler(Busy):
        def act(self, sim, action):
            sim.write("qvel", torch.nan, at(sim, 10, 3))
            sim.write("qvel", 1e8, at(sim, 12, 5))
            return action

    env = build(Spoiler(), num_envs=8)
    learner = learner_for(env)
    for iteration in range(3):
        learner.iterate(iteration)
    assert env.stats()["diverged"] == 2
    for network in (learner.actor, learner.critic):
        assert all(x.abs().max() < 1e4 for x in network.state_dict().values())
