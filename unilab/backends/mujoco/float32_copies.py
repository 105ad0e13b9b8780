"""Float32 copies of the C engine's float64 arrays, and the writes that travel back through them."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from unilab.backends.base import masked_copy_
from unilab.common.torch_internals import is_in_torch_dispatch_mode


class Float32Copy(NamedTuple):
    engine: np.ndarray
    array: np.ndarray
    tensor: Tensor
    """Shares its memory with `array`."""

    @classmethod
    def of(cls, engine: np.ndarray) -> "Float32Copy":
        array = engine.astype(np.float32, order="C")
        return cls(engine, array, torch.from_numpy(array))


class PendingWrites:
    """Values are written to the copies, and reach the engine before its next call."""

    def __init__(self, num_envs: int) -> None:
        self._pending: dict[str, Float32Copy] = {}
        self._recorded: dict[str, Float32Copy] = {}  # a replay writes to these unseen
        self._mask = torch.zeros(num_envs, dtype=torch.bool)
        self._envs = self._mask.numpy()

    def add(self, name: str, field: Float32Copy, values: Tensor, mask: Tensor, columns: slice = slice(None)) -> None:
        if is_in_torch_dispatch_mode():  # it is being recorded or checked, so it must be torch's work, of a fixed shape
            self._recorded[name] = field
            masked_copy_(field.tensor, values, mask, columns)
            self._mask |= mask
            return
        self._pending[name] = field
        ids = mask.numpy().nonzero()[0]
        field.array[ids if columns == slice(None) else (ids, columns)] = values.numpy(force=True)[ids]
        self._envs[ids] = True

    def flush(self) -> tuple[np.ndarray, list[str]]:
        """Returns the envs and the fields that were written to."""
        ids = self._envs.nonzero()[0]
        self._envs[ids] = False
        copies, self._pending = self._recorded | self._pending if ids.size else {}, {}
        for engine, array, _ in copies.values():
            # Unchanged entries keep their precision. The bounding box of a world with a plane in it is 1e10 m across,
            # and in float32 would lose whatever stands on that plane.
            old, new = engine[ids], array[ids]
            engine[ids] = np.where(old.astype(np.float32) == new, old, new)
        return ids, list(copies)
