import json
from pathlib import Path

import mujoco
import numpy as np
import pytest
import torch

import unilab
from legged_support import QUADRUPED
from support import build, cli, constant, menagerie, tiny_run
from unilab.deploy.margins import Margins
from unilab.deploy.stresses import changed_fields
from unilab.tasks.cartpole import Cartpole

ROTOR = """<mujoco><option timestep="0.002" gravity="0 0 0" integrator="implicitfast"/><worldbody><body name="rotor">
<joint name="spin" damping="0.01"/><geom size=".1" pos=".1 0 0" mass="1"/></body></worldbody>
<actuator><position joint="spin" kp="30" kv="0.1" forcerange="-50 50"/></actuator></mujoco>"""


class Swing(unilab.Task):
    """Its target is fixed, and its start is random."""

    decimation = 20
    max_episode_seconds = 0.4

    def build(self):
        return mujoco.MjSpec.from_string(ROTOR)

    def setup(self, sim):
        self.drawn = sim.buffer("drawn")

    def act(self, sim, action):
        return torch.ones_like(action)

    def observe(self, sim):
        return {"policy": {"angle": sim.qpos}}

    def rewards(self, sim):
        return {"there": (sim.qpos[:, 0] > 0.5) & (sim.episode_step == 1)}

    def metrics(self, sim):
        return {"drawn": self.drawn, "angle": sim.qpos[:, 0]}

    def reset(self, sim, mask):
        self.drawn.copy_(torch.where(mask, sim.uniform(0.0, 1.0, sim.num_envs), self.drawn))


def swing(change=lambda model: None, late=0):
    """Each substep's angle, speed and torque, in plain MuJoCo."""
    change(model := mujoco.MjModel.from_xml_string(ROTOR))
    mujoco.mj_setConst(model, data := mujoco.MjData(model))
    rows = []
    for step in range(200):
        data.ctrl = float(step >= late)
        mujoco.mj_step(model, data)
        rows.append([data.qpos[0], data.qvel[0], data.qfrc_actuator[0]])
    return np.transpose(rows)


def weak(model):
    model.actuator_gainprm *= 0.4
    model.actuator_biasprm *= 0.4


def test_each_condition_is_plain_mujocos_with_the_same_starts_and_margins_see_every_substep(capsys):
    report = cli(capsys, "robustness", tiny_run(Swing, iterations=0).dir, "episodes=3", "out=report.png")
    rows = {(x["name"], x["value"]): x for x in report["conditions"]}
    expected = {
        ("nominal", None): swing(),
        ("latency", 0.05): swing(late=25),
        ("payload", 0.6): swing(lambda model: model.body_mass.__imul__(1.6)),
        ("motor_strength", 0.4): swing(weak),
        ("joint_damping", 3): swing(lambda model: model.dof_damping.__imul__(3)),
        ("noise", 4): swing(),
    }
    for key, (angles, _, _) in expected.items():
        assert rows[key]["metrics"]["angle"] == pytest.approx(angles[19::20].mean(), abs=1e-4), key
    assert rows["pushes", 1.5]["metrics"]["angle"] != pytest.approx(rows["nominal", None]["metrics"]["angle"], abs=1e-4)
    assert len({x["metrics"]["drawn"] for x in rows.values()}) == 1
    assert rows["latency", 0.05]["breaks"] and not rows["friction", 0.3]["breaks"]
    _, speeds, torques = np.abs(swing())
    assert torques[19::20].max() < 0.9 * torques.max()
    figures = [torques.max(), np.sqrt(np.mean(torques**2)), 50, speeds.max()]
    assert list(report["margins"]["spin"].values()) == [*(pytest.approx(x, rel=1e-4) for x in figures), None]
    assert Path("report.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_a_walker_gets_its_own_noise_and_the_same_commands():
    run = tiny_run("velocity", iterations=0)
    conditions = unilab.robustness(run, 2, max_episode_seconds=0.04, backend="cpu")["conditions"]
    errors = {(x["name"], x["value"]): x["metrics"]["tracking_error"] for x in conditions}
    assert errors["noise", 4] != errors["nominal", None] == pytest.approx(errors["noise", 4], abs=0.02)
    assert errors["pushes", 1.5] > errors["nominal", None] + 0.2


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"motors": {"max_speed": 100}}])
def test_margins_hold_no_chatter_of_a_saturated_servo(options):
    menagerie("franka_emika_panda")
    run = tiny_run("reach", {"robot": "menagerie:franka_emika_panda"} | options, iterations=0)
    usual, fine = (
        unilab.robustness(run, 1, x, max_episode_seconds=0.3)["margins"]["joint7"] for x in ({}, {"sim_dt": 2e-4})
    )
    assert usual["rms_torque"] == pytest.approx(fine["rms_torque"], abs=0.5)


