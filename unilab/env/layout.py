"""`Layout`: what an env observes and how it is driven, as plain names and numbers."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import NotRequired, TypedDict

from unilab.errors import ConfigError, suggest


@dataclasses.dataclass(frozen=True)
class Layout:
    """The names, places and shapes of an env's observations and actions: `env.layout`."""

    observations: Mapping[str, Mapping[str, slice]]
    """By group and term, the term's columns in one frame, or its channels in an image."""
    history: Mapping[str, int]
    """The frames in each group, oldest first."""
    shapes: Mapping[str, tuple[int, ...]]
    """Of each group, without the batch: (columns of all frames,) or (channels, height, width)."""
    num_actions: int
    action_limit: float
    dt: float
    """Seconds per action."""
    agents: Mapping[str, tuple[int, ...]]
    """Each agent's action columns. It is empty for a single agent."""

    def newest_columns(self, group: str) -> dict[str, range]:
        """By term, its columns in the whole of a flat group, in the newest frame."""
        older = self.shapes[group][0] - self.shapes[group][0] // self.history[group]
        return {term: range(older + x.start, older + x.stop) for term, x in self.observations[group].items()}


class PlainLayout(TypedDict):
    """As a run stores it."""

    observations: dict[str, dict[str, int]]
    """By group and term, in order, the term's width."""
    history: dict[str, int]
    shapes: dict[str, list[int]]
    num_actions: int
    action_limit: float
    dt: float
    agents: NotRequired[dict[str, list[int]]]


def from_plain(plain: PlainLayout) -> Layout:
    def places(widths: Mapping[str, int]) -> Mapping[str, slice]:
        edges = itertools.pairwise(itertools.accumulate(widths.values(), initial=0))
        return MappingProxyType(dict(zip(widths, itertools.starmap(slice, edges), strict=True)))

    observations = MappingProxyType({group: places(widths) for group, widths in plain["observations"].items()})
    shapes = MappingProxyType({group: tuple(shape) for group, shape in plain["shapes"].items()})
    actions = plain["num_actions"], plain["action_limit"], plain["dt"]
    agents = MappingProxyType({name: tuple(columns) for name, columns in plain.get("agents", {}).items()})
    return Layout(observations, MappingProxyType(dict(plain["history"])), shapes, *actions, agents)


def to_plain(layout: Layout) -> PlainLayout:
    plain = PlainLayout(
        observations={
            g: {name: x.stop - x.start for name, x in terms.items()} for g, terms in layout.observations.items()
        },
        history=dict(layout.history),
        shapes={group: list(shape) for group, shape in layout.shapes.items()},
        num_actions=int(layout.num_actions),
        action_limit=float(layout.action_limit),
        dt=float(layout.dt),
    )
    if layout.agents:
        plain["agents"] = {name: list(columns) for name, columns in layout.agents.items()}
    return plain


def groups_seen_by(
    role: str, shapes: Mapping[str, Sequence[int]], chosen: Sequence[str] | None = None, agents: Iterable[str] = ()
) -> list[str]:
    """Unless others were `chosen`, the "actor" sees "policy" and every image, or else the groups of the `agents`.

    The "critic" sees "critic" if there is one, and else the same.
    """
    for group in chosen or ():
        if group not in shapes:
            raise ConfigError(f"algo.{role}_groups names {group!r}, which the task lacks. {suggest(group, shapes)}")
    if chosen:
        return list(chosen)
    if role == "critic" and "critic" in shapes:
        return ["critic"]
    return list(agents) or ["policy", *(group for group, shape in shapes.items() if len(shape) > 1)]
