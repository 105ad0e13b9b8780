"""The built-in network: a CNN for each image, then an optional GRU or LSTM, then an MLP."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

Shapes = Mapping[str, Sequence[int]]
Memory = tuple[Tensor, ...]
"""Each (batch, size): h for a GRU, h and c for an LSTM, and nothing for a feed-forward network."""


class _EluFromExp2(torch.autograd.Function):
    """In place. On a CPU, torch's own ELU goes through `expm1`, which takes longer than the layers around it."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        torch.maximum(values, values.clamp(max=0).mul_(math.log2(math.e)).exp2_().sub_(1), out=values)
        ctx.mark_dirty(values)
        ctx.save_for_backward(values)
        return values

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return torch.ops.aten.elu_backward(gradient, 1, 1, 1, True, *ctx.saved_tensors)


class _Elu(nn.Module):
    def forward(self, values: Tensor) -> Tensor:
        return (
            _EluFromExp2.apply(values) if self.training and values.device.type == "cpu" else nn.functional.elu_(values)
        )


# In place, the backward pass needs no second exponential.
ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "elu": _Elu,
    "relu": partial(nn.ReLU, inplace=True),
    "tanh": nn.Tanh,
    "gelu": nn.GELU,
    "swish": nn.SiLU,
}


class Block(nn.Module):
    """A residual block that normalises its input and doubles its width. It starts as the identity."""

    def __init__(self, width: int, activation: str) -> None:
        super().__init__()
        self.norm, self.activation = nn.LayerNorm(width), ACTIVATIONS[activation]()
        self.wide, self.narrow = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        nn.init.zeros_(self.narrow.weight)
        nn.init.zeros_(self.narrow.bias)

    def forward(self, values: Tensor) -> Tensor:
        outputs: Tensor = values + self.narrow(self.activation(self.wide(self.norm(values))))
        return outputs


class FeedForward(nn.Module):
    """From a dict of observation groups, with these `shapes` after the batch, to (batch, outputs).

    Attributes:
        image_features: The width of each CNN's output. They follow the flat groups in the first layer's input.
    """

    def __init__(
        self,
        shapes: Shapes,
        outputs: int,
        hidden_dims: Sequence[int],
        cnn_channels: Sequence[int],
        activation: str,
        blocks: int = 0,
    ) -> None:
        """Residual `blocks` follow the hidden layers, at the last one's width."""
        super().__init__()
        self._flat = [group for group, shape in shapes.items() if len(shape) == 1]
        self._images = [group for group in shapes if group not in self._flat]
        cnns = [_cnn(shapes[group], cnn_channels, activation) for group in self._images]
        self.cnns = nn.ModuleList(cnn for cnn, _ in cnns)
        self.image_features = {group: width for group, (_, width) in zip(self._images, cnns, strict=True)}
        features = sum(shapes[group][0] for group in self._flat) + sum(self.image_features.values())
        widths = [self._add_memory(features), *hidden_dims, outputs]
        layers = [(nn.Linear(*ends), ACTIVATIONS[activation]()) for ends in itertools.pairwise(widths)]
        residual = [*(Block(widths[-2], activation) for _ in range(blocks)), nn.LayerNorm(widths[-2])] if blocks else []
        self.mlp = nn.Sequential(*itertools.chain(*layers[:-1]), *residual, layers[-1][0])

    def _add_memory(self, features: int) -> int:
        """Returns the width of the MLP's input."""
        return features

    def encode(self, obs: Mapping[str, Tensor]) -> Tensor:
        parts = [obs[group] for group in self._flat]
        parts += [cnn(obs[group]) for group, cnn in zip(self._images, self.cnns, strict=True)]
        return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]

    def forward(self, obs: Mapping[str, Tensor]) -> Tensor:
        outputs: Tensor = self.mlp(self.encode(obs))
        return outputs


class Recurrent(FeedForward):
    """
    Attributes:
        memory_sizes: The width of each part of its memory, by name.
    """

    def __init__(self, *args: Any, rnn: str, rnn_size: int, **options: Any) -> None:
        self.memory_sizes = dict.fromkeys("hc" if rnn == "lstm" else "h", rnn_size)
        super().__init__(*args, **options)

    def _add_memory(self, features: int) -> int:
        self.rnn = (nn.LSTMCell if "c" in self.memory_sizes else nn.GRUCell)(features, self.memory_sizes["h"])
        return self.memory_sizes["h"]

    def step(self, obs: Mapping[str, Tensor], memory: Memory) -> tuple[Tensor, Memory]:
        memory = self._remember(self.encode(obs), memory)
        return self.mlp(memory[0]), memory

    def unroll(self, obs: Mapping[str, Tensor], memory: Memory, continues: Tensor) -> Tensor:
        """The outputs for (steps * batch) observations. `continues`, (steps, batch), is 0 where an episode ends."""
        states = []
        for features, kept in zip(self.encode(obs).unflatten(0, continues.shape), continues[..., None], strict=True):
            memory = self._remember(features, memory)
            states.append(memory[0])
            memory = tuple(part * kept for part in memory)
        outputs: Tensor = self.mlp(torch.cat(states))
        return outputs

    def _remember(self, features: Tensor, memory: Memory) -> Memory:
        return tuple(self.rnn(features, memory)) if len(memory) == 2 else (self.rnn(features, memory[0]),)


def _cnn(shape: Sequence[int], channels: Sequence[int], activation: str) -> tuple[nn.Sequential, int]:
    """Layers that each halve the image, whatever its size, and the width of their flat output."""
    layers: list[nn.Module] = []
    height, width = shape[1:]
    for ends in itertools.pairwise([shape[0], *channels]):
        padding = int(height % 2 == 0 or height == 1), int(width % 2 == 0 or width == 1)
        layers += [nn.Conv2d(*ends, kernel_size=3, stride=2, padding=padding), ACTIVATIONS[activation]()]
        height, width = max(1, height // 2), max(1, width // 2)
    return nn.Sequential(*layers, nn.Flatten()), math.prod((channels[-1], height, width))
