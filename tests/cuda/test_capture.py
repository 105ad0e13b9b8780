"""What a capture guards against on a real GPU."""

import gc
import itertools
import weakref

import pytest
import torch
from torch.profiler import profile

from unilab.cuda.capture import BrokenRuleError, record
from unilab.cuda.pretend import PretendGpu
from unilab.cuda.rules import CudaRules

GPU = torch.device("cuda:0")


@pytest.fixture
def pretend():
    with PretendGpu(warp=False) as gpu:
        yield gpu


@pytest.mark.parametrize(
    "work",
    [
        lambda x: x.masked_fill(x > 0, x[0]),
        lambda x: x.masked_fill(x > 0, 1.0),
        lambda x: x.index_fill(0, x.long(), x[0]),
        lambda x: x.index_fill(0, x.long(), 1.0),
        lambda x: torch.linspace(x[0], 1, 5),
        lambda x: torch.logspace(0, x[0], 5),
        lambda x: x.histc(4),
        lambda x: x.histc(4, 0, 1),
        lambda x: torch.isin(x, x[:18]),
        lambda x: torch.isin(x, x[:19]),
        lambda x: torch.isin(x, x, assume_unique=True),
        lambda x: x.diag().cholesky_inverse(),
        lambda x: x.clone().fill_(x[0]),
        lambda x: x.clamp(x[0], x[1]),
    ],
)
def test_the_rules_name_the_reads_inside_torchs_own_operators(work):
    """The profiler sees below the operators that the rules see."""
    x, named = torch.linspace(0.1, 0.9, 100), []
    with profile() as profiler:
        work(x)
    with CudaRules(named.append):
        work(x)
    assert bool(named) == any(event.name in ("aten::item", "aten::_unique") for event in profiler.events())


@pytest.mark.parametrize(
    "work", [lambda x: x.masked_fill_(x > 0, x.mean()), lambda x: x.__setitem__(x.long(), 0.0), lambda x: x.item()]
)
def test_a_wait_is_named_before_the_capture_begins(pretend, work, monkeypatch):
    x = torch.zeros(1, device=GPU)
    monkeypatch.setattr(torch.cuda, "graph", lambda *_, **__: pytest.fail("it began to capture"))
    with pytest.raises(BrokenRuleError, match="host"):
        record(lambda: work(x), GPU)


def test_torchs_own_check_stops_a_wait_that_no_rule_names(pretend, monkeypatch):
    monkeypatch.setattr(torch.cuda, "graph", lambda *_, **__: pytest.fail("it began to capture"))
    with pytest.raises(RuntimeError, match="called a synchronizing"):
        record(torch.cuda.synchronize, GPU)
    torch.cuda.synchronize()  # the check is off again


def test_a_compiled_segment_lives_as_long_as_its_graph(pretend, monkeypatch):
    total, compiled = torch.zeros(3, device=GPU), []

    def with_a_constant(program, **_):
        constant = torch.ones(3, device=GPU)
        compiled.append(weakref.ref(constant))
        return lambda *memory: total.add_(constant)

    monkeypatch.setattr(torch, "compile", with_a_constant)
    replay = record(lambda: total.add_(1), GPU, compiled=True)
    gc.collect()
    total.zero_()
    replay()
    assert total.tolist() == [1, 1, 1]
    del replay
    gc.collect()
    assert compiled[0]() is None


@pytest.fixture
def captured_on(pretend, monkeypatch):
    """Streams come from a pool, as torch's do. It lists each capture's stream, and a weak reference to its graph."""
    pool, graph, captures = itertools.cycle([torch.cuda.Stream() for _ in range(32)]), torch.cuda.graph, []

    def noting(new, stream, **options):
        captures.append((stream, weakref.ref(new)))
        return graph(new, stream, **options)

    new = torch.cuda.Stream
    monkeypatch.setattr(torch.cuda, "Stream", lambda device, priority=0: new(device) if priority else next(pool))
    monkeypatch.setattr(torch.cuda, "graph", noting)
    return captures


def test_no_capture_takes_the_stream_of_a_live_graph(captured_on):
    live = record(lambda: None, GPU)
    for _ in range(70):
        record(lambda: None, GPU)
    assert captured_on[0][0] not in [stream for stream, _ in captured_on[1:]]
    assert [graph() for _, graph in captured_on if graph()] == [live.graph]


def test_graphs_that_must_share_a_stream_are_freed_together(captured_on):
    live = [record(lambda: None, GPU) for _ in range(32)]
    record(lambda: None, GPU)
    assert captured_on[-1][1]() is not None
    live.clear()
    assert not any(graph() for _, graph in captured_on)


def test_graphs_on_two_of_the_callers_streams_take_turns(pretend, monkeypatch):
    first, second, waits = record(lambda: None, GPU), record(lambda: None, GPU), []
    usual, other = torch.cuda.current_stream(GPU), torch.cuda.Stream()
    first()
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: other)
    monkeypatch.setattr(other, "wait_stream", waits.append)
    second()
    second()
    assert waits == [usual]
