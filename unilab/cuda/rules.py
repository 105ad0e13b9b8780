"""Intercepts torch, and names each operation that makes the host wait for a GPU.

This is the one list of CUDA's rules. Recording a graph, `unilab check`, `unilab bench` and the pretend GPU all use it.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from unilab.common.torch_internals import DisableTorchFunction, OpOverload, TorchDispatchMode, written_arguments

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

aten = torch.ops.aten
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_HOST_METHODS = (Tensor.tolist, Tensor.cpu, Tensor.numpy, Tensor.__array__)  # the dispatcher does not show these
FROM_HOST_VALUES = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
# These check LAPACK's error code on the host, inside their CUDA kernels.
_CHECKED_SOLVERS = (
    *("_linalg_svd", "_linalg_eigh", "linalg_eig", "_linalg_eigvals", "linalg_lstsq", "linalg_pinv"),
    *("linalg_matrix_exp", "cholesky", "cholesky_inverse", "cholesky_solve"),
)
# These take a tensor in place of a number, and read it on the host. For each, where such an argument may stand.
_TAKE_NUMBERS = {
    **dict.fromkeys((aten.masked_fill, aten.masked_fill_), slice(2, 3)),
    **dict.fromkeys((aten.index_fill, aten.index_fill_), slice(3, 4)),
    **dict.fromkeys((aten.linspace, aten.logspace), slice(0, 2)),
}


class Violation(NamedTuple):
    kind: str
    detail: str
    tensor: Tensor | None = None
    """The one that is read, or that is on the wrong device."""
    raises: bool = False
    """On CUDA it is an error anywhere. Otherwise it is a wait, and an error only in a graph."""
    fine_on_cpu: bool = False
    """A recording of the CPU's operations repeats it correctly."""


