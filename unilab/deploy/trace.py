"""Turns code that works in place, on views of shared memory, into pure functions that ONNX can hold.

The code runs as usual. Meanwhile each element of memory has a *slot*, which says what result of what operation it is.
An element with no slot is a constant. Views, copies and selections only move slots about, and leave no operation.
"""

import bisect
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from unilab.common.torch_internals import OpOverload, tree_map_only, untraced
from unilab.cuda.rules import Args, CudaRules, Kwargs, Violation, aten, tensors_in, written_by

Tensors = dict[str, Tensor]

_CONSTANT = -1
# The arguments that hold the data. If the other tensors are constants, such an operator only moves elements.
_MOVES = {
    **dict.fromkeys(("cat", "stack", "clone", "index", "index_select", "gather", "repeat", "masked_fill"), (0,)),
    "copy": (0, 1),
    "where": (1, 2),
    "index_copy": (0, 3),
}
_IGNORE_VALUES = ("zero", "zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full", "new_empty")


class Function(torch.nn.Module):
    """From named tensors to named tensors.

    Attributes:
        inputs: The names that it reads.
    """

    def __init__(self, program: fx.GraphModule, inputs: list[str]) -> None:
        super().__init__()
        self._program, self.inputs = program, inputs

    def forward(self, values: Mapping[str, Tensor]) -> Tensors:
        return dict(self._program(*(values[name] for name in self.inputs)))


