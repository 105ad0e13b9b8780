"""Snapshots and copies of plain Python values, to tell later whether they were changed."""

from typing import Any, TypeVar

T = TypeVar("T")


class _Same:
    """Equal only to a note of the very same object, which it keeps alive so that its id is not reused."""

    def __init__(self, item: object) -> None:
        self.item = item

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.item is self.item


def python_state(value: object) -> object:
    """A snapshot that compares numbers and text by value, through lists and dicts, and anything else by identity."""
    if isinstance(value, dict):
        return {key: python_state(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [python_state(item) for item in value]
    return repr(value) if isinstance(value, int | float | str) else _Same(value)


def copy_containers(value: T) -> T:
    """New lists, dicts and sets all the way down, around the same other objects."""
    item: Any = value
    if isinstance(item, dict) and type(item).__init__ is dict.__init__:
        item = {key: copy_containers(x) for key, x in item.items()}
    elif type(item) in (list, set):
        item = type(item)(map(copy_containers, item))
    return item
