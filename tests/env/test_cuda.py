"""What only a GPU can show. A rehearsal on the CPU runs the same lines, and skips only the profiler's verdicts."""

import contextlib

import pytest
import torch
import warp as wp

import unilab
from benchmarks.waits import count
from support import Busy, assert_same, build, cli, random_actions, rollout
from unilab.cuda.capture import record

pytestmark = pytest.mark.cuda


def profiled(call, actions):
    counts = count(call, actions)
    if not actions.is_cuda:
        pytest.skip("the profiler's counts need a GPU")
    return counts


@pytest.mark.parametrize("task", ["cartpole", "support:Busy", "velocity"])
def test_the_profiler_sees_no_wait(gpu, task):
    env = unilab.make(
        task, num_envs=1024 if gpu != "cpu" else 8, backend="mjwarp", device=gpu, graphs="on", max_episode_seconds=0.5
    )
    actions = random_actions(env, 50)
    for call in (env.step, lambda action: env.backend.step_tensor(action, 2)):
        counts = profiled(call, actions)
        assert (counts["waits"], counts["blocking_down"]) == (0, 0)


@pytest.mark.parametrize("setting", [{"mjwarp_validate_tensor_finite": True}, {"defer_finite_validation": False}])
def test_the_profiler_sees_the_blocking_checks(gpu, setting):
    env = unilab.make("cartpole", num_envs=1024, backend="mjwarp", device=gpu, **setting)
    assert profiled(env.step, random_actions(env, 50))["waits"] >= 50


def test_a_step_follows_the_callers_stream(gpu):
    env, twin = (build(Busy(), backend="mjwarp", device=gpu, graphs="on", deterministic=True) for _ in range(2))
    wait = torch.cuda.synchronize if gpu != "cpu" else lambda: None
    wait()
    with torch.cuda.stream(torch.cuda.Stream()) if gpu != "cpu" else contextlib.nullcontext():
        steps = rollout(env, 20)
    wait()
    assert_same(steps, rollout(twin, 20))


def test_deterministic_physics_repeats_bit_for_bit(gpu):
    first, second = (
        rollout(build(Busy(), num_envs=64, backend="mjwarp", device=gpu, deterministic=True), 40) for _ in range(2)
    )
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_the_mujoco_backend_gives_the_cpus_results_on_the_gpu(gpu):
    steps = rollout(build(Busy(), backend="mujoco", device=gpu), 30)
    assert {x.device.type for x in torch.utils._pytree.tree_leaves(steps)} == {torch.device(gpu).type}
    torch.testing.assert_close(steps, rollout(build(Busy()), 30), rtol=0, atol=0, check_device=False)


def test_the_mujoco_backend_copies_once_down_and_once_up(gpu):
    env = build(Busy(), backend="mujoco", device=gpu)
    counts = profiled(env.step, random_actions(env, 50))
    assert (counts["down"], counts["up"]) == (50, 50)


@pytest.mark.parametrize("backend", ["mjwarp", "mujoco"])
def test_a_policy_trained_on_the_gpu_balances_on_the_cpu(gpu, backend, capsys):
    cli(capsys, "train", f"backend={backend}", f"env.device={gpu}", "run_dir=run")
    assert cli(capsys, "eval", "run", "backend=cpu")["metrics"]["success"] >= 0.95


@wp.kernel
def _double(values: wp.array(dtype=float)):
    values[wp.tid()] *= 2.0


def test_a_users_own_kernel_keeps_its_place_in_a_graph(gpu):
    if gpu == "cpu":
        pytest.skip("a tape holds only torch's operations")
    wp.init()
    values = torch.zeros(4, device=gpu)
    shared = wp.from_torch(values)

    def segment():
        for _ in range(20):
            values.add_(0.5)
        wp.launch(_double, 4, [shared], stream=wp.stream_from_torch(torch.cuda.current_stream()))
        values.add_(1)

    replay = record(segment, values.device)
    values.zero_()
    replay()
    assert values.tolist() == [21] * 4
