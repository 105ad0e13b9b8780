"""Torch-first training environments over MuJoCo Warp."""

import os
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from unilab import gymnasium, motions, robots, testing
    from unilab.backends.base import Backend, Capabilities
    from unilab.backends.registry import register_backend
    from unilab.config.env import EnvCfg, Randomize, env_backend_kwargs
    from unilab.config.task_registry import register_task
    from unilab.deploy.export import export
    from unilab.deploy.identify import identify
    from unilab.deploy.record import record
    from unilab.deploy.robustness import robustness
    from unilab.env.layout import Layout
    from unilab.env.markers import Arrow, Ghost, Sphere
    from unilab.env.playlist import Playlist
    from unilab.env.sim import Actuator, Camera, Frame, Joint, Sim
    from unilab.env.symmetry import Mirror, Symmetry
    from unilab.env.task import Task
    from unilab.env.torch_env import StepResult, TorchEnv, make
    from unilab.errors import CapacityError, ConfigError, DivergenceError, NonFiniteError, TrainingError, UnilabError
    from unilab.learning.evaluate import evaluate
    from unilab.learning.extension import Extension
    from unilab.learning.learner import Learner
    from unilab.learning.policy import Policy, load
    from unilab.learning.train import Progress, Run, train

__version__ = "0.1.0"

# Importing MuJoCo then loads OSMesa's LLVM. Torch's Triton, which has its own, crashes the process if it comes second.
if os.getenv("MUJOCO_GL", "").lower() == "osmesa" and find_spec("triton") and "mujoco" not in sys.modules:
    import_module("triton")

__all__ = [
    "Actuator",
    "Arrow",
    "Backend",
    "Camera",
    "Capabilities",
    "CapacityError",
    "ConfigError",
    "DivergenceError",
    "EnvCfg",
    "Extension",
    "Frame",
    "Ghost",
    "Joint",
    "Layout",
    "Learner",
    "Mirror",
    "NonFiniteError",
    "Playlist",
    "Policy",
    "Progress",
    "Randomize",
    "Run",
    "Sim",
    "Sphere",
    "StepResult",
    "Symmetry",
    "Task",
    "TorchEnv",
    "TrainingError",
    "UnilabError",
    "env_backend_kwargs",
    "evaluate",
    "export",
    "gymnasium",
    "identify",
    "load",
    "make",
    "motions",
    "record",
    "register_backend",
    "register_task",
    "robots",
    "robustness",
    "testing",
    "train",
]

# Names load on first use, so that the command line can reject a typo without waiting for torch.
_EXPORTS = {
    "backends.base": ("Backend", "Capabilities"),
    "backends.registry": ("register_backend",),
    "config.env": ("EnvCfg", "Randomize", "env_backend_kwargs"),
    "env.markers": ("Arrow", "Ghost", "Sphere"),
    "env.layout": ("Layout",),
    "env.playlist": ("Playlist",),
    "env.sim": ("Actuator", "Camera", "Frame", "Joint", "Sim"),
    "env.symmetry": ("Mirror", "Symmetry"),
    "env.task": ("Task",),
    "env.torch_env": ("StepResult", "TorchEnv", "make"),
    "errors": ("CapacityError", "ConfigError", "DivergenceError", "NonFiniteError", "TrainingError", "UnilabError"),
    "learning.learner": ("Learner",),
    "learning.extension": ("Extension",),
    "learning.policy": ("Policy", "load"),
    "learning.evaluate": ("evaluate",),
    "deploy.export": ("export",),
    "deploy.identify": ("identify",),
    "deploy.record": ("record",),
    "deploy.robustness": ("robustness",),
    "learning.train": ("Progress", "Run", "train"),
    "config.task_registry": ("register_task",),
}


def __getattr__(name: str) -> Any:
    # pettingzoo and rsl_rl are extras, so not in __all__.
    if name in ("gymnasium", "motions", "pettingzoo", "robots", "rsl_rl", "testing"):
        return import_module(f"unilab.{name}")
    for module, names in _EXPORTS.items():
        if name in names:
            return getattr(import_module(f"unilab.{module}"), name)
    raise AttributeError(f"module 'unilab' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
