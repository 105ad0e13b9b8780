from pathlib import Path

import pytest
import torch

import unilab
from support import presets, training_config
from unilab.cli.arguments import read_settings
from unilab.config.resolver import resolve_training
from unilab.tasks.velocity import Velocity


def test_tuned_settings_follow_the_backend_and_yield_to_the_command_line(monkeypatch):
    on_cpu = training_config(["task=go1", "backend=cpu"], None)
    monkeypatch.setattr("unilab.config.resolver.choose_backend", lambda *_: ("mjwarp", torch.device("cuda:0")))
    on_gpu = training_config(["task=go1", "algo.gamma=0.5", "task.kd=1e-3"], None)
    assert (on_cpu.env.num_envs, on_gpu.env.num_envs) == (256, 2048)
    assert (on_gpu.algo.gamma, on_gpu.task.kd, on_gpu.task.kp) == (0.5, 0.001, on_cpu.task.kp)


def test_make_gives_a_class_the_task_settings_of_the_preset_that_it_names():
    class OnRoughGround(Velocity):
        preset = "go1_rough"

    env = unilab.make(OnRoughGround, {"robot": Velocity.robot, "swing_height": 0.05}, num_envs=1, backend="cpu")
    assert (env.task.terrain.levels, env.task.height_scan, env.task.swing_height) == (3, True, 0.05)


@pytest.fixture
def gpu_by_default(monkeypatch):
    found = {"cpu": ("cpu", torch.device("cpu")), "auto": ("mjwarp", torch.device("cuda:0"))}
    monkeypatch.setattr("unilab.config.resolver.choose_backend", lambda name, device: found[name])


@pytest.mark.parametrize("algo", [[], ["algo=sac"], ["algo=distill", "algo.teacher=run"]], ids=str)
@pytest.mark.parametrize("task", [*presets(), "support:Box"])
def test_a_gpus_recipe_is_the_cpus_with_eight_times_the_samples(task, algo, gpu_by_default):
    on_cpu, on_gpu = (resolve_training(*read_settings([f"task={task}", *algo, *x]))[0] for x in (["backend=cpu"], []))
    in_samples = {"batch_size", "replay_capacity", "warmup_transitions"}
    assert vars(on_gpu.algo) == {key: 8 * x if key in in_samples else x for key, x in vars(on_cpu.algo).items()}
    assert (on_gpu.env.num_envs, on_gpu.iterations) == (8 * on_cpu.env.num_envs, on_cpu.iterations)
    assert repr(on_gpu.task) == repr(on_cpu.task)


@pytest.mark.parametrize(
    ("preset", "words", "expected"),
    [
        ("", ["env.num_envs=8192"], (8192, 8192)),
        ("", ["env.num_envs=8"], (8, 256)),
        ("", ["algo.batch_size=100"], (2048, 100)),
        ("env: {num_envs: 512}", [], (512, 256)),
        ("tuned: {cpu: {env: {num_envs: 100}, sac: {batch_size: 50}}}", [], (800, 400)),
        ("tuned: {gpu: {env: {num_envs: 1024}}}", [], (1024, 1024)),
        ("tuned: {gpu: {sac: {batch_size: 300}}}", [], (2048, 300)),
    ],
)
def test_sacs_batch_follows_a_gpus_envs_unless_it_is_given(preset, words, expected, gpu_by_default):
    cfg = with_preset(f"defaults: [cartpole, _self_]\n{preset}", "algo=sac", *words)
    assert (cfg.env.num_envs, cfg.algo.batch_size) == expected


def test_a_pattern_on_the_command_line_wins_over_the_presets():
    kp = training_config(["task=g1", "task.kp={.*:33,.*knee.*:80}"], None).task.kp
    assert list(kp.items())[-2:] == [(".*", 33), (".*knee.*", 80)]


def test_a_preset_of_ones_own_as_windows_saves_it():
    Path("mes réglages/task").mkdir(parents=True)
    text = "defaults: [cartpole, _self_]\ntask: {decimation: 3, sim_dt: 1e-3}\n"
    Path("mes réglages/task/mine.yaml").write_text(text, "utf-8-sig", newline="\r\n")
    cfg = training_config(["task=mine"], Path("mes réglages"))
    assert (type(cfg.task).__name__, cfg.task.decimation, cfg.task.sim_dt) == ("Cartpole", 3, 0.001)


def with_preset(text, *settings, name="mine"):
    Path("own/task").mkdir(parents=True, exist_ok=True)
    Path(f"own/task/{name}.yaml").write_text(text)
    return training_config([f"task={name}", *settings], Path("own"))


