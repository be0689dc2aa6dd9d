"""Retries for httpx2: use `Client`, or give a client a `Transport`."""

import httpx2

from . import _httpx

__all__ = ["AsyncClient", "AsyncTransport", "Client", "Transport"]


class Transport(_httpx.Sync, httpx2.BaseTransport):
    """A transport that retries. It takes a policy and its keys, as `doggedly.retry` does.

    A client with a transport ignores its own `verify`, `cert`, `proxy`, `limits` and `http2`, so
    give those here; or wrap a transport of your own with `transport=`.
    """

    _library = httpx2


class AsyncTransport(_httpx.Async, httpx2.AsyncBaseTransport):
    """`Transport`, for an asynchronous client."""

    _library = httpx2


class Client(_httpx.Wrapping, httpx2.Client):
    """A client that retries. It takes all that `httpx2.Client` does, and a policy and its keys."""

    _transport_class = Transport


class AsyncClient(_httpx.Wrapping, httpx2.AsyncClient):
    """`Client`, for asyncio and trio."""

    _transport_class = AsyncTransport
