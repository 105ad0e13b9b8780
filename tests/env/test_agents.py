import math

import pytest
import torch

import unilab
from support import Counter, Trio, assert_same, at, build, constant, host_reads, random_actions, rollout


def with_agents(*agents):
    return type("Changed", (Trio,), {"agents": agents})()


def test_each_agent_gets_the_teams_terms_and_its_own(engine):
    env = build(Trio(reward_weights={"alive": 0.5, "copy": 2}), **engine)
    assert dict(env.layout.agents) == {"front": (2, 0), "rear": (1,)}
    assert dict(env.layout.shapes) == {"front": (3,), "rear": (1,), "critic": (6,)}
    cues, rewards = env.task.cues.clone(), []
    for action in random_actions(env, 5):
        step, errors = env.step(action), (action - cues).abs()
        rewards.append(0.5 - 2 * torch.stack([errors[:, 0] + errors[:, 2], errors[:, 1]], dim=1))
        torch.testing.assert_close(step.reward, rewards[-1])
    assert step.truncated.tolist() == [True] * 4
    returns, stats = sum(rewards), env.stats()
    torch.testing.assert_close(step.info["episode_return"], returns)
    front, rear = returns.mean(dim=0).tolist()
    expected = {"episode_return": (front + rear) / 2, "episode_return/front": front, "episode_return/rear": rear}
    expected |= {"reward/alive": 0.5, "reward/copy/rear": rear / 5 - 0.5, "reward/copy": (front + rear) / 10 - 0.5}
    assert {name: stats[name] for name in expected} == pytest.approx(expected, abs=1e-5)


def test_team_terms_alone_still_give_a_column_for_each_agent():
    class Team(Trio):
        def rewards(self, sim):
            return {"step": sim.episode_step}

    env = build(Team(), num_envs=2)
    assert env.step(constant(env)).reward.tolist() == [[1, 1], [1, 1]]


def test_a_history_is_for_every_agent_or_for_those_named():
    assert dict(build(Trio(), obs_history=2).layout.history) == {"front": 2, "rear": 2, "critic": 1}
    assert dict(build(Trio(), obs_history={"rear": 3}).layout.history) == {"front": 1, "rear": 3, "critic": 1}


def test_the_step_reads_nothing_and_replays(warp):
    replayed, eager = (build(Trio(), graphs=x, **warp) for x in ("on", "off"))
    with host_reads() as reads:
        steps = rollout(eager, 7)
    assert reads == []
    assert_same(rollout(replayed, 7), steps)


@pytest.mark.parametrize(
    ("agents", "message"),
    [
        ([("front", [0, 1]), ("rear", [1, 2])], "column 1 is given to both 'front' and 'rear'"),
        ([("front", [0, 0, 2]), ("rear", [1])], "column 0 is given to 'front' twice"),
        ([("front", [0]), ("rear", [1])], r"columns \[2\] belong to none"),
        ([("front", [0, 2]), ("rear", [1, 3])], "'rear' has action column 3, and the task has 3"),
        ([("front", [0, -1]), ("rear", [1])], "'front' has action column -1"),
        ([("front", [0, 1, 2]), ("rear", [])], r"'rear' has actions=\[\]"),
        ([("front", [0, 2.0]), ("rear", [1])], "List its columns"),
        ([("front", 2)], "List its columns"),
        ([("front", [0, 2]), ("middle", [1])], "gives the agent 'middle' no observations"),
        ([("front", [0, 2]), ("Front", [1])], "added twice"),
        ([("front", [0, 2]), ("critic", [1])], "cannot name an agent"),
        ([("policy", [0, 1, 2])], "cannot name an agent"),
        ([("../front", [0, 1, 2])], "cannot be called '../front'"),
    ],
)
def test_bad_agents_are_refused_at_build(agents, message):
    with pytest.raises(unilab.ConfigError, match=message):
        build(with_agents(*agents))


@pytest.mark.parametrize("terms", [lambda sim: {}, lambda sim: {"nothing": sim.qpos[:, :0]}])
def test_an_empty_group_is_no_observation(terms):
    class Blind(Trio):
        def observe(self, sim):
            return super().observe(sim) | {"rear": terms(sim)}

    with pytest.raises(unilab.ConfigError, match="gives the agent 'rear' no observations"):
        build(Blind())


def test_a_reward_of_another_width_or_a_late_agent_is_refused():
    for base, shapes in ((Trio, r"\(4,\) or \(4, 2\), not"), (Counter, r"\(4,\), not")):
        wide = type("Wide", (base,), {"rewards": lambda self, sim: {"wide": sim.time[:, None].expand(-1, 3)}})
        with pytest.raises(unilab.ConfigError, match=f"'wide' of rewards.* {shapes}"):
            build(wide())
    with pytest.raises(unilab.ConfigError, match="too late"):
        build(Trio()).sim.add_agent("third", [0])


@pytest.mark.parametrize(("source", "term"), [("action", None), ("reward", "copy"), ("observation", "cues")])
def test_a_fault_names_its_agent(source, term, engine):
    class Faulty(Trio):
        def spoil(self, sim, kind):
            return torch.where(at(sim, 9, 1) & (kind == source), math.nan, 0.0)

        def rewards(self, sim):
            terms = super().rewards(sim)
            terms["copy"][:, 1] += self.spoil(sim, "reward")
            return terms

        def observe(self, sim):
            return super().observe(sim) | {"rear": {"cues": self.spoil(sim, "observation")}}

    env = build(Faulty(), **engine)
    rollout(env, 8)
    action = constant(env)
    action[1, 1] = math.nan if source == "action" else 0
    with pytest.raises(unilab.NonFiniteError, match="of agent 'rear' at step 9 in env 1") as caught:
        env.step(action)
        env.check()
    assert (caught.value.source, caught.value.term, caught.value.agent) == (source, term, "rear")


def test_adapters_for_one_agent_point_to_pettingzoo():
    env = build(Trio(), num_envs=1)
    for adapter in (unilab.gymnasium.Env, unilab.gymnasium.VectorEnv, unilab.rsl_rl.VecEnv):
        with pytest.raises(unilab.ConfigError, match=r"unilab\.pettingzoo\.ParallelEnv"):
            adapter(env)
