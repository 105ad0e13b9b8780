"""`unilab.export`: a policy as one ONNX file that says how to use it. docs/export.md gives the format."""

import contextlib
import io
import json
import os
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import torch

from unilab.common.files import output_path, replacing
from unilab.common.quiet import quiet_log
from unilab.common.tracebacks import users_line
from unilab.config.task_settings import plain_settings
from unilab.config.validation import plain
from unilab.env.task import Task
from unilab.env.torch_env import TorchEnv, stepper_of
from unilab.errors import ConfigError
from unilab.learning.action_metadata import PER_ACTION, describe_actions
from unilab.learning.networks.models import Actor
from unilab.learning.policy import load_parts
from unilab.learning.runs.checkpoint import RunPath, open_checkpoint

EXPORT_VERSION = 1
_OF_A_TERM = ("name", "start", "size", "formula", "units", "scale", "frame", "joints")


class _Positional(torch.nn.Module):
    """An actor as a function of each observation group and then any memory, to the action and the new memory."""

    def __init__(self, actor: Actor, groups: list[str]) -> None:
        super().__init__()
        self.actor, self.groups, self.memory = actor, groups, actor.memory_sizes

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        action, memory = self.actor(dict(zip(self.groups, inputs, strict=False)), inputs[len(self.groups) :])
        return action, *memory


class _Alone(torch.nn.Module):
    def __init__(self, actor: Actor, agent: str) -> None:
        super().__init__()
        self.actor, self.agent = actor, agent

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.actor.alone(self.agent, inputs[0])


def export(
    run: RunPath, out: str | os.PathLike[str] | None = None, *, task: str | type[Task] | Task | None = None
) -> Path:
    """Write the policy of a run or a checkpoint, by default to policy.onnx in its folder. `task` is as for `load`.

    For a task with agents, each also gets a file of its own beside that one, such as policy.front.onnx.
    """
    return write_onnx(run, out, task)[0]


def write_onnx(
    run: RunPath, out: str | os.PathLike[str] | None, task: str | type[Task] | Task | None
) -> tuple[Path, dict[str, Any]]:
    """Returns the file's path and its metadata."""
    path = output_path("out", os.fspath(out), ".onnx") if out else None
    checkpoint = open_checkpoint(run)
    env, network = load_parts(checkpoint, None, task, {"num_envs": 2, "backend": "cpu"})
    with env:
        folder = Path(run).expanduser()
        path = path or output_path("out", str((folder if folder.is_dir() else folder.parent) / "policy.onnx"), ".onnx")
        shapes = {group: env.layout.shapes[group] for group in network.groups}
        actor = _Positional(network, list(shapes)).eval()
        metadata = _metadata(env, network.groups) | {"iteration": checkpoint.iteration}
    inputs = {_input_name(group): shape for group, shape in shapes.items()}
    inputs |= {f"{name}_in": (width,) for name, width in actor.memory.items()}
    if len(inputs.keys() - {"actions"}) < len(shapes) + len(actor.memory):
        raise ConfigError(
            f"One of the groups {list(shapes)} has the name of another input, or of the output. Rename it."
        )
    files = {path: (_traced(actor, inputs, list(actor.memory)), metadata)}
    for agent in env.layout.agents:
        alone = _traced(_Alone(network, agent).eval(), {"obs": shapes[agent]}, [])
        files[agent_path(path, agent)] = alone, _agent_metadata(metadata, agent)
    for target, contents in files.items():
        _write(target, *contents)
    return path, metadata


def agent_path(path: Path, agent: str) -> Path:
    return path.with_name(f"{path.stem}.{agent}{path.suffix}")


def _write(path: Path, model: onnx.ModelProto, metadata: dict[str, Any]) -> None:
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    try:
        with replacing(path) as unfinished:
            unfinished.write_bytes(model.SerializeToString())
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error}. Choose another with out=FILE.") from None


