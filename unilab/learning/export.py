"""`unilab.export`: a policy as one ONNX file that says how to use it. docs/export.md gives the format."""

import json
import os
import warnings
from pathlib import Path
from typing import Any

import onnx
import torch

from unilab.common.files import output_path, replacing
from unilab.common.quiet import quiet_log
from unilab.config.task_settings import plain_settings
from unilab.env.layout import groups_seen_by
from unilab.env.task import Task
from unilab.env.torch_env import TorchEnv
from unilab.errors import ConfigError
from unilab.learning.action_metadata import describe_actions
from unilab.learning.networks.models import Actor
from unilab.learning.policy import load_parts
from unilab.learning.runs.checkpoint import RunPath

EXPORT_VERSION = 1


class _Positional(torch.nn.Module):
    """An actor as a function of each observation group and then any memory, to the action and the new memory."""

    def __init__(self, actor: Actor, groups: list[str]) -> None:
        super().__init__()
        self.actor, self.groups, self.memory = actor, groups, actor.memory_sizes

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        action, memory = self.actor(dict(zip(self.groups, inputs, strict=False)), inputs[len(self.groups) :])
        return action, *memory


def export(
    run: RunPath, out: str | os.PathLike[str] | None = None, *, task: str | type[Task] | Task | None = None
) -> Path:
    """Write the policy of a run or a checkpoint, by default to policy.onnx in its folder. `task` is as for `load`."""
    return write_onnx(run, out, task)[0]


def write_onnx(
    run: RunPath, out: str | os.PathLike[str] | None, task: str | type[Task] | Task | None
) -> tuple[Path, dict[str, Any]]:
    """Returns the file's path and its metadata."""
    path = output_path("out", os.fspath(out), ".onnx") if out else None
    env, network, iteration = load_parts(run, None, task, {"num_envs": 2, "backend": "cpu"})
    with env:
        folder = Path(run).expanduser()
        path = path or output_path("out", str((folder if folder.is_dir() else folder.parent) / "policy.onnx"), ".onnx")
        shapes = {group: env.layout.shapes[group] for group in groups_seen_by("actor", env.layout.shapes)}
        actor = _Positional(network, list(shapes)).eval()
        metadata = _metadata(env) | {"iteration": iteration}
    inputs = {"obs" if group == "policy" else group: shape for group, shape in shapes.items()}
    inputs |= {f"{name}_in": (width,) for name, width in actor.memory.items()}
    batch = torch.export.Dim("batch")
    with quiet_log("torch.onnx"), warnings.catch_warnings(action="ignore"):  # it remarks on its own internals
        program = torch.onnx.export(
            actor,
            tuple(torch.zeros(2, *shape) for shape in inputs.values()),  # a batch of 1 would be taken as fixed
            input_names=list(inputs),
            output_names=["actions", *(f"{name}_out" for name in actor.memory)],
            dynamic_shapes=(tuple({0: batch} for _ in inputs),),
            opset_version=18,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    try:
        with replacing(path) as partial:
            partial.write_bytes(model.SerializeToString())
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error}. Choose another with out=FILE.") from None
    return path, metadata


def _metadata(env: TorchEnv) -> dict[str, Any]:
    layout = {}
    for group in groups_seen_by("actor", env.layout.shapes):
        columns = env.layout.observations[group]
        terms = [{"name": name, "start": x.start, "size": x.stop - x.start} for name, x in columns.items()]
        layout["obs" if group == "policy" else group] = terms
    return {
        "format_version": EXPORT_VERSION,
        "control_period": env.dt,
        "sim_dt": env.cfg.sim_dt,
        "observations": layout,
        "obs_history": env.cfg.obs_history,
        "action_delay": env.cfg.action_delay,
        "task_settings": plain_settings(env.task),
        **describe_actions(env),
    }
