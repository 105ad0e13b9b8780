"""Holds at zero the weights that read an observation, or move an action, which the task says does not matter."""

import logging
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from unilab.env.layout import Layout
from unilab.env.torch_env import TorchEnv
from unilab.errors import TaskError, suggest
from unilab.learning.networks.builtin import FeedForward, Recurrent
from unilab.learning.networks.models import GaussianActor, Model

log = logging.getLogger(__name__)


@torch.no_grad()
def freeze_ignored_columns(env: TorchEnv, models: Mapping[str, Model]) -> Tensor | None:
    """Zeroes those weights. Returns a factor for the flat gradient: 0 for them and the noise of such an action."""
    ignored, layout = env.task.ignored_columns(env.sim), env.layout
    if not ignored or not all(model.is_builtin for model in models.values()):
        return None
    _check(ignored, layout)
    factors: dict[Tensor, Tensor] = {x: torch.ones_like(x) for model in models.values() for x in model.parameters()}
    for model in models.values():
        network = model.network
        assert isinstance(network, FeedForward)
        layers = [layer for layer in network.mlp if isinstance(layer, nn.Linear)]
        first = network.rnn.weight_ih if isinstance(network, Recurrent) else layers[0].weight
        parts = [(first, 1, _input_columns(ignored, layout, model.groups))]
        if isinstance(model, GaussianActor):
            actions = list(ignored.get("action", ()))
            parts += [(layers[-1].weight, 0, actions), (layers[-1].bias, 0, actions)]
            factors[model.log_std][actions] = 0
        for weights, dim, columns in parts:
            for tensor in (weights, factors[weights]):
                tensor.index_fill_(dim, torch.tensor(columns, dtype=torch.int64, device=tensor.device), 0)
    if count := len(ignored.get("action", ())):
        log.info("%d of the %d actions do not matter to the task, and are not learned.", count, layout.num_actions)
    return torch.cat([factor.flatten() for factor in factors.values()])


def _input_columns(ignored: Mapping[str, list[int]], layout: Layout, groups: list[str]) -> list[int]:
    """Among the flat groups, side by side, each with its history."""
    flags = [np.zeros(0, bool)]
    for group in (x for x in groups if len(layout.shapes[x]) == 1):
        frame = np.zeros(layout.shapes[group][0] // layout.history[group], bool)
        for term, place in layout.observations[group].items():
            frame[place][list(ignored.get(term, ()))] = True
        flags.append(np.tile(frame, layout.history[group]))
    return np.flatnonzero(np.concatenate(flags)).tolist()


def _check(ignored: Mapping[str, list[int]], layout: Layout) -> None:
    places = [item for terms in layout.observations.values() for item in terms.items()]
    places += [("action", slice(0, layout.num_actions))]
    for name, columns in ignored.items():
        if not (widths := [place.stop - place.start for term, place in places if term == name]):
            hint = suggest(name, sorted(dict(places)))
            raise TaskError("ignored_columns", f"ignored_columns() names {name!r}, which is no term. {hint}", name)
        if not set(columns) <= set(range(min(widths))):
            message = f"ignored_columns() has {columns} for {name!r}. Give columns from 0 to {min(widths) - 1}."
            raise TaskError("ignored_columns", message, name)
