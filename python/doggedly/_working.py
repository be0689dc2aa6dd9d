"""Calls a handler for the attempts that the worker loop, on its own thread, hands out."""

from __future__ import annotations

import contextlib
import contextvars
import inspect
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any

from . import _native
from ._callables import core_of, is_async, refuse_async_callbacks, refuse_unfit_callbacks
from ._context import skipped
from ._errors import GaveUp
from ._signals import SecondSignal, graceful_signals
from ._waiting import time_limit

if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import SupportsFloat, TypeAlias, TypeVar

    from ._incomplete import Cause
    from ._native import Policy
    from ._options import Duration, Settings
    from ._report import Event

    R = TypeVar("R")
    Handler: TypeAlias = Callable[[Any], R] | Callable[[Any, "Job"], R]

    class CommonOptions(Settings, total=False):
        """What both a queue and a map take."""

        concurrency: int
        rate: str | float | None
        keep_going: bool
        halt_rate: str | float | None
        halt_after: Duration | None
        cost: Callable[[Any], SupportsFloat | None] | None
        max_cost: SupportsFloat | None
        on: type[Exception] | Iterable[type[Exception]] | Callable[[Exception], object] | None
        also: type[Exception] | Iterable[type[Exception]] | Callable[[Exception], object] | None
        on_retry: Callable[[Event], object] | None
        on_give_up: Callable[[Event], object] | None

    class WorkOptions(CommonOptions, total=False):
        """What `Queue` and `Queue.work` take."""

        forever: bool


_SWITCHES = ("forever", "keep_going")
_SETTINGS = ("concurrency", "rate", "max_cost", "halt_rate", "halt_after", *_SWITCHES)
_MOST_CONCURRENCY = 100_000
_PLAIN = frozenset({type(None), str, int, float, dict, list})
#: After an abort, how long to wait for the outcomes that have come in to be stored.
_LAST_WRITE_SECONDS = 5


@dataclass(frozen=True, slots=True)
class Job:
    """What a handler with a second parameter learns of its job."""

    #: The same on every attempt and in every process, so it can serve as an idempotency key.
    id: str
    #: Which attempt this is, from 1.
    attempt: int


