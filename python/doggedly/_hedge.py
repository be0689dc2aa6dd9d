"""One try and its hedge, side by side."""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from typing import Any

from ._driver import ready
from ._native import Call
from ._waiting import on_trio, sleep


async def race(call: Call, work: Callable[[], Awaitable[Any]]) -> Any:
    """The first result of either copy, or else the first copy's error. The loser is cancelled."""
    if (delay := call.hedge_delay) is None:
        result = await work()
    else:
        result = await _Race(call, work, delay).run()
    call.race_won()
    return result


class _Race:
    def __init__(self, call: Call, work: Callable[[], Awaitable[Any]], delay: float) -> None:
        self._call, self._work, self._delay = call, work, delay
        self._decided: Any = sys.modules["trio"].Event() if on_trio() else asyncio.Event()
        self._in_flight = 0
        self._results: list[Any] = []
        self._errors: list[BaseException] = []

    async def run(self) -> Any:
        await (self._on_trio() if on_trio() else self._on_asyncio())
        if self._results:
            return self._results[0]
        raise self._errors.pop(0)

    async def _on_trio(self) -> None:
        async with sys.modules["trio"].open_nursery() as nursery:
            nursery.start_soon(self._first)
            nursery.start_soon(self._second)
            await self._decided.wait()
            nursery.cancel_scope.cancel()

    async def _on_asyncio(self) -> None:
        tasks = [asyncio.create_task(self._first())]
        # Most tries are never hedged, so the second task is not made until it is due.
        timer = asyncio.get_running_loop().call_later(
            self._delay, lambda: tasks.append(asyncio.create_task(self._copy()))
        )
        try:
            await self._decided.wait()
        finally:
            timer.cancel()
            if losers := [task for task in tasks if task.cancel()]:
                await asyncio.wait(losers)
        if not (self._results or self._errors):
            await tasks[0]  # Something else cancelled it.

    async def _first(self) -> None:
        await self._try(self._errors.append)

    async def _second(self) -> None:
        await sleep(self._delay)
        await self._copy()

    async def _copy(self) -> None:
        if self._decided.is_set() or not (copy := self._call.hedged()):
            return
        try:
            if await ready(copy, copy.step()):
                await self._try(copy.failed)
        finally:
            copy.close()

    async def _try(self, report: Callable[[Exception], object]) -> None:
        self._in_flight += 1
        try:
            self._results.append(await self._work())
        except Exception as error:
            report(error)
        finally:
            self._in_flight -= 1
            if self._results or not self._in_flight:
                self._decided.set()
