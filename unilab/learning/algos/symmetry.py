"""Keeps PPO's networks exactly symmetric, so that what is learnt on one side is learnt on the other.

Hidden units come in pairs that swap under the mirror, which ties each weight to a partner. The weights start out tied,
and each gradient is averaged with its partner's. That equals training on the mirror image of every sample too, at no
cost, and the network stays a plain one.
"""

import itertools
import logging
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from unilab.env.symmetry import Columns, action_columns, group_columns
from unilab.env.torch_env import TorchEnv
from unilab.learning.networks.builtin import FeedForward, Recurrent
from unilab.learning.networks.models import Model

log = logging.getLogger(__name__)


class Ties:
    """For each entry of a flat tensor, its partner and the sign between them."""

    def __init__(self, columns: Columns, device: torch.device) -> None:
        self._partners = torch.tensor(columns[0], device=device)
        self._signs = torch.tensor(columns[1], dtype=torch.float32, device=device)

    def mirrored(self, values: Tensor) -> Tensor:
        return values.index_select(0, self._partners) * self._signs

    def average_(self, values: Tensor, signed: bool = True) -> None:
        values.add_(self.mirrored(values) if signed else values.index_select(0, self._partners)).mul_(0.5)

    def tied(self, values: Tensor) -> Tensor:
        """With the first value of each pair in both places, since their mean would have less variance."""
        is_first = self._partners > torch.arange(len(values), device=values.device)
        result = torch.where(is_first, values, self.mirrored(values))
        self.average_(result)  # what is its own partner with a sign of -1 must be zero
        return result

    def undo(self) -> None:
        """In place, since graphs hold these tensors."""
        torch.arange(len(self._partners), out=self._partners)
        self._signs.fill_(1)


class SymmetricNetworks:
    """
    Attributes:
        weights: Of all the models' parameters in a row, as the optimiser has their gradients.
        groups: Of each observation group that they see.
    """

    def __init__(self, models: Mapping[str, Model], weights: Ties, groups: dict[str, Ties]) -> None:
        self._parameters = [x for model in models.values() for x in model.parameters()]
        self.weights, self.groups = weights, groups
        sizes = [x.numel() for x in self._parameters]
        with torch.no_grad():
            for parameter, values in zip(self._parameters, weights.tied(self._flat()).split(sizes), strict=True):
                parameter.copy_(values.view_as(parameter))

    def average_moments(self, by_group: Mapping[str, Tensor], signed: bool) -> None:
        """So that the normalisers are symmetric too."""
        for group, moments in by_group.items():
            self.groups[group].average_(moments, signed)

    def release_if_untied(self) -> None:
        """After weights were loaded. Tying those that were trained untied would change the policy."""
        if not torch.allclose(self.weights.mirrored(flat := self._flat()), flat, atol=1e-3):
            log.info("Symmetry is not used, since these weights were trained without it.")
            for ties in (self.weights, *self.groups.values()):
                ties.undo()

    def _flat(self) -> Tensor:
        return torch.cat([x.detach().flatten() for x in self._parameters])


def make_symmetric(env: TorchEnv, models: Mapping[str, Model]) -> SymmetricNetworks | None:
    """Ties the networks' weights, if the task has a symmetry and they can hold it."""
    if (symmetry := env.task.mirror_symmetry(env.sim)) is None:
        return None
    actions, layout = action_columns(symmetry, env.layout), env.layout
    seen = {group for model in models.values() for group in model.groups}
    if not all(model.is_builtin for model in models.values()) or any(len(layout.shapes[x]) > 1 for x in seen):
        log.info("Symmetry is not used: it needs the built-in networks, with no images.")
        return None
    groups = {group: group_columns(symmetry, layout, group) for group in seen}
    parts = []
    for role, model in models.items():
        assert isinstance(model.network, FeedForward)
        inputs = _in_a_row([groups[group] for group in model.groups])
        ties = dict(_layer_ties(model.network, inputs, actions if role == "actor" else _pairs(1)))
        parts += [ties.get(x, (actions[0], np.abs(actions[1]))) for x in model.parameters()]  # or the noise's log_std
    log.info("The networks keep the task's left-right symmetry. algo.symmetry=false turns that off.")
    by_group = {group: Ties(columns, env.device) for group, columns in groups.items()}
    return SymmetricNetworks(models, Ties(_in_a_row(parts), env.device), by_group)


def _layer_ties(network: FeedForward, inputs: Columns, outputs: Columns) -> Iterator[tuple[Tensor, Columns]]:
    if isinstance(network, Recurrent):
        cell, memory = network.rnn, _pairs(network.memory_sizes["h"])
        gates = _in_a_row([memory] * (len(cell.bias_ih) // cell.hidden_size))
        yield from [(cell.weight_ih, _outer(gates, inputs)), (cell.weight_hh, _outer(gates, memory))]
        yield from [(cell.bias_ih, gates), (cell.bias_hh, gates)]
        inputs = memory
    layers = [layer for layer in network.mlp if isinstance(layer, nn.Linear)]
    edges = [inputs, *(_pairs(layer.out_features) for layer in layers[:-1]), outputs]
    for layer, (before, after) in zip(layers, itertools.pairwise(edges), strict=True):
        yield from [(layer.weight, _outer(after, before)), (layer.bias, after)]


def _pairs(width: int) -> Columns:
    """Hidden units swap, and keep their sign, which any activation allows."""
    return np.arange(width)[::-1], np.ones(width)


def _outer(rows: Columns, columns: Columns) -> Columns:
    return np.add.outer(rows[0] * len(columns[0]), columns[0]).ravel(), np.outer(rows[1], columns[1]).ravel()


def _in_a_row(parts: list[Columns]) -> Columns:
    starts = itertools.accumulate((len(order) for order, _ in parts), initial=0)
    orders = [order + start for (order, _), start in zip(parts, starts, strict=False)]
    return np.concatenate(orders), np.concatenate([signs for _, signs in parts])