def test_a_preset_beats_the_defaults_and_loses_to_the_command_line():
    text = """{task_class: cartpole, env: {backend: mujoco, decimation: 7}, algo: {gamma: 0.5, lam: 0.5},
               tuned: {cpu: {algo: {lam: 0.6}, ppo: {clip: 0.7}}}}"""
    cfg = with_preset(text)
    assert (cfg.env.backend, cfg.env.decimation, cfg.algo.gamma, cfg.algo.lam, cfg.algo.clip) == (
        "mujoco",
        7,
        0.5,
        0.6,
        0.7,
    )
    cfg = with_preset(text, "backend=cpu", "task.decimation=2")
    assert (cfg.env.backend, unilab.TorchEnv(cfg.task, cfg.env).decimation) == ("cpu", 2)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("mine", "", "names no task"),
        ("mine", "task_class: 3", "task_class=3"),
        ("mine", "{task_class: cartpole, tuned: {cpu: null}}", "tuned="),
        ("mine", "{task_class: cartpole, tuned: {gpu: {ppo: {gama: 1}}}}", "Did you mean 'gamma'"),
        ("mine", "task: [", r"preset mine\.yaml"),
        ("mine", "defaults: [cartpol]", "Did you mean 'cartpole'"),
        ("mine", "defaults: [mine]", "cannot include itself"),
        ("mine", "[1, 2]", "is a list"),
        ("cartpole", "iterations: 1", "name of a shipped file"),
    ],
)
def test_a_bad_preset_is_refused(name, text, message):
    with pytest.raises(unilab.ConfigError, match=message):
        with_preset(text, name=name)


def test_a_preset_beats_what_its_parent_has_tuned():
    cfg = with_preset("{defaults: [cartpole, _self_], iterations: 3, env: {num_envs: 12}, algo: {gamma: 0.5}}")
    assert (cfg.iterations, cfg.env.num_envs, cfg.algo.gamma, cfg.algo.steps_per_env) == (3, 12, 0.5, 32)
    assert with_preset("{defaults: [_self_, cartpole], iterations: 3}").iterations == 70


@pytest.mark.parametrize("choice", ["algo: sac", "algo: {name: sac}", "defaults: [{override /algo: sac}]"])
def test_a_preset_chooses_its_algorithm(choice):
    text = f"{{task_class: cartpole_pixels, backend: mujoco, {choice}}}"
    cfg = with_preset(text)
    assert (cfg.algo.name, cfg.algo.replay_capacity, cfg.env.backend) == ("sac", 20000, "mujoco")
    assert with_preset(text, "algo=ppo").algo.name == "ppo"


def test_patterns_have_the_same_order_from_a_preset_as_from_the_command_line():
    from_preset = with_preset("{defaults: [g1, _self_], task: {kp: {.*: 30}}}").task.kp
    assert list(from_preset.items()) == list(training_config(["task=g1", "task.kp={.*:30}"]).task.kp.items())
    assert list(from_preset.items())[-1] == (".*", 30)


def test_a_preset_may_interpolate_and_use_an_algorithm_file_of_ones_own():
    Path("own/algo").mkdir(parents=True)
    Path("own/algo/wide.yaml").write_text("{defaults: [ppo, _self_], hidden_dims: [7]}")
    cfg = with_preset("task_class: cartpole\nrun_dir: ${algo.activation}-${now:%Y}", "algo=wide")
    assert (cfg.algo.name, cfg.algo.hidden_dims) == ("ppo", [7]) and cfg.run_dir.startswith("elu-20")


def test_a_subclass_of_a_shipped_task_trains_with_its_tuned_settings():
    Path("mine.py").write_text("from unilab.tasks.velocity import Velocity\nclass Mine(Velocity):\n    noise = 0.5\n")
    for cfg in (
        training_config(["task=mine.py:Mine", "backend=cpu"]),
        with_preset("task_class: mine.py:Mine", "backend=cpu"),
    ):
        assert (cfg.algo.gamma, cfg.algo.reward_scale, cfg.task.noise) == (0.98, 0.05, 0.5)


def test_training_works_inside_a_hydra_program_of_ones_own():
    from hydra import compose, initialize_config_dir

    Path("theirs.yaml").write_text("x: 1")
    with initialize_config_dir(str(Path.cwd()), version_base="1.3"):
        assert unilab.train("cartpole", iterations=0, backend="cpu").iteration == 0
        assert compose("theirs").x == 1


def test_interpolation_sees_the_command_line_and_tuned():
    text = (
        "defaults: [cartpole, {optional local: x}]\nrun_dir: n${env.num_envs}\nvideo_interval: ${tuned.cpu.iterations}"
    )
    cfg = with_preset(
        text, "env.num_envs=4", "backend=cpu", "wandb=${x", "algo.hidden_dims=[8,8]", "algo.hidden_dims.0=4"
    )
    assert (cfg.run_dir, cfg.video_interval, cfg.wandb, cfg.algo.hidden_dims) == ("n4", 70, "${x", [4, 8])


def test_a_preset_may_end_in_capitals_and_its_path_is_not_its_name():
    Path("own/task").mkdir(parents=True)
    Path("own/task/loud.YAML").write_text("{task_class: cartpole, iterations: 3}")
    assert training_config(["task=loud"], "own").iterations == 3
    with pytest.raises(unilab.ConfigError, match="give task=loud --config-dir"):
        training_config(["task=own/task/loud.YAML"])
