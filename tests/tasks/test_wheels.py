"""Robots on wheels: made-up ones whose rolling has a closed form, and the real ones that can be had."""

import json
import os
from pathlib import Path

import mujoco
import numpy as np
import onnxruntime
import pytest
import torch

import unilab
from legged_support import CALM, QUADRUPED, link, make, robot
from support import ROOT, cli_error, constant, host_reads, only, python, rollout, tiny_run

RADIUS = 0.08
TYRE = f'type="cylinder" size="{RADIUS} 0.02" zaxis="0 1 0"'


def wheeled(corners=4, legs=True, abduction=True, tyre=TYRE, axle=""):
    limbs, names = "", []
    for index, (x, y) in enumerate([(x, y) for x in ((0.2, -0.2) if corners == 4 else (0,)) for y in (0.17, -0.17)]):
        place = "0.1 0 -0.15" if legs else f"{x} {y} -0.05"
        limb = f'<body pos="{place}"><joint name="wheel{index}" {axle}/><geom {tyre}/></body>'
        if legs:
            knee = link(f"knee{index}", "0.08 0 -0.12", limb, "-0.1 0 -0.15")
            limb = link(f"hip{index}", "-0.1 0 -0.15", knee, "0 0 0" if abduction else f"{x} {y} 0")
        if legs and abduction:
            limb = link(f"out{index}", "0.01 0 0", limb, f"{x} {y} 0", 'axis="1 0 0"')
        limbs += limb
        names += [f"{x}{index}" for x in ["out"] * (legs and abduction) + ["hip", "knee"] * legs + ["wheel"]]
    return robot("0.2 0.1 0.03" if corners == 4 else "0.06 0.1 0.03", limbs, names)


@pytest.mark.parametrize("shape", [{}, {"legs": False}, {"tyre": f'type="sphere" size="{RADIUS}"'}])
def test_a_wheels_action_is_a_speed_and_the_robot_rolls_at_that(shape):
    env = make(wheeled(**shape))
    task = env.task
    assert task.wheels == [f"wheel{i}" for i in range(4)] and task.forward_speed == (-1.5, 1.5)
    action = env.sim.tensor([1.0 * (name in task.wheels) for name in task.joints]).expand(4, -1)
    steps = [env.step(action) for _ in range(100)]
    assert not any(step.terminated.any() for step in steps)
    speed = RADIUS * task.action_scale["wheel0"]
    assert env.sim.sensor("velocity")[:, 0].tolist() == pytest.approx([speed] * 4, rel=0.05) and speed > 0.4
    for _ in range(50):
        env.step(constant(env))
    assert env.sim.qvel[:, :2].abs().max() < 0.01


@pytest.mark.parametrize("shape", [{"tyre": 'type="box" size="0.08 0.02 0.08"'}, {"axle": 'range="-60 60"'}])
def test_a_foot_that_is_not_round_or_cannot_turn_for_ever_is_no_wheel(shape):
    assert make(wheeled(**shape)).task.wheels == [] == make(QUADRUPED).task.wheels


def test_the_policy_and_the_reward_ignore_a_wheels_angle():
    envs = [make(wheeled()) for _ in range(2)]
    envs[1].sim.write("qpos", envs[1].sim.joint("wheel2").qpos + 40, only(envs[1], 0, 1, 2, 3), joint="wheel2")
    first, second = (env.step(constant(env)) for env in envs)
    torch.testing.assert_close((first.obs, first.reward), (second.obs, second.reward), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("shape", "sideways"),
    [({}, True), ({"abduction": False}, False), ({"legs": False}, False), ({"corners": 2}, False)],
)
def test_only_a_robot_that_can_step_aside_is_asked_to_and_gets_a_clock(shape, sideways):
    env = make(wheeled(**shape), num_envs=200)
    assert (env.task.command[:, 1] != 0).float().mean() == pytest.approx(0.5 * sideways, abs=0.1 * sideways)
    assert ("clock" in env.layout.observations["policy"]) == sideways


