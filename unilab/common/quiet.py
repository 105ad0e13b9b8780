"""Holds back a logger's messages for a while."""

import contextlib
import logging
from collections.abc import Iterator


@contextlib.contextmanager
def quiet_log(name: str, below: int = logging.ERROR) -> Iterator[None]:
    log = logging.getLogger(name)
    level = log.level
    log.setLevel(max(below, level))
    try:
        yield
    finally:
        log.setLevel(level)
