import pytest
import torch
from rsl_rl.runners import OffPolicyRunner, OnPolicyRunner

import unilab
from support import Busy, Counter, build, constant, host_reads


def settings(algorithm, noise, critic="MLPModel", **more):
    network = {"hidden_dims": [32, 32], "obs_normalization": True}
    return {
        "num_steps_per_env": 24,
        "save_interval": 1000,
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
        "algorithm": {"class_name": algorithm, **more},
        "actor": {"class_name": "MLPModel", "distribution_cfg": {"class_name": noise}, **network},
        "critic": {"class_name": critic, **network},
    }


class MoveRight(Counter):
    def rewards(self, sim):
        return {"push": -(sim.ctrl[:, 0] - 0.5).square()}


@pytest.mark.slow
def test_rsl_rls_own_runner_learns_the_best_action(tmp_path):
    env = unilab.rsl_rl.VecEnv(build(MoveRight(), num_envs=64))
    runner = OnPolicyRunner(env, settings("PPO", "GaussianDistribution", gamma=0.5), str(tmp_path), "cpu")
    runner.learn(25, init_at_random_ep_len=True)
    obs, _ = env.reset()
    assert runner.get_inference_policy()(obs).mean().item() == pytest.approx(0.5, abs=0.15)


def test_its_sac_gets_the_final_observations():
    env = unilab.rsl_rl.VecEnv(build(Counter()))
    sizes = {"replay_buffer_capacity": 400, "num_warmup_transitions": 16, "batch_size": 8}
    runner = OffPolicyRunner(env, settings("SAC", "SquashedGaussianDistribution", "QMLPModel", **sizes), None, "cpu")
    runner.learn(1)
    assert runner.alg.storage.next_observations["policy"][:6, 0, 0].tolist() == [1, 2, 3, 4, 5, 1]


def test_assigning_episode_lengths_moves_the_time_limits():
    env = unilab.rsl_rl.VecEnv(build(Counter()))
    env.episode_length_buf = torch.tensor([0, 4, 0, 0])
    env.episode_length_buf[2] = 3
    obs, _, dones, extras = env.step(constant(env))
    assert dones.tolist() == extras["time_outs"].tolist() == [0, 1, 0, 0] and env.max_episode_length == 5
    assert env.episode_length_buf.tolist() == [1, 0, 4, 1] and obs["policy"].flatten().tolist() == [1, 0, 1, 1]


def test_a_step_makes_no_host_read(warp_cpu):
    env = unilab.rsl_rl.VecEnv(build(Busy(), **warp_cpu))
    with host_reads() as reads:
        obs, _, _, extras = env.step(constant(env))
    assert not reads and set(obs.keys()) == {"policy", "critic"} and "metric/x" in extras["log"]
