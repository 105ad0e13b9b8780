"""Small tasks and helpers that the tests share. Few models, because Warp compiles kernels for each."""

import contextlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import mujoco
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import unilab
from unilab.cli.arguments import read_settings
from unilab.cli.main import main
from unilab.config.presets import Presets
from unilab.learning.driver import Driver
from unilab.learning.plan import plan_training
from unilab.learning.ranks import Ranks
from unilab.tasks.cartpole import Cartpole
from unilab.tasks.parts import noisy, push

ROOT = Path(__file__).resolve().parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])

BOX = """
<mujoco>
  <option timestep="0.005" integrator="implicitfast"/>
  <worldbody>
    <geom name="floor" type="plane" size="0 0 1"/>
    <body name="box" pos="0 0 0.05">
      <freejoint name="root"/>
      <geom name="box" type="box" size="0.2 0.2 0.05" mass="2"/>
      <site name="top" pos="0 0 0.05"/>
      <site name="under" pos="0 0 -0.02" zaxis="0 0 -1"/>
      <body name="arm" pos="0 0 0.1">
        <joint name="swing" axis="0 1 0" damping="0.05" armature="0.01"/>
        <geom name="arm" type="capsule" fromto="0 0 0 0 0 0.15" size="0.02" mass="0.2" contype="0" conaffinity="0"/>
      </body>
    </body>
  </worldbody>
  <actuator><position name="swing" joint="swing" kp="3" kv="0.1" ctrlrange="-1 1"/></actuator>
  <sensor>
    <framepos name="top" objtype="site" objname="top"/>
    <rangefinder name="height" site="under"/>
    <contact name="force" geom1="box" geom2="floor" data="force" reduce="netforce"/>
  </sensor>
</mujoco>
"""


class Box(unilab.Task):
    """A box with a swinging arm, lying on a floor."""

    xml: str = BOX
    decimation = 2

    def build(self):
        return mujoco.MjSpec.from_string(self.xml)

    def rewards(self, sim):
        return {"height": sim.qpos[:, 2]}


class Busy(Box):
    """Contacts, sensors, noise, buffers, pushes, terminations, a curriculum and randomisation, all at once."""

    max_episode_seconds = 0.17
    randomize = [
        unilab.Randomize(field="body_mass", range=(0.7, 1.3)),
        unilab.Randomize(field="dof_armature", range=(0.5, 2), when="startup"),
        unilab.Randomize(field="actuator_gainprm", range=(0.8, 1.2)),
    ]

    def setup(self, sim):
        self.impulse = sim.buffer("impulse")
        self.episodes = sim.buffer("episodes", dtype=torch.int64, persistent=True)

    def measure(self, sim):
        self.impulse += sim.sensor("force")[:, 2].abs() * sim.dt

    def terminations(self, sim):
        return {"swung": sim.joint("swing").qpos[:, 0].abs() > 0.35}

    def rewards(self, sim):
        return {"impulse": self.impulse, "jerk": -(sim.action - sim.last_action).square().sum(dim=1)}

    def metrics(self, sim):
        return {"x": sim.qpos[:, 0], "landed": self.impulse > 0}

    def advance(self, sim, terminated, truncated):
        self.episodes += terminated | truncated
        sim.reward_weight("jerk").mul_(1.01)
        push(sim, "root", 0.3, 0.1)

    def observe(self, sim):
        policy = {"top": noisy(sim, sim.sensor("top"), 0.01), "qvel": sim.qvel + sim.normal(0, 0.1, sim.qvel.shape)}
        return {"policy": policy, "critic": {"force": sim.sensor("force"), "arm": sim.body("arm").xquat}}

    def reset(self, sim, mask):
        sim.write("qpos", sim.uniform(-0.3, 0.3, (sim.num_envs, 1)), mask, joint="swing")
        sim.write("qvel", sim.uniform(-0.2, 0.2, sim.qvel.shape), mask)


class Counter(Cartpole):
    """Observes its episode's step count, and earns 1 a step."""

    max_episode_seconds = 0.2  # 5 steps

    def rewards(self, sim):
        return {"one": torch.ones_like(sim.time)}

    def observe(self, sim):
        return {"policy": {"step": sim.episode_step}}


