import json
import re
import runpy
from pathlib import Path

import mujoco
import numpy as np
import onnx
import pytest
import torch

import unilab
from legged_support import CALM, QUADRUPED, biped, hexapod, in_world
from motion_support import CLIP, MODEL, STANDING_HEIGHT, clip_options, qpos_at, real_clip, tracking
from support import ROOT, assert_same, cli_error, constant, host_reads, only, rollout, tiny_run
from unilab.cli.main import main
from unilab.motions.start_sampler import StartSampler

# A policy that is normalised and trained on a handful of samples may throw the robot over.
GENTLE = {"steps_per_env": 50, "learning_rate": 1e-4, "desired_kl": None}


def test_episodes_start_in_the_motion_and_its_end_is_a_time_out():
    env = tracking(clip_options() | {"start_at": 1.8})
    assert env.cfg.max_episode_seconds == 2
    np.testing.assert_allclose(env.sim.qpos, qpos_at([1.8, 1.8]), atol=1e-4)
    speeds = [0.05, 0, 0, 0, 0, 0.2, 0, 0.3 * np.sin(5.4), -0.6 * np.sin(5.4)]
    assert env.sim.qvel[0, :9].tolist() == pytest.approx(speeds, abs=3e-3)
    steps = [env.step(constant(env)) for _ in range(10)]
    assert [bool(x.truncated.all()) for x in steps] == [False] * 9 + [True]
    assert [bool(x.info["metrics"]["success"].any()) for x in steps] == [False] * 9 + [True]
    assert not any(x.terminated.any() for x in steps) and env.stats()["termination/motion_end"] == 1


def test_body_error_is_taken_after_aligning_ground_position_and_heading():
    env = tracking(clip_options() | {"start_at": 1.0}, 3)
    states = np.concatenate([qpos_at([1.0], heading) for heading in (2.5, -1.0, 0.3)])
    states[:, :2] += [3, -4]
    states[1, 2] += 0.03
    states[2, 10:13] += 0.3
    env.sim.write("qpos", env.sim.tensor(states), only(env, 0, 1, 2))
    env.task.measure(env.sim)

    def places(qpos):
        (data := mujoco.MjData(MODEL)).qpos[:] = qpos
        mujoco.mj_kinematics(MODEL, data)
        return data.xpos[1:] - [*qpos[:2], 0]

    bent = np.linalg.norm(places(states[2]) - places(qpos_at([1.0])[0]), axis=1).mean()
    metrics = env.task.metrics(env.sim)
    assert metrics["body_error"].tolist() == pytest.approx([0, 0.03, bent], abs=2e-5) and bent > 0.005
    assert metrics["drift"].tolist() == pytest.approx([5] * 3, abs=1e-4)
    assert metrics["heading_error"].tolist() == pytest.approx([2.2, 1.3, 0], abs=1e-4)


@pytest.mark.parametrize("stored", [False, True], ids=["new", "released"])
def test_facing_the_wrong_way_is_no_success(stored):
    options = CALM | {"start_at": 0.02}
    run = ROOT / "tests/fixtures/tracking_v2"
    env = unilab.load(run, options, num_envs=3, backend="cpu")[0] if stored else tracking(options, 3)
    env.task.playlist(env.sim).play(0, env.cfg.max_episode_seconds)  # its last step
    env.reset()
    state = env.sim.qpos.double().numpy()
    for quat, angle in zip(state[:, 3:7], (0.8, 1.2, -3.0), strict=True):
        mujoco.mju_mulQuat(quat, np.array([np.cos(angle / 2), 0, 0, np.sin(angle / 2)]), quat.copy())
    env.sim.write("qpos", env.sim.tensor(state), only(env, 0, 1, 2))
    step = env.step(constant(env))
    assert step.info["metrics"]["success"].tolist() == (~step.terminated).tolist() == [True, False, False]


def test_with_no_action_the_targets_swing_a_leg_on_time_despite_latency():
    times = np.arange(121) / 60
    qpos = qpos_at(np.zeros(121))
    qpos[:, 8:10] += [0.5, -1.0]  # off the ground
    qpos[:, 8] += 0.3 * np.sin(15 * times)

    def error(lead):
        env = tracking(clip_options(qpos) | {"start_at": 0, "lead": lead, "motors": {"delay": 0.02}})
        angles = [env.step(constant(env)) and float(env.sim.qpos[0, 8]) for _ in range(12)]  # then it tips over
        return np.abs(angles - (1.3 + 0.3 * np.sin(15 * 0.02 * np.arange(1, 13))))[3:].mean()

    assert error(0.02) < 0.02 and error(0) > 0.03 and error(None) > 0.03


