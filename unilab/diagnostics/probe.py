"""The doctor's child process: `python -m unilab.diagnostics.probe NAME [ARGUMENT]` prints what it finds as JSON."""

import json
import sys
from typing import Any


def torch_build() -> dict[str, Any]:
    import torch

    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    return {"version": torch.__version__, "cuda": torch.version.cuda, "rocm": torch.version.hip, "gpus": gpus}


def warp_build() -> dict[str, Any]:
    import warp

    warp.config.log_level = warp.LOG_WARNING
    warp.init()
    return {"version": warp.__version__, "cuda": ".".join(map(str, warp.get_cuda_toolkit_version() or ()))}


def mujoco_build() -> dict[str, Any]:
    import mujoco

    return {"version": mujoco.__version__}


def auto() -> dict[str, Any]:
    from unilab.backends.registry import automatic_choice

    name, device, reason = automatic_choice(None)
    return {"backend": name, "device": str(device), "reason": reason}


def step(backend: str, device: str | None = None) -> dict[str, Any]:
    import torch

    import unilab

    with unilab.make("cartpole", num_envs=2, backend=backend, device=device) as env:
        before = env.get_observations()["policy"]
        after = env.step(torch.ones(2, 1, device=env.device)).obs["policy"]
        if torch.equal(before, after) or env.stats()["diverged"]:
            raise RuntimeError("a pushed cartpole did not move, or diverged")
    return {"device": str(env.device)}


if __name__ == "__main__":
    print("\n" + json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
