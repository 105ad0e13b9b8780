"""Turns Ctrl-C, SIGTERM and SIGHUP into a request to stop in good order."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP")


@contextlib.contextmanager
def stop_requests(message: str, received: list[str], then: Callable[[], object] = lambda: None) -> Iterator[list[str]]:
    """Adds the name of each signal to `received`, and calls `then`. A second Ctrl-C is obeyed at once.

    Outside the main thread this does nothing. An ignored signal, as under nohup, stays ignored.
    """
    numbers = [x for x in signal.Signals if x.name in _NAMES and threading.current_thread() is threading.main_thread()]
    previous = {x: handler for x in numbers if (handler := signal.getsignal(x)) not in (None, signal.SIG_IGN)}

    def request(number: int, _frame: object) -> None:
        received.append(signal.Signals(number).name)
        then()
        # A second SIGTERM changes nothing: Slurm and torchrun each send one.
        signal.signal(signal.SIGINT, previous.get(signal.SIGINT, signal.SIG_IGN))
        with contextlib.suppress(OSError):  # the terminal may be gone
            os.write(2, f"\n{message}\n".encode())  # `print` may be what the signal interrupted

    try:
        for number in previous:
            signal.signal(number, request)
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
