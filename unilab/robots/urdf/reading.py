"""From a URDF file to a spec. MuJoCo parses the links and joints, once the defaults that it lacks are spelled out."""

import collections
import shlex
import warnings
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element
from xml.parsers import expat

import mujoco
import numpy as np

from unilab.common.mjmodel import texts
from unilab.env.scene import stored_model
from unilab.errors import ConfigError, one_line
from unilab.robots.editing import compile_with_names
from unilab.robots.urdf import joints, links
from unilab.robots.urdf.attributes import check_numbers, child, read_pose, write_pose
from unilab.robots.urdf.meshes import MeshError, MeshFinder, read_mesh

_POSES = 40  # in which links are tried for overlap
_MARK = "unilab_urdf"
"""A text in each model whose URDF was read by the specification, and not by MuJoCo's defaults."""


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
    """Unless `complete`, it has fixed links fused, no visuals, and no actuators."""
    _refuse_xacro(root, path)
    joints.check_joints(root, path)
    root[:] = [x for x in root if x.tag in ("link", "joint", "material", "mujoco")]
    compiler = child(child(root, "mujoco"), "compiler")
    if complete:
        compiler.attrib |= {"fusestatic": "false", "discardvisual": "false", "balanceinertia": "true"}
        joints.float_from_the_world(root, path)
    elif compiler.get("discardvisual") != "false":
        for link in root.findall("link"):
            link[:] = [x for x in link if x.tag != "visual"]
    compiler.attrib = {"boundmass": str(links.LEAST_MASS), "boundinertia": str(links.LEAST_MOMENT)} | compiler.attrib
    by_specification = not _was_trained_on_mujocos_defaults(root, complete)
    if by_specification:
        _spell_out(root, path, weighs_colliders=compiler.get("inertiafromgeom") in ("true", "auto"))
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
    if by_specification:
        spec.add_text(name=_MARK, data="1")
        links.repair_inertias(spec, path)
    if by_specification and complete:
        joints.record_speed_limits(spec, root, path)
    if complete:
        spec.option.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST
        joints.add_motors(spec, root)
        _hide_colliders(spec)
        _exclude_overlaps(spec)
    return spec


def _spell_out(root: Element, path: Path, weighs_colliders: bool) -> None:
    for part in (*root.findall("link"), *root.findall("joint")):
        check_numbers(part, owner := f"In {path}, {part.get('name')}")
        for origin in part.findall(".//origin[@quat_xyzw]"):
            write_pose(origin, read_pose(origin, owner))
    joints.spell_out_ranges(root, path)
    links.spell_out_colours(root)
    if not weighs_colliders:
        links.spell_out_masses(root, path)


def _was_trained_on_mujocos_defaults(root: Element, complete: bool) -> bool:
    """Whether a stored run of this robot is being rebuilt, whose policy knows the masses and limits of those."""
    if (model := stored_model()) is None:
        return False
    kept = root.findall("joint") if complete else joints.moving_joints(root).values()
    names = [x.get("link", "") for joint in kept for x in joint.findall("child")]
    bodies = [model.body(body).name for body in range(model.nbody)]  # perhaps with a prefix
    is_marked = any(x.endswith(_MARK) for x in texts(model, ""))
    return not is_marked and all(any(x.endswith(name) for x in bodies) for name in names)


def _refuse_xacro(root: Element, path: Path) -> None:
    values = (
        text for part in (*root.findall("link"), *root.findall("joint")) for x in part.iter() for text in x.items()
    )
    if any(x.tag.startswith("xacro:") for x in root.iter()) or any("${" in x or "$(" in x for _, x in values):
        name = path.name.removesuffix(".xacro").removesuffix(".urdf")
        expanded = path.with_name(f"{name}.expanded.urdf" if path.suffix == ".urdf" else f"{name}.urdf")
        command = f"uvx xacro {shlex.quote(str(path))} -o {shlex.quote(str(expanded))}"
        raise ConfigError(f"{path} is a xacro file. Expand it, and name the result: {command}")


def _take_meshes(root: Element, path: Path, meshdir: str) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Read each mesh, and give it a plain file name of its own in `root`. Visuals with none to read are dropped."""
    names: dict[Path, str] = {}
    meshes, missing = {}, {}
    finder = MeshFinder(path, meshdir, [x.get("filename", "") for x in root.findall("link/*/geometry/mesh")])
    for link in root.findall("link"):
        for part in [*link.findall("collision"), *link.findall("visual")]:
            for mesh in part.findall("geometry/mesh"):
                filename = mesh.get("filename", "")
                try:
                    file = finder.find(filename)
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
