"""Retries for requests: use `Session`, or mount an `Adapter`."""

from __future__ import annotations

import io
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import requests
import urllib3
from requests.adapters import DEFAULT_POOLBLOCK, DEFAULT_POOLSIZE, HTTPAdapter

from ._callables import refuse_async_callbacks
from ._native import Policy, Request, Retrier
from ._streams import SMALL_BODY, start_of

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from ._options import Options, PoolOptions

__all__ = ["Adapter", "Session"]

_IN_MEMORY: Any = (type(None), bytes, str, bytearray, memoryview)


class Adapter(HTTPAdapter):
    """An `HTTPAdapter` that retries. It takes a policy and its keys, as `doggedly.retry` does."""

    __attrs__ = [*HTTPAdapter.__attrs__, "_retrier"]  # noqa: RUF012

    def __init__(
        self,
        policy: Policy | None = None,
        /,
        *,
        pool_connections: int = DEFAULT_POOLSIZE,
        pool_maxsize: int = DEFAULT_POOLSIZE,
        pool_block: bool = DEFAULT_POOLBLOCK,
        **options: Unpack[Options],
    ) -> None:
        self._retrier = Retrier(policy, dict(options))
        refuse_async_callbacks(options)
        super().__init__(pool_connections, pool_maxsize, pool_block=pool_block)

    def send(
        self,
        request: requests.PreparedRequest,
        stream: bool = False,
        timeout: Any = None,
        verify: Any = True,
        cert: Any = None,
        proxies: Any = None,
    ) -> requests.Response:
        """Sends one request, which is one hop of a redirect, as often as the policy allows."""
        url = request.url
        call = self._retrier.request(request.method or "GET", url, url, request.headers)
        if key := call.new_key:
            request = request.copy()
            request.headers[key[0]] = key[1]
        body = request.body
        start = None
        if not isinstance(body, _IN_MEMORY) and (start := start_of(body)) is None:
            call.cannot_replay()
        try:
            while call.wait():
                try:
                    sent, limits = _with_timeouts(request, timeout, call, start)
                    response = super().send(sent, stream, limits, verify, cert, proxies)
                except Exception as error:
                    call.failed(error)
                    continue
                response.request = request
                if _is_done(response, stream, call):
                    return response
            last: requests.Response = call.outcome()
            return last
        finally:
            call.close()


class Session(requests.Session):
    """A `requests.Session` with an `Adapter` mounted. It takes the adapter's arguments."""

    def __init__(self, policy: Policy | None = None, /, **options: Unpack[PoolOptions]) -> None:
        super().__init__()
        adapter = Adapter(policy, **options)
        self.mount("https://", adapter)
        self.mount("http://", adapter)


def _with_timeouts(
    request: requests.PreparedRequest, timeout: Any, call: Request, start: int | None
) -> tuple[requests.PreparedRequest, Any]:
    """The request as the next try sends it, and that try's timeouts."""
    body: Any = request.body
    if start is not None:
        body.seek(start)
    if isinstance(timeout, urllib3.Timeout):
        if (left := call.time_left) is not None:
            timeout = timeout.clone()
            timeout.total = min(left, timeout.total or left)
        return request, timeout
    if isinstance(timeout, tuple) and len(timeout) != 2:
        return request, timeout  # For requests to refuse, in its own words.
    connect, read = timeout if isinstance(timeout, tuple) else (timeout, timeout)
    limits = call.timeouts(connect, read)
    if (
        connect is not None
        or body is None
        or (isinstance(body, _IN_MEMORY) and len(body) <= SMALL_BODY)
    ):
        return request, limits
    # urllib3 sends a body under the connect timeout, which for bytes bounds the whole upload. A
    # timeout that the caller never set must not end an upload that is merely long.
    # How text beyond ASCII is encoded depends on urllib3's version, so that is left to it.
    if isinstance(body, _IN_MEMORY) and (not isinstance(body, str) or body.isascii()):
        request = request.copy()
        vars(request)["body"] = io.BytesIO(body.encode() if isinstance(body, str) else body)
    return request, (max(limits), limits[1])


def _is_done(response: requests.Response, stream: bool, call: Request) -> bool:
    """Reads as much of a response as requests would, and reports it."""
    status, headers = response.status_code, response.headers.lower_items()
    fails = call.is_failure(status)
    # The session reads a redirect's body itself, and forgives a broken one.
    buffered = not stream and not (300 <= status < 400 and response.is_redirect)
    try:
        body = _read(response, call) if buffered else _peek(response, call) if fails else b""
    except Exception as error:
        response.close()
        if fails:
            call.refused(error, status, headers, b"")
        else:
            call.failed(error)
        return False
    except BaseException:
        response.close()
        raise
    if (
        not call.accepts(status, headers)
        and call.refused(response, status, headers, body)
        and not body
    ):
        response.close()  # One whose body was read holds no connection, and stays readable.
    return not fails


def _read(response: requests.Response, call: Request) -> bytes:
    raw: Any = response.raw
    if call.time_left is None or not hasattr(raw, "read1"):
        return response.content
    raw.stream = partial(_stream_in_time, raw, call)
    try:
        return response.content
    finally:
        del raw.stream


def _stream_in_time(raw: Any, call: Request, _size: int, decode_content: bool) -> Iterator[bytes]:
    """Stands in for urllib3's `stream`, whose timeout starts afresh with every byte."""
    while True:
        left = call.time_left or 0.0
        if sock := getattr(raw.connection, "sock", None):
            sock.settimeout(min(left, sock.gettimeout() or left))
        if not (chunk := raw.read1(SMALL_BODY, decode_content=decode_content)):
            return
        yield chunk
        if call.is_overdue and not raw.closed:
            raise urllib3.exceptions.ReadTimeoutError(raw._pool, None, "Read timed out.")


def _peek(response: requests.Response, call: Request) -> bytes:
    """The body of a small refusal, which stays there for the caller to stream."""
    raw = response.raw
    length = getattr(raw, "length_remaining", None)
    if length is None or length > SMALL_BODY:
        return b""
    encoded = (
        raw.read() if call.time_left is None else b"".join(_stream_in_time(raw, call, 0, False))
    )
    response.raw, copy = (
        urllib3.HTTPResponse(
            io.BytesIO(encoded),
            raw.headers,
            raw.status,
            raw.version,
            reason=raw.reason,
            preload_content=False,
            decode_content=False,
            original_response=raw._original_response,
            enforce_content_length=False,
        )
        for _ in range(2)
    )
    try:
        return copy.read(SMALL_BODY, decode_content=True)
    except urllib3.exceptions.DecodeError:
        return b""
