from pathlib import Path

import numpy as np
import pytest
import torch

import unilab
from support import build, host_reads, require_gl, rollout, tiny_run, video_frames
from unilab.tasks.cartpole import Cartpole
from unilab.viewing.markers import copy_markers, shapes_of
from unilab.viewing.video import Clips

CALLS = []


class Marked(Cartpole):
    """A ball 0.5 m to the cart's right, and an arrow from the cart to 0.5 m on its left, both in front of it."""

    def draw_markers(self, sim):
        CALLS.append(1)
        cart = torch.nn.functional.pad(sim.qpos[:, :1], (0, 2)) + self.offsets[0]
        return {
            "goal": unilab.Sphere(cart + self.offsets[1], 0.06, (0, 1, 0)),
            "way": unilab.Arrow(cart, -self.offsets[1].expand_as(cart), 0.02, (1, 0, 1)),
        }

    def setup(self, sim):
        super().setup(sim)
        self.offsets = sim.tensor([[0, -0.2, sim.model.body("cart").pos[2]], [0.5, 0, 0]])


def test_a_video_shows_markers_where_the_task_puts_them():
    env, writer = build(Marked(), num_envs=1), type(require_gl())(480, 320)
    env.sim.write("qpos", 0.0, torch.ones(1, dtype=torch.bool))
    clips = Clips(env, writer, 0.01)
    clips.start(Path("out.mp4"))
    clips.write(Path())
    red, green, blue = np.moveaxis(np.asarray(video_frames(Path("out.mp4"))[0], float), 2, 0)
    ball, arrow = (
        np.nonzero(x)[1] - red.shape[1] / 2 for x in (green > red + 80, (red > green + 80) & (blue > green + 80))
    )
    assert ball.mean() > 5 and abs(arrow.max()) <= 3
    assert arrow.min() == pytest.approx(-ball.mean(), rel=0.2)  # its thin tip fades out


def test_training_never_asks_for_them():
    CALLS.clear()
    tiny_run(Marked, iterations=2)
    assert CALLS == []


def test_a_training_video_takes_them_with_no_wait(warp_cpu):
    env = unilab.make("velocity", {"height_scan": True}, num_envs=2, **warp_cpu)
    with host_reads() as reads:
        rows = copy_markers(env, 1).shapes
    assert reads == [] and len(rows) == 4 + 35


def test_velocity_draws_the_command_and_the_true_velocity_in_the_worlds_frame():
    env = unilab.make("velocity", {"height_scan": True, "push_speed": 0}, num_envs=3, backend="cpu")
    env.task.steer([1, 0, 0])
    rollout(env, 1)
    env.sim.write(
        "qpos", torch.tensor([1, 2, 0.3, 0.5**0.5, 0, 0, 0.5**0.5]), everyone := torch.ones(3, dtype=torch.bool), "root"
    )
    env.sim.write("qvel", torch.tensor([-0.5, 0.25, 0, 0, 0, 0]), everyone, "root")
    shapes = shapes_of(copy_markers(env, 2).shapes.numpy())
    np.testing.assert_allclose(
        (shapes.end - shapes.start)[:2] / env.task.height**0.5, [[0, 1, 0], [-0.5, 0.25, 0]], atol=1e-5
    )
    np.testing.assert_allclose(shapes.start[~shapes.is_arrow].mean(axis=0), [1, 2, 0], atol=1e-5)


@pytest.mark.parametrize(
    ("marker", "message"),
    [
        (torch.zeros(4, 3), "is a Tensor. Give a unilab.Arrow"),
        (unilab.Sphere(torch.zeros(3)), r"has \(3,\). It needs .* \(4, 3\)"),
        (unilab.Sphere([0, 0, 1]), "has list"),
        (unilab.Arrow(torch.zeros(4, 3), torch.zeros(4, 2)), r"has \(4, 3\) and \(4, 2\)"),
        (unilab.Sphere(torch.zeros(4, 3), color=(255, 0, 0)), "from 0 to 1"),
        (unilab.Sphere(torch.zeros(4, 9000, 3)), "at most 5,000"),
    ],
)
def test_a_marker_that_cannot_be_drawn_is_named(marker, message):
    class Wrong(Cartpole):
        def draw_markers(self, sim):
            return {"goal": marker}

    with pytest.raises(unilab.UnilabError, match=message):
        copy_markers(build(Wrong()), 0)


def test_a_video_shows_a_ghost_in_the_pose_that_it_is_given():
    class Haunted(Cartpole):
        def draw_markers(self, sim):
            return {"ghost": unilab.Ghost(torch.tensor([[0.6, 0.0]]), (0, 1, 0))}

    env = build(Haunted(), num_envs=1)
    env.sim.write("qpos", torch.tensor([-0.6, 0.0]), torch.ones(1, dtype=torch.bool))
    clips = Clips(env, type(require_gl())(480, 320), 0.01)
    clips.start(Path("out.mp4"))
    clips.write(Path())
    red, green, blue = np.moveaxis(np.asarray(video_frames(Path("out.mp4"))[0], float), 2, 0)
    columns = np.nonzero((green > red + 40) & (green > blue + 40))[1]
    assert len(columns) > 100 and columns.min() > 240
    with pytest.raises(unilab.UnilabError, match=r"needs as its qpos a tensor of shape \(2, 2\)"):
        copy_markers(build(Haunted(), num_envs=2), 0)
