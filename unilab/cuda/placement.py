"""Where the pretend GPU says that a tensor is. The note is on its memory, so every view agrees."""

from typing import Any

from torch import Tensor

from unilab.common.torch_internals import DisableTorchFunction


def notes(tensor: Tensor) -> dict[str, Any]:
    """Anything may be noted here. It lasts as long as the tensor's memory does, and is not saved with it."""
    with DisableTorchFunction():
        return vars(tensor.untyped_storage())


def gpu_of(tensor: Tensor) -> int | None:
    """The GPU's index, or None for the host."""
    return notes(tensor).get("gpu")


def place(tensor: Tensor, gpu: int | None) -> Tensor:
    notes(tensor)["gpu"] = gpu
    return tensor


def is_pinned(tensor: Tensor) -> bool:
    return "pinned" in notes(tensor)


def pin(tensor: Tensor) -> Tensor:
    notes(tensor)["pinned"] = True
    return tensor
