"""How a task says that its episodes play named clips."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor


class Playlist(NamedTuple):
    """With it, `eval` scores each clip, and the viewer lets you choose one. A clip is its index in `seconds`."""

    seconds: Mapping[str, float]
    """Each clip's length, by its name."""
    play: Callable[["Tensor | int", float | None], None]
    """`play(clips, seconds)`: later episodes play that clip, or each env its own. None is the usual start."""
    place: Callable[[], tuple["Tensor", "Tensor"]]
    """Each env's clip, and its seconds into that."""
    inputs: Callable[[int], "Tensor"] | None = None
    """For a controller that takes the clip as an input: a row for each step."""
