"""The code that runs on CUDA, on the pretend GPU."""

import functools

import numpy as np
import pytest
import torch

import unilab
from support import assert_same_training, checkpoint, cli, cli_error, presets, random_actions, require_robot_of
from unilab.cli.arguments import read_settings
from unilab.cuda.pretend import PretendGpu
from unilab.diagnostics.check.pretend_backend import PretendGpuBackend
from unilab.tasks.cartpole import Cartpole

pytest.importorskip("mujoco_warp")
pytestmark = pytest.mark.filterwarnings("error:Cannot replay")

SMALL = ("env.num_envs=4", "env.max_episode_seconds=0.1", "algo.steps_per_env=4", "algo.hidden_dims=[8]")
ALGOS = {
    "ppo": ("algo.epochs=2", "algo.minibatches=2"),
    "ppo_recurrent": ("algo.epochs=1", "algo.minibatches=2", "algo.rnn=lstm", "algo.rnn_size=4"),
    "sac": ("algo.batch_size=8", "algo.warmup_transitions=8", "algo.updates_per_step=1", "algo.replay_capacity=200"),
}
ALGOS |= {"ippo": (*ALGOS["ppo"], "algo.share_weights=true"), "mappo": ALGOS["ppo"], "isac": ALGOS["sac"]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "backend"), [("ppo", "mjwarp"), ("ppo_recurrent", "mjwarp"), ("sac", "mjwarp"), ("ppo", "mujoco")]
)
def test_it_trains_resumes_evaluates_and_exports(algo, backend, capsys):
    """On the second GPU, which is not the current one, so a checkpoint must hold that one's generator."""
    settings = ("task=support:Busy", f"backend={backend}", "env.device=cuda:1", f"algo={algo}", *SMALL, *ALGOS[algo])
    cli(capsys, "train", "--pretend-gpu", *settings, "iterations=3", "checkpoint_interval=2", "run_dir=whole")
    cli(capsys, "train", "--pretend-gpu", "resume=whole/checkpoint_000002.pt", "run_dir=resumed")
    assert_same_training(checkpoint("resumed", 3), checkpoint("whole", 3))
    assert cli(capsys, "eval", "--pretend-gpu", "whole", "episodes=4")["mean_length"] > 1

    with PretendGpu():
        env, policy = unilab.load("whole", num_envs=2)
        assert (env.cfg.backend, env.device.type) == ("mjwarp", "cuda")
        obs = env.get_observations()
        obs, action = obs["policy"].cpu().numpy(), policy(obs).cpu().numpy()
        path = cli(capsys, "export", "whole")["path"]
    session = pytest.importorskip("onnxruntime").InferenceSession(path)
    memory = {x.name: np.zeros((2, x.shape[1]), np.float32) for x in session.get_inputs()[1:]}
    np.testing.assert_allclose(session.run(None, {"obs": obs, **memory})[0], action, atol=1e-5)


@pytest.mark.release
def test_independent_sac_trains_and_evaluates(capsys):
    settings = ("task=support:Trio", "backend=mujoco", "env.device=cuda:1", "algo=isac", *SMALL, *ALGOS["isac"])
    cli(capsys, "train", "--pretend-gpu", *settings, "algo.share_weights=true", "iterations=1", "run_dir=run")
    assert list(cli(capsys, "eval", "--pretend-gpu", "run", "episodes=4")["agent_returns"]) == ["front", "rear"]


@pytest.mark.slow
def test_a_gpu_run_on_a_laptop_is_told_to_use_the_cpu_backend(capsys):
    if torch.cuda.is_available():
        pytest.skip("this machine has a GPU")
    cli(capsys, "train", "--pretend-gpu", "task=support:Busy", *SMALL, "iterations=0", "run_dir=run")
    assert cli_error(capsys, "train", "resume=run", "iterations=1").endswith("on the CPU with backend=cpu.")
    assert cli(capsys, "train", "resume=run", "iterations=1", "backend=cpu")["iteration"] == 1
    assert "cannot run torch.compile" in cli_error(capsys, "train", "--pretend-gpu", *SMALL, "env.compile=true")


