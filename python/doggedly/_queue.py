"""A durable queue of jobs."""

from __future__ import annotations

import json
import os
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

from . import _native
from ._encoding import TAG, Codec, Unstorable
from ._errors import QueueError
from ._incomplete import Halted, halt_message
from ._report import logger
from ._working import Job as Job
from ._working import Worker

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

    from ._native import Policy
    from ._options import Duration, Kind, Reason
    from ._working import Handler, WorkOptions

_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
_decode = json.JSONDecoder().raw_decode
#: How the record of a result that could not be stored begins.
_UNSTORED = f'{{"{TAG}":"unstored","value":'


@dataclass(frozen=True, slots=True)
class Counts:
    """How a queue stands, over all its workers and runs."""

    #: `done + failed + dropped + pending`.
    jobs: int
    done: int
    first_try: int
    recovered: int
    #: Jobs in the failure queue.
    failed: int
    dropped: int
    #: Jobs that are untried, waiting or being worked.
    pending: int
    #: Attempts made, not counting those whose error shows that nothing was sent.
    requests: int
    #: Failed attempts by kind.
    kinds: dict[Kind, int]
    #: The sum of what `cost` has said of the results.
    cost: float = 0


@dataclass(frozen=True, slots=True)
class FailedJob:
    """An entry of the failure queue."""

    id: str
    payload: Any
    kind: Kind
    reason: Reason
    attempts: int
    #: The HTTP status, if the last error had one.
    status: int | None
    #: The last error's type and message, redacted.
    excerpt: str


class Queue:
    """Jobs that survive the process, in a SQLite file or at a `postgres://` URL.

    Payloads are stored as JSON. Any number of threads and processes may put jobs; one at a time
    may work a file, and any number a database. `name` tells apart the queues in one place. A
    policy and options given here are the defaults of `work`.
    """

    __module__ = "doggedly"

    def __init__(
        self,
        place: str | os.PathLike[str],
        policy: Policy | None = None,
        /,
        *,
        name: str = "default",
        **options: Unpack[WorkOptions],
    ) -> None:
        place = os.fspath(place)
        _native.queue.check_place("place", place)
        # A forked child opens the file again, perhaps from another directory.
        self._place = place if "://" in place else os.path.abspath(place)
        self._name, self._policy, self._options = name, policy, options
        Worker.check(policy, options)
        self._workers: list[Worker] = []
        self._opened = _native.queue.Connection(self._place, name)

    @property
    def _connection(self) -> Any:
        if (opened := self._opened) is None:
            raise QueueError("the queue is closed")
        if not opened.is_usable:
            opened = self._opened = _native.queue.Connection(self._place, self._name)
        return opened

    def put(self, payload: Any, *, id: str | None = None, delay: Duration | None = None) -> bool:
        """Adds a job, unless the queue has ever had one of this `id`. Says whether it was added."""
        return bool(self._connection.put([(_encode(payload), _checked(id))], delay))

    def put_many(
        self,
        payloads: Iterable[Any],
        *,
        ids: Iterable[str | None] | None = None,
        delay: Duration | None = None,
    ) -> int:
        """Adds all of these jobs or none, far faster than one by one. Returns how many were new."""
        if isinstance(payloads, (str, bytes, dict)) or isinstance(ids, str):
            raise TypeError("put_many takes a list of payloads and a list of ids; for one, use put")
        encoded = list(map(_encode, payloads))
        names = [None] * len(encoded) if ids is None else list(map(_checked, ids))
        if len(names) != len(encoded):
            raise ValueError(f"{len(encoded)} payloads need as many ids, not {len(names)}")
        return int(self._connection.put(list(zip(encoded, names, strict=True)), delay))

    def work(
        self,
        handler: Handler[object],
        policy: Policy | None = None,
        /,
        **options: Unpack[WorkOptions],
    ) -> Counts:
        """Calls `handler(payload)` for each job, and returns when none is pending.

        A handler with a second parameter also gets the `Job`. It may be `async def`. A job is
        done when its handler returns; when that raises, the policy decides what follows. If going
        on is pointless, as with a handler that fails every job, this raises `Halted`.

        concurrency  how many jobs at once: threads, or tasks for an async handler (default 1)
        rate         how often attempts may start, over all workers, such as "50/s"
        forever      wait for more jobs, until `stop` or a signal; park and probe instead of halting
        keep_going   never halt for failures
        cost         a function of a result; it halts before the sum would pass `max_cost`
        idempotent   a job whose worker died is tried again, instead of failing as `unsafe`
        on           exception types, or a predicate, in place of the built-in classifier
        on_retry     is called with an `Event` for each retry, and `on_give_up` for each failure

        On Ctrl-C, SIGTERM or SIGHUP the attempts in flight finish first; a second signal
        does not wait.
        """
        with self._worker(handler, policy, options) as worker:
            return worker.outcome(worker.run())

    async def work_async(
        self,
        handler: Handler[Awaitable[object]],
        policy: Policy | None = None,
        /,
        **options: Unpack[WorkOptions],
    ) -> Counts:
        """As `work`, in the running asyncio loop.

        When it is cancelled, the attempts in flight finish first; a second cancel cuts them.
        """
        with self._worker(handler, policy, options) as worker:
            return worker.outcome(await worker.run_async())

    @contextmanager
    def _worker(
        self, handler: Handler[object], policy: Policy | None, options: WorkOptions
    ) -> Iterator[_QueueWorker]:
        options = {**self._options, **options}
        worker = _QueueWorker(self._connection, handler, policy or self._policy, options)
        self._workers.append(worker)
        try:
            yield worker
        finally:
            self._workers.remove(worker)

    def stop(self) -> None:
        """Makes `work` return once its attempts in flight have ended. Any thread may call it."""
        for worker in list(self._workers):
            worker.stop()

    def counts(self) -> Counts:
        """How the queue stands."""
        return _counts(self._connection.counts())

    def results(self, *ids: str) -> dict[str, Any]:
        """What the handler returned, unless it was None, by id: for these jobs, or for all.

        If any of that could not be stored, this raises a TypeError whose `results` has the rest.
        """
        decode, results, unstored = Codec().decode, {}, {}
        for id, text in self._connection.results(ids):
            if text.startswith(_UNSTORED):
                unstored[id] = json.loads(text)["value"]
            else:
                results[id] = decode(text)
        for id, what in unstored.items():
            more = f" (and so did {len(unstored) - 1:,} more)" * (len(unstored) > 1)
            error = TypeError(
                f"job {id!r} returned what is or holds {what}, which cannot be stored{more}; "
                "return what you need of that as plain data. The other results are in .results"
            )
            vars(error)["results"] = results
            raise error
        return results

    def failed(
        self, *ids: str, kind: Kind | None = None, reason: Reason | None = None
    ) -> list[FailedJob]:
        """The failure queue, oldest job first: all of it, or the part that matches."""
        entries = self._connection.failed(_selection(ids, kind, reason))
        return [FailedJob(id, json.loads(payload), *rest) for id, payload, *rest in entries]

    def retry_failed(
        self, *ids: str, kind: Kind | None = None, reason: Reason | None = None
    ) -> int:
        """Makes failed jobs pending with fresh attempts, and says how many.

        Jobs that stopped as `unsafe` are retried only when named by id or by that reason.
        """
        return int(self._connection.retry_failed(_selection(ids, kind, reason)))

    def drop_failed(self, *ids: str, kind: Kind | None = None, reason: Reason | None = None) -> int:
        """Takes jobs out of the failure queue for good, and says how many."""
        return int(self._connection.drop_failed(_selection(ids, kind, reason)))

    def prune(self) -> int:
        """Deletes the jobs that are done or dropped, with their results. Says how many."""
        return int(self._connection.prune())

    def close(self) -> None:
        """Stops any work, and closes the file or the connection."""
        self.stop()
        self._opened = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Callable[..., Queue], tuple[object, ...]]:
        return _reopen, (self._place, self._policy, self._name, self._options)

    def __repr__(self) -> str:
        return f"<doggedly.Queue {self._name!r}>"


