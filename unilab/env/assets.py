"""Assets: data of a scene that is too large for each checkpoint, such as a library of motions.

A model names each by its SHA-256. A run has it once, as assets/DIGEST, and a process for as long as a scene needs it.
"""

import hashlib
import re
import weakref
from pathlib import Path

import mujoco

from unilab.common.mjmodel import texts
from unilab.errors import ConfigError

FOLDER = "assets"
_PREFIX = "unilab_asset/"


class Asset:
    def __init__(self, data: bytes) -> None:
        self.data, self.digest = data, hashlib.sha256(data).hexdigest()


_alive: weakref.WeakValueDictionary[str, Asset] = weakref.WeakValueDictionary()


def set_asset(spec: mujoco.MjSpec, name: str, data: bytes | None) -> None:
    """For `build`. None removes it."""
    _name(spec, name, _keep(Asset(data), spec) if data else None)


def copy_asset(model: mujoco.MjModel, name: str, spec: mujoco.MjSpec) -> None:
    if asset := _alive.get(digest := texts(model, _PREFIX).get(name, "")):
        _keep(asset, spec)
    _name(spec, name, digest)


def read_asset(model: mujoco.MjModel, name: str) -> bytes:
    if asset := _alive.get(digest := texts(model, _PREFIX)[name]):
        return asset.data
    raise ConfigError(
        f"The run's {name} data is in {FOLDER}/{digest}, beside its checkpoints, and that file is missing or damaged. "
        f"Copy it from the run's folder, or give another task.{name}."
    )


def assets_of(model: mujoco.MjModel) -> list[Asset]:
    """Those that are at hand."""
    return [asset for digest in texts(model, _PREFIX).values() if (asset := _alive.get(digest))]


def load_assets(model: mujoco.MjModel, run: Path) -> None:
    """Have them at hand for as long as the model lives. One that cannot be had is reported when it is read."""
    for digest in (x for x in texts(model, _PREFIX).values() if re.fullmatch("[0-9a-f]{64}", x)):
        if asset := _alive.get(digest):
            _keep(asset, model)
        elif (path := run / FOLDER / digest).is_file():
            _keep(Asset(path.read_bytes()), model)


def _keep(asset: Asset, owner: object) -> str:
    weakref.finalize(owner, id, _alive.setdefault(asset.digest, asset))
    return asset.digest


def _name(spec: mujoco.MjSpec, name: str, digest: str | None) -> None:
    if old := spec.text(_PREFIX + name):
        spec.delete(old)
    if digest:
        spec.add_text(name=_PREFIX + name, data=digest)
