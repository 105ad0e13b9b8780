"""A task made of two functions, and the same state in plain MuJoCo."""

from pathlib import Path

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


def humanoid_urdf(velocity=30):
    """30 kg, on legs of six joints, with next to nothing between the two of each ankle."""

    def link(name, mass, size=None, at="0 0 0"):
        x, y, z = size or (0.02, 0.02, 0.02)
        moments = zip(("ixx", "iyy", "izz"), (y * y + z * z, x * x + z * z, x * x + y * y), strict=True)
        inertia = " ".join(f'{key}="{mass * value / 12}"' for key, value in moments)
        origin = f'<origin xyz="{at}"/>'
        shape = f'<collision>{origin}<geometry><box size="{x} {y} {z}"/></geometry></collision>' if size else ""
        inertial = f'<inertial>{origin}<mass value="{mass}"/><inertia {inertia} ixy="0" ixz="0" iyz="0"/></inertial>'
        return f'<link name="{name}">{inertial}{shape}</link>'

    parts = [link("pelvis", 18, (0.15, 0.25, 0.4), "0 0 0.25")]
    for side, y in (("left", 0.1), ("right", -0.1)):
        parent, shank = "pelvis", ((0.05, 0.05, 0.2), "0 0 -0.15")
        for part, origin, axis, lower, effort, shape in [
            ("hip_yaw", f"0 {y} -0.05", "0 0 1", -1, 88, (0.7,)),
            ("hip_roll", "0 0 0", "1 0 0", -1, 88, (0.7,)),
            ("hip_pitch", "0 0 0", "0 1 0", -2, 88, (2.5, *shank)),
            ("knee", "0 0 -0.32", "0 1 0", 0, 139, (1.8, *shank)),
            ("ankle_pitch", "0 0 -0.32", "0 1 0", -1, 50, (0.02,)),
            ("ankle_roll", "0 0 0", "1 0 0", -0.4, 50, (0.25, (0.2, 0.07, 0.02), "0.02 0 -0.03")),
        ]:
            parts.append(link(name := f"{side}_{part}", *shape))
            limit = f'<limit lower="{lower}" upper="{-lower or 2.5}" effort="{effort}" velocity="{velocity}"/>'
            parts.append(
                f'<joint name="{name}" type="revolute"><parent link="{parent}"/><child link="{name}"/>'
                f'<origin xyz="{origin}"/><axis xyz="{axis}"/>{limit}</joint>'
            )
            parent = name
    return f'<robot name="humanoid">{"".join(parts)}</robot>'


def hand(euler="0 0 0", fingers=4, scale=1.0, wrist=False):
    """Fingers of 8 cm point along x from a flat palm, and curl towards z. The last is a thumb, which points along y."""

    def sized(*numbers):
        return " ".join(f"{scale * x:g}" for x in numbers)

    def finger(index, place, turn):
        link = '<body name="f{0}_{1}" pos="{2}" {3}><joint name="f{0}_{1}" axis="0 -1 0" range="-0.2 1.8"/>'
        link += f'<geom type="capsule" fromto="0 0 0 {sized(0.04, 0, 0)}" size="{sized(0.008)}"/>'
        return link.format(index, 0, sized(*place), turn) + link.format(index, 1, sized(0.04, 0, 0), "") + "</body>" * 2

    places = [((0.04, 0.025 * (i - 1), 0), "") for i in range(fingers - 1)] + [((-0.02, 0.04, 0), 'euler="0 0 1.57"')]
    joints = [f"f{i}_{k}" for i in range(fingers) for k in range(2)] + ["wrist"] * wrist
    Path("hand.xml").write_text(
        f"""<mujoco><compiler angle="radian"/><default><joint damping="0.01"/></default><worldbody>
        <body name="arm" pos="0.1 0.2 0.3" euler="{euler}"><geom size="0.005" pos="{sized(-0.06, 0, -0.02)}"/>
        <body name="plate">{'<joint name="wrist" axis="1 0 0" range="-1 1"/>' * wrist}
        <geom type="box" size="{sized(0.04, 0.04, 0.008)}"/>{"".join(finger(i, *x) for i, x in enumerate(places))}
        </body></body></worldbody><actuator>
        {"".join(f'<position joint="{x}" kp="{20 if x == "wrist" else 1}"/>' for x in joints)}</actuator></mujoco>"""
    )
    return {"robot": "hand.xml"}
