"""A legged robot starts where it could be, senses what is there, and exports what it senses."""

import json
import re
import shutil
from pathlib import Path

import mujoco
import numpy as np
import pytest
import torch

import unilab
from support import ROOT, Box, build, cli, cli_error, constant, presets, python, require_robot_of, rollout, tiny_run
from unilab.tasks.parts import HeightMap
from unilab.tasks.velocity import Velocity

QUADRUPED = (ROOT / "unilab/tasks/models/quadruped.xml").read_text()
CALM = {"robot": "robot.xml", "push_speed": 0, "noise": 0, "randomize": []}
PLATFORMS = "".join(f'<geom type="box" pos="{x} 0 -0.1" size="1 1 0.1"/>' for x in (-1.4, 1.5))


def make(xml, num_envs=16, **options):
    Path("robot.xml").write_text(xml)
    return unilab.make("velocity", CALM | options, num_envs=num_envs, backend="cpu")


def edited(change):
    spec = mujoco.MjSpec.from_string(QUADRUPED)
    change(spec)
    return spec.to_xml()


def test_delayed_servos_do_not_make_the_robot_leap():
    def delay(spec):
        for servo in spec.actuators:
            servo.delay, servo.nsample = 0.02, 8

    env = make(edited(delay))
    start = env.sim.qpos[:, 2].max().item()
    assert max(env.step(constant(env)) and env.sim.qpos[:, 2].max() for _ in range(30)) < start + 0.005


def test_start_noise_keeps_within_a_joints_range():
    def narrow(spec):
        spec.joint("front_left_roll").range = [-0.01, 0.5]

    angles = make(edited(narrow), num_envs=200, action_scale=0.25).sim.joint("front_left_roll").qpos
    assert -0.01 <= angles.min() < 0 and 0.08 < angles.max() <= 0.1


def test_no_foot_starts_in_the_ground():
    sim = make(QUADRUPED, num_envs=200, action_scale=0.4).sim
    data = mujoco.MjData(sim.model)
    for data.qpos[:] in sim.qpos:
        mujoco.mj_fwdPosition(sim.model, data)
        assert data.contact.dist.min(initial=0) > -0.001


def test_a_gap_reads_as_a_deep_drop_and_no_robot_starts_over_it():
    env = make(QUADRUPED.replace("<worldbody>", f"<worldbody>{PLATFORMS}"), height_scan=True)
    xy = torch.tensor([[-1.0, 0], [0, 0], [1, 0], [9, 9]])
    assert env.task.ground(xy).tolist() == pytest.approx([0, -2, 0, -2], abs=1e-5)
    scan = env.get_observations()["policy"][:, env.layout.observations["policy"]["height_scan"]]
    assert scan.max() == pytest.approx(2, abs=0.04) and (env.sim.qpos[:, 0] < -0.65).all()
    assert not any(env.step(constant(env)).terminated.any() for _ in range(50))


def test_no_robot_starts_astride_a_cliff():
    env = make(
        QUADRUPED.replace(
            "<worldbody>",
            '<worldbody><geom type="plane" pos="0 0 -3" size="0 0 1"/>' + PLATFORMS.replace("-1.4", "-1.0"),
        )
    )
    assert not any(env.step(constant(env)).terminated.any() for _ in range(50)) and (env.sim.qpos[:, 2] > 0).all()


def test_a_released_policy_goes_on_seeing_a_gap_as_it_did():
    assert unilab.load(ROOT / "tests/fixtures/velocity_v1", backend="cpu")[0].task.void_depth == 0


def test_a_plane_has_no_edge_and_a_scene_without_ground_is_refused():
    class Surveyed(Box):
        def setup(self, sim):
            self.ground = HeightMap(sim)

    floor = 'type="plane" size="0 0 1"'
    sloped = Box.xml.replace(floor, 'type="plane" size="1 1 1" zaxis="-0.1 0 1"/><geom type="box" size="1 1 0.5"')
    heights = build(Surveyed(xml=sloped)).task.ground(torch.tensor([[0.0, 0], [3, 0], [-500, 7]]))
    assert heights.tolist() == pytest.approx([0.5, 0.3, -50], abs=1e-4)
    with pytest.raises(unilab.ConfigError, match="found no ground"):
        build(Surveyed(xml=Box.xml.replace(floor, f'{floor} contype="0" conaffinity="0"')))


