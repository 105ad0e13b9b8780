import pytest
import torch

import unilab
from support import Busy, Counter, assert_same_training, checkpoint, tiny_run


class Draws(Busy):
    def metrics(self, sim):
        return {"drawn": torch.rand(sim.num_envs)}


class Declines(Counter):
    def rewards(self, sim):
        return {"less": (-sim.total_steps.float()).expand(sim.num_envs)}


def scores(run):
    return {row["iteration"]: row["eval/mean_return"] for row in run.history if "eval/mean_return" in row}


@pytest.mark.slow
@pytest.mark.parametrize(
    "algo",
    [{"name": "ppo_recurrent"}, {"name": "sac", "replay_capacity": 99, "warmup_transitions": 8, "batch_size": 8}],
)
def test_evaluating_changes_no_bit_of_training_and_gives_what_eval_gives(algo):
    plain = tiny_run(Draws, algo=algo, iterations=5)
    judged = tiny_run(Draws, algo=algo, iterations=5, eval_interval=2, eval_episodes=3, checkpoint_interval=2)
    assert_same_training(checkpoint(judged, 5), checkpoint(plain, 5))
    logged = scores(judged)
    assert list(logged) == [2, 4, 5] and "eval/mean_return" in (judged.dir / "metrics.csv").read_text()
    for iteration, expected in logged.items():
        result = unilab.evaluate(judged.dir / f"checkpoint_{iteration:06d}.pt", 3, backend="cpu")
        assert result["mean_return"] == expected
    assert unilab.evaluate(judged.dir / "best.pt", 3, backend="cpu")["iteration"] == max(logged, key=logged.get)


@pytest.mark.slow
def test_the_best_outlives_worse_ones_and_a_resume_and_is_scored_again_under_new_rewards():
    run = tiny_run(Declines, iterations=2, eval_interval=1, eval_episodes=2, keep_checkpoints=1, run_dir="run")
    unilab.train(resume=run, iterations=3)
    assert unilab.load("run/best.pt", backend="cpu")[1].iteration == 1
    unilab.train(resume=run, iterations=4, task_options={"reward_weights": {"less": 0.01}})
    assert unilab.load("run/best.pt", backend="cpu")[1].iteration == 1
    assert unilab.export("run/best.pt").exists() and unilab.train(resume="run/best.pt", iterations=2).dir != run.dir
