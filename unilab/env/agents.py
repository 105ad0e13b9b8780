"""Checks the agents that a task adds: their names, and that each action column belongs to exactly one."""

import operator
import re
from collections.abc import Iterable, Mapping

from unilab.errors import TaskError

Agents = Mapping[str, tuple[int, ...]]
"""Each agent's action columns, by its name."""

MAX_AGENTS = 256


def checked_columns(name: str, actions: Iterable[int], earlier: Agents) -> tuple[int, ...]:
    """A name also names files and columns of a log, so it is plain, and differs from others by more than case."""
    if not isinstance(name, str) or not re.fullmatch(r"[\w-]{1,64}", name):
        raise TaskError("setup", f"An agent cannot be called {name!r}. Use up to 64 letters, digits, _ and -.")
    if name in ("policy", "critic"):
        raise TaskError("setup", f"{name!r} is a built-in observation group, so it cannot name an agent. Rename it.")
    if name.casefold() in map(str.casefold, earlier):
        raise TaskError("setup", f"The agent {name!r} is added twice. Give each a name of its own.")
    if len(earlier) == MAX_AGENTS:
        raise TaskError("setup", f"{name!r} is one agent more than the limit of {MAX_AGENTS}. Merge some.")
    try:
        columns = tuple(map(operator.index, actions))
    except TypeError:
        columns = ()
    if not columns:
        raise TaskError("setup", f"The agent {name!r} has actions={actions!r}. List its columns, as in [0, 1, 2].")
    return columns


def column_owners(agents: Agents, num_actions: int) -> list[str]:
    """The agent of each action column, or nothing for a task with no agents."""
    owners: dict[int, str] = {}
    for name, columns in agents.items():
        for column in columns:
            if not 0 <= column < num_actions:
                problem = f"The agent {name!r} has action column {column}, and the task has {num_actions} actions."
                raise TaskError("setup", f"{problem} Use columns from 0 to {num_actions - 1}, or set num_actions.")
            if column in owners:
                who = f"{name!r} twice" if owners[column] == name else f"both {owners[column]!r} and {name!r}"
                raise TaskError("setup", f"Action column {column} is given to {who}. Give each column to one agent.")
            owners[column] = name
    if agents and (left := [column for column in range(num_actions) if column not in owners]):
        raise TaskError("setup", f"The action columns {left} belong to none of {list(agents)}. Give each to an agent.")
    return [owners[column] for column in sorted(owners)]