def _traced(actor: torch.nn.Module, inputs: dict[str, tuple[int, ...]], memory: list[str]) -> onnx.ModelProto:
    batch = torch.export.Dim("batch")
    try:
        # It remarks on its own internals, and prints what it had traced when it fails.
        with quiet_log("torch"), warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            program = torch.onnx.export(
                actor,
                tuple(torch.zeros(2, *shape) for shape in inputs.values()),  # a batch of 1 would be taken as fixed
                input_names=list(inputs),
                output_names=["actions", *(f"{name}_out" for name in memory)],
                dynamic_shapes=(tuple({0: batch} for _ in inputs),),
                opset_version=18,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = error.__cause__ or error
        raise ConfigError(
            f"The actor cannot be exported{users_line(cause)}: {str(cause).splitlines()[0][:200]}. In its forward, use "
            "torch.where in place of a branch on a tensor's value, and only operations that ONNX has."
        ) from error
    assert program is not None
    return program.model_proto


def _input_name(group: str) -> str:
    return "obs" if group == "policy" else group


def _metadata(env: TorchEnv, groups: list[str]) -> dict[str, Any]:
    own, changed = _from_the_task(env)
    meanings = own.pop("observations", {})
    layout: dict[str, list[dict[str, Any]]] = {}
    for group in groups:
        terms = layout[_input_name(group)] = []
        for name, place in env.layout.observations[group].items():
            meaning = {"scale": 1.0, **meanings[name]} if name in meanings and (group, name) not in changed else {}
            terms.append(
                dict.fromkeys(_OF_A_TERM if meanings else ())
                | meaning
                | {"name": name, "start": place.start, "size": place.stop - place.start}
            )
    return {
        "format_version": EXPORT_VERSION,
        "control_period": env.dt,
        "sim_dt": env.cfg.sim_dt,
        "observations": layout,
        "obs_history": env.layout.history[groups[0] if env.layout.agents else "policy"],
        "history": {_input_name(group): env.layout.history[group] for group in groups},
        "action_delay": env.cfg.action_delay,
        "task_settings": plain_settings(env.task),
        "task": own,
        **describe_actions(env),
        # A few steps of a motion may well hold one pose.
        **(dict.fromkeys(("action_scale", "default_pose", "action_clip")) if "moving_targets" in own else {}),
        **({"agents": {name: list(x) for name, x in env.layout.agents.items()}} if env.layout.agents else {}),
    }


def _agent_metadata(team: dict[str, Any], agent: str) -> dict[str, Any]:
    """As for a single agent, with the lists that are in action order cut down to its own columns."""
    columns, history = team["agents"][agent], team["history"][agent]
    own: dict[str, Any] = {key: [team[key][x] for x in columns] for key in PER_ACTION if team[key] is not None}
    own |= {"observations": {"obs": team["observations"][agent]}, "obs_history": history, "history": {"obs": history}}
    return team | own | {"agent": agent}


def _from_the_task(env: TorchEnv) -> tuple[dict[str, Any], set[tuple[str, str]]]:
    """Its own metadata, and the groups and terms of which that is untrue, because a subclass has changed them."""
    describer: Any = next(cls for cls in type(env.task).__mro__ if "export_metadata" in vars(cls))
    is_inherited = describer is not type(env.task) and describer is not Task
    try:
        own = dict(plain(env.task.export_metadata(env.sim), "the task's export_metadata()"))
        return own, _observed_differently(env, describer) if is_inherited and issubclass(describer, Task) else set()
    except (AttributeError, LookupError, ConfigError):
        if not is_inherited:
            raise
        return {}, set()  # the subclass has replaced what its base describes


@torch.no_grad()
def _observed_differently(env: TorchEnv, describer: type[Task]) -> set[tuple[str, str]]:
    context, generator = stepper_of(env).context, torch.Generator().manual_seed(0)
    for _ in range(3):  # so that no term is still at rest
        env.step(env.action_limit * torch.randn(env.num_envs, env.num_actions, generator=generator) / 4)
    actual, theirs = (context.call("observe", x) for x in (env.task.observe, partial(describer.observe, env.task)))
    return {
        (group, name)
        for group, terms in actual.items()
        for name, values in terms.items()
        if name not in theirs.get(group, ()) or not values.equal(theirs[group][name])
    }
