"""An NPZ names no joints. Their order is found from where it says that the bodies are."""

from pathlib import Path

import numpy as np

from unilab.errors import ConfigError
from unilab.robots.anatomy import lineage
from unilab.robots.motions.skeleton import Skeleton

_TOLERANCE = 0.015  # of the robot's size: two models of one robot differ a little
_SAMPLES = 40


def joint_order(path: Path, frames: np.ndarray, positions: np.ndarray, robot: Skeleton) -> tuple[np.ndarray, str]:
    """Which of the file's joints each of the model's is, and the name of that order unless it is the model's own."""
    model, samples = robot.model, np.unique(np.linspace(0, len(frames) - 1, _SAMPLES).astype(int))
    orders = {"": np.arange(frames.shape[1] - 7)}
    if len(robot.joints) == len(orders[""]):
        chains = [lineage(model, int(body))[::-1] for body in model.jnt_bodyid[robot.joints]]
        depths = [sum(model.body_jntnum[chain]) for chain in chains]
        by_name = sorted(range(len(chains)), key=lambda i: (depths[i], [model.body(x).name for x in chains[i]]))
        orders["Isaac Lab's breadth-first order"] = np.argsort(np.argsort(depths, kind="stable"))
        orders["Isaac Lab's breadth-first order, with limbs by name"] = np.argsort(by_name)

    def miss(sample: int, order: np.ndarray) -> float:
        """The file's bodies may be in any order too, so each of the model's is compared with the nearest."""
        robot.pose(np.r_[frames[sample, :7], frames[sample, 7 + order]])
        moved = robot.data.xpos[np.unique(model.jnt_bodyid[robot.joints])]
        return float(np.linalg.norm(moved[:, None] - positions[sample], axis=2).min(axis=1).mean())

    misses = {name: np.nan_to_num([miss(x, order) for x in samples], nan=np.inf) for name, order in orders.items()}
    best = min(misses, key=lambda name: misses[name].mean())
    if misses[best].max() > _TOLERANCE * robot.size:
        raise ConfigError(
            f"{path}, frame {samples[misses[best].argmax()]}: joint_pos puts the bodies {misses[best].max():.3f} m "
            "from body_pos_w, in MuJoCo's order of joints as in Isaac Lab's. It is for another robot, in another order "
            "or in degrees, or its quaternions are not w, x, y, z. Set task.robot to its robot, or export it again."
        )
    return orders[best], best
