"""Times the bare engine, unilab's env, its PPO training and the peers, in interleaved rounds of one run.

python benchmarks/compare.py [SUITE ...] [--peers DIR] [--against CHECKOUT] [--json FILE]

With no SUITE, all that need no GPU. Those with peers need --peers: a folder outside the repository, in which uv then
makes a throwaway environment for each. docs/performance.md says what differs between the contenders.
"""

import argparse
import contextlib
import dataclasses
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import bare
import mujoco
import numpy as np
import torch

import unilab
from unilab.common.cores import usable_cores
from unilab.config.resolver import resolve_training
from unilab.env.torch_env import stepper_of
from unilab.learning.driver import Driver
from unilab.learning.ranks import Ranks
from unilab.tasks.cartpole import Cartpole

Contender = Callable[[], float]
"""Runs one round, and returns env steps per second."""

# mjlab and reaf-sim call torch.jit.script, which later versions of torch lack.
REQUIREMENTS = {
    "unilab": ["unilab[mujoco]==1.5.2"],
    "mjlab": ["mjlab==1.6.1", "torch==2.14.1"],
    "reaf-sim": ["reaf-sim==0.0.1", "torch==2.14.1", "mujoco==4.1.0"],  # it gets MuJoCo Warp 4.1
}


@dataclasses.dataclass
class Suite:
    task: str
    num_envs: int
    steps: int
    """In one round."""
    backend: str = "cpu"
    device: str = "cpu"
    peers: tuple[str, ...] = ()
    """unilab runs on the scene of the first of these, with its solver, colliders and time step."""
    substeps: int | None = None
    variants: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    """More contenders: an "env" or a "PPO training", with its own settings. `tf32` is the algorithm's."""


_COMPILED = {"env, compiled": {"compile": True}}
_COMPILED_TRAINING = {"PPO training, compiled": {"compile": True}}
SUITES = {
    "cartpole": Suite("cartpole", 4096, 40, variants=_COMPILED),
    "go1": Suite("go1", 1024, 20, variants=_COMPILED),
    "g1-tracking": Suite("g1_tracking", 512, 20),
    "peers-go2": Suite("go2", 1024, 10, peers=("unilab", "reaf-sim"), substeps=2),
    "peers-warp-cartpole": Suite("cartpole", 256, 20, "mjwarp", peers=("mjlab", "reaf-sim"), substeps=5),
    "peers-warp-go1": Suite("go1", 64, 4, "mjwarp", peers=("mjlab", "reaf-sim"), substeps=4),
    "gpu-go1": Suite("go1", 4096, 50, "mjwarp", "cuda"),
    "gpu-go1-rough": Suite("go1_rough", 4096, 50, "mjwarp", "cuda"),
    "gpu-go1-tf32": Suite("go1", 4096, 50, "mjwarp", "cuda", variants={"PPO training, TF32": {"tf32": True}}),
    "gpu-go1-compile": Suite("go1", 4096, 50, "mjwarp", "cuda", variants=_COMPILED | _COMPILED_TRAINING),
    "gpu-g1": Suite("g1", 4096, 50, "mjwarp", "cuda"),
}


class PeersCartpole(Cartpole):
    scene: str

    def build(self) -> mujoco.MjSpec:
        return mujoco.MjSpec.from_file(self.scene)


def make_env(suite: Suite, scene: Path | None, **cfg: Any) -> unilab.TorchEnv:
    graphs = "on" if suite.device == "cuda" else "auto"
    cfg |= {"num_envs": suite.num_envs, "backend": suite.backend, "device": suite.device, "graphs": graphs}
    if scene is None:
        env = unilab.make(suite.task, **cfg)
    elif suite.task == "cartpole":
        env = unilab.TorchEnv(PeersCartpole(scene=str(scene), decimation=suite.substeps), unilab.EnvCfg(**cfg))
    else:
        as_it_is = {"robot": str(scene), "collisions": "all", "keep_solver": True, "decimation": suite.substeps}
        env = unilab.make("velocity", as_it_is, **cfg)
    stepper_of(env).stagger_time_limits()  # as in training, resets then come all the time
    return env


