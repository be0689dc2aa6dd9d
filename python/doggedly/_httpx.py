"""What `doggedly.httpx` and `doggedly.httpx2` share. The two libraries have no class in common."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from types import CodeType, FrameType
from typing import Any, ClassVar

from ._callables import refuse_async_callbacks
from ._driver import ready
from ._native import Policy, Request, Retrier
from ._streams import SMALL_BODY, start_of
from ._waiting import time_limit

# What a client ignores once it is given a transport.
_CONNECTION_OPTIONS = ("verify", "cert", "trust_env", "http1", "http2", "limits", "proxy")
_DEFAULT_TIMEOUTS = dict.fromkeys(("connect", "read", "write", "pool"), 5.0)
_NO_TIMEOUTS = dict.fromkeys(_DEFAULT_TIMEOUTS)
_NO_LIMIT = nullcontext()
# Three of ours and three of the client's; more if another transport wraps this one.
_FRAMES_BELOW_SEND = 6


class _Retrying:
    """All that the blocking and the asynchronous transport do alike."""

    _library: Any
    _is_async: ClassVar[bool]

    def __init__(
        self, policy: Policy | None = None, /, *, transport: Any = None, **options: Any
    ) -> None:
        connection = {name: options.pop(name) for name in _CONNECTION_OPTIONS if name in options}
        self._retrier = Retrier(policy, options)
        if not self._is_async:
            refuse_async_callbacks(options)
        client = self._library.AsyncClient if self._is_async else self._library.Client
        self._plain_request = getattr(client.request, "__code__", None)
        self._inner = transport
        if transport is None:
            # A bare transport would ignore HTTPS_PROXY and NO_PROXY, and go direct.
            self._inner = client(**connection)
        elif connection:
            raise TypeError(f"give {', '.join(connection)} to the transport that is wrapped")
        self._direct = transport or (None if self._inner._mounts else self._inner._transport)
        self._spells_out_timeouts = self._retrier.own_timeouts != (None, None)
        self._bytes = self._library.ByteStream

    def _start(self, request: Any) -> tuple[Request, Any, Any, _Body | None]:
        """The call, the transport for its tries, the request to send and its streamed body."""
        url = request.url
        call = self._retrier.request(request.method, url, url.netloc, request.headers)
        if key := call.new_key:
            # A copy, since sending the caller's request a second time is a new intent.
            request = self._library.Request(
                request.method,
                url,
                headers=[*request.headers.raw, key],
                stream=request.stream,
                extensions=request.extensions,
            )
        body = None if type(request.stream) is self._bytes else _Body(request.stream, call)
        return call, self._direct or self._inner._transport_for_url(url), request, body

    def _prepare_try(
        self, call: Request, request: Any, body: _Body | None, own: dict[str, Any]
    ) -> float | None:
        """Rewinds the body and fits the caller's `own` timeouts to the try. Returns its seconds."""
        if body:
            body.rewind()
        left = call.time_left
        if left or self._spells_out_timeouts or None in own.values():
            if own == _DEFAULT_TIMEOUTS:
                # What the policy spells out wins over a default that nobody chose.
                connect, read = self._retrier.own_timeouts
                own = own | {"connect": connect or own["connect"], "read": read or own["read"]}
            connect, read = call.timeouts(own.get("connect"), own.get("read"))
            waits = [wait for wait in (own.get("pool"), left) if wait is not None]
            request.extensions["timeout"] = {
                "connect": connect,
                "read": read,
                "write": call.timeouts(None, own.get("write"))[1],
                "pool": min(waits, default=None),
            }
        return left

    def _reads_ahead(self, response: Any, call: Request) -> bool:
        """Whether to read the body here, where a cut can be retried."""
        return not response.is_closed and (
            not _caller_streams(self._plain_request) or _is_small_refusal(response, call)
        )

    def _must_close(self, response: Any, call: Request) -> bool:
        """Reports a failing response. True if a retry follows and it still holds a connection."""
        status, headers, body = response.status_code, response.headers.raw, b""
        is_read = isinstance(response.stream, self._bytes)
        if is_read and len(raw := b"".join(response.stream)) <= SMALL_BODY:
            with suppress(self._library.DecodingError):
                body = self._library.Response(status, headers=headers, content=raw).content
        return call.refused(response, status, headers, body) and not is_read


def _is_small_refusal(response: Any, call: Request) -> bool:
    length = response.headers.get("content-length", "")
    is_small = length.isdecimal() and int(length) <= SMALL_BODY
    return is_small and call.is_failure(response.status_code)


def _report_error(error: Exception, response: Any, call: Request) -> None:
    if response is not None and call.is_failure(response.status_code):
        # Its status and Retry-After hold, though its body broke.
        call.refused(error, response.status_code, response.headers.raw, b"")
    else:
        call.failed(error)


