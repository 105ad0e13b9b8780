import mujoco
import numpy as np
import pytest
import torch

import unilab
from support import constant
from unilab.tasks.gym.multi_agent import Hopper3x1

SCENARIOS = {
    "half_cheetah_2x3": ("HalfCheetah", "2x3"),
    "hopper_3x1": ("Hopper", "3x1"),
    "walker2d_2x3": ("Walker2d", "2x3"),
    "ant_4x2": ("Ant", "4x2"),
}


@pytest.mark.parametrize("full_state", [False, True])
@pytest.mark.parametrize("name", SCENARIOS)
def test_actions_observations_and_rewards_match_mamujoco(name, full_state):
    """Each step starts from one state in both, since a float32 difference would grow."""
    theirs = pytest.importorskip("gymnasium_robotics").mamujoco_v1.parallel_env(*SCENARIOS[name])
    env = unilab.make(name, {"full_state": full_state}, num_envs=1, backend="cpu")
    ours, engine, rng = unilab.pettingzoo.ParallelEnv(env), theirs.single_agent_env.unwrapped, np.random.default_rng(0)
    assert ours.possible_agents == theirs.possible_agents
    assert all(ours.action_space(agent) == theirs.action_space(agent) for agent in ours.possible_agents)
    fastest = touches = 0
    ours.reset(seed=0)
    for step in range(60):
        if not ours.agents:
            ours.reset()
        if step % 10 == 9:  # beyond where Hopper's are clipped
            env.sim.write("qvel", env.sim.qvel + 15 * torch.eye(engine.model.nv)[-1], torch.ones(1, dtype=torch.bool))
        theirs.reset()
        engine.set_state(env.sim.qpos[0].double().numpy(), env.sim.qvel[0].double().numpy())
        actions = {x: rng.uniform(-1, 1, ours.action_space(x).shape).astype(np.float32) for x in ours.agents}
        (obs, rewards, ended, _, _), expected = ours.step(actions), theirs.step(actions)
        mujoco.mj_forward(engine.model, engine.data)  # Gymnasium's contact forces are a substep old
        mujoco.mj_rnePostConstraint(engine.model, engine.data)
        for agent, local in theirs._get_obs().items():
            np.testing.assert_allclose(obs[agent], theirs.state() if full_state else local, atol=1e-3)
        np.testing.assert_allclose(ours.state(), theirs.state(), atol=1e-3)
        staleness = 0.2 if name == "ant_4x2" else 1e-3  # Gymnasium takes the ant's speed from old positions
        assert rewards == pytest.approx(expected[1], abs=staleness) and ended == expected[2]
        fastest, touches = max(fastest, np.abs(engine.data.qvel).max()), touches + engine.data.ncon
    assert fastest > 10 and touches


@pytest.mark.parametrize(("full_state", "sizes"), [(False, [11, 9, 8, 11]), (True, [14, 11, 11, 11])])
def test_a_term_added_for_one_agent_stays_its_own(full_state, sizes):
    class Extended(Hopper3x1):
        def observe(self, sim):
            groups = super().observe(sim)
            groups["agent_0"]["last_action"] = sim.action
            return groups

    env = unilab.make(Extended, {"full_state": full_state}, num_envs=1, backend="cpu")
    assert [size for (size,) in env.layout.shapes.values()] == sizes


def carried(env, policy):
    """The share of the envs' first episodes that succeed."""
    success, running = torch.zeros(env.num_envs, dtype=torch.bool), torch.ones(env.num_envs, dtype=torch.bool)
    obs, _ = env.reset(seed=1)
    while running.any():
        obs, _, terminated, truncated, info = env.step(policy(obs))
        success |= running & truncated & info["metrics"]["success"]
        running &= ~(terminated | truncated)
    return float(success.float().mean())


def towards_goal(obs):
    moves = [3 * obs[agent][:, 8:11] for agent in ("left", "right")]
    return torch.cat(moves, dim=1)


def test_the_bar_can_be_carried_by_both_arms_and_not_by_one():
    env = unilab.make("carry", num_envs=32, backend="cpu")
    assert env.layout.observations["left"]["to_goal"] == slice(8, 11)
    assert carried(env, lambda obs: 3 * towards_goal(obs)) > 0.8
    for idle in ([0, 0, 0, 1, 1, 1], [1, 1, 1, 0, 0, 0]):
        assert carried(env, lambda obs, idle=idle: 3 * towards_goal(obs) * torch.tensor(idle)) == 0


def test_the_bar_stays_at_rest_and_is_dropped_when_the_arms_pull_apart():
    env = unilab.make("carry", num_envs=8, backend="cpu")
    assert not any(env.step(constant(env)).terminated.any() for _ in range(30))
    apart = torch.tensor([-1.0, 0, 0, -1, 0, 0]).expand(8, -1)
    assert torch.stack([env.step(apart).terminated for _ in range(10)]).any(dim=0).all()


@pytest.mark.release
def test_two_agents_learn_to_carry():
    env, policy = unilab.load(unilab.train("carry", backend="cpu"), num_envs=200, backend="cpu")
    assert carried(env, policy) >= 0.9
    for idle in ([0, 0, 0, 1, 1, 1], [1, 1, 1, 0, 0, 0]):
        assert carried(env, lambda obs, idle=idle: policy(obs) * torch.tensor(idle)) <= 0.1


def test_the_cheetahs_episodes_are_short_only_early_in_training():
    def time_outs(steps):
        return sum(int(env.step(torch.zeros(1, 6)).truncated) for _ in range(steps))

    env = unilab.make("half_cheetah_2x3", {"short_episodes_until": 700}, num_envs=1, backend="cpu")
    assert time_outs(160) == 0
    env.task.before_training(env.sim)
    assert time_outs(300) == 2
    env.task.before_evaluation(env.sim)
    assert time_outs(160) == 0
    env.task.before_training(env.sim)
    assert time_outs(300) == 0


def test_a_cheetah_that_rears_ends_its_episode_only_early_in_training():
    def ends():
        env.reset()
        env.sim.write("qpos", torch.tensor([[0, 1, 1.2, 0, 0, 0, 0, 0, 0]]), torch.tensor([True]))
        return bool(env.step(torch.zeros(1, 6)).terminated)

    env = unilab.make("half_cheetah_2x3", {"short_episodes_until": 3}, num_envs=1, backend="cpu")
    assert not ends()
    env.task.before_training(env.sim)
    assert [ends() for _ in range(4)][::3] == [True, False]
