"""What a real range sensor does to a distance."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from unilab.config.validation import checked_arguments
from unilab.env.sim import Sim


class RangeNoise:
    @checked_arguments
    def __init__(
        self,
        max_range: Annotated[float, Field(gt=0, le=1e6)],
        noise: Annotated[float, Field(ge=0, le=1e6)],
        dropout: Annotated[float, Field(ge=0, le=1)],
    ) -> None:
        self.max_range, self.noise, self.dropout = max_range, noise, dropout

    def limited(self, distances: Tensor, returned: Tensor) -> Tensor:
        """`returned` is 1 or 0, in floats: on the CPU, a mask of bools is slower."""
        return torch.full_like(distances, self.max_range).lerp_(distances.clamp(max=self.max_range), returned)

    def add(self, sim: Sim, distances: Tensor) -> Tensor:
        """One draw serves for both: below `dropout` the reading is lost, and the rest of it is the noise."""
        if not (self.noise or self.dropout):
            return distances
        drawn = sim.uniform(0.0, 1.0, distances.shape)
        if sim.is_calm:
            return distances
        slope = 2 * self.noise / max(1 - self.dropout, 1e-6)
        noisy = torch.add(distances, drawn - (1 + self.dropout) / 2, alpha=slope).clamp_(min=0)
        return self.limited(noisy, drawn.clone().ge_(self.dropout) * distances.clone().lt_(self.max_range))
