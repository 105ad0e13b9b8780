"""The pretend GPU's `torch.cuda`: devices, generators, streams, events and graphs. And its link to Warp."""

import contextlib
import functools
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import psutil
import torch
from torch import Tensor

from unilab.common.torch_internals import OpOverload, untraced
from unilab.cuda import branches
from unilab.cuda.placement import gpu_of, place
from unilab.cuda.rules import Args, Kwargs
from unilab.cuda.tape import Tape, flat_view
from unilab.errors import ConfigError

GPUS = 2
_HostGenerator = torch.Generator


class Generator(_HostGenerator):
    """One that is on a GPU. For the host, the constructor gives an ordinary one."""

    def __new__(cls, device: Any = "cpu") -> Any:
        return super().__new__(cls) if torch.device(device).type == "cuda" else _HostGenerator()

    def __init__(self, device: Any = "cpu") -> None:
        pass


class Stream:
    """All work happens at once, so there is no order to keep."""

    def __init__(self, runtime: "Runtime", device: Any = None, priority: int = 0) -> None:
        self.device, self.cuda_stream = torch.device("cuda", runtime.index(device) or 0), id(self)
        self.synchronize, self.is_capturing = runtime.synchronize, lambda: runtime.capturing is not None
        self.record_event = functools.partial(Event, runtime)

    def wait_stream(self, other: "Stream | Event") -> None:
        pass

    wait_event = wait_stream


class Event:
    """Is reached only after a few queries, since the host runs ahead of a GPU."""

    def __init__(self, runtime: "Runtime") -> None:
        self._runtime, self._queries_left = runtime, 0

    def record(self, stream: Stream | None = None) -> None:
        self._queries_left = 2

    def query(self) -> bool:
        self._queries_left -= 1
        return self._queries_left < 0

    def synchronize(self) -> None:
        self._runtime.synchronize()
        self._queries_left = 0


class Graph:
    """A tape that behaves as a CUDA graph does: its capture changes nothing, and it keeps no memory alive."""

    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime
        self.kernels: Counter[str] = Counter()

    def __del__(self) -> None:
        self._runtime.graphs_freed += 1

    @contextlib.contextmanager
    def capture(self, stream: Stream, **_: Any) -> Iterator[None]:
        runtime = self._runtime
        runtime.synchronize()
        self._gpu, self._tape = stream.device.index, Tape()
        self._overwritten: list[tuple[Tensor, Tensor]] = []
        runtime.capturing = self
        try:
            with runtime.unspoilt():
                yield
        finally:
            runtime.capturing = None
            with plain_torch():
                while self._overwritten:
                    tensor, before = self._overwritten.pop()
                    tensor.data.copy_(before)
        with plain_torch():
            self._program, memory = self._tape.finish()
            # A number on the host becomes a constant of its kernel.
            self._memory = [
                x.clone() if gpu_of(x) is None else (weakref.ref(x.untyped_storage()), x.dtype) for x in memory
            ]
        del self._tape

    def add(self, func: OpOverload, args: Args, kwargs: Kwargs, gpu: int | None, written: list[Tensor]) -> Any:
        if gpu != self._gpu:
            raise RuntimeError(f"CUDA error: {func} ran on cuda:{gpu} while cuda:{self._gpu} was capturing")
        self._overwritten += [(x.detach(), x.clone()) for x in written]  # an alias keeps its shape after a squeeze_
        return self._tape.run(func, args, kwargs)

    def replay(self) -> None:
        self._runtime.launch(self.kernels)
        with plain_torch(), self._runtime.drawing_on(self._gpu):
            self._program(*(x if isinstance(x, Tensor) else self._still_there(*x) for x in self._memory))

    @staticmethod
    def _still_there(memory: "weakref.ref[torch.UntypedStorage]", dtype: torch.dtype) -> Tensor:
        if (storage := memory()) is None:
            raise RuntimeError("CUDA error: a graph uses memory that has been freed")
        return flat_view(storage, dtype)


