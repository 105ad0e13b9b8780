"""A graph's branches may run in any order that its waits allow. Every such order must give the eager result."""

import contextlib
import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from unilab.cuda import branches
from unilab.cuda.capture import record
from unilab.cuda.pretend import PretendGpu


class Stream:
    """It knows the operations that are sure to be done before its next one."""

    device = "cpu"

    def __init__(self):
        self.done = frozenset()

    def record_event(self):
        return self.done

    def wait_event(self, event):
        self.done |= event

    def wait_stream(self, other):
        self.done |= other.done


class Device(TorchDispatchMode):
    """Notes each operation, with those that it waits for."""

    def __init__(self):
        super().__init__()
        self.stream, self.launches = Stream(), []

    @contextlib.contextmanager
    def on(self, stream):
        before, self.stream = self.stream, stream
        yield
        self.stream = before

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.launches.append((self.stream.done, func, args, kwargs or {}, result))
            self.stream.done |= {len(self.launches) - 1}
        return result

    @torch.no_grad()
    def replay(self, choose):
        results = [x[-1] if isinstance(x[-1], tuple) else x[-1:] for x in self.launches]
        done = set()
        while ready := [i for i, x in enumerate(self.launches) if i not in done and x[0] <= done]:
            done.add(index := choose(ready))
            _, func, args, kwargs, _ = self.launches[index]
            new = func(*args, **kwargs)
            for old, values in zip(results[index], new if isinstance(new, tuple) else [new], strict=True):
                if old is not None and old is not values:
                    old.data.copy_(values)

    def longest_chain(self):
        depths = []
        for before, *_ in self.launches:
            depths.append(1 + max((depths[i] for i in before), default=0))
        return max(depths)


@pytest.fixture
def spread(monkeypatch):
    def capture(work, streams=4):
        device = Device()
        monkeypatch.setattr(torch.cuda, "stream", device.on)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda _: device.stream)
        monkeypatch.setattr(branches, "has_kernels", lambda _: False)
        with device, branches.Branches([Stream() for _ in range(streams)]):
            work()
        assert device.stream.done == set(range(len(device.launches)))
        return device

    return capture


def tangle(memory, seed):
    """Reads and writes of views that overlap in all sorts of ways."""
    draw = random.Random(seed)

    def view():
        row, start = draw.randrange(6), draw.randrange(4)
        return draw.choice(
            [memory[row, start : start + 3], memory[start : start + 3, row], memory[row, start % 2 :: 2]]
        )

    for _ in range(40):
        a, b, c = view(), view(), view()
        draw.choice(
            [
                lambda a, b, c: a.add_(b.sin()),
                lambda a, b, c: torch.mul(b.cos(), c.sum(), out=a),
                lambda a, b, c: a.copy_(torch.stack([b, c]).mean(dim=0)),
                lambda a, b, c: a.copy_(b.sort().values.reshape(3)),
                lambda a, b, c: torch._foreach_mul_([a], 0.5),
                lambda a, b, c: a.fill_(0.3),
            ]
        )(a, b, c)


@pytest.mark.parametrize("held", [40, branches.MAX_HELD_BYTES])
@pytest.mark.parametrize("seed", range(8))
def test_any_order_gives_the_eager_result(spread, monkeypatch, seed, held):
    monkeypatch.setattr(branches, "MAX_HELD_BYTES", held)
    start, other = torch.randn(2, 6, 6, generator=torch.Generator().manual_seed(seed))
    tangle(expected := start.clone(), seed)
    device = spread(lambda: tangle(other, seed))
    for choose in (max, random.Random(seed).choice):
        other.copy_(start)
        device.replay(choose)
        assert other.equal(expected)


def test_batch_norms_running_mean_is_read_after_it_is_written(spread):
    norm, x, seen = torch.nn.BatchNorm1d(2, momentum=1.0), torch.randn(5, 2), torch.zeros(2)
    device = spread(lambda: (norm(x), seen.copy_(norm.running_mean)))
    x += 3
    device.replay(max)
    torch.testing.assert_close(seen, x.mean(dim=0))


@pytest.mark.parametrize(("streams", "chain"), [(4, 5), (2, 10), (1, 20)])
def test_work_on_separate_rows_runs_side_by_side(spread, streams, chain):
    rows, shared = torch.ones(4, 3), torch.ones(3)
    assert spread(lambda: [x.copy_((x * shared).sin().cos() + 1) for x in rows], streams).longest_chain() == chain


def test_a_segment_with_kernels_from_outside_torch_is_captured_in_one_chain(monkeypatch):
    with PretendGpu(warp=False):
        monkeypatch.setattr(branches, "STREAMS", 4)
        total, waits = torch.zeros(1, device="cuda"), []
        monkeypatch.setattr(type(torch.cuda.Stream()), "wait_event", lambda *_: waits.append(1))
        for is_foreign in (False, True):
            with monkeypatch.context() as patch:
                patch.setattr(branches, "has_kernels", lambda _, answer=is_foreign: answer)
                record(lambda: (waits.clear(), total.add_(1).mul_(2)), total.device)
            assert bool(waits) != is_foreign