def _caller_streams(plain_request: CodeType | None) -> bool:
    """httpx does not tell a transport whether the body will be streamed, but `send` knows."""
    try:
        # Most calls come through `request`, which never streams. A local costs far more to read.
        if sys._getframe(_FRAMES_BELOW_SEND + 1).f_code is plain_request:
            return False
        frame: FrameType | None = sys._getframe(_FRAMES_BELOW_SEND)
    except ValueError:
        return True
    while frame:
        if frame.f_code.co_name == "send" and "follow_redirects" in frame.f_code.co_varnames:
            return bool(frame.f_locals.get("stream", True))
        frame = frame.f_back
    return True


class _Body:
    """A request's body, and whether and how it can be sent again."""

    __slots__ = ("_files", "_stream")

    def __init__(self, stream: Any, call: Request) -> None:
        self._stream = stream
        self._files: list[tuple[Any, int]] = []
        sources = [getattr(stream, "_stream", stream)]
        if hasattr(stream, "fields"):
            sources = [getattr(field, "file", b"") for field in stream.fields]
        for source in sources:
            if isinstance(source, (bytes, str, list, tuple)):
                continue
            if (start := start_of(source)) is None:
                call.cannot_replay()
            else:
                self._files.append((source, start))

    def rewind(self) -> None:
        for file, start in self._files:
            file.seek(start)
            # httpx2 takes a file for an iterator, and refuses to read one twice.
            self._stream._is_stream_consumed = False


class Sync(_Retrying):
    _is_async = False

    def handle_request(self, request: Any) -> Any:
        """Sends one request, which is one hop of a redirect, as often as the policy allows."""
        call, transport, request, body = self._start(request)
        own = request.extensions.get("timeout") or _NO_TIMEOUTS
        try:
            while call.wait():
                response = None
                try:
                    left = self._prepare_try(call, request, body, own)
                    response = transport.handle_request(request)
                    if self._reads_ahead(response, call):
                        stream = response.stream
                        try:
                            chunks = self._in_time(stream, request, call) if left else stream
                            response.stream = self._bytes(b"".join(chunks))
                        finally:
                            stream.close()
                except Exception as error:
                    _report_error(error, response, call)
                    continue
                if call.accepts(response.status_code, response.headers.raw):
                    return response
                if self._must_close(response, call):
                    response.close()
            return call.outcome()
        finally:
            _finish(call, request, own)

    def _in_time(self, stream: Any, request: Any, call: Request) -> Iterator[bytes]:
        limits = request.extensions["timeout"]
        limits["read"] = call.timeouts(None, limits["read"])[1]
        for chunk in stream:
            if call.is_overdue:
                raise self._library.ReadTimeout("The body did not arrive in time.")
            yield chunk

    def close(self) -> None:
        self._inner.close()


class Async(_Retrying):
    _is_async = True

    async def handle_async_request(self, request: Any) -> Any:
        """As `Sync.handle_request`."""
        call, transport, request, body = self._start(request)
        own = request.extensions.get("timeout") or _NO_TIMEOUTS
        try:
            while (step := call.step()) is True or await ready(call, step):
                response = None
                try:
                    left = self._prepare_try(call, request, body, own)
                    with time_limit(left, self._library.ReadTimeout) if left else _NO_LIMIT:
                        response = await transport.handle_async_request(request)
                        if self._reads_ahead(response, call):
                            stream = response.stream
                            try:
                                response.stream = self._bytes(b"".join([it async for it in stream]))
                            finally:
                                await stream.aclose()
                except Exception as error:
                    _report_error(error, response, call)
                    continue
                if call.accepts(response.status_code, response.headers.raw):
                    return response
                if self._must_close(response, call):
                    await response.aclose()
            return call.outcome()
        finally:
            _finish(call, request, own)

    async def aclose(self) -> None:
        await self._inner.aclose()


def _finish(call: Request, request: Any, own: dict[str, Any]) -> None:
    call.close()
    # A redirect or a second `send` starts from the caller's own timeouts.
    request.extensions["timeout"] = own


class Wrapping:
    """Makes a client retry on every transport that it set up for itself."""

    _transport_class: ClassVar[Any]
    _transport: Any
    _mounts: dict[Any, Any]

    def __init__(self, policy: Policy | None = None, /, **options: Any) -> None:
        own = inspect.signature(super().__init__).parameters
        super().__init__(**{name: options.pop(name) for name in own if name in options})
        self._transport = self._transport_class(policy, transport=self._transport, **options)
        self._mounts = {
            pattern: inner and self._transport_class(policy, transport=inner, **options)
            for pattern, inner in self._mounts.items()
        }
