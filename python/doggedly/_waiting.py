"""Waits and time limits, for threads, asyncio and trio."""

from __future__ import annotations

import sys
from _thread import allocate_lock

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Awaitable, Callable
    from types import TracebackType
    from typing import Any

    from ._native import Call


def on_trio() -> bool:
    # trio depends on sniffio, which tells the two apart even when one is the other's guest.
    running = getattr(sys.modules.get("sniffio"), "thread_local", None)
    return getattr(running, "name", None) == "trio"


class time_limit:
    """Cancels what is awaited in its block after some seconds, and raises `error` instead.

    A plain context manager, unlike `asyncio.timeout`, so that `with attempt:` can hold one.
    """

    __slots__ = ("_error", "_scope", "_seconds")

    def __init__(
        self, seconds: float | None, error: Callable[[str], Exception] = TimeoutError
    ) -> None:
        self._seconds = seconds
        self._error = error

    def __enter__(self) -> None:
        if self._seconds is not None:
            make = sys.modules["trio"].move_on_after if on_trio() else _CancelAfter
            self._scope: Any = make(self._seconds)
            self._scope.__enter__()

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._seconds is not None and self._scope.__exit__(kind, error, traceback) and error:
            raise self._error(f"cut short after {self._seconds:.3g}s") from error


class _CancelAfter:
    """trio's `move_on_after`, for asyncio."""

    def __init__(self, seconds: float) -> None:
        import asyncio

        self._task: Any = asyncio.current_task()
        self._cancelled_error = asyncio.CancelledError
        self._seconds = seconds
        self._fired = False

    def __enter__(self) -> None:
        self._earlier = self._cancellations()
        self._timer = self._task.get_loop().call_later(self._seconds, self._fire)

    def _fire(self) -> None:
        self._fired = True
        self._task.cancel()

    def _cancellations(self) -> int:
        return int(self._task.cancelling()) if sys.version_info >= (3, 11) else 0

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: object) -> bool:
        self._timer.cancel()
        if not self._fired:
            return False
        if sys.version_info >= (3, 11):
            self._task.uncancel()
        # A cancellation from outside that came at the same time goes on.
        return isinstance(error, self._cancelled_error) and self._cancellations() <= self._earlier


def slot_signal() -> tuple[Callable[[], None], Callable[[bool, float], bool]]:
    """For a thread that waits for a slot: a function to wake it, and one to block until then."""
    threading = sys.modules.get("threading")
    lock = threading.Lock() if threading else allocate_lock()  # gevent patches only the former.
    lock.acquire()
    return lock.release, lock.acquire


async def slot(call: Call) -> None:
    """Waits until a slot may be free for the call, or until its deadline."""
    event: Any
    if on_trio():
        trio = sys.modules["trio"]
        event, schedule = trio.Event(), trio.lowlevel.current_trio_token().run_sync_soon
    else:
        import asyncio

        event, schedule = asyncio.Event(), asyncio.get_running_loop().call_soon_threadsafe
    try:
        with time_limit(call.on_slot(lambda: schedule(event.set))):
            await event.wait()
    except TimeoutError:
        pass


def sleep(seconds: float) -> Awaitable[None]:
    library = sys.modules["trio"] if on_trio() else __import__("asyncio")
    sleeping: Awaitable[None] = library.sleep(seconds)
    return sleeping
