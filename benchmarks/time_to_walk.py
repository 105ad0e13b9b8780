"""How long `unilab train task=go1` takes to a tracking error of 0.15 m/s: python benchmarks/time_to_walk.py

It trains without a pause, and afterwards scores the checkpoints as `unilab eval RUN episodes=200 env.seed=1` would.
A checkpoint's time runs from the start of the process until its file was written.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import unilab
from unilab.learning.evaluate import evaluate

TARGET = 0.15


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--max-seconds", type=float, default=240)
    parser.add_argument("--rehearse", action="store_true", help="one tiny iteration, on the CPU")
    parser.add_argument("--json", type=Path, metavar="FILE")
    args = parser.parse_args()
    words = ["task=go1", f"backend={args.backend}", f"max_seconds={args.max_seconds}"]
    words += ["checkpoint_interval=10", "keep_checkpoints=1000"]
    words += ["env.device=cpu", "env.num_envs=4", "env.max_episode_seconds=0.2", "iterations=1"] * args.rehearse
    episodes, device = (4, "cpu") if args.rehearse else (200, None)
    with tempfile.TemporaryDirectory() as run:
        began = time.time()
        subprocess.run([sys.executable, "-m", "unilab", "train", f"run_dir={run}", *words], check=True)
        for path in sorted(Path(run).glob("checkpoint_*.pt"))[1:]:
            env, policy = unilab.load(path, num_envs=episodes, seed=1, backend=args.backend, device=device)
            with env:
                metrics = evaluate(env, policy, episodes)["metrics"]
            result = {
                "seconds": path.stat().st_mtime - began,
                "env_steps": torch.load(path, weights_only=True)["env_steps"],
                "tracking_error": metrics["tracking_error"],
                "falls": metrics["terminated"],
                "reached": metrics["tracking_error"] <= TARGET,
            }
            print(json.dumps(result), flush=True)
            if result["reached"]:
                break
    if args.json:
        args.json.write_text(json.dumps(result) + "\n")


if __name__ == "__main__":
    main()
