"""Reads URDF. MuJoCo parses the links and joints, and this adds what it leaves out: meshes and motors."""

import collections
import math
import shlex
import warnings
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element
from xml.parsers import expat

import mujoco
import numpy as np

from unilab.errors import ConfigError, one_line, suggest
from unilab.robots.editing import compile_with_names
from unilab.robots.meshes import MeshError, find_mesh, read_mesh

_DRIVEN = ("revolute", "continuous", "prismatic")
_POSES = 40  # in which links are tried for overlap


def parse_urdf(path: Path) -> Element | None:
    """None for a file of another kind."""
    # Without namespaces, since many real files use prefixes that they never declare.
    builder, parser = ElementTree.TreeBuilder(), expat.ParserCreate()
    parser.StartElementHandler, parser.EndElementHandler = builder.start, builder.end
    is_named_so = path.suffix.lower() in (".urdf", ".xacro")
    try:
        parser.Parse(path.read_bytes().lstrip(), True)
    except (expat.ExpatError, LookupError, ValueError) as error:
        if is_named_so:
            raise ConfigError(f"Cannot read {path} as URDF: {error}. Fix it, and save it as UTF-8.") from None
        return None
    root = builder.close()
    if root.tag not in ("robot", "mujoco") and is_named_so:
        raise ConfigError(f"{path} starts with <{root.tag}>, and a URDF with <robot>. Convert it to URDF or MJCF.")
    return root if root.tag == "robot" else None


def urdf_spec(root: Element, path: Path, complete: bool) -> mujoco.MjSpec:
    """Unless `complete`, it is as MuJoCo reads it: with fixed links fused, no visuals, and no actuators."""
    _refuse_xacro(root, path)
    _check_links_and_joints(root, path)
    for element in [x for x in root if x.tag not in ("link", "joint", "material", "mujoco")]:
        root.remove(element)
    extension = _child(root, "mujoco")
    compiler = _child(extension, "compiler")
    if complete:
        compiler.attrib |= {"fusestatic": "false", "discardvisual": "false", "balanceinertia": "true"}
        compiler.attrib = {"boundmass": "1e-6", "boundinertia": "1e-9"} | compiler.attrib  # for links that are frames
        _float_from_the_world(root)
    elif compiler.get("discardvisual") != "false":
        for link in root.findall("link"):
            link[:] = [x for x in link if x.tag != "visual"]
    meshes = _take_meshes(root, path, compiler.attrib.pop("meshdir", ""))
    try:
        spec = mujoco.MjSpec.from_string(ElementTree.tostring(root, encoding="unicode"))
    except ValueError as error:
        reason = one_line(error).partition(" Element '")[0].removeprefix("XML Error: ")
        raise ConfigError(f"Cannot read {path} as URDF: {reason}. Fix its links and joints.") from None
    solid = {geom.meshname for geom in spec.geoms if geom.contype or geom.conaffinity}
    for mesh in spec.meshes:
        vertices, faces = meshes[Path(mesh.file).name]
        mesh.file, mesh.uservert, mesh.userface = "", vertices.ravel(), faces.ravel()
        if mesh.name not in solid:
            mesh.inertia = mujoco.mjtMeshInertia.mjMESH_INERTIA_SHELL  # it need not enclose a volume
    if complete:
        spec.option.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST
        _add_motors(spec, root, path)
        _warn_if_massless(spec, path)
        _hide_colliders(spec)
        _exclude_overlaps(spec)
    return spec


def _child(parent: Element, tag: str) -> Element:
    found = parent.find(tag)
    return ElementTree.SubElement(parent, tag) if found is None else found


def _refuse_xacro(root: Element, path: Path) -> None:
    values = (
        text for part in (*root.findall("link"), *root.findall("joint")) for x in part.iter() for text in x.items()
    )
    if any(x.tag.startswith("xacro:") for x in root.iter()) or any("${" in x or "$(" in x for _, x in values):
        name = path.name.removesuffix(".xacro").removesuffix(".urdf")
        expanded = path.with_name(f"{name}.expanded.urdf" if path.suffix == ".urdf" else f"{name}.urdf")
        command = f"uvx xacro {shlex.quote(str(path))} -o {shlex.quote(str(expanded))}"
        raise ConfigError(f"{path} is a xacro file. Expand it, and name the result: {command}")


def _check_links_and_joints(root: Element, path: Path) -> None:
    """For the mistakes that MuJoCo passes over, or reports with no name."""
    links = [link.get("name", "") for link in root.findall("link")]
    for link, mass in ((x.get("name", ""), x.find("inertial/mass")) for x in root.findall("link")):
        if mass is not None and _number(mass, "value", 0, link) < 0:
            raise ConfigError(f"In {path}, {link} has a mass of {mass.get('value')}. Give one above zero.")
    for joint in root.findall("joint"):
        name, limit = joint.get("name", ""), joint.find("limit")
        for link in (x.get("link", "") for x in joint if x.tag in ("parent", "child")):
            if link not in (*links, "world"):
                raise ConfigError(f"In {path}, {name} joins {link!r}, which is no link. {suggest(link, links)}")
        if limit is not None and joint.get("type") in ("revolute", "prismatic"):
            low, high = (_number(limit, key, 0, name) for key in ("lower", "upper"))
            if low > high:
                raise ConfigError(f"In {path}, {name} has lower={low:g} above upper={high:g}. Swap them.")
            if low == high:
                message = f"In {path}, {name} has no room between its limits, so MuJoCo takes it as unlimited."
                warnings.warn(f"{message} To lock it, make it a fixed joint.", RuntimeWarning, stacklevel=2)


