"""On small generated models, every reading equals plain MuJoCo's for the same state."""

import copy

import mujoco
import numpy as np
import pytest
import torch

import unilab
from support import build, only, random_actions, seeded
from unilab.backends.base import DYNAMIC_FIELDS, FORCE_FIELDS, KINEMATIC_FIELDS

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies

FRAMES = st.sampled_from(['pos="0.2 0 0"', 'pos="0 0.1 -0.2" euler="30 0 70"', 'pos="0.1 0.1 0" zaxis="1 1 0"'])
LIMITS = st.sampled_from(["", 'range="-0.05 0.05"', 'actuatorfrcrange="-0.2 0.3"', 'stiffness="3" springref="0.2"'])
ACTUATORS = st.sampled_from(
    [
        "motor",
        'motor forcerange="-0.5 0.2"',
        'position kp="4" kv="0.1" ctrlrange="-0.3 0.8"',
        'position kp="4" timeconst="0.02"',
        'position kp="4" delay="0.006" nsample="3"',
        'velocity kv="0.2"',
        'intvelocity kp="3" actrange="-1 1"',
        'pid kp="4" kv="0.1" ki="1"',
    ]
)
LINK = st.tuples(st.sampled_from(["hinge", "slide", "ball"]), FRAMES, LIMITS, ACTUATORS, st.sampled_from([1, -2, 0.5]))
SENSORS = [f'<{x} site="s0"/>' for x in ("gyro", "velocimeter", "accelerometer", "torque")]
SENSORS += ['<framequat objtype="site" objname="s0"/>', '<subtreelinvel body="b0"/>', '<actuatorpos actuator="a"/>']


@st.composite
def models(draw):
    body, actuators = "", ""
    for i, (kind, frame, limit, actuator, gear) in enumerate(draw(st.lists(LINK, min_size=1, max_size=3))):
        joint = f'<joint name="j{i}" type="{kind}" axis="0 1 1" armature="0.05" {"" if kind == "ball" else limit}/>'
        body = f'<body name="b{i}" {frame}>{joint}<geom size="0.05"/><site name="s{i}" {draw(FRAMES)}/>{body}</body>'
        actuators += f'<{"motor" if kind == "ball" else actuator} joint="j{i}" gear="{gear}"/>'
    root = draw(st.sampled_from(["", "<freejoint/>"]))
    sensors = "".join(x.replace("/>", f' name="x{i}"/>') for i, x in enumerate(draw(st.permutations(SENSORS))[:4]))
    return f"""<mujoco><option integrator="{draw(st.sampled_from(["Euler", "implicitfast", "RK4"]))}"/>
        <worldbody><geom type="plane" size="0 0 1"/>
        <body pos="0 0 0.12">{root}<geom size="0.12"/>{body}</body></worldbody>
        <actuator><motor name="a" site="s0"/>{actuators}</actuator><sensor>{sensors}</sensor></mujoco>"""


class Generated(unilab.Task):
    xml: str
    decimation = 3

    def build(self):
        return mujoco.MjSpec.from_string(self.xml)

    def act(self, sim, action):
        return action

    def rewards(self, sim):
        return {"time": sim.time}

    def reset(self, sim, mask):
        sim.write("qvel", sim.uniform(-1.0, 1.0, sim.qvel.shape), mask)


def started(sim, index):
    data = mujoco.MjData(sim.model)
    data.qvel[:] = sim.qvel[index].cpu()
    return data


def assert_readings(sim, index, stepped, tolerance):
    """Forces are the last substep's, and the rest belongs to the present state."""
    model, fresh = sim.model, copy.copy(stepped)
    mujoco.mj_forward(model, fresh)

    def close(got, expected, name):
        np.testing.assert_allclose(
            got[index].cpu(), expected, tolerance, tolerance * (1 + np.abs(expected).max(initial=0)), err_msg=name
        )

    for name in ("qpos", "qvel", "act", "ctrl", "time", *KINEMATIC_FIELDS, *DYNAMIC_FIELDS, *FORCE_FIELDS[:-1]):
        close(getattr(sim, name), getattr(stepped if name in FORCE_FIELDS else fresh, name), name)
    for sensor in map(model.sensor, range(model.nsensor)):
        source = stepped if sensor.needstage[0] == mujoco.mjtStage.mjSTAGE_ACC else fresh
        close(sim.sensor(sensor.name), source.sensor(sensor.id).data, sensor.name)
    close(torch.cat(sim.joint("j0"), dim=1), np.r_[fresh.joint("j0").qpos, fresh.joint("j0").qvel], "joint")
    close(
        torch.cat([sim.body("b0").xpos, sim.site("s0").xpos], 1),
        np.r_[fresh.body("b0").xpos, fresh.site("s0").xpos],
        "parts",
    )
    close(sim.actuator("a").force, stepped.actuator_force[:1], "actuator")


def check(xml, engine, tolerance):
    env = build(Generated(xml=xml), num_envs=3, **engine)
    worlds = [started(env.sim, index) for index in range(3)]
    for step, action in enumerate(random_actions(env, 4)):
        env.step(action)
        for data, ctrl in zip(worlds, action.cpu(), strict=True):
            data.ctrl[:] = ctrl
            mujoco.mj_step(env.sim.model, data, 3)
        if step == 1:
            env.reset(mask=only(env, 1))
            worlds[1] = started(env.sim, 1)
        for index, data in enumerate(worlds):
            assert_readings(env.sim, index, data, tolerance)


@seeded(30)
@hypothesis.given(models())
def test_readings_equal_mujocos_after_a_step_and_a_partial_reset(xml):
    check(xml, {"backend": "cpu"}, 1e-5)  # float32 rounding


@pytest.mark.release
@seeded(6)
@hypothesis.given(models())
def test_warps_readings_do_too(xml):
    pytest.importorskip("mujoco_warp")
    check(xml, {"backend": "mjwarp", "device": "cpu"}, 2e-3)  # its solver works in float32
