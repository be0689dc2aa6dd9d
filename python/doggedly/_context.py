"""What a thread or task passes down to the calls it makes."""

from __future__ import annotations

from contextvars import ContextVar

TYPE_CHECKING = False
if TYPE_CHECKING:
    from contextvars import Token

# The time limit of the enclosing try. Only the extension looks inside.
scope: ContextVar[object] = ContextVar("doggedly.scope", default=None)
# Under `testing.no_wait`, the waits that were skipped.
skipped: ContextVar[list[float] | None] = ContextVar("doggedly.skipped", default=None)
marked: ContextVar[bool | None] = ContextVar("doggedly.idempotent", default=None)
# When a call last stopped as unsafe, and when one last did so with its body half read.
unsafe_stops: ContextVar[tuple[int | None, int | None]] = ContextVar(
    "doggedly.unsafe_stops", default=(None, None)
)
# What a request that was answered with a redirect passes to the next. The extension looks inside.
hop: ContextVar[object] = ContextVar("doggedly.hop", default=None)


def note_unsafe(now: int, spent_body: bool) -> None:
    unsafe_stops.set((now, now if spent_body else unsafe_stops.get()[1]))


class idempotent:
    """Marks the requests made in a `with` block as safe to send twice, or with False as unsafe.

    It overrides the method and the policy's `idempotent`.
    """

    __module__ = "doggedly"

    def __init__(self, safe: bool = True, /) -> None:
        if not isinstance(safe, bool):
            raise TypeError("write `with doggedly.idempotent():`, or give it True or False")
        self._safe = safe
        self._tokens: list[Token[bool | None]] = []

    def __enter__(self) -> None:
        self._tokens.append(marked.set(self._safe))

    def __exit__(self, *exception: object) -> None:
        marked.reset(self._tokens.pop())
