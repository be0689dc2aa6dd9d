"""The exceptions of doggedly's own."""

from __future__ import annotations

from ._native import Observation

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ._options import Duration, Kind


class Again(Exception):
    """Raise it to ask for another try, whatever `on` says.

    `kind` picks that kind's waits; without one, the try counts as polling, which is no sign of a
    sick upstream. `after` is the least time to wait, as if the server had sent `Retry-After`.
    """

    __module__ = "doggedly"

    def __init__(
        self, *args: object, kind: Kind | None = None, after: Duration | None = None
    ) -> None:
        super().__init__(*args)
        Observation(kind=kind, after=after)  # Refuses a bad argument where it was written.
        self.kind = kind
        self.after = after


class GaveUp(Exception):
    """The call ended with no exception of its own. `result` is the last that `until` refused."""

    __module__ = "doggedly"

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


class CircuitOpen(Exception):
    """The upstream's breaker refused the call before its first try.

    `retry_after` is the seconds until it lets a probe through, if that is known.
    """

    __module__ = "doggedly"

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after
