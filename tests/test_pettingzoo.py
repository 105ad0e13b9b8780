import numpy as np
import pytest

import unilab
from support import Counter, Trio, build

checks = pytest.importorskip("pettingzoo.test")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("task", [Trio, "hopper_3x1", "carry"])
def test_it_passes_pettingzoos_own_tests(task):
    def make():
        return unilab.pettingzoo.ParallelEnv(unilab.make(task, num_envs=1, backend="cpu"))

    checks.parallel_api_test(make(), num_cycles=100)
    checks.parallel_seed_test(make, num_cycles=20)


def test_actions_reach_their_columns_and_the_last_observation_is_the_episodes_own():
    env = unilab.pettingzoo.ParallelEnv(build(Trio(), num_envs=1))
    first, _ = env.reset(seed=0)
    actions = {"rear": first["rear"], "front": first["front"][1::-1]}  # each copies its cues
    for _ in range(5):
        obs, rewards, terminated, truncated, _ = env.step(actions)
        assert rewards == {"front": 1, "rear": 1} and env.state_space.contains(env.state())
    assert obs["front"].tolist() == [*first["front"][:2], 5] and env.agents == []
    assert all(truncated.values()) and not any(terminated.values())
    with pytest.raises(unilab.ConfigError, match="Call reset"):
        env.step(actions)


def test_bad_use_is_refused():
    with pytest.raises(unilab.ConfigError, match="num_envs=1, not 4"):
        unilab.pettingzoo.ParallelEnv(build(Trio()))
    with pytest.raises(unilab.ConfigError, match=r"unilab\.gymnasium\.Env"):
        unilab.pettingzoo.ParallelEnv(build(Counter(), num_envs=1))
    env = unilab.pettingzoo.ParallelEnv(build(Trio(), num_envs=1))
    for actions in ({"front": np.zeros(2)}, {"front": np.zeros(1), "rear": np.zeros(1)}, np.zeros(3)):
        with pytest.raises(unilab.ConfigError, match=r"shapes \{'front': \(2,\), 'rear': \(1,\)\}"):
            env.step(actions)
