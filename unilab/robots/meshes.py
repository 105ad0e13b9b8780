"""Finds and reads the mesh files that a URDF names."""

import os
import warnings
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

import numpy as np

MAX_BYTES = 200 * 2**20


class MeshError(Exception):
    """Its text goes on from the mesh's name."""


def find_mesh(filename: str, urdf: Path, meshdir: str) -> Path:
    places = list(dict.fromkeys(_places(filename.replace("\\", "/"), urdf.parent.resolve(), meshdir)))
    for place in places:
        if place.is_file():
            return place
    way_out = ", or add the package's folder to ROS_PACKAGE_PATH" if filename.startswith("package://") else ""
    raise MeshError(f"was not found. Looked for {', '.join(map(str, places))}. Put it in one of these{way_out}")


def _places(filename: str, folder: Path, meshdir: str) -> list[Path]:
    scheme, _, rest = filename.rpartition("://")
    path = PurePosixPath(unquote(rest) if scheme else rest)
    if scheme in ("package", "model") and len(path.parts) > 1:
        package, inner, above = path.parts[0], Path(*path.parts[1:]), [folder, *folder.parents]
        listed = [Path(x) for x in os.getenv("ROS_PACKAGE_PATH", "").split(os.pathsep) if x]
        installed = [Path(x, "share") for x in os.getenv("AMENT_PREFIX_PATH", "").split(os.pathsep) if x]
        roots = [x for x in (*above, *listed) if x.name == package]
        roots += [x / package for x in (*above[:3], *listed, *installed)]
        places = [root / inner for root in (*roots, *above[:2])]  # the last two, for a package that was renamed
    else:
        places = [folder / meshdir / path, folder / path, folder.parent / path]
    return [*places, folder / meshdir / path.name]


def read_mesh(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Vertices in metres, and triangles."""
    import trimesh

    if path.stat().st_size > MAX_BYTES:
        raise MeshError(f"is larger than {MAX_BYTES // 2**20} MiB. Simplify it")
    try:
        with warnings.catch_warnings(action="ignore"):
            scene = trimesh.load_scene(path, skip_materials=True)
            units = next((part.units for part in scene.geometry.values() if part.units), None)
            parts = [part for part in scene.dump() if isinstance(part, trimesh.Trimesh)]
            vertices, faces = trimesh.util.append_faces([x.vertices for x in parts], [x.faces for x in parts])
            scale = trimesh.units.unit_conversion(units, "meters") if units else 1.0
    except Exception as error:  # each format's reader has its own
        raise MeshError(f"cannot be read ({error}). Save it again as STL, OBJ or DAE") from None
    if len(vertices) < 4 or not len(faces):
        raise MeshError("has no triangles. Save it again as STL, OBJ or DAE")
    return vertices * scale, faces
