"""What `doggedly.httpx` and `doggedly.httpx2` share. The two libraries have no class in common."""

from __future__ import annotations

import inspect
import sys
from contextlib import suppress
from types import FrameType
from typing import Any, ClassVar

from ._decorator import is_async, refuse_async_callbacks
from ._native import Call, Policy, Retrier
from ._waiting import ready, time_limit

# A refusal's body up to this size is read even if the caller streams.
_SMALL = 64 * 1024
# What a client ignores once it is given a transport.
_CONNECTION_OPTIONS = ("verify", "cert", "trust_env", "http1", "http2", "limits", "proxy")
_DEFAULT_TIMEOUTS = dict.fromkeys(("connect", "read", "write", "pool"), 5.0)


class _Retrying:
    _library: ClassVar[Any]
    _is_async: ClassVar[bool]

    def __init__(
        self, policy: Policy | None = None, /, *, transport: Any = None, **options: Any
    ) -> None:
        connection = {name: options.pop(name) for name in _CONNECTION_OPTIONS if name in options}
        self._retrier = Retrier(policy, options)
        if not self._is_async:
            refuse_async_callbacks(options)
        self._inner = transport
        if transport is None:
            # A bare transport would ignore HTTPS_PROXY and NO_PROXY, and go direct.
            client = self._library.AsyncClient if self._is_async else self._library.Client
            self._inner = client(**connection)
        elif connection:
            raise TypeError(f"give {', '.join(connection)} to the transport that is wrapped")
        self._route = self._inner._transport_for_url if transport is None else None

    def _start(self, request: Any) -> tuple[Call, Any]:
        """The call, and the request to send: a copy, if it takes a key."""
        url = request.url
        call = self._retrier.request(request.method, str(url), request.headers)
        if key := call.new_key:
            headers = [*request.headers.raw, key]
            request = self._library.Request(
                request.method,
                url,
                headers=headers,
                stream=request.stream,
                extensions=request.extensions,
            )
        return call, request

    def _set_timeouts(self, request: Any, own: dict[str, Any], call: Call) -> None:
        if own == _DEFAULT_TIMEOUTS:
            # What the policy spells out wins over a default that nobody chose.
            connect, read = self._retrier.own_timeouts
            if connect is None and read is None and call.time_left is None:
                return
            own = own | {"connect": connect or 5.0, "read": read or 5.0}
        connect, read = call.timeouts(own.get("connect"), own.get("read"))
        write = call.timeouts(None, own.get("write"))[1]
        waits = [wait for wait in (own.get("pool"), call.time_left) if wait is not None]
        limits = {
            "connect": connect,
            "read": read,
            "write": write,
            "pool": min(waits, default=None),
        }
        request.extensions["timeout"] = limits

    def _must_read(self, response: Any, streams: bool, fails: bool) -> bool:
        if response.is_closed or not streams:
            return not response.is_closed
        length = response.headers.get("content-length", "") if fails else ""
        return length.isdecimal() and int(length) <= _SMALL

    def _report(self, response: Any, raw: bytes | None, fails: bool, call: Call) -> bool:
        """Reports a response whose body, if it was read, is `raw`. True if it must be closed."""
        status, headers = response.status_code, response.headers.raw
        if raw is not None:
            response.stream = self._library.ByteStream(raw)
        if not fails:
            call.answered(status, headers)
            return False
        body = response.content if response.is_closed else b""
        if raw and len(raw) <= _SMALL:
            with suppress(self._library.DecodingError):
                body = self._library.Response(status, headers=headers, content=raw).content
        return call.refused(response, status, headers, body) and raw is None


def _report_error(error: Exception, refusal: Any, call: Call) -> None:
    if refusal is None:
        call.failed(error)
    else:
        # Its status and Retry-After hold, though its body broke.
        call.refused(error, refusal.status_code, refusal.headers.raw, b"")


