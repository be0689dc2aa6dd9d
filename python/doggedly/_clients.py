"""Watches the requests of HTTP clients, and changes nothing of them but to refuse an unsafe one."""

from __future__ import annotations

from contextvars import ContextVar
from functools import partial

from . import _bodies, _libraries, _peeking
from ._causes import connecting
from ._context import note_send
from ._native import Watch, watched_scope
from ._patching import when_imported, wrap, wrap_when_imported
from ._why import find_mark, leave_mark

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from ._native import Scope

    # The method, the URL, the headers and the body of a request.
    Described = tuple[str, str, Any, Any]
    Watching = tuple[Scope, Watch]

# Where a request's watch and its body wait, on the client's own objects, for a later step.
_WATCHING, _BODY = "_doggedly_watching", "_doggedly_body"

# An SDK says these of the request that it is making: that it has noted the streams in its body,
# and the caller's idempotency key, if its server honours one.
body_is_noted: ContextVar[bool] = ContextVar("doggedly.body_is_noted", default=False)
honoured_key: ContextVar[str | None] = ContextVar("doggedly.honoured_key", default=None)


def _start(describe: Callable[..., Described], *request: Any) -> Watching | None:
    """Announces a request. This raises if it must not be sent."""
    if (scope := watched_scope()) is None:
        return None
    try:
        method, url, headers, body = describe(*request)
    except (AttributeError, LookupError, TypeError, ValueError):
        scope.forbid("a request that this version of its client does not show")
        return None
    if method == "CONNECT":
        return None
    if isinstance(body, str):
        body = body.encode(errors="replace")
    if isinstance(body, (bytes, bytearray, memoryview)):
        watch = Watch(scope, method, url, headers, bytes(body), _key_header(headers))
    else:
        if not body_is_noted.get():
            _bodies.note(scope, body)
        watch = Watch(scope, method, url, headers, None)
    note_send(watch.must_not_be_resent)
    return scope, watch


def _key_header(headers: Any) -> str | None:
    if key := honoured_key.get():
        for name, value in headers:
            if name.lower() in ("idempotency-key", b"idempotency-key"):
                return "Idempotency-Key" if value in (key, str(key).encode()) else None
    return None


def _responded(
    watching: Watching, status: int, headers: Any, is_whole: Callable[[], bool]
) -> _peeking.Tell | None:
    """Reports a response's head. Returns what to tell the start of its body, if that matters."""
    scope, watch = watching
    if watch.responded(status, headers) and not is_whole():
        scope.at_end(lambda is_cut: watch.failed(None) if is_cut and not is_whole() else None)
    return partial(watch.received, status, headers) if watch.reads_body(status) else None


# http.client, and so urllib, urllib3, requests and botocore


def _keeping_body(request: Any) -> Any:
    """urllib3 ends the headers without showing the body."""

    def wrapper(
        connection: Any, method: Any, url: Any, body: Any = None, *rest: Any, **more: Any
    ) -> Any:
        vars(connection)[_BODY] = b"" if body is None else body
        try:
            return request(connection, method, url, body, *rest, **more)
        finally:
            vars(connection).pop(_BODY, None)

    return wrapper


def _describe_head(connection: Any, body: Any) -> Described:
    line, *fields = connection._buffer
    method, target, _ = line.decode("latin-1").split(" ")
    headers = [tuple(field.split(b": ", 1)) for field in fields]
    if target.startswith("/"):
        hosts = (value.decode("latin-1") for name, value in headers if name.lower() == b"host")
        scheme = "https" if connection.default_port == 443 else "http"
        target = f"{scheme}://{next(hosts, connection.host)}{target}"
    return method, target, headers, vars(connection).get(_BODY, body)


def _ending_headers(endheaders: Any) -> Any:
    def wrapper(connection: Any, message_body: Any = None, **more: Any) -> Any:
        try:
            watching = vars(connection)[_WATCHING] = _start(
                _describe_head, connection, message_body
            )
        except Exception:
            connection._buffer.clear()
            connection.close()
            raise
        try:
            return endheaders(connection, message_body, **more)
        except BaseException as error:
            if watching:
                watching[1].failed(error)
            raise

    return wrapper


def _getting_response(getresponse: Any) -> Any:
    def wrapper(connection: Any, *args: Any, **kwargs: Any) -> Any:
        # urllib3 1.26 first tries an argument that raises TypeError, so the watch stays till then.
        try:
            response = getresponse(connection, *args, **kwargs)
        except TypeError:
            raise
        except Exception as error:
            if watching := vars(connection).pop(_WATCHING, None):
                watching[1].failed(error)
            raise
        if watching := vars(connection).pop(_WATCHING, None):
            status, headers = response.status, response.getheaders()
            if tell := _responded(watching, status, headers, lambda: response.length == 0):
                _peeking.at_http_client(connection, response, tell)
        return response

    return wrapper


def _watch_http_client(client: Any) -> None:
    wrap(client.HTTPConnection, "request", _keeping_body)
    wrap(client.HTTPConnection, "endheaders", _ending_headers)
    wrap(client.HTTPConnection, "getresponse", _getting_response)


