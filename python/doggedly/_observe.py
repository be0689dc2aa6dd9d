"""Says what an exception means. Whether that is worth another try is the engine's to decide.

Classes are known by name, so that no library is imported.
"""

from __future__ import annotations

import errno
import io
from functools import lru_cache
from types import GeneratorType

from . import _trace
from ._errors import Again
from ._native import Observation
from ._why import find_mark

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    # Keywords for an Observation. With none, the error says nothing and its cause is asked.
    Finding = dict[str, Any]
    Rule = Finding | Callable[[Any], Finding]

_CONNECTION: Finding = {"kind": "connection"}
_UNREACHED: Finding = {"kind": "connection", "sent": False}
_CONNECT_TIMEOUT: Finding = {"kind": "connect_timeout", "sent": False}
_READ_TIMEOUT: Finding = {"kind": "read_timeout"}
_TLS: Finding = {"kind": "tls"}
_PROXY: Finding = {"kind": "proxy"}
_MALFORMED: Finding = {"kind": "malformed"}
_OTHER: Finding = {"kind": "other"}

_NO_ROUTE = (errno.ENETUNREACH, errno.EHOSTUNREACH, errno.ENETDOWN, errno.EHOSTDOWN)
_LOGIN_REFUSED = ("authentication failed", "no password supplied", "no pg_hba.conf entry")


def _os_error(error: OSError) -> Finding:
    if error.errno in _NO_ROUTE or error.errno == errno.EADDRNOTAVAIL:
        return _CONNECTION
    _, tunnel, answer = str(error).partition("Tunnel connection failed: ")
    return _proxy_refusal(answer) if tunnel else {}


def _proxy_refusal(answer: object) -> Finding:
    login = str(answer).startswith(("407", "Invalid username/password"))
    return {"kind": "proxy_auth" if login else "proxy", "sent": False}


def _ssl_error(error: Any) -> Finding:
    cut = ("UNEXPECTED_EOF_WHILE_READING", "DECRYPTION_FAILED_OR_BAD_RECORD_MAC")
    return _CONNECTION if getattr(error, "reason", None) in cut else _TLS


def _status(status: object, headers: Any, body: object = None) -> Finding:
    if not isinstance(status, int):
        return _OTHER
    pairs = list(headers.items()) if headers else []
    return {"status": status, "headers": pairs, "body": body if isinstance(body, bytes) else b""}


def _response(error: Any) -> Finding:
    response = error.response
    if response is None:
        return _OTHER
    # Not `.content`, which would read a body that the caller means to stream.
    return _status(response.status_code, response.headers, getattr(response, "_content", None))


def _aiohttp_response(error: Any) -> Finding:
    # An answer that cannot be parsed is reported as a 400 that no server sent.
    return _MALFORMED if error.__cause__ else _status(error.status, error.headers)


def _postgres(error: Any) -> Finding:
    if state := getattr(error, "sqlstate", None) or getattr(error, "pgcode", None):
        return {"postgres": state}
    return {}


def _libpq(error: Any) -> Finding:
    """libpq has no code for what goes wrong with a connection, only words."""
    if coded := _postgres(error):
        return coded
    message = str(error)
    if any(words in message for words in _LOGIN_REFUSED):
        return {"kind": "auth"}
    return _OTHER if "does not exist" in message else _CONNECTION


def _psycopg2(error: Any) -> Finding:
    return _libpq(error) if "closed the connection" in str(error) else _postgres(error)


def _mysql(error: Any) -> Finding:
    number = error.args[0] if error.args else None
    return {"mysql": number} if isinstance(number, int) and 0 <= number < 65536 else {}


def _sqlite(error: Any) -> Finding:
    busy = 5 if "database is locked" in str(error) else 1  # Python 3.10 gives no code.
    return {"sqlite": getattr(error, "sqlite_errorcode", busy)}


