"""Spots, on any device, the torch operations that would make the host and a GPU wait for each other."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

Report = Callable[[str, str, Any], None]

_aten = torch.ops.aten
_INDEXING = (_aten.index, _aten.index_put, _aten.index_put_)
_HOST_METHODS = (Tensor.tolist, Tensor.cpu, Tensor.numpy, Tensor.__array__)  # these bypass the dispatcher


class HostAccess(contextlib.ExitStack):
    """Inside it, `report(kind, detail, tensor)` is called before each such operation; with `draws`, each random one."""

    def __init__(self, report: Report, draws: bool = False) -> None:
        super().__init__()
        self._modes = _Methods(report), _Operators(report, draws)

    def __enter__(self) -> "HostAccess":
        for mode in self._modes:
            self.enter_context(mode)
        return self


class _Operators(TorchDispatchMode):
    def __init__(self, report: Report, draws: bool) -> None:
        super().__init__()
        self._report, self._draws = report, draws

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator, name = func.overloadpacket, func.overloadpacket.__name__
        if operator in _INDEXING:
            if any(index is not None and index.dtype == torch.bool for index in args[1]):
                self._report("data-dependent shape", "it indexes with a boolean mask", args[0])
        elif torch.Tag.dynamic_output_shape in func.tags:
            self._report("data-dependent shape", f"the shape of what {name}() gives depends on the values", args[0])
        elif torch.Tag.data_dependent_output in func.tags:
            self._report("host read", "it reads a tensor's value on the host, as item() and `if` do", args[0])
        elif operator is _aten._linalg_check_errors:
            self._report("host read", f"torch.{args[1]} reads its error code on the host", args[0])
        elif operator is _aten.lift_fresh and args[0].ndim:
            self._report("host copy", "it makes a tensor from a list or an array, or indexes with one", args[0])
        elif self._draws and torch.Tag.nondeterministic_seeded in func.tags:
            self._report("global generator", f"torch's {name}() draws from a generator that is not the env's", None)
        return func(*args, **(kwargs or {}))


class _Methods(TorchFunctionMode):
    def __init__(self, report: Report) -> None:
        super().__init__()
        self._report = report

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _HOST_METHODS:
            self._report("host read", f"it reads a tensor's value on the host, with {func.__name__}()", args[0])
        elif func is torch.tensor and "device" in (kwargs or {}):  # even for one number, a GPU makes this copy wait
            self._report("host copy", "it makes a tensor from the host's values", None)
        return func(*args, **(kwargs or {}))