class Runtime:
    """
    Attributes:
        current: The GPU that "cuda" stands for.
        capturing: The torch graph that is being captured.
    """

    def __init__(self, wait: Callable[[str], None], launched: Callable[[Counter[str]], None], warp: bool) -> None:
        self._wait, self._launched, self._with_warp = wait, launched, warp
        self.current, self.graphs_freed = 0, 0
        self.capturing: Graph | None = None
        self.sync_debug_mode = "default"
        self._generators = [_HostGenerator() for _ in range(GPUS)]
        self._warp_gpu: int | None = None

    def index(self, device: Any) -> int | None:
        """Of the GPU that `device` names, or None for the host."""
        if device is None or isinstance(device, int):
            return self.current if device is None else device
        device = torch.device(device)
        return None if device.type != "cuda" else self.current if device.index is None else device.index

    def synchronize(self, device: Any = None) -> None:
        self._wait("it synchronises with the GPU")

    def launch(self, kernels: Counter[str]) -> None:
        if self.capturing is not None:
            raise RuntimeError("CUDA error: a graph was launched while another was being captured")
        self._launched(kernels)

    @contextlib.contextmanager
    def unspoilt(self) -> Iterator[None]:
        """Around a capture."""
        freed = self.graphs_freed
        yield
        if self.graphs_freed != freed:
            raise RuntimeError("CUDA error: a graph was freed during a capture, which invalidates the capture")

    @contextlib.contextmanager
    def drawing_on(self, gpu: int | None) -> Iterator[None]:
        """Around an operator that is to use a GPU's default generator."""
        if gpu is None:
            yield
            return
        hosts = torch.get_rng_state()
        torch.set_rng_state(self._generators[gpu].get_state())
        try:
            yield
        finally:
            self._generators[gpu].set_state(torch.get_rng_state())
            torch.set_rng_state(hosts)

    @contextlib.contextmanager
    def _using(self, device: Any) -> Iterator[None]:
        before = self.current
        self._set_device(device)
        try:
            yield
        finally:
            self.current = before

    def _set_device(self, device: Any) -> None:
        self.current = self.index(device) or 0

    def _generator(self, device: Any) -> torch.Generator:
        return self._generators[self.index(device) or 0]

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Stand in for the parts of torch and Warp that talk to a driver."""
        import torch._dynamo  # it inspects `torch.cuda` when it is imported, which any operator may set off

        grouped = torch._C._group_tensors_by_device_and_dtype
        stream = functools.cache(functools.partial(Stream, self))
        devices = {
            "is_available": lambda: True,
            "device_count": lambda: GPUS,
            "current_stream": lambda device=None: stream(self.index(device)),
            "synchronize": self.synchronize,
        }
        cuda = {
            "CUDAGraph": functools.partial(Graph, self),
            "graph": Graph.capture,
            "Stream": functools.partial(Stream, self),
            "Event": functools.partial(Event, self),
            "stream": lambda stream: self._using(stream.device),
            "device": self._using,
            "current_device": lambda: self.current,
            "set_device": self._set_device,
            "is_current_stream_capturing": lambda: self.capturing is not None,
            "get_sync_debug_mode": lambda: self.sync_debug_mode,
            "set_sync_debug_mode": functools.partial(setattr, self, "sync_debug_mode"),
            "get_device_name": lambda device=None: "a pretend GPU",
            "mem_get_info": lambda device=None: (psutil.virtual_memory().available, psutil.virtual_memory().total),
            "manual_seed_all": lambda seed: [generator.manual_seed(seed) for generator in self._generators],
            "get_rng_state": lambda device="cuda": self._generator(device).get_state(),
            "set_rng_state": lambda state, device="cuda": self._generator(device).set_state(state),
        }

        def group(tensors: Any, *options: Any) -> Any:
            """As optimisers do, but by the devices that the tensors claim."""
            groups: Any = grouped(tensors, *options)
            return {(part[0][0][0].device, dtype): part for (_, dtype), part in groups.items()}

        replacements: dict[Any, dict[str, Any]] = {
            torch: {"Generator": Generator, "compile": _refuse_to_compile},
            torch.cuda: devices | cuda,
            branches: {"has_kernels": lambda stream: False},
            torch.accelerator: devices | {"current_accelerator": lambda check_available=False: torch.device("cuda")},
            torch._C: {"_group_tensors_by_device_and_dtype": group},
            **(self._warp() if self._with_warp else {}),
        }
        with contextlib.ExitStack() as stack:
            for module, names in replacements.items():
                for name, replacement in names.items():
                    stack.callback(setattr, module, name, getattr(module, name))
                    setattr(module, name, replacement)
            yield

    def _warp(self) -> dict[Any, dict[str, Any]]:
        """Warp's CPU device plays the GPU that was last asked for. So use one device at a time with Warp."""
        import mujoco_warp  # noqa: F401  (so that it is not imported under a false belief)
        import warp

        warp.config.log_level = max(warp.config.log_level, warp.LOG_WARNING)
        real = dict(vars(warp))

        def get_device(name: Any = None) -> Any:
            return real["get_device"]("cpu" if isinstance(name, str) else name)

        def device_from_torch(device: torch.device | str) -> Any:
            self._warp_gpu = self.index(device)  # not in get_device, which Warp itself calls for a copy to the host
            return real["get_device"]("cpu")

        def to_torch(array: Any) -> Tensor:
            return place(real["to_torch"](array), self._warp_gpu)

        def from_torch(tensor: Tensor, **options: Any) -> Any:
            if gpu_of(tensor) != self._warp_gpu:
                raise RuntimeError(f"A Warp kernel was handed a tensor from another device, {tensor.device}")
            with plain_torch():
                return real["from_torch"](tensor, **options)

        def capture_launch(graph: Any, stream: Stream | None = None) -> None:
            if stream and stream.device.index != self.current:  # the default stream has one handle on every GPU
                raise RuntimeError(f"CUDA error: a Warp graph of {stream.device} was launched on cuda:{self.current}")
            self.launch(Counter())
            real["capture_launch"](graph)

        @contextlib.contextmanager
        def capture() -> Iterator[Any]:
            with self.unspoilt(), real["ScopedCapture"]() as scope:
                yield scope

        devices = {"get_device": get_device, "device_from_torch": device_from_torch, "is_cuda_available": lambda: True}
        tensors = {"to_torch": to_torch, "from_torch": from_torch}
        graphs = {"capture_launch": capture_launch, "ScopedCapture": capture, "stream_from_torch": lambda x: x}
        return {warp: devices | tensors | graphs}


def _refuse_to_compile(*_: Any, **__: Any) -> None:
    raise ConfigError("The pretend GPU cannot run torch.compile. Drop env.compile=true, or --pretend-gpu.")


@contextlib.contextmanager
def plain_torch() -> Iterator[None]:
    """Inside it, tensors are on the CPU, as they really are."""
    with untraced(), torch.inference_mode(False), torch.no_grad():
        yield
