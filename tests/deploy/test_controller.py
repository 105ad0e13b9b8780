"""An exported controller, run by onnxruntime on plain MuJoCo's state, gives the targets that its env gives."""

import json
from pathlib import Path

import mujoco
import numpy as np
import onnxruntime
import pytest
import torch
import yaml

import unilab
from motion_support import clip_options, qpos_at, save_library
from support import ROOT, cli, cli_error, menagerie, require_gl, tiny_run
from unilab.deploy.hardware import Hardware
from unilab.deploy.kinematics import Kinematics
from unilab.robots import Actions, EndEffectorAction, rotations
from unilab.tasks.cartpole import Cartpole
from unilab.tasks.reach import Reach
from unilab.tasks.velocity import Velocity

READINGS = ["gyro", "quat", "joint_positions", "joint_velocities"]
slow = pytest.mark.slow


def lively_run(task, options=None, **settings):
    """Its actions are large enough to show a wrong observation, and to meet the clamps."""
    run = tiny_run(task, options, iterations=0, **settings)
    checkpoint = torch.load(path := run.dir / "checkpoint_000000.pt")
    weights = checkpoint["learner"]["actor_state_dict"]
    last = [name for name, x in weights.items() if x.ndim == 2][-1]
    weights[last] = torch.randn(weights[last].shape, generator=torch.Generator().manual_seed(0)) / 4
    torch.save(checkpoint, path)
    return run


def metadata(session):
    return {key: json.loads(x) for key, x in session.get_modelmeta().custom_metadata_map.items()}


def readings(env, joints):
    data = mujoco.MjData(env.sim.model)
    data.qpos[:], data.qvel[:] = env.sim.qpos[0], env.sim.qvel[0]
    own = {"joint_positions": [data.joint(x).qpos[0] for x in joints]}
    return own | {
        "joint_velocities": [data.joint(x).qvel[0] for x in joints],
        "gyro": data.qvel[3:6],
        "quat": data.qpos[3:7],
    }


def episode(run, options=None, steps=60, stop=()):
    """For each step: the readings and the policy's terms, and the targets that the env then gives its servos."""
    env, policy = unilab.load(run, options, num_envs=1, backend="cpu", randomize=[], seed=3)
    env.task.before_evaluation(env.sim)
    obs, _ = env.reset()
    model = env.sim.model
    for step in range(steps):
        terms = {name: obs["policy"][0, list(x)] for name, x in env.layout.newest_columns("policy").items()}
        now = readings(env, [model.joint(x).name for x in model.actuator_trnid[:, 0]])
        if stop:
            env.task.steer([0, 0, 0] if step in stop else [0.3, 0, 0.2])
        obs, _, terminated, truncated, _ = env.step(policy(obs))
        if terminated or truncated:
            assert step > 8
            return
        low, high = np.where(model.actuator_ctrllimited[:, None], model.actuator_ctrlrange, [-np.inf, np.inf]).T
        yield terms | now, env.sim.ctrl[0].numpy().clip(low, high)


def assert_gives_the_envs_targets(run, inputs, options=None, change=lambda x: x, **how):
    session = onnxruntime.InferenceSession(unilab.export(run, format="controller"))
    assert [x.name for x in session.get_inputs()] == [*inputs, "state"]
    assert all(x.shape[0] == 1 and x.type == "tensor(float)" for x in (*session.get_inputs(), *session.get_outputs()))
    state, seen = np.zeros(session.get_inputs()[-1].shape, np.float32), []
    for given, expected in episode(run, options, **how):
        feed = {name: np.float32(x)[None] for name, x in change(given).items() if name in inputs}
        targets, state = session.run(["targets", "next_state"], feed | {"state": state})
        np.testing.assert_allclose(targets[0], expected, atol=2e-4)
        seen.append(expected)
    assert np.ptp(seen, axis=0).max() > 0.05
    return metadata(session)


class Footwork(Velocity):
    """A term from kinematics, one with a state of its own, and a filter on the action."""

    def setup(self, sim):
        super().setup(sim)
        self.smooth, self.tilt = sim.buffer("smooth", self.num_actions), sim.buffer("tilt", 1)

    def act(self, sim, action):
        return super().act(sim, self.smooth.lerp_(action, 0.6))

    def measure(self, sim):
        super().measure(sim)
        self.tilt.copy_(torch.maximum(self.tilt, 1 - sim.sensor("up")[:, 2:]))

    def observe(self, sim):
        groups, base = super().observe(sim), self.walker.base
        foot = rotations.unrotate(base.quat, sim.sensor("foot0_position") - base.position)
        groups["policy"] |= {
            "foot": foot,
            "worst_tilt": self.tilt,
            "speed": sim.sensor("velocity").norm(dim=1, keepdim=True),
        }
        return groups


class ByIk(Reach):
    def setup(self, sim):
        super().setup(sim)
        self.by_ik = Actions(EndEffectorAction(self.arm))
        self.num_actions = self.by_ik.size

    def act(self, sim, action):
        return self.by_ik(action)


