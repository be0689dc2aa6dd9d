"""Waits and time limits, for threads, asyncio and trio; and the loop for coroutines."""

from __future__ import annotations

import sys
from _thread import allocate_lock

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Awaitable, Callable
    from types import TracebackType
    from typing import Any

    from ._native import Attempt, Call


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


async def _slot(call: Call) -> None:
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


async def ready(call: Call, step: Any) -> bool:
    """Waits until a try may leave, or the call has stopped. `step` is what `call.step()` gave."""
    while not isinstance(step, bool):
        if isinstance(step, float):
            await sleep(step)
        else:
            await (_slot(call) if step is None else step)
        step = call.step()
    return step


async def drive(call: Call, function: Any, args: Any, kwargs: Any) -> Any:
    """Makes the tries of a coroutine function."""
    try:
        while (step := call.step()) is True or await ready(call, step):
            try:
                if (seconds := call.time_left) is None:
                    result = await function(*args, **kwargs)
                else:
                    with time_limit(seconds):
                        result = await function(*args, **kwargs)
            except Exception as error:
                call.failed(error)
            else:
                if call.returned(result):
                    return result
        result = call.outcome()
        return await result if hasattr(result, "cr_await") else result
    except BaseException:
        call.close()
        raise


async def drive_from(call: Call, first: Any, function: Any, args: Any, kwargs: Any) -> Any:
    """Takes over the call of a plain function that turned out to return a coroutine."""
    made = [first]
    return await drive(call, lambda: made.pop() if made else function(*args, **kwargs), (), {})


class AsyncAttempts:
    """What `async for` makes of `attempts()`."""

    __slots__ = ("_call",)

    def __init__(self, call: Call) -> None:
        self._call = call

    def __aiter__(self) -> AsyncAttempts:
        return self

    async def __anext__(self) -> Attempt:
        call = self._call
        try:
            if not call.goes_on():
                raise StopAsyncIteration
            if (step := call.step()) is not True and not await ready(call, step):
                call.outcome()
        except BaseException:
            call.close()
            raise
        seconds = call.time_left
        return call.attempt(None if seconds is None else time_limit(seconds))
