import shutil
from pathlib import Path

import mujoco
import numpy as np
import pytest
import torch

import unilab
from support import ROOT, assert_same, cli, constant, host_reads, menagerie, only, random_actions, rollout

CALM = {"push_speed": 0, "noise": 0, "randomize": []}
ROUGH = {"terrain": {"levels": 2}, "height_scan": True, "push_seconds": 0.1, "command_seconds": 0.1}

PERIOD, TILE = 4.0, 6.0


def make(options=CALM, num_envs=4, **cfg):
    return unilab.make("velocity", options, num_envs=num_envs, **{"backend": "cpu", **cfg})


def term(env, obs, group, name):
    return obs[group][:, env.layout.observations[group][name]]


def ground_height(model, xy):
    data = mujoco.MjData(model)
    data.qpos[2] = -100
    mujoco.mj_kinematics(model, data)
    return 5 - mujoco.mj_ray(model, data, [*xy, 5], [0, 0, -1], None, True, -1, None)


def test_the_tracking_error_is_that_of_the_bases_true_velocity_in_its_own_frame():
    env = make()
    info = rollout(env, 12)[-1].info
    for index, (qpos, qvel, command) in enumerate(zip(env.sim.qpos, env.sim.qvel, env.task.command, strict=True)):
        rotation = np.zeros(9)
        mujoco.mju_quat2Mat(rotation, qpos[3:7].double().numpy())
        velocity = qvel[:3].numpy() @ rotation.reshape(3, 3)
        assert info["metrics"]["tracking_error"][index] == pytest.approx(
            np.hypot(*(command[:2].numpy() - velocity[:2])), abs=1e-5
        )
        assert info["metrics"]["yaw_error"][index] == pytest.approx(abs(command[2] - qvel[5]).item(), abs=1e-5)


def test_commands_cover_their_ranges_and_change_on_time():
    env = make(CALM | {"command_seconds": 0.1, "can_stand": False}, num_envs=500)
    first = env.task.command.clone()
    assert [*first.amin(dim=0), *first.amax(dim=0)] == pytest.approx([-1, -0.5, -1, 1, 0.5, 1], abs=0.03)
    assert torch.equal(term(env, rollout(env, 4)[-1].obs, "policy", "command"), first)
    assert (term(env, rollout(env, 1)[-1].obs, "policy", "command") != first).all()


def test_the_policy_gets_noisy_onboard_senses_and_the_critic_the_truth():
    env = make(CALM | {"noise": 1, "sensor_bias": 0}, num_envs=200)
    layout, obs = env.layout.observations, rollout(env, 3)[-1].obs
    assert layout["critic"].keys() - layout["policy"].keys() == {"velocity", "height", "foot_heights", "foot_contacts"}
    torch.testing.assert_close(term(env, obs, "critic", "gyro"), env.sim.qvel[:, 3:6])
    noise = term(env, obs, "policy", "gyro") - env.sim.qvel[:, 3:6]
    assert (noise.min(), noise.max()) == pytest.approx((-0.2, 0.2), abs=0.01)


def test_pushes_come_at_the_stated_rate_and_size():
    pushed, calm = (make(CALM | {"push_speed": speed, "push_seconds": 0.08}, num_envs=1000) for speed in (0.5, 0))
    calm.sim.write("qpos", pushed.sim.qpos, torch.ones(1000, dtype=torch.bool))
    rollout(pushed, 1), rollout(calm, 1)
    kick = pushed.sim.qvel - calm.sim.qvel
    assert (kick.abs().amax(dim=1) > 1e-3).sum() == pytest.approx(250, abs=55)  # four standard deviations
    assert 0.48 < kick[:, :2].abs().max() < 0.501 and kick[:, 2:].abs().max() < 1e-3


def test_a_fall_ends_the_episode():
    env = make()
    qpos = env.sim.qpos.clone()
    qpos[1, 2:7], qpos[2, 2] = torch.tensor([1, 0, 1, 0, 0]), 0.1  # upside down in the air, and on its belly
    env.sim.write("qpos", qpos, only(env, 1, 2))
    assert env.step(constant(env)).terminated.tolist() == [False, True, True, False]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, ROUGH], ids=["flat", "rough"])
def test_the_task_reads_no_host_and_replays_from_a_tape(warp, options):
    replayed, eager = (make(options, 3, max_episode_seconds=0.16, graphs=x, **warp) for x in ("on", "off"))
    actions = random_actions(eager, 20)
    with host_reads() as reads:
        steps = [eager.step(action) for action in actions]
    assert reads == []
    assert steps[7].truncated.all() and eager.stats()["overflow"] == 0
    if eager.device.type == "cpu":  # on a GPU, footfalls soon magnify rounding; the env's own check covers it there
        assert_same([replayed.step(action) for action in actions], steps)


def test_the_engines_agree_on_a_robots_first_steps(warp_cpu):
    host, warp = (rollout(make({}, **cfg), 8) for cfg in ({}, warp_cpu))
    torch.testing.assert_close(warp, host, atol=5e-3, rtol=0)


