"""Pins what users may rely on. To record an addition: python tests/test_public_surface.py"""

import dataclasses
import inspect
from importlib import import_module
from pathlib import Path

import unilab
from unilab.backends.base import FIELDS, WRITABLE_FIELDS
from unilab.cli import commands, diagnose, main
from unilab.env.sim import Actuator, Camera, Frame, Joint
from unilab.env.torch_env import StepResult
from unilab.learning import config
from unilab.learning.policy import Policy
from unilab.tasks.registry import find_task, presets, read_preset

RECORD = Path(__file__).with_name("public_surface.txt")
MODULES = ("unilab", "unilab.gymnasium", "unilab.testing", "unilab.tasks.parts")
RETURNED = (unilab.Sim, StepResult, Policy, Joint, Frame, Actuator, Camera)
SETTINGS = {
    "train": config.TrainCfg,
    "eval": commands._EvalCfg,
    "play": commands._PlayCfg,
    "export": commands._ExportCfg,
    "bench": diagnose._BenchCfg,
    "tune": diagnose._TuneCfg,
    "replay": diagnose._ReplayCfg,
    **{f"algo={name}": cls for name, cls in config._ALGOS.items()},
}


def parameters(name, function):
    """A line each, so that a new optional one leaves the others as they are."""
    yield f"{name}()"
    given = [x for x in inspect.signature(function).parameters.values() if x.name != "self"]
    for index, x in enumerate(given):
        place = f"{index}: " * (x.kind is x.POSITIONAL_OR_KEYWORD)
        yield f"{name}({place}{x.replace(annotation=x.empty)})"


def members(name, cls):
    yield f"class {name}({', '.join(base.__name__ for base in cls.__bases__ if base.__name__ != 'Checked')})"
    for index, field in enumerate(getattr(cls, "_fields", ())):
        yield f"{name}[{index}] is .{field}"
    for field in dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ():
        yield f"{name}.{field.name}" + f" = {field.default!r}" * (field.default is not dataclasses.MISSING)
    for key, value in vars(cls).items():
        special = key == "__call__" or (key == "__init__" and cls not in RETURNED and not dataclasses.is_dataclass(cls))
        if inspect.isfunction(value) and (special or not key.startswith("_")):
            yield from parameters(f"{name}.{key}", value)


def surface():
    for module in map(import_module, MODULES):
        for key in module.__all__:
            value, name = getattr(module, key), f"{module.__name__}.{key}"
            if not inspect.ismodule(value) and value not in RETURNED:
                yield from members(name, value) if inspect.isclass(value) else parameters(name, value)
    for cls in RETURNED:
        yield from members(cls.__name__, cls)
    with unilab.make("cartpole", num_envs=1, backend="cpu") as env:
        for name, value in {"env": env, "sim": env.sim, "backend": env.backend}.items():
            yield from (f"{name}.{key}" for key in vars(value) if not key.startswith("_"))
        yield from (f"info[{key!r}]" for key in env.step(env.sim.action.clone()).info)
    yield from (f"sim.{field}" + " (writable)" * (field in WRITABLE_FIELDS) for field in FIELDS)
    for name in presets():
        yield f"task={name} is {read_preset(name)['task_class']}"
        yield from (f"{find_task(name).__name__} takes {x.name}" for x in dataclasses.fields(find_task(name)))
    for command, cls in SETTINGS.items():
        yield from (f"{command} takes {field.name}" for field in dataclasses.fields(cls))
    for command, parser in main._parsers()[1].items():
        yield from (f"unilab {command} {flag}" for x in parser._actions for flag in x.option_strings or [x.dest])


def test_nothing_public_is_lost_or_added_by_accident():
    recorded, now = set(RECORD.read_text().splitlines()), set(surface())
    assert not recorded - now, "Programs written for a release rely on these. Put them back."
    assert not now - recorded, f"Make these private, or record them: python {__file__}"


if __name__ == "__main__":
    recorded = RECORD.read_text().splitlines() if RECORD.exists() else []
    RECORD.write_text("".join(f"{line}\n" for line in sorted({*recorded, *surface()})))
