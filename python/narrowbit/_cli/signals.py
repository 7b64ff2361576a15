"""Lets a command clean up when it is asked to stop, as it does after Ctrl-C."""

import contextlib
import signal
import threading
from collections.abc import Iterator

_STOPPING = (signal.SIGTERM, signal.SIGHUP)


@contextlib.contextmanager
def interrupting_on_signals() -> Iterator[list[int]]:
    """Yields the signals received. One that is ignored, as under nohup, stays so."""
    received: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()
    caught = [one for one in _STOPPING if is_main and signal.getsignal(one) == signal.SIG_DFL]

    def interrupt(number: int, frame: object) -> None:
        received.append(number)
        # `timeout` and shells may send two, and the second would cut the clean-up short.
        if len(received) == 1:
            raise KeyboardInterrupt

    try:
        for one in caught:
            signal.signal(one, interrupt)
        yield received
    finally:
        for one in caught:
            signal.signal(one, signal.SIG_DFL)
