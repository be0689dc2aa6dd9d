"""Says what an exception means. Whether that is worth another try is the engine's to decide."""

from __future__ import annotations

from functools import lru_cache

from . import _operation, _trace
from ._errors import Again
from ._native import Observation, has_effect
from ._rules import OTHER, TELL_MORE, rule_for
from ._streams import is_open_stream, is_spent, may_be_drained, streams_in_reach
from ._why import find_mark

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ._rules import Finding

# Clients wrap unlike causes in one class. These are the kinds that a cause may sharpen it to.
_SHARPER: dict[str | None, tuple[str, ...]] = {
    "connection": ("connect_timeout", "read_timeout", "tls", "proxy", "proxy_auth", "malformed"),
    "read_timeout": ("connect_timeout",),
    "proxy": ("proxy_auth", "tls"),
    "tls": ("connection",),
}


@lru_cache(maxsize=512)
def by_class_alone(cls: type) -> Observation | None:
    """What `observe` gives for an error with no cause, no mark and no watched frame, if that is
    the same for its whole class. The extension asks this first."""
    rule = rule_for(cls)
    libraries = {_trace.package(base.__module__) for base in cls.__mro__}
    if callable(rule) or libraries & TELL_MORE:
        return None
    return Observation(**rule or OTHER)


def observe(error: BaseException, key_header: str | None = None) -> Observation:
    """All that the engine needs to know of an error."""
    chain = _trace.causes(error)
    finding = _cause(chain)
    requests = _operation.requests(chain)
    if not requests and not isinstance(error, Again) and (hidden := _trace.replaced(error)):
        # The caller's own error is not retried for what it hides, but `on` must not repeat a POST.
        hidden_chain = _trace.causes(hidden)
        hidden_requests = _operation.requests(hidden_chain)
        if any(has_effect(method) for method, _, _ in hidden_requests):
            requests = hidden_requests
            finding = _cause(hidden_chain) | {"hidden": finding.get("kind") == "other"}
    if isinstance(error, Again):
        sent = finding.get("sent")
        finding = {"kind": error.kind, "after": error.after, "asked": True, "sent": sent}
    if requests:
        method, headers, body = requests[0]
        in_reach = streams_in_reach(error, method)
        finding |= {
            "method": method,
            "key": key_header and _header(headers, key_header),
            "spent_body": is_spent(body) or any(map(may_be_drained, in_reach)),
            "near_stream": is_open_stream(body) or bool(in_reach),
            # A redirect turns a POST into a GET only after the server has taken it.
            "delivered": method != "GET" and any(later[0] == "GET" for later in requests),
        }
    if mark := find_mark(error):
        finding["gave_up"] = (mark[0], mark[2], mark[3])
    return Observation(**finding)


def observe_unmet(result: object) -> Observation:
    """All that the engine needs to know of a result that `until` refused."""
    mark = find_mark(result)
    return Observation(
        asked=True,
        spent_body=any(is_spent(body) for _, _, body in _operation.sent_for(result)),
        gave_up=(mark[0], mark[2], mark[3]) if mark else None,
    )


def _cause(chain: list[BaseException]) -> Finding:
    found: Finding = {}
    for link in chain:
        cls: type = type(link)
        rule = rule_for(cls)
        finding = rule(link) if callable(rule) else rule
        if not found:
            found = dict(finding)
        elif finding.get("kind") in _SHARPER.get(found.get("kind"), ()):
            found |= finding
        elif "kind" in found and finding.get("sent") is False:
            found["sent"] = False
    if _operation.was_connecting(chain):
        found["sent"] = False
        if found.get("kind") == "read_timeout":
            found["kind"] = "connect_timeout"
    return found if found.keys() - {"sent"} else found | OTHER


def _header(headers: Any, wanted: str) -> str | None:
    pairs = headers.items() if headers else ()
    return next((str(value) for name, value in pairs if name.lower() == wanted.lower()), None)