def test_odometry_follows_the_bases_true_error():
    """The clip slides ahead at 5 cm/s, and the robot's feet stay where they are."""
    qpos = qpos_at(np.zeros(121))
    qpos[:, 0] = 0.05 * np.arange(121) / 60
    env = tracking(clip_options(qpos) | {"start_at": 0})
    obs = [env.step(constant(env)).obs for _ in range(80)][-1]
    behind = (env.sim.qpos[0, :2] - torch.tensor([0.08, 0])).numpy()
    own_frame = np.array([[np.cos(0.3), np.sin(0.3)], [-np.sin(0.3), np.cos(0.3)]])
    slower = env.sim.qvel[0, :3].numpy() - [0.05, 0, 0]  # the base still sways
    expected = [*own_frame @ slower[:2], slower[2], *own_frame @ behind]
    assert behind[0] < -0.07
    np.testing.assert_allclose(obs["policy"][0, env.layout.observations["policy"]["odometry"]], expected, atol=0.006)


def test_a_fall_in_the_last_step_is_no_success():
    env = tracking(clip_options() | {"start_at": 1.98})
    state = env.sim.qpos.clone()
    state[:, 2] += 0.2
    env.sim.write("qpos", state, only(env, 1))
    step = env.step(constant(env))
    assert step.info["metrics"]["success"].tolist() == step.truncated.tolist() == [True, False]
    assert step.terminated.tolist() == [False, True]
    assert step.reward.tolist() == pytest.approx([0, -150], abs=19.9)  # the sum of the other terms' weights


def test_the_policy_sees_neither_its_place_nor_its_speed():
    env = tracking(clip_options() | {"start_at": 0.5})
    shift = torch.nn.functional.pad(torch.ones(3), (0, 16))
    env.sim.write("qpos", env.sim.qpos + shift, only(env, 1))
    env.sim.write("qvel", env.sim.qvel + shift[:18], only(env, 1))
    seen = {group: torch.cat([*x.values()], 1) for group, x in env.task.observe(env.sim).items()}
    torch.testing.assert_close(*seen["policy"], rtol=0, atol=1e-6)
    assert (seen["critic"][0] - seen["critic"][1]).abs().max() > 0.9


def test_the_critics_errors_and_stance_agree_with_plain_mujoco():
    env = tracking(clip_options() | {"start_at": 1.0})
    model, wanted, speed = env.sim.model, qpos_at([1.0])[0], env.sim.qvel[0, :3].numpy().copy()
    state = qpos_at([1.0], 2.5)[0]
    state[10:13] += 0.3
    env.sim.write("qpos", env.sim.tensor(np.tile(state, (2, 1))), only(env, 0, 1))

    def posed(qpos):
        (data := mujoco.MjData(model)).qpos[:] = qpos
        mujoco.mj_forward(model, data)
        feet = np.array([data.site(f"unilab_foot{index}").xpos for index in range(4)])
        axes = data.xmat[1].reshape(3, 3)
        return (feet - qpos[:3]) @ axes, speed @ axes, feet - data.subtree_com[1], np.arctan2(axes[1, 0], axes[0, 0])

    (feet, velocity, stance, yaw), (wanted_feet, wanted_velocity, *_) = posed(state), posed(wanted)
    seen = {name: x[0].numpy() for name, x in env.task.observe(env.sim)["critic"].items()}
    turned = stance[:, :2] @ [[np.cos(yaw), -np.sin(yaw)], [np.sin(yaw), np.cos(yaw)]]
    np.testing.assert_allclose(seen["stance"], turned.ravel(), atol=1e-4)
    np.testing.assert_allclose(seen["foot_errors"], (feet - wanted_feet)[:, :2].ravel(), atol=1e-4)
    np.testing.assert_allclose(seen["velocity_error"], velocity - wanted_velocity, atol=1e-4)
    assert min(np.abs(seen[name]).max() for name in ("foot_errors", "velocity_error")) > 0.02


