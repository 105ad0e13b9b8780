"""Merges settings, and checks them against a dataclass's type hints. An error names the key as the user wrote it."""

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable, Container, Iterable, Mapping
from types import GenericAlias
from typing import Any, ParamSpec, TypeVar, get_args, get_type_hints

import pydantic

from unilab.errors import ConfigError, suggest

Settings = dict[str, Any]
"""Values by name, as a user gave them or as a run stores them. Sections such as "env" are nested."""

_P = ParamSpec("_P")
_T = TypeVar("_T")
_CONFIG = pydantic.ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False)


class ReplacingDict(dict[str, Any]):
    """A dict that replaces the one before it, as a stored setting does its class's default."""


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> Settings:
    """`base` with `changes`. A dict, such as `reward_weights`, changes only the entries that it has."""
    result = dict(base)
    for key, value in changes.items():
        old = result.pop(key, None)  # so that it comes last, and wins where keys are patterns
        old = vars(old) if dataclasses.is_dataclass(old) and not isinstance(old, type) else old
        if isinstance(value, Mapping) and not isinstance(value, ReplacingDict):
            if isinstance(old, Mapping):
                value = merged(old, value)
            elif isinstance(old, list) and value and value.keys() <= set(map(str, range(len(old)))):  # hidden_dims.0=4
                value = [merged({"": x}, {"": value.get(str(i), x)})[""] for i, x in enumerate(old)]
        result[key] = value
    return result


def reject_unknown(given: Iterable[str], known: Iterable[str], prefix: str = "") -> None:
    """Raise `ConfigError`, with a suggestion, for the first of `given` that is not `known`."""
    known = list(known)
    for key in given:
        if key not in known:
            raise ConfigError(f"Unknown setting '{prefix}{key}'. {suggest(key, known)}")


def converted(cls: type, values: Mapping[str, Any], prefix: str) -> Settings:
    """`values`, in the types of the dataclass's fields. `prefix` goes before each key in errors."""
    reject_unknown(values, [field.name for field in dataclasses.fields(cls) if field.init], prefix)
    result = {}
    for key, value in values.items():
        try:
            # The tuple lets the config apply to any hint: pydantic refuses one for a bare dataclass.
            hint: Any = GenericAlias(tuple, (type_hint(cls, key),))
            if isinstance(value, os.PathLike) and str in (hint.__args__[0], *get_args(hint.__args__[0])):
                value = os.fspath(value)
            (result[key],) = pydantic.TypeAdapter(hint, config=_CONFIG).validate_python((value,))
        except pydantic.ValidationError as error:
            reasons = dict.fromkeys(_reason(problem) for problem in error.errors())
            raise ConfigError(f"Bad value {prefix}{key}={value!r}: {'; or '.join(reasons)}.") from None
    return result


def validated(cls: type, values: Mapping[str, Any], prefix: str, given_elsewhere: Container[str] = ()) -> Settings:
    """`converted`, and with a value for each field that has no default."""
    result = converted(cls, values, prefix)
    for field in dataclasses.fields(cls):
        required = field.init and field.default is field.default_factory is dataclasses.MISSING
        if required and field.name not in values and field.name not in given_elsewhere:
            raise ConfigError(f"The setting '{prefix}{field.name}' has no default. Give it a value.")
    return result


def checked_arguments(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Holds a function's arguments to their type hints, as settings are."""
    validating, names = pydantic.validate_call(config=_CONFIG)(function), list(inspect.signature(function).parameters)

    @functools.wraps(function)
    def checked(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        try:
            return validating(*args, **kwargs)
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            key = names[place] if isinstance(place := problem["loc"][0], int) and place < len(names) else place
            raise ConfigError(f"Bad value {key}={problem['input']!r}: {_reason(problem)}.") from None

    return checked


def type_hint(cls: type, name: str) -> Any:
    """Of one field. It is `Any` if it names what only a type checker can see, such as a local class."""
    owner = next(base for base in cls.__mro__ if name in inspect.get_annotations(base))
    alone = {"__annotations__": {name: inspect.get_annotations(owner)[name]}, "__module__": owner.__module__}
    try:
        return get_type_hints(type("Alone", (), alone), localns=dict(vars(owner)), include_extras=True)[name]
    except NameError:
        return Any


def plain(value: object, name: str) -> Any:
    """`value` as dicts, lists, strings and numbers, ready for YAML. `name` is what an error calls it."""
    try:
        return pydantic.TypeAdapter(Any).dump_python(value, mode="json")
    except ValueError as error:
        raise ConfigError(f"Cannot save {name}: {error}. Use numbers, strings, lists and dicts for settings.") from None


def _reason(problem: Mapping[str, Any]) -> str:
    message = problem["msg"].removeprefix("Value error, ").rstrip(".")
    if problem["type"] == "missing":
        return f"entry {problem['loc'][-1]!r} is missing"
    return str(message[0].lower() + message[1:])