def test_a_walker_that_stops_and_sets_off():
    run = lively_run("velocity")
    meta = assert_gives_the_envs_targets(run, [*READINGS, "command"], {"noise": 0}, stop=range(4, 30))
    task = unilab.load(run, num_envs=1)[0].task
    assert (meta["joints"], meta["control_period"], meta["format_version"]) == (task.joints, 0.02, 1)
    for key, expected in {"kp": task.kp, "kd": task.kd, "default_pose": task.pose}.items():
        assert meta[key] == pytest.approx([expected[x] for x in task.joints], abs=1e-5)


@slow
def test_a_subclass_needs_no_more_code_and_what_a_robot_cannot_know_is_an_input():
    run = lively_run(Footwork, {"height_scan": True}, algo={"name": "ppo_recurrent", "symmetry": False})
    assert_gives_the_envs_targets(run, [*READINGS, "command", "height_scan", "speed"], {"noise": 0})


@slow
def test_a_motion_is_performed_from_any_heading():
    def turned(given):
        mujoco.mju_mulQuat(quat := np.zeros(4), np.array([np.cos(1), 0, 0, np.sin(1)]), given["quat"])
        return given | {"quat": quat}

    assert_gives_the_envs_targets(lively_run("tracking"), READINGS, {"noise": 0}, turned)


@slow
def test_a_general_tracker_performs_a_new_motion_from_its_rows_and_from_any_heading(capsys):
    run, new = lively_run("tracking", save_library()), clip_options(qpos_at(np.arange(90) / 50, 2.5), "file.npy")
    exported = cli(capsys, "export", run.dir, "format=reference", "task.motion=file.npy", "out=rows.npz")
    rows = iter(np.load(exported["path"])["file"])

    def turned(given):
        mujoco.mju_mulQuat(quat := np.zeros(4), np.array([np.cos(1), 0, 0, np.sin(1)]), given["quat"])
        return given | {"quat": quat, "reference": next(rows)}

    assert_gives_the_envs_targets(run, [*READINGS, "reference"], new | {"noise": 0}, turned)
    assert unilab.export(run).stat().st_size < 100_000  # with no tables
    assert "has none" in cli_error(capsys, "export", tiny_run(iterations=0).dir, "format=reference")


@slow
@pytest.mark.parametrize("task", ["reach", ByIk])
def test_an_arm_needs_only_its_encoders_and_its_target(task):
    assert_gives_the_envs_targets(lively_run(task), [*READINGS[2:], "target"])


@slow
def test_an_image_is_an_input():
    require_gl()
    path = unilab.export(ROOT / "tests/fixtures/cnn_v1", "pixels.onnx", format="controller", trust_code=True)
    assert any(len(x.shape) == 4 for x in onnxruntime.InferenceSession(path).get_inputs())


class CountsInPython(Cartpole):
    def observe(self, sim):
        self.calls = getattr(self, "calls", 0) + 1
        return {"policy": {"cart": sim.qpos[:, :1], "count": sim.qpos[:, :1] + self.calls}}


class Branches(Cartpole):
    def act(self, sim, action):
        return action if sim.qpos[0, 0] < 5 else -action


class Draws(Cartpole):
    def observe(self, sim):
        return {"policy": {"cart": sim.qpos[:, :1] + 0.01 * torch.randn(sim.num_envs, 1)}}


class Peeks(Cartpole):
    def observe(self, sim):
        return {"policy": {"cart": sim.qpos[:, :1]}}

    def act(self, sim, action):
        return 0.1 * action + 0.01 * sim.qpos[:, 1:]


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        (CountsInPython, "the term 'count' was off"),
        (Branches, "act.*py:.*reads"),
        (Peeks, "simulator's qpos"),
        (Draws, "sim.normal"),
    ],
)
def test_what_would_differ_on_a_robot_is_refused(task, cause):
    run = tiny_run(task, iterations=0)
    with pytest.raises(unilab.ConfigError, match=cause):
        unilab.export(run, format="controller")
    assert not list(run.dir.glob("*.onnx*"))


SCENE = """<mujoco><worldbody><body mocap="true" pos="1 0 0"><site name="goal" pos="0 .1 0"/></body>
<body pos="0 0 1"><freejoint/><geom size=".1" pos=".1 0 0"/><site name="imu" euler="10 20 30"/>
  <body pos=".2 0 0" euler="0 30 0"><joint name="hinge" pos="0 .1 0" axis="1 1 0" ref="20"/><joint type="slide"/><geom size=".05"/>
    <body name="tip" pos="0 .3 0"><joint type="ball" pos=".1 0 0"/><geom name="end" type="box" size=".1 .2 .3" euler="5 0 40"/>
      <site name="tip" pos="0 0 .2" euler="0 50 0"/></body></body></body></worldbody>
<sensor><gyro site="tip"/><jointpos joint="hinge"/><jointvel joint="hinge"/><frameyaxis objtype="geom" objname="end"/>
  <framepos objtype="site" objname="goal" reftype="site" refname="imu"/><framequat objtype="body" objname="tip" reftype="xbody" refname="tip"/>
  <frameangvel objtype="site" objname="tip" reftype="site" refname="imu"/><velocimeter site="imu"/></sensor></mujoco>"""  # noqa: E501


