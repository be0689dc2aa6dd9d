"""What a thread or task passes down to the calls it makes."""

from __future__ import annotations

from contextvars import ContextVar

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from contextvars import Token

    from ._native import Retrier, Scope, Tally

scope: ContextVar[Scope | None] = ContextVar("doggedly.scope", default=None)
# Between two attempts, as in a hook: the one that has failed.
failed: ContextVar[Scope | None] = ContextVar("doggedly.failed", default=None)
# The scopes that are tied to a frame of ours instead, by its id; None for one between attempts.
frames: dict[int, Scope | None] = {}
marked: ContextVar[bool | None] = ContextVar("doggedly.idempotent", default=None)
# During the call of a library that retries by itself: for each request, whether it may be applied.
sends: ContextVar[list[Callable[[], bool]] | None] = ContextVar("doggedly.sends", default=None)
# What each `override` and `statistics` stands for, from the outside in.
blocks: ContextVar[tuple[Retrier | Tally, ...]] = ContextVar("doggedly.blocks", default=())


def note_send(is_applied: Callable[[], bool]) -> None:
    if (noted := sends.get()) is not None:
        noted.append(is_applied)


class _Skipped:
    """The list that collects the waits, while a test skips them."""

    def __init__(self) -> None:
        self.here: ContextVar[list[float] | None] = ContextVar("doggedly.skipped", default=None)
        self.everywhere: list[float] | None = None

    def get(self) -> list[float] | None:
        return self.everywhere if (waits := self.here.get()) is None else waits


skipped = _Skipped()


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
        for token in self._tokens[::-1]:
            try:
                marked.reset(token)
            except (RuntimeError, ValueError):
                continue  # It is that of another thread or task, which shares this object.
            self._tokens.remove(token)
            return
