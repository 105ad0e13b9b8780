"""Times `env.step` beside the bare engine, on the same model, substeps and threads, in interleaved rounds.

python benchmarks/throughput.py [--task cartpole] [--backend cpu] [--device cuda] [--num-envs 4096] [--json FILE]
"""

import argparse
import json
import os
import platform
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import mujoco
import numpy as np
import torch
from mujoco.batch import Batch

import unilab


def bare_mujoco(model: mujoco.MjModel, qpos: np.ndarray, ctrl: np.ndarray, substeps: int, threads: int) -> Callable:
    """The engine at its fastest: no MjData per env, and no refresh of poses or sensors."""
    batch = Batch(model, len(qpos), threads)
    batch.qpos = qpos

    def step(index: int) -> None:
        batch.ctrl = ctrl[index]
        batch.step(nstep=substeps)

    return step


def bare_warp(
    model: mujoco.MjModel, qpos: np.ndarray, ctrl: np.ndarray, substeps: int, device: str, room: dict
) -> Callable:
    """All substeps in one graph."""
    import mujoco_warp as mjw
    import warp as wp

    with wp.ScopedDevice(device):
        m, d = mjw.put_model(model), mjw.make_data(model, len(qpos), **room)
        m.opt.warn_overflow = False
        d.qpos.assign(qpos)
        controls = [wp.array(row, dtype=float) for row in ctrl]
        mjw.step(m, d)
        with wp.ScopedCapture() as capture:
            for _ in range(substeps):
                mjw.step(m, d)

    def step(index: int, _keep_alive: object = m) -> None:
        wp.copy(d.ctrl, controls[index])
        wp.capture_launch(capture.graph)

    return step


def measure(args: argparse.Namespace) -> dict:
    threads = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    graphs = "on" if args.backend == "mjwarp" and args.device != "cpu" else "auto"
    env = unilab.make(
        args.task, num_envs=args.num_envs, backend=args.backend, device=args.device, num_threads=threads, graphs=graphs
    )
    generator = torch.Generator().manual_seed(0)
    actions = (torch.rand(args.steps, env.num_envs, env.num_actions, generator=generator) * 2 - 1).to(env.device)
    qpos = env.sim.qpos.cpu().numpy().copy()
    ctrl = np.stack([env.task.act(env.sim, action.to(env.sim.device)).cpu().numpy() for action in actions])
    if env.cfg.backend == "mjwarp":
        data = env.backend._d
        room = {"naconmax": data.naconmax, "njmax": data.njmax}
        bare = bare_warp(env.sim.model, qpos, ctrl, env.decimation, str(env.device), room)
    else:
        bare = bare_mujoco(env.sim.model, qpos, ctrl, env.decimation, threads)
    # As in training, episodes end at different moments, so nearly every step includes a reset.
    env._program.head_start.copy_(torch.randint(env._program.max_steps, (env.num_envs,), generator=generator))

    def rate(step: Callable) -> float:
        wait = torch.cuda.synchronize if env.device.type == "cuda" else lambda: None
        wait()
        start = time.perf_counter()
        for index in range(args.steps):
            step(index)
        wait()
        return args.steps * env.num_envs / (time.perf_counter() - start)

    rounds = [(rate(bare), rate(lambda index: env.step(actions[index]))) for _ in range(args.rounds + 1)][1:]
    stats = env.stats()
    if stats["diverged"] or stats["overflow"]:
        raise SystemExit(
            f"No speed to report: {stats['diverged']} episodes diverged and {stats['overflow']} overflowed."
        )
    ratios = [ours / engine for engine, ours in rounds]
    gpu = torch.cuda.get_device_name(env.device) if env.device.type == "cuda" else None
    return {
        "task": args.task,
        "backend": env.cfg.backend,
        "hardware": gpu or f"{platform.machine()}, {threads} cores",
        "num_envs": env.num_envs,
        "episodes_ended": stats["episodes"],
        "bare_steps_per_second": statistics.median(engine for engine, _ in rounds),
        "env_steps_per_second": statistics.median(ours for _, ours in rounds),
        "ratio": statistics.median(ratios),
        "ratio_range": [min(ratios), max(ratios)],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", default="cartpole")
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--device")
    parser.add_argument("--num-envs", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=40, help="in one round")
    parser.add_argument("--rounds", type=int, default=7, help="after one to warm up")
    parser.add_argument("--json", type=Path, help="also write the result to this file")
    args = parser.parse_args()
    result = measure(args)
    print(
        "{task} on {backend} ({hardware}), {num_envs} envs: env.step {env_steps_per_second:,.0f} steps/s, bare engine "
        "{bare_steps_per_second:,.0f}; ratio {ratio:.2f} ({ratio_range[0]:.2f} to {ratio_range[1]:.2f})".format(
            **result
        )
    )
    if args.json:
        args.json.write_text(json.dumps(result, indent=2) + "\n")


if __name__ == "__main__":
    main()
