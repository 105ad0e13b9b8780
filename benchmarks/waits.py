"""Counts stream syncs and blocking copies in 50 Go1 steps on mjwarp, with resets: python benchmarks/waits.py"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile, record_function

import unilab

WAITS = (
    "cudaStreamSynchronize",
    "cudaDeviceSynchronize",
    "cudaEventSynchronize",
    "cudaMemcpy",
    "cuStreamSynchronize",
    "cuCtxSynchronize",
)


def count(call: Callable[[torch.Tensor], object], actions: torch.Tensor) -> dict[str, int]:
    """The waits, and the copies down and up, that torch.profiler sees in one call per action."""
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * actions.is_cuda]
    with profile(activities=activities) as profiler, record_function("calls"):
        for action in actions:
            call(action)
    events = profiler.events()
    span = next(e.time_range for e in events if e.name == "calls" and e.device_type == torch.autograd.DeviceType.CPU)
    # The profiler itself synchronises as it stops, outside the span.
    waits = sum(event.name in WAITS and span.start <= event.time_range.start <= span.end for event in events)
    copies = {"down": "DtoH", "up": "HtoD", "blocking_down": "Device -> Pageable"}
    return {"waits": waits} | {name: sum(part in event.name for event in events) for name, part in copies.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="on Warp's CPU device, where there is nothing to count")
    parser.add_argument("--json", type=Path, metavar="FILE")
    args = parser.parse_args()
    size = {"device": "cpu", "num_envs": 4} if args.rehearse else {"device": "cuda", "num_envs": 4096}
    with unilab.make("go1", backend="mjwarp", graphs="on", max_episode_seconds=0.4, **size) as env:
        counts = count(env.step, 2 * torch.rand(50, env.num_envs, env.num_actions, device=env.device) - 1)
    print(text := json.dumps({"device": size["device"], **counts}))
    if args.json:
        args.json.write_text(text + "\n")


if __name__ == "__main__":
    main()