def _float_from_the_world(root: Element) -> None:
    """MuJoCo takes a floating joint only from a link called "world". Some files call that link "odom" or "map"."""
    children = {child.get("link") for child in root.findall("joint/child")}
    for parent in root.findall("joint[@type='floating']/parent"):
        if (name := parent.get("link")) not in children:
            for element in (*root.findall("link"), *root.findall("joint/parent")):
                element.attrib |= {key: "world" for key in ("name", "link") if element.get(key) == name}


def _take_meshes(root: Element, path: Path, meshdir: str) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Read each mesh, and give it a plain file name of its own in `root`. Visuals with none to read are dropped."""
    names: dict[Path, str] = {}
    meshes, missing = {}, {}
    for link in root.findall("link"):
        for part in [*link.findall("collision"), *link.findall("visual")]:
            for mesh in part.findall("geometry/mesh"):
                filename = mesh.get("filename", "")
                try:
                    file = find_mesh(filename, path, meshdir)
                    if file not in names:
                        name = f"{file.stem}_{len(names)}_.obj" if f"{file.stem}.obj" in meshes else f"{file.stem}.obj"
                        meshes[name], names[file] = read_mesh(file), name
                    mesh.set("filename", names[file])
                except MeshError as error:
                    if part.tag == "collision":
                        raise ConfigError(f"The collision mesh {filename} of {link.get('name')} {error}.") from None
                    missing[filename] = str(error)
                    link.remove(part)
    if missing:
        (filename, problem), *others = missing.items()
        more = f" So are {len(others)} more." if others else ""
        warnings.warn(f"The visual mesh {filename} {problem}. It is left out.{more}", RuntimeWarning, stacklevel=2)
    return meshes


def _add_motors(spec: mujoco.MjSpec, root: Element, path: Path) -> None:
    """One for each joint that moves, but for a mimic joint, which is tied to its leader."""
    joints = {x.get("name", ""): x for x in root.findall("joint") if x.get("type") in _DRIVEN}
    for tie in spec.equalities:  # as stiff as a gear
        tie.solref, tie.solimp[:2] = [0.01, 1], [0.99, 0.999]
    for name, joint in joints.items():
        if (mimic := joint.find("mimic")) is not None:
            if (leader := mimic.get("joint", "")) not in joints.keys() - {name}:
                raise ConfigError(f"In {path}, {name} mimics {leader!r}, which cannot lead. {suggest(leader, joints)}")
            continue
        motor = spec.add_actuator(name=name, target=name, trntype=mujoco.mjtTrn.mjTRN_JOINT)
        limit = joint.find("limit")
        effort = abs(_number(limit, "effort", 0, name)) if limit is not None else 0
        # The motor holds the limit, so that `max_torque` can raise it. Exporters write 0 for "not known".
        spec.joint(name).actfrclimited, spec.joint(name).actfrcrange = 0, [0, 0]
        motor.ctrllimited, motor.ctrlrange = int(effort > 0), [-effort, effort]


def _number(element: Element, key: str, default: float, owner: str) -> float:
    try:
        if math.isfinite(value := float(element.get(key, default))):
            return value
    except ValueError:
        pass
    raise ConfigError(f"{owner} has <{element.tag} {key}={element.get(key)!r}>. Give a finite number.")


def _warn_if_massless(spec: mujoco.MjSpec, path: Path) -> None:
    model = compile_with_names(spec)
    for joint in np.flatnonzero(model.body_subtreemass[model.jnt_bodyid] < 1e-4)[:1]:
        message = f"In {path}, what {model.joint(joint).name} moves has no mass. Give its links an <inertial>."
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def _hide_colliders(spec: mujoco.MjSpec) -> None:
    """As Menagerie's models do, where a link has something else to show."""
    for body in spec.bodies:
        solid = [geom for geom in body.geoms if geom.contype or geom.conaffinity]
        for geom in solid if len(solid) < len(body.geoms) else ():
            geom.group = 3


def _exclude_overlaps(spec: mujoco.MjSpec) -> None:
    """URDF has no way to say which links may overlap. Neighbours may, and so may those that do in nearly any pose."""
    model, rng = compile_with_names(spec), np.random.default_rng(0)
    data, counts = mujoco.MjData(model), collections.Counter[tuple[int, ...]]()
    scalar = model.jnt_type >= int(mujoco.mjtJoint.mjJNT_SLIDE)
    low, high = np.where(model.jnt_limited[:, None], model.jnt_range, [-np.pi, np.pi])[scalar].T
    for _ in range(_POSES):
        data.qpos[model.jnt_qposadr[scalar]] = rng.uniform(low, high)
        mujoco.mj_kinematics(model, data)
        mujoco.mj_collision(model, data)
        counts.update({tuple(sorted(pair)) for pair in model.geom_bodyid[data.contact.geom].tolist()})
    pairs = {pair for pair, count in counts.items() if count > 0.9 * _POSES}
    # MuJoCo leaves out neighbours by itself, unless one of them is fixed to the world.
    solid = np.unique(model.geom_bodyid[(model.geom_contype | model.geom_conaffinity) != 0]).tolist()
    welds = model.body_weldid
    fixed = [body for body in solid if body and not welds[body]]
    first = [body for body in solid if welds[body] and not welds[model.body_parentid[welds[body]]]]
    for one, other in sorted(pairs | {tuple(sorted((a, b))) for a in fixed for b in first}):
        spec.add_exclude(bodyname1=model.body(one).name, bodyname2=model.body(other).name)
