"""The SDKs of Azure, Google, Stripe, OpenAI and Anthropic, whose HTTP clients are watched.

Their errors that carry a response need no rule.
"""

from __future__ import annotations

import json
import sys

from .. import _bodies
from .._clients import honoured_key
from .._native import watched_scope
from .._patching import wrap_when_imported
from .._responses import carried, of_status
from . import grpc, own_retries, repeatable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .._rules import Finding


def _azure(kind: str) -> Any:
    """Its classes say less than the error inside: a request that was lost may be called unsent."""
    return lambda error: {} if error.inner_exception else {"kind": kind}


def _google(error: Any) -> Finding:
    if found := carried(error):
        return found
    if error.grpc_status_code is None:
        return of_status(error.code, None, error.message) if error.code else {}
    is_rpc = hasattr(error.response, "trailing_metadata")
    code = error.grpc_status_code.value[0]
    found = grpc.of_call(error.response) if is_rpc else grpc.of_status(code, str(error.message))
    for detail in error.details:
        if type(detail).__name__ == "RetryInfo":
            found = found | {"after": max(detail.retry_delay.ToNanoseconds(), 0) / 1e9}
    return found


def _gemini(error: Any) -> Finding:
    """An error in a stream comes with the 200 that the stream began with."""
    details = getattr(error, "details", None)
    return carried(error) or (
        {"event": json.dumps(details, default=str).encode()} if details else {}
    )


def _openai(error: Any) -> Finding:
    """An error event in a stream has no status, or the 200 that the stream began with."""
    if found := carried(error):
        return found
    body = error.body
    event = body if isinstance(body, dict) and "error" in body else {"error": body}
    return {"event": json.dumps(event, default=str).encode()} if body else {}


RULES: dict[str, Any] = {
    "azure.IncompleteReadError": {"kind": "connection"},
    "azure.ServiceRequestError": _azure("connection"),
    "azure.ServiceRequestTimeoutError": _azure("connect_timeout"),
    "azure.ServiceResponseError": _azure("connection"),
    "azure.ServiceResponseTimeoutError": _azure("read_timeout"),
    "google.APIError": _gemini,
    "google.GoogleAPICallError": _google,
    "google.RefreshError": lambda error: {"kind": "server"} if error.retryable else {},
    "google.TransportError": lambda error: {} if error.__cause__ else {"kind": "connection"},
    "openai.APIConnectionError": {"kind": "connection"},
    "openai.APIError": _openai,
    "openai.APIResponseValidationError": {"kind": "malformed"},
    "openai.APITimeoutError": {"kind": "read_timeout"},
    "stripe.APIConnectionError": lambda error: {} if error.__cause__ else {"kind": "connection"},
    "stripe.RateLimitError": lambda error: carried(error) or {"kind": "throttled"},
}


def _is_google_read(session: Any, method: Any = None, url: Any = "", *_: Any, **__: Any) -> bool:
    """Over HTTP, a method's name ends its path: `…/documents:runQuery`."""
    _resource, colon, verb = str(url).partition("?")[0].rpartition("/")[2].rpartition(":")
    return bool(colon) and grpc.names_a_read(verb)


def _keeping_key(request_headers: Any) -> Any:
    """Stripe honours every key, but makes a new one for each call that is given none."""

    def wrapper(requestor: Any, *args: Any, **kwargs: Any) -> Any:
        options = kwargs.get("options") or (args[-1] if args else None)
        honoured_key.set(options.get("idempotency_key") if isinstance(options, dict) else None)
        return request_headers(requestor, *args, **kwargs)

    return wrapper


def _encoding_stripe_files(add_params: Any) -> Any:
    def wrapper(generator: Any, params: Any) -> Any:
        if scope := watched_scope():
            for value in _bodies.with_contents(params):
                _bodies.note(scope, value)
        return add_params(generator, params)

    return wrapper


def _counting_azure_retry(increment: Any) -> Any:
    def wrapper(policy: Any, settings: Any, response: Any = None, error: Any = None) -> Any:
        if getattr(getattr(response, "http_request", None), "method", "") in ("POST", "PATCH"):
            inner = getattr(response, "http_response", None)
            # Its older and its newer classes of response differ in the name.
            raw = getattr(inner, "internal_response", getattr(inner, "_internal_response", None))
            if own_retries.repeats_a_write(error or raw):
                return False
        return increment(policy, settings, response, error)

    return wrapper


def _check_google_retry(error: Exception, *_: Any, **__: Any) -> None:
    if own_retries.repeats_a_write(error):
        raise error


def _check_model_retry(client: Any, *_: Any, response: Any = None, **__: Any) -> None:
    """Raises what the SDK of OpenAI or Anthropic does when its retries are spent."""
    error: Any = sys.exc_info()[1]
    if not own_retries.repeats_a_write(error if response is None else response):
        return
    if (response := response or getattr(error, "response", None)) is not None:
        raise client._make_status_error_from_response(response) from None
    classes = (base.__module__.partition(".")[0] for base in type(client).__mro__)
    sdk = sys.modules[next(name for name in classes if name in ("anthropic", "openai"))]
    if isinstance(error, sdk.APIError) or not hasattr(error, "request"):
        raise error
    is_timeout = "Timeout" in type(error).__name__
    raise (sdk.APITimeoutError if is_timeout else sdk.APIConnectionError)(
        request=error.request
    ) from error


def install() -> None:
    session = "google.auth.transport.requests:AuthorizedSession"
    wrap_when_imported(session, repeatable(_is_google_read), "request")
    wrap_when_imported("stripe._api_requestor:_APIRequestor", _keeping_key, "request_headers")
    form = "stripe._multipart_data_generator:MultipartDataGenerator"
    wrap_when_imported(form, _encoding_stripe_files, "add_params")
    azure = "azure.core.pipeline.policies._retry:RetryPolicyBase"
    wrap_when_imported(azure, _counting_azure_retry, "increment")
    own_retries.watch("azure-core")
    own_retries.watch("anthropic", _check_model_retry)
    own_retries.watch("google-api-core", _check_google_retry)
    own_retries.watch("openai", _check_model_retry)
    own_retries.watch("stripe")  # Its own retries keep their key.
