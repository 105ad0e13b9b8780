"""What a Go1 env costs besides its physics: python benchmarks/footprint.py [--json FILE]"""

import argparse
import compileall
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import unilab
from unilab.env.torch_env import stepper_of

_IMPORTS = "import torch, mujoco"
_FIRST_STEP = "import torch, unilab; unilab.make('go1', num_envs=1024, backend='cpu').step(torch.zeros(1024, 12))"


def go1(num_envs: int, **cfg: object) -> unilab.TorchEnv:
    env = unilab.make("go1", num_envs=num_envs, **{"backend": "cpu", **cfg})
    stepper_of(env).stagger_time_limits()
    return env


def seconds_per_step(env: unilab.TorchEnv, steps: int) -> float:
    actions = 2 * torch.rand(steps, env.num_envs, env.num_actions) - 1
    began = time.perf_counter()
    for action in actions:
        env.step(action)
    return (time.perf_counter() - began) / steps


def start_up() -> dict[str, float]:
    """Until the process says that it is done: shutting down is not starting up."""
    compileall.compile_dir(Path(unilab.__file__).parent, quiet=1)  # as any install has, or leaves after one run

    def seconds(code: str) -> float:
        began = time.perf_counter()
        subprocess.run([sys.executable, "-c", f"{code}; import os; os._exit(0)"], check=True)
        return time.perf_counter() - began

    pairs = [(seconds(_IMPORTS), seconds(_FIRST_STEP)) for _ in range(6)][1:]
    return {
        "import_seconds": statistics.median(imports for imports, _ in pairs),
        "further_seconds_to_first_step": statistics.median(total - imports for imports, total in pairs),
    }


def operations() -> dict[str, float]:
    """In a step in which an env is reset, views included."""
    calls = []

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, func: object, types: object, args: tuple = (), kwargs: object = None) -> object:
            calls.append(func)
            return func(*args, **(kwargs or {}))

    env = go1(64, max_episode_seconds=0.02)
    action = torch.zeros(64, 12)
    env.step(action)
    with Counting():
        env.step(action)
    return {"torch_operations_per_step": len(calls)}


def scaling() -> dict[str, float]:
    small = go1(1024)
    seconds_per_step(small, 20)
    before = psutil.Process().memory_info().rss
    large = go1(10240)
    seconds_per_step(large, 20)
    memory = psutil.Process().memory_info().rss - before
    ratios = [seconds_per_step(large, 3) / (10 * seconds_per_step(small, 30)) for _ in range(7)]
    return {"time_per_env_at_10x": statistics.median(ratios), "megabytes_per_env": memory / 10240 / 1e6}


def recorder() -> dict[str, float]:
    """Timed inside the step, since the cost is smaller than the noise between two runs."""
    env, spent = go1(1024), []

    def clocked(method: str) -> None:
        work = getattr(stepper_of(env).recorder, method)

        def timed(*args: object) -> object:
            began = time.perf_counter()
            result = work(*args)
            spent.append(time.perf_counter() - began)
            return result

        setattr(stepper_of(env).recorder, method, timed)

    for method in ("follow", "record", "freeze"):
        clocked(method)
    total = 100 * seconds_per_step(env, 100)
    return {"recorder_share_of_step": sum(spent) / total}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE")
    args = parser.parse_args()
    results = start_up() | scaling() | recorder() | operations()
    for name, value in results.items():
        print(f"{name:<32}{value:.3g}")
    if args.json:
        args.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
