"""A made-up hand, drawn in any orientation, and the LEAP hand."""

import json
from pathlib import Path

import mujoco
import numpy as np
import onnxruntime
import pytest
import torch
from robot_support import hand

import unilab
from support import ROOT, assert_same, constant, host_reads, menagerie, only, rollout, tiny_run

CALM = {"noise": 0, "randomize": []}


@pytest.mark.parametrize(
    "options", [{}, {"euler": "2.5 -1 0.7"}, {"euler": "3.14159 0 0", "scale": 1.5}, {"wrist": True}]
)
def test_the_palm_is_turned_up_and_holds_a_cube_that_suits_the_fingers(options):
    env = unilab.make("spin", hand(**options) | CALM, num_envs=8, backend="cpu")
    task, model = env.task, env.sim.model
    assert (task.palm, task.fingertips, env.num_actions) == ("plate", [f"f{i}_1" for i in range(4)], 8)
    assert task.cube_size == pytest.approx(0.04 * options.get("scale", 1), rel=0.1)
    assert not any(env.step(constant(env)).terminated.any() for _ in range(30))
    (data := mujoco.MjData(model)).qpos[:] = env.sim.qpos[0]
    mujoco.mj_kinematics(model, data)
    assert data.body("plate").xmat[8] > 0.99
    assert 0 < data.body("cube").xpos[2] - data.body("plate").xpos[2] < task.cube_size


def test_joints_that_share_a_tendons_servo_are_driven_together(caplog):
    text = Path(hand()["robot"]).read_text().replace('<position joint="f0_1" kp="1"/>', "")
    tendon = '<tendon><fixed name="t"><joint joint="f0_1" coef="1"/><joint joint="f0_0" coef="1"/></fixed></tendon>'
    text = text.replace('<position joint="f0_0"', '<position tendon="t"').replace("<actuator>", f"{tendon}<actuator>")
    Path("hand.xml").write_text(text)
    env = unilab.make("spin", {"robot": "hand.xml"} | CALM, num_envs=1, backend="cpu")
    assert env.num_actions == 7 and env.task.joints[0] == "f0_0" and "turn alike" in caplog.text
    for _ in range(20):
        env.step(-torch.eye(7)[:1])
    assert [float(env.sim.joint(x).qpos) for x in ("f0_0", "f0_1")] == pytest.approx([-0.2, -0.2], abs=0.03)


@pytest.mark.parametrize("tilted", [False, True])
def test_a_cube_that_does_not_rest_is_pointed_out(tilted, caplog):
    mounting = {"mounting": [0.9, 0.43, 0, 0]} if tilted else {}
    unilab.make("spin", hand() | mounting, num_envs=1, backend="cpu")
    assert ("does not rest in the hand" in caplog.text) == tilted


@pytest.mark.filterwarnings("error")
def test_the_time_step_suits_a_steep_motor():
    steep = {"motors": {"max_torque": 1, "max_speed": 3}, "armature": 0.001}
    assert unilab.make("spin", hand() | steep, num_envs=1, backend="cpu").task.sim_dt < 2 * 0.0011 * 3 / 1


def test_the_last_pattern_of_a_pose_wins_and_other_fingers_stay_curled():
    pose = unilab.make("spin", hand() | {"pose": {"f0_.": 0.2, "f0_0": 0.4}}, num_envs=1, backend="cpu").task.pose
    assert (pose["f0_0"], pose["f0_1"], pose["f1_0"]) == pytest.approx((0.4, 0.2, 0.7 * 0.8))


def test_the_rate_is_the_cubes_turn_and_a_cube_that_leaves_is_dropped():
    env = unilab.make("spin", hand() | CALM, num_envs=3, backend="cpu")
    pose = env.sim.joint("cube").qpos.clone()
    pose[:, 2] += torch.tensor([0.2, 0.2, -0.1])
    env.sim.write("qpos", pose, only(env, 0, 1, 2), joint="cube")
    env.sim.write(
        "qvel", torch.tensor([[0, 0, 0, 0, 0, x] for x in (1.5, -1.0, 1.5)]), only(env, 0, 1, 2), joint="cube"
    )
    step = env.step(constant(env))
    assert step.info["metrics"]["spin_rate"].tolist() == pytest.approx([1.5, -1, 1.5], abs=1e-3)
    assert step.info["metrics"]["success"].tolist() == [True, False, False]
    assert step.terminated.tolist() == [False, False, True] and env.stats()["termination/dropped"] == 1


def test_each_env_has_its_own_cube_which_is_still_a_cube():
    env = unilab.make("spin", hand(), num_envs=50, backend="cpu")
    geom, body = env.sim.model.geom("cube").id, env.sim.model.body("cube").id
    sizes = env.sim.param("geom_size")[:, geom]
    assert sizes.equal(sizes[:, :1].expand(-1, 3))
    for values in (sizes[:, 0], env.sim.param("body_mass")[:, body], env.sim.param("geom_friction")[:, geom, 0]):
        assert values.max() > 1.1 * values.min()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"robot": "unilab:arm"}, "three fingers or more"),
        ({"fingertips": ["f0_1", "f1_1", "f2_l"]}, "Did you mean 'f2_"),
        ({"palm": "f0_0"}, "hang from task.palm"),
        ({"mounting": [0, 0, 0, 0]}, "no rotation"),
    ],
)
def test_bad_settings(options, expected):
    with pytest.raises(unilab.ConfigError, match=expected):
        unilab.make("spin", hand() | options, num_envs=1, backend="cpu")


@pytest.mark.release
def test_no_host_read_and_replay_equals_eager_steps(warp):
    replayed, eager = (
        unilab.make("spin", hand(), num_envs=3, max_episode_seconds=0.1, graphs=x, **warp) for x in ("on", "off")
    )
    with host_reads() as reads:
        steps = rollout(eager, 5)
    assert reads == []
    assert_same(rollout(replayed, 5), steps)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "more"),
    [("spin", []), (f"{ROOT}/examples/reorient.py:Reorient", ["cube_position", "cube_yaw", "cube_tilt", "to_goal"])],
    ids=["spin", "reorient"],
)
def test_the_controller_needs_the_encoders_and_for_a_goal_the_cubes_pose(task, more):
    run = tiny_run(task, hand(), algo={"estimated_terms": []})
    session = onnxruntime.InferenceSession(unilab.export(run, format="controller"))
    assert {x.name for x in session.get_inputs()} == {"joint_positions", "joint_velocities", "state", *more}
    assert list(json.loads(session.get_modelmeta().custom_metadata_map.get("observations", "{}"))) == more


@pytest.mark.parametrize("side", ["right", "left"])
def test_either_leap_hand_holds_its_cube(side):
    menagerie("leap_hand")
    env = unilab.make("spin", {"robot": f"menagerie:leap_hand/{side}_hand"}, num_envs=16, backend="cpu")
    assert (env.task.palm, env.num_actions) == ("palm", 16) and 0.06 < env.task.cube_size < 0.075
    assert not np.any([env.step(constant(env)).terminated for _ in range(20)])
