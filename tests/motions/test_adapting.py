"""The version of a motion that a robot follows, against an inverted pendulum's closed forms and plain MuJoCo."""

from pathlib import Path

import mujoco
import numpy as np
import pytest
import torch

from legged_support import biped
from motion_support import clip_options, qpos_at, real_clip, tracking
from support import constant
from unilab.motions.balance import weight_shift

DT, HEIGHT = 0.02, 0.7
TIME = np.arange(500) * DT


def standing(left_lifted=0.0):
    centre, feet = np.tile([0, 0, HEIGHT], (len(TIME), 1)), np.tile([[0, 0.1, 0], [0, -0.1, 0.0]], (len(TIME), 1, 1))
    feet[:, 0, 2] = left_lifted
    return centre, feet


def test_a_motion_that_can_be_stood_on_stays_as_it_is():
    centre, feet = standing()
    centre[:, 1] = 0.04 * np.sin(3 * TIME)  # its centre of pressure swings by 6.6 cm
    assert np.abs(weight_shift(centre, feet, DT, 1.0)).max() < 1e-9


def test_the_weight_moves_over_the_standing_foot_before_the_other_lifts():
    shift = weight_shift(*standing(0.3 * ((TIME > 3) & (TIME < 7))), DT, 1.0)
    assert shift[250] == pytest.approx([0, -0.08], abs=1e-3) and not shift[0].any()  # to the sole's edge
    lead = np.sqrt(HEIGHT / 9.81)
    assert shift[150 - round(lead / DT), 1] == pytest.approx(-0.04 / np.e, rel=0.4)  # it counts as lifted a bit early
    pressure = shift[1:-1, 1] - lead**2 * np.diff(shift[:, 1], 2) / DT**2
    assert np.abs(pressure[[120, 135, 155, 200]] - [0, 0, -0.08, -0.08]).max() < 0.005


def followed(env):
    return np.array(env.task.export_metadata(env.sim)["motion"]["qpos"])


def places(model, qpos, names):
    data, rows = mujoco.MjData(model), []
    for data.qpos[:] in qpos:
        mujoco.mj_kinematics(model, data)
        rows.append([data.body(name).xpos.copy() for name in names])
    return np.array(rows)


def biped_env(angles, **options):
    """It holds one pose for 2 s, with its lowest point on the ground. Returns the env, and that pose."""
    Path("robot.xml").write_text(biped())
    options |= {"robot": "robot.xml", "start_at": 0}
    model = tracking(options | {"adapt": False}).sim.model
    qpos = np.r_[0, 0, 0.75, 1, np.zeros(model.nq - 4)]
    for name, angle in angles.items():
        qpos[model.joint(name).qposadr] = angle
    options |= clip_options(np.tile(qpos, (121, 1)))
    return tracking(options), followed(tracking(options | {"adapt": False}))[0]


def test_straight_knees_bend_and_errors_are_still_from_the_file():
    env, recorded = biped_env({})
    model, qpos, drop = env.sim.model, followed(env)[50], 0.6 * (1 - np.cos(0.2))
    assert [qpos[model.joint(f"knee_{side}").qposadr[0]] for side in "lr"] == pytest.approx([0.4, 0.4], abs=0.04)
    assert recorded[2] - qpos[2] == pytest.approx(drop, abs=1e-3)
    np.testing.assert_allclose(*places(model, [qpos, recorded], env.task.feet), atol=2e-3)
    error = np.linalg.norm(np.subtract(*places(model, [qpos, recorded], env.task.bodies)), axis=1).mean()
    env.task.measure(env.sim)
    assert float(env.task.metrics(env.sim)["body_error"][0]) == pytest.approx(error, abs=5e-4) and error > drop


def test_a_foot_that_hovers_is_set_down_and_a_lifted_one_gets_the_weight_off_it():
    def heights_and_side(bend):
        bends = {"l": 0.6, "r": bend}
        shares = {"hip": -0.5, "knee": 1, "ankle": -0.5}
        env, recorded = biped_env({f"{x}_{side}": shares[x] * bends[side] for x in shares for side in bends})
        before, after = places(env.sim.model, [recorded, qpos := followed(env)[50]], env.task.feet)
        return np.ptp(before[:, 2]), np.ptp(after[:, 2]), qpos[1]

    assert heights_and_side(0.8) == pytest.approx((0.02, 0, 0), abs=2e-3)
    before, after, side = heights_and_side(2.0)
    assert before > after > before - 0.06 and 0.07 < side < 0.11  # the left foot is at 0.1


def test_a_quadruped_follows_its_motion_as_it_is():
    np.testing.assert_array_equal(*(followed(tracking(clip_options() | {"adapt": x})) for x in (True, False)))


