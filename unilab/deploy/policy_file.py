"""The network alone, as one ONNX file that says how to use it. docs/export.md gives the format."""

from pathlib import Path
from typing import Any

import onnx
import torch

from unilab.deploy import onnx_files
from unilab.deploy.policy_metadata import agent_metadata, input_name, policy_metadata
from unilab.env.torch_env import TorchEnv
from unilab.errors import ConfigError
from unilab.learning.networks.models import Actor


class _Positional(torch.nn.Module):
    """An actor as a function of each observation group and then any memory, to the action and the new memory."""

    def __init__(self, actor: Actor, groups: list[str]) -> None:
        super().__init__()
        self.actor, self.groups, self.memory = actor, groups, actor.memory_sizes

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        action, memory = self.actor.step(dict(zip(self.groups, inputs, strict=False)), inputs[len(self.groups) :])
        return action, *memory


class _Alone(torch.nn.Module):
    def __init__(self, actor: Actor, agent: str) -> None:
        super().__init__()
        self.actor, self.agent = actor, agent

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.actor.alone(self.agent, inputs[0])


def write_policy(path: Path, env: TorchEnv, network: Actor, metadata: dict[str, Any]) -> dict[str, Any]:
    shapes = {group: env.layout.shapes[group] for group in network.groups}
    actor, metadata = _Positional(network, list(shapes)), policy_metadata(env, network.groups) | metadata
    inputs = {input_name(group): shape for group, shape in shapes.items()}
    inputs |= {f"{name}_in": (width,) for name, width in actor.memory.items()}
    if len(inputs.keys() - {"actions"}) < len(shapes) + len(actor.memory):
        raise ConfigError(
            f"One of the groups {list(shapes)} has the name of another input, or of the output. Rename it."
        )
    files = {path: (_traced(actor, inputs, list(actor.memory)), metadata)}
    for agent in env.layout.agents:
        alone = _traced(_Alone(network, agent), {"obs": shapes[agent]}, [])
        files[agent_path(path, agent)] = alone, agent_metadata(metadata, agent)
    for target, contents in files.items():
        onnx_files.write(target, *contents)
    return metadata


def agent_path(path: Path, agent: str) -> Path:
    return path.with_name(f"{path.stem}.{agent}{path.suffix}")


def _traced(actor: torch.nn.Module, inputs: dict[str, tuple[int, ...]], memory: list[str]) -> onnx.ModelProto:
    examples = {name: torch.zeros(2, *shape) for name, shape in inputs.items()}  # a batch of 1 would be taken as fixed
    return onnx_files.traced(actor, examples, ["actions", *(f"{x}_out" for x in memory)], "actor", any_batch=True)
