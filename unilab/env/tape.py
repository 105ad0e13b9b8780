"""The torch operations of one call, with none of its Python: the CPU's stand-in for a graph, and what is compiled."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from unilab.env.host_access import HostAccess

_aten = torch.ops.aten


class Tape(TorchDispatchMode):
    """Runs `segment` once. Like a graph, it keeps the addresses of the tensors that were there before the call.

    Raises `RuntimeError` if the segment needs the host.
    """

    def __init__(self, segment: Callable[[], None]) -> None:
        super().__init__()
        self._graph = fx.Graph()
        self._nodes: dict[int, tuple[fx.Node, Tensor]] = {}  # by id, which holding the tensor keeps from being reused
        self._memory: dict[tuple[int, torch.dtype], tuple[fx.Node, Tensor]] = {}
        with self, HostAccess(_refuse):
            segment()
        self._graph.output(None)

    def replayer(self, compiled: bool = False) -> Callable[[], None]:
        program: Callable[..., None] = fx.GraphModule(torch.nn.Module(), self._graph)
        memory = [block for _, block in reversed(self._memory.values())]
        if compiled:
            program = torch.compile(program, fullgraph=True, dynamic=False, options={"cpp.threads": 1})

        def replay() -> None:
            with torch.inference_mode(False), torch.no_grad():  # another mode would compile it again
                program(*memory)

        return replay

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands, options = tree_map_only(Tensor, self._node, (args, dict(kwargs or {})))
        result = func(*args, **(kwargs or {}))
        out = options.pop("out", None)
        func = _aten.clone.default if func is _aten.lift_fresh.default else func
        node = self._graph.call_function(func if out is None else func.overloadpacket, operands, options)
        if out is not None:
            node = self._graph.call_function(_aten.copy_.default, (out, node))
        if isinstance(result, Tensor):
            self._nodes[id(result)] = node, result
        for index, part in enumerate(result) if isinstance(result, list | tuple) else ():
            self._nodes[id(part)] = self._graph.call_function(operator.getitem, (node, index)), part
        return result

    def _node(self, tensor: Tensor) -> fx.Node:
        """Each block of memory is one input, and tensors are its views, so the compiler sees where they overlap."""
        if id(tensor) not in self._nodes:
            storage = tensor.untyped_storage()
            if (key := (storage.data_ptr(), tensor.dtype)) not in self._memory:
                block = torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(storage)
                with self._graph.inserting_before():  # first
                    self._memory[key] = self._graph.placeholder(f"memory{len(self._memory)}"), block
            node, block = self._memory[key]
            if tensor.is_contiguous() and tensor.numel() == block.numel():
                node = self._graph.call_function(_aten.view.default, (node, list(tensor.shape)))
            else:
                layout = list(tensor.shape), list(tensor.stride()), tensor.storage_offset()
                node = self._graph.call_function(_aten.as_strided.default, (node, *layout))
            self._nodes[id(tensor)] = node, tensor
        return self._nodes[id(tensor)][0]


def _refuse(kind: str, detail: str, _: Any) -> None:
    raise RuntimeError(f"{detail}; `unilab check` gives the line and the fix")
