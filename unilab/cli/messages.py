"""Shows unilab's log, and warnings, as single lines."""

import contextlib
import logging
import sys
import warnings
from collections.abc import Iterator


class _Stderr(logging.Handler):
    """Says each thing once, although a sweep or a benchmark builds many envs."""

    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if record.getMessage() in self._said:
            return
        self._said.add(record.getMessage())
        # Looked up each time, since the live bar swaps it to keep itself below other output.
        print(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage(), file=sys.stderr)


@contextlib.contextmanager
def plain_messages(shown: int) -> Iterator[None]:
    log, handler = logging.getLogger("unilab"), _Stderr()
    level = log.level
    log.addHandler(handler)
    log.setLevel(shown)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: log.warning("%s", message)
            yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
