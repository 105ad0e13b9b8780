"""Checks the CUDA path from a plain checkout, in which unilab need not be installed, and writes one JSON file.

python scripts/gpu_check.py [--out FILE.json]   on a machine with an NVIDIA GPU
python scripts/gpu_check.py --rehearse          the same parts, tiny, on Warp's CPU device
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]


def parts(rehearse: bool, result: Path) -> dict[str, list[str]]:
    """Python's arguments for each. The first compiles Go1's kernels, so that training finds them cached."""
    measuring = [f"--json={result}", *["--rehearse"] * rehearse]
    return {
        "go1": ["benchmarks/compare.py", "gpu-go1", "--rounds=5", *measuring],
        "waits": ["benchmarks/waits.py", *measuring],
        "training": ["benchmarks/time_to_walk.py", "--backend=mjwarp", "--max-seconds=90", *measuring],
        "options": ["benchmarks/compare.py", "gpu-go1-options", "--rounds=5", *measuring],  # compile, and TF32
        "g1": ["benchmarks/compare.py", "gpu-g1", "--rounds=5", *measuring],
        # Naming the device makes the tests fail, rather than skip, if it is missing.
        "tests": [
            "-m",
            "pytest",
            "-q",
            "--slow",
            "-m",
            "cuda and not release",
            f"--gpu-device={'cpu' if rehearse else 'cuda'}",
        ],
    }


def run(arguments: list[str], result: Path, seconds: float) -> dict[str, Any]:
    print("+ python", *arguments, flush=True)
    result.unlink(missing_ok=True)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))}
    began = time.monotonic()
    try:
        done = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, timeout=seconds, check=False)
        status = "failed" if done.returncode else "ok"
    except subprocess.TimeoutExpired:
        status = "out of time"
    figures = json.loads(result.read_text()) if result.exists() else {}
    return {"status": status, "wall_seconds": time.monotonic() - began, **figures}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts(False, ROOT))}; by default all")
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("gpu_check.json"), metavar="FILE.json")
    parser.add_argument("--seconds", type=float, default=570, help="for all parts together")
    args = parser.parse_args()
    deadline, results = time.monotonic() + args.seconds, {}
    with tempfile.TemporaryDirectory() as scratch:
        known = parts(args.rehearse, result := Path(scratch, "result.json"))
        if not known.keys() >= set(args.parts):
            parser.error(f"choose from {', '.join(known)}")
        for name in args.parts or known:
            results[name] = run(known[name], result, deadline - time.monotonic())
            args.out.write_text(json.dumps({"rehearsal": args.rehearse, **results}, indent=2) + "\n")
    print(", ".join(f"{name}: {part['status']}" for name, part in results.items()) + f". See {args.out}.")
    return int(any(part["status"] != "ok" for part in results.values()))


if __name__ == "__main__":
    sys.exit(main())