class Trace(CudaRules):
    """Give tensors their sources with `bind`, run the code inside it, and take results out with `node`.

    Attributes:
        on_write: It is told of each tensor that the code has changed.
    """

    def __init__(self, refuse: Callable[[str], None]) -> None:
        """`refuse` hears of what no pure function can do."""
        advice = "Use torch.where in place of a branch on a value, as `unilab check` explains"
        super().__init__(lambda x: refuse(f"{x.detail}. {advice}") if self._reads_a_variable(x) else None)
        self._refuse = refuse
        self.on_write: Callable[[Tensor], None] = lambda tensor: None
        self._graph, self._constants = fx.Graph(), torch.nn.Module()
        self._tables: dict[int, tuple[Tensor, torch.UntypedStorage]] = {}  # the storage keeps its address taken
        self._nodes: list[fx.Node] = []
        self._starts = [0]  # each node's first slot
        self._shapes: dict[fx.Node, torch.Size] = {}
        self._sources: dict[fx.Node, frozenset[str]] = {}
        self._inputs: dict[str, Tensor] = {}

    def bind(self, tensor: Tensor, name: str) -> None:
        """From now on it holds the input of this name, which has its shape and type."""
        with untraced():
            if name not in self._inputs:
                node = self._graph.placeholder(f"input{len(self._inputs)}")
                node.meta["name"], self._sources[node] = name, frozenset([name])
                self._inputs[name] = self._new_slots(node, tensor)
            self._slots(tensor, writable=True).copy_(self._inputs[name])

    def sources(self, tensor: Tensor) -> frozenset[str]:
        """The inputs that it depends on."""
        with untraced():
            return frozenset().union(*(self._sources[self._nodes[x]] for x in self._owners(self._slots(tensor))))

    def part_of(self, tensor: Tensor) -> tuple[str, Tensor] | None:
        """If it only repeats elements of one input: that input, and their flat indices there."""
        with untraced():
            slots = self._slots(tensor).flatten()
            owners = self._owners(slots)
            if len(owners) != 1 or (slots == _CONSTANT).any() or self._nodes[owners[0]].op != "placeholder":
                return None
            return self._nodes[owners[0]].meta["name"], slots - self._starts[owners[0]]

    def node(self, tensor: Tensor) -> fx.Node:
        """Its present value."""
        with untraced():
            slots = self._slots(tensor).flatten()
            if not (owners := self._owners(slots)):
                return self._constant(tensor)
            index, pieces, size = torch.empty_like(slots), [], 0
            for owner in owners:
                first, end = self._starts[owner : owner + 2]
                is_own = (slots >= first) & (slots < end)
                index[is_own] = slots[is_own] - first + size
                pieces.append(self._nodes[owner])
                size += end - first
            if (is_fixed := slots == _CONSTANT).any():
                index[is_fixed] = size + torch.arange(int(is_fixed.sum()))
                pieces.append(self._constant(tensor.flatten()[is_fixed]))
                size += int(is_fixed.sum())
            node = pieces[0] if len(pieces) == 1 else self._call(aten.cat, [self._flat(x) for x in pieces])
            if not index.equal(torch.arange(size)):
                node = self._call(aten.index_select, self._flat(node), 0, self._constant(index))
            return node if self._shapes.get(node) == tensor.shape else self._call(aten.reshape, node, [*tensor.shape])

    def function(self, outputs: Mapping[str, fx.Node]) -> Function:
        """It holds just the operations that these need."""
        needed, unseen = set(), list(outputs.values())
        while unseen:
            if (node := unseen.pop()) not in needed:
                needed.add(node)
                unseen += node.all_input_nodes
        graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
        for node in sorted((x for x in self._graph.nodes if x in needed), key=lambda x: x.op != "placeholder"):
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output({name: copies[node] for name, node in outputs.items()})
        return Function(fx.GraphModule(self._constants, graph), [x.meta["name"] for x in copies if "name" in x.meta])

    def call_operator(self, func: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        self.check_operator(func, args, kwargs)
        if torch.Tag.nondeterministic_seeded in func.tags:
            self._refuse(f"it draws with {func.overloadpacket.__name__}(). Use sim.uniform, sim.normal or parts.noisy")
        targets = written_by(func, args, kwargs) if func._schema.is_mutable else []
        name, options = func.overloadpacket.__name__, {key: x for key, x in kwargs.items() if key != "out"}
        name = name.removesuffix("_") if targets else name
        is_variable = name not in _IGNORE_VALUES and any(map(self._is_variable, tensors_in(*args, *options.values())))
        moved = self._moved(name, args, options, targets) if is_variable else None
        if is_variable and moved is None:  # before it runs, and changes its constants
            operands, keywords = tree_map_only(Tensor, self.node, (args, options))
            node = self._call(getattr(aten, name) if targets else func, *operands, **keywords)
        result = func(*args, **kwargs)
        for index, tensor in enumerate(outputs := targets or tensors_in(result)):
            if is_variable and moved is None:
                is_one = len(outputs) == 1 and isinstance(result, Tensor)
                own = node if is_one else self._call(operator.getitem, node, index)
                slots = self._new_slots(self._call(aten.to, own, tensor.dtype) if targets else own, tensor)
                self._slots(tensor, writable=True).copy_(slots)
            elif moved is not None:
                self._slots(tensor, writable=True).copy_(moved)
            elif self._is_variable(tensor):
                self._slots(tensor).fill_(_CONSTANT)
        for tensor in targets:
            self.on_write(tensor)
        return result

    def _moved(self, name: str, args: Args, options: Kwargs, targets: list[Tensor]) -> Tensor | None:
        places = _MOVES.get(name, ())
        data, others = ([x for i, x in enumerate(args) if (i in places) == is_data] for is_data in (True, False))
        types = {x.dtype for x in tensors_in(*data, *targets)}
        if len(types) != 1 or any(map(self._is_variable, tensors_in(*others, *options.values()))):
            return None
        if not places or not all(tensors_in(x) for x in data):
            return None
        on_slots = [tree_map_only(Tensor, self._slots, x) if i in places else x for i, x in enumerate(args)]
        on_slots = [*on_slots[:2], _CONSTANT] if name == "masked_fill" else on_slots
        moved: Tensor = getattr(aten, name)(*on_slots, **options)
        return moved

    def _slots(self, tensor: Tensor, writable: bool = False) -> Tensor:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in self._tables:
            if not writable or not tensor.numel():
                return torch.full(tensor.shape, _CONSTANT)
            self._tables[storage.data_ptr()] = torch.full((len(storage) // tensor.element_size(),), _CONSTANT), storage
        return self._tables[storage.data_ptr()][0].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _is_variable(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage().data_ptr() in self._tables and bool((self._slots(tensor) != _CONSTANT).any())

    def _reads_a_variable(self, violation: Violation) -> bool:
        with untraced():
            is_read = violation.kind in ("host read", "data-dependent shape") and not violation.fine_on_cpu
            return is_read and violation.tensor is not None and self._is_variable(violation.tensor)

    def _new_slots(self, node: fx.Node, like: Tensor) -> Tensor:
        self._nodes.append(node)
        self._starts.append(self._starts[-1] + like.numel())
        self._shapes[node] = like.shape
        return torch.arange(*self._starts[-2:]).view(like.shape)

    def _owners(self, slots: Tensor) -> list[int]:
        return sorted({bisect.bisect(self._starts, x) - 1 for x in set(slots.flatten().tolist()) - {_CONSTANT}})

    def _call(self, function: Any, *args: Any, **kwargs: Any) -> fx.Node:
        node = self._graph.call_function(function, args, kwargs)
        self._sources[node] = frozenset().union(*(self._sources[x] for x in node.all_input_nodes))
        return node

    def _flat(self, node: fx.Node) -> fx.Node:
        return self._call(aten.reshape, node, [-1])

    def _constant(self, tensor: Tensor) -> fx.Node:
        self._constants.register_buffer(name := f"constant{len(self._sources)}", tensor.detach().clone())
        self._sources[node := self._graph.get_attr(name)] = frozenset()
        return node
