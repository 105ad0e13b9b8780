"""`DepthCamera`: a camera's depth, as late and as noisy as a real one's."""

from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

from unilab.config.validation import checked_arguments
from unilab.env.cameras import describe_camera
from unilab.env.sim import Sim
from unilab.tasks.parts.range_noise import RangeNoise

_Seconds = Annotated[float, Field(ge=0, le=1)]


class DepthCamera:
    """For `setup`: one of the model's cameras. `max_range`, `noise` and `dropout` are as for `Rays`, by pixel.

    Args:
        latency: In s, rounded to whole steps. With two numbers, each episode draws its own between them.
    """

    def __init__(
        self,
        sim: Sim,
        camera: str,
        width: int,
        height: int,
        *,
        max_range: float = 3.0,
        noise: float = 0.0,
        dropout: float = 0.0,
        latency: float | tuple[float, float] = 0.0,
    ) -> None:
        self._sim, self._noise = sim, RangeNoise(max_range=max_range, noise=noise, dropout=dropout)
        self._depth = sim.camera(camera, width, height).depth
        self._camera, self._latency = describe_camera(sim.model, camera, width, height), _ends(latency=latency)
        self._least, self._most = (round(x / sim.dt) for x in self._latency)
        if self._most:
            self._frames = sim.buffer("depth_frames", (self._most + 1, height, width), numbered=True)  # newest first
            self._delay = sim.buffer("depth_delay", dtype=torch.int64, numbered=True)
            sim.after_physics(self._remember)
            sim.after_reset(self._draw_delay)

    @property
    def distances(self) -> Tensor:
        """(num_envs, 1, height, width), in m along the camera's axis: as it is now, with no noise."""
        return self._noise.limited(self._depth, self._depth.sign())

    def read(self) -> Tensor:
        """For `observe`: the same, late and with noise. No image is from before the episode."""
        image, step = self.distances, self._sim.episode_step
        if self._most:
            age = self._delay.minimum(step - 1).clamp(min=0).view(-1, 1, 1, 1)
            image = torch.where(age > 0, self._frames.gather(1, age.expand_as(image)), image)
        return self._noise.add(self._sim, image)

    def meaning(self) -> dict[str, Any]:
        """For `export_metadata`: of `read`."""
        formula = "the distance along the camera's -z axis, and max_range if that is less or there is no return"
        limits = {"max_range": self._noise.max_range, "latency": self._latency}
        return self._camera | {"units": "m", "formula": f"{formula}; top row first"} | limits

    def _remember(self) -> None:
        self._frames.copy_(torch.cat([self.distances, self._frames[:, :-1]], dim=1))

    def _draw_delay(self, mask: Tensor) -> None:
        self._delay.copy_(torch.where(mask, self._sim.randint(self._least, self._most + 1, len(mask)), self._delay))


@checked_arguments
def _ends(latency: _Seconds | tuple[_Seconds, _Seconds]) -> list[float]:
    return sorted(latency) if isinstance(latency, tuple) else [latency, latency]
