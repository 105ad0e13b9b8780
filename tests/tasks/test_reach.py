import numpy as np
import pytest
import torch

import unilab
from support import menagerie, rollout


@pytest.mark.parametrize(
    ("name", "joints", "span"), [(None, 4, 0.9), ("trs_so_arm100", 5, 0.6), ("franka_emika_panda", 7, 1.4)]
)
@pytest.mark.slow
def test_targets_are_spread_so_that_chance_does_not_reach_them(name, joints, span):
    options = {"robot": f"menagerie:{name}"} if name and menagerie(name) else {}
    env = unilab.make("reach", task_options=options, backend="cpu", num_envs=100)
    targets = env.sim.mocap_pos[:, -1].numpy()
    assert env.num_actions == joints and np.ptp(targets, axis=0).max() > span
    rollout(env, 80)
    assert env.stats()["episodes"] == 100 and env.stats()["metric/success"] < 0.05


@pytest.mark.parametrize(("miss", "success"), [(0.019, True), (0.021, False)])
def test_success_is_within_two_centimetres_of_a_named_end_effector(miss, success):
    env = unilab.make("reach", task_options={"end_effector": "forearm"}, backend="cpu", num_envs=1)
    target = env.sim.body("forearm").xpos + torch.tensor([0, 0, miss])
    env.sim.write("mocap_pos", target[:, None], torch.ones(1, dtype=torch.bool))
    assert env.num_actions == 3 and env.task.metrics(env.sim)["success"].item() is success


def test_a_robot_that_is_no_arm_is_refused():
    with pytest.raises(unilab.ConfigError, match=r"task\.end_effector"):
        unilab.make("reach", task_options={"robot": "unilab:quadruped"}, backend="cpu", num_envs=1)
