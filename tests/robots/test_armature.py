"""A joint with no armature gets as much as keeps it stable, and a stored run keeps the robot that it had."""

from pathlib import Path

import mujoco
import pytest
import torch
from robot_support import ROTOR, env_of, humanoid_urdf, limbs_urdf

import unilab
from support import menagerie, tiny_run
from unilab.env.scene import rebuilding
from unilab.robots import EndEffectorAction, JointAction, Motors, add_robot

WRIST = ROTOR.replace("0.5 0.5 0.5", "0.001 0.001 0.001").replace(
    '<motor joint="spin" gear="4" ctrlrange="-2 2"/>', '<position joint="spin" kp="500" kv="50" forcerange="-52 52"/>'
)


def peak_speed(env):
    generator, peak = torch.Generator().manual_seed(0), 0
    for _ in range(40):
        env.step(torch.randn(env.num_envs, env.num_actions, generator=generator).to(env.device))
        peak = max(peak, env.sim.qvel.abs().max().item())
    return peak


def added(xml, **options):
    return add_robot(mujoco.MjSpec(), mujoco.MjSpec.from_string(xml), **options)


@pytest.mark.parametrize(("armature", "shakes"), [(None, False), (0, True)])
def test_a_strong_servo_on_a_light_joint_is_calm(armature, shakes, engine):
    env = env_of(
        lambda scene: add_robot(scene, mujoco.MjSpec.from_string(WRIST), armature=armature),
        lambda task, _: [JointAction(task.robot.joints(), scale=0.2)],
        sim_dt=0.005,
        **engine,
    )
    assert peak_speed(env) > 100 if shakes else peak_speed(env) < 4


def test_only_a_joint_that_has_none_and_needs_some_gets_armature(caplog):
    with caplog.at_level("INFO", "unilab"):
        assert added(ROTOR).armature == added(WRIST, control=None).armature == {"spin": 0} and not caplog.text
        assert added(WRIST.replace("axis=", 'armature="0.002" axis=')).armature == {"spin": 0.002}
        assert added(WRIST).armature == added(WRIST, kp=9000).armature == {"spin": 0.17}
    assert "for stability it gets: spin 0.17" in caplog.text


def test_kinovas_arm_is_calm_under_random_end_effector_actions():
    menagerie("kinova_gen3")
    env = env_of(
        lambda scene: add_robot(scene, "menagerie:kinova_gen3"),
        lambda task, _: [EndEffectorAction(task.robot)],
        decimation=10,
        sim_dt=0.005,
    )
    assert peak_speed(env) < 4


@pytest.mark.parametrize("velocity", [30, 0])
def test_a_humanoid_with_light_ankles_takes_the_usual_time_step(velocity, caplog):
    Path("humanoid.urdf").write_text(humanoid_urdf(velocity))
    with caplog.at_level("INFO", "unilab"):
        env = unilab.make("velocity", {"robot": "humanoid.urdf"}, num_envs=4, backend="cpu")
    env.reset()
    armature = env.task.armature["left_ankle_roll"]
    assert env.cfg.sim_dt == (0.005 if velocity else 0.01) and peak_speed(env) < 40
    assert 0.003 < armature == env.sim.model.joint("left_ankle_roll").armature[0] < 0.03
    assert f"left_ankle_roll {armature:g}" in caplog.text and "cannot hold" not in caplog.text


@pytest.mark.parametrize(("task", "limbs"), [("velocity", 4), ("reach", 1)])
def test_a_run_keeps_its_armature_and_speed_limits_under_other_gains(task, limbs):
    Path("robot.urdf").write_text(limbs_urdf(limbs))
    run = tiny_run(task, {"robot": "robot.urdf", "armature": {"hip.*": 0.03}}, iterations=0)
    trained, changed = (unilab.load(run, task_options=x, backend="cpu")[0].sim.model for x in ({}, {"kp": 11}))
    assert trained.dof_armature.tolist() == changed.dof_armature.tolist() and changed.joint("hip0").armature == 0.03
    assert changed.joint("shin0").armature > 0 and changed.actuator("shin0").gainprm[[4, 7]].tolist() == [11, 20]


def test_a_run_that_was_trained_on_mujocos_reading_of_a_urdf_is_rebuilt_so():
    ball = '<link name="ball"><collision><geometry><sphere radius="0.1"/></geometry></collision></link>'
    mount = '<joint name="mount" type="fixed"><parent link="shin0"/><child link="ball"/></joint>'
    extension = '<mujoco><compiler fusestatic="false"/></mujoco>'
    Path("robot.urdf").write_text(limbs_urdf(1).replace("</robot>", f"{ball}{mount}{extension}</robot>"))
    stored = mujoco.MjSpec.from_file("robot.urdf")
    stored.add_actuator(target="hip0", trntype=mujoco.mjtTrn.mjTRN_JOINT, delay=0.012, nsample=12)
    with rebuilding(stored.compile):
        add_robot(scene := mujoco.MjSpec(), "robot.urdf", "arm/", motors=Motors(delay=0.012))
    model = scene.compile()
    assert model.body_mass.tolist() == stored.compile().body_mass.tolist() and model.body("arm/ball").mass > 4
    assert not model.actuator_gaintype.any() and not model.actuator_history[:, 1].any()
