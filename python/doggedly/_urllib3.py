"""urllib3's timeouts and responses, which are those of requests too, and its part of `install`."""

from __future__ import annotations

import io
import socket
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from math import inf
from typing import Any

import urllib3

from ._layers import claim, installed, is_claimed, is_sdk_retry, retrier_for
from ._native import Request, Retrier
from ._patching import wrap
from ._sockets import PIECE, Limit, bind_urllib3
from ._streams import ReadAhead, may_explain, start_of

IN_MEMORY: Any = (bytes, str, bytearray, memoryview)

# Those of `HTTPConnectionPool.urlopen`, after the method and the URL.
_ARGUMENTS = (
    *("body", "headers", "retries", "redirect", "assert_same_host", "timeout", "pool_timeout"),
    *("release_conn", "chunked", "body_pos", "preload_content", "decode_content"),
)


class _Hop:
    """An attempt in flight. A pool follows a redirect by calling itself, inside that attempt."""

    __slots__ = ("call", "is_followed", "pool", "retrier")

    def __init__(self, retrier: Retrier, pool: Any, call: Request) -> None:
        self.retrier, self.pool, self.call, self.is_followed = retrier, pool, call, False

    def follow(self, pool: Any, retries: Any) -> bool:
        """Ends the attempt, if these arguments are those of its next hop."""
        history = getattr(retries, "history", None)
        if (
            self.is_followed
            or pool is not self.pool
            or not (history and history[-1].redirect_location)
        ):
            return False
        self.is_followed = True
        self.call.responded(None, history[-1].status, (), b"")
        return True


_hop: ContextVar[_Hop | None] = ContextVar("doggedly.urllib3", default=None)


def install(library: Any) -> None:
    def retrying(urlopen: Any) -> Any:
        def wrapper(pool: Any, method: str, url: str, *args: Any, **kwargs: Any) -> Any:
            hop = _hop.get()
            if hop or (installed and not (is_claimed() and _is_single(kwargs.get("retries")))):
                given = dict(zip(_ARGUMENTS, args, strict=False), **kwargs)
                send = partial(urlopen, pool, method, url)
                if hop and hop.follow(pool, given.get("retries")):
                    return _send_retrying(hop.retrier, send, pool, method, url, given, hop.call)
                if is_claimed():
                    return send(**given | {"retries": _only_redirects(_retries(pool, given))})
                if (retrier := retrier_for()) and not is_sdk_retry(given.get("headers") or {}):
                    return _send_retrying(retrier, send, pool, method, url, given, None)
            return urlopen(pool, method, url, *args, **kwargs)

        return wrapper

    wrap(library.HTTPConnectionPool, "urlopen", retrying)


def _retries(pool: Any, given: dict[str, Any]) -> urllib3.Retry:
    return urllib3.Retry.from_int(given.get("retries"), given.get("redirect", True), pool.retries)


def _is_single(retries: Any) -> bool:
    return getattr(retries, "total", None) == 0 and not retries.status_forcelist


def _only_redirects(retries: urllib3.Retry) -> urllib3.Retry:
    """One attempt is one request. An error comes as it does when urllib3's retries are spent."""
    if _is_single(retries):
        return retries
    # Not `new`, since a subclass may add statuses of its own, or need them.
    return urllib3.Retry(
        total=retries.total,
        connect=retries.connect is not False and 0,
        read=retries.read is not False and 0,
        redirect=retries.redirect,
        other=0,
        allowed_methods=retries.allowed_methods,
        raise_on_redirect=retries.raise_on_redirect,
        history=retries.history,
        respect_retry_after_header=False,
        remove_headers_on_redirect=retries.remove_headers_on_redirect,
    )


def _send_retrying(
    retrier: Retrier,
    send_once: Any,
    pool: Any,
    method: str,
    url: str,
    given: dict[str, Any],
    earlier: Request | None,
) -> Any:
    if url.startswith("/"):
        host = f"[{pool.host}]" if ":" in pool.host else pool.host
        url = f"{pool.scheme}://{host}{f':{pool.port}' if pool.port else ''}{url}"
    headers = pool.headers if given.get("headers") is None else given["headers"]
    body: Any = b"" if given.get("body") is None else given["body"]
    retries, timeout = _retries(pool, given), _timeout(pool, given)
    given["retries"] = _only_redirects(retries)
    call = retrier.request(method.upper(), url, headers.items(), body, earlier)
    if key := call.new_key:
        given["headers"] = urllib3._collections.HTTPHeaderDict(headers)
        given["headers"][key[0]] = key[1]
    start = None
    if not isinstance(body, IN_MEMORY) and (start := start_of(body)) is None:
        call.cannot_replay()
    is_loaded, hop, claimed = given.get("preload_content", True), _Hop(retrier, pool, call), claim()
    bind_urllib3()
    try:
        while call.wait():
            token = _hop.set(hop)
            try:
                if start is not None:
                    body.seek(start)
                left = call.sending()
                timeouts, write = timeouts_for(timeout, call.default_timeouts, left)
                is_pair = isinstance(timeouts, tuple)
                given["timeout"] = urllib3.Timeout(None, *timeouts) if is_pair else timeouts
                with Limit(left, write) as limit:
                    response = send_once(**given)
            except Exception as error:
                if hop.is_followed:
                    raise
                call.failed(error)
                continue
            finally:
                _hop.reset(token)
            if hop.is_followed:
                return response
            response.retries = retries  # A `PoolManager` counts its redirects on from these.
            response, is_done = _report(response, method, is_loaded, call)
            limit.lift()
            if is_done:
                return response
        return call.outcome()
    finally:
        call.close()
        if claimed:
            claimed.clear()


