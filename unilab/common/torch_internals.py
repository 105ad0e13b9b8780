"""What unilab needs of torch that has no public name. A new version of torch may move these."""

from torch import Tensor
from torch._C import DisableTorchFunction
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten_with_path, tree_leaves, tree_map, tree_map_only

__all__ = [
    "DisableTorchFunction",
    "OpOverload",
    "TorchDispatchMode",
    "tree_flatten_with_path",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "write_count",
]


def write_count(tensor: Tensor) -> int:
    """It grows with each change in place."""
    return tensor._version
