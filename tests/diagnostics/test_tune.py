from pathlib import Path

import mujoco
import numpy as np
import pytest

from support import BOX, cli, cli_error, diagnose, menagerie
from unilab.diagnostics.tune.trials import Baseline

# The spring's frequency is 316 rad/s, so explicit Euler is stable only for steps under 2 / 316 = 6.3 ms.
SPRING = """
<mujoco>
  <option timestep="0.0005"/>
  <worldbody>
    <geom name="floor" type="plane" size="0 0 1"/>
    <body name="top" pos="0 0 1">
      <joint name="stiff" type="slide" stiffness="1e5" damping="1"/><geom name="top" size="0.1" mass="1"/>
    </body>
    <body name="side" pos="1 0 1"><joint damping="1"/><geom name="side" size="0.1"/></body>
  </worldbody>
  <contact><pair geom1="top" geom2="floor"/></contact>
  <actuator><motor joint="stiff"/></actuator>
</mujoco>
"""


@pytest.fixture(autouse=True)
def speed_is_the_time_step(monkeypatch):
    """So that no test depends on a clock."""
    measure = Baseline.real_time_factor

    def real_time_factor(judge, model, seconds, **options):
        return model.opt.timestep * bool(measure(judge, model, 0, **options))

    monkeypatch.setattr(Baseline, "real_time_factor", real_time_factor)


def drift(original, variant):
    """In plain MuJoCo, over half a second with the keyframe's controls: of any body in m, and any hinge in rad."""
    paths = []
    for model in map(mujoco.MjModel.from_xml_path, (str(original), str(variant))):
        data, frames = mujoco.MjData(model), []
        mujoco.mj_resetDataKeyframe(model, data, 0)
        for _ in range(25):
            mujoco.mj_step(model, data, round(0.02 / model.opt.timestep))
            mujoco.mj_kinematics(model, data)
            frames.append((data.xpos.copy(), data.qpos[model.jnt_qposadr[model.jnt_type == 3]]))
        paths.append([np.array(x) for x in zip(*frames, strict=True)])
    return [np.abs(a - b).max() for a, b in zip(*paths, strict=True)]


@pytest.mark.slow
def test_an_unstable_change_is_rejected_and_the_original_is_kept(capsys):
    Path("spring.xml").write_text(SPRING)
    result = cli(capsys, "tune", "model=spring.xml", "backend=cpu")
    trials = {" + ".join(trial["changes"]): trial for trial in result["trials"]}
    assert trials["timestep 0.01"]["verdict"] == "rejected: unstable"
    assert trials["timestep 0.01"]["speed_up"] is None
    assert trials["timestep 0.002"]["verdict"] == "safe"
    assert (result["collisions"]["generated_pairs"], result["collisions"]["explicit_pairs"]) == (2, 1)
    assert Path("spring.xml").read_text() == SPRING
    assert mujoco.MjModel.from_xml_path("spring_tuned.xml").opt.timestep > 0.002
    assert "never overwrites" in cli_error(capsys, "tune", "model=spring.xml", "out=spring.xml")


def test_a_model_that_is_itself_unstable_is_a_fault(capsys):
    Path("spring.xml").write_text(SPRING.replace("0.0005", "0.01"))
    status, result = diagnose(capsys, "tune", "model=spring.xml", "backend=cpu")
    assert (status, result["out"]) == (1, None)
    assert "blows up" in result["fault"]


@pytest.mark.slow
def test_what_warp_lacks_and_costly_meshes_are_named(warp_cpu, capsys):
    ball = '<asset><mesh name="ball" builtin="sphere" params="3" scale=".05 .05 .05"/></asset><worldbody>'
    xml = BOX.replace("<worldbody>", ball + '<geom type="mesh" mesh="ball" pos="2 0 0"/>')
    Path("box.xml").write_text(xml.replace("<option", '<option solver="PGS"'))
    result = cli(capsys, "tune", "model=box.xml", "backend=cpu")
    assert "PGS" in result["warp_refuses"]
    assert result["costly_meshes"] == {"ball": 642}  # 10 * 4**3 + 2 vertices, for three subdivisions


@pytest.mark.release
@pytest.mark.parametrize("robot", ["unitree_go1", "agility_cassie"])
def test_a_real_robots_variant_loads_from_elsewhere_and_stays_close(robot, capsys):
    scene = menagerie(robot) / "scene.xml"
    result = cli(capsys, "tune", f"model={scene}", "backend=cpu")
    assert result["best"]["speed_up"] >= 2
    metres, radians = drift(scene, result["out"])
    assert metres < 0.02
    assert radians < 0.05
