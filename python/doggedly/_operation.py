"""Reads from an exception which request or statement failed, and how far it got.

Most clients' errors tell neither: a dropped POST from urllib is a bare ConnectionResetError. The
frames of the traceback know, so the resend rule is fed from them.
"""

from __future__ import annotations

from ._native import has_effect
from ._trace import causes, frames, package, place_of, variables

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from types import FrameType
    from typing import Any

    # The method, the headers and the body of a request.
    Request = tuple[str, Any, Any]

# An error raised inside one of these came before the first byte of a request.
_CONNECTING = frozenset(
    {
        ("socket", "create_connection"),
        ("http", "connect"),
        ("urllib3", "connect"),
        ("urllib3", "_new_conn"),
        ("urllib3", "_get_conn"),
        ("httpcore", "_connect"),
        ("httpcore", "start_tls"),
        ("httpcore", "wait_for_connection"),
        ("aiohttp", "connect"),
        ("asyncio", "create_connection"),
        ("psycopg", "connect"),
        ("psycopg", "getconn"),
        ("psycopg2", "connect"),
        ("asyncpg", "connect"),
        ("pymysql", "connect"),
    }
)


_READING_A_STREAM = frozenset(
    ("aiohttp", name) for name in ("readany", "readuntil", "readchunk", "readexactly")
)
# Work cancelled here ran in another task or thread, so nothing shows that it had no effect.
_OUT_OF_SIGHT = frozenset({("asyncio", "to_thread"), ("asyncio", "__aexit__")})


def _watched(error: BaseException) -> Iterator[tuple[tuple[str, str], FrameType]]:
    return ((place_of(it), it) for it in frames(error) if it.f_code.co_name in WATCHED)


def _streamed_from_aiohttp(error: BaseException) -> list[Request]:
    """aiohttp's stream does not know its response, but whoever reads the stream does."""
    ours = [it for it in variables(error) if package(type(it).__module__) == "aiohttp"]
    read = [it for it in ours if any(getattr(it, "content", None) is other for other in ours)]
    return [request for response in read for request in _if_present(_of_aiohttp, response)]


def sent_for(result: Any) -> list[Request]:
    """The request that a result answers, if it is a response that knows."""
    if package(type(result).__module__) not in ("requests", "httpx"):
        return []
    return _if_present(lambda response: [_sent(response.request)], result)


def was_connecting(chain: list[BaseException]) -> bool:
    return any(place in _CONNECTING for link in chain for place, _ in _watched(link))


def responses(chain: list[BaseException]) -> Iterator[Any]:
    """The HTTP responses that these errors were raised for."""
    for link in chain:
        if package(type(link).__module__) in ("requests", "httpx", "openai"):
            yield getattr(link, "response", None)
        for place, frame in _watched(link):
            if place == ("aiohttp", "raise_for_status"):
                yield frame.f_locals.get("self")


def requests(chain: list[BaseException]) -> list[Request]:
    """The request that was being made, and after it those that redirects led to."""
    found: list[Request] = []
    for link in chain:
        for place, frame in _watched(link):
            if read := _REQUEST_IN_FRAME.get(place):
                found += _if_present(read, frame.f_locals)
            elif place in _READING_A_STREAM:
                found += _streamed_from_aiohttp(link)
            elif place in _OUT_OF_SIGHT and type(link).__name__ == "CancelledError":
                waiter = type(frame.f_locals.get("self")).__name__
                found += _COMMIT if waiter in ("TaskGroup", "NoneType") else []
        if read := _REQUEST_IN_ERROR.get(package(type(link).__module__)):
            found += _if_present(read, link)
        if "BaseExceptionGroup" in (base.__name__ for base in type(link).__mro__):
            members = getattr(link, "exceptions", ())
            side_by_side = [request for member in members for request in requests(causes(member))]
            # Any of them could be the one at fault, so the engine is shown one that has an effect.
            found += sorted(side_by_side, key=lambda request: not has_effect(request[0]))
    return found


def _if_present(read: Callable[[Any], list[Request]], source: object) -> list[Request]:
    try:
        return read(source)
    except (AttributeError, KeyError, RuntimeError):
        # A namesake function, a variable not yet set, or an error that a test made by hand.
        return []


def _sent(request: Any) -> Request:
    stream = getattr(request, "stream", None)
    body = getattr(stream, "_stream", None) or getattr(request, "body", None)
    return request.method, request.headers, body


def _of_error(error: Any) -> list[Request]:
    response = getattr(error, "response", None)
    if response is None:
        return [_sent(error.request)]
    return [_sent(hop.request) for hop in (*response.history, response)]


