"""Whether AMP follows its data: python benchmarks/style.py FOLDER [--robot menagerie:unitree_go1]

Two `velocity` policies learn different gaits and are recorded. examples/amp.py then trains on each recording. Gaits are
compared by figures that the discriminator has no part in. What is already in FOLDER is not made again.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

import unilab

GAITS = {"quick": {"gait_seconds": 0.34, "swing_height": 0.04}, "high": {"gait_seconds": 0.64, "swing_height": 0.14}}
EXAMPLE = Path(__file__).resolve().parents[1] / "examples/amp.py"


def joint_states(path: Path) -> np.ndarray:
    with np.load(path) as file:
        return np.concatenate([file["joint_positions"], file["joint_velocities"]], axis=2)[50:]


def strides(states: np.ndarray) -> tuple[float, float]:
    """The strongest frequency of the joints' angles, in cycles a step, and their mean range, in rad."""
    angles = states[..., : states.shape[2] // 2]
    power = (np.abs(np.fft.rfft(angles - angles.mean(axis=0), axis=0)) ** 2).sum(axis=(1, 2))
    frequencies = np.fft.rfftfreq(len(angles))
    return frequencies[np.argmax(power * (frequencies > 0.01))], np.ptp(
        np.percentile(angles, [2, 98], axis=0), axis=0
    ).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--robot", default="menagerie:unitree_go1")
    args, states = parser.parse_args(), {}
    for name, gait in GAITS.items():
        for run in (args.folder / name, args.folder / f"amp_{name}"):
            if not run.exists() and run.name == name:
                unilab.train("velocity", {"robot": args.robot, **gait}, run_dir=run)
            elif not run.exists():
                clips = args.folder / f"{name}.npz"
                subprocess.run([sys.executable, EXAMPLE, clips, "--robot", args.robot, "--run-dir", run], check=True)
            calm = {"push_speed": 0, "command_seconds": 2.5}
            states[run.name] = joint_states(unilab.record(run, run.with_suffix(".npz"), 500, calm, num_envs=32))

    scale = np.concatenate([states[name] for name in GAITS]).std(axis=(0, 1))
    rows = {name: torch.from_numpy(own / scale).float().flatten(0, 1) for name, own in states.items()}
    columns = [
        "policy",
        "strides a second",
        "joints' range, rad",
        *(f"distance to {x}" for x in GAITS),
        "error, m/s",
        "falls",
    ]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for name, own in states.items():
        (frequency, reach), metrics = strides(own), unilab.evaluate(args.folder / name, 200, seed=1)["metrics"]
        distances = [float(torch.cdist(rows[name][::5], rows[gait]).amin(dim=1).mean()) for gait in GAITS]
        cells = [
            f"{50 * frequency:.1f}",
            *(f"{x:.2f}" for x in (reach, *distances)),
            f"{metrics['tracking_error']:.3f}",
        ]
        print(f"| {' | '.join([name, *cells])} | {metrics['terminated']:.1%} |", flush=True)


if __name__ == "__main__":
    main()
