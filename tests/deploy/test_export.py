import json
from pathlib import Path

import mujoco
import numpy as np
import pytest
import torch

import unilab
from support import Busy, cli, constant
from unilab.learning.policy import Policy
from unilab.learning.trainer import Trainer

onnxruntime = pytest.importorskip("onnxruntime")

SMALL = ("backend=cpu", "env.num_envs=8", "algo.steps_per_env=8", "algo.hidden_dims=[16]", "run_dir=run")
SAC = ("algo=sac", "algo.batch_size=16", "algo.warmup_transitions=16", "algo.replay_capacity=200")


class FarFromZero(Busy):
    def setup(self, sim):
        super().setup(sim)
        self.action_limit = 2.0

    def observe(self, sim):
        return {"policy": {"qvel": 50 + 5 * sim.qvel}}


def exported(capsys):
    session = onnxruntime.InferenceSession(cli(capsys, "export", "run")["path"])
    assert [path.name for path in Path("run").glob("*onnx*")] == ["policy.onnx"]
    return session, {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        (),
        SAC,
        ("algo=ppo_recurrent",),
        ("task=cartpole_pixels", "algo=ppo_recurrent", "algo.rnn=lstm"),
        ("task=cartpole_pixels", *SAC, "algo.updates_per_step=2"),
    ],
    ids=["ppo", "sac", "gru", "pixels-lstm", "pixels-sac"],
)
def test_the_file_the_loaded_policy_and_the_trainers_agree(capsys, monkeypatch, settings):
    trainers = []
    monkeypatch.setattr(Trainer, "finish", lambda trainer: trainers.append(trainer))
    cli(capsys, "train", f"task={__file__}:FarFromZero", *SMALL, "iterations=3", *settings)
    session, _ = exported(capsys)
    driver = trainers[0].driver
    trained = Policy(driver.learner.policy, 3)
    env, policy = unilab.load("run", num_envs=20, backend="cpu")
    memory = {x.name: np.zeros((20, x.shape[1]), np.float32) for x in session.get_inputs() if x.name.endswith("_in")}
    assert bool(memory) == ("algo=ppo_recurrent" in settings)
    obs = env.get_observations()
    for _ in range(5):
        inputs = {"obs": obs["policy"].numpy()} | {key: obs[key].numpy() for key in obs.keys() & {"pixels"}} | memory
        action, *state = session.run(None, inputs)
        memory = dict(zip(memory, state, strict=True))
        with torch.no_grad():
            np.testing.assert_allclose(action, trained(obs), atol=1e-5)
        np.testing.assert_allclose(action, policy(obs), atol=1e-5)
        obs = env.step(torch.tensor(action)).obs
    assert action.std(axis=0).min() > 1e-5
    alone = session.run(None, {name: values[:1] for name, values in inputs.items()})[0]
    np.testing.assert_allclose(alone, action[:1], atol=1e-5)


LEG = """
<mujoco>
  <default><geom type="capsule" fromto="0 0 0 0 0 -0.2" size="0.03"/><joint axis="0 1 0" armature="0.1"/></default>
  <worldbody>
    <body><joint name="hip"/><geom/>
      <body pos="0 0 -0.2"><joint name="knee"/><geom/><body pos="0 0 -0.2"><joint name="ankle"/><geom/></body></body>
    </body>
  </worldbody>
  <actuator>
    <position joint="ankle" kp="15" kv="1"/><position joint="hip" kp="80" kv="3"/>
    <position joint="knee" kp="40" kv="2"/>
  </actuator>
</mujoco>
"""


class Leg(unilab.Task):
    """Its actions are in the joints' order, and not the actuators'."""

    decimation = 5

    def build(self):
        return mujoco.MjSpec.from_string(LEG)

    def setup(self, sim):
        self.pose, self.scale = sim.tensor([0.1, -0.6, 0.3]), sim.tensor([0.25, 0.5, 0.125])

    def act(self, sim, action):
        return (self.pose + self.scale * action).roll(1, dims=1)

    def rewards(self, sim):
        return {"still": -sim.qvel.square().sum(dim=1)}


def test_the_metadata_says_what_each_number_drives(capsys):
    cli(capsys, "train", f"task={__file__}:Leg", *SMALL, "iterations=0")
    _, meta = exported(capsys)
    assert meta["action_names"] == ["hip", "knee", "ankle"]
    assert (meta["kp"], meta["kd"], meta["control_period"]) == ([80, 40, 15], [3, 2, 1], 0.01)
    assert meta["default_pose"] + meta["action_scale"] == pytest.approx([0.1, -0.6, 0.3, 0.25, 0.5, 0.125], abs=1e-5)
    layout = [{"name": "qpos", "start": 0, "size": 3}, {"name": "qvel", "start": 3, "size": 3}]
    assert meta["observations"] == {"obs": layout}
    env, _ = unilab.load("run", num_envs=2, backend="cpu")
    action = constant(env)
    action[1, meta["action_names"].index("knee")] = 1
    env.step(action)
    assert (env.sim.ctrl[1] - env.sim.ctrl[0]).tolist() == pytest.approx([0, 0, 0.5])