def test_the_kinematics_are_mujocos():
    data, rng = mujoco.MjData(model := mujoco.MjModel.from_xml_string(SCENE)), np.random.default_rng(0)
    data.qpos[:], data.qvel[:] = rng.normal(size=model.nq), rng.normal(size=model.nv)
    mujoco.mj_normalizeQuat(model, data.qpos)
    mujoco.mj_forward(model, data)
    own = Kinematics(
        model, {x: torch.tensor(getattr(data, x)).float() for x in ("qpos", "qvel", "mocap_pos", "mocap_quat")}
    )
    frames = [f"{kind}{x}" for kind in ("x", "xi", "geom_x", "site_x") for x in ("pos", "quat")]
    for name in (*frames, "xanchor", "xaxis", "subtree_com", "cvel"):
        np.testing.assert_allclose(torch.stack(own.field(name)), getattr(data, name), atol=1e-5, err_msg=name)
    np.testing.assert_allclose(torch.cat([x for _, x in own.sensors()]), data.sensordata[:-3], atol=1e-5)


@slow
def test_unitrees_runtime_gives_the_envs_targets_through_a_stop(capsys):
    menagerie("unitree_go2")
    run = lively_run("velocity", {"robot": "menagerie:unitree_go2", "action_scale": 0.1})
    cli(capsys, "export", run.dir, "format=unitree", "out=to/robot")
    cfg = yaml.safe_load(Path("to/robot/params/deploy.yaml").read_text())
    session = onnxruntime.InferenceSession("to/robot/exported/policy.onnx")
    assert cfg["joint_ids_map"] == [3, 4, 5, 0, 1, 2, 9, 10, 11, 6, 7, 8]  # the SDK has the right legs first
    output, past, action = np.zeros(12), {}, cfg["actions"]["JointPositionAction"]
    for step, (given, expected) in enumerate(episode(run, {"noise": 0, "push_speed": 0}, 110, range(20, 90)), 1):
        mujoco.mju_quat2Mat(axes := np.zeros(9), given["quat"])
        phase = 2 * np.pi * step * cfg["step_dt"] / cfg["observations"]["gait_phase"]["params"]["period"]
        now = {"base_ang_vel": given["gyro"], "projected_gravity": -axes[6:], "velocity_commands": given["command"]}
        now |= {"joint_pos_rel": np.subtract(given["joint_positions"], cfg["default_joint_pos"]), "last_action": output}
        now |= {"joint_vel_rel": given["joint_velocities"], "gait_phase": [np.sin(phase), np.cos(phase)]}
        for name, term in cfg["observations"].items():
            past[name] = [*past.get(name, [now[name]] * term["history_length"])[1:], now[name]]
        ((output,),) = session.run(
            None, {"obs": np.concatenate([x for y in past.values() for x in y], dtype=np.float32)[None]}
        )
        targets = (action["offset"] + output * action["scale"]).clip(*np.transpose(action["clip"]))
        np.testing.assert_allclose(targets, expected, atol=2e-4)
    assert step == 110


class Late(Velocity):
    def observe(self, sim):
        return {"policy": super().observe(sim)["policy"] | {"timer": (sim.episode_step[:, None] > 700).float()}}


class Compass(Velocity):
    def observe(self, sim):
        return {"policy": super().observe(sim)["policy"] | {"heading": sim.sensor("forward")}}


@slow
@pytest.mark.parametrize(
    ("task", "options", "cause"),
    [
        ("velocity", {"robot": None}, "Go2 and G1"),
        ("velocity", {"height_scan": True}, "'height_scan'"),
        (Compass, {}, "'heading'"),
        (Late, {}, "'timer'"),
    ],
)
def test_what_unitrees_format_cannot_hold_is_refused(capsys, task, options, cause):
    menagerie("unitree_go2")
    run = lively_run(task, {"robot": "menagerie:unitree_go2", "can_stand": False} | options, algo={"symmetry": False})
    assert cause in cli_error(capsys, "export", run.dir, "format=unitree")
    assert not (run.dir / "unitree").exists()


def test_a_geared_motors_top_speed_and_stall_torque_are_those_at_its_joint():
    model = mujoco.MjModel.from_xml_string(
        """<mujoco><option integrator="implicitfast"/>
        <worldbody><body><joint name="axle"/><geom size="0.1"/></body></worldbody>
        <actuator>
          <dcmotor joint="axle" gear="4" motorconst="0.5" resistance="2" input="pos" controller="50 0 0 0 0 12"/>
        </actuator></mujoco>"""
    )
    described, data = Hardware(model).describe(), mujoco.MjData(model)
    data.ctrl = 1e6
    mujoco.mj_forward(model, data)
    assert described["stall_torque"] == pytest.approx(data.qfrc_actuator)
    mujoco.mj_step(model, data, 2000)
    assert described["max_speed"] == pytest.approx(data.qvel, rel=1e-3)