def limit_joints(spec):
    for joint in spec.joints[1:]:
        joint.actfrclimited, joint.actfrcrange = True, [-2, 3]


def test_the_torque_cost_is_of_the_torque_that_was_applied():
    env = make(edited(limit_joints))
    env.step(constant(env, 6.0))
    weight = env.sim.model.body("trunk").subtreemass[0] * 9.81
    assert env.stats()["reward/torque"] == pytest.approx(-0.1 * 12 * 3**2 / (weight * env.task.height) ** 2, rel=1e-4)


def exported(capsys, task="velocity", options=CALM, **settings):
    result = cli(capsys, "export", tiny_run(task, options, iterations=0, **settings).dir)
    return result["path"], result["metadata"]


@pytest.mark.parametrize(
    ("joint", "tendon", "actuator", "limits"),
    [
        ('actuatorfrcrange="-4 8"', "", 'position joint="x" gear="-2" forcerange="-3 3"', [-3, 2]),
        ("", 'actuatorfrcrange="-5 5"', 'position tendon="t"', [-5, 5]),
        ("", "", 'general joint="x" gainprm="3" ctrlrange="-1 2"', [-3, 6]),
        ("", "", 'general joint="x" dyntype="filter" gainprm="5" ctrlrange="-1 1"', [-5, 5]),
        ("", "", 'position joint="x" ctrlrange="-1 2"', None),
    ],
)
@pytest.mark.slow
def test_the_exported_force_range_is_the_tightest_limit(joint, tendon, actuator, limits, capsys):
    xml = f"""<mujoco><worldbody><body><freejoint/><geom size="1"/>
        <body><joint name="x" {joint}/><geom size="1"/></body></body></worldbody>
        <tendon><fixed name="t" {tendon}><joint joint="x" coef="1"/></fixed></tendon>
        <actuator><{actuator}/></actuator></mujoco>"""
    assert exported(capsys, Box, {"xml": xml})[1]["force_range"] == [limits]


def lean(spec):
    qpos = np.array(spec.keys[0].qpos)
    qpos[3:7] = np.cos(0.05), 0, np.sin(0.05), 0
    spec.keys[0].qpos = qpos


def test_the_observations_can_be_rebuilt_from_the_metadata(capsys):
    Path("robot.xml").write_text(edited(lean))
    path, meta = exported(capsys)
    terms = {term["name"]: term for term in meta["observations"]["obs"]}
    env, _ = unilab.load(Path(path).parent)
    obs = rollout(env, 7)[-1].obs["policy"][0].chunk(meta["obs_history"])[-1]
    stock = mujoco.MjData(model := mujoco.MjModel.from_xml_path("robot.xml"))
    stock.qpos[:], stock.qvel[:] = env.sim.qpos[0], env.sim.qvel[0]
    mujoco.mj_kinematics(model, stock)
    mujoco.mju_quat2Mat(to_body := np.zeros(9), terms["gyro"]["frame"]["quat"])
    to_body, joints = to_body.reshape(3, 3), terms["joint_positions"]
    phase = 2 * np.pi * 7 * meta["control_period"] / terms["clock"]["period"]
    rebuilt = {
        "gyro": stock.qvel[3:6] @ to_body,
        "up": stock.body(terms["up"]["frame"]["body"]).xmat[6:] @ to_body,
        "joint_positions": np.hstack([stock.joint(x).qpos for x in joints["joints"]]) - joints["offset"],
        "clock": [np.sin(phase), np.cos(phase)],
    }
    assert abs(to_body[0, 2]) > 0.09
    for name, values in rebuilt.items():
        np.testing.assert_allclose(obs.narrow(0, terms[name]["start"], terms[name]["size"]), values, atol=1e-5)