def test_rolling_ahead_asks_for_no_step():
    env = make(wheeled(), num_envs=2)
    env.task.steer([[1.0, 0, 0.5], [0, 0.3, 0]])
    clocks, lifts = [], []
    for _ in range(40):
        clocks.append(env.step(constant(env)).obs["policy"][:, list(env.layout.newest_columns("policy")["clock"])])
        lifts.append(env.task.rewards(env.sim)["foot_lift"])
    clocks, lifts = torch.stack(clocks), torch.stack(lifts)
    assert not clocks[:, 0].any() and not lifts[:, 0].any()
    assert clocks[:, 1].abs().max() > 0.9 and lifts[:, 1].mean() < -0.1


def test_two_wheels_are_put_under_the_centre_of_mass():
    env = make(wheeled(corners=2).replace('size="0.06 0.1 0.03"', 'size="0.06 0.1 0.03" pos="0.08 0 0"'))
    data = mujoco.MjData(env.sim.model)
    mujoco.mj_resetDataKeyframe(env.sim.model, data, 0)
    mujoco.mj_forward(env.sim.model, data)
    assert data.subtree_com[1, 0] == pytest.approx(data.joint("wheel0").xanchor[0], abs=0.01)


def test_wheels_can_be_named_or_turned_off_and_a_wrong_name_is_refused(capsys):
    assert make(wheeled(), wheels=[]).task.kp["wheel0"] > 0
    assert make(wheeled(axle='range="-600 600"'), wheels=["wheel1"]).task.wheels == ["wheel1"]
    with pytest.raises(unilab.ConfigError, match=r"'wheel1', which stops at \[-1.05, 1.05\] rad"):
        make(wheeled(axle='range="-60 60"'), wheels=["wheel1"])
    error = cli_error(capsys, "train", "task=velocity", "task.robot=robot.xml", "task.wheels=[whel1]")
    assert "'whel1'" in error and "wheel1" in error


@pytest.mark.slow
@pytest.mark.parametrize("shape", [{}, {"corners": 2}, {"legs": False}])
def test_a_wheeled_robot_exports_as_a_controller_that_the_example_runs(shape):
    Path("robot.xml").write_text(wheeled(**shape))
    path = unilab.export(tiny_run("velocity", {"robot": "robot.xml"}, iterations=0).dir, format="controller")
    meta = {k: json.loads(x) for k, x in onnxruntime.InferenceSession(path).get_modelmeta().custom_metadata_map.items()}
    assert meta["target_kinds"] == ["velocity" if "wheel" in x else "position" for x in meta["joints"]]
    result = python(ROOT / "examples/run_controller.py", path, "--seconds", "0.2")
    assert "Ran for 0.2 s" in result.stdout, result.stderr


@pytest.mark.release
def test_wheels_roll_alike_on_both_engines_with_no_host_read(warp):
    ours, theirs = make(wheeled()), make(wheeled(), **warp)
    for field in ("qpos", "qvel"):
        theirs.sim.write(field, getattr(ours.sim, field).to(theirs.sim.device), only(theirs, 0, 1, 2, 3))
    action = ours.sim.tensor([1.0 * ("wheel" in name) for name in ours.task.joints]).expand(4, -1)
    for _ in range(30):
        ours.step(action), theirs.step(action.to(theirs.device))
    np.testing.assert_allclose(theirs.sim.qpos[:, :3].cpu(), ours.sim.qpos[:, :3], atol=2e-3)
    with host_reads() as reads:
        steps = rollout(theirs, 3)
    assert reads == [] and len(steps) == 3


def test_a_urdfs_wheel_with_no_range_turns_freely():
    if not (path := Path(os.getenv("URDF_ROOT", ""), "wl/urdf/wl.urdf")).exists():
        pytest.skip("needs URDF_ROOT")
    task = unilab.make("velocity", {"robot": str(path), **CALM}, num_envs=1, backend="cpu").task
    assert task.wheels == ["l_wheel_Joint", "r_wheel_Joint"] and task.top_speeds == (1.5, 0)


