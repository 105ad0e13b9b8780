import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers.vector import RecordEpisodeStatistics

import unilab
from support import Busy, Counter, build, host_reads


@pytest.mark.filterwarnings("ignore:.*(infinity|render modes|Box action spaces)")
@pytest.mark.parametrize("task", ["cartpole", "hopper", "cartpole_pixels", "velocity"])
def test_the_single_env_passes_gymnasiums_checker(task):
    check_env(unilab.gymnasium.Env(unilab.make(task, num_envs=1, backend="cpu")))


def test_the_vector_env_steps_as_gymnasiums_own_does():
    singles = [lambda: unilab.gymnasium.Env(build(Counter(), num_envs=1))] * 2
    theirs = RecordEpisodeStatistics(SyncVectorEnv(singles, autoreset_mode=AutoresetMode.SAME_STEP))
    ours = RecordEpisodeStatistics(unilab.gymnasium.VectorEnv(build(Counter(), num_envs=2)))
    assert (ours.observation_space, ours.action_space) == (theirs.observation_space, theirs.action_space)
    np.testing.assert_equal(ours.reset(seed=0), theirs.reset(seed=0))
    for _ in range(10):
        got, expected = (env.step(np.zeros((2, 1), np.float32)) for env in (ours, theirs))
        for result in (got, expected):
            result[-1].get("episode", {}).pop("t", None)
            result[-1]["final_obs"] = list(result[-1].get("final_obs", ()))
        np.testing.assert_equal(got, expected)
    np.testing.assert_equal(got[-1]["final_obs"], [[5], [5]])


def test_with_torch_arrays_a_step_makes_no_host_read(warp_cpu):
    env = unilab.gymnasium.VectorEnv(build(Busy(), **warp_cpu), arrays="torch")
    with host_reads() as reads:
        steps = [env.step(torch.zeros(4, 1)) for _ in range(17)]
    assert reads == [] and steps[-1][-1]["_final_obs"].any() and not steps[0][-1]["_final_obs"].any()


def test_a_list_of_seeds_repeats_and_a_closed_env_does_not_reset():
    envs = unilab.gymnasium.VectorEnv(unilab.make("cartpole", num_envs=4, backend="cpu"))
    first, other, again = (envs.reset(seed=[1, 2, 3, last])[0].tolist() for last in (4, 5, 4))
    assert first == again != other
    with pytest.raises(unilab.ConfigError, match="3 entries for 4 envs"):
        envs.reset(seed=[1, 2, 3])
    envs.close()
    with pytest.raises(unilab.ConfigError, match="closed"):
        envs.reset()
