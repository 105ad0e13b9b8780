import json
import math

import mujoco
import onnxruntime
import pytest
import torch

import unilab
from support import assert_same, constant, host_reads, only, rollout, tiny_run
from unilab.tasks.parts import DepthCamera
from unilab.tasks.velocity import Velocity

SIZE = {"width": 96, "height": 40}


def pole_column(env, image):
    """Where the pole is in each picture, in m along the rail, by the pinhole model. It is the only reddish thing."""
    red = (image[:, 0] > 1.5 * image[:, 2]) & (image[:, 0] > 0.15)
    centres = torch.arange(SIZE["width"], device=image.device) + 0.5 - SIZE["width"] / 2
    camera = env.sim.model.camera("side")
    metres_per_pixel = 2 * -camera.pos[1] * math.tan(math.radians(camera.fovy[0]) / 2) / SIZE["height"]
    return (red * centres).sum(dim=(1, 2)) / red.sum(dim=(1, 2)) * metres_per_pixel


def test_an_image_follows_each_envs_state_and_shows_the_new_episode_after_a_reset(engine):
    env = unilab.make("cartpole_pixels", SIZE, num_envs=3, max_episode_seconds=0.08, **engine)
    carts = env.sim.tensor([-1.0, 0.5, 1.2])
    env.sim.write("qpos", torch.stack([carts, 0 * carts], dim=1), only(env, 0, 1, 2))
    first, second = env.step(constant(env)), env.step(constant(env))
    assert second.truncated.all()
    for image in (first.obs["pixels"], second.info["final_obs"]["pixels"]):
        torch.testing.assert_close(pole_column(env, image), carts, atol=0.06, rtol=0)
    assert pole_column(env, second.obs["pixels"]).abs().max() < 0.2
    assert not second.obs["pixels"][:, 3:].any()  # nothing of the last episode's picture
    depth = env.sim.camera("side", **SIZE).depth[:, 0, SIZE["height"] // 2, SIZE["width"] // 2]
    assert ((depth > 4.3) & (depth < 4.5)).all()  # the cart, or the rail, 4.5 m away


def test_cameras_make_no_host_read_and_replay_from_a_tape(warp):
    settings = {"num_envs": 3, "max_episode_seconds": 0.12, **warp}
    replayed, eager = (unilab.make("cartpole_pixels", graphs=graphs, **settings) for graphs in ("on", "off"))
    with host_reads() as reads:
        steps = rollout(eager, 5)
    assert reads == []
    assert_same(rollout(replayed, 5), steps)


@pytest.mark.parametrize(
    ("camera", "message"), [(("sid", 8, 8), "no camera 'sid'. Did you mean 'side'"), (("side", 9999, 8), "1 to 4096")]
)
def test_a_bad_camera_is_refused(camera, message):
    with pytest.raises(unilab.ConfigError, match=message):
        unilab.make("cartpole", num_envs=1, backend="cpu").sim.camera(*camera)


class Peephole(unilab.Task):
    """A camera 5 cm above one box, through which it would see another, in a scene of 200 m."""

    visual: str = ""

    def build(self):
        return mujoco.MjSpec.from_string(f"""<mujoco><statistic extent="200"/>{self.visual}<worldbody>
            <camera name="eye" pos="0 0 .05"/><geom type="box" size="9 9 .1" pos="0 0 -.1"/>
            <geom type="box" size="9 9 .1" pos="0 0 -3.1"/>
            <body pos="50 0 0"><joint name="j"/><geom size="1"/></body></worldbody>
            <actuator><motor joint="j"/></actuator></mujoco>""")

    def setup(self, sim):
        self.eye = sim.camera("eye", 4, 4)

    def act(self, sim, action):
        return action

    def rewards(self, sim):
        return {"none": 0 * sim.qpos[:, 0]}

    def observe(self, sim):
        return {"policy": {"depth": self.eye.depth.flatten(1)}}


@pytest.mark.parametrize(
    ("visual", "near", "depth"),
    [("", 0.01, 0.05), ("", None, 3.05), ('<visual><map znear=".005"/></visual>', 0.01, 3.05)],
)
def test_a_camera_sees_what_is_near_in_a_large_scene_unless_told_otherwise(engine, visual, near, depth):
    settings = engine if near else engine | {"camera_near": None}
    env = unilab.make(Peephole, {"visual": visual}, num_envs=2, **settings)
    assert env.reset()[0]["policy"].flatten().tolist() == pytest.approx([depth] * 32, abs=1e-3)
    assert env.sim.model.vis.map.znear == pytest.approx(0.005 if visual else 0.01)


class Peeking(Velocity):
    def build(self):
        spec = super().build()
        spec.body(self.base).add_camera(name="eye", pos=(0.4, 0, 0), xyaxes=(0, -1, 0, 1, 0, 0))
        return spec

    def setup(self, sim):
        super().setup(sim)
        self.eye = DepthCamera(sim, "eye", 4, 3)

    def observe(self, sim):
        return super().observe(sim) | {"camera": {"depth": self.eye.read()}}


@pytest.mark.slow
def test_a_walker_with_a_camera_can_be_tried_for_symmetry_and_exports_its_image_as_an_input(caplog):
    caplog.set_level("INFO")
    path = unilab.export(tiny_run(Peeking, iterations=1).dir, format="controller")
    assert "could not be tried" not in caplog.text
    session = onnxruntime.InferenceSession(path)
    start = json.loads(session.get_modelmeta().custom_metadata_map["start"])
    assert {*start, "state"} == {x.name for x in session.get_inputs()}
    assert torch.tensor(start["depth"]).shape == (1, 3, 4)
