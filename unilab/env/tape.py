"""A CPU stand-in for a CUDA graph, so that graph safety can be checked without a GPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_aten = torch.ops.aten
_INDEXING = (_aten.index, _aten.index_put, _aten.index_put_)
_HOST_METHODS = (Tensor.tolist, Tensor.cpu, Tensor.numpy, Tensor.__array__)  # these bypass the dispatcher


class HostAccessError(RuntimeError):
    """An operation that makes the host and the device wait for each other, and so cannot be in a graph."""


class Tape(TorchDispatchMode):
    """Records the torch operations of one call, and replays them on the same memory with none of its Python."""

    def __init__(self, segment: Callable[[], None]) -> None:
        super().__init__()
        self._operations: list[tuple[Any, Any, Any, list[Any]]] = []
        with _NoHostMethods(), self:
            segment()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        _refuse_host_access(func, args)
        result = func(*args, **(kwargs or {}))
        if not func.is_view and torch.Tag.inplace_view not in func.tags:
            # `.data` fixes each operand's address and shape as they are now, as a graph does.
            args, kwargs, outputs = tree_map_only(Tensor, lambda tensor: tensor.data, (args, kwargs or {}, result))
            self._operations.append((func, args, kwargs, tree_leaves(outputs)))
        return result

    def replay(self) -> None:
        for func, args, kwargs, outputs in self._operations:
            for output, value in zip(outputs, tree_leaves(func(*args, **kwargs)), strict=True):
                if isinstance(output, Tensor) and output.data_ptr() != value.data_ptr():
                    output.copy_(value)


def _refuse_host_access(func: Any, args: Any) -> None:
    if func.overloadpacket in _INDEXING:
        if any(index is not None and index.dtype == torch.bool for index in args[1]):
            raise HostAccessError("it indexes with a boolean mask, which reads the device; use torch.where")
    elif torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags:
        raise HostAccessError(f"it reads a tensor's value on the host ({func.name()}); use masks and torch.where")
    elif func.overloadpacket is _aten.lift_fresh and args[0].ndim:
        raise HostAccessError("it makes a tensor from a list, or indexes with one; make that tensor in setup()")


class _NoHostMethods(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _HOST_METHODS:
            raise HostAccessError(f"it reads a tensor's value on the host ({func.__name__}); keep it a tensor")
        return func(*args, **(kwargs or {}))
