"""Checks settings against a dataclass's type hints, with errors that name the key as the user wrote it."""

import dataclasses
from collections.abc import Container, Iterable, Mapping
from typing import Any, get_type_hints

import pydantic

from unilab.errors import ConfigError, suggest

_CONFIG = pydantic.ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False)


def reject_unknown(given: Iterable[str], known: Iterable[str], prefix: str = "") -> None:
    """Raise `ConfigError`, with a suggestion, for the first of `given` that is not `known`."""
    known = list(known)
    for key in given:
        if key not in known:
            raise ConfigError(f"Unknown setting '{prefix}{key}'. {suggest(key, known)}")


def validated(
    cls: type, values: Mapping[str, Any], prefix: str, given_elsewhere: Container[str] = ()
) -> dict[str, Any]:
    """`values`, converted to the types of the dataclass's fields. `prefix` goes before each key in errors."""
    fields = {field.name: field for field in dataclasses.fields(cls) if field.init}
    reject_unknown(values, fields, prefix)
    hints = get_type_hints(cls, include_extras=True)
    result = {}
    for key, value in values.items():
        try:
            # The tuple lets the config apply to any hint: pydantic refuses one for a bare dataclass.
            adapter = pydantic.TypeAdapter(tuple[hints[key]], config=_CONFIG)  # type: ignore[valid-type]
            (result[key],) = adapter.validate_python((value,))
        except pydantic.ValidationError as error:
            reasons = dict.fromkeys(_reason(problem) for problem in error.errors())
            raise ConfigError(f"Bad value {prefix}{key}={value!r}: {'; or '.join(reasons)}.") from None
    for key, field in fields.items():
        required = field.default is field.default_factory is dataclasses.MISSING
        if required and key not in values and key not in given_elsewhere:
            raise ConfigError(f"The setting '{prefix}{key}' has no default. Give it a value.")
    return result


def plain(value: Any, name: str) -> Any:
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
