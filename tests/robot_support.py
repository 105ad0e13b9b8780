"""A task made of two functions, and the same state in plain MuJoCo."""

import mujoco
import torch

import unilab
from support import build
from unilab.robots import Actions, Robot, add_robot
from unilab.tasks.parts import add_floor

ROTOR = """<mujoco><option gravity="0 0 0" timestep="0.002"/><worldbody><body name="base"><body name="rotor">
<joint name="spin" axis="0 0 1"/><inertial pos="0 0 0" mass="1" diaginertia="0.5 0.5 0.5"/></body></body></worldbody>
<actuator><motor joint="spin" gear="4" ctrlrange="-2 2"/></actuator></mujoco>"""


def env_of(fill, actions=None, num_envs=2, decimation=5, noise=0.0, prefixes=("",), floor=False, **cfg):
    """`fill(scene)` adds robots, and `actions(task, sim)` lists the action's parts."""

    class Parts(unilab.Task):
        def build(self):
            scene = mujoco.MjSpec()
            if floor:
                add_floor(scene)
            fill(scene)
            return scene

        def setup(self, sim):
            self.robots = [Robot(sim, prefix) for prefix in prefixes]
            self.robot, self.parts = self.robots[0], None
            self.parts = actions(self, sim) if actions else None
            self.actions = self.parts and Actions(*self.parts)
            self.num_actions = self.actions.size if self.parts else sim.model.nu

        def act(self, sim, action):
            return self.actions(action) if self.parts else action

        def rewards(self, sim):
            return {"time": sim.time}

        def observe(self, sim):
            readings = [
                x for robot in self.robots for x in (robot.joints().torque, robot.bodies().linear_velocity("local"))
            ]
            return {"policy": {str(i): x for i, x in enumerate(readings)}}

        def reset(self, sim, mask):
            for robot in self.robots:
                robot.reset(mask, noise)

    env = build(Parts(decimation=decimation), num_envs, **cfg)
    env.reset()
    return env


def rotor(actions=None, decimation=5, cfg=None, **options):
    def fill(scene):
        add_robot(scene, mujoco.MjSpec.from_string(ROTOR), **options)

    return env_of(fill, actions, decimation=decimation, **cfg or {})


def plain(env, index=0):
    data = mujoco.MjData(env.sim.model)
    data.qpos[:], data.qvel[:] = env.sim.qpos[index].cpu(), env.sim.qvel[index].cpu()
    mujoco.mj_forward(env.sim.model, data)
    return data


def everyone(env):
    return torch.ones(env.num_envs, dtype=torch.bool, device=env.device)


def limbs_urdf(limbs):
    """A box with limbs of three links each: with one an arm, and with four a dog."""

    def link(name, size, drop=0):
        at = f'<origin xyz="0 0 {-drop}"/>'
        inertia = '<inertia ixx="0.005" iyy="0.005" izz="0.005" ixy="0" ixz="0" iyz="0"/>'
        shape = f'<collision>{at}<geometry><box size="{size}"/></geometry></collision>'
        return f'<link name="{name}"><inertial>{at}<mass value="0.7"/>{inertia}</inertial>{shape}</link>'

    parts = [link("trunk", "0.3 0.1 0.06")]
    for index, place in enumerate(["0.15 0.1 0", "0.15 -0.1 0", "-0.15 0.1 0", "-0.15 -0.1 0"][:limbs]):
        parent, chain = "trunk", {"hip": (place, "1 0 0"), "thigh": ("0 0 0", "0 1 0"), "shin": ("0 0 -0.16", "0 1 0")}
        for part, (origin, axis) in chain.items():
            name = f"{part}{index}"
            parts.append(link(name, "0.02 0.02 0.02") if part == "hip" else link(name, "0.02 0.02 0.16", 0.08))
            parts.append(
                f'<joint name="{name}" type="revolute"><parent link="{parent}"/><child link="{name}"/>'
                f'<origin xyz="{origin}"/><axis xyz="{axis}"/><limit lower="-2" upper="2" effort="15" velocity="20"/>'
                "</joint>"
            )
            parent = name
    return f'<robot name="limbs">{"".join(parts)}</robot>'
