"""Logs are made in plain MuJoCo, with its own delay, from values that the fit is not told."""

import csv
from pathlib import Path

import mujoco
import numpy as np
import pytest
from robot_support import limbs_urdf

import unilab
from legged_support import QUADRUPED
from support import cli, cli_error
from unilab.deploy.logs import read_logs

ARM = """<mujoco><option timestep="0.005" integrator="implicitfast"/><default><geom size=".02" mass=".3"/></default>
<worldbody><body><joint name="hip" axis="0 1 0" {hip}/><geom type="capsule" fromto="0 0 0 .25 0 0"/>
<body pos=".25 0 0"><joint name="knee" axis="0 1 0" {knee}/><geom type="capsule" fromto="0 0 0 .2 0 0"/></body></body>
</worldbody><actuator><position joint="hip" {hip_servo}/><position joint="knee" {knee_servo}/></actuator></mujoco>"""
STOCK = ARM.format(hip='damping="1"', knee='damping="1"', hip_servo='kp="300" kv="2"', knee_servo='kp="300" kv="2"')
DELAY = 'delay="0.022" nsample="5" interp="linear"'
TRUE = ARM.format(
    hip='damping=".2" frictionloss=".15" armature=".02"',
    knee='damping=".1" frictionloss=".06" armature=".008"',
    hip_servo=f'kp="18" kv=".6" {DELAY}',
    knee_servo=f'kp="9" kv=".2" {DELAY}',
)


def write_log(xml, path, seconds=15, moving=1.0):
    """At uneven times, with noisy readings."""
    model, rng = mujoco.MjModel.from_xml_string(xml), np.random.default_rng(0)
    data, joints, phases = mujoco.MjData(model), model.actuator_trnid[:, 0], rng.uniform(0, 6, (3, model.nu))
    names = [model.joint(x).name for x in joints]
    rows = [["time", *(f"{x}.{kind}" for kind in ("target", "position") for x in names)]]
    while data.time < seconds:
        data.ctrl = moving * (np.array([0.5, 0.15, 0.06]) @ np.sin(np.array([[0.9], [5], [17]]) * data.time + phases))
        rows.append(
            [1.7e9 + data.time, *data.ctrl, *data.qpos[model.jnt_qposadr[joints]] + rng.normal(0, 3e-4, model.nu)]
        )
        mujoco.mj_step(model, data, rng.integers(3, 6))
    with Path(path).open("w", newline="") as file:
        csv.writer(file).writerows(rows)


def values(model):
    lost = model.dof_damping - model.actuator_biasprm[:, 2]
    return np.array(
        [model.actuator_gainprm[:, 0], lost, model.dof_frictionloss, model.dof_armature, model.actuator_delay]
    )


def test_known_values_are_recovered_and_what_cannot_be_is_named(capsys):
    Path("arm.xml").write_text(STOCK)
    write_log(TRUE, "log.csv")
    result = cli(capsys, "identify", "robot=arm.xml", "log=log.csv", "out=fitted.xml")
    fitted = mujoco.MjModel.from_xml_path("fitted.xml")
    np.testing.assert_allclose(values(fitted), values(mujoco.MjModel.from_xml_string(TRUE)), rtol=0.1)
    assert result["error_after"] < 0.002 and result["error_before"] > 0.02 and Path(result["plot"]).stat().st_size
    # With no torque limit, the drive's damping and the joint's act alike.
    assert {x.partition(".")[2] for x in result["undetermined"]} <= {"kd", "damping"}
    assert result["determined_sums"] == ["hip", "knee"]


@pytest.mark.slow
def test_gains_that_are_known_stay_and_settle_the_damping():
    Path("arm.xml").write_text(STOCK)
    write_log(TRUE, "log.csv")
    result = unilab.identify("arm.xml", "log.csv", kd={"hip": 0.6, "knee": 0.2})
    assert result["joints"]["hip"]["kd"] == 0.6 and not result["undetermined"]
    assert [x["damping"] for x in result["joints"].values()] == pytest.approx([0.2, 0.1], rel=0.1)


@pytest.mark.parametrize("mix_up", [[0, 3, 4, 1, 2], [0, 1, 2, 3, -4]])
def test_swapped_columns_and_a_wrong_sign_are_refused(mix_up):
    write_log(TRUE, "log.csv", 5)
    header, rows = Path("log.csv").read_text().splitlines()[0], np.loadtxt("log.csv", delimiter=",", skiprows=1)
    np.savetxt("log.csv", rows[:, np.abs(mix_up)] * np.copysign(1, mix_up), delimiter=",", header=header)
    with pytest.raises(unilab.ConfigError, match="moves away"):
        read_logs(Path("log.csv"), {"hip": (-3, 3), "knee": (-3, 3)})


