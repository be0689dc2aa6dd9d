"""Walks an exception's causes and frames, and the stack."""

from __future__ import annotations

import sys

from ._callables import ASYNC_GENERATOR, COROUTINE, GENERATOR

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from types import FrameType
    from typing import Any

_SAME_AS = {
    "httpx2": "httpx",
    "httpcore2": "httpcore",
    "anthropic": "openai",
    "psycopg_pool": "psycopg",
}

# These wrap one error in another without `raise ... from`, or clear the cause afterwards.
_WRAPS_IN_ARGS = frozenset({"requests", "urllib3", "urllib", "httpcore"})


def package(module: object) -> str:
    """The library that a module belongs to. Forks and twins share a name."""
    top = str(module).partition(".")[0]
    return _SAME_AS.get(top, top)


def causes(error: BaseException) -> list[BaseException]:
    """The error and all that it was raised from, outermost first."""
    chain = [error]
    for link in chain:
        library = package(type(link).__module__)
        inner: list[object] = [link.__cause__]
        if library in _WRAPS_IN_ARGS:
            inner += [*link.args, vars(link).get("reason")]
        elif library == "sqlalchemy":
            inner.append(getattr(link, "orig", None))
        elif library in ("asyncpg", "psycopg2") and type(link).__name__ == "InterfaceError":
            # Rolling back on a lost connection hides the loss behind "connection is closed".
            inner.append(link.__context__)
        for cause in inner:
            if isinstance(cause, BaseException) and not any(cause is seen for seen in chain):
                chain.append(cause)
    return chain


def frames(error: BaseException) -> Iterator[FrameType]:
    """The frames that an error has passed, outermost first. `traceback` is slow to import."""
    traceback = error.__traceback__
    while traceback:
        yield traceback.tb_frame
        traceback = traceback.tb_next


def place_of(frame: FrameType) -> tuple[str, str]:
    """The library and the function that a frame runs."""
    return package(frame.f_globals.get("__name__")), frame.f_code.co_name


def replaced(error: BaseException) -> BaseException | None:
    """The error in whose place a function raised this one, without saying `from`."""
    handled = error.__context__
    caught = None if handled is None else handled.__traceback__
    return handled if caught and caught.tb_frame in frames(error) else None


def release_locals(error: BaseException) -> None:
    """Frees the variables of the functions that an error has ended. Its traceback stays whole."""
    for frame in frames(error):
        # Unlike `traceback.clear_frames`, this spares generators and coroutines: clearing closes
        # one that is only suspended, such as a worker that caught the error and passed it on.
        if not frame.f_code.co_flags & (GENERATOR | COROUTINE | ASYNC_GENERATOR):
            try:
                frame.clear()
                _ = frame.f_locals  # Before 3.13, this refreshes a copy that holds them too.
            except RuntimeError:
                pass  # The frame is still running.


def arguments(error: BaseException) -> list[object]:
    """What the outermost function that the error has passed, other than our own, was holding."""
    outermost = next((it for it in frames(error) if place_of(it)[0] != "doggedly"), None)
    return with_contents(list(outermost.f_locals.values())) if outermost else []


def variables(error: BaseException) -> list[Any]:
    """What all the functions that the error has passed were holding."""
    return [value for frame in frames(error) for value in frame.f_locals.values()]


def with_contents(values: list[object]) -> list[object]:
    """Extends `values` by what the small collections among them hold."""
    level = values
    for _ in range(3):  # Deep enough for kwargs["files"]["upload"][1].
        level = [item for holder in level for item in _items(holder)]
        values += level
    return values


def _items(holder: object) -> list[object]:
    if isinstance(holder, (dict, list, tuple)) and len(holder) <= 100:
        return list(holder.values() if isinstance(holder, dict) else holder)
    return []


def is_following_redirect() -> bool:
    """Whether the request now starting follows a redirect. No client tells its adapter that."""
    frame: FrameType | None = sys._getframe()
    while frame:
        place = place_of(frame)
        if place in (("httpx", "_send_handling_redirects"), ("aiohttp", "_request")):
            return bool(frame.f_locals.get("history"))
        if place in (("requests", "resolve_redirects"), ("requests", "request")):
            return place[1] == "resolve_redirects"
        frame = frame.f_back
    return False
