"""Picks a model's parts by name or by regular expression."""

import re
from collections.abc import Iterable, Mapping, Sequence

from unilab.errors import ConfigError, suggest

PerJoint = float | dict[str, float]
"""One value for all joints, or values by regular expression, of which the last to match wins."""


def matches(pattern: str, names: Iterable[str], asked_by: str) -> list[str]:
    """An exact name is taken as it is. Anything else is a regular expression for whole names."""
    names = list(names)
    if not isinstance(pattern, str):
        raise ConfigError(f"{asked_by} has {pattern!r}. Give a name or a regular expression, as text.")
    try:
        return [pattern] if pattern in names else [name for name in names if re.fullmatch(pattern, name)]
    except re.error as error:
        raise ConfigError(f"{asked_by} has {pattern!r}, which is not a regular expression: {error}.") from None


def select(patterns: Sequence[str], names: Iterable[str], asked_by: str, kind: str) -> list[str]:
    """In the order of the patterns, and within one in that of `names`. Each pattern must match."""
    names, chosen = list(names), []
    for pattern in patterns:
        if not (found := matches(pattern, names, asked_by)):
            raise ConfigError(f"{asked_by} has {pattern!r}, which matches no {kind}. {suggest(pattern, names)}")
        chosen += found
    return list(dict.fromkeys(chosen))


def any_of(names: Iterable[str]) -> str:
    """A regular expression for just these."""
    return "|".join(map(re.escape, names))


def per_joint(
    setting: PerJoint | None, inferred: Mapping[str, float], asked_by: str, kind: str = "driven joint"
) -> dict[str, float]:
    """The `inferred` value of each joint, unless the user's setting gives one."""
    values = {joint: float(value) for joint, value in inferred.items()}
    for pattern, value in ({".*": setting} if isinstance(setting, int | float) else setting or {}).items():
        values |= dict.fromkeys(select([pattern], values, asked_by, kind), value)
    return values
