"""How long `unilab train` takes to a good policy: python benchmarks/time_to_learn.py [GOAL ...] [--against CHECKOUT]

The clock starts with the process. At each checkpoint the training and the clock are paused, and the policy is scored
on the CPU, with the noise, pushes and randomisation that it trains under. One that is far off in 16 episodes is passed
over. Legged robots are scored at steps of 5 ms or less, with all colliders on.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

import unilab
from unilab.deploy.robustness import fine_physics

Figures = dict[str, float]


class Goal(NamedTuple):
    text: str
    words: str
    interval: int
    """Iterations between two scores."""
    shortfall: Callable[[Figures], float]
    """At most 1 once the goal is reached."""
    episodes: int = 200


GOALS = {
    "go1": Goal("`go1` to 0.125 m/s", "task=go1", 10, lambda x: x["tracking_error"] / 0.125),
    "go1-walks": Goal("`go1` to 0.15 m/s", "task=go1", 10, lambda x: x["tracking_error"] / 0.15),
    "g1": Goal(
        "G1 to 0.15 m/s, with at most 5% falling",
        "task=velocity task.robot=menagerie:unitree_g1",
        100,
        lambda x: max(x["tracking_error"] / 0.15, 0.95 + x["terminated"]),
    ),
    "reach": Goal(
        "`reach` with the Panda to 95%",
        "task=reach task.robot=menagerie:franka_emika_panda",
        5,
        lambda x: 1.95 - x["success"],
    ),
    "lift": Goal("`lift` to 95%", "task=lift", 5, lambda x: 1.95 - x["success"]),
    "half_cheetah": Goal("`half_cheetah` to 6,000", "task=half_cheetah", 20, lambda x: 2 - x["return"] / 6000, 32),
}
FAR_OFF = 1.2
HERE = Path(__file__).resolve().parents[1]


def score(path: Path, episodes: int) -> Figures:
    config = torch.load(path, weights_only=True)["config"]
    result = unilab.evaluate(path, episodes, fine_physics(config), seed=1, backend="cpu")
    return result["metrics"] | {"return": result["mean_return"]}


def time_to(goal: Goal, checkout: Path, words: list[str], run: Path, args: argparse.Namespace) -> dict[str, Any]:
    """The figures of the first checkpoint that reaches the goal, or else of the last."""
    words = [*goal.words.split(), f"checkpoint_interval={goal.interval}", "keep_checkpoints=1000", *words]
    command = [sys.executable, "-P", "-m", "unilab", "train", f"run_dir={run}", *words]
    path = os.pathsep.join(filter(None, [str(checkout), os.environ.get("PYTHONPATH")]))
    began, seen, result = time.monotonic(), {run / "checkpoint_000000.pt"}, {}
    process = psutil.Popen(command, env=os.environ | {"PYTHONPATH": path}, stdout=subprocess.DEVNULL)
    try:
        while not result.get("reached") and result.get("seconds", 0) < args.max_seconds:
            has_ended = process.poll() is not None
            if not (new := sorted(set(run.glob("checkpoint_*.pt")) - seen)):
                if has_ended:
                    return result or sys.exit("The training left no checkpoint.")
                time.sleep(0.02)
                continue
            seen, paused = seen | set(new), time.monotonic()
            if not has_ended:
                process.suspend()
            figures = score(new[-1], 16)
            is_near = not args.rehearse and goal.shortfall(figures) <= FAR_OFF
            figures = score(new[-1], goal.episodes) if is_near else figures
            result = {"seconds": paused - began, "env_steps": torch.load(new[-1], weights_only=True)["env_steps"]}
            result |= figures | {"reached": is_near and goal.shortfall(figures) <= 1}
            print(run.name, json.dumps(result), file=sys.stderr, flush=True)
            began += time.monotonic() - paused
            if not has_ended:
                process.resume()
        return result
    finally:
        if process.poll() is None:
            process.kill()
            process.wait()


def median(results: list[dict[str, Any]]) -> dict[str, Any]:
    return sorted(results, key=lambda x: (not x["reached"], x["seconds"]))[len(results) // 2]


def cells(results: dict[str, dict[str, Any]]) -> list[str]:
    row = [
        f"{'' if x['reached'] else 'not in '}{x['seconds']:.0f} s, {x['env_steps'] / 1e6:.2f} M env steps"
        for x in results.values()
    ]
    if other := results.get("other"):
        is_known = other["reached"] and results["this"]["reached"]
        row.append(f"{other['seconds'] / results['this']['seconds']:.1f}x" if is_known else "")
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("goals", nargs="*", metavar="GOAL", help=", ".join(GOALS))
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="another version, run in turn with this one")
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="the median run is reported")
    parser.add_argument("--max-seconds", type=float, default=3600, help="for each run")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="a new folder for the runs")
    parser.add_argument("--rehearse", action="store_true", help="one tiny iteration, on the CPU")
    parser.add_argument("--json", type=Path, metavar="FILE")
    args = parser.parse_args()
    if unknown := set(args.goals) - set(GOALS):
        parser.error(f"{', '.join(sorted(unknown))} is not among the goals: {', '.join(GOALS)}")
    if args.against and not (args.against / "unilab").is_dir():
        parser.error(f"{args.against} is not a checkout of unilab")
    checkouts = {"this": HERE} | ({"other": args.against.resolve()} if args.against else {})
    words = [f"backend={args.backend}"]
    words += ["env.device=cpu", "env.num_envs=4", "env.max_episode_seconds=0.2", "iterations=1"] * args.rehearse
    columns = ["goal", "this version", *["the other", "sooner"] * bool(args.against)]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|", flush=True)
    table = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.goals or [x for x in GOALS if x != "go1-walks"]:
            runs: dict[str, list[dict[str, Any]]] = {who: [] for who in checkouts}
            for seed in args.seeds:
                for who, checkout in checkouts.items():
                    run = Path(args.keep or scratch, f"{name}-{who}-{seed}")
                    runs[who].append(time_to(GOALS[name], checkout, [*words, f"env.seed={seed}"], run, args))
            table[name] = {who: median(results) for who, results in runs.items()}
            print(f"| {' | '.join([GOALS[name].text, *cells(table[name])])} |", flush=True)
            if args.json:
                args.json.write_text(json.dumps(table) + "\n")


if __name__ == "__main__":
    main()
