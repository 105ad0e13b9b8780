import os
from pathlib import Path

import mujoco
import numpy as np
import pytest
from robot_support import env_of

import unilab
from support import constant
from unilab.env.scene import compile_model
from unilab.robots import JointAction, add_robot

MASS = '<inertial><mass value="1"/><inertia ixx="0.01" iyy="0.01" izz="0.01" ixy="0" ixz="0" iyz="0"/></inertial>'
LIMIT = '<axis xyz="0 0 1"/><limit lower="-1" upper="1" effort="{}" velocity="5"/>'
URDF = f"""<?xml version="1.0" encoding="UTF-8"?>
<robot name="toy">
<link name="base">{MASS}<collision><geometry><mesh filename="package://toy/meshes/box.dae"/></geometry></collision>
  <visual><geometry><mesh filename="package://toy/meshes/box.stl"/></geometry></visual></link>
<link name="first">{MASS}</link><link name="second">{MASS}</link><link name="tool0"/>
<joint name="lead" type="revolute"><parent link="base"/><child link="first"/><origin xyz="0 0 0.3"/>
  {LIMIT.format(7)}</joint>
<joint name="follow" type="revolute"><parent link="first"/><child link="second"/><origin xyz="0.2 0 0"/>
  {LIMIT.format(3)}
  <mimic joint="lead" multiplier="-0.5" offset="0.1"/></joint>
<joint name="mount" type="fixed"><parent link="second"/><child link="tool0"/><origin xyz="0.1 0 0"/></joint>
</robot>"""


@pytest.fixture
def urdf():
    package = Path("mes robots é/toy")
    (package / "meshes").mkdir(parents=True)
    (package / "urdf").mkdir()
    trimesh = pytest.importorskip("trimesh")  # a GPU host that only runs the cuda tests may lack it
    trimesh.creation.box([0.1, 0.2, 0.3]).export(package / "meshes/box.stl")
    dae = trimesh.exchange.dae.export_collada(trimesh.creation.box([10, 20, 30])).decode()
    (package / "meshes/box.dae").write_text(dae.replace("<up_axis>", '<unit name="centimeter" meter="0.01"/><up_axis>'))
    (package / "urdf/toy.urdf").write_text(URDF)
    return package / "urdf/toy.urdf"


def compiled(path, **options):
    added = add_robot(scene := mujoco.MjSpec(), path, **options)
    return added, compile_model(scene)


@pytest.mark.parametrize("floating", [False, True])
def test_links_motors_and_meshes(urdf, floating):
    added, model = compiled(urdf, floating=floating)
    assert (added.joints, added.end_effector, model.nv) == (["lead"], None if floating else "tool0", 2 + 6 * floating)
    assert model.actuator_forcerange.tolist() == [[-7, 7]] and model.body("tool0").pos.tolist() == [0.1, 0, 0]
    np.testing.assert_allclose(np.sort(model.geom_aabb[:, 3:]), [[0.05, 0.1, 0.15]] * 2, atol=1e-5)


def test_a_mimic_joint_follows(urdf):
    env = env_of(lambda scene: add_robot(scene, urdf), lambda task, _: [JointAction(task.robot.joints())], noise=0.5)
    for steps in (0, 100):
        for _ in range(steps):
            env.step(constant(env, 0.8))
        lead, follow = env.task.robot.joints("lead", "follow").position.T
        np.testing.assert_allclose(follow, 0.1 - 0.5 * lead, atol=2e-3)
    assert lead.tolist() == pytest.approx([0.8, 0.8], abs=0.01)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_gives_the_same_robot(urdf, encoding):
    expected = compiled(urdf)[0]
    urdf.write_text(URDF.replace("UTF-8", encoding.removesuffix("-sig")), encoding=encoding, newline="\r\n")
    assert compiled(urdf)[0] == expected


def test_a_missing_mesh(urdf):
    (urdf.parents[1] / "meshes/box.stl").unlink()
    with pytest.warns(RuntimeWarning, match="visual mesh package://toy/meshes/box.stl"):
        assert compiled(urdf)[1].ngeom == 1
    (urdf.parents[1] / "meshes/box.dae").unlink()
    with pytest.raises(unilab.ConfigError, match=r"collision mesh .* Looked for .*é/toy/meshes/box\.dae"):
        compiled(urdf)


def test_a_file_is_named_from_its_own_folder(urdf, monkeypatch):
    monkeypatch.chdir(urdf.parent)
    assert compiled("toy.urdf")[1].nmesh == 2


@pytest.mark.parametrize(
    ("old", "new", "words"), [('lower="-1"', 'lower="1"', "unlimited"), ('mass value="1"', 'mass value="0"', "no mass")]
)
def test_a_likely_mistake_is_warned_of(urdf, old, new, words):
    urdf.write_text(URDF.replace(old, new))
    with pytest.warns(RuntimeWarning, match=words):
        compiled(urdf)


def test_a_package_is_found_on_the_ros_path(urdf, monkeypatch):
    monkeypatch.setenv("ROS_PACKAGE_PATH", str(urdf.parents[2].resolve()))
    assert compiled(urdf.rename("alone.urdf"))[1].nmesh == 2


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('effort="7"', 'effort="${most}"', "uvx xacro '.*toy.urdf' -o"),
        ('joint="lead"', 'joint="led"', "mimics 'led'|'led'"),
        ('<child link="first"/>', '<child link="frist"/>', "lead joins 'frist'"),
        ('lower="-1"', 'lower="2"', "lower=2 above"),
        ('mass value="1"', 'mass value="-1"', "mass of -1"),
        ("UTF-8", "ANSI", "save it as UTF-8"),
        ("</robot>", "", "as URDF"),
    ],
)
def test_a_broken_file_is_refused(urdf, old, new, words):
    urdf.write_text(URDF.replace(old, new))
    with pytest.raises(unilab.ConfigError, match=words):
        compiled(urdf)


@pytest.mark.filterwarnings("ignore:The visual mesh", "ignore:The model gives no torque")
@pytest.mark.parametrize("name", ["mini_cheetah/mini_cheetah.urdf", "aliengo_description/urdf/aliengo.urdf"])
def test_a_real_quadruped_lands_on_its_feet(name):
    if not os.getenv("URDF_ROOT"):
        pytest.skip("needs URDF_ROOT")
    options = {"robot": f"{os.environ['URDF_ROOT']}/{name}", "push_speed": 0}
    env = unilab.make("velocity", task_options=options, backend="cpu", num_envs=4)
    assert (env.num_actions, len(env.task.feet)) == (12, 4)
    assert not any(env.step(constant(env)).terminated.any() for _ in range(20))
    assert env.task.contacts.touching.all()