_RULES: dict[str, Rule] = {
    "builtins.ConnectionRefusedError": _UNREACHED,
    "builtins.ConnectionError": _CONNECTION,
    "builtins.TimeoutError": _READ_TIMEOUT,
    "builtins.OSError": _os_error,
    "builtins.BaseExceptionGroup": lambda group: _OTHER,
    # A programming error is one whatever it was raised from.
    "builtins.ArithmeticError": _OTHER,
    "builtins.AssertionError": _OTHER,
    "builtins.AttributeError": _OTHER,
    "builtins.LookupError": _OTHER,
    "builtins.NameError": _OTHER,
    "builtins.TypeError": _OTHER,
    "builtins.ValueError": _OTHER,
    "asyncio.IncompleteReadError": _CONNECTION,
    "asyncio.TimeoutError": _READ_TIMEOUT,
    "concurrent.TimeoutError": _READ_TIMEOUT,
    "http.IncompleteRead": _CONNECTION,
    "json.JSONDecodeError": _MALFORMED,
    "socket.gaierror": _UNREACHED,
    "ssl.SSLEOFError": _CONNECTION,
    "ssl.SSLSyscallError": _CONNECTION,
    "ssl.SSLZeroReturnError": _CONNECTION,
    "ssl.SSLError": _ssl_error,
    "sqlite3.Error": _sqlite,
    "trio.TooSlowError": _READ_TIMEOUT,
    "urllib.ContentTooShortError": _CONNECTION,
    "urllib.HTTPError": lambda error: _status(error.code, error.headers),
    "urllib.URLError": {},
    "urllib3.ConnectTimeoutError": _CONNECT_TIMEOUT,
    "urllib3.DecodeError": _MALFORMED,
    "urllib3.NewConnectionError": _UNREACHED,
    "urllib3.ProtocolError": _CONNECTION,
    "urllib3.ProxyError": _PROXY,
    "urllib3.ReadTimeoutError": _READ_TIMEOUT,
    "requests.ChunkedEncodingError": _CONNECTION,
    "requests.ConnectionError": _CONNECTION,
    "requests.ConnectTimeout": _CONNECT_TIMEOUT,
    "requests.ContentDecodingError": _MALFORMED,
    "requests.HTTPError": _response,
    "requests.JSONDecodeError": _MALFORMED,
    "requests.ProxyError": _PROXY,
    "requests.RequestException": _OTHER,
    "requests.SSLError": _TLS,
    "requests.Timeout": _READ_TIMEOUT,
    "httpx.ConnectError": _UNREACHED,
    "httpx.ConnectTimeout": _CONNECT_TIMEOUT,
    "httpx.DecodingError": _MALFORMED,
    "httpx.HTTPError": _OTHER,
    "httpx.HTTPStatusError": _response,
    "httpx.NetworkError": _CONNECTION,
    "httpx.PoolTimeout": _CONNECT_TIMEOUT,
    "httpx.ProxyError": _proxy_refusal,
    "httpx.RemoteProtocolError": _CONNECTION,
    "httpx.TimeoutException": _READ_TIMEOUT,
    "aiohttp.ClientConnectionError": _CONNECTION,
    "aiohttp.ClientConnectorError": _UNREACHED,
    "aiohttp.ClientHttpProxyError": lambda error: _proxy_refusal(error.status),
    "aiohttp.ClientPayloadError": _CONNECTION,
    "aiohttp.ClientProxyConnectionError": _PROXY | {"sent": False},
    "aiohttp.ClientResponseError": _aiohttp_response,
    "aiohttp.ClientSSLError": _TLS | {"sent": False},
    "aiohttp.ConnectionTimeoutError": _CONNECT_TIMEOUT,
    "aiohttp.ContentEncodingError": _MALFORMED,
    "aiohttp.ContentTypeError": _MALFORMED,
    "aiohttp.ServerFingerprintMismatch": _TLS,
    "aiohttp.ServerTimeoutError": _READ_TIMEOUT,
    "aiohttp.TooManyRedirects": _OTHER,
    "openai.APIConnectionError": _CONNECTION,
    "openai.APIStatusError": _response,
    "openai.APITimeoutError": _READ_TIMEOUT,
    "asyncpg.PostgresError": _postgres,
    "psycopg.ConnectionTimeout": _CONNECT_TIMEOUT,
    "psycopg.Error": _postgres,
    "psycopg.OperationalError": _libpq,
    "psycopg.PoolClosed": _OTHER,
    "psycopg2.Error": _psycopg2,
    "psycopg2.OperationalError": _libpq,
    "pymysql.MySQLError": _mysql,
    "sqlalchemy.StaleDataError": {"kind": "conflict"},
    "sqlalchemy.TimeoutError": _CONNECT_TIMEOUT,
}

# Clients wrap unlike causes in one class. These are the kinds that a cause may sharpen it to.
_SHARPER: dict[str | None, tuple[str, ...]] = {
    "connection": ("connect_timeout", "read_timeout", "tls", "proxy", "proxy_auth", "malformed"),
    "read_timeout": ("connect_timeout",),
    "proxy": ("proxy_auth", "tls"),
    "tls": ("connection",),
}


# The errors of these may carry more than their class: a request, a response or another error.
_TELL_MORE = {name.partition(".")[0] for name in _RULES} - {"builtins"} | {"doggedly", "httpcore"}


def _name(cls: type) -> str:
    return f"{_trace.package(cls.__module__)}.{cls.__name__}"


