"""Saves and restores what a task or a learner has changed in its attributes, where that is not in a buffer."""

import ast
import collections
import contextlib
import dataclasses
import enum
import operator
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unilab.common.python_state import Slot
from unilab.common.secrets import secret_in
from unilab.config.configurable import BEFORE_POST_INIT
from unilab.config.task_settings import RECORD
from unilab.env.learned_state import KINDS, LearnedState
from unilab.env.step.context import StepContext
from unilab.env.task_attributes import attributes, is_own_tensor, same_values

Stored = tuple[str, Any]
"""A kind, and contents that load with `weights_only=True`."""

_GROWING = (list, dict, set, collections.deque)
_CONTAINERS = {"tuple": tuple, "list": list, "dict": dict}


class AttributeState:
    """It works on the objects that `owner` had when it was set up, so a load never writes into another."""

    def __init__(self, owner: Any, context: StepContext, others: Collection[object] = ()) -> None:
        """The `others` hold their own state."""
        self._context, self._name = context, "The task" if owner is context.task else type(owner).__name__
        settings = {RECORD, BEFORE_POST_INIT, *(field.name for field in dataclasses.fields(owner))}
        self._known, skipped = attributes(owner, others), set(map(id, others))
        own = {name: slot for name, slot in self._known.items() if id(slot.value) not in skipped}
        self.learned = LearnedState(own)
        self._first = {
            name: slot
            for name, slot in own.items()
            if name.partition(".")[0].partition("[")[0] not in settings and isinstance(slot.owner, dict | list)
        }
        self._contents = {name: x for name, slot in self._first.items() if (x := self._read(slot.value)) is not None}
        inside = tuple(f"{name}." for name in self.learned.parts)
        self._items = {
            name: _items(slot.value)
            for name, slot in self._first.items()
            if isinstance(slot.value, _GROWING) and not name.startswith(inside)
        }
        # The objects that may gain attributes, by their paths.
        self._objects = {"": vars(owner)} | {
            name.rpartition(".")[0]: slot.owner for name, slot in self._first.items() if name.endswith(f".{slot.key}")
        }

    def save(self) -> dict[str, Stored]:
        saved, refilled = self.learned.save(), tuple(f"{name}[" for name in self._items if self._has_grown(name))
        for name, slot in (self._first | self._gained()).items():
            owner, key, first = slot
            try:
                if self.learned.covers(name, slot) or name.startswith(refilled):
                    continue
                if name not in self._first or owner[key] is not first:
                    saved[name] = self._encode(owner[key], first)
                elif name in self._contents and self._has_changed(name):
                    saved[name] = "in place", self._read(first)
                elif f"{name}[" in refilled:
                    saved[name] = "refilled", self._encode(_items(first), None)
            except (TypeError, LookupError):
                message = f"{self._name} has changed self.{name}, which no checkpoint can hold. Keep it in a buffer."
                warnings.warn(message, RuntimeWarning, stacklevel=2)
        return saved

    def load(self, saved: Mapping[str, Stored]) -> None:
        for name, (owner, key, value) in self._gained().items():
            with contextlib.suppress(TypeError):  # what cannot be saved stays
                if self._encode(value, None) and name not in saved:
                    del owner[key]
        refilled = tuple(f"{name}[" for name, (kind, _) in saved.items() if kind == "refilled")
        for name, (owner, key, first) in self._first.items():
            if (name not in saved and self.learned.covers(name, self._first[name])) or name.startswith(refilled):
                continue
            kind, contents = saved.get(name, ("", None))
            with contextlib.suppress(IndexError):
                owner[key] = first if kind in ("", "in place", "refilled") else self._decode(saved[name], first)
            if name in self._items and (kind == "refilled" or self._has_grown(name)):
                _refill(first, self._decode(contents, None) if kind == "refilled" else self._items[name])
            if name in self._contents and (kind == "in place" or self._has_changed(name)):
                _write(first, contents if kind == "in place" else self._contents[name])
        for name in saved.keys() - self._first.keys():
            path, _, key = name.rpartition(".")
            if path in self._objects and saved[name][0] not in ("in place", "refilled", *KINDS):
                self._objects[path][key] = self._decode(saved[name], None)
        self.learned.load(saved)

    def fitting(self, saved: Mapping[str, Stored]) -> dict[str, Stored]:
        """Without the tensors that have another shape now, as those with a row for each env may."""

        def fits(name: str, kind: str, contents: Any) -> bool:
            now = self._known[name].value if name in self._known else None
            then = contents[0] if kind == "tensor" else contents
            return not (isinstance(now, Tensor | np.ndarray) and isinstance(then, Tensor)) or now.shape == then.shape

        return {name: stored for name, stored in saved.items() if fits(name, *stored)}

    def _gained(self) -> dict[str, Slot]:
        found = {
            f"{path}.{key}".lstrip("."): Slot(owner, key, value)
            for path, owner in self._objects.items()
            for key, value in owner.items()
        }
        return {name: slot for name, slot in found.items() if name not in self._known and not callable(slot.value)}

    def _read(self, value: object) -> Any:
        """A copy of what can change in place, or None."""
        if isinstance(value, np.random.Generator):
            return repr(value.bit_generator.state)
        if isinstance(value, np.ndarray) and value.dtype.kind in "buif" and value.flags.writeable:
            return torch.tensor(value.copy())
        return value.detach().clone() if isinstance(value, Tensor) and is_own_tensor(value, self._context) else None

    def _has_grown(self, name: str) -> bool:
        """Whether a container has other items than by assignment to those that it had."""
        now, first = self._first[name].value, self._items[name]
        if isinstance(now, dict):
            return list(now) != [key for key, _ in first]
        return len(now) != len(first) or (not isinstance(now, list) and not all(map(operator.is_, now, first)))

    def _has_changed(self, name: str) -> bool:
        now, first = self._read(self._first[name].value), self._contents[name]
        return now is not None and not (same_values(now, first) if isinstance(now, Tensor) else now == first)

    def _encode(self, value: Any, first: object) -> Stored:
        if isinstance(value, str) and secret_in(value):
            raise TypeError
        if value is None or type(value) in (bool, int, float, str):
            return "plain", value
        if path := next((name for name, slot in self._known.items() if slot.value is value), None):
            return "same as", path
        if isinstance(value, enum.Enum) and type(value) is type(first):
            return "member", value.name
        if isinstance(value, Tensor):
            return "tensor", (value.detach().clone(), value.device == self._context.sim.device)
        if isinstance(value, np.ndarray | np.generic):
            return "array" if isinstance(value, np.ndarray) else "scalar", torch.tensor(np.array(value).copy())
        if type(value) in (tuple, list):
            return type(value).__name__, [self._encode(item, None) for item in value]
        if type(value) is dict:
            return "dict", [self._encode(item, None) for item in value.items()]
        raise TypeError

    def _decode(self, stored: Stored, first: Any) -> Any:
        kind, contents = stored
        if kind in _CONTAINERS:
            return _CONTAINERS[kind](self._decode(item, None) for item in contents)
        if kind in ("array", "scalar"):
            return contents.numpy().copy()[... if kind == "array" else ()]
        if kind == "tensor":
            return contents[0].to(self._context.sim.device if contents[1] else "cpu", copy=True)
        if kind == "same as":
            return self._known[contents].value if contents in self._known else first
        return type(first)[contents] if kind == "member" else contents