@pytest.mark.parametrize("algo", ["ppo", "ppo_recurrent", "mappo", pytest.param("ippo", marks=pytest.mark.release)])
@pytest.mark.slow
def test_an_iteration_is_replayed_and_waits_once(algo):
    counts = []

    def note(progress):
        counts.append((gpu.eager_kernels.total(), gpu.waits.total()))
        gpu.clear_counts()

    task = "task=support:Busy" if algo.startswith("ppo") else "task=support:Trio"
    task, settings = read_settings([task, f"algo={algo}", *SMALL, *ALGOS[algo], "algo.steps_per_env=24"])
    with PretendGpu() as gpu:
        unilab.train(task, callback=note, iterations=3, **settings)
    assert all(eager <= 100 and waits == 1 for eager, waits in counts[1:]), counts


@pytest.mark.slow
def test_go1_trains_on_rough_ground_with_its_whole_iteration_replayed():
    require_robot_of("go1_rough")
    counts = []

    def note(progress):
        counts.append((gpu.eager_kernels.total(), gpu.waits.total()))
        gpu.clear_counts()

    with PretendGpu() as gpu:
        unilab.train("go1_rough", backend="mjwarp", env={"num_envs": 4, "graphs": "on"}, iterations=2, callback=note)
    assert counts[1][0] <= 100 and counts[1][1] == 1, counts


@pytest.mark.slow
def test_soap_is_replayed_too_and_adds_no_wait():
    waits = []
    task, settings = read_settings(["task=support:Busy", *SMALL, *ALGOS["ppo"], "algo.optimizer=soap", "env.graphs=on"])
    with PretendGpu() as gpu:
        unilab.train(task, callback=lambda progress: waits.append(gpu.waits.total()), iterations=2, **settings)
    assert waits[1] - waits[0] == 1


def test_tf32_is_on_in_the_learners_graphs_alone(capsys, monkeypatch):
    seen = set()
    spy = {"networks": (torch.nn.Linear, "forward"), "task": (unilab.Sim, "scale_action")}
    for name, (owner, method) in spy.items():

        def noting(*args, name=name, original=getattr(owner, method)):  # noqa: B008
            seen.add((name, torch.backends.cuda.matmul.fp32_precision == "tf32"))
            return original(*args)

        monkeypatch.setattr(owner, method, noting)
    cli(capsys, "train", "task=support:Busy", "backend=cpu", *SMALL, "algo.tf32=true", "iterations=1")
    assert seen == {("networks", True), ("task", False)}


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["stand-in", pytest.param("mjwarp", marks=pytest.mark.release)])
@pytest.mark.parametrize("name", presets())
def test_every_shipped_task_steps_from_graphs_with_no_wait(name, engine):
    """The stand-in is the C engine, which spares the minutes that Warp would compile for."""
    require_robot_of(name)
    with PretendGpu(warp=engine == "mjwarp") as gpu, pytest.MonkeyPatch.context() as patch:
        if engine == "stand-in":
            patch.setitem(unilab.backends.registry._registered, "stand-in", functools.partial(PretendGpuBackend, gpu))
        env = unilab.make(name, num_envs=3, backend=engine, device="cuda", graphs="on", max_episode_seconds=0.06)
        actions = random_actions(env, 8)
        gpu.clear_counts()
        steps = [env.step(action) for action in actions]
        assert not gpu.waits and steps[0].reward.is_cuda
        assert any(step.truncated.any() for step in steps)
        env.close()


@pytest.mark.slow
def test_a_part_that_draws_in_its_hooks_is_replayed_and_draws_anew():
    class Drawing(Cartpole):
        def setup(self, sim):
            super().setup(sim)
            self.by_step, self.by_episode = sim.buffer("by_step"), sim.buffer("by_episode")
            sim.after_physics(lambda: self.by_step.copy_(sim.uniform(0.0, 1.0, sim.num_envs)))
            sim.after_reset(lambda mask: self.by_episode.add_(mask * sim.uniform(0.0, 1.0, sim.num_envs)))

    with PretendGpu():
        env, steps, episodes = unilab.make(Drawing, num_envs=2, graphs="on", max_episode_seconds=0.1), set(), set()
        for _ in range(12):
            env.step(torch.zeros(2, 1, device=env.device))
            steps.add(float(env.task.by_step[0])), episodes.add(float(env.task.by_episode[0]))
    assert len(steps) > len(episodes) > 1
