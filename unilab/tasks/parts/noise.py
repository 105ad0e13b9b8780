"""Noise on observations, and averages that smooth it out."""

from collections.abc import Mapping

import torch
from torch import Tensor

from unilab.env.sim import Sim


def noisy(sim: Sim, value: Tensor, amount: float) -> Tensor:
    """`value` plus uniform noise of up to `amount` either way. For `observe`."""
    return value + sim.uniform(-amount, amount, value.shape) if amount else value


class Noise:
    """For `setup`: uniform noise for several terms, which takes one draw.

    `amounts` has the most that it adds to each term either way. Those that `example` lacks are left out. `biases`
    has the most by which some of those terms are always off in an env, as a real sensor is. `factor` scales both.

    Attributes:
        size: The columns of all those terms.
    """

    def __init__(
        self,
        sim: Sim,
        example: Mapping[str, Tensor],
        amounts: Mapping[str, float],
        factor: float = 1.0,
        biases: Mapping[str, float] | None = None,
    ) -> None:
        self._sim, self._factor = sim, factor
        self._widths = {name: example[name].shape[1] for name in amounts if name in example}
        columns = [name for name, width in self._widths.items() for _ in range(width)]
        self._amounts, self.size = sim.tensor([amounts[name] for name in columns]), len(columns)
        self._bias = sim.tensor([factor * (biases or {}).get(name, 0.0) for name in columns])
        if factor and any((biases or {}).values()):
            drawn = self._bias * sim.uniform(-1.0, 1.0, (sim.num_envs, self.size))
            self._bias = sim.buffer("unilab_bias", self.size, persistent="env", numbered=True).copy_(drawn)

    def draw(self) -> Tensor:
        """(num_envs, size)."""
        drawn = self._sim.uniform(-self._factor, self._factor, (self._sim.num_envs, self.size))
        return torch.zeros_like(drawn) if self._sim.is_calm else torch.addcmul(self._bias, drawn, self._amounts)

    def add(self, terms: Mapping[str, Tensor], drawn: Tensor | None = None) -> dict[str, Tensor]:
        """All the `terms`, with noise that was `drawn` earlier, or else with new."""
        noisy = _join(terms, self._widths) + (self.draw() if drawn is None else drawn)
        return dict(terms) | _split(noisy, self._widths)


class MovingAverages:
    """For `setup`: of the terms in `example`, over about so many `seconds`. They start each episode at zero.

    Attributes:
        share: Of the newest value in an average.
        values: By the term's name.
    """

    def __init__(self, sim: Sim, example: Mapping[str, Tensor], seconds: float) -> None:
        self._widths = {name: x.shape[1] for name, x in example.items()}
        self._all = sim.buffer("averages", sum(self._widths.values()), numbered=True)
        self.share, self.values = min(1.0, sim.dt / seconds), _split(self._all, self._widths)

    def update(self, terms: Mapping[str, Tensor]) -> None:
        """Once in each step."""
        self._all.lerp_(_join(terms, self._widths), self.share)

    def meanings(self, of_terms: Mapping[str, Mapping[str, object]]) -> dict[str, dict[str, object]]:
        """For `export_metadata`, under the names "average_TERM"."""
        formula = "0 at the start. After each step it moves by share * (the term named in `of` - itself)"
        return {f"average_{x}": {**of_terms[x], "formula": formula, "of": x, "share": self.share} for x in self._widths}


def _join(terms: Mapping[str, Tensor], widths: Mapping[str, int]) -> Tensor:
    return torch.cat([terms[name] for name in widths], dim=1)


def _split(columns: Tensor, widths: Mapping[str, int]) -> dict[str, Tensor]:
    return dict(zip(widths, columns.split(list(widths.values()), dim=1), strict=True))