def test_a_parked_robot_sees_how_far_its_wheels_have_rolled_and_keeps_its_symmetry():
    env = make(wheeled(legs=False), num_envs=2)
    env.task.steer([[0, 0, 0], [0.5, 0, 0]])
    for step in range(80):
        if step == 60:
            before = env.sim.qpos[0, 7:].clone()
        obs = env.step(constant(env, 0.2 * (step >= 60))).obs["policy"]
    rolled = obs[:, env.layout.observations["policy"]["rolled"]]
    assert (
        rolled[0].tolist() == pytest.approx((env.sim.qpos[0, 7:] - before).tolist(), abs=0.02) and not rolled[1].any()
    )
    assert rolled[0].min() > 0.3 and env.task.mirror_symmetry(env.sim).observations["rolled"].order == [1, 0, 3, 2]


def test_wheels_whose_motors_have_a_top_speed_are_randomised_too():
    Path("robot.xml").write_text(wheeled(legs=False))
    env = unilab.make("velocity", {"robot": "robot.xml", "motors": {"max_speed": 10}}, num_envs=8, backend="cpu")
    assert env.task.forward_speed[1] == pytest.approx(0.6 * 10 * RADIUS)
    assert len(env.sim.param("actuator_gainprm").flatten(1).unique(dim=0)) == 8


def test_a_caster_slides_and_props_the_robot_up(caplog):
    caster = '<geom type="sphere" size="0.02" pos="{} 0 -0.11" condim="1" priority="1" mass="0.01"/>'
    wheel = '<body pos="0 0.17'
    xml = wheeled(corners=2, legs=False).replace(wheel, caster.format(0.2) + caster.format(-0.2) + wheel)
    with caplog.at_level("INFO", "unilab"):
        env = make(xml)
    assert "it stands for" in caplog.text and (env.sim.model.geom_condim == 1).sum() == 2
    for _ in range(50):
        env.step(env.sim.tensor([-0.5, 0.5]).expand(4, -1))
    turn = RADIUS * 0.5 * env.task.action_scale["wheel0"] / 0.17
    assert env.sim.sensor("gyro")[:, 2].abs().tolist() == pytest.approx([turn] * 4, rel=0.3)  # tyres scrub


def test_a_car_with_steered_wheels_that_have_no_motor_rolls():
    body = f'<body pos="{{}}"><joint name="{{}}"/><geom {TYRE}/></body>'
    limbs = "".join(body.format(f"-0.2 {y} -0.05", f"rear{i}") for i, y in enumerate((0.17, -0.17)))
    for i, y in enumerate((0.17, -0.17)):
        wheel = body.format("0 0 0", f"front{i}")
        limbs += link(f"steer{i}", "0 0 0.01", wheel, f"0.2 {y} -0.05", 'axis="0 0 1" range="-30 30"')
    env = make(robot("0.2 0.1 0.03", limbs, ["rear0", "rear1", "steer0", "steer1"]))
    assert env.task.top_speeds == (1.5, 0) and "clock" not in env.layout.observations["policy"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["task=velocity", "task.forward=y"], "Set task.forward"),
        (["task=velocity", "task.joints=[wheel0,wheel1]"], "['wheel2', 'wheel3']"),
        (["task=velocity", "task.kp=30"], "set task.kd"),
        (["task=getup"], "no limb"),
    ],
)
def test_what_a_cart_cannot_do_is_refused(settings, cause, capsys):
    Path("robot.xml").write_text(wheeled(legs=False))
    assert cause in cli_error(capsys, "train", *settings, "task.robot=robot.xml")


def test_a_stiffness_is_for_the_legs_and_not_the_wheels():
    assert make(wheeled(), kp=70).task.kp == {f"{x}{i}": 70 for i in range(4) for x in ("out", "hip", "knee")}
    with pytest.raises(unilab.ConfigError, match="with a position servo"):
        make(wheeled(), kp={"wheel.*": 70})


def test_a_motion_is_not_tracked_with_wheels_that_take_speeds():
    Path("robot.xml").write_text(wheeled())
    with pytest.raises(unilab.ConfigError, match=r"\['wheel1'\] take speeds. Set task.wheels=\[\]"):
        unilab.make("tracking", {"robot": "robot.xml", "wheels": ["wheel1"]}, num_envs=1, backend="cpu")
