"""`Layout`: what an env observes and how it is driven, as plain names and numbers."""

import dataclasses
from collections.abc import Mapping


@dataclasses.dataclass(frozen=True)
class Layout:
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
