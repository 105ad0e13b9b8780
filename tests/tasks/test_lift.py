import pytest
import torch

import unilab
from support import menagerie


@pytest.fixture(autouse=True)
def panda():
    menagerie("franka_emika_panda")


def test_cubes_and_targets_fill_their_ranges():
    sim = unilab.make("lift", num_envs=500, backend="cpu").sim
    cube, target = sim.joint("cube").qpos, sim.mocap_pos[:, 0]
    yaw = 2 * torch.atan2(cube[:, 6], cube[:, 3])
    values = torch.cat([cube[:, :2], target, yaw[:, None] / 62.8], dim=1)
    assert values.amin(dim=0).tolist() == pytest.approx([0.42, -0.1, 0.42, -0.1, 0.1, 0.0], abs=0.005)
    assert values.amax(dim=0).tolist() == pytest.approx([0.62, 0.1, 0.62, 0.1, 0.3, 0.1], abs=0.005)


def scripted(env, let_go_at):
    """Go over the cube, turn to it, go down, close, and carry it. Returns the last step, and the fingers' least gap."""
    sim, gap = env.sim, torch.inf
    for step in range(80):
        cube, action = sim.joint("cube").qpos[:, :3], torch.zeros(env.num_envs, 7, device=env.device)
        goal = sim.mocap_pos[:, 0] if step >= 37 else cube + sim.tensor([0, 0, 0.08 * (step < 18)])
        action[:, :3] = 12 * (goal - (cube if step >= 37 else sim.sensor("grip")))
        turn = torch.atan2(sim.sensor("cube_x")[:, 1], sim.sensor("cube_x")[:, 0])
        action[:, 5] = -6 * ((turn + torch.pi / 4) % (torch.pi / 2) - torch.pi / 4) * (step < 32)
        action[:, 6] = -1 if 32 <= step < let_go_at else 1
        if 40 < step < let_go_at:
            gap = min(gap, sim.qpos[:, 7:9].sum(dim=1).min().item())
        result = env.step(action)
    return result, gap


@pytest.mark.slow
def test_end_effector_motions_lift_the_cube_without_sinking_into_it(engine):
    env = unilab.make("lift", {"actions": "end_effector"}, num_envs=6, **engine)
    result, gap = scripted(env, let_go_at=99)
    assert result.truncated.all() and result.info["metrics"]["success"].all()
    assert gap > 0.039  # the cube is 40 mm wide


def test_a_cube_that_is_dropped_in_the_last_second_is_no_success():
    env = unilab.make("lift", {"actions": "end_effector"}, num_envs=6, backend="cpu")
    assert not scripted(env, let_go_at=72)[0].info["metrics"]["success"].any()
