"""What unilab needs of torch that has no public name. A new version of torch may move these."""

import contextlib
import functools
from collections.abc import Iterator

from torch import Tensor
from torch._C import DisableTorchFunction, _SchemaInfo
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, is_in_torch_dispatch_mode
from torch.utils._pytree import tree_flatten_with_path, tree_leaves, tree_map, tree_map_only

__all__ = [
    "DisableTorchFunction",
    "OpOverload",
    "TorchDispatchMode",
    "is_in_torch_dispatch_mode",
    "tree_flatten_with_path",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "untraced",
    "write_count",
    "written_arguments",
]


def write_count(tensor: Tensor) -> int:
    """It grows with each change in place."""
    return tensor._version


@functools.cache
def written_arguments(func: OpOverload) -> list[tuple[int, str]]:
    """By position and name. They include batch norm's running means, which its schema does not mark."""
    info = _SchemaInfo(func._schema)
    return [(index, x.name) for index, x in enumerate(func._schema.arguments) if info.is_mutable(x.name)]


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Inside it, no mode sees what torch does."""
    with DisableTorchFunction(), _disable_current_modes():
        yield
