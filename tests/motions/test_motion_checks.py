"""A motion that cannot be the robot's is refused when the env is built, and one that only grazes a limit is not."""

from pathlib import Path

import numpy as np
import pytest

import unilab
from legged_support import QUADRUPED
from motion_support import CLIP, MODEL, clip_options, qpos_at, real_clip, rows_of, stored_frames, tracking
from unilab.motions.motion import Motion
from unilab.motions.skeleton import Skeleton

KNEE = MODEL.joint("front_left_knee")
LONG = qpos_at(np.arange(361) / 60)


def with_columns(qpos, *first):
    return np.c_[qpos[:, first], qpos[:, len(first) :]]


def with_value(qpos, frames, column, value):
    qpos = qpos.copy()
    qpos[frames, column] = value
    return qpos


def with_y_up(qpos):
    """Turned by -90 degrees about x."""
    w, x, y, z = qpos[:, 3:7].T
    return np.c_[qpos[:, 0], qpos[:, 2], -qpos[:, 1], np.c_[w + x, x - w, y + z, z - y] / np.sqrt(2), qpos[:, 7:]]


@pytest.mark.parametrize(
    ("qpos", "expected"),
    [
        (with_columns(CLIP, 0, 2, 1), "0.30 m under the ground"),
        (with_y_up(CLIP), "stands along y"),
        (CLIP * np.r_[[3.28] * 3, [1] * 16], "0.69 m above the ground"),
        (CLIP * np.r_[1000, 1000, [1] * 17], "moves at 50 m/s"),
        (CLIP * np.r_[[1] * 9, -1, [1] * 9], "front_left_knee is at 1.6, .* order and signs"),
        (with_value(CLIP, slice(40, 50), 9, KNEE.range[1] + 1), "frame 40: front_left_knee .* in 10 of 121 frames"),
        (with_value(CLIP, slice(None), 9, KNEE.range[0] - 0.3), "in 121 of 121 frames"),
        (with_value(CLIP, slice(40, 50), 2, 0), "frame 4.: the robot is 0.30 m under the ground"),
        (with_value(LONG, slice(120, 301), 2, 1.3), "frame 120: the robot is up to 1.00 m above the ground, for 3.0 s"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_motion_that_cannot_be_this_robots_is_refused(qpos, expected):
    with pytest.raises(unilab.ConfigError, match=expected):
        tracking(clip_options(qpos))


def test_a_motion_may_graze_a_limit():
    env = tracking(clip_options(with_value(CLIP, slice(40, 50), 9, KNEE.range[0] - 0.1)))
    assert stored_frames(env.sim.model)[:, 9].min() == pytest.approx(KNEE.range[0] - 0.1)


def test_a_motion_may_be_recorded_on_the_scenes_own_ground():
    stage = '<worldbody><geom type="box" size="5 5 0.5" pos="0 0 0.5"/>'
    Path("stage.xml").write_text(QUADRUPED.replace("<worldbody>", stage))
    env = tracking(clip_options(CLIP + np.eye(19)[2]) | {"robot": "stage.xml", "start_at": 0})
    assert env.sim.qpos[0, 2].item() == pytest.approx(CLIP[0, 2] + 1, abs=1e-3)


def test_an_upright_robot_whose_feet_slide_in_the_wrong_order_is_refused():
    walk = stored_frames(tracking({}).sim.model)
    options = clip_options(rows_of(walk)) | {"motion_fps": 50}
    with pytest.raises(unilab.ConfigError, match=r"feet slide .* set task\.motion_quat_order=xyzw"):
        tracking(options)
    frames = stored_frames(tracking(options | {"motion_quat_order": "xyzw"}).sim.model)
    np.testing.assert_allclose(frames, walk, atol=1e-3)


def test_a_real_clip_loads_but_not_with_its_columns_mixed_up():
    rows = np.loadtxt(real_clip("J_ShortDance16_JazzWalk.csv"), delimiter=",")
    model = tracking({}, 1, "g1_tracking").sim.model
    robot, qpos = Skeleton(model, 1, model.key_qpos[0]), with_columns(rows, 0, 1, 2, 6, 3, 4, 5)

    def read(frames, order=None):
        np.save("clip.npy", frames)
        return Motion.read(Path("clip.npy"), 60, order, robot, 1 / 60)

    np.testing.assert_array_equal(read(qpos).frames[:, 7:], rows[:, 7:])
    right_leg_first = with_columns(qpos, *range(7), *range(13, 19), *range(7, 13))
    for frames, order, expected in [
        (with_columns(qpos, 0, 2, 1), None, "under the ground"),
        (with_columns(qpos, 1, 0), None, "x and y swapped"),
        (right_leg_first, None, "left and right swapped"),
        (rows, "wxyz", "does not rest on the ground"),
    ]:
        with pytest.raises(unilab.ConfigError, match=expected):
            read(frames, order)
