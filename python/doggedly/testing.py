"""For the tests of programs that use doggedly."""

from collections.abc import Iterator
from contextlib import contextmanager

from ._context import skipped

__all__ = ["no_wait"]


@contextmanager
def no_wait() -> Iterator[list[float]]:
    """Skips every wait, and yields a list that collects them, in seconds.

    A skipped wait still counts toward a deadline, so a call makes the tries that it would have
    made. It covers this thread or task and the tasks that it starts; for another thread, pass the
    context on with `contextvars.copy_context().run`.
    """
    waits: list[float] = []
    token = skipped.set(waits)
    try:
        yield waits
    finally:
        skipped.reset(token)