def test_the_critics_balance_and_foot_turns_agree_with_plain_mujoco():
    env = tracking(clip_options(qpos_at(np.zeros(61))) | {"start_at": 0.5})
    sim, wanted = env.sim, env.sim.qpos[0].numpy().copy()
    state, speed = wanted.copy(), np.zeros(sim.model.nv)
    state[7::3] += 0.2  # each leg's first joint, which is about x
    speed[:3], axes = (0.4, -0.2, 0.1), np.zeros((3, 3))
    mujoco.mju_quat2Mat(axes.ravel(), wanted[3:7].astype(float))
    for name, x in (("qpos", state), ("qvel", speed)):
        sim.write(name, sim.tensor(np.tile(x, (2, 1))), only(env, 0, 1))
    env.backend.refresh()
    env.task.measure(sim)

    def lean(qpos):
        (data := mujoco.MjData(sim.model)).qpos[:] = qpos
        mujoco.mj_forward(sim.model, data)
        feet = [data.site(f"unilab_foot{index}").xpos for index in range(4)]
        return data.subtree_com[1] - env.task.reference.now().loads[0].numpy() @ feet

    seen = {name: x[0].numpy() for name, x in env.task.observe(sim)["critic"].items()}
    error, velocity = (lean(state) - lean(wanted)) @ axes, speed[:3] @ axes
    assert abs(error[1]) > 0.03
    capture = error + velocity * (env.task.height / 9.81) ** 0.5
    np.testing.assert_allclose(seen["balance"], [*error, *capture], atol=2e-3)
    np.testing.assert_allclose(seen["foot_turns"], [0.2, 0, 0] * 4, atol=1e-3)
    np.testing.assert_allclose(seen["foot_velocities"], np.tile(velocity, 4), atol=1e-4)


def test_the_averages_are_of_the_noisy_terms_that_the_policy_saw_and_restart_with_the_episode():
    env = tracking(clip_options() | {"noise": 1, "start_at": 1.9}, 200)
    places, names = env.layout.observations["policy"], ("gyro", "turn", "joint_errors", "last_action")
    steps = [env.step(constant(env) + 0.1 * i) for i in range(1, 6)]
    for name in names:
        expected = sum(0.2 * 0.8 ** (3 - i) * steps[i].obs["policy"][:, places[name]] for i in range(4))
        torch.testing.assert_close(steps[3].obs["policy"][:, places[f"average_{name}"]], expected)
        assert steps[4].truncated.all() and not steps[4].obs["policy"][:, places[f"average_{name}"]].any()
    noise = [(x.obs["policy"][:, :3] - x.obs["critic"][:, :3]).numpy().ravel() for x in steps]  # the gyro's
    np.testing.assert_allclose(np.cov(noise), np.eye(5) * 0.2**2 / 3, atol=2e-3)


def test_starts_gather_before_failures_and_evaluation_takes_the_first_frame():
    env = tracking(clip_options(qpos_at(np.arange(601) / 60)), 1000)
    starts, sim = env.task.reference.starts, env.sim
    assert isinstance(starts, StartSampler)

    def shares():
        env.reset()
        frames = env.task.frame(sim)
        assert int(frames.max()) < 500
        return [float(x.float().mean()) for x in (frames == 0, (frames >= 300) & (frames < 325))]

    assert shares() == pytest.approx([0.1, 0.9 / 20], abs=0.03)
    starts.note(torch.full((1000,), 360), torch.ones(1000, dtype=torch.bool))
    assert shares() == pytest.approx([0.1, 0.3 + 0.6 / 20], abs=0.04)
    env.task.before_evaluation(sim)
    assert shares() == [1, 0]


