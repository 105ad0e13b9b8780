"""Records a function as a CUDA graph or, without a GPU, as a tape."""

import contextlib
import dataclasses
import gc
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from unilab.common.torch_internals import OpOverload
from unilab.cuda import branches
from unilab.cuda.rules import Args, CudaRules, Kwargs, Violation
from unilab.cuda.tape import Tape

Segment = Callable[[], None]
"""It reads and writes tensors whose addresses never change."""

_POOLED_STREAMS = 32  # for each device


class BrokenRuleError(RuntimeError):
    """A segment did what no graph can hold, such as reading a value on the host."""


def record(segment: Segment, device: torch.device, compiled: bool = False) -> Segment:
    """A replay of `segment`. This runs it, and raises `RuntimeError` if it cannot be recorded."""
    if device.type != "cuda":
        with _Taping(lambda violation: None if violation.fine_on_cpu else _refuse(violation)) as taping:
            segment()
        return _playback(taping.tape, compiled)
    lane, callers = _Lane.vacant(device), torch.cuda.current_stream(device)
    # The outer contexts put the caller's device and stream back even if the capture fails.
    with torch.cuda.device(device), torch.cuda.stream(callers):
        # Libraries set themselves up for a stream on first use, which they cannot do during a capture.
        lane.stream.wait_stream(callers)
        try:
            with torch.cuda.stream(lane.stream):
                segment = _warmed_up(segment, compiled)
        finally:
            callers.wait_stream(lane.stream)
        if is_branched := bool(branches.STREAMS) and not compiled:
            with lane.capture() as graph, branches.Branches(_side_streams(device, branches.STREAMS)) as spread:
                segment()
        if not is_branched or spread.missed_kernels:
            with lane.capture() as graph:
                segment()
    return _Replay(graph, lane, segment)


@dataclasses.dataclass
class _Lane:
    """A stream and the graphs that were captured on it, which must be freed together.

    Before torch 2.16, freeing one graph frees cuBLAS's workspace for its stream, which the others still use
    (pytorch/pytorch#193402).
    """

    stream: torch.cuda.Stream
    graphs: list[torch.cuda.CUDAGraph] = dataclasses.field(default_factory=list)

    @staticmethod
    def vacant(device: torch.device) -> "_Lane":
        """One with no live graph, unless all have one. Torch has no new streams: it hands out its own few in turn."""
        for _ in range(_POOLED_STREAMS):
            if (stream := torch.cuda.Stream(device)) not in _lanes:
                break
        return _lanes.setdefault(stream, _Lane(stream))

    @contextlib.contextmanager
    def capture(self) -> Iterator[torch.cuda.CUDAGraph]:
        self.graphs.append(graph := torch.cuda.CUDAGraph())
        with no_garbage_collection(), torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"):
            yield graph


def _side_streams(device: torch.device, count: int) -> list[torch.cuda.Stream]:
    """From another of torch's pools than the lanes', so that no graph frees their workspaces. Always the same ones."""
    pool = {torch.cuda.Stream(device, priority=-1) for _ in range(_POOLED_STREAMS)}
    return sorted(pool, key=lambda stream: stream.cuda_stream)[:count]


_lanes: weakref.WeakValueDictionary[torch.cuda.Stream, _Lane] = weakref.WeakValueDictionary()
_last_replayed_on: dict[torch.device, torch.cuda.Stream] = {}


@dataclasses.dataclass
class _Replay:
    graph: torch.cuda.CUDAGraph
    lane: _Lane
    captured: Segment
    """A graph keeps no memory alive, and a compiled segment alone holds its constants."""

    def __call__(self) -> None:
        """Graphs take turns, even on two of the caller's streams: before torch 2.16, they share cuBLAS's workspaces."""
        stream = torch.cuda.current_stream(device := self.lane.stream.device)
        if (last := _last_replayed_on.setdefault(device, stream)) != stream:
            stream.wait_stream(last)
            _last_replayed_on[device] = stream
        self.graph.replay()


def _warmed_up(segment: Segment, compiled: bool) -> Segment:
    """Run it once, and refuse any wait now: a capture that fails names no cause, and can spoil torch's allocator."""
    with _refusing_waits(), _Taping(_refuse) if compiled else CudaRules(_refuse) as rules:
        segment()
    return _playback(rules.tape, compiled) if isinstance(rules, _Taping) else segment


@contextlib.contextmanager
def _refusing_waits() -> Iterator[None]:
    """Torch's own check, for the waits that `CudaRules` does not know of."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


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


def _playback(tape: Tape, compiled: bool) -> Segment:
    program, memory = tape.finish()
    if compiled:
        program = torch.compile(program, fullgraph=True, dynamic=False, options={"cpp.threads": 1})

    def replay() -> None:
        with torch.inference_mode(False), torch.no_grad():  # another mode would compile it again
            program(*memory)

    if compiled:
        replay()  # which compiles it
    return replay


class _Taping(CudaRules):
    def __init__(self, report: Callable[[Violation], None]) -> None:
        super().__init__(report)
        self.tape = Tape()

    def call_operator(self, func: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        self.check_operator(func, args, kwargs)
        return self.tape.run(func, args, kwargs)


def _refuse(violation: Violation) -> None:
    raise BrokenRuleError(violation.detail)
