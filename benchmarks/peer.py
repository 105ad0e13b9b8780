"""One peer's env, in that peer's own Python environment: python peer.py NAME NUM_ENVS STEPS SCENE.xml

It writes the scene that it simulates, for unilab to run on too, and answers each line of its standard input with the
seconds that STEPS steps took. reaf-sim ships no task, so it reads the scene instead.
"""

import os
import sys
import time
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path
from xml.etree import ElementTree

import mujoco
import torch

Step = Callable[[torch.Tensor], object]
_OPTIONS = (
    *("timestep", "integrator", "solver", "cone", "jacobian", "impratio"),
    *("iterations", "ls_iterations", "tolerance", "ls_tolerance"),
)


def write_scene(spec: mujoco.MjSpec, path: Path) -> None:
    """Without its visual meshes, which no physics step touches."""
    for geom in list(spec.geoms):
        if geom.meshname:
            assert not (geom.contype or geom.conaffinity)
            spec.delete(geom)
    for mesh in list(spec.meshes):
        spec.delete(mesh)
    spec.compile()
    root = ElementTree.fromstring(spec.to_xml())
    for index, outer in enumerate(root.findall("default/default")):  # mjlab's are unnamed or doubled, and do not load
        if not outer.get("class") or outer.find(f"default[@class='{outer.get('class')}']") is not None:
            outer.set("class", f"outer{index}")
    ElementTree.ElementTree(root).write(path)


def unilab_go2(num_envs: int, scene: Path) -> tuple[Step, int]:
    """PyPI's `unilab`, which is another project."""
    from hydra import compose, initialize_config_dir

    from unilab.base.config_adapter import EnvConfigAdapter, create_env
    from unilab.training import ensure_registries

    with initialize_config_dir(str(files("unilab") / "conf/ppo"), version_base="1.3"):
        cfg = compose("config", ["task=go2_joystick_flat/mujoco"])
    spec = mujoco.MjSpec.from_file(str(files("unilab") / "assets/robots/go2/scene_flat.xml"))
    spec.option.timestep = cfg.env.sim_dt
    write_scene(spec, scene)
    cfg.env.scene.model_file = str(scene)
    ensure_registries()
    settings = EnvConfigAdapter(cfg, root_dir=Path.cwd(), algo_name="ppo").build_task_env_cfg_override()
    env = create_env(cfg, num_envs=num_envs, env_cfg_override=settings)
    env.init_state()
    return env.step, env.action_space.shape[0]


def mjlab(task: str, num_envs: int, scene: Path) -> tuple[Step, int]:
    import mjlab.tasks  # noqa: F401  (which registers them)
    from mjlab.envs import ManagerBasedRlEnv
    from mjlab.tasks.registry import load_env_cfg

    cfg = load_env_cfg(task)
    cfg.scene.num_envs = num_envs
    env = ManagerBasedRlEnv(cfg, device="cpu")
    env.reset()
    spec, options = env.scene.spec.copy(), env.sim.mj_model.opt
    for name in _OPTIONS:
        setattr(spec.option, name, getattr(options, name))
    spec.option.disableflags = options.disableflags
    write_scene(spec, scene)
    return env.step, env.action_manager.total_action_dim


def reaf(impl: str, substeps: int, num_envs: int, scene: Path) -> tuple[Step, int]:
    """It only observes the joints: no rewards, terminations, resets or randomisation."""
    from reaf.simulation.torch import ActuatorDevice, flat_scene

    spec = mujoco.MjSpec.from_file(str(scene))
    for element in (*spec.sensors, *spec.keys):
        spec.delete(element)
    for actuator in spec.actuators:
        actuator.name = actuator.target
    joints, dt = [actuator.target for actuator in spec.actuators], spec.option.timestep
    device = flat_scene.Component(ActuatorDevice, targets=joints, measurements=["joint_pos", "joint_vel"])
    sim = flat_scene.Sim(
        nworld=num_envs, xpu_device="cpu", impl=impl, simulation_timestep=dt, control_timestep=substeps * dt
    )
    layer = flat_scene.DeviceLayer(devices={"robot": device.configure_spec(use_existing=True)})
    env = flat_scene.build_env(flat_scene.Environment(base_scene=spec, sim=sim, device_layer=layer))
    env.reset()
    return lambda action: env.step({"robot/ctrl": action}), len(joints)


PEERS: dict[str, Callable[[int, Path], tuple[Step, int]]] = {
    "unilab/go2": unilab_go2,
    "mjlab/cartpole": lambda *args: mjlab("Mjlab-Cartpole-Swingup", *args),
    "mjlab/go1": lambda *args: mjlab("Mjlab-Velocity-Flat-Unitree-Go1", *args),
    "reaf-sim/go2": lambda *args: reaf("cpp", 2, *args),
    "reaf-sim/cartpole": lambda *args: reaf("warp", 5, *args),
    "reaf-sim/go1": lambda *args: reaf("warp", 4, *args),
}


def main(name: str, num_envs: int, steps: int, scene: Path) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # the peers print
    step, num_actions = PEERS[name](num_envs, scene)
    actions = 2 * torch.rand(steps, num_envs, num_actions, generator=torch.Generator().manual_seed(0)) - 1
    print("ready", file=answers)
    for _ in sys.stdin:
        began = time.perf_counter()
        with torch.inference_mode():
            for action in actions:
                step(action)
        print(time.perf_counter() - began, file=answers)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), Path(sys.argv[4]))