class CudaRules(contextlib.ExitStack):
    """Inside it, `report` hears of each operation that would synchronise, before that runs.

    Every tensor counts as being on the GPU. A subclass may know better, and may take a hand in running operations.
    """

    def __init__(self, report: Callable[[Violation], None]) -> None:
        super().__init__()
        self.report = report

    def __enter__(self) -> Self:
        self.enter_context(_Functions(self))
        self.enter_context(_Operators(self))
        return self

    def on_gpu(self, tensor: Tensor) -> bool:
        return True

    def is_gpu(self, device: Any) -> bool:
        return device is not None

    def call_function(self, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        """Handles a call of torch's Python interface."""
        self.check_function(func, args, kwargs)
        return func(*args, **kwargs)

    def call_operator(self, func: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        """Handles one of the operators that such a call comes down to."""
        self.check_operator(func, args, kwargs)
        return func(*args, **kwargs)

    def check_function(self, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> None:
        if func in _HOST_METHODS and self.on_gpu(args[0]):
            detail = f"it reads a tensor's value on the host, with {func.__name__}()"
            self.report(Violation("host read", detail, args[0]))
        elif func in FROM_HOST_VALUES:
            inherits = func is Tensor.new_tensor and kwargs.get("device") is None
            values = args[func is Tensor.new_tensor :][:1] or [kwargs.get("data")]
            is_there = isinstance(values[0], Tensor) and self.on_gpu(values[0])
            if not is_there and (self.on_gpu(args[0]) if inherits else self.is_gpu(kwargs.get("device"))):
                self.report(
                    Violation("host copy", f"{func.__name__}() copies the host's values to the GPU", fine_on_cpu=True)
                )
        elif func is Tensor.__setitem__ and self.on_gpu(args[0]):
            # Through a slice or a mask, a number is a kernel's constant. Through indices, it is first copied over.
            index, value = args[1:]
            through_indices = any(x.ndim and x.dtype != torch.bool for x in tensors_in(index))
            if through_indices and not (isinstance(value, Tensor) and (value.ndim or self.on_gpu(value))):
                detail = "it assigns a number from the host through indices; index_fill_() does not"
                self.report(Violation("host copy", detail, fine_on_cpu=True))

    def check_copy(self, source: Tensor, to_gpu: bool) -> None:
        """For a subclass that knows where tensors are: a copy that is not asynchronous."""
        if source.numel() and self.on_gpu(source) and not to_gpu:
            self.report(Violation("host read", "it copies a tensor to the host", source))
        elif source.numel() and to_gpu and not self.on_gpu(source):
            self.report(Violation("host copy", "it copies a tensor from the host to the GPU"))

    def check_operator(self, func: OpOverload, args: Args, kwargs: Kwargs) -> None:
        operator, name = func.overloadpacket, func.overloadpacket.__name__
        for number in tensors_in(*args[_TAKE_NUMBERS.get(operator, slice(0))]):
            if self.on_gpu(number):
                detail = f"{name}() reads a tensor on the host where it takes a number"
                self.report(Violation("host read", detail, number, fine_on_cpu=True))
                return
        tensor = next((x for x in args if isinstance(x, Tensor)), None)
        if tensor is None or not self.on_gpu(tensor):
            return
        if operator in INDEXING:
            indices = [index for index in args[1] if index is not None]
            if any(index.dtype == torch.bool for index in indices):
                self.report(Violation("data-dependent shape", "it indexes with a boolean mask", tensor))
            elif not all(map(self.on_gpu, indices)):
                self.report(Violation("host copy", "it indexes with a list, an array or a tensor that is on the host"))
        elif operator is aten._linalg_check_errors:
            self.report(Violation("blocking solver", f"{args[1]} reads its error code on the host", tensor))
        elif name in _CHECKED_SOLVERS:
            detail = f"{name.strip('_').replace('linalg_', 'linalg.')} reads its error code on the host"
            self.report(Violation("blocking decomposition", detail, tensor, fine_on_cpu=True))
        elif operator is aten.histc and len(set((*args[2:], 0, 0)[:2])) == 1:
            detail = "histc() reads its range on the host, unless it is given min and max"
            self.report(Violation("host read", detail, tensor, fine_on_cpu=True))
        elif func is aten.isin.Tensor_Tensor and _sorts_to_find(*args) and not kwargs.get("assume_unique"):
            detail = f"to look among {args[1].numel()} values, isin() finds the distinct ones, and reads their count"
            self.report(Violation("host read", detail, tensor, fine_on_cpu=True))
        elif torch.Tag.dynamic_output_shape in func.tags and kwargs.get("output_size") is None:
            detail = f"the shape of what {name}() gives depends on the values"
            self.report(Violation("data-dependent shape", detail, tensor))
        elif torch.Tag.data_dependent_output in func.tags:
            self.report(Violation("host read", "it reads a tensor's value on the host, as item() and `if` do", tensor))
        elif operator is aten.lift_fresh and tensor.ndim:
            self.report(Violation("host copy", "it makes a tensor from a list or an array, or indexes with one"))


def tensors_in(*items: Any) -> list[Tensor]:
    """Among these, or in a list among them: operators nest no deeper. It is many times faster than a pytree's walk."""
    flat = (x for item in items for x in (item if isinstance(item, list | tuple) else (item,)))
    return [x for x in flat if isinstance(x, Tensor)]


def written_by(func: OpOverload, args: Args, kwargs: Kwargs) -> list[Tensor]:
    return tensors_in(*(args[i] if i < len(args) else kwargs.get(name) for i, name in written_arguments(func)))


def _sorts_to_find(elements: Tensor, among: Tensor) -> bool:
    """Torch's own threshold. Below it, `isin` compares every pair."""
    return among.numel() >= int(10 * elements.numel() ** 0.145) > 0


class _Functions(TorchFunctionMode):
    def __init__(self, rules: CudaRules) -> None:
        super().__init__()
        self._rules = rules

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._rules.call_function(func, tuple(args), dict(kwargs or {}))


class _Operators(TorchDispatchMode):
    def __init__(self, rules: CudaRules) -> None:
        super().__init__()
        self._rules = rules

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Inference mode leaves operators such as `item` and `linear` whole, which would hide what they do.
        if torch.is_inference_mode_enabled() and func.namespace == "aten" and func._can_decompose():
            with self:
                return func.decompose(*args, **(kwargs or {}))
        with DisableTorchFunction():
            return self._rules.call_operator(func, tuple(args), kwargs or {})
