"""A recording of torch operations, with none of the Python around them: what a CUDA graph holds, on any device."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from unilab.common.torch_internals import OpOverload, tree_map_only
from unilab.cuda.rules import Args, Kwargs, aten

_Block = tuple[int, torch.dtype]  # an address, and what is stored there


class Tape:
    """Like a graph, it keeps the addresses of the tensors that existed before it, and Python's numbers as constants."""

    def __init__(self) -> None:
        self._graph = fx.Graph()
        self._nodes: dict[int, tuple[fx.Node, Tensor]] = {}  # by id, which holding the tensor keeps from being reused
        self._inputs: dict[_Block, tuple[fx.Node, Tensor]] = {}
        self._made: dict[_Block, fx.Node] = {}

    def run(self, func: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        """Run an operator, and record it."""
        operands, options = tree_map_only(Tensor, self._node, (args, dict(kwargs)))
        result = func(*args, **kwargs)
        out = options.pop("out", None)  # the compiler refuses one that is not contiguous
        func = aten.clone.default if func is aten.lift_fresh.default else func
        node = self._graph.call_function(func if out is None else func.overloadpacket, operands, options)
        if out is not None:
            node = self._graph.call_function(aten.copy_.default, (out, node))
        if isinstance(result, Tensor):
            self._note(result, node)
        for index, part in enumerate(result) if isinstance(result, list | tuple) else ():
            if isinstance(part, Tensor):
                self._note(part, self._graph.call_function(operator.getitem, (node, index)))
        return result

    def finish(self) -> tuple[Callable[..., None], list[Tensor]]:
        """A function that replays the operations, and its arguments: the blocks of memory that they use."""
        self._graph.output(None)
        return fx.GraphModule(torch.nn.Module(), self._graph), [block for _, block in reversed(self._inputs.values())]

    def _note(self, tensor: Tensor, node: fx.Node) -> None:
        self._nodes[id(tensor)] = node, tensor
        if tensor.numel() and _block(tensor) not in self._inputs:
            self._made.setdefault(_block(tensor), node)

    def _node(self, tensor: Tensor) -> fx.Node:
        """Each block of memory is one input, and tensors are its views, so the compiler sees where they overlap."""
        if id(tensor) in self._nodes:
            return self._nodes[id(tensor)][0]
        node, is_whole = self._made.get(key := _block(tensor)), False  # autograd makes aliases that we do not see
        if node is None:
            if key not in self._inputs:
                with self._graph.inserting_before():  # first
                    placeholder = self._graph.placeholder(f"memory{len(self._inputs)}")
                self._inputs[key] = placeholder, flat_view(tensor.untyped_storage(), tensor.dtype)
            node, block = self._inputs[key]
            is_whole = tensor.is_contiguous() and tensor.numel() == block.numel()
        if is_whole:
            node = self._graph.call_function(aten.view.default, (node, list(tensor.shape)))
        else:
            layout = list(tensor.shape), list(tensor.stride()), tensor.storage_offset()
            node = self._graph.call_function(aten.as_strided.default, (node, *layout))
        self._nodes[id(tensor)] = node, tensor
        return node


def flat_view(storage: torch.UntypedStorage, dtype: torch.dtype) -> Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage)


def _block(tensor: Tensor) -> _Block:
    return tensor.untyped_storage().data_ptr(), tensor.dtype