class Worker(ABC):
    """One run of the worker loop."""

    #: What the user knows the function, its argument and `run_async` as.
    _words = "handler", "payload", "work_async"

    def __init__(
        self, jobs: Any, handler: Any, policy: Policy | None, options: WorkOptions
    ) -> None:
        self.check(policy, options)
        self._jobs, self._handler, self._policy, self._options = jobs, handler, policy, options
        self._wants_job = wants_job(handler, *self._words[:2])
        refuse_cap_without_cost(options)
        self._cost = options.get("cost")
        #: A sum of costs and how many they are. As one value, threads can lose only a whole sample.
        self._priced = 0.0, 0
        self.name = name_of(handler)
        self._loop: Any = None
        self._stopped = False
        #: What ends the work early, to be raised in the caller's thread.
        self._fault: BaseException | None = None
        #: Further keywords for the loop.
        self.watching: dict[str, Any] = {}
        self.halt: tuple[Cause, str] | None = None
        self.last_error: Exception | None = None
        #: Its message, redacted.
        self.last_failure: str | None = None

    @staticmethod
    def check(policy: Policy | None, options: WorkOptions) -> bool:
        """Refuses a senseless option where it was written. Says whether jobs are idempotent."""
        for foreign in {"upstream", "name"} & options.keys():
            raise TypeError(f"{foreign} is no option here: jobs have their own name and guards")
        concurrency, cost = options.get("concurrency", 1), options.get("cost")
        if not isinstance(concurrency, int) or not 1 <= concurrency <= _MOST_CONCURRENCY:
            raise ValueError(f"concurrency must be a whole number from 1 to {_MOST_CONCURRENCY}")
        if cost is not None and (is_async(cost) or not _accepts(cost, 1)):
            raise TypeError("cost: expected a plain function, as in `lambda result: ...`")
        _settings(options)
        retry_options = _retry_options(options)
        refuse_unfit_callbacks(retry_options)
        try:
            return bool(_native.queue.is_idempotent(policy, retry_options))
        except TypeError as error:
            if "is not a setting" not in str(error):
                raise
            raise TypeError(f"{error}. Jobs also take {', '.join(_SETTINGS)} and cost") from None

    @abstractmethod
    def _payload(self, attempt: Any) -> Any:
        """Begins the attempt, and returns what the handler gets."""

    @abstractmethod
    def _keep(self, attempt: Any, result: Any) -> bytes | None:
        """Returns the JSON to store. An error fails the job, and ends the work."""

    def _failed(self, attempt: Any, error: Exception, message: str) -> None:
        self.last_error, self.last_failure = error, message

    def close(self) -> None:
        """Gives up any attempt in flight, and lets the outcomes that have come in be stored."""
        if self._loop is not None:
            self._loop.abort()
            patience = time.monotonic() + _LAST_WRITE_SECONDS
            while not self._loop.is_over and time.monotonic() < patience:
                time.sleep(0.001)

    def stop(self) -> None:
        self._stopped = True
        if self._loop is not None:
            self._loop.stop()

    def _start(self, is_alone: bool = False) -> None:
        self._loop = _native.queue.Worker(
            self._jobs,
            self._policy,
            {**_retry_options(self._options), "name": self.name},
            _settings(self._options),
            skip_waits=skipped.get() is not None,
            is_alone=is_alone,
            **self.watching,
        )
        if self._stopped:
            self._loop.stop()

    def _end(self) -> Any:
        if self._fault is not None:
            raise self._fault
        counts, self.halt = self._loop.ending()
        return counts

    def _give_up(self, fault: BaseException) -> None:
        self._fault = self._fault or fault
        self.stop()

    def _arguments(self, attempt: Any) -> tuple[Any, ...]:
        payload = self._payload(attempt)
        return (payload, Job(attempt.id, attempt.attempt)) if self._wants_job else (payload,)

    def _returned(self, attempt: Any, result: Any) -> None:
        if status := attempt.unheeded_status():
            problem = f"the {self._words[0]} returned after a refusal with status {status}"
            self._raised(attempt, GaveUp(problem, result))
            return
        # Either mistake would be made again for every job, each time after the work was paid for.
        if self._cost is not None:
            try:
                amount = attempt.charge(self._cost(result) or 0)
                spent, count = self._priced
                self._priced = spent + amount, count + 1
            except Exception as fault:
                self._give_up(fault)
        try:
            kept = self._keep(attempt, result)
        except Exception as fault:
            self._give_up(fault)
            self._raised(attempt, fault)
        else:
            attempt.done(kept)

    def _raised(self, attempt: Any, error: BaseException) -> None:
        if isinstance(error, getattr(sys.modules.get("gevent"), "Timeout", ())):
            # It is no Exception, but neither is it meant to end the program.
            error, error.__cause__ = TimeoutError(f"gevent's Timeout: {error}"), error
        if isinstance(error, Exception):
            spent, count = self._priced
            if count and attempt.is_unpaid:
                attempt.charge(spent / count)
            try:
                message = attempt.failed(error, type(error).__qualname__, _message(error))
                self._failed(attempt, error, message)
            except Exception as fault:
                self._give_up(fault)
        elif isinstance(error, SecondSignal):
            attempt.abandon()
            raise error
        else:
            self._give_up(error)
            attempt.abandon()

    def _refuse(self, attempt: Any, result: Any) -> None:
        """Ends the work, for a handler that returned something in place of doing the job."""
        called, _, asynchronous = self._words
        advice = f"; make it `async def`, or use {asynchronous}" * inspect.isawaitable(result)
        self._give_up(TypeError(f"the {called} left its work undone{advice}"))
        # Of all such things, only a coroutine or a generator is known not to have begun.
        if inspect.iscoroutine(result) or inspect.isgenerator(result):
            result.close()
            attempt.unsent()
        else:
            attempt.abandon()

    def run(self) -> Any:
        """Works on this thread, and on more if the concurrency calls for them."""
        with graceful_signals(self.stop, in_loop=False), contextlib.closing(self):
            if is_async(self._handler):
                return self._run_in_new_loop()
            refuse_async_callbacks(dict(self._options))
            self._start(self._options.get("concurrency", 1) == 1 and not _is_cooperative())
            if _is_cooperative():
                return self._run_greenlets()
            # This thread takes part, so that without concurrency no other thread is involved.
            helpers = [
                threading.Thread(
                    target=contextvars.copy_context().run, args=(self._help,), daemon=True
                )
                for _ in range(self._options.get("concurrency", 1) - 1)
            ]
            for helper in helpers:
                helper.start()
            self._serve()
            for helper in helpers:
                helper.join()
            return self._end()

    def _run_greenlets(self) -> Any:
        gevent, group, taken = import_module("gevent"), import_module("gevent.pool").Group(), None
        bell = import_module("gevent.socket").socket(fileno=self._loop.bell())
        bell.setblocking(True)
        try:
            while taken is not False:
                bell.recv(1)
                while taken := self._loop.take():
                    if not isinstance(taken, _native.queue.JobAttempt):
                        continue
                    if self._options.get("concurrency", 1) == 1:
                        self._make(taken)
                    else:
                        group.add(gevent.spawn(contextvars.copy_context().run, self._make, taken))
        except BaseException:
            self._loop.abort()
            group.kill()
            raise
        finally:
            bell.close()
        return self._end()

    def _help(self) -> None:
        try:
            self._serve()
        except BaseException as fault:
            self._give_up(fault)

    def _serve(self) -> None:
        take, wait = self._loop.take, self._loop.wait
        while (taken := take()) is not False:
            if taken is None:
                wait()
            elif isinstance(taken, _native.queue.JobAttempt):
                self._make(taken)

    def _make(self, attempt: Any) -> None:
        try:
            result = self._handler(*self._arguments(attempt))
        except BaseException as error:
            self._raised(attempt, error)
        else:
            if type(result) not in _PLAIN and (
                inspect.isawaitable(result) or inspect.isgenerator(result)
            ):
                self._refuse(attempt, result)
            else:
                self._returned(attempt, result)

    def _run_in_new_loop(self) -> Any:
        import asyncio  # Slow to import.

        try:
            asyncio.get_running_loop()
        except RuntimeError:
            pass
        else:
            return self._run_beside_loop()
        return asyncio.run(self.run_async())

    @abstractmethod
    def _run_beside_loop(self) -> Any:
        """For an async handler, when this thread is in the middle of running a loop."""

    async def run_async(self) -> Any:
        """Works in the running loop, with a task for each attempt."""
        import asyncio

        with graceful_signals(self.stop, in_loop=True) as is_signal_held, contextlib.closing(self):
            counts = await self._run_tasks()
        # The caller would take its work for finished, and might end the loop under the others.
        while is_signal_held():
            await asyncio.sleep(0.01)
        return counts

    async def _run_tasks(self) -> Any:
        import asyncio

        from ._bell import listen

        loop = asyncio.get_running_loop()
        tasks: set[asyncio.Future[None]] = set()
        over: asyncio.Future[None] = loop.create_future()

        def take_all() -> None:
            if over.done():
                return
            try:
                while taken := self._loop.take():
                    is_attempt = isinstance(taken, _native.queue.JobAttempt)
                    work = self._make_async(taken) if is_attempt else taken
                    tasks.add(task := asyncio.ensure_future(work, loop=loop))
                    task.add_done_callback(tasks.discard)
                if taken is False:
                    over.set_result(None)
            except SecondSignal:
                raise
            except BaseException as fault:
                over.set_exception(fault)

        self._start()
        stop_listening = listen(loop, self._loop.bell(), take_all)
        try:
            try:
                await asyncio.shield(over)
            except asyncio.CancelledError:
                # An attempt that is cut may have taken effect, and would fail a healthy job.
                self.stop()
                await over
                raise
        except BaseException:
            self._loop.abort()
            for unfinished in tasks:
                unfinished.cancel()
            raise
        finally:
            stop_listening()
            over.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        return self._end()

    async def _make_async(self, attempt: Any) -> None:
        try:
            result = await self._call_in_loop(self._arguments(attempt))
            if inspect.isgenerator(result):
                return self._refuse(attempt, result)
            if inspect.isawaitable(result):
                with time_limit(attempt.time_left):
                    result = await result
        except BaseException as error:
            self._raised(attempt, _unless_own_cancel(error))
        else:
            self._returned(attempt, result)

    async def _call_in_loop(self, arguments: tuple[Any, ...]) -> Any:
        return self._handler(*arguments)


