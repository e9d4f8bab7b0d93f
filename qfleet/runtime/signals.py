"""Turns Ctrl-C, SIGTERM and a closed terminal into a request to save and stop."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

_SAME_REQUEST_SECONDS = 0.3  # wrappers such as `timeout` pass on a signal that the whole group already got


@contextlib.contextmanager
def _handled_by(handler: Callable[[int, Any], None]) -> Iterator[None]:
    before = {}
    if threading.current_thread() is threading.main_thread():
        under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        numbers = [signal.SIGINT, signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP])]
        before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, old in before.items():
            signal.signal(number, signal.SIG_DFL if old is None else old)


@contextlib.contextmanager
def held_back() -> Iterator[None]:
    """Deliver a signal only afterwards. During a fork, Python would swallow what its handler raises."""
    received: list[int] = []
    try:
        with _handled_by(lambda number, _: received.append(number)):
            yield
    finally:
        if received:
            signal.raise_signal(received[0])


class StopRequest:
    """The first signal sets `received`, and a later one raises KeyboardInterrupt. So does the first while `at_once`
    holds, which is until there is something to save. Only the main thread gets signals."""

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self.at_once = True
        self._pid, self._received_at = os.getpid(), 0.0

    def _handle(self, number: int, _: object) -> None:
        if os.getpid() != self._pid:  # a forked child, which should end as it would without this handler
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        elif self.received is None:
            self.received, self._received_at = signal.Signals(number), time.monotonic()
            if self.at_once:
                raise KeyboardInterrupt
        elif number != signal.SIGHUP and time.monotonic() > self._received_at + _SAME_REQUEST_SECONDS:
            raise KeyboardInterrupt

    def listening(self) -> contextlib.AbstractContextManager[None]:
        return _handled_by(self._handle)
