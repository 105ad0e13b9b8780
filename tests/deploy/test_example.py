import json
import runpy

import numpy as np
import onnxruntime
import pytest

import unilab
from motion_support import clip_options, qpos_at, save_library
from support import ROOT, python, start, tiny_run

pytestmark = pytest.mark.slow
SCRIPT = ROOT / "examples/run_controller.py"


def test_it_ramps_up_gently_and_goes_to_damping_on_any_danger():
    path = unilab.export(tiny_run("velocity", iterations=0), format="controller")
    assert "Ran for 0.5 s" in python(SCRIPT, path, "--seconds", "0.5", "--set", "command", "0.3", "0", "-0.1").stdout
    example, session = runpy.run_path(str(SCRIPT)), onnxruntime.InferenceSession(path)
    meta = {key: json.loads(x) for key, x in session.get_modelmeta().custom_metadata_map.items()}

    class Robot:
        def __init__(self, fault, age):
            self.sent, self.fault, self.age = [], fault, age

        def read(self):
            usual = meta["start"] | {"joint_positions": np.zeros(12)}
            return (usual, 0) if len(self.sent) < 110 else (usual | self.fault, self.age)

        def write(self, *command):
            self.sent.append(command)

    dangers = {"tilted": ({"quat": [0.8, 0.6, 0, 0]}, 0), "finite": ({"gyro": [0, np.nan, 0]}, 0), "old": ({}, 0.05)}
    for word, fault in dangers.items():
        robot = Robot(*fault)
        assert word in example["run"](robot, session, meta, {}, 1)
        targets, kp, kd = np.transpose(robot.sent, (1, 0, 2))
        assert len(kp) == 111 and kp[:-1].all() and not kp[-1].any() and kd[-1].all()
        assert np.abs(np.diff(targets[:100], axis=0, prepend=0)).max() < 0.04
        np.testing.assert_allclose(targets[99], meta["default_pose"])


def test_it_takes_a_motion_only_from_a_run_with_the_same_gains():
    run = tiny_run("tracking", save_library(), iterations=0)
    path, clip = unilab.export(run, format="controller"), clip_options(qpos_at(np.arange(90) / 50, 2.5), "new.npy")
    unilab.export(run, "own.npz", format="reference", task_options=clip)
    unilab.export(run, "other.npz", format="reference", task_options=clip | {"kp": 77})
    assert "Ran for 0.1 s" in python(SCRIPT, path, "--motion", "own.npz", "--seconds", "0.1").stdout
    assert "exported with other ['kp']" in start(SCRIPT, path, "--motion", "other.npz").communicate()[1]
    assert "has the clips [" in start(SCRIPT, path, "--motion", "own.npz", "nope").communicate()[1]
    np.savez("raw.npz", qpos=np.zeros((9, 19)))
    assert "format=reference" in start(SCRIPT, path, "--motion", "raw.npz").communicate()[1]