def timed(env: unilab.TorchEnv, steps: int, work: Callable[[], Any]) -> Contender:
    def contender() -> float:
        env.check()  # which waits for the device
        began = time.perf_counter()
        work()
        stats, seconds = env.stats(), time.perf_counter() - began
        if stats["diverged"] or stats["overflow"]:
            raise SystemExit(f"No speed to report: {stats['diverged']} diverged and {stats['overflow']} overflowed.")
        return steps * env.num_envs / seconds

    return contender


def ours(suite: Suite, scene: Path | None) -> dict[str, Contender]:
    env = make_env(suite, scene)
    shape = (suite.steps, env.num_envs, env.num_actions)
    actions = (2 * torch.rand(shape, generator=torch.Generator().manual_seed(0)) - 1).to(env.device)

    def stepping(env: unilab.TorchEnv) -> Contender:
        return timed(env, suite.steps, lambda: [env.step(action) for action in actions])

    contenders = {"env": stepping(env)}
    contenders["env"]()  # so that the bare engine starts from robots that are on the ground and moving
    start = {name: getattr(env.sim, name).cpu().numpy().copy() for name in ("qpos", "qvel")}
    controls = np.stack([env.task.act(env.sim, action).cpu().numpy() for action in actions])
    job = env.sim.model, start, controls, env.decimation
    if suite.backend == "mjwarp":
        room = {"naconmax": env.backend._d.naconmax, "njmax": env.backend._d.njmax}
        engines = {"bare": bare.on_warp(*job, str(env.device), room)}
    else:
        engines = {"bare": bare.on_threads(*job, usable_cores())}
        engines["bare, refreshed"] = bare.on_threads(*job, usable_cores(), refresh=True)
    count = suite.steps * suite.num_envs
    contenders = {name: lambda play=play: count / play() for name, play in engines.items()} | contenders
    variants = suite.variants if scene else {"PPO training": {}} | suite.variants
    for name, cfg in variants.items():
        contenders[name] = training(suite, **cfg) if name.startswith("PPO") else stepping(make_env(suite, scene, **cfg))
    return contenders


def training(suite: Suite, tf32: bool = False, **cfg: Any) -> Contender:
    settings = {"env": {"backend": suite.backend, "device": suite.device}, "algo": {"tf32": tf32}}
    algo = resolve_training(suite.task, settings)[0].algo
    driver = Driver(algo, make_env(suite, None, **cfg), Ranks())
    driver.extend()
    driver.iterate(1)  # which checks the graphs
    return timed(driver.env, algo.steps_per_env, lambda: driver.iterate(2))


def peer(name: str, suite: Suite, scene: Path, folder: Path, stack: contextlib.ExitStack) -> Contender:
    python = folder / name / "bin" / "python"
    subprocess.run(["uv", "venv", "-q", "--no-project", "--allow-existing", "-p", "3.12", folder / name], check=True)
    subprocess.run(["uv", "pip", "install", "-q", "--no-config", "-p", python, *REQUIREMENTS[name]], check=True)
    count = 1 if name == "reaf-sim" and suite.backend == "cpu" else suite.num_envs  # it has no batches on the C engine
    steps = suite.steps * (50 if count == 1 else 1)
    command = [python, "-I", Path(__file__).with_name("peer.py"), f"{name}/{suite.task}", str(count), str(steps), scene]
    log = stack.enter_context((folder / f"{name}.log").open("w"))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
    worker = stack.enter_context(subprocess.Popen(command, text=True, cwd=scene.parent, bufsize=1, **pipes))

    def answer() -> str:
        return worker.stdout.readline() or sys.exit(f"{name} failed: see {log.name}.")

    def contender() -> float:
        worker.stdin.write("\n")
        return count * steps / float(answer())

    answer()
    return contender


_SERVE = """
import compare, sys
suite = compare.SUITES[sys.argv[1]]
suite.variants.clear()
contenders = compare.ours(suite, None)
print(flush=True)
for line in sys.stdin:
    print(contenders[line.strip()](), flush=True)
"""


