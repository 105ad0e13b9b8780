"""Backends by name, and the choice of one for this machine. An engine is imported only when it is used."""

from __future__ import annotations

import logging
from collections.abc import Callable
from importlib.metadata import entry_points
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from unilab.errors import ConfigError, suggest

if TYPE_CHECKING:
    import mujoco
    import torch

    from unilab.backends.base import Backend

log = logging.getLogger(__name__)

_BUILT_IN = {
    "mjwarp": "unilab.backends.mjwarp.backend:MjwarpBackend",
    "mujoco": "unilab.backends.mujoco.backend:MujocoBackend",
    "cpu": "unilab.backends.mujoco.backend:MujocoBackend",
}
_registered: dict[str, Callable[..., Backend]] = {}


def register_backend(name: str, factory: Callable[..., Backend]) -> None:
    """Make `backend=name` build `factory(model, num_envs, device, **options)`.

    `options` are those of `env_backend_kwargs`; a factory ignores the ones that it has no use for. An installed
    package does the same with an entry point in the group `unilab.backends`.
    """
    if name == "auto" or name in _BUILT_IN:
        raise ConfigError(f"The backend name {name!r} belongs to unilab. Choose another.")
    _registered[name] = factory


def backend_names() -> list[str]:
    return list(dict.fromkeys([*_BUILT_IN, *_registered, *entry_points(group="unilab.backends").names]))


def check_backend_name(name: str) -> None:
    if name not in ("auto", *_BUILT_IN) and name not in (known := backend_names()):
        raise ConfigError(f"Unknown backend {name!r}. {suggest(name, ['auto', *known])}")


def backend_class(name: str) -> Callable[..., Backend]:
    """The backend's class, or the factory that was registered for it."""
    if name in _BUILT_IN:
        return resolve_name(_BUILT_IN[name])
    return _registered.get(name) or entry_points(group="unilab.backends")[name].load()


def create_backend(name: str, model: mujoco.MjModel, num_envs: int, device: torch.device, **options: Any) -> Backend:
    return backend_class(name)(model, num_envs, device, **options)


def choose_backend(name: str, device_name: str | None) -> tuple[str, torch.device]:
    """The backend and the device of actions and outputs. What was asked for outright is met or refused."""
    import torch

    check_backend_name(name)
    device = None if device_name is None else _usable_device(device_name)
    host = torch.device("cpu")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name == "auto":
        name, device, reason = automatic_choice(device)
        log.info("backend=auto chose backend=%s and env.device=%s, because %s.", name, device, reason)
    elif name == "mjwarp":
        device = device or torch.device("cuda")
        if obstacle := _warp_obstacle(device):
            slowly = " To run it slowly on the CPU, set env.device=cpu." if find_spec("mujoco_warp") else ""
            raise ConfigError(f"backend=mjwarp cannot run: {obstacle}. Use backend=mujoco or backend=cpu.{slowly}")
    elif name == "cpu" and device not in (None, host):
        raise ConfigError(f"backend=cpu keeps its outputs on the host, not on device={device}. Use backend=mujoco.")
    device = device or (accelerator if name == "mujoco" else None) or host
    return name, torch.empty(0, device=device).device  # "cuda" becomes "cuda:0", as on the tensors that it will hold


def automatic_choice(device: torch.device | None) -> tuple[str, torch.device, str]:
    """What `auto` stands for on this machine, and why."""
    import torch

    device = device or torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    if obstacle := _warp_obstacle(device) if device.type == "cuda" else "there is no NVIDIA GPU to use":
        return "cpu" if device.type == "cpu" else "mujoco", device, obstacle
    return "mjwarp", device, "Warp can use the NVIDIA GPU"


def _usable_device(name: str) -> torch.device:
    import torch

    try:
        device = torch.device(name)
    except RuntimeError:
        raise ConfigError(f"Unknown device {name!r}. Use cpu, cuda, cuda:N or mps.") from None
    if device.type == "cpu":
        return torch.device("cpu")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if accelerator and accelerator.type == device.type else 0
    if (device.index or 0) >= count:
        raise ConfigError(
            f"device={name} is not available: torch {torch.__version__} finds {count} {device.type.upper()} devices. "
            "Check the GPU and its driver, or run on the CPU with backend=cpu."
        )
    return device


def _warp_obstacle(device: torch.device) -> str | None:
    """Why MuJoCo Warp cannot run on `device`, or None if it can."""
    import torch

    if not (find_spec("warp") and find_spec("mujoco_warp")):
        return "warp-lang and mujoco-warp are not installed (the ROCm profile leaves them out: Warp needs NVIDIA)"
    if device.type not in ("cpu", "cuda"):
        return f"Warp does not support {device.type} devices"
    if device.type == "cuda" and torch.version.hip:
        return "this is a ROCm build of torch, and Warp needs an NVIDIA GPU"
    if device.type == "cuda" and not torch.cuda.is_available():
        return "torch finds no CUDA device"
    try:
        import mujoco_warp  # noqa: F401
        import warp
    except (ImportError, AttributeError, OSError) as error:  # as when it was made for another MuJoCo
        return f"mujoco-warp cannot be imported ({error}); `unilab doctor` says more"

    warp.config.log_level = max(warp.config.log_level, warp.LOG_WARNING)  # its banner would go to standard output
    if device.type == "cuda" and not warp.is_cuda_available():
        return "Warp finds no CUDA driver that is new enough (it needs R580 or later)"
    return None
