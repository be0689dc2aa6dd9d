"""The attempts of a request of aiohttp, for its middleware and for `install`."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any

import aiohttp
from aiohttp import ClientHandlerType, ClientRequest, ClientResponse
from aiohttp.client import DEFAULT_TIMEOUT
from aiohttp.helpers import sentinel

from . import _cookies, _peeking, _streams
from ._driver import ready
from ._layers import claim, installed, is_claimed, is_sdk_retry, retrier_for
from ._native import FirstAttempt, Request, Retrier, current_scope
from ._patching import reset_in_task, wrap
from ._waiting import time_limit
from ._why import find_mark, leave_mark


class _Send:
    """One `session.request`, with what a middleware is not told of it.

    Every request makes one, so it has no `__init__`, and its methods can be the middleware.
    """

    #: For those methods, unless they are given one.
    retrier: Retrier
    total: float | None = None
    redirected: Request | None = None
    given_up: tuple[ClientRequest, BaseException] | None = None

    def installed(
        self, request: ClientRequest, handler: ClientHandlerType, given: Retrier | None = None
    ) -> Awaitable[ClientResponse]:
        if is_claimed() or current_scope() or is_sdk_retry(request.headers):
            return handler(request)
        return self.retrying(request, handler, given)

    async def retrying(
        self, request: ClientRequest, handler: ClientHandlerType, given: Retrier | None = None
    ) -> ClientResponse:
        retrier = given or self.retrier
        if self.given_up:
            (failed, error), self.given_up = self.given_up, None
            if request is not failed:
                raise error  # aiohttp resends once after a lost connection, outside all middleware.
        parts, payload = request.url, request._body
        # Unlike `str`, these run no Python code that aiohttp would not.
        url = f"{parts.scheme}://{parts.host_port_subcomponent}{parts.raw_path_qs}"
        body = b"" if payload is None else getattr(payload, "_value", payload)
        claimed = claim() if installed else None
        call = first = response = None
        try:
            if not self.redirected:
                first = retrier.first_attempt(request.method, url, request.headers.items(), body)
            if first:
                try:
                    response = await handler(request)
                except Exception as error:
                    call = _start(retrier, self, request, url, body, first)
                    await _settle(request, call, error)
                    call.failed(error)
                else:
                    if first.succeeded(response.status, response._raw_headers):
                        if not response.content.is_eof():
                            start = partial(_start, retrier, self, request, url, body, first)
                            late = partial(copy_context().run, _answered, start, response)
                            _retry_read(response, request, handler, self, late)
                        return response
            call = call or _start(retrier, self, request, url, body, first)
            return await _attempts(request, handler, call, self, response)
        except BaseException as error:
            if held := call or first:
                held.close()
            if isinstance(error, (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError)):
                self.given_up = request, error
            raise
        finally:
            if claimed:
                claimed.clear()


_send: ContextVar[_Send | None] = ContextVar("doggedly.aiohttp", default=None)


def _noting(request: Any) -> Any:
    async def noted(self: Any, method: str, str_or_url: Any, **kwargs: Any) -> Any:
        if (middlewares := kwargs.get("middlewares")) is None:
            middlewares = self._middlewares
        if installed and Middleware not in map(type, middlewares or ()) and (it := retrier_for()):
            middlewares = kwargs["middlewares"] = (*(middlewares or ()), _Installed(it))
        if not middlewares:
            return await request(self, method, str_or_url, **kwargs)
        if (timeout := kwargs.get("timeout", sentinel)) is sentinel:
            timeout = self._timeout
        elif not isinstance(timeout, aiohttp.ClientTimeout):
            timeout = aiohttp.ClientTimeout(total=timeout)
        for each in middlewares:
            if isinstance(each, Middleware) and (each.retrier.own_timeouts or not timeout.total):
                kwargs["timeout"] = timeout = each.fill_in(timeout, method)
        token = _send.set(send := _Send())
        send.total = timeout.total
        try:
            return await request(self, method, str_or_url, **kwargs)
        finally:
            reset_in_task(token)

    def wrapper(self: Any, method: str, str_or_url: Any, **kwargs: Any) -> Any:
        """Where ours is the only middleware and no timeout is missing, it is simply told."""
        if (middlewares := kwargs.get("middlewares")) is None:
            middlewares = self._middlewares
        sending: Any
        if middlewares:
            if len(middlewares) > 1 or type(middlewares[0]) is not Middleware:
                return noted(self, method, str_or_url, **kwargs)
            send = _Send()
            send.retrier, sending = middlewares[0].retrier, send.retrying
        elif latest := installed[-1:]:
            send = _Send()
            send.retrier, sending = latest[0], send.installed
        else:
            return request(self, method, str_or_url, **kwargs)
        send.total = getattr(kwargs.get("timeout", self._timeout), "total", None)
        if not send.total or send.retrier.own_timeouts:
            return noted(self, method, str_or_url, **kwargs)
        kwargs["middlewares"] = (sending,)
        return request(self, method, str_or_url, **kwargs)

    return wrapper


def install(library: Any) -> None:
    wrap(library.ClientSession, "_request", _noting)


install(aiohttp)


class Middleware:
    def __init__(self, retrier: Retrier) -> None:
        self.retrier = retrier

    def fill_in(self, given: aiohttp.ClientTimeout, method: str) -> aiohttp.ClientTimeout:
        """Sets the timeouts that the caller left open."""
        connect = given.sock_connect or given.connect
        if given is DEFAULT_TIMEOUT and (own := self.retrier.own_timeouts):
            connect = own[0] or connect
        default_connect, default_read = self.retrier.default_timeouts(method.upper())
        return aiohttp.ClientTimeout(
            total=given.total,
            connect=given.connect,
            sock_connect=connect or default_connect,
            sock_read=given.sock_read or default_read,
            ceil_threshold=given.ceil_threshold,
        )

    # Not a coroutine of its own, which every request would pay for.
    def __call__(
        self, request: ClientRequest, handler: ClientHandlerType
    ) -> Awaitable[ClientResponse]:
        return (_send.get() or _Send()).retrying(request, handler, self.retrier)


class _Installed(Middleware):
    """The innermost, since only there does it show if another middleware holds one of ours."""

    def __call__(
        self, request: ClientRequest, handler: ClientHandlerType
    ) -> Awaitable[ClientResponse]:
        return (_send.get() or _Send()).installed(request, handler, self.retrier)


def _start(
    retrier: Retrier,
    send: _Send,
    request: ClientRequest,
    url: str,
    body: object,
    first: FirstAttempt | None,
) -> Request:
    earlier, send.redirected = send.redirected, None
    if not isinstance(body, bytes):
        _streams.note(getattr(body, "_iter", body))
    call = retrier.request(request.method, url, request.headers.items(), body, earlier, first)
    if key := call.new_key:
        request.headers[key[0]] = key[1]
    return call


def _answered(start: Callable[[], Request], response: ClientResponse) -> Request:
    """The call of a first attempt whose head was a plain success."""
    call = start()
    call.responded(response, response.status, response.raw_headers, b"")
    return call


async def _attempts(
    request: ClientRequest,
    handler: ClientHandlerType,
    call: Request,
    send: _Send,
    answer: ClientResponse | None = None,
) -> ClientResponse:
    """`answer` is the response to a first attempt that the call has taken over."""
    claimed = claim() if installed else None
    try:
        while (step := call.step()) is True or await ready(call, step):
            try:
                if answer is not None:
                    response, answer = answer, None
                elif (seconds := call.sending()) is None:
                    response = await handler(request)
                else:
                    with time_limit(seconds, aiohttp.SocketTimeoutError):
                        response = await handler(request)
            except Exception as error:
                await _settle(request, call, error)
                call.failed(error)
                continue
            status = response.status
            body = await _peek(response, request, call) if call.reads_body(status) else b""
            try:
                verdict = (rule := call.fail_if) and await _judge(rule, response, request, call)
            except (aiohttp.ClientPayloadError, aiohttp.ClientConnectionError) as error:
                await _settle(request, call, error)
                call.broke(error, status, response.raw_headers)
                continue
            if done := call.responded(response, status, response.raw_headers, body, verdict):
                if done is not True:
                    await done
                if 300 <= status < 400:
                    send.redirected = call
                if not response.content.is_eof():
                    _retry_read(response, request, handler, send, call)
                return response
            if call.will_retry:
                _keep_cookies(request, response)
                # One that has arrived holds no connection, and stays readable.
                if not response.content.is_eof():
                    response.close()
        last: ClientResponse = call.outcome()
        return last
    except BaseException:
        call.close()
        raise
    finally:
        if claimed:
            claimed.clear()


async def _judge(rule: Any, response: ClientResponse, request: ClientRequest, call: Request) -> Any:
    """What `fail_if` makes of a response. It must be async to read the body."""
    try:
        with time_limit(call.time_left, aiohttp.SocketTimeoutError):
            verdict = await it if inspect.isawaitable(it := rule(response)) else it
        if verdict:
            await _settle(request, call)
    except BaseException:
        response.close()
        raise
    return verdict


def _keep_cookies(request: ClientRequest, response: ClientResponse) -> None:
    """Gives the session the cookies of a response that it may never see, and sends them on."""
    if not (set_ := response.headers.getall("set-cookie", ())):
        return
    jar = request.session.cookie_jar

    def in_jar() -> str:
        return jar.filter_cookies(request.url).output(attrs=[], header="", sep=";").strip()

    sent, before = request.headers.pop("cookie", None), in_jar()
    jar.update_cookies(response.cookies, response.url)
    if header := _cookies.next_header(sent, before, in_jar(), set_):
        request.headers["Cookie"] = header


async def _settle(request: ClientRequest, call: Request, error: Exception | None = None) -> None:
    """Stops a body that is still being written, and notes whether it can be sent again."""
    if error and getattr(request._timer, "_cancelled", False):
        raise error  # The caller's own total timeout has passed.
    if writer := request._writer:
        writer.cancel()
        await asyncio.wait([writer])
    if getattr(request.body, "consumed", False):
        call.cannot_replay()


async def _peek(response: ClientResponse, request: ClientRequest, call: Request) -> bytes:
    """The start of a body that may explain a failure. It stays there for the caller to read."""
    seconds = min(Request.ERROR_BODY_TIME, call.time_left or Request.ERROR_BODY_TIME)
    fails = call.is_failure(response.status)
    try:
        body = await _peeking.at_aiohttp(response, fails, seconds)
        if fails:
            await _settle(request, call)
    except BaseException:
        response.close()
        raise
    return body


def _retry_read(response: ClientResponse, *arguments: Any) -> None:
    """Whether the body is streamed or read whole is not known until the caller does."""
    vars(response)["read"] = partial(_read, response, *arguments)


async def _read(
    response: ClientResponse,
    request: ClientRequest,
    handler: ClientHandlerType,
    send: _Send,
    call: Request | Callable[[], Request],
) -> bytes:
    """Stands in for `response.read`, on which `text` and `json` rest, and retries a cut body."""
    vars(response).pop("read", None)
    if response._released:
        return await response.read()
    try:
        with time_limit(None if callable(call) else call.time_left, aiohttp.SocketTimeoutError):
            return await response.read()
    except Exception as error:
        call = call() if callable(call) else call
        await _settle(request, call, error)
        # The session has closed a file by now, and stopped the timer of its total timeout.
        if not isinstance(request.body, (bytes, aiohttp.BytesPayload)):
            call.cannot_replay()
        if send.total:
            call.limit_to(send.total)
        call.failed(cut := error)

    async def send_and_read(request: ClientRequest) -> ClientResponse:
        again = await handler(request)
        _keep_cookies(request, again)
        await again.read()
        return again

    again = await _attempts(request, send_and_read, call, send)
    if again.status != response.status:
        # The caller has seen a status already, and must not take this body for that status's.
        if mark := find_mark(again):
            leave_mark(cut, mark)
        raise cut
    for name in ("_body", "_headers", "_raw_headers", "_cache", "_released"):
        setattr(response, name, getattr(again, name))
    response.cookies = again.cookies
    return await again.read()
