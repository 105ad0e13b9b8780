"""Hands a step's results to the caller, as tensors that no later step touches."""

import torch
from torch import Tensor


def deliver(tensors: dict[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    """Copies of `tensors` on `device`, each with memory of its own."""
    if next(iter(tensors.values())).device != device:
        tensors = transfer_packed(tensors, device)
    return {name: tensor.clone() for name, tensor in tensors.items()}


def transfer_packed(tensors: dict[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    """Views of `tensors` on `device`, moved there in one copy."""
    names = sorted(tensors, key=lambda name: -tensors[name].element_size())  # widest first keeps every part aligned
    parts = [tensors[name].flatten().view(torch.uint8) for name in names]
    moved = dict(zip(names, torch.cat(parts).to(device).split([len(part) for part in parts]), strict=True))
    return {name: moved[name].view(tensor.dtype).view(tensor.shape) for name, tensor in tensors.items()}