def _unless_own_cancel(error: BaseException) -> BaseException:
    """A handler that awaits a task which it has cancelled has failed. Nobody cancelled the work."""
    asyncio = sys.modules["asyncio"]
    is_cancel = isinstance(error, asyncio.CancelledError) and sys.version_info >= (3, 11)
    if not is_cancel or asyncio.current_task().cancelling():
        return error
    failure = RuntimeError("it awaited a task or future that was cancelled")
    failure.__cause__ = error
    return failure


def _settings(options: Mapping[str, Any]) -> Any:
    given = {key: options[key] for key in _SETTINGS if key in options}
    return _native.queue.Settings(**given | {key: bool(given.get(key)) for key in _SWITCHES})


def _retry_options(options: WorkOptions) -> dict[str, Any]:
    return {key: value for key, value in options.items() if key not in (*_SETTINGS, "cost")}


def refuse_cap_without_cost(options: WorkOptions) -> None:
    if options.get("max_cost") is not None and options.get("cost") is None:
        raise ValueError("max_cost needs cost, a function that says what a result has cost")


def _is_cooperative() -> bool:
    """Whether gevent has replaced what blocks, so that nothing else may."""
    monkey = sys.modules.get("gevent.monkey")
    return monkey is not None and any(map(monkey.is_module_patched, ("socket", "threading")))


def name_of(function: Any) -> str:
    core = core_of(function)
    return str(getattr(core, "__qualname__", type(core).__qualname__))


def wants_job(handler: Any, called: str, argument: str) -> bool:
    """Also refuses a handler that would fail every job, or do none."""
    if not callable(handler):
        raise TypeError(f"the {called} must be callable, not {type(handler).__name__}")
    if inspect.isgeneratorfunction(handler) or inspect.isasyncgenfunction(handler):
        raise TypeError(f"the {called} is a generator, which nothing would run; remove its yield")
    if _accepts(handler, 1):
        return False
    if _accepts(handler, 2):
        return True
    raise TypeError(f"the {called} must take ({argument}) or ({argument}, job)")


def _accepts(function: Any, arguments: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * arguments)
    except TypeError:
        return False
    except ValueError:
        pass  # Some built-ins have no signature.
    return True


def _message(error: Exception) -> bytes:
    try:
        return str(error).encode(errors="replace")
    except Exception:
        return b"(its message cannot be shown)"
