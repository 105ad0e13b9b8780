"""A control loop for policy.onnx, fed a simulated robot's readings, sends the targets that training applied."""

import re
from pathlib import Path

import mujoco
import numpy as np
import pytest

import unilab
from legged_support import CALM, QUADRUPED
from support import ROOT, tiny_run

# Servos with little room, and a base that leans when it stands.
ROBOT = (
    QUADRUPED.replace('<motor ctrlrange="-25 25"/>', '<position kp="40" kv="1"/>')
    .replace("<motor ", "<position ")
    .replace('_knee"/>\n', '_knee" ctrlrange="-1.62 -1.58"/>\n')
    .replace("0.3 1 0 0 0", "0.3 1 0 0.03 0")
)


@pytest.mark.parametrize(
    ("options", "env", "algo"),
    [
        ({}, {}, {}),
        (
            {"joints": re.findall(r'<joint name="(\w+knee)"', ROBOT)[::-1]},
            {"obs_history": 3},
            {"name": "ppo_recurrent"},
        ),
    ],
    ids=["plain", "with held joints, a history and a memory"],
)
def test_the_control_loop_gives_the_torques_of_training(options, env, algo):
    pytest.importorskip("onnxruntime")
    Path("robot.xml").write_text(ROBOT)
    run = tiny_run(
        "velocity",
        CALM | {"robot": "robot.xml", "action_scale": 0.1} | options,
        env,
        algo,
        iterations=1,
        run_dir="runs/go1",
    )
    unilab.export(run)
    exec((ROOT / "tests/fixtures/control_loop.py").read_text(), page := {})
    env, policy = unilab.load(run, num_envs=1, backend="cpu")
    model, controller, drives, clipped = env.sim.model, page["Controller"](), page["drives"], 0
    data, servos = mujoco.MjData(model), [model.actuator(name).id for name in drives["actuator_names"]]
    env.task.steer([0.5, 0, 0.2])
    obs = env.reset()[0]
    for step in range(30):
        data.qpos[:], data.qvel[:] = env.sim.qpos[0], env.sim.qvel[0]
        mujoco.mj_kinematics(model, data)
        angles, speeds = np.array([[*data.joint(x).qpos, *data.joint(x).qvel] for x in drives["action_names"]]).T
        gravity, size = -data.body("trunk").xmat[6:], env.num_actions
        targets = controller.step(data.qvel[3:6], gravity, angles[:size], speeds[:size], env.task.command[0].tolist())
        np.testing.assert_allclose(np.concatenate(controller.frames), obs["policy"][0], atol=1e-4)
        if step == 10:
            env.task.steer([0, 0, 0])
        obs = env.step(policy(obs)).obs
        data.ctrl[:] = env.sim.ctrl[0]
        mujoco.mj_forward(model, data)
        torques = drives["kp"] * (targets - angles) - drives["kd"] * speeds
        np.testing.assert_allclose(torques, data.actuator_force[servos], atol=1e-2)
        clipped += np.abs(targets - data.ctrl[servos]).max() > 1e-3
    assert clipped and controller.rest > 0.3