class _QueueWorker(Worker):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._codec, self._has_warned, self._is_parked = Codec(), False, False
        if self._options.get("forever"):
            self.watching["on_status"] = self._tell_of_parking

    def _payload(self, attempt: Any) -> Any:
        return _decode(attempt.begin())[0]

    def _keep(self, attempt: Any, result: Any) -> bytes | None:
        if self._is_parked:
            self._is_parked = False
            logger().warning("%s works again", self.name)
        try:
            return None if result is None else self._codec.encode(result)
        except Exception as problem:
            # The job is done all the same: many a handler returns whatever its last call did.
            what = problem if isinstance(problem, Unstorable) else f"a {type(result).__qualname__}"
            if not self._has_warned:
                self._has_warned = True
                logger().warning("%s: a result that is or holds %s is not kept", self.name, what)
            return f"{_UNSTORED}{json.dumps(str(what))}}}".encode()

    def _tell_of_parking(self, pending: int, *rest: object) -> None:
        if rest[-1] == "failures" and not self._is_parked and self.last_error:
            name = type(self.last_error).__qualname__
            self._is_parked, self.last_error = True, None
            message = "%s keeps failing, so %d jobs are parked until a probe succeeds: %s"
            logger().warning(message, self.name, pending, name)

    def _run_beside_loop(self) -> Any:
        raise RuntimeError("in a running event loop, write `await queue.work_async(handler)`")

    def outcome(self, counts: dict[str, Any]) -> Counts:
        if self.halt:
            left = f"{counts['pending']:,} jobs pending and {counts['failed']:,} failed"
            message = halt_message(self.name, self.halt, left, self.last_failure)
            raise Halted(message, cause=self.halt[0]) from self.last_error
        return _counts(counts)


def _counts(stored: dict[str, Any]) -> Counts:
    """The store also counts what only a batch has."""
    return Counts(**{it.name: stored[it.name] for it in fields(Counts) if it.name in stored})


def _reopen(place: str, policy: Policy | None, name: str, options: WorkOptions) -> Queue:
    return Queue(place, policy, name=name, **options)


def _checked(id: object) -> str | None:
    if id is None or isinstance(id, str):
        return id
    raise TypeError(f"id: expected text, not {type(id).__name__}; pass str(id)")


def _selection(
    ids: tuple[str, ...], kind: str | None, reason: str | None
) -> tuple[tuple[str, ...], list[str], list[str]]:
    return ids, [] if kind is None else [kind], [] if reason is None else [reason]
