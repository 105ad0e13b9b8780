"""Copies that leave the env: a step's results for the caller, and the latch and the flight record for the host."""

import torch
from torch import Tensor


def copy_to(tensors: dict[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    """Copies of `tensors` on `device`, each with memory of its own."""
    if next(iter(tensors.values())).device != device:
        tensors = transfer_packed(tensors, device)
    return {name: tensor.clone() for name, tensor in tensors.items()}


def transfer_packed(tensors: dict[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    """Views of `tensors` on `device`, moved there in one copy."""
    names = sorted(tensors, key=lambda name: -tensors[name].element_size())  # widest first keeps every part aligned
    parts = [tensors[name].flatten().view(torch.uint8) for name in names]
    sizes, pinned = [len(part) for part in parts], device.type == "cuda"  # torch keeps pinned memory until it is sent
    packed = torch.cat(parts, out=torch.empty(sum(sizes), dtype=torch.uint8, pin_memory=pinned))
    moved = dict(zip(names, packed.to(device, non_blocking=pinned).split(sizes), strict=True))
    return {name: moved[name].view(tensor.dtype).view(tensor.shape) for name, tensor in tensors.items()}


class HostCopy:
    """A host copy of a device tensor that can be asked for now and collected when it has landed."""

    def __init__(self, size: int, device: torch.device, dtype: torch.dtype = torch.int64) -> None:
        cuda = device.type == "cuda"
        self._tensor = torch.zeros(size, dtype=dtype, pin_memory=cuda)
        self._event = torch.cuda.Event() if cuda else None
        self.array = self._tensor.numpy()

    def start(self, source: Tensor) -> None:
        self._tensor.copy_(source, non_blocking=True)
        if self._event is not None:
            self._event.record(torch.cuda.current_stream(source.device))

    def landed(self) -> bool:
        return self._event is None or self._event.query()

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()
