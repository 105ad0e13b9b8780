"""State that a task keeps outside `sim.buffer`: in its attributes, and in their lists, dicts and helper objects."""

import collections
import contextlib
import copy
import enum
import logging
import warnings
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from unilab.common.python_state import python_state
from unilab.common.torch_internals import write_count
from unilab.env.step.context import StepContext

_DEPTH = 6
_LONGEST = 1000  # a longer list is taken to be data
_OURS = ("unilab.env.", "unilab.backends.", "unilab.robots.", "unilab.config.inferred")
_OPAQUE = (enum.Enum, Tensor, np.ndarray, type, ModuleType, logging.Logger)


class Slot(NamedTuple):
    owner: Any
    """The dict or the list that holds it."""
    key: Any
    value: Any


def slots(task: object) -> dict[str, Slot]:
    """By paths such as "filter.total" and "goals[0]"."""
    found: dict[str, Slot] = {}
    seen = {id(task)}

    def visit(owner: Any, path: str, is_object: bool, depth: int) -> None:
        for key, value in list(owner.items() if isinstance(owner, dict) else enumerate(owner)):
            name = f"{path}.{key}".lstrip(".") if is_object else f"{path}[{key!r}]"
            found[name] = Slot(owner, key, value)
            if depth and id(value) not in seen and not isinstance(value, _OPAQUE) and not _is_the_envs(value):
                if isinstance(value, dict | list | tuple | collections.deque) and len(value) <= _LONGEST:
                    seen.add(id(value))
                    visit(value, name, False, depth - 1)
                elif isinstance(getattr(value, "__dict__", None), dict):
                    seen.add(id(value))
                    visit(vars(value), name, True, depth - 1)

    visit(vars(task), "", True, _DEPTH)
    return found


def _is_the_envs(value: object) -> bool:
    return type(value).__module__.startswith(_OURS)


def is_own_tensor(value: object, context: StepContext) -> bool:
    """One that the task can change in place, and that is no part of a buffer or of the simulator's state."""
    if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_inference():
        return False
    known = (*context.store.tensors.values(), *context.views.values())
    return all(value.untyped_storage().data_ptr() != x.untyped_storage().data_ptr() for x in known)


def same_values(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and bool(((first == second) | ((first != first) & (second != second))).all())


class AttributeWatch:
    """Tells when a value changes that a graph holds as a constant: a number, a text, or which tensor is meant."""

    def __init__(self, task: object) -> None:
        self._task = task
        self.note()

    def note(self) -> None:
        self._slots = slots(self._task)
        self._sizes = {id(x): (x, len(x)) for x in (vars(self._task), *(slot.owner for slot in self._slots.values()))}
        self._sizes |= {id(x): (x, 0) for _, _, x in self._slots.values() if isinstance(x, dict | list) and not x}
        self._values = self._read()

    def changed(self) -> str | None:
        """The first such value's path. It runs in every step, so it first looks for any other object at all."""
        with contextlib.suppress(LookupError):
            is_whole = all(len(owner) == size for owner, size in self._sizes.values())
            if is_whole and all(owner[key] is value for owner, key, value in self._slots.values()):
                return None
        return next((name for name, value in self._read().items() if value != self._values.get(name)), None)

    def _read(self) -> dict[str, object]:
        containers = (dict, list, tuple)  # their items have slots of their own
        return {
            name: python_state(len(x) if isinstance(x, containers) else x)
            for name, (_, _, x) in slots(self._task).items()
        }


@contextlib.contextmanager
def attributes_restored(context: StepContext) -> Iterator[None]:
    """Around a dry run. Tensors that it changes in place join the store, so that they are checkpointed."""
    task, store, before = context.task, context.store, slots(context.task)
    tensors = {name: (write_count(x), x.clone()) for name, (_, _, x) in before.items() if is_own_tensor(x, context)}
    generators = [(x, x.bit_generator.state) for _, _, x in before.values() if isinstance(x, np.random.Generator)]
    copied = (list, set, collections.deque, np.ndarray)
    contents = {name: copy.copy(x) for name, (_, _, x) in before.items() if isinstance(x, copied)}
    yield
    grown = []
    for name, saved in contents.items():
        value = before[name].value
        if isinstance(value, np.ndarray):
            if value.flags.writeable:
                value[...] = saved
        elif len(value) != len(saved) or isinstance(value, collections.deque):
            grown += [] if python_state(list(value)) == python_state(list(saved)) else [name]
            value.clear()
            (value.update if isinstance(value, set) else value.extend)(saved)
    for name, (owner, key, value) in before.items():
        now = owner.get(key) if value is None and isinstance(owner, dict) else None
        is_new_buffer = any(now is x for x in store.tensors.values())  # allocated on first use, which cannot be undone
        if isinstance(owner, dict | list) and not is_new_buffer:
            owner[key] = value
        if name in tensors and (write_count(value) != tensors[name][0] or not same_values(value, tensors[name][1])):
            store.adopt(f"task/{name}", value.copy_(tensors[name][1]))
    for generator, state in generators:
        generator.bit_generator.state = state
    for name, (owner, key, value) in slots(task).items():  # state that was made on first use will be made again
        is_state = (is_own_tensor(value, context) and write_count(value) > 0) or isinstance(
            getattr(type(task), name, None), int | float
        )
        if name not in before and isinstance(owner, dict) and is_state:
            del owner[key]
    for name in grown:
        message = (
            f"The task changes self.{name} in each step, and no checkpoint can hold it. Keep it in a sim.buffer()."
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)
