"""Every backend, with one env and with many: cameras, videos and the viewer show the true state, or are refused."""

from pathlib import Path

import numpy as np
import pytest
import torch

import unilab
from serial_backend import SerialBackend
from support import ROOT, constant, require_gl, video_frames
from unilab.backends import registry
from unilab.backends.registry import backend_class
from unilab.viewing.pose import copy_pose


def reddish_column(rgb):
    """The pole's mean column in (height, width, 3), from -1 at the left edge to 1 at the right."""
    rgb = np.asarray(rgb, float)
    columns = np.nonzero(rgb[..., 0] - rgb[..., 2] > 0.03 * rgb.max())[1]
    return 2 * columns.mean() / rgb.shape[1] - 1


def test_a_size_that_is_set_for_one_env_is_shown():
    env = unilab.make("cartpole", num_envs=2, backend="cpu")
    env.set_param("geom_size", sizes := env.sim.param("geom_size") * torch.tensor([1, 2]).view(2, 1, 1))
    assert torch.equal(copy_pose(env, 1)["geom_size"], sizes[1])


@pytest.mark.parametrize("num_envs", [1, 3])
@pytest.mark.parametrize("backend", ["mjwarp", "mujoco", "cpu", "serial"])
def test_what_is_shown_is_the_true_state(backend, num_envs, monkeypatch, warp_cpu):
    monkeypatch.setitem(registry._registered, "serial", SerialBackend)
    cfg, last = {"num_envs": num_envs, "backend": backend, "device": "cpu"}, num_envs - 1
    has_cameras = backend_class(backend).capabilities.cameras
    if not has_cameras:
        with pytest.raises(unilab.ConfigError, match=r"camera 'side'.*SerialBackend"):
            unilab.make("cartpole_pixels", **cfg)
    env = unilab.make("cartpole_pixels" if has_cameras else "cartpole", **cfg)
    viewer = pytest.importorskip("unilab.viewing.viewer").Viewer(env, lambda: None, lambda: None, "127.0.0.1", 0)
    viewer.choice.value, poses = last, []
    try:
        for side in (-1.0, 1.0):
            qpos = torch.tensor([[-side, 0.0]] * last + [[side, 0.0]])  # the other envs are on the other side
            env.sim.write("qpos", qpos, torch.ones(num_envs, dtype=torch.bool))
            obs = env.step(constant(env)).obs
            assert not has_cameras or side * reddish_column(obs["pixels"][last, :3].permute(1, 2, 0)) > 0.2
            viewer.update()
            assert viewer.data.body("cart").xpos[0] == pytest.approx(side, abs=0.01)
            poses.append(copy_pose(env, last))
    finally:
        viewer.close()
    require_gl().write(env.sim.model, poses, 25, path := Path("out.mp4"))
    left, right = map(reddish_column, video_frames(path))
    assert left < -0.1 and right > 0.1


def test_the_docs_table_is_what_the_backends_declare():
    page = (ROOT / "docs/watching.md").read_text()
    for name in ("mjwarp", "mujoco", "cpu"):
        pytest.importorskip("mujoco_warp")
        assert f"| `{name}` | {'yes' if backend_class(name).capabilities.cameras else 'refused'} | yes | yes |" in page