@pytest.mark.slow
def test_a_walker_meets_its_models_own_friction_cone(monkeypatch):
    spec, options = mujoco.MjSpec.from_string(QUADRUPED), []
    spec.option.cone, spec.option.impratio, spec.option.integrator = 1, 50, 0
    Path("robot.xml").write_text(spec.to_xml())
    run = tiny_run("velocity", {"robot": "robot.xml"}, iterations=0)
    monkeypatch.setattr(Margins, "by_joint", lambda self: options.append(self._model.opt))
    unilab.robustness(run, 1, max_episode_seconds=0.02, backend="cpu")
    assert (options[0].cone, options[0].impratio, options[0].integrator) == (
        1,
        50,
        mujoco.mjtIntegrator.mjINT_IMPLICITFAST,
    )


def test_a_fixed_arm_carries_its_payload_at_its_tip():
    model = unilab.make("reach", num_envs=1, backend="cpu").sim.model
    (loaded,) = np.flatnonzero(changed_fields(model, "payload", 0.3)["body_mass"] != model.body_mass)
    assert model.body_weldid[loaded] == model.jnt_bodyid[-1]


def test_a_field_that_is_set_for_each_env_moves_it_as_a_model_compiled_so(engine):
    env, masses = build(Swing(), num_envs=3, **engine), [1.0, 4.0, 0.5]
    for scales in ([9.0] * 3, masses):
        env.set_param("body_mass", torch.tensor(scales)[:, None] * torch.tensor([0, 1]))
    env.set_param("dof_damping", [[0.01], [0.01], [0.3]])
    env.reset()
    for _ in range(5):
        env.step(constant(env))
    for index, (mass, damping) in enumerate(zip(masses, [0.01, 0.01, 0.3], strict=True)):
        angles, _, _ = swing(lambda x, m=mass, d=damping: (x.body_mass.__imul__(m), x.dof_damping.fill(d)))
        assert float(env.sim.qpos[index]) == pytest.approx(angles[99], abs=1e-3)
    assert env.sim.param("body_subtreemass")[:, 1].tolist() == masses


@pytest.mark.parametrize(
    ("name", "values", "cause"),
    [
        ("dof_damping", 1.0, "at each reset"),
        ("body_mass", [1.0] * 9, "shape"),
        ("body_mass", -1.0, "cannot be -1"),
        ("actuator_delay", 0.1, "too few past controls"),
        ("geom_size", -1.0, "cannot be -1"),
        ("opt.density", -1.0, "cannot be -1"),
        ("geom_pos", 0.3, "fixed to the world"),
        ("body_mas", 1.0, "body_mass"),
        ("geom_type", 1, "structure"),
    ],
)
def test_a_value_that_would_not_hold_is_refused(name, values, cause):
    env = build(Cartpole(), randomize=[{"field": "dof_damping", "op": "set", "range": (0, 1)}])
    with pytest.raises(unilab.ConfigError, match=cause):
        env.set_param(name, values)


def test_a_recording_has_what_the_policy_saw_and_did_with_names_and_units(capsys):
    run = tiny_run(Swing, iterations=0)
    cli(capsys, "record", run.dir, "out=rollouts.npz", "steps=12", "env.num_envs=2")
    with np.load("rollouts.npz") as file:
        arrays = dict(file)
    meta, (angles, speeds, torques) = json.loads(str(arrays["metadata"])), swing()[:, 19::20]
    np.testing.assert_allclose(arrays["joint_positions"][:, 1, 0], [0, *angles[:9], 0, angles[0]], atol=1e-5)
    np.testing.assert_allclose(arrays["joint_velocities"][1:10, 0, 0], speeds[:9], atol=1e-4)
    np.testing.assert_allclose(arrays["joint_torques"][:9, 0, 0], torques[:9], atol=1e-4)
    assert arrays["truncated"][:, 0].nonzero()[0].tolist() == [9] and (arrays["targets"] == 1).all()
    policy = unilab.load(run)[1]
    np.testing.assert_allclose(
        arrays["action"][5], policy({"policy": torch.tensor(arrays["obs/policy"][5])}), atol=1e-6
    )
    assert (meta["names"]["targets"], meta["units"]["joint_torques"], meta["units"]["qvel"]) == (
        ["spin"],
        ["N m"],
        ["rad/s"],
    )
