"""Pins what users may rely on. To record an addition: python tests/test_public_surface.py"""

import dataclasses
import inspect
import re
import typing
from importlib import import_module
from pathlib import Path

import unilab
from unilab.backends.base import FIELDS, WRITABLE_FIELDS
from unilab.cli import commands, compare, diagnose, main
from unilab.config import training as config
from unilab.config.configurable import Configurable, as_dataclass
from unilab.config.learner_settings import find_learner, shipped_learners
from unilab.config.presets import Presets
from unilab.config.task_registry import find_task
from unilab.env.layout import Layout
from unilab.env.sim import Actuator, Camera, Frame, Joint
from unilab.env.torch_env import StepResult
from unilab.learning.policy import Policy
from unilab.learning.train import Progress, Run
from unilab.robots.assembly import AddedRobot
from unilab.robots.frames import Frames
from unilab.robots.joints import Joints

RECORD = Path(__file__).with_name("public_surface.txt")
MANUAL = "\n".join(x.read_text() for x in [*RECORD.parents[1].glob("docs/*.md"), RECORD.parents[1] / "README.md"])
SHOWN = set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`[^`]+`", MANUAL, re.S))))
OF_TASKS = {
    "velocity": ("command", "command_ranges", "walker", "contacts", "steer", "mirror_state"),
    "tracking": ("performer", "contacts", "frame"),
}
"""The attributes that the manual gives a subclass."""
MODULES = (
    "unilab",
    "unilab.gymnasium",
    "unilab.pettingzoo",
    "unilab.motions",
    "unilab.rsl_rl",
    "unilab.testing",
    "unilab.tasks.parts",
    "unilab.learning.parts",
    "unilab.learning.extensions",
    "unilab.robots",
    "unilab.robots.rotations",
)
RETURNED = (
    unilab.Sim,
    StepResult,
    Policy,
    Joint,
    Frame,
    Actuator,
    Camera,
    Layout,
    Run,
    Progress,
    Joints,
    Frames,
    AddedRobot,
)
SETTINGS = {
    "train": config.TrainCfg,
    "eval": commands.EvalCfg,
    "play": commands.PlayCfg,
    "export": commands.ExportCfg,
    "compare": compare.CompareCfg,
    "bench": diagnose.BenchCfg,
    "tune": diagnose.TuneCfg,
    "replay": diagnose.ReplayCfg,
    **{f"algo={name}": find_learner(name).cls for name in shipped_learners()},
}


def parameters(name, function):
    """A line each, so that a new optional one leaves the others as they are."""
    yield f"{name}()"
    given = [x for x in inspect.signature(function).parameters.values() if x.name != "self"]
    for index, x in enumerate(given):
        place = f"{index}: " * (x.kind is x.POSITIONAL_OR_KEYWORD)
        yield f"{name}({place}{x.replace(annotation=x.empty)})"


def members(name, cls):
    """Those that the manual names, or that its API reference shows with a docstring."""
    if issubclass(cls, Configurable):
        as_dataclass(cls)  # which otherwise waits for its first use
    bases = [base.__name__ for base in cls.__mro__[1:] if base.__name__ in SHOWN or issubclass(base, Exception)]
    yield f"class {name}"
    yield from (f"{name} is a {base}" for base in bases if base != "object")
    for index, field in enumerate(getattr(cls, "_fields", ())):
        yield f"{name}[{index}] is .{field}"
    for field in dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ():
        yield f"{name}.{field.name}" + f" = {field.default!r}" * (field.default is not dataclasses.MISSING)
    hidden = [base for base in cls.__mro__[1:] if base.__module__.startswith("unilab") and base.__name__ not in SHOWN]
    for key, value in {key: x for owner in [*reversed(hidden), cls] for key, x in vars(owner).items()}.items():
        special = key == "__call__" or (key == "__init__" and cls not in RETURNED and not dataclasses.is_dataclass(cls))
        if special or (not key.startswith("_") and (key in SHOWN or value.__doc__)):
            if isinstance(value, property):
                yield f"{name}.{key}"
            elif inspect.isfunction(value):
                yield from parameters(f"{name}.{key}", value)


def surface():
    for module in map(import_module, MODULES):
        for key in module.__all__:
            value, name = getattr(module, key), f"{module.__name__}.{key}"
            if inspect.isclass(value) and not typing.get_origin(value):
                yield from members(name, value) if value not in RETURNED else ()
            else:
                yield from parameters(name, value) if inspect.isfunction(value) else [name]
    for cls in RETURNED:
        yield from members(cls.__name__, cls)
    with unilab.make("cartpole", num_envs=1, backend="cpu") as env:
        for name, value in {"env": env, "sim": env.sim, "backend": env.backend}.items():
            yield from (f"{name}.{key}" for key in vars(value) if key in SHOWN and not key.startswith("_"))
        yield from (f"info[{key!r}]" for key in env.step(env.sim.action.clone()).info)
    for name, keys in OF_TASKS.items():
        with unilab.make(name, num_envs=1, backend="cpu") as env:
            yield from (f"{name} has {key}" for key in keys if key in SHOWN and hasattr(env.task, key))
    yield from (f"sim.{field}" + " (writable)" * (field in WRITABLE_FIELDS) for field in FIELDS)
    for name in Presets().names("task"):
        yield f"task={name} is {Presets().task_class(name)}"
        cls = find_task(name).task_class
        yield from (f"{cls.__name__} takes {x.name}" for x in dataclasses.fields(cls))
    for command, cls in SETTINGS.items():
        yield from (f"{command} takes {field.name}" for field in dataclasses.fields(cls))
    yield from (f"algo={name} takes name" for name in shipped_learners())
    for command, parser in main.parsers()[1].items():
        yield from (f"unilab {command} {flag}" for x in parser._actions for flag in x.option_strings or [x.dest])


def test_nothing_public_is_lost_or_added_by_accident():
    recorded, now = set(RECORD.read_text().splitlines()), set(surface())
    assert not recorded - now, "Programs written for a release rely on these. Put them back."
    assert not now - recorded, f"Make {sorted(now - recorded)} private, or record them: python {__file__}"


if __name__ == "__main__":
    recorded = RECORD.read_text().splitlines() if RECORD.exists() else []
    RECORD.write_text("".join(f"{line}\n" for line in sorted({*recorded, *surface()})))
