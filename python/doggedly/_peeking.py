"""Shows the start of a response's decoded body as its client gets it, and takes none of it away."""

from __future__ import annotations

from ._causes import package
from ._native import Request
from ._waiting import time_limit

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    Tell = Callable[[bytes], object]

# On a response of `http.client`: who is to see what urllib3 makes of its body.
_PEEK = "_doggedly_peek"


class _Start:
    """Tells what has come whenever it may be all, since nothing shows the last piece to be read."""

    def __init__(self, tell: Tell) -> None:
        self._tell, self._start = tell, bytearray()

    def add(self, piece: bytes) -> bytes:
        start = self._start
        if piece and (room := Request.ERROR_BODY - len(start)):
            start += piece[:room]
            is_open_json = start.startswith(b"{") and not piece.rstrip().endswith(b"}")
            if len(piece) >= room or not is_open_json:
                self._tell(bytes(start))
        return piece


def at_http_client(connection: Any, response: Any, tell: Tell) -> None:
    start = _Start(tell)
    if any(package(base.__module__) == "urllib3" for base in type(connection).__mro__):
        vars(response)[_PEEK] = start
    else:
        read = response.read
        response.read = lambda *args, **kwargs: start.add(read(*args, **kwargs))


def decoding(decode: Any) -> Any:
    """For urllib3, which reads chunks past `http.client` and undoes compression."""

    def wrapper(response: Any, *args: Any, **kwargs: Any) -> Any:
        piece = decode(response, *args, **kwargs)
        start = getattr(response._original_response, _PEEK, None)
        return start.add(piece) if start else piece

    return wrapper


def at_httpx(response: Any, tell: Tell) -> None:
    read, aread = response.read, response.aread

    def tell_of(body: bytes) -> bytes:
        for name in ("read", "aread"):
            vars(response).pop(name, None)  # They would keep it in a cycle, and from being pickled.
        return _Start(tell).add(body)

    async def read_async() -> bytes:
        return tell_of(await aread())

    response.read, response.aread = lambda: tell_of(read()), read_async


async def at_aiohttp(response: Any, fails: bool, seconds: float = Request.ERROR_BODY_TIME) -> bytes:
    """Waits for it, since aiohttp raises for a status, or lets a response go, without reading."""
    content = response.content
    # A subscription may have nothing to say for a long time.
    if not content.is_eof() and (fails or response.content_type.endswith("json")):
        try:
            with time_limit(seconds):
                while not (content.is_eof() or content.exception()):
                    if content.total_bytes > Request.ERROR_BODY:
                        break
                    await content._wait("read")
        except Exception:
            pass  # Whoever reads the body meets it again.
    return b"".join(getattr(content, "_buffer", ()))[: Request.ERROR_BODY]
