"""A legged robot follows a joystick in the style of your clips: python examples/amp.py CLIPS --robot FILE"""

import argparse

import unilab
from unilab.learning.extensions import Amp
from unilab.tasks.velocity import Velocity

OF_THE_GAIT = ("gait", "foot_lift", "height", "pose", "bounce", "wobble")


class FreeStyle(Velocity):
    """Nothing here says how to step: there is no clock, and no reward for a gait or a posture."""

    reward_weights = dict.fromkeys(OF_THE_GAIT, 0.0)

    def observe(self, sim):
        groups = super().observe(sim)
        return {group: {name: x for name, x in terms.items() if name != "clock"} for group, terms in groups.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clips", nargs="+", help="files, folders or globs, such as the output of `unilab record`")
    parser.add_argument("--robot", help="a file or menagerie:NAME. By default, the shipped quadruped")
    parser.add_argument("--fps", type=float, help="of files that state none")
    parser.add_argument("--iterations", type=int, default=600)
    parser.add_argument("--run-dir")
    args = parser.parse_args()

    def show(progress):
        if progress.iteration % 50 == 0:
            print(f"iteration {progress.iteration}/{args.iterations}", flush=True)

    # Symmetry is off, since a style need not be the same on both sides.
    algo = {"extensions": [Amp(motion=args.clips, motion_fps=args.fps)], "symmetry": False}
    try:
        run = unilab.train(
            FreeStyle, {"robot": args.robot}, algo=algo, iterations=args.iterations, run_dir=args.run_dir, callback=show
        )
    except unilab.UnilabError as error:
        raise SystemExit(error) from None
    print(run.dir, unilab.evaluate(run)["metrics"])