@pytest.mark.slow
def test_a_urdf_with_one_joint_fitted_walks_with_latency_on_all():
    Path("dog.urdf").write_text(limbs_urdf(4))
    write_log(TRUE.replace('"hip"', '"hip0"'), "both.csv", 4, moving=0.3)
    Path("log.csv").write_text(Path("both.csv").read_text().replace("knee.", "other_"))
    unilab.identify("dog.urdf", "log.csv")
    spec = mujoco.MjSpec.from_file("fitted.xml")
    spec.actuators[0].delay, spec.actuators[0].nsample = 0.02, 20  # whatever this log gave
    Path("fitted.xml").write_text(spec.to_xml())
    env = unilab.make("velocity", {"robot": "fitted.xml"}, num_envs=32, backend="cpu")
    assert (env.sim.param("actuator_delay").amax(dim=0) > 0.01).all()


@pytest.mark.slow
def test_a_joint_that_was_never_told_to_move_is_undetermined():
    Path("arm.xml").write_text(STOCK.replace('name="knee" axis="0 1 0"', 'name="knee" axis="1 0 0"'))
    write_log(TRUE.replace('name="knee" axis="0 1 0"', 'name="knee" axis="1 0 0"'), "log.csv", moving=np.array([1, 0]))
    undetermined = unilab.identify("arm.xml", "log.csv")["undetermined"]
    assert {"knee.kp", "knee.armature", "knee.frictionloss"} <= set(undetermined) and "hip.kp" not in undetermined


@pytest.mark.slow
def test_training_keeps_what_was_fitted():
    Path("robot.xml").write_text(QUADRUPED)
    true = mujoco.MjSpec.from_string(QUADRUPED)
    for element in (*true.keys, true.joints[0]):
        true.delete(element)
    for actuator in true.actuators:
        actuator.set_to_position(kp=7, kv=0.9)
        actuator.delay, actuator.nsample, actuator.ctrllimited = 0.016, 20, False
    true.option.disableflags |= mujoco.mjtDisableBit.mjDSBL_CONTACT
    true.option.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST
    write_log(true.to_xml(), "log.csv", 4, moving=0.5)
    fit = unilab.identify("robot.xml", "log.csv")
    env = unilab.make("velocity", {"robot": "fitted.xml"}, num_envs=64, backend="cpu")
    for name, own in fit["joints"].items():
        assert (env.task.kp[name], env.task.kd[name]) == pytest.approx((own["kp"], own["kd"]), rel=1e-4)
        drawn = env.sim.param("dof_damping")[:, env.sim.model.joint(name).dofadr[0]] / own["damping"]
        assert 0.79 < drawn.min() < drawn.max() < 1.26
    assert env.sim.model.actuator_delay == pytest.approx(fit["delay"]) and fit["delay"] == pytest.approx(
        0.016, abs=0.003
    )


RANGES = {"a": (-2, 2), "b.1": (-2, 2)}
CLEAN = "time,a.target,b.1.target,a.position,b.1.position\n" + "".join(
    f"{i / 10},0.5,{i / 40},0.25,-1.5\n" for i in range(30)
)


@pytest.mark.parametrize(
    "saved",
    [
        lambda x: "\ufeff" + x.replace("\n", "\r\n") + "\r\n",
        lambda x: x.replace(",", ";").replace("0.", "0,").replace("1.5", "1,5"),
        lambda x: x.replace(",", "\t"),
        lambda x: "# a note\n# " + x.replace(",", " "),
        lambda x: "".join(f'"{i}", ' + ", ".join(row.split(",")[::-1]) + "\n" for i, row in enumerate(x.splitlines())),
        lambda x: x.replace("time", "Time").replace("\n", ",\n"),
        lambda x: x.replace("0.2,0.5,", "0.2,,") + "3.0,0.5",
    ],
)
def test_a_log_as_people_save_it_reads_as_a_clean_one(saved):
    Path("clean.csv").write_text(CLEAN)
    Path("saved.csv").write_bytes(saved(CLEAN).encode())
    (clean,), (other,) = (read_logs(Path(x), RANGES) for x in ("clean.csv", "saved.csv"))
    assert clean.targets[4].tolist() == [0.5, 0.1] and clean.positions[0].tolist() == [0.25, -1.5]
    np.testing.assert_equal(other[1:], clean[1:])


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("a.target", "aa.target", "no such joint"),
        ("a.position", "a.speed", "one column 'a.position'"),
        ("0.4,0.5,", "0.4,#N/A,", "row 6"),
        ("1.2,0.5,", "0.2,0.5,", "row 14.*goes back"),
        (",-1.5", ",-86", "radians"),
        ("2.9,", "2900,", "in seconds"),
        ("0.25", "", "a.position is empty"),
    ],
)
def test_a_bad_log_is_refused_with_its_cause(old, new, cause):
    Path("log.csv").write_text(CLEAN.replace(old, new))
    with pytest.raises(unilab.ConfigError, match=cause):
        read_logs(Path("log.csv"), RANGES)


@pytest.mark.parametrize("robot", ["arm.xml", "~/arm.xml"])
def test_the_robots_own_file_is_never_overwritten(robot, capsys, monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    Path("arm.xml").write_text(STOCK)
    assert "overwrite" in cli_error(capsys, "identify", f"robot={robot}", "log=x.csv", "out=arm.xml")
