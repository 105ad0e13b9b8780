"""Getting up: where it starts, how gently it moves, and what counts as a success."""

import re
from pathlib import Path

import mujoco
import numpy as np
import pytest
import torch

import unilab
from legged_support import biped, hexapod
from support import (
    ROOT,
    assert_same,
    cli,
    constant,
    host_reads,
    menagerie,
    only,
    python,
    random_actions,
    rollout,
    tiny_run,
)

CALM = {"noise": 0, "randomize": []}


def make(options=None, num_envs=4, **cfg):
    return unilab.make("getup", CALM | (options or {}), num_envs=num_envs, **{"backend": "cpu"} | cfg)


def stand_up(env):
    env.sim.write("qpos", env.sim.tensor(env.sim.model.key_qpos[0]), only(env, *range(env.num_envs)))


@pytest.mark.parametrize("robot", [None, hexapod, biped])
def test_episodes_start_lying_on_the_ground_in_many_ways(robot):
    options = {"robot": str(Path("robot.xml").write_text(robot()) and "robot.xml")} if robot else {}
    env, ups, depths = make(options, 64), [], []
    model, data = env.sim.model, mujoco.MjData(env.sim.model)
    for data.qpos[:] in env.sim.qpos:
        mujoco.mj_forward(model, data)
        ups.append(data.xmat[1, 8])
        depths.append(data.contact.dist.min(initial=1))
        assert ups[-1] < 0.9 or data.qpos[2] < 0.75 * env.task.height
    assert min(ups) < (-0.9 if len(env.task.feet) > 2 else 0) and np.ptp(ups) > 0.5
    assert np.mean(np.abs(depths) < 0.01) > 0.9 and not env.sim.qvel.any()


def test_another_seed_meets_other_falls():
    first, again, other = (set(make(seed=x, num_envs=32).sim.qpos[:, 2].tolist()) for x in (0, 0, 1))
    assert first == again and len(first & other) < 3


def test_wild_actions_move_the_targets_no_faster_and_no_further_than_they_may():
    env = make({"target_speed": 3, "effort": 0.2}, 16)
    model, last, steps = env.sim.model, env.sim.qpos[:, 7:].clone(), []
    for action in 6 * random_actions(env, 10).repeat_interleave(8, dim=0):
        angles, speeds = env.sim.qpos[:, 7:].clone(), env.sim.qvel[:, 6:].clone()
        env.step(action)
        torques = (env.sim.ctrl - angles) * env.sim.tensor(model.actuator_gainprm[:, 0])
        damped = torques + speeds * env.sim.tensor(model.actuator_biasprm[:, 2])
        shares, with_damping = (x.abs() / env.sim.tensor(model.actuator_forcerange[:, 1]) for x in (torques, damped))
        assert shares.max() < 0.2001 and with_damping[shares < 0.199].max() < 0.2001
        is_free = shares.maximum(with_damping) < 0.199  # a joint that is knocked takes its target along
        steps.append((env.sim.ctrl - last).abs()[is_free])
        last = env.sim.ctrl.clone()
    assert torch.cat(steps).max() == pytest.approx(3 * env.dt, abs=1e-5)


def test_an_action_is_a_speed_until_the_robot_stands_and_then_a_position():
    env = make({"action_scale": 0.2, "effort": 1}, 2)
    stand_up(env)
    pose, lying = env.sim.qpos[:, 7:].clone(), env.sim.qpos.clone()
    lying[:, 3:7] = env.sim.tensor([0, 1, 0, 0])
    env.sim.write("qpos", lying, only(env, 1))
    env.step(constant(env, 0.5))
    assert (env.sim.ctrl - pose)[1] == pytest.approx(11 * 0.2 * 0.5 * env.dt, abs=1e-5)
    for _ in range(50):  # each step goes 0.3 of the way there, and the rest drifts back
        env.step(constant(env, 0.5))
    assert (env.sim.ctrl - pose)[0] == pytest.approx(0.2 * 0.5 * 0.3 / (0.3 + 0.7 * env.dt / 0.4), rel=1e-3)
    for _ in range(140):
        env.step(constant(env))
    assert (env.sim.ctrl - pose).abs().max() < 1e-3


def test_a_humanoids_arms_and_waist_are_softer_than_for_walking_and_its_legs_are_not():
    options = {"robot": str(menagerie("unitree_g1") / "g1.xml")}
    soft, usual = (unilab.make(x, options, num_envs=1, backend="cpu").task.kp for x in ("getup", "velocity"))
    assert soft["waist_pitch_joint"] == pytest.approx(50 / 0.7, abs=0.01) and usual["waist_pitch_joint"] > 150
    assert all(soft[x] == usual[x] for x in usual if "hip" in x or "knee" in x or "ankle" in x)


