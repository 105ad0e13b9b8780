"""Made-up legged robots, and an env of the `velocity` task for one."""

import re
from pathlib import Path

import pytest

import unilab
from support import ROOT, constant

QUADRUPED = (ROOT / "unilab/tasks/models/quadruped.xml").read_text()
NO_KEYFRAME = re.sub(r"<keyframe>.*</keyframe>", "", QUADRUPED, flags=re.S)
FEET = [f"{end}_{side}_shank" for end in ("front", "rear") for side in ("left", "right")]
CALM = {"push_speed": 0, "noise": 0, "randomize": []}


def make(xml, backend="cpu", device=None, num_envs=4, **options):
    Path("robot.xml").write_text(xml)
    return unilab.make(
        "velocity", {"robot": "robot.xml", **CALM, **options}, num_envs=num_envs, backend=backend, device=device
    )


def in_world(xml, text):
    return xml.replace("<worldbody>", f"<worldbody>{text}")


def assert_stands(env, steps=60):
    assert not any(env.step(constant(env)).terminated.any() for _ in range(steps))
    assert env.task.base_height.tolist() == pytest.approx([env.task.height] * env.num_envs, rel=0.2)
    assert env.stats()["diverged"] == 0


def robot(torso, limbs, actuators, extra=""):
    motors = "".join(f'<motor joint="{name}" gear="60" ctrlrange="-1 1"/>' for name in actuators)
    return f"""<mujoco><default><geom type="capsule" size="0.025"/><joint axis="0 1 0" armature="0.02"/></default>
        <worldbody><body pos="0 0 1"><freejoint/><geom type="box" size="{torso}"/>{limbs}</body></worldbody>
        <actuator>{motors}</actuator>{extra}</mujoco>"""


def link(joint, to, inside="", pos="0 0 0", attributes=""):
    return f'<body pos="{pos}"><joint name="{joint}" {attributes}/><geom fromto="0 0 0 {to}"/>{inside}</body>'


def biped():
    """Drawn with straight legs and hanging arms; no keyframe, and only its joints have names."""
    limbs, down = "", "0 0 -0.3"
    for side, y in (("l", 0.1), ("r", -0.1)):
        sole = '<geom type="box" pos="0 0 -0.03" size="0.12 0.04 0.02"/>'
        foot = f'<body pos="{down}"><joint name="ankle_{side}"/>{sole}</body>'
        leg = link(f"hip_{side}", down, link(f"knee_{side}", down, foot, down, 'range="0 140"'))
        limbs += f'<body pos="0 {y} -0.1"><joint name="roll_{side}" axis="1 0 0"/><geom type="sphere"/>{leg}</body>'
        limbs += link(f"arm_{side}", "0 0 -0.45", pos=f"0 {2 * y} 0.1")
    return robot("0.06 0.1 0.12", limbs, [f"{j}_{s}" for j in ("arm", "ankle", "knee", "hip", "roll") for s in "rl"])


def hexapod():
    """Drawn with its legs straight out to the sides."""
    limbs, names = "", []
    for index, (x, side) in enumerate((x, side) for x in (-0.2, 0, 0.2) for side in (1, -1)):
        out, lift = f"0 {0.15 * side} 0", 'axis="1 0 0"'
        leg = link(f"lift{index}", out, link(f"bend{index}", out, "", out, lift), f"0 {0.05 * side} 0", lift)
        limbs += link(f"swing{index}", f"0 {0.05 * side} 0", leg, f"{x} {0.1 * side} 0", 'axis="0 0 1"')
        names += [f"{joint}{index}" for joint in ("swing", "lift", "bend")]
    return robot("0.22 0.1 0.02", limbs, names)
