"""A URDF's joints: their ranges, their motors, and those that mimic others."""

import warnings
from pathlib import Path
from xml.etree.ElementTree import Element

import mujoco
import numpy as np

from unilab.errors import ConfigError, suggest
from unilab.robots import records
from unilab.robots.urdf.attributes import child, number, read_pose, vector, write_pose

MOVING = ("revolute", "continuous", "prismatic")
_WITH_A_RANGE = ("revolute", "prismatic")


def moving_joints(root: Element) -> dict[str, Element]:
    return {x.get("name", ""): x for x in root.findall("joint") if x.get("type") in MOVING}


def check_joints(root: Element, path: Path) -> None:
    """For the mistakes that MuJoCo passes over, or reports with no name."""
    links = [link.get("name", "") for link in root.findall("link")]
    for joint in root.findall("joint"):
        name = joint.get("name", "")
        for link in (x.get("link", "") for x in joint if x.tag in ("parent", "child")):
            if link not in (*links, "world"):
                raise ConfigError(f"In {path}, {name} joins {link!r}, which is no link. {suggest(link, links)}")
    for name in (joints := moving_joints(root)):
        _leader(name, joints, path)


def _leader(name: str, joints: dict[str, Element], path: Path) -> tuple[str, float, float]:
    """(leader, factor, offset), at the head of any chain of mimics. A joint that mimics none leads itself."""
    chain, factor, offset = [name], 1.0, 0.0
    while (mimic := joints[chain[-1]].find("mimic")) is not None:
        if (leader := mimic.get("joint", "")) not in joints.keys() - chain:
            hint = suggest(leader, joints.keys() - chain)
            raise ConfigError(f"In {path}, {chain[-1]} mimics {leader!r}, which cannot lead. {hint}")
        offset += factor * number(mimic, "offset", 0, chain[-1])
        factor *= number(mimic, "multiplier", 1, chain[-1])
        chain.append(leader)
    return chain[-1], factor, offset


def spell_out_ranges(root: Element, path: Path) -> None:
    """MuJoCo takes a joint as unlimited if an end of its range is left out, or if the two are equal."""
    joints, locked = moving_joints(root), {}
    for joint in root.findall("joint"):
        name, limit = joint.get("name", ""), joint.find("limit")
        if name not in joints:
            joint[:] = [x for x in joint if x.tag not in ("limit", "mimic")]
        elif _is_an_axle(joint, root):
            joint.set("type", "continuous")
        elif joint.get("type") in _WITH_A_RANGE and limit is not None:
            low, high = _range(joint, limit, f"In {path}, {name}")
            limit.attrib |= {"lower": str(low), "upper": str(high)}
            if low == high:
                locked[name] = low
    for name, (leader, factor, offset) in {x: _leader(x, joints, path) for x in joints}.items():
        if leader in locked or not factor:
            _fix(joints[name], offset + factor * locked.get(leader, 0), f"In {path}, {name}")
        elif name in locked:
            raise ConfigError(
                f"In {path}, {name} mimics {leader}, and its limits hold it at {locked[name]:g}. "
                "Give it a lower and an upper limit, or make it continuous."
            )


def _is_an_axle(joint: Element, root: Element) -> bool:
    """A revolute joint with a motor and no range, whose link ends a limb, and has a cylinder or a ball on the axis.

    By the specification it could not move. Files that are made for Isaac Gym write a wheel so.
    """
    limit, name, link = joint.find("limit"), joint.get("name", ""), child(joint, "child").get("link")
    if joint.get("type") != "revolute" or limit is None or {"lower", "upper"} & limit.attrib.keys():
        return False
    if any(x.get("link") == link for x in root.findall("joint/parent")) or not _rating(joint, "effort"):
        return False
    axis = np.asarray(vector(joint.find("axis"), "xyz", [1, 0, 0], name))
    for collider in (x for own in root.findall("link") if own.get("name") == link for x in own.findall("collision")):
        pose, shape = read_pose(child(collider, "origin"), name), {x.tag for x in collider.findall("geometry/*")}
        is_round = shape == {"sphere"} or (
            shape == {"cylinder"} and np.allclose(np.cross(pose[:3, 2], axis), 0, 0, 0.01)
        )
        if is_round and np.allclose(np.cross(pose[:3, 3], axis), 0, 0, 1e-3):
            return True
    return False