class Trio(unilab.Task):
    """Three sliders. "front" moves the third and the first, and "rear" the second. Each should copy its own cue."""

    decimation, max_episode_seconds = 1, 0.05  # 5 steps
    agents = (("front", [2, 0]), ("rear", [1]))

    def build(self):
        bodies = "".join(
            f'<body pos="0 {i} 0"><joint name="j{i}" type="slide"/><geom size=".1"/></body>' for i in "012"
        )
        motors = "".join(f'<motor name="m{i}" joint="j{i}" ctrlrange="-1 1"/>' for i in "012")
        scene = f'<option timestep="0.01"/><worldbody>{bodies}</worldbody><actuator>{motors}</actuator>'
        return mujoco.MjSpec.from_string(f"<mujoco>{scene}</mujoco>")

    def setup(self, sim):
        for name, columns in self.agents:
            sim.add_agent(name, actions=columns)
        self.cues = sim.buffer("cues", 3)

    def rewards(self, sim):
        errors = (sim.action.clamp(-1, 1) - self.cues).abs()
        own = torch.stack([errors[:, 0] + errors[:, 2], errors[:, 1]], dim=1)
        return {"alive": torch.ones_like(sim.time), "copy": -own}

    def observe(self, sim):
        front = {"cues": self.cues[:, ::2], "step": sim.episode_step}
        return {"front": front, "rear": {"cues": self.cues[:, 1]}, "critic": {"cues": self.cues, "qvel": sim.qvel}}

    def reset(self, sim, mask):
        torch.where(mask[:, None], sim.uniform(-0.8, 0.8, self.cues.shape), self.cues, out=self.cues)


def build(task, num_envs=4, **cfg):
    return unilab.TorchEnv(task, unilab.EnvCfg(num_envs=num_envs, **{"backend": "cpu", **cfg}))


def training_config(words, config_dir=None):
    """What `unilab train` would run with."""
    return plan_training(*read_settings(words), config_dir).cfg


def tiny_run(task="cartpole", task_options=None, env=None, algo=None, **settings):
    env, algo = {"backend": "cpu", "num_envs": 4} | (env or {}), {"steps_per_env": 4, "hidden_dims": [8]} | (algo or {})
    return unilab.train(task, task_options, env=env, algo=algo, **{"iterations": 2, **settings})


def seeded(examples):
    """Settings for a property-based test: the same examples in every run, and no files."""
    import hypothesis

    quiet = {"deadline": None, "database": None, "suppress_health_check": list(hypothesis.HealthCheck)}
    return hypothesis.settings(max_examples=examples, derandomize=True, **quiet)


def presets():
    return Presets().names("task")


def driver_for(env, *settings, algo="ppo"):
    cfg = training_config(
        [f"algo={algo}", "backend=cpu", f"env.num_envs={env.num_envs}", *(f"algo.{setting}" for setting in settings)],
        None,
    )
    driver = Driver(cfg.algo, env, Ranks())
    driver.extend()
    return driver


def only(env, *ids):
    """A mask of these envs."""
    return torch.isin(torch.arange(env.num_envs), torch.tensor(ids)).to(env.sim.device)


def at(sim, step, env):
    """True for one env in one step, without a host read."""
    return (sim.total_steps == step) & (torch.arange(sim.num_envs, device=sim.device) == env)


def constant(env, value=0.0):
    return torch.full((env.num_envs, env.num_actions), value, device=env.device)


def random_actions(env, steps, seed=0):
    shape = (steps, env.num_envs, env.num_actions)
    return (torch.rand(shape, generator=torch.Generator().manual_seed(seed)) * 2 - 1).to(env.device)


def rollout(env, steps, seed=0):
    return [env.step(action) for action in random_actions(env, steps, seed)]


def assert_same(got, expected):
    """Bit for bit, but for GPU physics, which is not repeatable."""
    on_gpu = any(x.is_cuda for x in torch.utils._pytree.tree_leaves(got) if isinstance(x, torch.Tensor))
    torch.testing.assert_close(got, expected, rtol=1e-2 * on_gpu, atol=1e-2 * on_gpu)


