"""From the same state, mjwarp does what plain C MuJoCo does."""

import numpy as np
import pytest
import torch

import unilab
from support import Box, build, menagerie, presets, require_robot_of

pytest.importorskip("mujoco_warp")

from benchmarks.agreement import TOLERANCE, step_errors

pytestmark = pytest.mark.filterwarnings("error::unilab.errors.PhysicsWarning")


def share_that_agrees(*args, warp, **options):
    return np.mean(step_errors(*args, device=warp["device"], **options) < TOLERANCE)


@pytest.mark.slow
@pytest.mark.parametrize("task", presets())
def test_every_shipped_task_steps_alike(task, warp):
    require_robot_of(task)
    assert share_that_agrees(task, warp=warp, num_envs=8, steps=20) >= 0.9


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["steps", "slopes", "bumps"])
@pytest.mark.parametrize(
    "robot",
    [
        "unitree_go1",  # its feet are spheres with a margin
        "booster_t1",  # boxes
        *(pytest.param(x, marks=pytest.mark.release) for x in ("unitree_g1", "agility_cassie", "google_barkour_vb")),
    ],
)
def test_a_robot_steps_alike_on_every_kind_of_terrain(robot, kind, warp):
    menagerie(robot)
    options = {"robot": f"menagerie:{robot}", "terrain": {"kinds": [kind], "levels": 1}}
    assert share_that_agrees("velocity", options, warp=warp) >= 0.9


@pytest.mark.release
@pytest.mark.parametrize("kind", ["stairs_up", "stairs_down", "gaps", "stones", "boxes"])
def test_a_robot_steps_alike_among_edges(kind, warp):
    options = {"terrain": {"kinds": [kind], "levels": 1}, "push_speed": 1.5, "push_seconds": 0.3}
    assert share_that_agrees("velocity", options, warp=warp) >= 0.9


class Dropped(Box):
    """A body tumbles onto a heightfield that is turned and tilted, and perhaps off its rim."""

    decimation = 4

    def reset(self, sim, mask):
        position = sim.uniform(sim.tensor([2.3, -0.6, 0.17]), sim.tensor([3.7, 0.6, 0.19]), (sim.num_envs, 3))
        quat = torch.nn.functional.normalize(sim.normal(0.0, 1.0, (sim.num_envs, 4)))
        sim.write("qpos", torch.cat([position, quat], dim=1), mask)


def on_a_heightfield(geom, option=""):
    heights = " ".join(f"{x:.3f}" for x in np.random.default_rng(0).random(9 * 13))
    return f"""<mujoco><option timestep="0.005">{option}</option>
        <asset>
          <hfield name="ground" nrow="9" ncol="13" size="0.8 0.6 0.05 0.1" elevation="{heights}"/>
          <mesh name="rock" vertex=".06 0 0  0 .05 0  -.05 0 .01  0 -.07 0  0 0 .04  .01 .01 -.05  .03 .03 .03"/>
        </asset>
        <worldbody>
          <body><freejoint name="root"/><geom {geom}/></body>
          <body pos="3 0 0" euler="4 0 30"><geom type="hfield" hfield="ground"/></body>
        </worldbody></mujoco>"""


@pytest.mark.parametrize(
    "geom",
    [
        pytest.param('size=".04"', marks=pytest.mark.slow),
        pytest.param('size=".04" margin=".004" gap=".002" condim="6"', marks=pytest.mark.slow),
        pytest.param('type="capsule" size=".03 .08"', marks=pytest.mark.slow),
        pytest.param('type="box" size=".08 .05 .03"', marks=pytest.mark.slow),
        pytest.param('type="mesh" mesh="rock"', marks=pytest.mark.slow),
        pytest.param('type="cylinder" size=".06 .03"', marks=pytest.mark.release),
        pytest.param('type="ellipsoid" size=".06 .04 .03"', marks=pytest.mark.release),
    ],
)
def test_every_shape_lands_alike_on_a_users_heightfield(geom, warp):
    assert share_that_agrees(Dropped(xml=on_a_heightfield(geom)), warp=warp, num_envs=32) >= 0.9


@pytest.mark.slow
def test_the_default_buffers_hold_a_plate_that_rests_on_many_cells(warp):
    xml = (
        on_a_heightfield('type="box" size=".4 .3 .02"').replace("0.6 0.05", "0.6 0.001").replace('"4 0 30"', '"0 0 0"')
    )
    env = unilab.TorchEnv(Dropped(xml=xml), unilab.EnvCfg(num_envs=2, **warp))
    env.sim.write("qpos", env.sim.tensor([[3, 0, 0.019, 1, 0, 0, 0]] * 2), env.sim.tensor([True] * 2, torch.bool))
    for _ in range(5):
        env.step(torch.zeros(2, 0, device=env.device))
    env.reset()
    assert env.stats()["overflow"] == 0


@pytest.mark.parametrize(
    ("geom", "option", "cause"),
    [
        ('size=".04"', '<flag nativeccd="disable"/>', "nativeccd"),
        ('size=".04" surfacevel="1 0 0 0 0 0"', "", "surfacevel"),
    ],
)
def test_a_heightfield_that_would_still_differ_is_refused(geom, option, cause, warp_cpu):
    with pytest.raises(unilab.ConfigError, match=f"{cause}.* heightfield would differ.* backend=mujoco"):
        build(Dropped(xml=on_a_heightfield(geom, option)), **warp_cpu)