def other_checkout(folder: Path, suite: str, stack: contextlib.ExitStack) -> dict[str, Contender]:
    """That checkout's own contenders, on its own model, in a process that waits while it is not its turn."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), str(folder / "benchmarks")])}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    worker = subprocess.Popen([sys.executable, "-c", _SERVE, suite], cwd=folder, env=environment, **pipes)
    stack.enter_context(worker).stdout.readline()

    def play(name: str) -> float:
        worker.stdin.write(name + "\n")
        return float(worker.stdout.readline() or sys.exit(f"The benchmark in {folder} failed."))

    return {f"{name}, other": lambda name=name: play(name) for name in ("bare", "env", "PPO training")}


def measure(
    name: str, suite: Suite, rounds: int, peers: Path | None, against: Path | None
) -> dict[str, dict[str, float]]:
    """Each ratio is taken within a round, since this machine's speed drifts."""
    with contextlib.ExitStack() as stack:
        scene = Path(stack.enter_context(tempfile.TemporaryDirectory()), "scene.xml") if suite.peers else None
        theirs = {f"{name} (PyPI)": peer(name, suite, scene, peers, stack) for name in suite.peers}
        contenders = ours(suite, scene) | theirs | (other_checkout(against, name, stack) if against else {})
        table = [{name: contender() for name, contender in contenders.items()} for _ in range(rounds + 1)][1:]
    results = {}
    for name in contenders:
        rates, ratios = [row[name] for row in table], [row[name] / row["bare"] for row in table]
        results[name] = {"median": statistics.median(rates), "low": min(rates), "high": max(rates)}
        results[name] |= {"of_bare": statistics.median(ratios), "of_bare_low": min(ratios), "of_bare_high": max(ratios)}
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(SUITES))
    parser.add_argument("--peers", type=lambda text: Path(text).resolve(), metavar="DIR")
    parser.add_argument("--against", type=lambda text: Path(text).resolve(), metavar="CHECKOUT", help="of unilab")
    parser.add_argument("--plain", action="store_true", help="leave out the variants, such as compile=true")
    parser.add_argument("--rounds", type=int, default=9, help="after one to warm up")
    parser.add_argument("--rehearse", action="store_true", help="a few envs and steps, on the CPU, and no compiling")
    parser.add_argument("--json", type=Path, metavar="FILE")
    args = parser.parse_args()
    names = args.suites or [name for name, x in SUITES.items() if x.device == "cpu" and (args.peers or not x.peers)]
    for name in names:
        if name not in SUITES or (SUITES[name].peers and not args.peers):
            parser.error(f"{name} needs --peers DIR" if name in SUITES else f"choose from {', '.join(SUITES)}")
    os.environ["HF_HUB_OFFLINE"] = "1"  # the peers need no download
    results = {}
    for name in names:
        suite = SUITES[name]
        if args.plain or args.rehearse:  # compiling takes minutes
            kept = {name: cfg for name, cfg in suite.variants.items() if args.rehearse and "compile" not in cfg}
            suite = dataclasses.replace(suite, variants=kept)
        if args.rehearse:
            suite = dataclasses.replace(suite, num_envs=4, steps=3, device="cpu")
        hardware = torch.cuda.get_device_name() if suite.device == "cuda" else f"{usable_cores()} cores"
        print(f"{name}: {suite.num_envs} envs on {suite.backend} ({hardware}), in env steps per second", flush=True)
        rows = measure(name, suite, args.rounds, args.peers, args.against)
        for contender, row in rows.items():
            rates = "{median:>10,.0f} ({low:,.0f} to {high:,.0f})".format(**row)
            ratios = "{of_bare:.2f} of bare ({of_bare_low:.2f} to {of_bare_high:.2f})".format(**row)
            print(f"  {contender:<24}{rates:<36}{ratios}", flush=True)
        results[name] = {"hardware": hardware, "num_envs": suite.num_envs, "contenders": rows}
    if args.json:
        args.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
