"""A pretend GPU: tensors that say they are on "cuda" and keep to CUDA's rules, while the CPU computes them.

It finds mixed devices, waits for the device, and whatever a graph cannot replay. It knows nothing of real streams,
NCCL, cuDNN or Triton, nor of speed.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor

from unilab.common.torch_internals import OpOverload
from unilab.cuda.placement import gpu_of, is_pinned, pin, place
from unilab.cuda.pretend_runtime import Generator, Runtime
from unilab.cuda.rules import (
    FROM_HOST_VALUES,
    INDEXING,
    Args,
    CudaRules,
    Kwargs,
    Violation,
    aten,
    tensors_in,
    written_by,
)

_NO_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "lift_fresh"}
_MOVES = (Tensor.to, Tensor.cpu, Tensor.cuda, Tensor.type_as)
_PROPERTIES = (Tensor.device.__get__, Tensor.is_cuda.__get__, Tensor.is_cpu.__get__)  # type: ignore[attr-defined]


class PretendGpu(CudaRules):
    """Inside `with PretendGpu() as gpu:` torch sees two GPUs. With `warp`, so does Warp, on its CPU device.

    Attributes:
        eager_kernels: By operator, those that were launched one by one.
        replayed_kernels: Those that graphs launched.
        graph_launches: Torch's and Warp's.
        waits: By cause, the times that the host waited for the GPU.
    """

    def __init__(self, warp: bool = True) -> None:
        super().__init__(self.on_violation)
        self.runtime = Runtime(self._wait, self._count_launch, warp)
        self.eager_kernels: Counter[str] = Counter()
        self.replayed_kernels: Counter[str] = Counter()
        self.waits: Counter[str] = Counter()
        self.graph_launches = 0
        self._new_tensors_on: int | None = None  # for an operator that has no tensor to tell it
        self._forced = self._unruled = False

    def __enter__(self) -> Self:
        self.enter_context(self.runtime.installed())
        return super().__enter__()

    def clear_counts(self) -> None:
        for counter in (self.eager_kernels, self.replayed_kernels, self.waits):
            counter.clear()
        self.graph_launches = 0

    @contextlib.contextmanager
    def as_device_code(self) -> Iterator[None]:
        """Around code that stands for the GPU's own work. No rule applies to it, and what it makes is on the GPU."""
        before, self._unruled = self._unruled, True
        try:
            yield
        finally:
            self._unruled = before

    def on_violation(self, violation: Violation) -> None:
        """What CUDA would do. A subclass may take note instead, and the operation then runs."""
        if violation.raises:
            raise RuntimeError(f"On a GPU this is an error: {violation.detail}.")
        self._wait(violation.detail)

    def on_result(self, func: OpOverload, inputs: list[Tensor], fresh: list[Tensor]) -> None:
        """For a subclass: an operator has run, and has allocated the `fresh` tensors."""

    def on_gpu(self, tensor: Tensor) -> bool:
        return gpu_of(tensor) is not None

    def is_gpu(self, device: Any) -> bool:
        return device is not None and self.runtime.index(device) is not None

    def _wait(self, cause: str) -> None:
        if self.runtime.capturing is not None:
            raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing: {cause}")
        if self.runtime.sync_debug_mode == "error":
            raise RuntimeError(f"called a synchronizing CUDA operation: {cause}")
        self.waits[cause] += 1

    def _count_launch(self, kernels: Counter[str]) -> None:
        self.graph_launches += 1
        self.replayed_kernels += kernels

    def call_function(self, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        gpu = next((index for x in tensors_in(*args) if (index := gpu_of(x)) is not None), None)
        if gpu is not None and func in _PROPERTIES and not self._unruled:
            return (torch.device("cuda", gpu), True, False)[_PROPERTIES.index(func)]
        if func in _MOVES:
            return self._move(func, args, kwargs)
        if not self._unruled:
            if gpu is not None and func in (Tensor.numpy, Tensor.__array__) and not kwargs.get("force"):
                self.report(
                    Violation("NumPy on the GPU", "NumPy cannot read a tensor that is on the GPU", args[0], raises=True)
                )
            else:
                self.check_function(func, args, kwargs)
        if func is torch.nn.functional.one_hot and gpu is not None:
            classes = (*args, kwargs.get("num_classes", -1))[1]
            if classes > 0:  # the CPU's checks its input on the host, and CUDA's does not
                with self._allocating_on(gpu, forced=True):
                    return (args[0][..., None] == torch.arange(classes)).long()
        if func is Tensor.pin_memory:
            return pin(args[0].clone())
        if kwargs.pop("pin_memory", False):
            return pin(func(*args, **kwargs))

        device = None if func is torch._C._nn._parse_to else kwargs.get("device")
        if device is not None and (gpu := self.runtime.index(device)) is not None:
            kwargs["device"] = "cpu"
        generator = None if self._unruled else kwargs.get("generator")
        if generator is not None and isinstance(generator, Generator) == (gpu is None):
            self.report(Violation("wrong device", "the generator is on another device than the tensor", raises=True))
        if isinstance(generator, Generator) and self.runtime.capturing:
            raise RuntimeError("Attempt to increase offset for a CUDA generator not in capture mode.")
        copies = func in FROM_HOST_VALUES and gpu is not None
        if copies and not any(isinstance(x, Tensor) and self.on_gpu(x) for x in args[func is Tensor.new_tensor :]):
            result = func(*args, **kwargs)  # which may share the caller's memory
            return place(result.detach().clone(), gpu).requires_grad_(result.requires_grad)
        with self._allocating_on(gpu, forced=device is not None):
            result = func(*args, **kwargs)
        return place(result, gpu) if func is Tensor.__deepcopy__ else result

    def _move(self, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Tensor:
        tensor: Tensor = args[0]
        source, dtype, copy, non_blocking = gpu_of(tensor), None, kwargs.pop("copy", False), False
        if func is Tensor.cpu or func is Tensor.cuda:
            target = None if func is Tensor.cpu else self.runtime.index((*args, kwargs.get("device"))[1])
        elif args[1:] and isinstance(args[1], Tensor):
            target, dtype = gpu_of(args[1]), args[1].dtype
        else:
            device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args[1:], **kwargs)
            target = source if device is None else self.runtime.index(device)
        self._check_copy(tensor, target, non_blocking and (target is None or is_pinned(tensor)))
        with self._allocating_on(target, forced=True):
            return tensor.to(dtype or tensor.dtype, copy=copy or target != source)

    def _check_copy(self, source: Tensor, target: int | None, is_async: bool) -> None:
        if not (self._unruled or is_async):
            self.check_copy(source, to_gpu=target is not None)

    @contextlib.contextmanager
    def _allocating_on(self, gpu: int | None, forced: bool) -> Iterator[None]:
        before = self._new_tensors_on, self._forced
        self._new_tensors_on, self._forced = gpu, forced
        try:
            yield
        finally:
            self._new_tensors_on, self._forced = before

    def call_operator(self, func: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        inputs = tensors_in(*args, *kwargs.values())
        if self._unruled:
            for tensor in _allocated(func, inputs, result := func(*args, **kwargs)):
                place(tensor, self.runtime.current)
            return result

        written = written_by(func, args, kwargs)
        gpu = self._check_devices(func, args, kwargs, inputs, written)
        self.check_operator(func, args, kwargs)
        if self._forced or not inputs:
            gpu = self._new_tensors_on
        graph = self.runtime.capturing if gpu is not None and func.namespace == "aten" else None
        with self.runtime.drawing_on(gpu if torch.Tag.nondeterministic_seeded in func.tags else None):
            result = graph.add(func, args, kwargs, gpu, written) if graph else func(*args, **kwargs)

        fresh = _allocated(func, inputs, result)
        for tensor in () if func is aten.lift_fresh.default else fresh:
            place(tensor, gpu)
        name = func.overloadpacket.__name__
        launches = any(x.numel() for x in (*fresh, *written)) and torch.Tag.inplace_view not in func.tags
        if gpu is not None and launches and name not in _NO_KERNEL:
            # CUDA joins tensors in one kernel only if they are all of one type.
            mixed = name in ("cat", "stack") and len({x.dtype for x in inputs}) > 1
            (graph.kernels if graph else self.eager_kernels)[name] += len(args[0]) if mixed else 1
        self.on_result(func, inputs, fresh)
        return result

    def _check_devices(
        self, func: OpOverload, args: Args, kwargs: Kwargs, inputs: list[Tensor], written: list[Tensor]
    ) -> int | None:
        """The GPU on which the operator runs, or None for the host."""
        operator = func.overloadpacket
        if operator is aten.copy_:
            on_host = args[1] if self.on_gpu(args[0]) else args[0]
            is_fill = on_host is args[1] and on_host.ndim == 0 < args[0].ndim
            non_blocking = bool((*args, kwargs.get("non_blocking"))[2])
            self._check_copy(args[1], gpu_of(args[0]), is_fill or (non_blocking and is_pinned(on_host)))
            return gpu_of(args[0])
        gpus = {gpu for x in inputs if (gpu := gpu_of(x)) is not None}
        if not gpus or operator is aten.set_:
            return None
        # A single number on the host may be an operand, and indices are copied over.
        excused = [x for x in inputs if not x.ndim and operator not in (aten.cat, aten.stack)]
        excused += args[1] if operator in INDEXING and self.on_gpu(args[0]) else []
        checked = [x for x in inputs if not any(x is other for other in excused)] + written
        if strays := [x for x in checked if not self.on_gpu(x)]:
            detail = f"a tensor on the host meets one on the GPU, in {operator.__name__}()"
            self.report(Violation("wrong device", detail, strays[0], raises=True))
        elif len(gpus) > 1:
            self.report(Violation("wrong device", f"tensors on two GPUs meet, in {operator.__name__}()", raises=True))
        return min(gpus)


def _allocated(func: OpOverload, inputs: list[Tensor], result: Any) -> list[Tensor]:
    """The results that have memory of their own. `lift_fresh` announces one that was made from the host's values."""
    known = set() if func is aten.lift_fresh.default else {id(x.untyped_storage()) for x in inputs}
    return [x for x in tensors_in(result) if id(x.untyped_storage()) not in known]