def _caller_streams() -> bool:
    """httpx does not tell a transport whether the body will be streamed, but `send` knows."""
    frame: FrameType | None = sys._getframe(2)
    while frame:
        if frame.f_code.co_name == "send" and frame.f_globals["__name__"].startswith("httpx"):
            return bool(frame.f_locals.get("stream", True))
        frame = frame.f_back
    return True


class _Body:
    """A request's body, and whether and how it can be sent again."""

    __slots__ = ("_files", "_stream")

    def __init__(self, stream: Any, call: Call) -> None:
        self._stream = stream
        self._files: list[tuple[Any, int]] = []
        sources = [getattr(stream, "_stream", stream)]
        if hasattr(stream, "fields"):
            sources = [getattr(field, "file", b"") for field in stream.fields]
        for source in sources:
            if isinstance(source, (bytes, str, list, tuple)):
                continue
            try:
                # An asynchronous file's `seek` would have to be awaited.
                if is_async(source.seek):
                    call.cannot_replay()
                else:
                    source.seek(start := source.tell())
                    self._files.append((source, start))
            except (AttributeError, OSError, ValueError):
                call.cannot_replay()

    def rewind(self) -> None:
        for file, start in self._files:
            file.seek(start)
            # httpx2 takes a file for an iterator, and refuses to read one twice.
            self._stream._is_stream_consumed = False


class Sync(_Retrying):
    _is_async = False

    def handle_request(self, request: Any) -> Any:
        """Sends one request, which is one hop of a redirect, as often as the policy allows."""
        streams, own = _caller_streams(), request.extensions.get("timeout", {})
        call, request = self._start(request)
        body = _Body(request.stream, call)
        transport = self._route(request.url) if self._route else self._inner
        try:
            while call.wait():
                response, fails = None, False
                try:
                    body.rewind()
                    self._set_timeouts(request, own, call)
                    response = transport.handle_request(request)
                    fails = call.is_failure(response.status_code)
                    must_read = self._must_read(response, streams, fails)
                    raw = self._read(response, request, call) if must_read else None
                except Exception as error:
                    _report_error(error, response if fails else None, call)
                    continue
                if self._report(response, raw, fails, call):
                    response.close()
                if not fails:
                    return response
            return call.outcome()
        finally:
            call.close()
            # A redirect or a second `send` starts from the caller's own timeouts.
            request.extensions["timeout"] = own

    def _read(self, response: Any, request: Any, call: Call) -> bytes:
        try:
            if (left := call.time_left) is None:
                return b"".join(response.stream)
            limits = request.extensions["timeout"]
            limits["read"] = min(left, limits["read"])
            chunks = []
            for chunk in response.stream:
                if call.is_overdue:
                    raise self._library.ReadTimeout("The body did not arrive in time.")
                chunks.append(chunk)
            return b"".join(chunks)
        finally:
            response.stream.close()

    def close(self) -> None:
        self._inner.close()


class Async(_Retrying):
    _is_async = True

    async def handle_async_request(self, request: Any) -> Any:
        """Sends one request, which is one hop of a redirect, as often as the policy allows."""
        streams, own = _caller_streams(), request.extensions.get("timeout", {})
        call, request = self._start(request)
        body = _Body(request.stream, call)
        transport = self._route(request.url) if self._route else self._inner
        try:
            while (step := call.step()) is True or await ready(call, step):
                response, fails = None, False
                try:
                    body.rewind()
                    self._set_timeouts(request, own, call)
                    with time_limit(call.time_left, self._library.ReadTimeout):
                        response = await transport.handle_async_request(request)
                        fails = call.is_failure(response.status_code)
                        must_read = self._must_read(response, streams, fails)
                        raw = await self._read(response) if must_read else None
                except Exception as error:
                    _report_error(error, response if fails else None, call)
                    continue
                if self._report(response, raw, fails, call):
                    await response.aclose()
                if not fails:
                    return response
            return call.outcome()
        finally:
            call.close()
            request.extensions["timeout"] = own

    async def _read(self, response: Any) -> bytes:
        try:
            return b"".join([chunk async for chunk in response.stream])
        finally:
            await response.stream.aclose()

    async def aclose(self) -> None:
        await self._inner.aclose()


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
