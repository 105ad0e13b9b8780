"""Training goes back to the moments before a stumble, and nothing else does."""

import mujoco
import pytest
import torch

import unilab
from legged_support import CALM
from unilab.tasks import parts

GLIDER = """<mujoco><option gravity="0 0 0"/><worldbody><body><joint name="j" type="slide"/><geom size="1"/></body>
</worldbody><actuator><motor joint="j"/></actuator></mujoco>"""


class Glider(unilab.Task):
    """It moves at 1 m/s from 0, so its position is the time. It stumbles at `stumbles_at`."""

    stumbles_at: float = 3.25
    sim_dt, decimation, max_episode_seconds = 0.1, 1, 100.0
    reward_weights = {"none": 1.0}

    def build(self):
        return mujoco.MjSpec.from_string(GLIDER)

    def setup(self, sim):
        self.label = sim.buffer("label", 1)
        self.drills = parts.Drills(sim, 0.5, self.label, 6.0)

    def act(self, sim, action):
        return action

    def truncations(self, sim):
        return {"practice_end": self.drills.is_over()}

    def rewards(self, sim):
        return {"none": 0 * sim.qpos[:, 0]}

    def advance(self, sim, terminated, truncated):
        self.label.copy_(10 * sim.qpos)
        self.drills.note(sim.qpos[:, 0] > self.stumbles_at)

    def observe(self, sim):
        return {"policy": {"position": sim.qpos}}

    def reset(self, sim, mask):
        sim.write("qvel", 1.0, mask)
        self.drills.reset(mask)


def glide(steps, on=True, num_envs=64, **options):
    """For each step and env: whether it is in a drill, the episode's step, the position, the speed and the label."""
    env = unilab.make(Glider, options, num_envs=num_envs, backend="cpu")
    env.task.drills.switch(on)
    env.reset()
    sim, rows = env.sim, []
    for _ in range(steps):
        env.step(torch.zeros(num_envs, 1))
        row = env.task.drills.is_drill, sim.episode_step, sim.qpos[:, 0], sim.qvel[:, 0], env.task.label[:, 0]
        rows.append(torch.stack([x.float() for x in row]))
    return torch.stack(rows, dim=1)


def test_a_drill_starts_between_one_and_two_intervals_before_the_stumble_and_lasts_two_seconds():
    is_drill, step, position, speed, label = glide(200)
    starts = (is_drill > 0) & (step == 0)
    assert starts.sum() > 50
    for values, expected in [(position, 2.5), (speed, 1.0), (label, 25.0)]:
        assert values[starts].tolist() == pytest.approx([expected] * starts.sum(), abs=1e-4)
    assert step[is_drill > 0].max() == 19 and position[(is_drill == 0) & (step == 0)].eq(0).all()


def test_drills_take_about_two_fifths_of_the_steps():
    assert glide(600)[0, 100:].mean() == pytest.approx(0.4, abs=0.04)


def test_more_stumbles_in_one_step_than_are_kept_leave_only_real_moments():
    is_drill, step, position, _, _ = glide(70, num_envs=1500)
    assert position[(is_drill > 0) & (step == 0)].unique().tolist() == pytest.approx([2.5], abs=1e-4)


@pytest.mark.parametrize("stumbles_at", [0.35, 1000.0])
def test_with_no_stumble_that_has_a_past_there_is_no_drill(stumbles_at):
    is_drill, step, *_ = glide(200, stumbles_at=stumbles_at)
    assert not is_drill.any() and 70 < step.max() <= 80


def test_while_it_is_off_episodes_run_their_course():
    is_drill, step, *_ = glide(200, on=False)
    assert not is_drill.any() and step[-1].eq(200).all()


def test_only_training_shortens_the_episodes_among_edges():
    env = unilab.make("velocity", CALM | {"terrain": {"kinds": ["boxes"], "levels": 1}}, num_envs=2, backend="cpu")

    def is_cut_short():
        env.reset()
        return any(env.step(torch.zeros(2, env.num_actions)).truncated.any() for _ in range(210))

    assert not is_cut_short()
    env.task.before_training(env.sim)
    assert is_cut_short()
    env.task.before_evaluation(env.sim)
    assert not is_cut_short()
