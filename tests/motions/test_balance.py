"""The shift of a biped's weight, against the closed forms of an inverted pendulum."""

import numpy as np
import pytest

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
