"""Finds and reads a robot's model: an MJCF or URDF file, or one from MuJoCo Menagerie."""

from pathlib import Path

import mujoco

from unilab.errors import ConfigError, one_line, suggest
from unilab.robots import anatomy, editing, records
from unilab.robots.urdf.reading import parse_urdf, urdf_spec

_PACKED = (".mjz", ".zip")
_SHIPPED = Path(__file__).parents[1] / "tasks" / "models"


def load_robot(source: str) -> mujoco.MjSpec:
    """`source` is a path, `menagerie:NAME`, or `menagerie:NAME/ENTRY` for a model other than the robot's default.

    A URDF has its fixed links fused, and no actuators or speed limits. `unilab.robots.add_robot` adds those.
    """
    path = _find(source)
    root = None if path.suffix in _PACKED else parse_urdf(path)
    return _read_mjcf(path, source) if root is None else urdf_spec(root, path, complete=False)


def read_robot(source: str, floating: bool = False) -> mujoco.MjSpec:
    """As `load_robot`, but a URDF has all its links, motors and mimic joints, and if `floating`, a free joint."""
    path = _find(source)
    if (root := None if path.suffix in _PACKED else parse_urdf(path)) is None:
        spec = _with_hollow_decorations(_read_mjcf(path, source))
        if not records.fitted_joints(spec):  # which may have been a URDF
            return spec
    else:
        spec = urdf_spec(root, path, complete=True)
    model = editing.compile_with_names(spec)
    for base in anatomy.driven_roots(model) if floating else ():
        if not model.body_jntnum[base]:
            editing.add_free_joint(spec, model, base)
            break
    return spec


def absolute(source: str) -> str:
    """The same robot, from any folder."""
    return source if source.startswith(("menagerie:", "unilab:")) else str(Path(source).expanduser().resolve())


def _find(source: str) -> Path:
    if source.startswith("unilab:"):
        shipped = {f"unilab:{name}": _SHIPPED / f"{name}.xml" for name in ("arm", "quadruped")}
        if source not in shipped:
            raise ConfigError(f"No robot {source!r} ships with unilab. {suggest(source, sorted(shipped))}")
        return shipped[source]
    path = _menagerie_path(source.removeprefix("menagerie:")) if source.startswith("menagerie:") else Path(source)
    path = path.expanduser()
    if path.is_dir():
        models = sorted(x.name for x in path.iterdir() if x.suffix.lower() in (".xml", ".mjcf", ".urdf"))
        raise ConfigError(f"{source} is a folder. Name a model file in it. {suggest('', models)}")
    if not path.is_file():
        raise ConfigError(
            f"The model file {source} does not exist. Give its path from {Path.cwd()}, or in full, or menagerie:NAME."
        )
    return path


def _read_mjcf(path: Path, source: str) -> mujoco.MjSpec:
    try:
        if path.suffix in (".xml", *_PACKED):
            return mujoco.MjSpec.from_file(str(path.resolve()))
        as_xml = f"{path.resolve()}.xml"  # MuJoCo picks its reader by the suffix, and finds assets beside that path
        with mujoco.MjVfs() as vfs:
            vfs[as_xml] = path.read_bytes()
            return mujoco.MjSpec.from_file(as_xml, vfs=vfs)
    except ValueError as error:
        reason = "it is empty" if not path.stat().st_size else one_line(error)
        raise ConfigError(f"Cannot read {source} as MJCF: {reason}. Name a whole .xml file, saved as UTF-8.") from None


def _with_hollow_decorations(spec: mujoco.MjSpec) -> mujoco.MjSpec:
    """MuJoCo refuses a mesh with next to no volume, even one that is only there to be seen."""
    paired = {name for pair in spec.pairs for name in (pair.geomname1, pair.geomname2)}
    from_geoms = spec.compiler.inertiafromgeom == mujoco.mjtInertiaFromGeom.mjINERTIAFROMGEOM_TRUE
    physical = {
        geom.meshname
        for geom in spec.geoms
        if geom.contype
        or geom.conaffinity
        or geom.name in paired
        or geom.type != mujoco.mjtGeom.mjGEOM_MESH
        or ((from_geoms or not geom.parent.explicitinertial) and geom.density and geom.mass != 0)
    }
    for mesh in spec.meshes:
        if (mesh.name or Path(mesh.file).stem) not in physical:
            mesh.inertia = mujoco.mjtMeshInertia.mjMESH_INERTIA_SHELL
    return spec


def _menagerie_path(name: str) -> Path:
    import mujoco_menagerie as menagerie

    name, _, entry = name.partition("/")
    if name not in menagerie.names():
        raise ConfigError(f"MuJoCo Menagerie has no robot {name!r}. {suggest(name, menagerie.names())}")
    robot = menagerie.get(name)
    if entry and entry not in robot.entry_names:
        raise ConfigError(f"Menagerie's {name} has no model {entry!r}. {suggest(entry, robot.entry_names)}")
    try:
        return Path(robot.xml(entry or robot.default_model))
    except menagerie.MenagerieError as error:
        raise ConfigError(
            f"Cannot get {name} from MuJoCo Menagerie: {error}. It is downloaded on first use; "
            "offline, set MENAGERIE_ROOT to a folder that holds a copy."
        ) from None
