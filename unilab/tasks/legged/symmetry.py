"""The left-right mirror of the `velocity` task's actions and observations."""

import mujoco
import numpy as np

from unilab.env.symmetry import Mirror, Symmetry
from unilab.robots.mirror import NotSymmetricError, compare_soles, mirror_joints, mirror_points, try_mirror
from unilab.tasks.legged.sensors import IMU

_VECTOR, _ROTATION = Mirror([1, -1, 1]), Mirror([-1, 1, -1])


def walking_symmetry(
    model: mujoco.MjModel,
    stand: mujoco.MjData,
    scales: dict[str, float],
    foot_groups: np.ndarray,
    scan_points: np.ndarray,
) -> Symmetry:
    """`scales` has the driven joints, in order. Raises `NotSymmetricError`."""
    middle, joints = stand.site(IMU).xpos, [model.joint(name).id for name in scales]
    soles = np.array([stand.sensor(f"foot{i}_position").data for i in range(len(foot_groups))]) - middle
    order, signs = mirror_joints(model, stand, joints, middle)
    feet = mirror_points(soles, 0.05 * middle[2], "feet")
    swaps = set(foot_groups[feet] != foot_groups)
    if len(swaps) > 1:
        raise NotSymmetricError("the mirror image of its gait is another gait")
    actuators = [list(model.actuator_trnid[:, 0]).index(joint) for joint in joints]
    try_mirror(model, stand, actuators, np.array(list(scales.values())), (order, signs), IMU)
    compare_soles(model, stand, [int(model.site(f"unilab_foot{i}").bodyid[0]) for i in range(len(feet))], feet)
    by_joint, by_foot = Mirror(signs, order), Mirror(order=feet)
    terms = dict.fromkeys(("joint_positions", "joint_velocities", "last_action"), by_joint)
    terms |= {"gyro": _ROTATION, "up": _VECTOR, "velocity": _VECTOR, "command": Mirror([1, -1, -1]), "height": Mirror()}
    terms |= {"foot_heights": by_foot, "foot_contacts": by_foot}
    terms["clock"] = Mirror(-1 if swaps.pop() else 1)  # half a stride later, the other side swings
    terms["height_scan"] = Mirror(order=mirror_points(scan_points, 1e-5, "scan's points"))
    return Symmetry(by_joint, terms)
