"""What holds for each of the standard tasks and examples. The legged ones have tests of their own."""

import pytest
import torch

import unilab
from support import ROOT, assert_same, cli, host_reads, menagerie, presets, rollout, training_config

MOTOR = f"{ROOT / 'examples/motor.py'}:MotorReacher"
RARER = [pytest.param(x, marks=pytest.mark.release) for x in ("half_cheetah", "walker2d", "humanoid", "lift", MOTOR)]
RARER += [pytest.param(x, marks=pytest.mark.release) for x in ("carry", "ant_4x2")]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hopper", "hopper_3x1", "ant", "reach", *RARER])
def test_no_host_read_and_replay_equals_eager_steps(name, warp):
    if name == "lift":
        menagerie("franka_emika_panda")
    replayed, eager = (unilab.make(name, num_envs=3, max_episode_seconds=0.06, graphs=x, **warp) for x in ("on", "off"))
    with host_reads() as reads:
        steps = rollout(eager, 10)
    assert reads == [] and any(step.truncated.any() for step in steps)
    assert_same(rollout(replayed, 10), steps)


@pytest.mark.release
@pytest.mark.parametrize("algo", ["ppo", "ppo_recurrent", "sac"])
@pytest.mark.parametrize("name", presets())
def test_every_task_trains_with_every_algorithm(name, algo, capsys):
    for robot in ("franka_emika_panda", "unitree_go1", "unitree_g1", "agility_cassie", "leap_hand"):
        menagerie(robot)
    small = ["algo.warmup_transitions=8", "algo.replay_capacity=99", "algo.batch_size=8"] * (algo == "sac")
    if training_config([f"task={name}"]).algo.name == "mappo":
        algo = {"ppo": "mappo", "ppo_recurrent": "ippo", "sac": "isac"}[algo]
    settings = ("backend=mujoco", "env.num_envs=4", "algo.steps_per_env=4", "iterations=1", "run_dir=run", *small)
    assert cli(capsys, "train", f"task={name}", f"algo={algo}", *settings)["env_steps"] == 16


def test_the_motor_example_keeps_to_its_torque_speed_line():
    env = unilab.make(MOTOR, num_envs=2, decimation=1, backend="cpu")
    for speed, torque in [(0.0, 2.0), (1.0, 1.5), (3.0, 0.5), (5.0, -0.5), (-3.0, 2.0)]:
        env.reset()
        env.sim.write("qvel", speed, torch.ones(2, dtype=torch.bool))
        env.step(torch.ones(2, 2))
        assert env.sim.actuator_force.flatten().tolist() == pytest.approx([torque] * 4)
