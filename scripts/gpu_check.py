"""Runs the tests marked `cuda`, then the throughput benchmark, from a plain checkout: unilab need not be installed.

python scripts/gpu_check.py [--out DIR]     on a machine with an NVIDIA GPU
python scripts/gpu_check.py --rehearse      the same tests and benchmark, on Warp's CPU device
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--out", type=Path, help="a folder for the benchmark's JSON files")
    args = parser.parse_args()
    device = "cpu" if args.rehearse else "cuda"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))}

    def run(*command: str) -> int:
        print("+ python", *command, flush=True)
        return subprocess.run([sys.executable, *command], cwd=ROOT, env=environment, check=False).returncode

    # Naming the device makes the tests fail, rather than skip, if it is missing.
    failures = [run("-m", "pytest", "-q", "-m", "cuda", f"--gpu-device={device}")]
    for task, backend in (("cartpole", "mjwarp"), ("velocity", "mjwarp"), ("cartpole", "mujoco")):
        size = ["--num-envs=16", "--steps=10", "--rounds=3"] if args.rehearse else ["--num-envs=4096", "--steps=100"]
        if args.out:
            args.out.mkdir(parents=True, exist_ok=True)
            size.append(f"--json={args.out.resolve() / f'{task}-{backend}.json'}")
        failures.append(
            run("benchmarks/throughput.py", f"--task={task}", f"--backend={backend}", f"--device={device}", *size)
        )
    return int(any(failures))


if __name__ == "__main__":
    sys.exit(main())