@pytest.mark.parametrize("name", [x for x in presets() if x not in ("go1", "go1_rough", "g1", "cassie", "walker2d")])
def test_every_shipped_term_says_what_it_is(name):
    require_robot_of(name)
    env = unilab.make(name, {"height_scan": True} if name == "velocity" else None, num_envs=1, backend="cpu")
    described = json.loads(json.dumps(env.task.export_metadata(env.sim)))["observations"]
    for group in env.layout.observations.keys() - {"critic"}:
        for term, place in env.layout.observations[group].items():
            assert described[term]["units"] and described[term]["formula"]
            assert (
                term == "pole"
                or len(described[term].get("joints", range(place.start, place.stop))) == place.stop - place.start
            )


class Rescaled(Velocity):
    def observe(self, sim):
        groups = super().observe(sim)
        return groups | {"policy": groups["policy"] | {"gyro": 0.25 * groups["policy"]["gyro"], "time": sim.time}}


def test_a_term_that_a_subclass_changed_is_not_described_as_its_bases(capsys):
    terms = exported(capsys, f"{__name__}:Rescaled", {})[1]["observations"]["obs"]
    assert [term["name"] for term in terms if term["formula"] is term["scale"] is None] == ["gyro", "time"]


def as_motors(spec):
    for actuator in spec.actuators:
        actuator.set_to_motor()
        actuator.gear[0], actuator.inheritrange, actuator.ctrlrange, actuator.forcelimited = 20, 0, [-1, 1], False
    spec.keys[0].ctrl = np.zeros(12)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kp", "scenery", "falls"),
    [
        (None, PLATFORMS.replace("/>", ' rgba="0 0 0 0"/>'), 0),
        (None, '<geom type="sphere" pos="5 0 0" size="0.1"/>', 0),
        (0.5, "", 30),
    ],
    ids=["over a gap", "with no floor", "too weak"],
)
@pytest.mark.slow
def test_the_deployment_example_drives_motors_and_tells_a_collapse(kp, scenery, falls, capsys):
    pytest.importorskip("onnxruntime")
    Path("robot.xml").write_text(edited(as_motors).replace("<worldbody>", f"<worldbody>{scenery}"))
    options = CALM | {"kp": kp, "action_scale": 0.01, "command_seconds": 0.7, "height_scan": True}
    options["joints"] = re.findall(r'<joint name="(\w+knee)"', QUADRUPED)
    path, _ = exported(
        capsys, options=options, env={"obs_history": 2, "action_delay": 1}, algo={"name": "ppo_recurrent"}
    )
    result = python(ROOT / "tests/fixtures/go1_onnx.py", path)
    assert f"; {falls} of 30 episodes fell" in result.stdout, result.stderr


def test_the_deployment_example_takes_a_runs_own_model_with_a_torque_speed_line():
    pytest.importorskip("onnxruntime")
    Path("robot.xml").write_text(QUADRUPED)
    options = CALM | {"action_scale": 0.01, "max_episode_seconds": 1, "motors": {"max_speed": 20, "delay": 0.01}}
    run = tiny_run("velocity", options, iterations=0)
    result = python(ROOT / "tests/fixtures/go1_onnx.py", unilab.export(run), run.dir / "model.mjz")
    assert "; 0 of 30 episodes fell" in result.stdout, result.stderr


@pytest.mark.parametrize("name", ["DOG.XML", "dog.mjcf"])
def test_a_model_may_have_any_suffix_and_finds_what_it_includes(name, capsys):
    Path("mes robots é").mkdir()
    shutil.copy(ROOT / "unilab/tasks/models/quadruped.xml", "mes robots é/body.xml")
    Path("mes robots é", name).write_text('<mujoco><include file="body.xml"/></mujoco>', "utf-8-sig")
    run = tiny_run("velocity", {"robot": f"mes robots é/{name}"}, iterations=0)
    assert (run.dir / "model.mjz").exists() and unilab.load(run)[0].num_actions == 12
    assert f"is a folder. Name a model file in it. Choose from: {min(name, 'body.xml')}" in cli_error(
        capsys, "train", "task=velocity", "task.robot=mes robots é"
    )
