"""What keeps a legged policy from relying on its own simulation."""

import mujoco
import numpy as np
import pytest
import torch

import unilab
from legged_support import CALM, QUADRUPED, biped, make
from support import build, constant, menagerie, only, tiny_run
from unilab.tasks.cartpole import Cartpole
from unilab.tasks.velocity import Velocity


def with_damping(value):
    spec = mujoco.MjSpec.from_string(QUADRUPED)
    for joint in spec.joints[1:]:
        joint.damping[0] = value
    return spec.to_xml()


def test_passive_damping_is_no_part_of_a_drives_gain_and_cannot_be_relied_on():
    free, damped = (make(with_damping(x), randomize=None, num_envs=256) for x in (0.01, 1.5))
    assert free.task.kd == damped.task.kd and min(damped.task.kd.values()) > 0.5
    drawn = damped.sim.param("dof_damping")[:, 6]
    assert 0.3 < (drawn < 0.3).float().mean() < 0.7 and drawn.max() > 1.5


@pytest.mark.parametrize(("motors", "low", "high"), [(None, 0, 0.035), ({"delay": 0.04}, 0.02, 0.06)])
def test_each_env_has_one_latency_for_all_its_motors(motors, low, high):
    delays = make(QUADRUPED, randomize=None, motors=motors, num_envs=256).sim.param("actuator_delay")
    assert (delays == delays[:, :1]).all() and len(delays.unique()) > 250
    assert (float(delays.min()), float(delays.max())) == pytest.approx((low, high), abs=0.002)


def test_a_run_with_random_latency_can_be_scored_with_a_finer_step():
    env, _ = unilab.load(tiny_run("velocity", iterations=0), sim_dt=0.002, backend="cpu")
    assert env.decimation == 10 and env.sim.model.actuator_history[:, 0].min() * 0.002 >= 0.035


def test_a_sensors_bias_lasts_through_resets_and_the_critic_sees_none():
    env, errors = make(QUADRUPED, noise=1, num_envs=64), []
    seen, true = (env.layout.observations[group]["joint_positions"] for group in ("policy", "critic"))
    for _ in range(50):
        obs, _ = env.reset()
        errors.append(obs["policy"][:, seen] - obs["critic"][:, true])
    errors = torch.stack(errors)
    assert 0.013 < errors.mean(dim=0).abs().max() < 0.019 and (errors.amax(dim=0) - errors.amin(dim=0)).max() <= 0.02


def test_an_envs_state_holds_its_sensors_bias_but_an_evaluation_draws_its_own():
    env, other = (unilab.make("velocity", num_envs=4, seed=seed) for seed in (1, 2))
    other.load_state_dict(env.state_dict())
    assert other.step(constant(env, 0)).obs["policy"].equal(env.step(constant(env, 0)).obs["policy"])
    run = tiny_run("velocity", iterations=0)
    first, second = (unilab.load(run, seed=x)[0].state_dict()["tensors"]["buffer/unilab_bias"] for x in (1, 2))
    assert not first.equal(second)


def test_a_heavy_robot_with_no_armature_rests_on_any_floor():
    menagerie("anybotics_anymal_c")
    env = unilab.make("velocity", {"robot": "menagerie:anybotics_anymal_c", "push_speed": 0}, num_envs=32)
    places = []
    for _ in range(300):
        env.step(constant(env, 0))
        places.append(env.sim.sensor("position").clone())
    assert (places[-1] - places[150])[:, :2].norm(dim=1).max() < 0.03  # it slid by 0.1 m when it rattled


def test_a_logarithmic_draw_is_even_over_decades_and_needs_a_positive_range():
    entry = {"field": "dof_damping", "op": "set", "range": (1e-4, 1), "log": True}
    drawn = build(Cartpole(), num_envs=2000, randomize=[entry]).sim.param("dof_damping")
    assert np.histogram(drawn.log10(), 4, (-4, 0))[0] / drawn.numel() == pytest.approx([0.25] * 4, abs=0.03)
    with pytest.raises(unilab.ConfigError, match="above zero"):
        build(Cartpole(), randomize=[entry | {"range": (0, 1)}])


class Watched(Velocity):
    def metrics(self, sim):
        return {"difficulty": sim.difficulty.expand(sim.num_envs), "delay": sim.param("actuator_delay")[:, 0]}


def test_training_eases_in_also_across_a_resume_and_nothing_else_does():
    run = tiny_run(Watched, iterations=3, ease_in=6)
    run = unilab.train(resume=run.dir, iterations=8)
    assert [row["metric/difficulty"] for row in run.history] == pytest.approx([0, 0, 0, 0.25, 0.5, 0.75, 1, 1])
    assert run.history[0]["metric/delay"] == 0
    early = tiny_run(Watched, iterations=1, run_dir="early")
    scored = unilab.evaluate(early, 4, max_episode_seconds=0.1, backend="cpu")["metrics"]
    tuned = tiny_run(Watched, iterations=1, init_from=early.dir, run_dir="tuned")
    assert early.history[0]["metric/difficulty"] == 0 < scored["delay"]
    assert scored["difficulty"] == tuned.history[0]["metric/difficulty"] == 1


def test_a_biped_pays_for_feet_that_are_close():
    env = make(biped(), num_envs=3)
    sim, task = env.sim, env.task
    env.reset()
    for joint in ("roll_l", "roll_r"):
        inwards = -np.sign(sim.model.joint(joint).axis[0] * sim.model.body(sim.model.joint(joint).bodyid[0]).pos[1])
        sim.write("qpos", sim.tensor([[0.0], [0.08 * inwards], [0.0]]), only(env, 0, 1, 2), joint=joint)
    task.measure(sim)
    data, gaps = mujoco.MjData(sim.model), []
    for qpos in (sim.model.key_qpos[0], sim.qpos[1].numpy()):
        data.qpos[:] = qpos
        mujoco.mj_kinematics(sim.model, data)
        apart = data.body(task.feet[0]).xpos - data.body(task.feet[1]).xpos
        gaps.append(apart @ data.body(task.base).xmat.reshape(3, 3)[:, 1])
    terms = task.rewards(sim)
    assert gaps[1] / gaps[0] < 0.7
    assert terms["crossing"][:2].tolist() == pytest.approx([0, -4 * (0.9 - gaps[1] / gaps[0])], abs=0.15)


def test_a_biped_gets_more_commands_in_training_than_in_an_evaluation():
    env, changes = make(biped(), command_seconds=0.2, num_envs=64), []
    for before in (env.task.before_training, env.task.before_evaluation):
        env.task.before_evaluation(env.sim)
        before(env.sim)
        env.reset()
        first = env.task.command.clone()
        for _ in range(5):
            env.step(constant(env))
        changes.append(float((env.task.command != first).any(dim=1).float().mean()))
    assert changes[0] > 0.3 and changes[1] == 0


class Blind(Velocity):
    def observe(self, sim):
        return {"policy": super().observe(sim)["policy"]}


def test_a_subclass_with_no_true_velocity_trains_without_estimating_it():
    assert "loss/estimation" not in tiny_run(Blind, CALM, iterations=1).history[0]
