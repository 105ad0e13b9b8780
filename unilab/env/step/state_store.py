"""Every tensor, outside the engine, that an env's next step depends on. Checkpoints and resets go through it."""

import enum
from collections.abc import Container, Mapping

import torch
from torch import Tensor

from unilab.errors import ConfigError


class Lifetime(enum.Enum):
    EPISODE = enum.auto()
    """Zeroed in an env whose episode starts."""
    ENV = enum.auto()
    """Kept through resets. It belongs to these very envs, and others do not take it over."""
    CURRICULUM = enum.auto()
    """Kept through resets, and taken over by envs with other settings, as when a run is evaluated."""


class StateStore:
    """
    Attributes:
        tensors: By the names under which a checkpoint has them. They change only in place.
        episodic: Those that last one episode.
        curriculum: Those that other envs take over, by name.
    """

    def __init__(self, num_envs: int, device: torch.device) -> None:
        self._num_envs, self._device = num_envs, device
        self.tensors: dict[str, Tensor] = {}
        self.episodic: list[Tensor] = []
        self.curriculum: dict[str, Tensor] = {}
        self._initial: dict[str, float] = {}

    def allocate(
        self,
        name: str,
        lifetime: Lifetime,
        shape: tuple[int, ...] = (),
        dtype: torch.dtype = torch.float32,
        per_env: bool = True,
        initial: float | None = 0,
    ) -> Tensor:
        """Of shape (num_envs, *shape), or just `shape`. With `initial=None` it is zero, and its owner sets it up."""
        if name in self.tensors:
            raise ConfigError(f"There is already a buffer {name!r}. Allocate each one once, in setup().")
        full_shape = (self._num_envs, *shape) if per_env else shape
        self.tensors[name] = tensor = torch.full(full_shape, initial or 0, dtype=dtype, device=self._device)
        if initial is not None:
            self._initial[name] = initial
        if lifetime is Lifetime.EPISODE:
            self.episodic.append(tensor)
        elif lifetime is Lifetime.CURRICULUM:
            self.curriculum[name] = tensor
        return tensor

    def adopt(self, name: str, tensor: Tensor) -> None:
        """Take in a tensor that the task changes in place, although it did not allocate it as a buffer."""
        address = tensor.untyped_storage().data_ptr()
        if all(address != known.untyped_storage().data_ptr() for known in self.tensors.values()):
            self.tensors[name] = self.curriculum[name] = tensor

    def save(self) -> dict[str, Tensor]:
        return {name: tensor.clone() for name, tensor in self.tensors.items()}

    def load(self, saved: Mapping[str, Tensor]) -> None:
        for name, values in saved.items():
            self.tensors[name].copy_(values)

    def load_curriculum(self, saved: Mapping[str, Tensor]) -> list[str]:
        """From any number of envs, whose rows are repeated as needed. Returns the names of the tensors that changed."""
        changed = []
        for name, own in self.curriculum.items():
            if name in saved and (values := saved[name]).ndim == own.ndim and values.shape[1:] == own.shape[1:]:
                values = values[torch.arange(len(own)) % len(values)] if own.ndim and len(own) else values
                changed += [] if own.cpu().equal(values.cpu()) else [name]
                own.copy_(values)
        return changed

    def rewind(self, known: Container[str]) -> None:
        """Give the tensors that were allocated on first use, and so are not yet `known`, their initial values."""
        for name, value in self._initial.items():
            if name not in known:
                self.tensors[name].fill_(value)