def _encoding_files(prepare_body: Any) -> Any:
    """requests reads the files of a form into bytes before anything is sent."""

    def wrapper(request: Any, data: Any, files: Any, *args: Any, **kwargs: Any) -> Any:
        if files and (scope := watched_scope()):
            for file in _bodies.with_contents(files):
                _bodies.note(scope, file)
        return prepare_body(request, data, files, *args, **kwargs)

    return wrapper


def _unseen(send: Any) -> Any:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if scope := watched_scope():
            scope.forbid("a request through urllib3's HTTP/2, which cannot be watched,")
        return send(*args, **kwargs)

    return wrapper


# httpx and httpx2


def _describe_httpx(request: Any) -> Described:
    stream = request.stream
    is_bytes = type(stream).__name__ == "ByteStream"
    body = b"".join(stream) if is_bytes else getattr(stream, "_stream", None)
    return request.method, str(request.url), request.headers.raw, body


def _responded_httpx(watching: Watching, response: Any) -> None:
    status, headers = response.status_code, response.headers.raw
    if tell := _responded(watching, status, headers, lambda: hasattr(response, "_content")):
        _peeking.at_httpx(response, tell)


def _handling(handle_request: Any) -> Any:
    def wrapper(transport: Any, request: Any) -> Any:
        if (watching := _start(_describe_httpx, request)) is None:
            return handle_request(transport, request)
        try:
            response = handle_request(transport, request)
        except BaseException as error:
            watching[1].failed(error)
            raise
        _responded_httpx(watching, response)
        return response

    return wrapper


def _handling_async(handle_async_request: Any) -> Any:
    async def wrapper(transport: Any, request: Any) -> Any:
        if (watching := _start(_describe_httpx, request)) is None:
            return await handle_async_request(transport, request)
        try:
            response = await handle_async_request(transport, request)
        except BaseException as error:
            watching[1].failed(error)
            raise
        _responded_httpx(watching, response)
        return response

    return wrapper


def _watch_httpx(httpx: Any) -> None:
    for transport in (httpx.HTTPTransport, httpx.MockTransport):
        wrap(transport, "handle_request", _handling)
    for transport in (httpx.AsyncHTTPTransport, httpx.MockTransport):
        wrap(transport, "handle_async_request", _handling_async)


# aiohttp, which has connected by the time that it sends


def _describe_aiohttp(request: Any) -> Described:
    body = getattr(request.body, "_value", request.body)
    return request.method, str(request.url), request.headers.items(), getattr(body, "_iter", body)


def _sending_aiohttp(send: Any) -> Any:
    async def watched(request: Any, conn: Any) -> Any:
        watching = _start(_describe_aiohttp, request)
        response = await send(request, conn)
        if watching:
            vars(response)["start"] = partial(_start_aiohttp_response, watching, response)
        return response

    # Not a coroutine of its own, nor with packed arguments, which every request would pay for.
    def wrapper(request: Any, conn: Any) -> Any:
        return watched(request, conn) if watched_scope() else send(request, conn)

    return wrapper


async def _start_aiohttp_response(watching: Watching, response: Any, *args: Any) -> Any:
    del response.start
    try:
        started = await response.start(*args)
    except Exception as error:
        watching[1].failed(error)
        raise
    if tell := _responded(watching, response.status, response.raw_headers, response.content.is_eof):
        tell(await _peeking.at_aiohttp(response, response.status >= 400))
    return started


def _raising_for_status(raise_for_status: Any) -> Any:
    """aiohttp's error does not lead back to the response, on which an adapter left its mark."""

    def wrapper(response: Any) -> None:
        try:
            raise_for_status(response)
        except Exception as error:
            if mark := find_mark(response):
                leave_mark(error, mark)
            raise

    return wrapper


def _watch_aiohttp(aiohttp: Any) -> None:
    wrap(aiohttp.ClientRequest, "send", _sending_aiohttp)
    wrap(aiohttp.ClientResponse, "raise_for_status", _raising_for_status)


def install() -> None:
    when_imported("http.client", _watch_http_client)
    when_imported("httpx", _watch_httpx)
    when_imported("httpx2", _watch_httpx)
    when_imported("aiohttp", _watch_aiohttp)
    wrap_when_imported("urllib3.http2.connection:HTTP2Connection", _unseen, "endheaders")
    # Without the rest, more counts as applied, and nothing less.
    wrap_when_imported("urllib3.connection:HTTPConnection", _keeping_body, "request")
    wrap_when_imported("urllib3.response:HTTPResponse", _peeking.decoding, "_decode")
    wrap_when_imported("requests.models:PreparedRequest", _encoding_files, "prepare_body")
    for module in ("http.client", "urllib3.connection"):
        wrap_when_imported(f"{module}:HTTPConnection", connecting, "connect")
        wrap_when_imported(f"{module}:HTTPSConnection", connecting, "connect")
    for core in ("httpcore._async", "httpcore2._async"):
        wrap_when_imported(f"{core}.connection:AsyncHTTPConnection", connecting, "_connect")
    _libraries.install()
