"""The pretend GPU keeps CUDA's rules, as PyTorch's documentation states them."""

import gc

import pytest
import torch

from unilab.cuda.capture import record
from unilab.cuda.pretend import PretendGpu


@pytest.fixture
def pretend():
    with PretendGpu(warp=False) as gpu:
        yield gpu


def test_tensors_keep_their_device_and_torch_is_left_as_it_was():
    before = torch.cuda.is_available(), torch.Generator
    with PretendGpu(warp=False):
        x = torch.arange(4.0, device="cuda:1")
        layer = torch.nn.Linear(4, 2).to("cuda:1")
        layer(x).sum().backward()
        assert {y.device for y in (x[1:], x.sum(), x.new_zeros(2), layer.weight.grad)} == {torch.device("cuda:1")}
        assert x.cpu().device.type == "cpu" and x.cpu().numpy().tolist() == [0, 1, 2, 3]
    assert (torch.cuda.is_available(), torch.Generator) == before and x.device.type == "cpu"


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + torch.ones(3),
        lambda x: x + torch.ones(3, device="cuda:1"),
        lambda x: torch.stack([x[0], torch.tensor(1.0)]),
        lambda x: torch.ones(3)[x.long()],
        lambda x: x.numpy(),
        lambda x: x.uniform_(generator=torch.Generator()),
    ],
)
def test_what_cuda_refuses_is_refused(pretend, mistake):
    with pytest.raises(RuntimeError, match="On a GPU this is an error"):
        mistake(torch.ones(3, device="cuda"))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("work", "waits"),
    [
        (lambda x: x.sum().item(), 1),
        (lambda x: bool(x[0]), 1),
        (lambda x: x.tolist(), 1),
        (lambda x: x.cpu(), 1),
        (lambda x: x[x > 0], 1),
        (lambda x: x[[0, 2]], 1),
        (lambda x: x.nonzero(), 1),
        (lambda x: x.new_tensor(0.5), 1),
        (lambda x: x.copy_(torch.ones(3)), 1),
        (lambda x: torch.linalg.inv(x.diag()), 1),
        (lambda x: x.masked_fill(x > 0, x[0]), 1),
        (lambda x: x.masked_fill_(x > 0, x.mean()), 1),
        (lambda x: x.index_fill(0, x.long(), x[0]), 1),
        (lambda x: torch.linspace(0, x[0], 5, device="cuda"), 1),
        (lambda x: x.histc(4), 1),
        (lambda x: torch.isin(x, x.repeat(4)), 1),
        (lambda x: x[:, None].cholesky_solve(x.diag()), 1),
        (lambda x: x.__setitem__(x.long(), 0.0), 1),
        (lambda x: x.masked_fill(x > 0, torch.tensor(0.5)), 0),
        (lambda x: x.histc(4, 0, 1), 0),
        (lambda x: torch.isin(x, x), 0),
        (lambda x: x * torch.tensor(0.5), 0),
        (lambda x: torch.where(x > 0, x, 0.0)[x.long()], 0),
        (lambda x: torch.ones(3).sum().item(), 0),
        (lambda x: torch.zeros(3, pin_memory=True).copy_(x, non_blocking=True), 0),
    ],
)
def test_waits_are_counted(pretend, work, waits, mode):
    x = torch.ones(3, device="cuda")
    with mode():
        work(x)
    assert pretend.waits.total() == waits


def test_a_graph_keeps_addresses_and_python_numbers(pretend):
    held = {"x": torch.zeros(2, device="cuda"), "step": 1.0}
    first, graph = held["x"], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        held["x"].add_(held["step"])
    assert first.tolist() == [0, 0]  # a capture runs nothing
    held |= {"x": torch.zeros(2, device="cuda"), "step": 5.0}
    pretend.clear_counts()
    graph.replay()
    assert (pretend.eager_kernels.total(), pretend.replayed_kernels.total(), pretend.graph_launches) == (0, 1, 1)
    assert (first.tolist(), held["x"].tolist()) == ([1, 1], [0, 0])
    del first
    with pytest.raises(RuntimeError, match="has been freed"):
        graph.replay()


def test_a_graph_may_reshape_a_result_in_place(pretend):
    vector, matrix, total = (torch.ones(shape, device="cuda") for shape in [(3,), (3, 2), (2,)])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        total += vector @ matrix  # which ends in a squeeze_
    graph.replay()
    assert total.tolist() == [4, 4]


def test_a_wait_spoils_a_capture(pretend):
    x = torch.ones(1, device="cuda")
    with pytest.raises(RuntimeError, match="capturing"), torch.cuda.graph(torch.cuda.CUDAGraph(), torch.cuda.Stream()):
        x.item()


def test_a_graph_cannot_hold_a_draw_from_a_generator_of_ones_own(pretend):
    generator, x = torch.Generator("cuda"), torch.ones(1, device="cuda")
    with pytest.raises(RuntimeError, match="generator"), torch.cuda.graph(torch.cuda.CUDAGraph(), torch.cuda.Stream()):
        x.uniform_(generator=generator)


def leave_a_graph_as_garbage():
    cycle = [torch.cuda.CUDAGraph()]
    cycle.append(cycle)
    del cycle
    return [[] for _ in range(100_000)]  # enough to set the collector off


def test_the_collector_would_spoil_a_capture_and_is_kept_out_of_torchs(pretend):
    with (
        pytest.raises(RuntimeError, match="freed during"),
        torch.cuda.graph(torch.cuda.CUDAGraph(), torch.cuda.Stream()),
    ):
        leave_a_graph_as_garbage()
    record(leave_a_graph_as_garbage, torch.device("cuda:0"))
    assert gc.isenabled()


def test_a_warp_array_stays_on_the_gpu_after_warp_copies_one_to_the_host(warp_cpu):
    import warp as wp

    with PretendGpu():
        array = wp.zeros(3, device=wp.device_from_torch("cuda:1"))
        array.numpy()
        assert wp.to_torch(array).device == torch.device("cuda:1")


def test_the_collector_is_kept_out_of_warps_captures(warp_cpu):
    from support import Box, build

    with PretendGpu():
        backend = build(Box(), backend="mjwarp").backend
        backend._capture(leave_a_graph_as_garbage)
    assert gc.isenabled()


def test_physics_on_the_second_gpu_is_launched_there(warp_cpu):
    from support import Box, build, constant

    with PretendGpu() as gpu:
        env = build(Box(), backend="mjwarp", device="cuda:1")
        assert env.step(constant(env)).reward.device.index == 1 and gpu.runtime.current == 0
