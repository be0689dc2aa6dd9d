"""Bodies that are files or iterators: whether another try would find one half read."""

from __future__ import annotations

import io
from types import GeneratorType

from . import _trace
from ._callables import is_async

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# A body up to this size fits a socket's buffer, and is cheap to keep. An adapter reads such a
# refusal even if the caller streams, for what it says of a quota.
SMALL_BODY = 64 * 1024


def start_of(body: Any) -> int | None:
    """Where a body that can be rewound starts."""
    try:
        # An asynchronous file's `seek` would have to be awaited.
        if is_async(body.seek):
            return None
        start: int = body.tell()
        body.seek(start)
    except (AttributeError, OSError, ValueError):
        return None
    return start


def streams_in_reach(error: BaseException, method: str) -> list[object]:
    """Not every error leads back to the body, so a stream among the arguments counts as one."""
    arguments = _trace.arguments(error) if method in ("POST", "PUT", "PATCH") else []
    plain = [
        it
        for it in arguments
        if (isinstance(it, io.IOBase) and not it.closed and it.readable())
        or type(it).__module__ == "builtins"
    ]
    return list(filter(is_open_stream, plain))


def is_spent(body: object) -> bool:
    try:
        return is_open_stream(body) and not (isinstance(body, io.IOBase) and body.tell() == 0)
    except OSError:
        return True


def may_be_drained(stream: object) -> bool:
    """False for a stream that is at its start, or that a loop around the request is reading."""
    if isinstance(stream, GeneratorType):
        return stream.gi_frame is None
    if isinstance(stream, io.TextIOWrapper) and stream.seekable():
        try:
            stream.tell()
        except OSError:
            return False  # A text file refuses to tell while a loop is partway through it.
    return is_spent(stream)


def is_open_stream(body: object) -> bool:
    """Whether another call could be handed this body again, half read. A closed file was opened by
    the call itself."""
    is_stream = any(hasattr(body, method) for method in ("read", "__next__", "__anext__"))
    return is_stream and not getattr(body, "closed", False)