def _of_aiohttp(last: Any) -> list[Request]:
    return [_sent(hop.request_info) for hop in (*last.history, last)]


def _of_aiohttp_session(local: dict[str, Any]) -> list[Request]:
    earlier = [_sent(hop.request_info) for hop in local["history"]]
    return [*earlier, (local["method"], local["headers"], None)]


def _of_urllib(local: dict[str, Any]) -> list[Request]:
    request = local["req"]
    return [(request.get_method(), request.headers, request.data)]


def _of_http_client(local: dict[str, Any]) -> list[Request]:
    return [(local["self"]._method, None, None)]


# To the resend rule, a commit is one more method that is not idempotent.
_COMMIT: list[Request] = [("COMMIT", None, None)]


def _statement(text: object, commits_itself: bool) -> list[Request]:
    """A statement is a commit if it says so, or if it writes outside a transaction."""
    text = text.decode(errors="replace") if isinstance(text, bytes) else str(text)
    start = text.lstrip("( \t\r\n")[:6].upper()
    harmless = start.startswith(("SELECT", "SHOW", "BEGIN", "START"))
    commits = start.startswith(("COMMIT", "END")) or (commits_itself and not harmless)
    return _COMMIT if commits else []


def _of_psycopg(local: dict[str, Any]) -> list[Request]:
    return _statement(local["query"], local["self"].connection.autocommit)


def _of_psycopg2(error: Any) -> list[Request]:
    if error.cursor is not None:
        return _statement(error.cursor.query, error.cursor.connection.autocommit)
    # Its methods are written in C and leave no frame. Only a connection's own have no cursor.
    return _COMMIT if type(error).__name__ != "InterfaceError" else []


def _of_asyncpg(local: dict[str, Any]) -> list[Request]:
    owner = local["self"]
    connection = getattr(owner, "_connection", owner)
    return _statement(local.get("query") or owner._query, connection._top_xact is None)


def _of_pymysql(local: dict[str, Any]) -> list[Request]:
    connection = local["self"]
    in_transaction = connection.server_status & 1
    return _statement(local["sql"], connection.get_autocommit() and not in_transaction)


_REQUEST_IN_ERROR: dict[str, Callable[[Any], list[Request]]] = {
    "requests": _of_error,
    "httpx": _of_error,
    "openai": _of_error,
    "aiohttp": _of_aiohttp,
    "psycopg2": _of_psycopg2,
}

_REQUEST_IN_FRAME: dict[tuple[str, str], Callable[[Any], list[Request]]] = {
    ("requests", "send"): lambda local: [_sent(local["request"])],
    ("requests", "generate"): lambda local: [_sent(local["self"].request)],
    ("httpx", "send"): lambda local: [_sent(local["request"])],
    ("httpx", "iter_raw"): lambda local: [_sent(local["self"].request)],
    ("httpx", "aiter_raw"): lambda local: [_sent(local["self"].request)],
    ("aiohttp", "_request"): _of_aiohttp_session,
    ("aiohttp", "read"): lambda local: _of_aiohttp(local["self"]),
    ("urllib3", "urlopen"): lambda local: [
        (local["method"], local.get("headers"), local.get("body"))
    ],
    ("urllib", "open"): _of_urllib,
    ("http", "request"): lambda local: [(local["method"], local["headers"], local["body"])],
    ("http", "getresponse"): _of_http_client,
    **{
        ("http", name): _of_http_client
        for name in ("read", "read1", "readinto", "readline", "peek")
    },
    ("psycopg", "commit"): lambda local: _COMMIT,
    ("psycopg", "_commit_gen"): lambda local: _COMMIT,
    ("psycopg", "execute"): _of_psycopg,
    ("psycopg", "executemany"): _of_psycopg,
    ("asyncpg", "execute"): _of_asyncpg,
    ("asyncpg", "_execute"): _of_asyncpg,
    ("asyncpg", "_executemany"): _of_asyncpg,
    ("asyncpg", "__do_execute"): _of_asyncpg,
    ("pymysql", "commit"): lambda local: _COMMIT,
    ("pymysql", "query"): _of_pymysql,
}

# A traceback with no function of these names has nothing to tell.
WATCHED = frozenset(
    {
        "raise_for_status",
        *(
            function
            for _, function in (
                *_CONNECTING,
                *_READING_A_STREAM,
                *_OUT_OF_SIGHT,
                *_REQUEST_IN_FRAME,
            )
        ),
    }
)
