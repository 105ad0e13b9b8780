"""Holds at zero the weights that read an observation, or move an action, which the task says does not matter."""

import logging
import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

import unilab
from unilab.learning.parts import GaussianPolicy, Network, UnusableError, suggest

log = logging.getLogger(__name__)

_IDLE_NOISE = 0.1  # of the other actions' at the start. It would only shake the robot


class IgnoredColumns(unilab.Extension):
    """Holds the weights for a task's `ignored_columns` at zero. Those that came from a checkpoint stay as they came."""

    @torch.no_grad()
    def setup(self) -> None:
        learner, env = self.learner, self.learner.env
        networks = [x for x in (learner.policy, learner.value) if x is not None]
        if not all(isinstance(x, Network) and x.layers for x in networks):
            raise UnusableError("the built-in networks of a single agent", worth_telling=False)
        if not (ignored := env.task.ignored_columns(env.sim)):
            raise UnusableError("a task whose ignored_columns() names some", worth_telling=False)
        _check(ignored, env.layout)
        self.masks: list[tuple[Tensor, Tensor]] = []  # each weight, with 0 where it is held
        actions = list(ignored.get("action", ()))
        for network in networks:
            first = network.cell.weight_ih if network.cell else network.layers[0].weight
            held = [(first, 1, _input_columns(ignored, env.layout, network.groups))]
            if network is learner.policy:
                held += [(network.layers[-1].weight, 0, actions), (network.layers[-1].bias, 0, actions)]
            for weight, dim, columns in held:
                mask = self._hold(weight, dim, columns)
                if network not in learner.trained_before:
                    weight.mul_(mask)
        if isinstance(learner.policy, GaussianPolicy):
            mask = self._hold(learner.policy.log_std, 0, actions)
            learner.policy.log_std.add_(1 - mask, alpha=math.log(_IDLE_NOISE))  # it starts afresh in fine-tuning too
        if actions:
            log.info(
                "%d of the %d actions do not matter to the task, and are not learned.", len(actions), env.num_actions
            )

    def constrain_gradients(self, gradients: Mapping[Tensor, Tensor]) -> None:
        for weight, mask in self.masks:
            if weight in gradients:
                gradients[weight].mul_(mask)

    def _hold(self, weight: Tensor, dim: int, columns: list[int]) -> Tensor:
        mask = torch.ones_like(weight).index_fill_(dim, torch.tensor(columns, dtype=torch.int64).to(weight.device), 0)
        self.masks.append((weight, mask))
        return mask


def _input_columns(ignored: Mapping[str, list[int]], layout: unilab.Layout, groups: list[str]) -> list[int]:
    """Among the flat groups, side by side, each with its history."""
    flags = [np.zeros(0, bool)]
    for group in (x for x in groups if len(layout.shapes[x]) == 1):
        frame = np.zeros(layout.shapes[group][0] // layout.history[group], bool)
        for term, place in layout.observations[group].items():
            frame[place][list(ignored.get(term, ()))] = True
        flags.append(np.tile(frame, layout.history[group]))
    return np.flatnonzero(np.concatenate(flags)).tolist()


def _check(ignored: Mapping[str, list[int]], layout: unilab.Layout) -> None:
    places = [item for terms in layout.observations.values() for item in terms.items()]
    places += [("action", slice(0, layout.num_actions))]
    for name, columns in ignored.items():
        if not (widths := [place.stop - place.start for term, place in places if term == name]):
            hint = suggest(name, sorted(dict(places)))
            raise unilab.ConfigError(f"ignored_columns() names {name!r}, which is no term. {hint}")
        if not set(columns) <= set(range(min(widths))):
            message = f"ignored_columns() has {columns} for {name!r}. Give columns from 0 to {min(widths) - 1}."
            raise unilab.ConfigError(message)