def test_a_robot_that_cannot_follow_is_started_before_that_place():
    qpos = qpos_at(np.arange(241) / 60)
    qpos[180:190, 2] += 0.3
    env = tracking(clip_options(qpos), 128)
    for _ in range(60):
        env.step(constant(env))
    env.reset()
    assert ((env.task.frame(env.sim) // 25) == 4).float().mean() > 0.18  # 2 to 2.5 s, which would else get 11%


@pytest.mark.slow
def test_no_host_read_and_replay_equals_eager_steps(warp):
    options = clip_options(CLIP[:8]) | {"noise": 1, "push_speed": 0.3, "randomize": None}
    replayed, eager = (tracking(options, 3, graphs=x, **warp) for x in ("on", "off"))
    with host_reads() as reads:
        steps = rollout(eager, 8)
    assert reads == [] and any(step.truncated.any() for step in steps)
    assert_same(rollout(replayed, 8), steps)


def test_an_envs_state_does_not_grow_with_the_motion():
    def size(frames):
        tensors = tracking(clip_options(qpos_at(np.arange(frames) / 60)), 16).state_dict()["tensors"]
        return sum(x.numel() for x in tensors.values())

    assert size(1201) - size(121) == 36  # one failure count for each half second


@pytest.mark.slow
def test_check_says_where_the_motion_breaks_a_limit(capsys):
    qpos = CLIP.copy()
    qpos[60:91, 10] = 0.9
    options = [f"task.{key}={x}" for key, x in clip_options(qpos).items()]
    assert main(["check", "task=tracking", "backend=cpu", *options, "task.max_joint_speed=20"]) == 0
    notes = capsys.readouterr().out
    assert notes.endswith("That leaves out the notes above, so read them too.\n")
    assert "front_right_roll up to 0.2 rad past its joint limits, -0.7 to 0.7 rad, at 1.00 to 1.50 s." in notes
    assert "front_right_roll at up to 45 rad/s, past its speed limit of 20 rad/s, at 0.98 s, 1.50 s." in notes
    env = tracking(clip_options(qpos) | {"motors": {"max_speed": 40}})
    assert "speed limit of 40 rad/s" in env.task.check_notes(env.sim)[1]


def test_check_says_where_the_base_jumps_or_sinks():
    qpos = CLIP.copy()
    qpos[:7, 2] -= 0.1
    qpos[61:, 0] += 5
    env = tracking(clip_options(qpos))
    jump, depth = env.task.check_notes(env.sim)
    assert "250 m/s, at 1.00 s" in jump and "0.100 m into the ground, at 0.00 to 0.10 s" in depth


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (["task.motion=none.csv"], "none.csv does not exist"),
        (["task.motion_fps=30"], "is for a file"),
        (["task.start_at=99"], "not before the motion's end"),
        (["task.bodies=[trnk]"], "Did you mean 'trunk'"),
        (["task.terrain.levels=2"], "Remove task.terrain"),
    ],
)
def test_bad_settings(settings, expected, capsys):
    assert expected in cli_error(capsys, "train", "task=tracking", "backend=cpu", *settings)


def test_the_motion_is_set_on_the_scenes_own_ground_beside_other_free_bodies():
    things = '<geom type="plane" size="0 0 1" pos="0 0 0.5"/>'
    things += '<body pos="2 0 0.6"><freejoint/><geom type="sphere" size="0.1"/></body>'
    Path("scene.xml").write_text(re.sub('qpos="', 'qpos="2 0 0.6 1 0 0 0 ', in_world(QUADRUPED, things)))
    env = tracking(clip_options() | {"robot": "scene.xml", "start_at": 0})
    assert env.sim.qpos[0, [0, 9]].tolist() == pytest.approx([2, 0.5 + STANDING_HEIGHT], abs=1e-4)
    assert env.step(constant(env)).info["metrics"]["body_error"].max() < 0.01


@pytest.mark.parametrize("xml", [QUADRUPED, biped(), hexapod()], ids=["quadruped", "biped", "hexapod"])
def test_the_generated_motion_walks_ahead_with_feet_that_do_not_slide(xml):
    Path("robot.xml").write_text(xml)
    env = tracking({"robot": "robot.xml"})
    model, data, feet = env.sim.model, mujoco.MjData(env.sim.model), []
    for data.qpos[:] in env.task.export_metadata(env.sim)["motion"]["qpos"]:
        mujoco.mj_kinematics(model, data)
        feet.append([data.site(f"unilab_foot{i}").xpos.copy() for i in range(len(env.task.feet))])
    lift, moves = (feet - np.min(feet, axis=0))[..., 2], np.linalg.norm(np.diff(feet, axis=0), axis=2)
    assert (lift.max(axis=0) > 0.02).all() and (np.subtract(feet[-1], feet[0])[:, 0] > 0.3).all()
    assert np.median(moves) < 1e-4 and "keeps to" in env.task.check_notes(env.sim)[0]


