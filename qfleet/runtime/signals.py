"""Turns Ctrl-C and SIGTERM into a request to save and stop."""

import signal
import threading
import time
from typing import Any, Self

_SAME_REQUEST_SECONDS = 0.3  # wrappers such as `timeout` pass on a signal that the whole group already got


class StopRequest:
    """The first signal sets `received`; a later one raises KeyboardInterrupt. Only the main thread gets signals."""

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self._received_at = 0.0
        self._handlers_before: dict[signal.Signals, Any] = {}

    def _handle(self, number: int, _: object) -> None:
        if self.received is None:
            self.received, self._received_at = signal.Signals(number), time.monotonic()
        elif time.monotonic() > self._received_at + _SAME_REQUEST_SECONDS:
            raise KeyboardInterrupt

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._handlers_before = {n: signal.signal(n, self._handle) for n in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._handlers_before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
