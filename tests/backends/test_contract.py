import textwrap

import mujoco
import numpy as np
import pytest
import torch

import unilab
from support import BOX, Box, build, constant, python, random_actions
from unilab.backends.mujoco.backend import MujocoBackend
from unilab.tasks.cartpole import Cartpole


def test_each_engine_keeps_the_contract(engine):
    unilab.testing.check_backend(engine["backend"], engine.get("device"))


def test_the_mujoco_backend_keeps_the_contract():
    unilab.testing.check_backend("mujoco")


class StalePoses(MujocoBackend):
    def refresh(self):
        pass


class ResetsEveryEnv(MujocoBackend):
    def reset(self, mask):
        super().reset(torch.ones_like(mask))


class HidesBlowUps(MujocoBackend):
    def _contain_faults(self):
        pass


@pytest.mark.parametrize(
    ("backend", "rule"), [(StalePoses, "leave fields fresh"), (ResetsEveryEnv, "a reset"), (HidesBlowUps, "a blow up")]
)
def test_the_contract_catches_a_broken_backend(backend, rule):
    unilab.register_backend("broken", backend)
    with pytest.raises(AssertionError, match=rule):
        unilab.testing.check_backend("broken")


@pytest.mark.slow
def test_an_installed_package_adds_a_backend_and_a_task_by_entry_point(tmp_path):
    (tmp_path / "plug-1.0.dist-info").mkdir()
    (tmp_path / "plug-1.0.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: plug\nVersion: 1.0\n")
    (tmp_path / "plug-1.0.dist-info/entry_points.txt").write_text(
        "[unilab.backends]\nserial = serial_backend:SerialBackend\n[unilab.tasks]\nbox = support:Box\n"
    )
    script = """
        import unilab
        from unilab.cli.main import main
        unilab.testing.check_backend("serial")
        assert type(unilab.make("box", backend="serial", num_envs=2).backend).__name__ == "SerialBackend"
        assert main(["train", "task=box", "backend=serial", "env.num_envs=2", "iterations=1"]) == 0
        assert main(["list"]) == 0
    """
    result = python("-c", textwrap.dedent(script), PYTHONPATH=str(tmp_path))
    assert result.returncode == 0, result.stderr
    assert {"serial", "box"} <= set(result.stdout.split())


def test_a_backend_without_per_env_fields_refuses_randomisation():
    from serial_backend import SerialBackend

    unilab.register_backend("plain", SerialBackend)
    with pytest.raises(unilab.ConfigError, match="backend=plain cannot randomize body_mass"):
        build(Box(), backend="plain", randomize=[unilab.Randomize(field="body_mass", range=(1, 2))])


@pytest.mark.parametrize("task", [Cartpole, Box])
def test_100_steps_agree_with_a_serial_mj_step_loop(engine, task):
    env = build(task(), **engine)
    model, worst = env.sim.model, 0.0
    # Every entry changes, so that the engine starts from the same float32 values as the oracle.
    env.sim.write("qpos", env.sim.qpos + 1e-6, torch.ones_like(env.backend.diverged))
    oracle = [mujoco.MjData(model) for _ in range(env.num_envs)]
    for data, qpos, qvel in zip(oracle, env.sim.qpos.cpu(), env.sim.qvel.cpu(), strict=True):
        data.qpos[:], data.qvel[:] = qpos, qvel
    for action in 0.2 * random_actions(env, 100):  # too gentle to reach the end of the rail, which is not smooth
        env.step(action)
        for data, ctrl in zip(oracle, action.cpu(), strict=True):
            data.ctrl[:] = ctrl  # both models' controls range over [-1, 1]
            mujoco.mj_step(model, data, env.decimation)
        expected = np.array([np.r_[data.qpos, data.qvel] for data in oracle])
        got = torch.cat([env.sim.qpos, env.sim.qvel], dim=1).cpu().numpy()
        if engine["backend"] == "cpu":
            np.testing.assert_array_equal(got, expected.astype(np.float32))
        worst = max(worst, np.abs(got - expected).max())
    print(f"largest difference: {worst:.1e}")
    assert worst < 1e-3


def test_model_options_are_obeyed(engine):
    xml = BOX.replace('timestep="0.005"', 'timestep="0.001" gravity="0 0 -1.62" impratio="10"').replace(
        "0 0 0.05", "0 0 5", 1
    )
    env = build(Box(xml=xml), **engine)
    for _ in range(10):
        env.step(constant(env))
    assert (env.dt, env.sim.model.opt.impratio) == (0.002, 10)
    assert env.sim.qvel[0, 2].item() == pytest.approx(-1.62 * 0.02, rel=1e-4)


def test_a_replaced_time_step_is_logged(caplog):
    with caplog.at_level("INFO", "unilab"):
        env = build(Box(), sim_dt=0.001)
    env.step(constant(env))
    assert "sim_dt=0.001 replaces the model's timestep of 0.005" in caplog.text
    assert env.sim.time[0].item() == pytest.approx(0.002)


def test_an_option_that_warp_lacks_is_refused(warp_cpu):
    task = Box(xml=BOX.replace("<option", '<option solver="PGS"'))
    with pytest.raises(unilab.ConfigError, match=r"mjwarp.*PGS.*backend=mujoco"):
        build(task, **warp_cpu)
    assert build(task).sim.model.opt.solver == mujoco.mjtSolver.mjSOL_PGS


def test_too_many_envs_are_refused_before_memory_is_spent(engine):
    with pytest.raises(unilab.ConfigError, match=r"num_envs=10000000000 needs about .* GiB.*Lower num_envs"):
        build(Cartpole(), num_envs=10**10, **engine)