@pytest.mark.slow
def test_a_run_needs_no_motion_file_even_with_other_settings():
    run = tiny_run(
        "tracking", clip_options() | {"action_scale": 0.01, "push_speed": 0, "randomize": []}
    )  # so that it cannot fall
    first = unilab.evaluate(run, 2, CALM, backend="cpu")
    Path("clip.npy").unlink()
    assert unilab.evaluate(run, 2, CALM, backend="cpu") == first and first["mean_length"] == 100
    assert unilab.evaluate(run, 2, {"start_at": 1.5}, backend="cpu")["mean_length"] == 25
    assert unilab.evaluate(run, 2, clip_options(CLIP[:61], "short.npy") | CALM, backend="cpu")["mean_length"] == 50
    clip_options(CLIP[:31])  # an edit to the file does not reach the run
    assert unilab.evaluate(run, 2, {"noise": 0}, backend="cpu")["mean_length"] == 100
    assert unilab.train(resume=run.dir, iterations=3).iteration == 3
    model = mujoco.MjSpec.from_file(str(run.dir / "model.mjz")).compile()  # as another MuJoCo would load it
    assert bytes(model.text_data) == bytes(unilab.load(run)[0].sim.model.text_data)


@pytest.mark.slow
@pytest.mark.parametrize(("motors", "action_delay"), [(None, 0), ({"delay": 0.012, "max_speed": 15}, 1)])
def test_the_example_performs_the_motion_from_the_exported_file_as_unilab_does(
    motors, action_delay, monkeypatch, capsys
):
    pytest.importorskip("onnxruntime")
    options = clip_options(np.r_[CLIP[[0] * 240], CLIP[:13]]) | CALM | {"start_at": 0, "motors": motors}
    options["odometry"] = False  # which that example does not compute
    run = tiny_run("tracking", options, env={"obs_history": 2, "action_delay": action_delay}, algo=GENTLE)
    Path("clip.npy").unlink()
    assert main(["export", str(run.dir)]) == 0 and "the metadata gives none" not in capsys.readouterr().out
    path, ours = run.dir / "policy.onnx", unilab.evaluate(run, 1, backend="cpu")["metrics"]
    meta = {x.key: json.loads(x.value) for x in onnx.load(path).metadata_props}
    assert meta["default_pose"] is None and len(meta["task"]["motion"]["qpos"]) == 211
    capsys.readouterr()
    monkeypatch.setattr("sys.argv", ["example", str(path), str(run.dir / "model.mjz")])
    example = runpy.run_path(str(ROOT / "tests/fixtures/tracking_onnx.py"))
    assert float(capsys.readouterr().out.split()[2]) == pytest.approx(ours["body_error"], abs=2e-4)
    env, policy = unilab.load(run, num_envs=1, backend="cpu")
    obs = env.reset()[0]
    for _ in range(209):
        obs = env.step(policy(obs)).obs
    np.testing.assert_allclose(np.concatenate(example["history"]), obs["policy"][0], atol=5e-3)


@pytest.mark.slow
def test_the_quadruped_learns_the_generated_motion():
    before, after = (
        unilab.evaluate(unilab.train("tracking", iterations=x, backend="cpu"), 50, backend="cpu")["metrics"]
        for x in (0, 200)
    )
    assert after["success"] > 0.95 and after["body_error"] < 0.6 * before["body_error"]


@pytest.mark.slow
def test_g1s_arms_are_learned_only_where_they_may_bear_weight():
    rows = np.loadtxt(real_clip("B_HandsUp.csv"), delimiter=",")[:30]
    standing = np.c_[rows[:, :3], rows[:, [6, 3, 4, 5]], rows[:, 7:]]
    lying = standing * 0 + np.r_[0, 0, 0.1, 0.5**0.5, 0, 0.5**0.5, 0, np.zeros(29)]
    for qpos, idle in ((standing, list(range(15, 29))), (lying, None)):
        env = tracking(clip_options(qpos) | {"motion_quat_order": "wxyz"}, task="g1_tracking")
        assert env.task.ignored_columns(env.sim).get("action") == idle


def test_training_alone_has_more_pushes():
    env = tracking(clip_options() | {"push_speed": 0.3, "push_seconds": 0.2}, 1000)
    never = torch.zeros(1000, dtype=torch.bool)
    for prepare, share in (
        (lambda sim: None, 0.1),
        (env.task.before_training, 0.333),
        (env.task.before_evaluation, 0.1),
    ):
        prepare(env.sim)
        env.reset()
        before = env.sim.qvel.clone()
        env.task.advance(env.sim, never, never)
        assert float((env.sim.qvel != before).any(dim=1).float().mean()) == pytest.approx(share, abs=0.04)
