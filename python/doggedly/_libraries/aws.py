"""botocore, and so boto3 and aiobotocore, whose HTTP clients are watched."""

from __future__ import annotations

import json
from contextlib import contextmanager
from contextvars import ContextVar

from .. import _bodies
from .._callables import is_async
from .._clients import body_is_noted
from .._context import marked
from .._layers import retrier_for
from .._native import watched_scope
from .._patching import wrap_when_imported
from .._responses import METHOD, of_status
from .._why import find_mark, leave_mark
from . import own_retries, repeatable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    from .._rules import Finding

# AWS sends most reads by POST. Its newer models say `readonly`; the others only name them so.
_READS = (
    *("Get", "BatchGet", "TransactGet", "AdminGet", "List", "Describe", "Head", "Lookup"),
    *("Query", "Scan", "Search", "Select", "Filter", "AssumeRole", "Decrypt", "Encrypt"),
)
# POSTs that are as safe to repeat as a PUT or a DELETE. A message whose receipt is lost comes back.
_IDEMPOTENT = {
    "kms": ("GenerateDataKey", "Sign", "Verify"),
    "s3": ("CreateMultipartUpload", "CompleteMultipartUpload", "DeleteObjects"),
    "sqs": (
        *("ReceiveMessage", "DeleteMessage", "DeleteMessageBatch"),
        *("ChangeMessageVisibility", "ChangeMessageVisibilityBatch"),
    ),
}
# For an error that has no status of its own, as in an event stream. Any other counts as a 400.
_SERVER_FAULTS = ("internal", "serviceunavailable", "modelstreamerror", "modeltimeout")
# Why DynamoDB may cancel a transaction that another attempt could carry out.
_CANCELLED_FOR = {
    "TransactionConflict": "conflict",
    "ThrottlingError": "throttled",
    "ProvisionedThroughputExceeded": "throttled",
}
# Why a call's last response was not retried. botocore's error does not lead back to that response.
_mark: ContextVar[Any] = ContextVar("doggedly.botocore", default=None)


def _client_error(error: Any) -> Finding:
    head = error.response.get("ResponseMetadata", {})
    code = str(error.response.get("Error", {}).get("Code"))
    reasons = {it.get("Code") for it in error.response.get("CancellationReasons", ())} - {"None"}
    if code == "TransactionConflictException":
        return {"kind": "conflict"}
    if reasons and reasons <= _CANCELLED_FOR.keys():
        return {"kind": _CANCELLED_FOR[min(reasons)]}
    status = head.get("HTTPStatusCode") or (500 if code.lower().startswith(_SERVER_FAULTS) else 400)
    return of_status(status, head.get("HTTPHeaders"), json.dumps({"code": code}))


RULES: dict[str, Any] = {
    "botocore.ClientError": _client_error,
    "botocore.ConnectionClosedError": {"kind": "connection"},
    "botocore.ConnectTimeoutError": {"kind": "connect_timeout", "sent": False},
    "botocore.EndpointConnectionError": {"kind": "connection", "sent": False},
    "botocore.IncompleteReadError": {"kind": "connection"},
    "botocore.ProxyConnectionError": {"kind": "proxy"},
    "botocore.ReadTimeoutError": {"kind": "read_timeout"},
    "botocore.ResponseStreamingError": {"kind": "connection"},
    "botocore.SSLError": {"kind": "tls"},
}


def _is_repeatable(operation: Any) -> bool:
    name, model = operation.name, getattr(operation, "_operation_model", {})
    after = (name[len(verb) :] for verb in _READS if name.startswith(verb))
    return (
        model.get("readonly")
        or any(not rest[:1].islower() for rest in after)
        or name in _IDEMPOTENT.get(operation.service_model.service_name, ())
    )


@contextmanager
def _call(client: Any, operation_name: str, api_params: Any) -> Iterator[None]:
    """Only the caller's own streams can be left half read: botocore makes streams of bytes too."""
    if scope := watched_scope():
        for value in api_params.values():
            if not type(value).__module__.startswith("s3transfer"):
                _bodies.note(scope, value)
    tokens = body_is_noted.set(True), _mark.set(None)
    try:
        yield
    except Exception as error:
        model = client.meta.service_model
        if operation_name in model.operation_names:
            operation = model.operation_model(operation_name)
            is_safe = marked.get() or _is_repeatable(operation)
            vars(error)[METHOD] = "GET" if is_safe else operation.http.get("method")
        if mark := _mark.get():
            leave_mark(error, mark)
        raise
    finally:
        body_is_noted.reset(tokens[0])
        _mark.reset(tokens[1])


def _calling(make_api_call: Any) -> Any:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with _call(*args, **kwargs):
            return make_api_call(*args, **kwargs)

    async def async_wrapper(*args: Any, **kwargs: Any) -> Any:
        with _call(*args, **kwargs):
            return await make_api_call(*args, **kwargs)

    return async_wrapper if is_async(make_api_call) else wrapper


def _is_lost_under_install(error: Exception) -> bool:
    """The installed policy sees neither the body of a response nor botocore's further attempts."""
    retrier = None if find_mark(error) or marked.get() else retrier_for()
    return retrier is not None and retrier.policy.judge(error, 1).reason == "unsafe"


def _deciding(needs_retry: Any) -> Any:
    """Its handlers are still asked, since they also correct a region and adapt the rate."""

    def is_allowed(
        _: Any, attempts: Any, operation: Any, request: Any, response: Any = None, error: Any = None
    ) -> bool:
        # botocore's own retry keeps the idempotency token of an operation that has one.
        if operation.idempotent_members or request["method"] not in ("POST", "PATCH"):
            return True
        if response and 300 <= response[0].status_code < 400:
            return True  # The bucket is in another region.
        if error and _is_lost_under_install(error):
            return False
        if is_refused := own_retries.repeats_a_write(outcome := error or response[0].raw):
            _mark.set(find_mark(outcome))
        return not is_refused

    def wrapper(*args: Any) -> Any:
        return needs_retry(*args) and is_allowed(*args)

    async def async_wrapper(*args: Any) -> Any:
        return await needs_retry(*args) and is_allowed(*args)

    return async_wrapper if is_async(needs_retry) else wrapper


def _uploading(upload: Any) -> Any:
    def wrapper(manager: Any, fileobj: Any, *args: Any, **kwargs: Any) -> Any:
        _bodies.claim(fileobj, "an upload's bytes")
        return upload(manager, fileobj, *args, **kwargs)

    return wrapper


def install() -> None:
    knowing = repeatable(lambda _, operation_model, *a, **k: _is_repeatable(operation_model))
    wrap_when_imported("botocore.endpoint:Endpoint", knowing, "make_request")
    wrap_when_imported("botocore.endpoint:Endpoint", _deciding, "_needs_retry")
    wrap_when_imported("aiobotocore.endpoint:AioEndpoint", _deciding, "_needs_retry")
    wrap_when_imported("botocore.client:BaseClient", _calling, "_make_api_call")
    wrap_when_imported("aiobotocore.client:AioBaseClient", _calling, "_make_api_call")
    wrap_when_imported("s3transfer.manager:TransferManager", _uploading, "upload")
    own_retries.watch("botocore")
