"""A policy as one ONNX file that says how to use it. docs/export.md gives the format."""

import contextlib
import json
import logging
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
import torch

from unilab.env.torch_env import TorchEnv
from unilab.errors import ConfigError
from unilab.files import replacing
from unilab.learning.action_map import describe_actions
from unilab.learning.policy import load
from unilab.learning.run import observation_shapes, task_settings

EXPORT_VERSION = 1


class _Positional(torch.nn.Module):
    """An actor as a function of each observation group and then any memory, to the action and the new memory."""

    def __init__(self, actor: Any, groups: list[str]) -> None:
        super().__init__()
        self.actor, self.groups, self.memory = actor, groups, actor.memory_sizes

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        action, memory = self.actor(dict(zip(self.groups, inputs, strict=False)), inputs[len(self.groups) :])
        return action, *memory


def export(run: str | os.PathLike[str], path: Path) -> dict[str, Any]:
    """Write the policy of a run or a checkpoint to `path`, and return the file's metadata."""
    env, policy = load(run, num_envs=2, backend="cpu")
    with env:
        shapes = observation_shapes(env)
        actor = _Positional(policy._actor.actor, list(shapes)).eval()
        metadata = _metadata(env) | {"iteration": policy.iteration}
    inputs = {"obs" if group == "policy" else group: shape for group, shape in shapes.items()}
    inputs |= {f"{name}_in": [width] for name, width in actor.memory.items()}
    batch = torch.export.Dim("batch")
    with _quietly():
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
    return metadata


def _metadata(env: TorchEnv) -> dict[str, Any]:
    layout = {}
    for group in observation_shapes(env):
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
        "task_settings": task_settings(env.task),
        **describe_actions(env),
    }


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter remarks on its own internals, and on packages that we do not use."""
    log = logging.getLogger("torch.onnx")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        log.setLevel(level)
