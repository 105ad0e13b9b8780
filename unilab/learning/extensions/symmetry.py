"""Keeps the policy and the value network symmetric, so that what is learnt on one side is learnt on the other.

Hidden units come in pairs that swap under the mirror, which ties each weight to a partner. The weights start out tied,
and each gradient is averaged with its partner's. That equals training on the mirror image of every sample too, at no
cost, and the network stays a plain one.
"""

import functools
import itertools
import logging
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

import unilab
from unilab.learning.parts import GaussianPolicy, Network, UnusableError, action_columns, group_columns

log = logging.getLogger(__name__)

Columns = tuple[np.ndarray, np.ndarray]
"""(order, signs): the mirror image of `x` is `signs * x[order]`."""


class Symmetric(unilab.Extension):
    """Ties the built-in networks' weights in pairs, by the task's `mirror_symmetry`."""

    @torch.no_grad()
    def setup(self) -> None:
        learner, layout = self.learner, self.learner.env.layout
        self.networks = [x for x in (learner.policy, learner.value) if x is not None]
        if layout.agents or (symmetry := learner.env.task.mirror_symmetry(learner.env.sim)) is None:
            raise UnusableError("a task for one agent, whose mirror_symmetry() gives one", worth_telling=False)
        actions = action_columns(symmetry, layout)
        if not all(isinstance(x, Network) and x.layers for x in self.networks):
            raise UnusableError("the built-in networks")
        seen = list(dict.fromkeys(group for network in self.networks for group in network.groups))
        if any(len(layout.shapes[group]) > 1 for group in seen):
            raise UnusableError("networks that see no images")
        groups = {group: group_columns(symmetry, layout, group) for group in seen}
        for term in (x for group in seen for x in layout.observations[group]):
            if cause := symmetry.observations[term].unknown:
                raise UnusableError(f"a Mirror for {term!r} from mirror_symmetry(), since {cause}")
        columns: dict[Tensor, Columns] = {}
        for network in self.networks:
            inputs = _in_a_row([groups[group] for group in network.groups])
            values = _in_a_row([_pairs(1)] * network.layers[-1].out_features)  # each is its own mirror image
            columns |= dict(_layer_ties(network, inputs, actions if network is learner.policy else values))
        if isinstance(learner.policy, GaussianPolicy):
            columns[learner.policy.log_std] = actions[0], np.abs(actions[1])
        self._tie({weight: Ties(own, learner.device) for weight, own in columns.items()})
        self.groups = {group: Ties(own, learner.device) for group, own in groups.items()}
        self.tied = []  # for each optimiser: its tied weights, and their ties in a row
        for optimizer in learner.optimizers:
            if weights := [x for x in optimizer.parameters if x in columns]:
                self.tied.append((weights, Ties(_in_a_row([columns[x] for x in weights]), learner.device)))
        if sum(len(weights) for weights, _ in self.tied) < sum(x.requires_grad for x in columns):
            raise UnusableError("networks that a unilab.learning.parts.Adam trains")
        log.info("The networks keep the task's left-right symmetry. algo.symmetry=false turns that off.")

    def _tie(self, ties: Mapping[Tensor, "Ties"]) -> None:
        """Tying weights that were trained untied would change the policy."""
        trained = {x for network in self.learner.trained_before for x in network.parameters() if x in ties}
        if not all(torch.allclose(ties[x].mirrored(x.flatten()), x.flatten(), atol=1e-3) for x in trained):
            raise UnusableError("new weights, and these were trained without it")
        for weight in ties.keys() - trained:
            weight.copy_(ties[weight].tied(weight.flatten()).view_as(weight))

    def constrain_gradients(self, gradients: Mapping[Tensor, Tensor]) -> None:
        for weights, ties in self.tied:
            if weights[0] in gradients:
                own = [gradients[x].view(-1) for x in weights]
                torch._foreach_add_(own, ties.mirrored(torch.cat(own)).split([len(x) for x in own]))
                torch._foreach_mul_(own, 0.5)

    def after_iteration(self) -> None:
        """So that the normalisers are symmetric too."""
        for network in self.networks:
            for group, normalizer in network.normalizer_of.items():
                average = self.groups[group].average_
                normalizer.pool(average, functools.partial(average, signed=False))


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


def _layer_ties(network: Network, inputs: Columns, outputs: Columns) -> Iterator[tuple[Tensor, Columns]]:
    if cell := network.cell:
        memory = _pairs(cell.hidden_size)
        gates = _in_a_row([memory] * (len(cell.bias_ih) // cell.hidden_size))
        yield from [(cell.weight_ih, _outer(gates, inputs)), (cell.weight_hh, _outer(gates, memory))]
        yield from [(cell.bias_ih, gates), (cell.bias_hh, gates)]
        inputs = memory
    edges = [inputs, *(_pairs(layer.out_features) for layer in network.layers[:-1]), outputs]
    for layer, (before, after) in zip(network.layers, itertools.pairwise(edges), strict=True):
        yield from [(layer.weight, _outer(after, before)), (layer.bias, after)]


def _pairs(width: int) -> Columns:
    """Hidden units swap, and keep their sign, which any activation allows."""
    return np.arange(width - 1, -1, -1), np.ones(width)


def _outer(rows: Columns, columns: Columns) -> Columns:
    return np.add.outer(rows[0] * len(columns[0]), columns[0]).ravel(), np.outer(rows[1], columns[1]).ravel()


def _in_a_row(parts: list[Columns]) -> Columns:
    starts = itertools.accumulate((len(order) for order, _ in parts), initial=0)
    orders = [order + start for (order, _), start in zip(parts, starts, strict=False)]
    return np.concatenate(orders), np.concatenate([signs for _, signs in parts])
