"""Carries the attempt's scope into the threads and tasks that it hands work to."""

from __future__ import annotations

import sys
from contextvars import Context, copy_context
from functools import partial

from ._context import frames, scope
from ._native import current_scope
from ._patching import when_imported, wrap_when_imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ._native import HandOff

# Whoever happens to start their threads, those serve everybody: pools, and senders of telemetry.
_SERVICES = (
    "aiosqlite",
    "anyio",
    "concurrent",
    "ddtrace",
    "multiprocessing",
    "opentelemetry",
    "sentry_sdk",
)
# asyncio looks up a host in its executor, and leaves that running when connecting times out.
_RESOLVERS = ("socket", "asyncio.base_events")


def run_handed(work: HandOff, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The scope is tied to this frame, since `function` may switch to a context of its own."""
    key = id(sys._getframe())
    frames[key] = work.scope
    try:
        return function(*args, **kwargs)
    finally:
        del frames[key]
        work.end()


def _leaving_ours_behind(start: Any) -> Any:
    """Where threads inherit the context, one that serves everybody would for ever be in the attempt
    or the `idempotent` block that happened to start it."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        context = Context()
        for variable, value in copy_context().items():
            if not variable.name.startswith("doggedly."):
                context.run(variable.set, value)
        return context.run(start, *args, **kwargs)

    return wrapper


def _starting_thread(start: Any) -> Any:
    def wrapper(thread: Any, /, *args: Any, **kwargs: Any) -> Any:
        code = getattr(thread, "_target", None) or type(thread)
        library = str(getattr(code, "__module__", None)).partition(".")[0]
        if library in _SERVICES or thread.ident or (current := current_scope()) is None:
            return start(thread, *args, **kwargs)
        # Nobody waits for a daemon or a timer. Their writes still count.
        is_awaited = not (thread.daemon or hasattr(thread, "cancel"))
        work, run = current.hand_off(is_awaited), thread.run

        def run_once() -> None:
            vars(thread).pop("run", None)  # It would keep the thread in a cycle.
            run_handed(work, run)

        thread.run = run_once
        try:
            return start(thread, *args, **kwargs)
        except Exception:
            thread.run = run
            work.end()
            raise

    return wrapper


def _submitting(submit: Any) -> Any:
    def wrapper(executor: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if getattr(function, "__module__", None) in _RESOLVERS or not (current := current_scope()):
            return submit(executor, function, *args, **kwargs)
        if type(executor).__module__ == "concurrent.futures.interpreter":
            return _submitting_to_process(submit)(executor, function, *args, **kwargs)
        work = current.hand_off(True)
        try:
            future = submit(executor, partial(run_handed, work, function), *args, **kwargs)
        except Exception:
            work.end()
            raise
        future.add_done_callback(lambda _: work.end())  # If it is cancelled, it never runs.
        return future

    return wrapper


def _submitting_to_process(submit: Any) -> Any:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        future = submit(*args, **kwargs)
        if current := current_scope():
            name = "work left running in another process"
            current.at_end(lambda is_cut: None if future.done() else current.forbid(name))
        return future

    return wrapper


def _passing_function(position: int) -> Any:
    def make(original: Any) -> Any:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if current := current_scope():
                carry = partial(partial, run_handed, current.hand_off(False))
                if len(args) > position:
                    args = (*args[:position], carry(args[position]), *args[position + 1 :])
                elif "func" in kwargs:
                    kwargs["func"] = carry(kwargs["func"])
            return original(*args, **kwargs)

        return wrapper

    return make


def _copying_context(original: Any) -> Any:
    """A task inherits the context, where a plain first attempt has not put its scope."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if (current := current_scope()) is None or current is scope.get():
            return original(*args, **kwargs)
        token = scope.set(current)
        try:
            return original(*args, **kwargs)
        finally:
            scope.reset(token)

    return wrapper


def _creating_task(create_task: Any) -> Any:
    inheriting = _copying_context(create_task)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if (context := kwargs.get("context")) is None:
            return inheriting(*args, **kwargs)
        if (current := current_scope()) and current is not context.get(scope):
            try:
                context.run(scope.set, current)
            except RuntimeError:
                scope.set(current)  # The task shares the context that is running.
        return create_task(*args, **kwargs)

    return wrapper


def _starting_greenlet(greenlet: Any) -> None:
    if current := current_scope():
        context = (greenlet.gr_context or Context()).copy()
        context.run(scope.set, current)
        greenlet.gr_context = context


def install() -> None:
    wrap = partial(wrap_when_imported, required=True)
    if getattr(sys.flags, "thread_inherit_context", False):  # As on free-threaded CPython.
        wrap("threading:Thread", _leaving_ours_behind, "start")
    wrap("threading:Thread", _starting_thread, "start")
    wrap("concurrent.futures.thread:ThreadPoolExecutor", _submitting, "submit")
    wrap("concurrent.futures.process:ProcessPoolExecutor", _submitting_to_process, "submit")
    wrap("concurrent.futures._base:Future", _passing_function(1), "add_done_callback")
    # `apply` goes through `apply_async`.
    maps = ("apply_async", "map", "map_async", "starmap", "starmap_async", "imap", "imap_unordered")
    wrap("multiprocessing.pool:ThreadPool", _passing_function(1), *maps)
    for loop in ("asyncio.base_events:BaseEventLoop", "uvloop:Loop"):
        wrap(loop, _creating_task, "create_task")
        wrap(loop, _copying_context, "call_soon_threadsafe")
    wrap("trio._core._run:Runner", _copying_context, "spawn_impl")
    wrap("trio._threads", _passing_function(0), "start_thread_soon")
    when_imported("gevent.greenlet", lambda it: it.Greenlet.add_spawn_callback(_starting_greenlet))
    anyio = "anyio._backends._asyncio:AsyncIOBackend"
    wrap_when_imported(anyio, _passing_function(1), "run_sync_in_worker_thread")