@contextlib.contextmanager
def host_reads():
    """Lists every torch and Warp call that would make the host wait for a GPU. Shares no code with unilab's tape."""
    import warp as wp

    reads = []

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            name = func.overloadpacket.__name__
            if name in ("index", "index_put", "index_put_"):
                reads.extend(name for index in args[1] if index is not None and index.dtype == torch.bool)
            elif {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags):
                reads.append(name)
            elif name == "lift_fresh" and args[0].ndim:
                reads.append("tensor from a list")
            return func(*args, **(kwargs or {}))

    class Methods(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            name = getattr(func, "__name__", "")
            if name in ("tolist", "cpu", "numpy", "item", "__array__", "__bool__", "__float__", "__int__"):
                reads.append(name)
            return func(*args, **(kwargs or {}))

    def spy(owner, name):
        original = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *a, **k: reads.append(f"warp {name}") or original(*a, **k))

    with contextlib.ExitStack() as stack:
        # An eager launch counts: eager MuJoCo Warp reads its solver's loop condition on the host.
        for name in ("synchronize", "synchronize_device", "synchronize_stream", "launch", "capture_while"):
            stack.enter_context(spy(wp, name))
        for context in (spy(wp.array, "numpy"), Methods(), Operators()):
            stack.enter_context(context)
        yield reads


def start(*args, **environment):
    """A new interpreter that can import the checkout and these helpers."""
    path = os.pathsep.join(
        filter(None, [str(ROOT), str(ROOT / "tests"), environment.pop("PYTHONPATH", ""), os.getenv("PYTHONPATH")])
    )
    environment = os.environ | {"PYTHONPATH": path} | environment
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, *map(str, args)], env=environment, text=True, **pipes)


def finish(process, timeout=900):
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def python(*args, **environment):
    return finish(start(*args, **environment))


def checkpoint(run, iteration):
    return torch.load(Path(run) / f"checkpoint_{iteration:06d}.pt", weights_only=True)


def assert_same_training(got, expected):
    """Two checkpoints, bit for bit: the learner and its optimiser, and each rank's env, generators and buffers."""
    keys = ("iteration", "env_steps", "learner", "ranks")
    leaves = [torch.utils._pytree.tree_flatten_with_path({key: x[key] for key in keys})[0] for x in (got, expected)]
    for (path, a), (_, b) in zip(*leaves, strict=True):
        assert torch.equal(a, b) if isinstance(a, torch.Tensor) else a == b, path


def cli(capsys, *args):
    """Run a command in this process, and return what its --json prints."""
    status = main([*map(str, args), "--json"])
    output = capsys.readouterr()
    assert status == 0, output.err
    return json.loads(output.out)


def diagnose(capsys, *args):
    """The exit status and the JSON of a command that may find a fault."""
    status = main([*map(str, args), "--json"])
    output = capsys.readouterr()
    assert output.out, output.err
    return status, json.loads(output.out)


def cli_error(capsys, *args):
    status = main(list(map(str, args)))
    assert status != 0
    return capsys.readouterr().err.splitlines()[-1]


def require_gl():
    from unilab.viewing.video import VideoWriter

    try:
        return VideoWriter(96, 64)
    except unilab.ConfigError as error:
        pytest.skip(str(error))


def video_frames(path):
    with pytest.importorskip("av").open(str(path)) as file:
        return [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]


_failed_downloads = []  # each takes seconds, so one is enough


def menagerie(name):
    """The path of a real robot's folder, or a skip that says why it cannot be had."""
    import mujoco_menagerie

    if not _failed_downloads or os.getenv("MENAGERIE_ROOT"):
        try:
            return Path(mujoco_menagerie.get(name).path())
        except mujoco_menagerie.MenagerieError as error:
            _failed_downloads.append(error)
    pytest.skip(f"{name} needs the internet or MENAGERIE_ROOT: {_failed_downloads[-1]}")


def require_robot_of(task):
    """Skip unless the real robot of this shipped task, if it has one, can be had."""
    names = re.findall(r"menagerie:(\w+)", str(Presets().layers("task", task)))
    for name in names + {"lift": ["franka_emika_panda"], "spin": ["leap_hand"]}.get(task, []):
        menagerie(name)
