"""Ctrl-C, SIGTERM, and SIGHUP or Ctrl-Break, while a queue is worked."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import FrameType
from typing import Any

from ._patching import reset_in_task
from ._report import logger


class SecondSignal(KeyboardInterrupt):
    """Cuts the attempts in flight. Unlike other exceptions, asyncio lets it through at once."""


class _Hold:
    """Keeps back these signals, unless the program handles them itself."""

    def __init__(self) -> None:
        usual: dict[int, Any] = {
            signal.SIGINT: signal.default_int_handler,
            signal.SIGTERM: signal.SIG_DFL,
        }
        if sys.platform == "win32":
            usual[signal.SIGBREAK] = signal.SIG_DFL
        else:
            usual[signal.SIGHUP] = signal.SIG_DFL
        self._usual = {each: it for each, it in usual.items() if signal.getsignal(each) is it}
        self.process = os.getpid()
        self.stops: list[Callable[[], None]] = []
        self.received: list[int] = []
        for each in self._usual:
            signal.signal(each, self._receive)

    def restore(self) -> None:
        for each, usual in self._usual.items():
            if signal.getsignal(each) == self._receive:
                signal.signal(each, usual)

    def _receive(self, number: int, _: FrameType | None) -> None:
        if os.getpid() != self.process:
            # A child that a handler has forked inherits this function, but has no work to finish.
            self.restore()
            return signal.raise_signal(number)
        self.received.append(number)
        if len(self.received) > 1:
            raise SecondSignal
        for stop in self.stops:
            stop()
        logger().warning(
            "stopping once the attempts in flight have ended; signal again not to wait"
        )


# The workers in one event loop share it.
_hold: _Hold | None = None
# Work inside a handler is part of an attempt in flight, and must go on.
_is_working: ContextVar[bool] = ContextVar("doggedly.is_working", default=False)


@contextlib.contextmanager
def graceful_signals(stop: Callable[[], None], *, in_loop: bool) -> Iterator[Callable[[], object]]:
    """Has a signal call `stop`, and take its course once the last such block has ended. Gives a
    function that says whether that is yet to come.

    An attempt that is cut may have taken effect, which would make a failure of a healthy job.
    """
    global _hold
    on_main_thread = threading.current_thread() is threading.main_thread()
    is_held = on_main_thread and _hold is not None and _hold.process == os.getpid()
    if not on_main_thread or (is_held and (_is_working.get() or not in_loop)):
        yield lambda: False
        return
    hold = _hold = _hold if _hold and is_held else _Hold()
    hold.stops.append(stop)
    token, has_failed = _is_working.set(True), False
    try:
        if hold.received:
            stop()
        yield lambda: hold.received and hold.stops
    except Exception:
        has_failed = True  # The signal would hide the error.
        raise
    finally:
        reset_in_task(token)
        hold.stops.remove(stop)
        if not hold.stops:
            _hold = None
            hold.restore()
            if hold.received and not has_failed:
                signal.raise_signal(hold.received[-1])