def test_a_jump_is_spread_out_and_the_rest_stays():
    qpos = qpos_at(np.zeros(181))
    qpos[90:, 8:10] += [0.5, -1.0]
    adapted, recorded = (followed(tracking(clip_options(qpos) | {"adapt": x})) for x in (True, False))
    assert np.abs(np.diff(adapted, axis=0)).max() < 0.6 * np.abs(np.diff(recorded, axis=0)).max()
    np.testing.assert_allclose(adapted[np.r_[:50, 100:151]], recorded[np.r_[:50, 100:151]], atol=1e-5)


@pytest.mark.slow
def test_g1s_hand_keeps_its_course_while_its_arm_flips():
    """The shoulder's pitch and yaw jump by 1.8 rad, and mostly make up for each other."""
    row = np.loadtxt(real_clip("B_HandsUp.csv"), delimiter=",")[0]
    qpos = np.tile(np.r_[row[:3], row[[6, 3, 4, 5]], row[7:]], (121, 1))
    qpos[:60, 22:26], qpos[60:, 22:26] = [-1.9, 1.2, 1.2, 0.5], [-0.1, 1.6, -0.6, 0.5]

    def furthest(adapt):
        env = tracking(clip_options(qpos) | {"adapt": adapt, "start_at": 0.7}, 1, task="g1_tracking")
        states = [env.step(constant(env)) and env.sim.qpos[0].numpy().copy() for _ in range(25)]
        wanted = qpos[(np.arange(1, 26) * 1.2 + 42).round().astype(int)]
        states = np.c_[wanted[:, :22], np.array(states)[:, 22:]]
        hands = [places(env.sim.model, x, ["left_wrist_yaw_link"]) for x in (states, wanted)]
        return np.linalg.norm(np.subtract(*hands), axis=2).max()

    assert furthest(True) < 0.85 * furthest(False)


def test_the_balance_rewards_agree_with_closed_forms():
    env = tracking(clip_options(qpos_at(np.zeros(121))) | {"start_at": 0}, 3)
    qpos, qvel, height = qpos_at([0, 0, 0]), np.zeros((3, 18)), env.task.height
    qvel[1, :2], qpos[2] = [0.3, -0.4], qpos_at([0], heading=0.7)[0]
    for name, values in {"qpos": qpos, "qvel": qvel}.items():
        env.sim.write(name, env.sim.tensor(values), env.sim.tensor([1, 1, 1]) > 0)
    env.task.measure(env.sim)
    rewards = env.task.rewards(env.sim)
    expected = {
        "momentum": [1, np.exp(-0.5 / (0.35 * height**0.5)), 1],
        "balance": [1.5, 1.5 * np.exp(-0.5 * (height / 9.81) ** 0.5 / (0.11 * height)), 1.5],
        "foot_headings": [1, 1, np.exp(-0.4 / 0.5)],
        "foot_lifts": [1, 1, 1],
    }
    for name, values in expected.items():
        assert (rewards[name] / 2).tolist() == pytest.approx(values, abs=2e-3), name


def test_a_robot_that_has_drifted_earns_most_on_its_way_back():
    env = tracking(clip_options(qpos_at(np.zeros(121))) | {"start_at": 0}, 3)
    qpos, qvel = qpos_at([0, 0, 0]), np.zeros((3, 18))
    qpos[:, 0] += 0.1
    qvel[:, 0] = -0.1, 0, 0.1
    for name, values in {"qpos": qpos, "qvel": qvel}.items():
        env.sim.write(name, env.sim.tensor(values), env.sim.tensor([1, 1, 1]) > 0)
    env.task.measure(env.sim)
    expected = 2 * np.exp(-np.array([0, 0.1, 0.2]) / (0.35 * env.task.height**0.5))
    np.testing.assert_allclose(env.task.rewards(env.sim)["momentum"], expected, atol=2e-3)


def test_feet_pay_for_moving_only_while_they_touch():
    env = tracking(clip_options(qpos_at(np.zeros(121))) | {"start_at": 0}, 2)
    for _ in range(10):
        env.step(torch.zeros(2, env.num_actions))
    env.sim.write("qpos", env.sim.qpos + 0.05 * torch.eye(19)[2], torch.tensor([False, True]))
    env.step(torch.zeros(2, env.num_actions))
    env.sim.write("qvel", torch.tensor([0.3, -0.4] + [0.0] * 16).expand(2, -1), torch.tensor([True, True]))
    assert env.task.rewards(env.sim)["foot_slip"].tolist() == pytest.approx([-2 * 4 * 0.5, 0], abs=1e-3)
