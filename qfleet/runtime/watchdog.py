"""Ends code that freezes in this process."""

import signal
import sys
import threading
from typing import Self

from qfleet.runtime.transport import Frozen

_TICK_SECONDS = 0.5


class Watchdog:
    """Raises RunFailed in the main thread when `watch` has not been called again for too long.

    It counts timer ticks, so time spent suspended does not count. It needs SIGALRM: off the main thread, under a
    debugger, or where the caller has an alarm of its own, it does nothing.
    """

    def __init__(self, timeout_seconds: float, part: object = None) -> None:
        self._timeout_seconds = timeout_seconds
        self._armed = False
        self.watch(part)

    def watch(self, part: object) -> None:
        """`part` now has the thread; None is never blamed."""
        self._part, self._ticks = part, 0

    def _tick(self, *_: object) -> None:
        self._ticks += 1
        if self._part is not None and self._ticks * _TICK_SECONDS > self._timeout_seconds and sys.gettrace() is None:
            part = self._part
            self.watch(None)
            raise Frozen(part, self._timeout_seconds)

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGALRM) == signal.SIG_DFL:
            self._armed = True
            signal.signal(signal.SIGALRM, self._tick)
            signal.setitimer(signal.ITIMER_REAL, _TICK_SECONDS, _TICK_SECONDS)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._armed:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
