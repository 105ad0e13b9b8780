"""Records a function as a CUDA graph or, without a GPU, as a tape."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any

import torch

from unilab.common.torch_internals import OpOverload
from unilab.cuda.rules import Args, CudaRules, Kwargs, Violation
from unilab.cuda.tape import Tape

Segment = Callable[[], None]
"""It reads and writes tensors whose addresses never change."""


class BrokenRuleError(RuntimeError):
    """A segment did what no graph can hold, such as reading a value on the host."""


def record(segment: Segment, device: torch.device, compiled: bool = False) -> Segment:
    """A replay of `segment`. This runs it, and raises `RuntimeError` if it cannot be recorded."""
    if device.type != "cuda":
        return _tape(segment, compiled)
    graph, stream, callers = torch.cuda.CUDAGraph(), torch.cuda.Stream(device), torch.cuda.current_stream(device)
    # The outer contexts put the caller's device and stream back even if the capture fails.
    with torch.cuda.device(device), torch.cuda.stream(callers):
        # Libraries set themselves up for a stream on first use, which they cannot do during a capture.
        stream.wait_stream(callers)
        try:
            with torch.cuda.stream(stream):
                if compiled:
                    segment = _tape(segment, compiled)
                else:
                    with CudaRules(_refuse):  # which names a host read, where a failed capture gives an error code
                        segment()
        finally:
            callers.wait_stream(stream)
        with no_garbage_collection(), torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            segment()
    return graph.replay


@contextlib.contextmanager
def no_garbage_collection() -> Iterator[None]:
    """Around a capture, by torch or by Warp. Freeing an old graph or array in the middle of one would spoil it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _tape(segment: Segment, compiled: bool) -> Segment:
    with _Taping() as taping:
        segment()
    program, memory = taping.tape.finish()
    if compiled:
        program = torch.compile(program, fullgraph=True, dynamic=False, options={"cpp.threads": 1})

    def replay() -> None:
        with torch.inference_mode(False), torch.no_grad():  # another mode would compile it again
            program(*memory)

    if compiled:
        replay()  # which compiles it
    return replay


class _Taping(CudaRules):
    def __init__(self) -> None:
        super().__init__(lambda violation: None if violation.fine_on_cpu else _refuse(violation))
        self.tape = Tape()

    def call_operator(self, func: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        self.check_operator(func, args, kwargs)
        return self.tape.run(func, args, kwargs)


def _refuse(violation: Violation) -> None:
    raise BrokenRuleError(violation.detail)
