"""Spreads a capture over several streams, so that its graph runs independent operations side by side.

A segment is hundreds of kernels that each fill a sliver of a GPU. In one chain, it takes the sum of their latencies.
"""

import collections
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from unilab.common.torch_internals import OpOverload
from unilab.cuda.rules import Args, CudaRules, Kwargs, tensors_in, written_by

STREAMS = 8 if torch.version.cuda and sys.platform == "linux" else 0
"""Elsewhere, torch lacks the bindings that `has_kernels` needs."""
MAX_HELD_BYTES = 2**28
"""No memory is reused until all branches have met, which they do once they have allocated this much."""


class _Operation(NamedTuple):
    number: int
    history: int
    """A bit for itself, and for each operation that is sure to be done before it starts."""
    depth: int
    done: torch.cuda.Event


class _Access(NamedTuple):
    span: range
    writes: bool
    by: _Operation


class Branches(CudaRules):
    """Inside it, each operation goes to one of `streams`, and waits for just those with which it shares memory.

    Attributes:
        missed_kernels: Afterwards: something other than torch launched a kernel, which is in no order with the rest.
    """

    def __init__(self, streams: Sequence[torch.cuda.Stream]) -> None:
        super().__init__(lambda violation: None)
        self._trunk, self._streams = torch.cuda.current_stream(streams[0].device), streams
        self._tails: dict[torch.cuda.Stream, _Operation] = {}
        self._accesses: dict[int, list[_Access]] = collections.defaultdict(list)
        self._held: list[torch.UntypedStorage] = []
        self._count, self._held_bytes, self.missed_kernels = 0, 0, False

    def __enter__(self) -> Self:
        for stream in self._streams:
            stream.wait_stream(self._trunk)
        self.callback(self._join)
        return super().__enter__()

    def call_operator(self, func: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        if func.is_view:
            return func(*args, **kwargs)
        read, written = tensors_in(*args, *kwargs.values()), written_by(func, args, kwargs)
        needed = self._conflicts(read, writes=False) + self._conflicts(written, writes=True)
        stream, history, depth = self._stream_after(needed), 0, 0
        needed += [self._tails[stream]] if stream in self._tails else []
        for earlier in sorted(needed, key=lambda x: -x.number):
            if not history >> earlier.number & 1:
                stream.wait_event(earlier.done)
                history, depth = history | earlier.history, max(depth, earlier.depth)
        with torch.cuda.stream(stream):
            result = func(*args, **kwargs)
        self._tails[stream] = _Operation(self._count, history | 1 << self._count, depth + 1, stream.record_event())
        self._count += 1
        self._held_bytes += sum(x.nbytes for x in tensors_in(result) if _memory(x) not in map(_memory, read))
        self._note(read, False, self._tails[stream])
        self._note(written + tensors_in(result), True, self._tails[stream])
        if self._held_bytes > MAX_HELD_BYTES:
            self._meet()
        return result

    def _conflicts(self, tensors: list[Tensor], writes: bool) -> list[_Operation]:
        spans = [(_span(x), self._accesses[_memory(x)]) for x in tensors]
        pairs = ((span, x) for span, accesses in spans for x in accesses if writes or x.writes)
        return [x.by for span, x in pairs if max(span.start, x.span.start) < min(span.stop, x.span.stop)]

    def _stream_after(self, needed: list[_Operation]) -> torch.cuda.Stream:
        """One whose work it must wait for anyway. Failing that, the one that will be free first."""

        def delay(stream: torch.cuda.Stream) -> int:
            if (tail := self._tails.get(stream)) is None:
                return 0
            return -tail.depth if any(x.history >> tail.number & 1 for x in needed) else tail.depth

        return min(self._streams, key=delay)

    def _note(self, tensors: list[Tensor], writes: bool, operation: _Operation) -> None:
        self._held += [x.untyped_storage() for x in tensors]  # or the allocator would hand it to another operation
        for tensor in tensors:
            self._accesses[_memory(tensor)].append(_Access(_span(tensor), writes, operation))

    def _meet(self) -> None:
        for stream in self._streams:
            for tail in self._tails.values():
                stream.wait_event(tail.done)
        self._held_bytes = 0
        for notes in (self._tails, self._accesses, self._held):
            notes.clear()

    def _join(self) -> None:
        self.missed_kernels = has_kernels(self._trunk)
        for stream in self._streams:
            self._trunk.wait_stream(stream)
        self._held.clear()


def has_kernels(stream: torch.cuda.Stream) -> bool:
    """Whether any have been captured on it."""
    from cuda.bindings import driver

    error, *_, last_nodes = driver.cuStreamGetCaptureInfo(stream.cuda_stream)
    return bool(error or last_nodes)


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _span(tensor: Tensor) -> range:
    """From its first byte to its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start = tensor.data_ptr()
    return range(start, start + (last + 1) * tensor.element_size() * bool(tensor.numel()))
