"""Torch-first training environments over MuJoCo Warp."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from unilab import gymnasium, testing
    from unilab.backends.base import Backend, Capabilities
    from unilab.backends.registry import register_backend
    from unilab.env.config import EnvCfg, Randomize, env_backend_kwargs
    from unilab.env.sim import Sim
    from unilab.env.task import Task
    from unilab.env.torch_env import TorchEnv
    from unilab.errors import CapacityError, ConfigError, DivergenceError, NonFiniteError, UnilabError
    from unilab.learning.policy import load
    from unilab.tasks.registry import make, register_task

__version__ = "0.1.0"

__all__ = [
    "Backend",
    "Capabilities",
    "CapacityError",
    "ConfigError",
    "DivergenceError",
    "EnvCfg",
    "NonFiniteError",
    "Randomize",
    "Sim",
    "Task",
    "TorchEnv",
    "UnilabError",
    "env_backend_kwargs",
    "gymnasium",
    "load",
    "make",
    "register_backend",
    "register_task",
    "testing",
]

# Names load on first use, so that the command line can reject a typo without waiting for torch.
_EXPORTS = {
    "backends.base": ("Backend", "Capabilities"),
    "backends.registry": ("register_backend",),
    "env.config": ("EnvCfg", "Randomize", "env_backend_kwargs"),
    "env.sim": ("Sim",),
    "env.task": ("Task",),
    "env.torch_env": ("TorchEnv",),
    "errors": ("CapacityError", "ConfigError", "DivergenceError", "NonFiniteError", "UnilabError"),
    "learning.policy": ("load",),
    "tasks.registry": ("make", "register_task"),
}


def __getattr__(name: str) -> Any:
    if name in ("gymnasium", "testing"):
        return import_module(f"unilab.{name}")
    for module, names in _EXPORTS.items():
        if name in names:
            return getattr(import_module(f"unilab.{module}"), name)
    raise AttributeError(f"module 'unilab' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
