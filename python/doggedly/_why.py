"""The mark that giving up leaves on an error or a response."""

from __future__ import annotations

from collections import namedtuple

from ._operation import responses
from ._trace import causes, package, variables, with_contents

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NamedTuple

    from ._options import Kind, Reason

    class _Fields(NamedTuple):
        reason: Reason
        kind: Kind | None
        attempts: int

    # Plain values, so that a marked error pickles, copies and turns into JSON as it did before:
    # the reason, the kind, the attempts, the time of giving up and the text of the note.
    Mark = tuple[Reason, Kind | None, int, int, str]
else:
    _Fields = namedtuple("_Fields", ["reason", "kind", "attempts"])

_KEY = "_doggedly"


class Why(_Fields):
    """The reason that a call stopped, the kind of its last failure, and the tries it made."""

    __module__ = "doggedly"
    __slots__ = ()


def why(outcome: object, /) -> Why | None:
    """Why doggedly gave up on this error or response, or None if it did not."""
    mark = find_mark(outcome)
    return Why(*mark[:3]) if mark else None


def find_mark(outcome: object) -> Mark | None:
    """The mark on an outcome, or on whatever it was raised from."""
    carriers = [outcome]
    if isinstance(outcome, BaseException):
        chain = causes(outcome)
        carriers = [*chain, *responses(chain)]
    for carrier in carriers:
        if mark := _attributes(carrier).get(_KEY):
            return mark
    return None


def holds_unsafe(outcome: object, since: int) -> bool:
    """Whether a result, or a variable on an error's way, is what a call gave up on as unsafe."""
    held = [outcome, *variables(outcome)] if isinstance(outcome, BaseException) else [outcome]
    marks = (
        find_mark(it)
        for it in with_contents(held)
        if issubclass(type(it), BaseException)
        or package(type(it).__module__) in ("requests", "httpx", "aiohttp")
    )
    return any(mark and mark[0] == "unsafe" and mark[3] >= since for mark in marks)


def leave_mark(outcome: object, mark: Mark) -> None:
    """Marks an outcome. One that is raised again and again keeps only its latest note."""
    attributes = _attributes(outcome)
    earlier = attributes.get(_KEY)
    attributes[_KEY] = mark
    if isinstance(outcome, BaseException):
        notes = getattr(outcome, "__notes__", ())
        kept = [note for note in notes if not earlier or note != earlier[-1]]
        vars(outcome)["__notes__"] = [*kept, mark[-1]]


def _attributes(carrier: object) -> dict[str, Mark]:
    # Not setattr, which a frozen dataclass refuses.
    return getattr(carrier, "__dict__", {})
