import pytest
import torch

import unilab
from support import Box, build, python
from unilab.backends import registry
from unilab.backends.mujoco.backend import MujocoBackend

no_gpu = pytest.mark.skipif(torch.accelerator.is_available(), reason="is about machines with no GPU")


@no_gpu
def test_auto_picks_the_cpu_and_says_why(caplog):
    with caplog.at_level("INFO", "unilab"):
        env = unilab.make("cartpole", num_envs=2)
    assert (env.cfg.backend, env.device) == ("cpu", torch.device("cpu"))
    assert "chose backend=cpu and env.device=cpu, because there is no NVIDIA GPU" in caplog.text


@no_gpu
@pytest.mark.parametrize(
    "asked", [{"device": "cuda"}, {"backend": "mujoco", "device": "cuda:0"}, {"backend": "mjwarp"}]
)
def test_asking_for_cuda_fails_and_names_the_cpu_option(asked):
    with pytest.raises(unilab.ConfigError, match=r"(CUDA|NVIDIA).*(env\.device|backend)=cpu"):
        unilab.make("cartpole", **asked)


def test_a_rocm_torch_is_no_proof_that_warp_has_a_gpu(monkeypatch, warp_cpu):
    monkeypatch.setattr(torch.version, "hip", "7.2")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch, "empty", lambda _, device: type("Tensor", (), {"device": device}))
    assert registry.choose_backend("auto", None) == ("mujoco", torch.device("cuda"))
    with pytest.raises(unilab.ConfigError, match="ROCm build of torch"):
        registry.choose_backend("mjwarp", None)


def test_mjwarp_says_when_warp_is_not_installed(monkeypatch):
    monkeypatch.setattr(registry, "find_spec", lambda name: None)
    with pytest.raises(unilab.ConfigError, match=r"not installed.*backend=mujoco"):
        unilab.make("cartpole", backend="mjwarp", device="cpu")


def test_a_backend_gets_every_option_and_ignored_ones_are_logged(caplog):
    seen = {}
    unilab.register_backend("spy", lambda *args, **options: seen.update(options) or MujocoBackend(*args))
    env = build(Box(), backend="spy", mjwarp_njmax=7)
    assert seen == unilab.env_backend_kwargs(env.cfg)
    assert (seen["mjwarp_validate_tensor_finite"], seen["mjwarp_njmax"]) == (False, 7)
    assert "backend=spy ignores mjwarp_njmax" in caplog.text


def test_the_cpu_path_loads_neither_warp_nor_hydra_nor_the_learner():
    script = "import sys, unilab; unilab.make('cartpole', backend='cpu')\n"
    script += "print({'warp', 'hydra', 'rsl_rl'} & set(sys.modules))"
    assert python("-c", script).stdout == "set()\n"
