"""Standard output and error that outlive their reader, as with `unilab train | head` or a closed terminal."""

import contextlib
import os
from collections.abc import Callable
from typing import Any, TextIO


class SafeStream:
    """Once a write has failed, `is_lost` is set, and all further output is dropped."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self.is_lost = stream, False

    def write(self, text: str) -> int:
        self._attempt(lambda: self._stream.write(text))
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _attempt(self, work: Callable[[], object]) -> None:
        try:
            work()
        except OSError:
            self.is_lost = True
            with contextlib.suppress(OSError), open(os.devnull, "w") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), self._stream.fileno())  # or Python would fail to flush it at exit
