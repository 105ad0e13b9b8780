import pytest
import torch

import unilab
from support import build, driver_for
from unilab.tasks.cartpole import Cartpole


class Noisy(Cartpole):
    def observe(self, sim):
        exact, true = sim.uniform(-1.0, 1.0, (2, sim.num_envs, 2))
        noise = sim.uniform(-1.0, 1.0, true.shape)
        return {"policy": {"exact": exact, "noisy": true + noise}, "critic": {"noisy": true, "exact": exact}}


def sensitivities(*settings):
    """Of the action, by frame and term."""
    torch.manual_seed(0)
    usual = "hidden_dims=[16]", "steps_per_env=4", "desired_kl=null", "learning_rate=0.003", "estimated_terms=[exact]"
    driver = driver_for(
        build(Noisy(), 64, obs_history=2, graphs="on", backend="mjwarp", device="cpu"), *usual, *settings
    )
    for iteration in range(1, 9):
        driver.iterate(iteration)
    obs = (2 * torch.rand(200, 8) - 1).requires_grad_()
    (slopes,) = torch.autograd.grad(driver.learner.policy({"policy": obs}).sum(), obs)
    return slopes.view(-1, 2, 2, 2).square().mean(dim=(0, 3)).sqrt()


def test_the_action_comes_to_ignore_every_frame_of_the_noisy_term():
    ratios = sensitivities("denoised_terms=[noisy]", "denoising_coef=100") / sensitivities()
    exact, noisy = ratios.T  # nothing rewards the use of either, so their shared output layer shrinks too
    assert noisy.max() < 0.15 and (noisy < exact / 2).all(), ratios


@pytest.mark.parametrize(
    ("algo", "term", "needs"), [("ppo", "gyro", "'gyro' in both"), ("ppo_recurrent", "noisy", "feed")]
)
def test_what_cannot_be_denoised_is_refused(algo, term, needs):
    with pytest.raises(unilab.ConfigError, match=needs):
        unilab.train(Noisy, algo={"name": algo, "denoised_terms": [term]}, env={"num_envs": 8}, iterations=0)
