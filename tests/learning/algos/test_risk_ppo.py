import math

import pytest
import torch

from support import Busy, Counter, at, build, driver_for, host_reads


class FailsOnce(Counter):
    def terminations(self, sim):
        return {"failed": at(sim, 5, 1)}


class Greedy(Counter):
    """A larger action earns more, and fails more often."""

    max_episode_seconds = 40.0

    def rewards(self, sim):
        return {"greed": sim.action[:, 0].clamp(-2, 2)}

    def terminations(self, sim):
        return {"failed": sim.uniform(0.0, 1.0, (sim.num_envs,)) < 0.1 + 0.05 * sim.action[:, 0].clamp(-2, 2)}

    def observe(self, sim):
        return {"policy": {"nothing": torch.zeros_like(sim.time)}}


class Unlucky(Greedy):
    def terminations(self, sim):
        return {"failed": sim.uniform(0.0, 1.0, (sim.num_envs,)) < 0.05}


def trained(task, *settings):
    torch.manual_seed(0)
    quick = "steps_per_env=8", "epochs=2", "minibatches=2", "hidden_dims=[8]", "critic_learning_rate=0.02"
    driver = driver_for(build(task, num_envs=256), *quick, "gamma=0.5", *settings, algo="ppo_risk")
    for iteration in range(1, 41):
        driver.iterate(iteration)
    return driver.learner.rollout


def test_a_failure_is_a_risk_of_one_and_a_time_out_goes_on():
    settings = "steps_per_env=6", "gamma=0.5", "risk_gamma=0.8", "lam=0.5", "failure_cost=10"
    driver = driver_for(build(FailsOnce(), num_envs=2), *settings, algo="ppo_risk")
    # A value of 2 for each step of the episode, and a risk of 0.25.
    driver.learner.value.forward = lambda obs: torch.cat([2 * obs["policy"], 0 * obs["policy"] - math.log(3)], dim=1)
    driver.collect()
    returns = driver.learner.rollout["return"]
    torch.testing.assert_close(returns[4], torch.tensor([[1 + 0.5 * 10, 0.8 * 0.25], [1 + 0.5 * 10 / 2, 1]]))
    assert returns[3, 1].tolist() == pytest.approx([1 + 0.5 * (8 + 3.5) / 2, 0.8 * (0.25 + 1) / 2])
    assert driver.learner.advantages()[4, :, 0].tolist() == pytest.approx([6 - 8 + 10 * 0.05, 3.5 - 8 - 10 * 0.75])


def test_the_critic_learns_the_discounted_chance_of_failing():
    risk = trained(Unlucky(), "risk_gamma=0.8")["value"][..., 1].sigmoid().mean()
    assert float(risk) == pytest.approx(0.05 / (1 - 0.8 * 0.95), abs=0.03)


@pytest.mark.parametrize(("cost", "sign"), [(0, 1), (200, -1)])
def test_the_cost_of_a_failure_decides_between_greed_and_care(cost, sign):
    assert sign * trained(Greedy(), f"failure_cost={cost}")["mean"].mean() > 0.5


def test_it_makes_no_host_read_and_is_replayed(warp_cpu):
    driver = driver_for(build(Busy(), **warp_cpu, graphs="on"), algo="ppo_risk")
    driver.iterate(1)
    driver.iterate(2)  # the first has checked the graphs
    with host_reads() as reads:
        driver.collect()
        driver.update()
    assert reads == [] and driver.graphs.replays