def curriculum_of(saved: Mapping[str, Stored]) -> dict[str, Stored]:
    """What does not belong to single envs: counters, and choices of a stage."""
    return {name: stored for name, stored in saved.items() if _is_for_all_envs(*stored)}


def _is_for_all_envs(kind: str, contents: Any) -> bool:
    if kind in ("tuple", "dict"):  # a list may have an item for each env
        return all(_is_for_all_envs(*item) for item in contents)
    return kind in ("plain", "scalar", "member", "same as") or (kind == "tensor" and not contents[0].ndim)


def networks_of(saved: Mapping[str, Stored]) -> dict[str, Stored]:
    """The task's networks and optimisers. An earlier checkpoint has a network's tensors one by one."""
    return {x: saved[x] for x in saved if saved[x][0] in KINDS or "._parameters[" in x or "._buffers[" in x}


def _items(container: Any) -> list[Any]:
    return list(container.items() if isinstance(container, dict) else container)


def _refill(container: Any, items: list[Any]) -> None:
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(
        dict(items) if isinstance(container, dict) else items
    )


def _write(target: Any, contents: Any) -> None:
    if isinstance(target, np.random.Generator):
        with contextlib.suppress(ValueError):  # the rarer generators keep arrays
            target.bit_generator.state = ast.literal_eval(contents)
    elif isinstance(target, np.ndarray):
        target[...] = contents.numpy()
    else:
        target.detach().copy_(contents)