def test_the_terrain_has_the_stated_slopes_and_steps():
    model = make(
        {"terrain": {"kinds": ["slopes", "steps"], "levels": 2, "slope_degrees": 10, "step_height": 0.05}}
    ).sim.model
    xs = np.arange(0.31, 1.9, 0.05)
    slope, steps = (np.diff([ground_height(model, [TILE + x, y]) for x in xs]) for y in (0.01, TILE + 0.01))
    np.testing.assert_allclose(np.degrees(np.arctan(slope / 0.05)), 10, atol=1e-3)
    assert steps[steps > 1e-9].tolist() == pytest.approx([0.05] * 4)
    assert ground_height(model, [1.9, TILE]) == pytest.approx(4 * 0.025)  # the easier level


def test_the_height_scan_matches_rays_and_follows_a_reset():
    env = make(CALM | {"terrain": {"kinds": ["slopes", "bumps"]}, "height_scan": True}, num_envs=6)
    rollout(env, 5)
    scans = term(env, env.reset()[0], "policy", "height_scan")
    for scan, qpos in zip(scans, env.sim.qpos.numpy(), strict=True):
        yaw = 2 * np.arctan2(qpos[6], qpos[3])
        points = qpos[:2] + env.task._scan.points.numpy() @ [[np.cos(yaw), np.sin(yaw)], [-np.sin(yaw), np.cos(yaw)]]
        expected = [qpos[2] - ground_height(env.sim.model, point) - env.task.height for point in points]
        np.testing.assert_allclose(scan, expected, atol=0.004)  # the map's cell, times the slope


def test_a_robot_that_leaves_its_tile_is_moved_to_the_same_spot_of_the_pattern():
    env = make(CALM | {"terrain": {"levels": 1}}, num_envs=3)
    qpos = env.sim.qpos.clone()
    qpos[:, 0], qpos[:, 2] = PERIOD / 2 + 0.1, 2.0
    env.sim.write("qpos", qpos, only(env, 0, 1, 2))
    env.step(constant(env))
    assert env.sim.qpos[:, 0].tolist() == pytest.approx([0.1 - PERIOD / 2] * 3, abs=0.01)
    for y in qpos[:, 1].tolist():
        heights = [ground_height(env.sim.model, [0.6 + side * PERIOD / 2, y]) for side in (1, -1)]
        assert heights[0] == pytest.approx(heights[1], abs=1e-6)


def test_the_curriculum_raises_envs_that_track_and_lowers_those_that_fall_or_stay_put():
    still = dict.fromkeys(("forward_speed", "sideways_speed", "yaw_rate"), (0, 0))
    env = make(
        CALM | still | {"terrain": {"kinds": ["bumps"], "bump_height": 0.01}}, num_envs=4, max_episode_seconds=0.2
    )
    level = env.task.curriculum.level.fill_(1)
    env.reset()
    env.task.command[1::2, 0] = env.sim.tensor([1.0, 0.3])  # however small the error of standing still is
    env.sim.write("qpos", env.sim.tensor([TILE, 0, 1, 0, 1, 0, 0]), only(env, 2), joint="root")
    for _ in range(10):
        env.step(constant(env))
    assert level.tolist() == [2, 0, 0, 0]
    assert (env.sim.qpos[:, 0] / TILE).round().tolist() == [2, 0, 0, 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "robot", "actions"),
    [
        ("go1", "unitree_go1", 12),
        ("go1_rough", "unitree_go1", 12),
        ("g1", "unitree_g1", 12),
        ("cassie", "agility_cassie", 10),
    ],
)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_each_preset_steps_soundly(preset, robot, actions):
    menagerie(robot)
    with unilab.make(preset, num_envs=4, backend="mujoco", device="cpu") as env:
        rollout(env, 100)
    assert (env.num_actions, env.dt, env.stats()["diverged"]) == (actions, 0.02, 0)


@pytest.mark.release
@pytest.mark.parametrize(
    ("preset", "robot"), [("go1", "unitree_go1"), ("g1", "unitree_g1"), ("cassie", "agility_cassie")]
)
def test_real_robots_start_alike_on_both_engines(warp_cpu, preset, robot):
    menagerie(robot)
    host, warp = (unilab.make(preset, num_envs=2, **cfg) for cfg in ({"backend": "cpu"}, warp_cpu | {"graphs": "on"}))
    rollout(host, 10), rollout(warp, 10)
    torch.testing.assert_close(warp.sim.qpos, host.sim.qpos, atol=5e-3, rtol=0)  # float32, through a landing
    assert warp.stats()["overflow"] == 0


def test_a_run_keeps_the_inferred_settings_and_needs_no_robot_file(capsys):
    shutil.copy(ROOT / "unilab/tasks/models/quadruped.xml", "dog.xml")
    cli(
        capsys,
        "train",
        "task=velocity",
        "task.robot=dog.xml",
        "task.terrain.levels=1",
        "backend=cpu",
        "iterations=0",
        "run_dir=run",
    )
    rebuilt = unilab.load("run", {"noise": 1.0}, num_envs=4, backend="cpu")[0]
    Path("dog.xml").unlink()
    stored = unilab.load("run", num_envs=4, backend="cpu")[0]
    assert stored.task.feet[0] == "front_left_shank"
    assert_same(rollout(stored, 10), rollout(rebuilt, 10))


@pytest.mark.slow
def test_the_default_robot_learns_to_follow_commands(capsys):
    cli(capsys, "train", "task=velocity", "backend=cpu", "iterations=120", "run_dir=run")
    metrics = cli(capsys, "eval", "run", "backend=cpu", "episodes=32")["metrics"]
    assert metrics["tracking_error"] < 0.2  # standing still scores 0.59
