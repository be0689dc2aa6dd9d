"""Says what an exception means. Whether that is worth another attempt is the engine's to decide."""

from __future__ import annotations

from functools import lru_cache

from ._causes import causes, is_unsent, package
from ._errors import Again, CircuitOpen
from ._native import Observation
from ._responses import NAMES, carried, request_of
from ._rules import OTHER, TELL_MORE, rule_for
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

# What `Policy.watch` leaves on an error: the write that may have taken effect, and the kind and the
# wait of a response that says more than the error does. Either may be None.
_SEEN = "_doggedly_watched"
_WATCHED = {"aiohttp", "grpc", "httpx", "pymongo", "redis", "requests", "urllib", "urllib3"}
_WATCHED |= {"aiosmtplib", "smtplib"}


def observe(error: BaseException, by_itself: bool = False) -> Any:
    """All that the engine needs to know of an error. One that is judged `by_itself`, with no
    attempt around it, comes with the write that it is known to leave behind, if any."""
    cls: type = type(error)
    is_bare = error.__cause__ is None and not error.__dict__
    if is_bare and (known := _by_class_alone(cls)) and not is_unsent(error):
        return (known, None) if by_itself else known
    chain = causes(error)
    finding = _cause(chain)
    if isinstance(error, Again):
        sent = finding.get("sent")
        finding = {"kind": error.kind, "after": error.after, "asked": True, "sent": sent}
    if by_itself:
        return _by_itself(chain, finding)
    return Observation(**finding, request=request_of(chain), gave_up=_gave_up(error))


def observe_unmet(result: object) -> Observation:
    """All that the engine needs to know of a result that `until` refused."""
    return Observation(gave_up=_gave_up(result))


@lru_cache(maxsize=512)
def _by_class_alone(cls: type) -> Observation | None:
    rule = rule_for(cls)
    if callable(rule) or {package(base.__module__) for base in cls.__mro__} & TELL_MORE:
        return None
    return None if any(hasattr(cls, name) for name in NAMES) else Observation(**rule or OTHER)


def _gave_up(outcome: object) -> tuple[str, int, int] | None:
    mark = find_mark(outcome)
    return (mark[0], mark[2], mark[3]) if mark else None


def _by_itself(chain: list[BaseException], finding: Finding) -> tuple[Observation, str | None]:
    mark = find_mark(chain[0])
    if isinstance(chain[0], CircuitOpen):
        finding = {"kind": "server", "sent": False, "after": chain[0].retry_after}
    if seen := [vars(link)[_SEEN] for link in chain if _SEEN in vars(link)]:
        written, meaning = seen[0]
        if meaning:
            finding = finding | {"kind": meaning[0], "after": meaning[1]}
        return Observation(**finding), written
    if mark and mark[0] == "unsafe":
        return Observation(**finding), "work that doggedly stopped as unsafe may have taken effect"
    request = request_of(chain)
    if request is None and any(map(_came_through_a_watched_client, chain)):
        request = "POST", "", None  # What could have been seen, and was not, counts as a write.
    return Observation(**finding, request=request), None


def _came_through_a_watched_client(error: BaseException) -> bool:
    traceback = error.__traceback__
    while traceback:
        module = traceback.tb_frame.f_globals.get("__name__")
        if package(module) in _WATCHED or module == "doggedly._databases":
            return True
        traceback = traceback.tb_next
    return False


def _cause(chain: list[BaseException]) -> Finding:
    found: Finding = {}
    for link in chain:
        cls: type = type(link)
        rule = rule_for(cls)
        finding = rule(link) if callable(rule) else rule
        if not found:
            if not finding or finding == OTHER:
                finding = carried(link) or finding
            found = dict(finding)
        elif finding.get("kind") in _SHARPER.get(found.get("kind"), ()):
            found |= finding
        elif "kind" in found and finding.get("sent") is False:
            found["sent"] = False
    if any(map(is_unsent, chain)):
        found["sent"] = False
        if found.get("kind") == "read_timeout":
            found["kind"] = "connect_timeout"
    return found if found.keys() - {"sent"} else found | OTHER
