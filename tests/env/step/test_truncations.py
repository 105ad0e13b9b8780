import pytest
import torch

import unilab
from support import build, constant
from unilab.tasks.cartpole import Cartpole


class Timed(Cartpole):
    """Envs 1 and 2 run out of time in step 2, when env 2 also fails. The time limit is 3 steps."""

    def setup(self, sim):
        super().setup(sim)
        self.ids, self.told = torch.arange(3, device=sim.device), sim.buffer("told", dtype=torch.bool, persistent=True)

    def terminations(self, sim):
        return {"failed": (sim.episode_step == 2) & (self.ids == 2)}

    def truncations(self, sim):
        return {"early": (sim.episode_step == 2) & (self.ids > 0)}

    def advance(self, sim, terminated, truncated):
        self.told.copy_(truncated)


def test_a_tasks_own_time_out_counts_as_the_time_limit_does(engine):
    env = build(Timed(sim_dt=0.01, decimation=1, max_episode_seconds=0.03), 3, **engine)
    _, second = env.step(constant(env)), env.step(constant(env))
    assert second.truncated.tolist() == env.task.told.tolist() == [False, True, False]
    assert second.terminated.tolist() == [False, False, True] and env.sim.episode_step.tolist() == [2, 0, 0]
    assert not second.info["final_obs"]["policy"][1].equal(second.obs["policy"][1])
    assert env.step(constant(env)).truncated.tolist() == [True, False, False]
    stats = env.stats()
    assert [stats[f"termination/{x}"] for x in ("early", "failed", "time_limit")] == pytest.approx([1 / 3] * 3)


@pytest.mark.parametrize("name", ["failed", "time_limit"])
def test_two_reasons_cannot_share_a_name(name):
    class Clashing(Timed):
        def truncations(self, sim):
            return {name: sim.episode_step > 5}

    with pytest.raises(unilab.UnilabError, match=f"{name!r}, which already names another reason"):
        build(Clashing(), 3)


def test_a_task_may_still_call_a_buffer_so():
    class Counting(Cartpole):
        def setup(self, sim):
            super().setup(sim)
            self.truncations = sim.buffer("truncations")

    env = build(Counting())
    assert not env.step(constant(env)).truncated.any()
