"""The `unilab` command."""

import argparse
import contextlib
import io
import json
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TextIO, cast

import unilab
from unilab.cli import commands, deploy, diagnose
from unilab.cli.compare import compare
from unilab.cli.messages import plain_messages
from unilab.cli.streams import SafeStream
from unilab.common.files import refusing_long_paths
from unilab.errors import ConfigError, UnilabError, suggest

_EXAMPLES = """examples:
  unilab train
  unilab train task=my_task.py:MyTask backend=cpu env.num_envs=512 algo.learning_rate=3e-4 max_seconds=600
  unilab eval runs/cartpole-20260101-120000 episodes=200 --json
  unilab play runs/cartpole-20260101-120000 video=pole.mp4"""


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status: 2 for bad input, 1 for a fault in the run."""
    # Torch's idle threads otherwise spin for milliseconds, which on a busy machine slows training tenfold.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    out, err = (cast(TextIO, SafeStream(stream)) for stream in (sys.stdout, sys.stderr))
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), contextlib.ExitStack() as stack:
        stack.callback(out.flush)
        return _run(list(sys.argv[1:] if argv is None else argv))


def _run(argv: list[str]) -> int:
    try:
        args = _parse(argv)
        leads = (
            args.run_command is not commands.train or os.getenv("WORLD_SIZE", "1") == "1" or os.getenv("RANK") == "0"
        )
        output = io.StringIO() if not leads else sys.stderr if args.json else sys.stdout
        gpu = _pretend_gpu() if getattr(args, "pretend_gpu", False) else contextlib.nullcontext()
        with plain_messages(logging.INFO if leads else logging.WARNING), contextlib.redirect_stdout(output), gpu:
            result = refusing_long_paths()(args.run_command)(args)
    except UnilabError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
    except KeyboardInterrupt:
        return 130
    if args.json and leads:
        # JSON has no NaN, which a task's metric can be.
        print(json.dumps(json.loads(json.dumps(result), parse_constant=lambda _: None)))
    return 0 if result.get("ok", True) else 1


@contextlib.contextmanager
def _pretend_gpu() -> Iterator[None]:
    from unilab.cuda.pretend import PretendGpu

    with PretendGpu(warp=find_spec("mujoco_warp") is not None):
        yield


def _parse(argv: list[str]) -> argparse.Namespace:
    parser, by_command = parsers()
    if not argv or argv[0].startswith("-"):
        return parser.parse_args(argv or ["--help"])
    if argv[0] not in by_command:
        raise ConfigError(f"Unknown command {argv[0]!r}. {suggest(argv[0], by_command)}")
    args, unknown = by_command[argv[0]].parse_known_intermixed_args(argv[1:])
    if unknown:
        raise ConfigError(f"Unknown option {unknown[0]}. Settings are KEY=VALUE, with no dashes: see --help.")
    return args


def parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser("unilab", description=unilab.__doc__, epilog=_EXAMPLES, formatter_class=formatter)
    parser.add_argument("--version", action="version", version=unilab.__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run_command: object, summary: str) -> argparse.ArgumentParser:
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        subparser.add_argument("--json", action="store_true", help="print one JSON object and nothing else on stdout")
        subparser.set_defaults(run_command=run_command)
        return subparser

    train = command("train", commands.train, "Train a policy.")
    keys = "task=NAME|file.py:Class, backend=, algo=, iterations=, max_seconds=, run_dir=, resume=, init_from=, "
    keys += "eval_interval=, trust_code=, env.KEY=, task.KEY=, algo.KEY=; with -m, hydra/launcher=joblib|submitit_slurm"
    train.add_argument("settings", nargs="*", metavar="KEY=VALUE", help=keys)
    train.add_argument("-m", "--multirun", action="store_true", help="sweep, as in env.seed=0,1,2: one run for each")

    def run_command(name: str, function: object, summary: str, keys: str) -> argparse.ArgumentParser:
        subparser = command(name, function, summary)
        subparser.add_argument("run", help="a run folder, or a checkpoint")
        subparser.add_argument("settings", nargs="*", default=[], metavar="KEY=VALUE", help=keys)
        return subparser

    keys = "backend=, env.KEY=, task.KEY=, task=file.py:Class (if the run has no copy), trust_code="
    summary = "Score a run's policy, with the same number of episodes in each env."
    for subparser in (train, run_command("eval", commands.evaluate, summary, f"episodes=, {keys}")):
        subparser.add_argument("--pretend-gpu", action="store_true", help="take the CUDA path, slowly, on the CPU")
    keys = f"video=FILE.mp4, frames=, width=, height=, camera=; or host=, port=, browser=; {keys}"
    run_command("play", commands.play, "Watch a run's policy in the browser, or record a video of it.", keys)
    keys = "format=policy|controller|unitree|reference, out=FILE|DIR, task.KEY=, task=, trust_code="
    run_command("export", commands.export, "Write a run's policy, or its whole controller, as ONNX.", keys)
    keys = "backend=, env.KEY=, task.KEY=, task=, trust_code="
    summary = "Find where a policy breaks, under latency, a payload, weak motors and more."
    run_command("robustness", deploy.robustness, summary, f"episodes=, out=FILE.png, {keys}")
    summary = "Save a policy's rollouts, with names and units."
    run_command("record", deploy.record, summary, f"out=FILE.npz, steps=, {keys}")
    summary = "Print the Python code that opening a run would run, without running it."
    command("code", commands.show_code, summary).add_argument("run", help="a run folder, or a checkpoint")
    keys = (
        "runs, checkpoints or sweeps' folders; and episodes=, out=FILE.png, trust_code=, backend=, env.KEY=, task.KEY="
    )
    summary = "Rank runs by their evaluated return, and draw their learning curves."
    command("compare", compare, summary).add_argument("runs", nargs="+", metavar="RUN", help=keys)

    def diagnostic(name: str, function: object, summary: str, keys: str) -> argparse.ArgumentParser:
        subparser = command(name, function, summary)
        if name == "replay":
            subparser.add_argument("dump", help="the .npz file that an error or a warning named")
        subparser.add_argument("settings", nargs="*", default=[], metavar="KEY=VALUE", help=keys)
        return subparser

    keys = "task=NAME or model=FILE, num_envs=64,256, backend=cpu,mjwarp, seconds=, plot=FILE.png, env.KEY=, task.KEY="
    bench = diagnostic("bench", diagnose.bench, "Measure a task's or a model's speed, and see where it goes.", keys)
    keys = "task=NAME|file.py:Class, backend= (to compare with cpu), env.KEY=, task.KEY="
    check = diagnostic("check", diagnose.check, "Find what in a task would be slow on a GPU, or silently wrong.", keys)
    for subparser in (train, bench, check):
        subparser.add_argument("--config-dir", type=Path, metavar="DIR", help="a folder with your presets in DIR/task/")
    keys = "robot=FILE, log=FILE_OR_FOLDER, out=FILE.xml, kp=, kd="
    diagnostic("identify", deploy.identify, "Fit a robot's drives to logs of the real one.", keys)
    keys = "model=FILE, out=FILE.xml, backend=, env.device="
    diagnostic("tune", diagnose.tune, "Find a faster variant of a model that behaves like it.", keys)
    diagnostic("replay", diagnose.replay, "Rerun a dump in plain MuJoCo, to see where a fault began.", "video=FILE.mp4")
    diagnostic("doctor", diagnose.doctor, "Examine this installation.", "backend=")
    command("list", commands.list_all, "List the tasks, backends and algorithms.")
    return parser, dict(subparsers.choices)
