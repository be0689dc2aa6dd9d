"""Whether the installed policy is to retry a request, or something else already does."""

from __future__ import annotations

from contextvars import ContextVar

from ._native import current_scope

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ._native import Retrier

# Those of `install`, of which the last is in force.
installed: list[Retrier] = []

# A list that is emptied at the end, since a task that is started meanwhile keeps its context.
_claim: ContextVar[list[bool] | None] = ContextVar("doggedly.claim", default=None)
is_claimed = _claim.get

# The headers in which OpenAI's, Anthropic's and AWS's SDKs number their own attempts.
_STAINLESS, _AWS = "x-stainless-retry-count", "amz-sdk-request"
# A client's own lookup of a header that is missing takes longer than a look at all the names.
SDK_HEADERS = frozenset({_STAINLESS, _AWS, _STAINLESS.encode(), _AWS.encode()})


def claim() -> list[bool] | None:
    """Keeps the installed policy off all that runs here, hooks too, until the list is cleared."""
    if is_claimed():
        return None
    _claim.set(held := [True])
    return held


def retrier_for() -> Retrier | None:
    """The installed retrier, unless an adapter or a decorator is retrying what runs here."""
    latest = installed[-1:]
    return None if not latest or is_claimed() or current_scope() else latest[0]


def is_sdk_retry(headers: Any) -> bool:
    """Whether an SDK is retrying this request."""
    if headers.get(_STAINLESS, "0") != "0":
        return True
    if (numbered := headers.get(_AWS)) is None:
        return False
    fields = numbered.decode("latin-1") if isinstance(numbered, bytes) else numbered
    return "attempt=1" not in fields.split("; ")