def make_biped(num_envs=4, **cfg):
    Path("robot.xml").write_text(biped())
    return make({"robot": "robot.xml"}, num_envs, **cfg)


@pytest.mark.parametrize("maker", [make, make_biped])
def test_in_training_alone_a_hoist_pulls_up_on_a_point_above_the_trunk(maker):
    env = maker()
    model, data = env.sim.model, mujoco.MjData(env.sim.model)
    env.task.before_training(env.sim)
    env.step(constant(env))
    for data.qpos[:], applied in zip(env.sim.qpos, env.sim.xfrc_applied.numpy(), strict=True):
        mujoco.mj_kinematics(model, data)
        force, torque = applied.sum(axis=0).reshape(2, 3)
        assert force == pytest.approx([0, 0, 0.7 * 9.81 * model.body_subtreemass[1]], rel=1e-4)
        turning = np.cross(data.xmat[1].reshape(3, 3)[:, 2], force)  # with a lever of 1 m along its own z axis
        lever = torque @ turning / (turning @ turning)
        assert 0 < lever < env.task.height and torque == pytest.approx(lever * turning, abs=1e-3)

    env.task.before_evaluation(env.sim)
    env.step(constant(env))
    assert not env.sim.xfrc_applied.any()


def test_the_hoist_lets_go_of_a_robot_that_ends_its_episodes_standing_and_of_no_other():
    env = make({"max_episode_seconds": 0.04}, 2)
    env.task.before_training(env.sim)
    shares = []
    for _ in range(20):
        env.sim.write("qpos", env.sim.tensor(env.sim.model.key_qpos[0]), only(env, 0))
        shares.append([env.step(constant(env)) for _ in range(2)][-1].info["metrics"]["hoist"].tolist())
    assert shares[1] == pytest.approx([0.66, 0.7]) and shares[-1] == pytest.approx([0, 0.7])


def test_success_needs_standing_still_at_the_end_and_no_limit_broken_on_the_way():
    env = make({"max_episode_seconds": 2.0, "max_joint_speed": 3})
    lying = env.sim.qpos.clone()
    lying[:, 3:7], lying[:, 2] = env.sim.tensor([0, 1, 0, 0]), 0.2
    stand_up(env)
    env.sim.write("qpos", lying, only(env, 1))
    for step in range(100):
        if step == 10:
            env.sim.write("qvel", 200.0, only(env, 2), joint=env.task.joints[2])
        if step == 90:
            env.sim.write("qvel", env.sim.qvel + 0.5 * torch.eye(env.sim.model.nv)[1], only(env, 3))
        result = env.step(constant(env))
    metrics = {name: x.tolist() for name, x in result.info["metrics"].items()}
    assert result.truncated.all() and metrics["success"] == [True, False, False, False]
    assert metrics["stands"] == [True, False, True, False] and metrics["over_limit"][::2] == [False, True]


@pytest.mark.slow
@pytest.mark.parametrize("maker", [make, make_biped])
def test_no_host_read_and_replay_equals_eager_steps(warp, maker):
    replayed, eager = (maker(num_envs=3, max_episode_seconds=0.06, graphs=x, **warp) for x in ("on", "off"))
    with host_reads() as reads:
        steps = rollout(eager, 5)
    assert reads == []
    assert_same(rollout(replayed, 5), steps)


@pytest.mark.slow
def test_it_exports_as_a_controller_that_starts_as_the_robot_lies():
    path = unilab.export(tiny_run("getup", iterations=0).dir, format="controller")
    result = python(ROOT / "examples/run_controller.py", path, "--get-up", "--seconds", "0.5")
    assert "Ran for 0.5 s" in result.stdout, result.stderr
    assert float(re.search(r"height went from (\S+)", result.stdout)[1]) < 0.7 * make().task.height


@pytest.mark.release
def test_go2_learns_to_get_up(capsys):
    menagerie("unitree_go2")
    cli(capsys, "train", "task=getup", "task.robot=menagerie:unitree_go2", "backend=cpu", "run_dir=run")
    assert cli(capsys, "eval", "run", "env.seed=1")["metrics"]["success"] > 0.9


def test_the_envs_own_episode_length_keeps_the_symmetry():
    env = unilab.make("getup", num_envs=2, backend="cpu", max_episode_seconds=1.0)
    assert env.task.mirror_symmetry(env.sim) is not None


def test_an_episode_too_short_for_success_is_pointed_out(caplog):
    make({"max_episode_seconds": 0.3})
    assert "No episode of 0.3 s can succeed" in caplog.text