def _timeout(pool: Any, given: dict[str, Any]) -> Any:
    """The request's timeout, in the form that `timeouts_for` takes."""
    timeout = pool._get_timeout(given.get("timeout", pool.timeout))
    if timeout.total is not None:
        return timeout
    return tuple(
        socket.getdefaulttimeout() if seconds is timeout.DEFAULT_TIMEOUT else seconds
        for seconds in (timeout._connect, timeout._read)
    )


def _report(response: Any, method: str, is_loaded: bool, call: Request) -> tuple[Any, bool]:
    """The response, which may have been read ahead, and whether it ends the call well."""
    status, body, is_whole = response.status, b"", is_loaded
    try:
        if is_loaded:
            body = response.data
        elif call.is_failure(status) and may_explain(response.headers.get("content-length", "")):
            response, ahead = read_ahead(response, method, False)
            ahead.fill()
            body, is_whole = decoded_start(response, ahead), ahead.is_whole
        verdict = ((rule := call.fail_if) and rule(response)) or forced(
            status, response.retries, call
        )
        if call.responded(response, status, response.headers.items(), body, verdict):
            return response, True
    except BaseException:
        response.close()
        response.release_conn()
        raise
    if call.will_retry:
        # One that was read to its end stays readable.
        if not is_whole:
            response.close()
        response.release_conn()
    return response, False


def forced(status: int, retries: urllib3.Retry, call: Request) -> str | None:
    """The kind for a status that a client's own `Retry` names, beside those of the policy."""
    return "server" if status in retries.status_forcelist and not call.lists(status) else None


def timeouts_for(
    timeout: Any, defaults: tuple[float, float | None], left: float | None
) -> tuple[Any, float | None]:
    """An attempt's `timeout`, and that for an upload. urllib3 sends one under the connect timeout,
    which must not end it if the caller never set that. A bad value is for the client to refuse."""
    if left is None and type(timeout) in (int, float):
        return timeout, timeout
    if isinstance(timeout, urllib3.Timeout):
        if left is not None:
            timeout = timeout.clone()
            timeout.total = min(left, timeout.total or left)
        return timeout, None
    if isinstance(timeout, tuple) and len(timeout) != 2:
        return timeout, None
    connect, read = timeout if isinstance(timeout, tuple) else (timeout, timeout)
    for seconds in (connect, read):
        if seconds is not None and not (type(seconds) in (int, float) and seconds > 0):
            return timeout, None
    default_connect, default_read = defaults
    read = read or default_read
    return (min(connect or default_connect, left or inf), read), connect or read or inf


def read_ahead(raw: Any, method: str | None, whole: bool) -> tuple[Any, ReadAhead]:
    """A response to use in place of this one, and its body, which can be filled beforehand."""
    # Until its end, a body of unknown length is given up only in pieces of this size.
    ahead = ReadAhead(raw.stream(PIECE if whole else 256, decode_content=False))
    twin: Any = urllib3.HTTPResponse(
        _Unread(ahead, raw),
        raw.headers,
        raw.status,
        raw.version,
        reason=raw.reason,
        preload_content=False,
        decode_content=raw.decode_content,
        enforce_content_length=False,
        request_method=method,
    )
    for name in ("_original_response", "_pool", "_request_url", "msg", "retries", "version_string"):
        setattr(twin, name, getattr(raw, name, None))
    twin._connection, raw._connection = raw._connection, None
    return twin, ahead


def decoded_start(raw: Any, ahead: ReadAhead) -> bytes:
    encoding = {"content-encoding": raw.headers.get("content-encoding", "")}
    start = io.BytesIO(ahead.start[: Request.ERROR_BODY])
    with suppress(urllib3.exceptions.DecodeError):
        return urllib3.HTTPResponse(start, encoding).data or b""
    return b""


class _Unread(io.RawIOBase):
    """A body that was read ahead, as the file that urllib3 reads from."""

    def __init__(self, body: ReadAhead, raw: Any) -> None:
        self._chunks, self._chunk, self._raw = iter(body), memoryview(b""), raw

    def readinto(self, buffer: Any) -> int:
        self._chunk = self._chunk or memoryview(next(self._chunks, b""))
        piece, self._chunk = self._chunk[: len(buffer)], self._chunk[len(buffer) :]
        buffer[: len(piece)] = piece
        if not piece and len(buffer):
            self.close()
        return len(piece)

    def read1(self, size: int = PIECE) -> bytes | None:
        return self.read(size)

    def close(self) -> None:
        super().close()
        self._raw.close()
