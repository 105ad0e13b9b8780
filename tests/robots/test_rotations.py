"""Against MuJoCo's mju_ functions."""

import mujoco
import numpy as np
import pytest
import torch

from support import host_reads
from unilab.robots import rotations

RNG = np.random.default_rng(0)
QUATS = np.r_[RNG.normal(size=(50, 4)), [[1, 0, 0, 0], [-1, 0, 0, 0], [1, 1e-9, 0, 0], [1, 0, 1, 0], [1, 0, -1, 0]]]
QUATS /= np.linalg.norm(QUATS, axis=1, keepdims=True)
OTHERS, VECTORS = QUATS[RNG.permutation(len(QUATS))], np.r_[RNG.normal(size=(len(QUATS) - 1, 3)), [[0, 0, 0]]]


def mju(name, size, *columns, last=()):
    results = np.zeros((len(QUATS), size))
    for result, *inputs in zip(results, *columns, strict=True):
        getattr(mujoco, f"mju_{name}")(result, *inputs, *last)
    return results


def turned(vectors):
    quats = np.tile([1.0, 0, 0, 0], (len(vectors), 1))
    for quat, vector in zip(quats, vectors, strict=True):
        mujoco.mju_quatIntegrate(quat, vector, 1)
    return quats


INVERSES = mju("negQuat", 4, QUATS)
CASES = {
    "multiply": ((QUATS, OTHERS), mju("mulQuat", 4, QUATS, OTHERS)),
    "inverse": ((QUATS,), INVERSES),
    "rotate": ((QUATS, VECTORS), mju("rotVecQuat", 3, VECTORS, QUATS)),
    "unrotate": ((QUATS, VECTORS), mju("rotVecQuat", 3, VECTORS, INVERSES)),
    "to_matrix": ((QUATS,), mju("quat2Mat", 9, QUATS).reshape(-1, 3, 3)),
    "from_euler": ((VECTORS,), mju("euler2Quat", 4, VECTORS, last=["XYZ"])),
    "from_rotvec": ((VECTORS,), turned(VECTORS)),
    "to_rotvec": ((QUATS,), mju("quat2Vel", 3, QUATS, last=[1])),
    "difference": ((QUATS, OTHERS), mju("rotVecQuat", 3, mju("subQuat", 3, QUATS, OTHERS), OTHERS)),
}


@pytest.mark.parametrize("name", CASES)
def test_it_equals_mujocos_and_makes_no_host_read(name):
    inputs = [torch.tensor(x, dtype=torch.float32) for x in CASES[name][0]]
    with host_reads() as reads:
        got = getattr(rotations, name)(*inputs)
    assert reads == []
    np.testing.assert_allclose(got, CASES[name][1], atol=1e-5)


def test_euler_angles_give_the_rotation_back_even_at_a_vertical_pitch():
    angles = rotations.to_euler(torch.tensor(QUATS)).numpy()
    back = mju("euler2Quat", 4, angles, last=["XYZ"])
    np.testing.assert_allclose(np.abs((back * QUATS).sum(axis=1)), 1, atol=1e-9)
    assert (np.abs(angles) <= [np.pi, np.pi / 2 + 1e-9, np.pi]).all()


def test_leading_dimensions_broadcast():
    got = rotations.rotate(torch.tensor(QUATS)[:, None], torch.tensor(VECTORS))
    np.testing.assert_allclose(got.diagonal().T, CASES["rotate"][1], atol=1e-9)
