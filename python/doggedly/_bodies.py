"""Bodies and rows that are files or iterators: whether another attempt would find one half read."""

from __future__ import annotations

import gc
import io
import sys
from types import CellType, FrameType, GeneratorType

from ._native import current_scope

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ._native import Scope


def note(scope: Scope, body: Any) -> None:
    """Remembers where a body that is about to be read starts, if it is a stream."""
    if _is_open_stream(body):
        start = _position(body)
        scope.at_end(
            lambda _: _is_open_stream(body) and (start is None or _position(body) != start)
        )


class _Reading:
    """A stream from which an attempt is about to read. It keeps no file or cursor open."""

    def __init__(self, stream: object, scope: Scope) -> None:
        import weakref

        self.key, self.scope, self.start = id(stream), scope, _position(stream)
        self._held: object = None
        try:
            self._weak = weakref.ref(stream)
        except TypeError:
            self._held = stream

    def is_gone(self) -> bool:
        return self._weak() is None if self._held is None else sys.getrefcount(self._held) <= 2


# Those of attempts that have failed, by the stream's id.
_read: dict[int, _Reading] = {}


def claim(stream: object, data: str) -> None:
    """Raises if this attempt would go on reading where a failed one has stopped.

    Rows mostly come from a generator that each attempt makes anew, so one that has been read says
    nothing until the next attempt shows what it draws on.
    """
    if not (_is_iterator(stream) or hasattr(stream, "read")) or not (scope := current_scope()):
        return
    for key in [key for key, it in _read.copy().items() if it.is_gone()]:
        _read.pop(key, None)
    readings = [_Reading(source, scope) for source in _sources(stream, 4)]

    def remember(_: bool) -> None:
        for reading in readings:
            _read.setdefault(reading.key, reading)

    scope.at_end(remember)
    for reading in readings:
        earlier = _read.pop(reading.key, None)
        if earlier and (reading.start is None or reading.start != earlier.start):
            scope.rereads(earlier.scope, data)


def _sources(stream: Any, depth: int) -> list[object]:
    """A stream and those that it draws on, as `map(parse, file)` does."""
    parts = gc.get_referents(stream) + list(getattr(stream, "__dict__", {}).values())
    for _ in range(2):
        holders = [it for it in parts if type(it) in (tuple, CellType, FrameType)]
        parts += [it for it in gc.get_referents(*holders)[:100] if it is not stream]
    inner = {id(it): it for it in parts if depth and _is_iterator(it)}
    found = [source for it in inner.values() for source in _sources(it, depth - 1)]
    # A built-in wrapper could be remembered only by keeping alive all that it wraps.
    return found if found and not type(stream).__weakrefoffset__ else [stream, *found]


def _is_iterator(value: object) -> bool:
    cls = type(value)
    is_endless = cls.__module__ == "itertools" and cls.__name__ in ("count", "cycle", "repeat")
    return (hasattr(cls, "__next__") or hasattr(cls, "__anext__")) and not is_endless


def any_spent(arguments: object) -> bool:
    """Whether a call's arguments hold a stream that it may have read into a body or rows."""
    return any(_may_be_drained(it) for it in with_contents(arguments) if not _is_claimed(it))


def _is_claimed(stream: object) -> bool:
    return (reading := _read.get(id(stream))) is not None and not reading.is_gone()


def with_contents(value: object) -> list[object]:
    """A value, and what the small collections in it hold."""
    found = level = [value]
    for _ in range(4):  # Deep enough for (args, kwargs)[1]["files"]["upload"][1].
        level = [item for holder in level for item in _items(holder)]
        found = found + level
    return found


def _items(holder: object) -> list[object]:
    if isinstance(holder, (dict, list, tuple)) and len(holder) <= 100:
        return list(holder.values() if isinstance(holder, dict) else holder)
    return []


def _may_be_drained(value: object) -> bool:
    if isinstance(value, GeneratorType):
        return __import__("inspect").getgeneratorstate(value) in ("GEN_SUSPENDED", "GEN_CLOSED")
    if (file := _file_of(value)) is not None:
        return not file.closed and file.readable() and _position(file) != 0
    return type(value).__module__ in ("builtins", "csv", "_csv") and _is_open_stream(value)


def _file_of(value: object, depth: int = 2) -> io.IOBase | None:
    """The file that a value is, or reads from, as a web framework's upload does."""
    if isinstance(value, io.IOBase):
        return value
    if not depth or not any(hasattr(type(value), name) for name in ("read", "__getattr__")):
        return None
    files = (_file_of(part, depth - 1) for part in _parts(value))
    file = next((it for it in files if it is not None), None)
    return file if file is not None and hasattr(value, "read") else None


def _parts(value: object) -> list[object]:
    try:
        return list(object.__getattribute__(value, "__dict__").values())
    except AttributeError:
        return []


def _position(stream: Any) -> int | None:
    """Not that of a wrapper's file, which may be only its buffer."""
    try:
        is_file = isinstance(stream, io.IOBase) or type(stream).__module__ == "tempfile"
        return stream.tell() if is_file else None
    except (OSError, ValueError):
        return None


def _is_open_stream(body: object) -> bool:
    """A closed file was opened by the attempt itself."""
    is_stream = hasattr(body, "read") or hasattr(body, "__next__") or hasattr(body, "__anext__")
    return is_stream and not getattr(body, "closed", False)