@lru_cache(maxsize=512)
def _rule(cls: type) -> Rule:
    return next((_RULES[name] for name in map(_name, cls.__mro__) if name in _RULES), {})


@lru_cache(maxsize=512)
def by_class_alone(cls: type) -> Observation | None:
    """What `observe` gives for an error with no cause, no mark and no watched frame, if that is
    the same for its whole class. The extension asks this first."""
    rule = _rule(cls)
    libraries = {_trace.package(base.__module__) for base in cls.__mro__}
    if callable(rule) or libraries & _TELL_MORE:
        return None
    return Observation(**rule or _OTHER)


def observe(error: BaseException, key_header: str | None = None) -> Observation:
    """All that the engine needs to know of an error."""
    chain = _trace.causes(error)
    finding = _cause(chain)
    requests = _trace.requests(chain)
    if not requests and not isinstance(error, Again) and (hidden := _trace.replaced(error)):
        # The caller's own error is not retried for what it hides, but `on` must not repeat a POST.
        hidden_chain = _trace.causes(hidden)
        if any(request[0] in _trace.WITH_EFFECT for request in _trace.requests(hidden_chain)):
            requests = _trace.requests(hidden_chain)
            finding = _cause(hidden_chain) | {"hidden": finding.get("kind") == "other"}
    if isinstance(error, Again):
        sent = finding.get("sent")
        finding = {"kind": error.kind, "after": error.after, "asked": True, "sent": sent}
    if requests:
        method, headers, body = requests[0]
        in_reach = _streams_in_reach(error, method)
        finding |= {
            "method": method,
            "key": key_header and _header(headers, key_header),
            "spent_body": _is_spent(body) or any(map(_may_be_drained, in_reach)),
            "near_stream": _is_open_stream(body) or bool(in_reach),
            # A redirect turns a POST into a GET only after the server has taken it.
            "delivered": method != "GET" and any(later[0] == "GET" for later in requests),
        }
    if mark := find_mark(error):
        finding["gave_up"] = (mark[0], mark[2], mark[3])
    return Observation(**finding)


def observe_unmet(result: object) -> Observation:
    """All that the engine needs to know of a result that `until` refused."""
    mark = find_mark(result)
    return Observation(
        asked=True,
        spent_body=any(_is_spent(body) for _, _, body in _trace.sent_for(result)),
        gave_up=(mark[0], mark[2], mark[3]) if mark else None,
    )


def _cause(chain: list[BaseException]) -> Finding:
    found: Finding = {}
    for link in chain:
        cls: type = type(link)
        rule = _rule(cls)
        finding = rule(link) if callable(rule) else rule
        if not found:
            found = dict(finding)
        elif finding.get("kind") in _SHARPER.get(found.get("kind"), ()):
            found |= finding
        elif "kind" in found and finding.get("sent") is False:
            found["sent"] = False
    if _trace.was_connecting(chain):
        found["sent"] = False
        if found.get("kind") == "read_timeout":
            found["kind"] = "connect_timeout"
    return found if found.keys() - {"sent"} else found | _OTHER


def _header(headers: Any, wanted: str) -> str | None:
    pairs = headers.items() if headers else ()
    return next((str(value) for name, value in pairs if name.lower() == wanted.lower()), None)


def _streams_in_reach(error: BaseException, method: str) -> list[object]:
    """Not every error leads back to the body, so a stream among the arguments counts as one."""
    arguments = _trace.arguments(error) if method in ("POST", "PUT", "PATCH") else []
    plain = [
        it
        for it in arguments
        if (isinstance(it, io.IOBase) and not it.closed and it.readable())
        or type(it).__module__ == "builtins"
    ]
    return list(filter(_is_open_stream, plain))


def _is_spent(body: object) -> bool:
    try:
        return _is_open_stream(body) and not (isinstance(body, io.IOBase) and body.tell() == 0)
    except OSError:
        return True


def _may_be_drained(stream: object) -> bool:
    """False for a stream that is at its start, or that a loop around the request is reading."""
    if isinstance(stream, GeneratorType):
        return stream.gi_frame is None
    if isinstance(stream, io.TextIOWrapper) and stream.seekable():
        try:
            stream.tell()
        except OSError:
            return False  # A text file refuses to tell while a loop is partway through it.
    return _is_spent(stream)


def _is_open_stream(body: object) -> bool:
    """Whether another call could be handed this body again, half read. A closed file was opened by
    the call itself."""
    is_stream = any(hasattr(body, method) for method in ("read", "__next__", "__anext__"))
    return is_stream and not getattr(body, "closed", False)
