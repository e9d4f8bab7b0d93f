"""Turns Ctrl-C, SIGTERM and a closed terminal into a request to save and stop."""

import os
import signal
import threading
import time
from typing import Any, Self

_SAME_REQUEST_SECONDS = 0.3  # wrappers such as `timeout` pass on a signal that the whole group already got


class StopRequest:
    """The first signal sets `received`, and a later one raises KeyboardInterrupt. So does the first while `at_once`
    holds, which is until there is something to save. Only the main thread gets signals."""

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self.at_once = True
        self._pid, self._received_at = os.getpid(), 0.0
        self._handlers_before: dict[signal.Signals, Any] = {}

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

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
            numbers = [signal.SIGINT, signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP])]
            self._handlers_before = {number: signal.signal(number, self._handle) for number in numbers}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._handlers_before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
