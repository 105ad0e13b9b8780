"""Joins and splits flat dicts of tensors by their keys' prefixes."""

from collections.abc import Mapping

from torch import Tensor


def without_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def with_prefixes(**parts: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": x for prefix, part in parts.items() for name, x in part.items()}