def _range(joint: Element, limit: Element, owner: str) -> tuple[float, float]:
    """Within the soft limits, beyond which the robot's own controller pushes the joint back."""
    low, high = (number(limit, key, 0, owner) for key in ("lower", "upper"))
    if low > high:
        raise ConfigError(f"{owner} has lower={low:g} above upper={high:g}. Swap them.")
    if not (low or high or _rating(joint, "effort") or _rating(joint, "velocity")):
        raise ConfigError(
            f"{owner} has a <limit> of all zeros, as CAD exporters write when none is known. "
            "Fill it in, or make the joint continuous or fixed."
        )
    safety = joint.find("safety_controller")
    soft = number(safety, "soft_lower_limit", low, owner), number(safety, "soft_upper_limit", high, owner)
    if low == high or not any(soft):
        return low, high
    if max(low, soft[0]) >= min(high, soft[1]):
        raise ConfigError(f"{owner} has soft limits of {soft}, which leave no room in {low, high}. Widen them.")
    return max(low, soft[0]), min(high, soft[1])


def _fix(joint: Element, position: float, owner: str) -> None:
    from trimesh import transformations

    axis = transformations.unit_vector(vector(joint.find("axis"), "xyz", [1, 0, 0], owner))
    if not np.isfinite(axis).all():
        raise ConfigError(f"{owner} has an axis of length zero. Give it a direction.")
    slides, origin = joint.get("type") == "prismatic", child(joint, "origin")
    move = (
        transformations.translation_matrix(position * axis)
        if slides
        else transformations.rotation_matrix(position, axis)
    )
    write_pose(origin, read_pose(origin, owner) @ move)
    joint.set("type", "fixed")
    joint[:] = [x for x in joint if x.tag in ("origin", "parent", "child")]
    message = f"{owner} can only be at {position:g}, so it is fixed there."
    warnings.warn(f"{message} To move it, give it a range or make it continuous.", RuntimeWarning, stacklevel=2)


def _rating(joint: Element, key: str) -> float:
    """Its effort or velocity, or zero for no limit, which is also what exporters write for "not known"."""
    limit = joint.find("limit")
    is_endless = limit is not None and limit.get(key, "").strip().lower() in ("inf", "infinity")
    return 0.0 if is_endless else abs(number(limit, key, 0, joint.get("name", "")))


def float_from_the_world(root: Element, path: Path) -> None:
    """MuJoCo takes a floating joint only from a link called "world". Some files call that link "odom" or "map"."""
    children = {x.get("link") for x in root.findall("joint/child")}
    for parent in root.findall("joint[@type='floating']/parent"):
        if (name := parent.get("link")) in children:
            raise ConfigError(f"In {path}, a floating joint hangs from {name}. Hang it from the root link, or fix it.")
        for element in (*root.findall("link"), *root.findall("joint/parent")):
            element.attrib |= {key: "world" for key in ("name", "link") if element.get(key) == name}


def add_motors(spec: mujoco.MjSpec, root: Element) -> None:
    """One for each joint that moves, but for a mimic joint, which is tied to its leader."""
    for tie in spec.equalities:  # as stiff as a gear
        tie.solref, tie.solimp[:2] = [0.01, 1], [0.99, 0.999]
    for name, joint in moving_joints(root).items():
        if joint.find("mimic") is None:
            motor = spec.add_actuator(name=name, target=name, trntype=mujoco.mjtTrn.mjTRN_JOINT)
            # The motor holds the limit, so that `max_torque` can raise it.
            spec.joint(name).actfrclimited, spec.joint(name).actfrcrange = 0, [0, 0]
            effort = _rating(joint, "effort")
            motor.ctrllimited, motor.ctrlrange = int(effort > 0), [-effort, effort]
            motor.forcelimited, motor.forcerange = int(effort > 0), [-effort, effort]


def record_speed_limits(spec: mujoco.MjSpec, root: Element, path: Path) -> None:
    """A leader may go no faster than the joints that mimic it allow."""
    joints, speeds = moving_joints(root), dict[str, float]()
    for name, joint in joints.items():
        leader, factor, _ = _leader(name, joints, path)
        if speed := _rating(joint, "velocity"):
            speeds[leader] = min(speed / abs(factor), speeds.get(leader, np.inf))
    for name, speed in speeds.items():
        records.write_speed_limit(spec, name, speed)
