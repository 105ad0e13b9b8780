"""The commands. Each prints for people, and returns what `--json` prints instead.

Each imports what it needs as late as it can, so that a typo is reported before torch has loaded.
"""

import argparse
import contextlib
import shlex
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Any

from unilab.backends.registry import backend_names
from unilab.cli.overrides import evaluation_config, training_config
from unilab.cli.progress import progress_display
from unilab.tasks.registry import CONFIG_DIR, task_names


def train(args: argparse.Namespace) -> dict[str, Any]:
    cfg = training_config(args.settings, args.config_dir)
    from unilab.learning.train import train as run_training

    with progress_display(cfg.iterations, sys.stdout) as show, _stop_requests() as stop:
        result = run_training(cfg, show, stop)
    print(f"Trained for {result.iteration} iterations, {result.env_steps:,} env steps, in {result.seconds:.0f} s.")
    print(f"Next: unilab eval {shlex.quote(str(result.run_dir))}")
    return {
        "run_dir": str(result.run_dir),
        "iteration": result.iteration,
        "env_steps": result.env_steps,
        "seconds": result.seconds,
    }


def evaluate(args: argparse.Namespace) -> dict[str, Any]:
    cfg = evaluation_config(args.settings)
    from unilab.learning.evaluate import envs_for
    from unilab.learning.evaluate import evaluate as run_evaluation
    from unilab.learning.policy import load

    env, policy = load(args.run, cfg.task, **{"num_envs": envs_for(cfg.episodes), **cfg.env})
    with env:
        result = run_evaluation(env, policy, cfg.episodes)
    print(f"{result['episodes']} episodes of the policy from iteration {result['iteration']}, on {env.cfg.backend}")
    rows = {"mean return": result["mean_return"], "mean length": result["mean_length"], **result["metrics"]}
    for name, value in rows.items():
        print(f"  {name:<{max(map(len, rows))}}  {value:.4g}")
    return result


def list_all(args: argparse.Namespace) -> dict[str, Any]:
    algos = sorted(path.stem for path in (CONFIG_DIR / "algo").glob("*.yaml"))
    result = {"tasks": task_names(), "backends": backend_names(), "algos": algos}
    for kind, names in result.items():
        print(f"{kind}:")
        for name in names:
            print(f"  {name:<12}{_summary(kind.removesuffix('s'), name)}".rstrip())
    return result


def _summary(group: str, name: str) -> str:
    """The comment that opens a shipped YAML file."""
    path = CONFIG_DIR / group / f"{name}.yaml"
    lines = path.read_text("utf-8").splitlines() if path.is_file() else []
    return next((line.removeprefix("# ") for line in lines if not line.startswith("# @")), "")


@contextlib.contextmanager
def _stop_requests() -> Iterator[Callable[[], bool]]:
    """The first Ctrl-C or SIGTERM asks training to save and end after its iteration. The second is obeyed at once."""
    received: list[int] = []

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def request(number: int, _frame: object) -> None:
        received.append(number)
        restore()
        print("\nStopping after this iteration, with a checkpoint. Press Ctrl-C again to quit now.", file=sys.stderr)

    previous = {number: signal.signal(number, request) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield lambda: bool(received)
    finally:
        restore()
