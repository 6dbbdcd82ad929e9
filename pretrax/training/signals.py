"""Holding back SIGTERM and Ctrl-C until the run has been saved."""

import contextlib
import signal
import threading
from collections.abc import Iterator

from pretrax.errors import Stopped

# Slurm sends SIGUSR2 ahead of a sweep's time limit.
STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2)


@contextlib.contextmanager
def deferred_stop() -> Iterator[list[int]]:
    """Yields a list that a signal is put in, and passes that signal on at the end.

    A second Ctrl-C acts at once. A second SIGTERM does not: schedulers repeat theirs.
    """
    received: list[int] = []

    def hold(number: int, frame: object) -> None:
        if number == signal.SIGINT and received:
            raise KeyboardInterrupt
        received.append(number)

    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = STOPS if on_main_thread else ()
    handlers = {number: signal.signal(number, hold) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if received:
        for each in dict.fromkeys(received):
            signal.raise_signal(each)
        raise Stopped("Stopped by a signal. Run the same command to go on.")
