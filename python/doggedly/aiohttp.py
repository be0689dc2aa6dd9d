"""Retries for aiohttp: give a session `middlewares=[middleware(...)]`."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any

import aiohttp
from aiohttp import ClientHandlerType, ClientMiddlewareType, ClientRequest, ClientResponse
from aiohttp.client import DEFAULT_TIMEOUT, IDEMPOTENT_METHODS
from aiohttp.helpers import TimerNoop

from ._driver import ready
from ._native import Policy, Request, Retrier
from ._streams import SMALL_BODY
from ._waiting import time_limit
from ._why import find_mark, leave_mark

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from ._options import Options

__all__ = ["middleware"]

# The seconds for which a small refusal's body is awaited.
_QUICK = 1.0

# aiohttp resends an idempotent request once after these, outside all middleware.
_RESENT_AFTER = (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError)
_given_up: ContextVar[tuple[ClientRequest, BaseException] | None] = ContextVar(
    "doggedly.aiohttp", default=None
)


def middleware(policy: Policy | None = None, /, **options: Unpack[Options]) -> ClientMiddlewareType:
    """A middleware that retries. It takes a policy and its keys, as `doggedly.retry` does."""
    retrier = Retrier(policy, dict(options))
    start, own_timeouts = retrier.request, retrier.own_timeouts
    spells_out_timeouts = own_timeouts != (None, None)

    # Not a coroutine of its own, which every request would pay for.
    def retry(request: ClientRequest, handler: ClientHandlerType) -> Awaitable[ClientResponse]:
        if earlier := _given_up.get():
            _refuse_hidden_retry(request, *earlier)
        url = request.url
        call = start(request.method, url, url.host_port_subcomponent, request.headers)
        if key := call.new_key:
            request.headers[key[0]] = key[1]
        if spells_out_timeouts or type(request._timer) is TimerNoop:
            _fill_in_timeouts(handler, call, own_timeouts[0])
        return _send(request, handler, call)

    return retry


def _refuse_hidden_retry(
    request: ClientRequest, failed: ClientRequest, error: BaseException
) -> None:
    _given_up.set(None)
    # One timer serves all that a single `session.request` sends.
    if request._timer is failed._timer and request is not failed:
        raise error


def _timeout_cell(handler: Any) -> Any:
    """Where the request's `ClientTimeout` is kept, or None. That is the innermost handler's
    closure, since aiohttp gives a middleware no way to it."""
    cells = dict(zip(handler.__code__.co_freevars, handler.__closure__ or (), strict=True))
    if "next_h" in cells:
        return _timeout_cell(cells["next_h"].cell_contents)
    return cells.get("real_timeout")


def _fill_in_timeouts(
    handler: Any, call: Request, own_connect: float | None = None
) -> float | None:
    """Sets the timeouts that the caller left open. Returns the caller's `total`."""
    if not (cell := _timeout_cell(handler)):
        return None
    given: aiohttp.ClientTimeout = cell.cell_contents
    connect = given.sock_connect or given.connect
    if given is DEFAULT_TIMEOUT:
        connect = own_connect or connect
    default_connect, default_read = call.default_timeouts
    cell.cell_contents = aiohttp.ClientTimeout(
        total=given.total,
        connect=given.connect,
        sock_connect=connect or default_connect,
        sock_read=given.sock_read or default_read,
        ceil_threshold=given.ceil_threshold,
    )
    return given.total


async def _send(request: ClientRequest, send: ClientHandlerType, call: Request) -> ClientResponse:
    try:
        while (step := call.step()) is True or await ready(call, step):
            try:
                if (seconds := call.time_left) is None:
                    response = await send(request)
                else:
                    with time_limit(seconds, aiohttp.SocketTimeoutError):
                        response = await send(request)
            except Exception as error:
                await _settle(request, call, error)
                call.failed(error)
                continue
            if call.accepts(response.status, response.raw_headers):
                if not response.content.is_eof():
                    # Whether the body is streamed or read whole is not known until the caller does.
                    vars(response)["read"] = partial(_read, response, request, send, call)
                return response
            await _report_refusal(response, request, call)
        last: ClientResponse = call.outcome()
        return last
    except BaseException as error:
        call.close()
        resent = request.method in IDEMPOTENT_METHODS and isinstance(error, _RESENT_AFTER)
        if resent and not isinstance(error, aiohttp.ClientConnectorError):
            _given_up.set((request, error))
        raise


async def _report_refusal(response: ClientResponse, request: ClientRequest, call: Request) -> None:
    try:
        body = await _peek(response, call)
        await _settle(request, call)
    except BaseException:
        response.close()
        raise
    if call.refused(response, response.status, response.raw_headers, body) and not body:
        response.close()  # One whose body has arrived holds no connection, and stays readable.


async def _settle(request: ClientRequest, call: Request, error: Exception | None = None) -> None:
    """Stops a body that is still being written, and notes whether it can be sent again."""
    if error and getattr(request._timer, "_cancelled", False):
        raise error  # The caller's own total timeout has passed.
    if writer := request._writer:
        writer.cancel()
        await asyncio.wait([writer])
    if getattr(request.body, "consumed", False):
        call.cannot_replay()


async def _peek(response: ClientResponse, call: Request) -> bytes:
    """The body of a small refusal, which stays there for the caller to read."""
    content = response.content
    if not content.is_eof() and (response.content_length or 0) <= SMALL_BODY:
        with suppress(Exception), time_limit(min(_QUICK, call.time_left or _QUICK)):
            if content.exception() is None:
                await content.wait_eof()
    return b"".join(getattr(content, "_buffer", ())) if content.is_eof() else b""


async def _read(
    response: ClientResponse, request: ClientRequest, handler: ClientHandlerType, call: Request
) -> bytes:
    """Stands in for `response.read`, on which `text` and `json` rest, and retries a cut body."""
    vars(response).pop("read", None)
    if response._released:
        return await response.read()
    try:
        with time_limit(call.time_left, aiohttp.SocketTimeoutError):
            return await response.read()
    except Exception as error:
        await _settle(request, call, error)
        # The session has closed a file by now, and stopped the timer of its total timeout.
        if not isinstance(request.body, (bytes, aiohttp.BytesPayload)):
            call.cannot_replay()
        if total := _fill_in_timeouts(handler, call):
            call.limit_to(total)
        call.failed(cut := error)

    async def send_and_read(request: ClientRequest) -> ClientResponse:
        again = await handler(request)
        await again.read()
        return again

    again = await _send(request, send_and_read, call)
    if again.status != response.status:
        # The caller has seen a status already, and must not take this body for that status's.
        if mark := find_mark(again):
            leave_mark(cut, mark)
        raise cut
    for name in ("_body", "_headers", "_raw_headers", "_cache", "_released"):
        setattr(response, name, getattr(again, name))
    return await again.read()
