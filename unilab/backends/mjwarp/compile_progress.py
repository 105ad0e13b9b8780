"""Shows that Warp is compiling kernels, which would otherwise look like a hang, and times it."""

import contextlib
import re
import sys
import warnings
from collections.abc import Iterator

import warp as wp

_SECONDS_BETWEEN_LINES = 5.0


class CompileProgress:
    """A `warp.Logger`. Kernels that come from the cache print nothing."""

    def __init__(self) -> None:
        self.seconds, self._modules, self._due = 0.0, 0, 0.0

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        with wp.ScopedLogger(self), wp.ScopedLogLevel(wp.LOG_INFO):
            yield

    def info(self, message: str) -> None:
        if compiled := re.search(r"took ([\d.]+) ms +\(compiled\)", message):
            self.seconds += float(compiled[1]) / 1000
            self._modules += 1
            if self.seconds >= self._due:
                self._due = self.seconds + _SECONDS_BETWEEN_LINES
                done = f"{self._modules} done in {self.seconds:.0f} s"
                print(f"Compiling Warp's kernels for this model, which are then cached: {done}.", file=sys.stderr)

    debug = info

    def warning(self, message: str, category: type[Warning] | None = None, stacklevel: int = 1) -> None:
        warnings.warn(message, category, stacklevel=stacklevel)

    def error(self, message: str) -> None:
        print(f"Warp: {message}", file=sys.stderr)
