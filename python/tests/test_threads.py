"""Many threads on the same objects. scripts/check-install also runs this without the GIL."""

import asyncio
import itertools
import sqlite3
import sys
import sysconfig
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import aiohttp
import httpx
import pytest
import requests
from support import Script, python

import doggedly

THREADS = 8
IS_FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
ROUNDS = 2000 if IS_FREE_THREADED else 100


@pytest.fixture(autouse=True)
def the_gil_stays_off():
    yield
    assert not (IS_FREE_THREADED and sys._is_gil_enabled())


def together(work):
    """What `work(number)` returns on each thread."""
    barrier = threading.Barrier(THREADS)

    def start(number):
        barrier.wait()
        return work(number)

    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(start, range(THREADS)))


def test_a_decorator_counts_every_call_and_gives_each_its_own_id():
    ids, stats = [], doggedly.statistics()
    note = lambda event: ids.append(event.record["request_id"])  # noqa: E731
    call = doggedly.retry(lambda step: step(), wait=0, on_retry=note)

    def work(_):
        with stats:
            return sum(call(Script(ConnectionError, 1)) for _ in range(ROUNDS))

    assert together(work) == [ROUNDS] * THREADS
    calls = THREADS * ROUNDS
    assert (stats.calls, stats.attempts, stats.gave_up) == (calls, 2 * calls, 0)
    assert len(set(ids)) == calls


def writes_and_fails():
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("CREATE TABLE sent (id)")
    raise ConnectionError


def reason_of(work):
    with pytest.raises(ConnectionError) as caught:
        work()
    return doggedly.why(caught.value)[::2]


def test_a_write_stops_its_own_call_and_no_other():
    @doggedly.retry(wait=0)
    def blocking(step):
        return step()

    @doggedly.retry(wait=0)
    async def awaited(step):
        return step()

    async def many():
        for _ in range(50):
            await awaited(int)
        return await awaited(Script(ConnectionError, "ok"))

    def work(_):
        with closing(asyncio.new_event_loop()) as loop:
            for _ in range(ROUNDS // 4):
                yield loop.run_until_complete(many())
                yield reason_of(lambda: loop.run_until_complete(awaited(writes_and_fails)))
                yield blocking(Script(ConnectionError, "ok"))
                yield reason_of(lambda: blocking(writes_and_fails))

    expected = {"ok": ROUNDS // 2, ("unsafe", 1): ROUNDS // 2}
    assert together(lambda number: Counter(work(number))) == [expected] * THREADS


def test_errors_from_a_shared_pool_are_retried():
    with ThreadPoolExecutor(3) as pool:
        call = doggedly.retry(lambda step: pool.submit(step).result(), wait=0, deadline=600)
        counts = together(lambda _: sum(call(Script(ConnectionError, 1)) for _ in range(ROUNDS)))
    assert counts == [ROUNDS] * THREADS


def test_one_idempotent_block_serves_all_threads():
    safe, inside = doggedly.idempotent(), threading.Barrier(THREADS, timeout=60)
    call = doggedly.retry(writes_and_fails, attempts=2, wait=0)

    def work(_):
        with safe:
            inside.wait()
            marked = reason_of(call)
        return marked, reason_of(call)

    assert together(work) == [(("attempts", 2), ("unsafe", 1))] * THREADS


def test_a_pool_keeps_nothing_of_the_code_that_happened_to_start_its_thread():
    with ThreadPoolExecutor(1) as pool:

        @doggedly.retry(deadline=600)
        def start():
            with doggedly.idempotent(), doggedly.override(attempts=9):
                pool.submit(int).result()
            return doggedly.retry(writes_and_fails, wait=0)

        assert pool.submit(reason_of, start()).result() == ("unsafe", 1)


def test_an_upstream_holds_its_cap_and_wakes_every_waiter():
    room, upstream = threading.BoundedSemaphore(2), doggedly.Upstream("two", concurrency=2)

    def enter():
        has_room = room.acquire(blocking=False)
        room.release()
        return has_room

    async def enter_later():
        return enter()

    blocking, awaited = (doggedly.retry(it, upstream=upstream) for it in (enter, enter_later))

    async def in_a_loop():
        return sum([await awaited() for _ in range(ROUNDS)])

    def work(number):
        return asyncio.run(in_a_loop()) if number % 2 else sum(blocking() for _ in range(ROUNDS))

    assert together(work) == [ROUNDS] * THREADS


class Handler(BaseHTTPRequestHandler):
    """Fails the first request to a path that ends in 00."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        with self.server.lock:
            self.server.seen[self.path] += 1
            fails = self.path.endswith("00") and self.server.seen[self.path] == 1
        self.send_response(500 if fails else 200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        server.seen, server.lock = Counter(), threading.Lock()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("is_installed", [False, True], ids=["adapter", "install"])
@pytest.mark.parametrize("client", ["requests", "httpx", "aiohttp"])
def test_a_client_sends_each_request_as_often_as_it_must(server, client, is_installed):
    each = ROUNDS // 10
    paths = [[f"/{thread}/{n * 10:03}" for n in range(each)] for thread in range(THREADS)]
    adapter = doggedly.requests.Adapter(wait=0)
    middlewares = [] if is_installed else [doggedly.aiohttp.middleware(wait=0)]

    def with_requests(urls):
        session = requests.Session()
        if not is_installed:
            session.mount("http://", adapter)
        return [session.get(url).status_code for url in urls]

    def with_httpx(urls):
        # A pool for each thread: without the GIL, httpcore's own `has_expired` has a race.
        with httpx.Client() if is_installed else doggedly.httpx.Client(wait=0) as own:
            return [own.get(url).status_code for url in urls]

    async def with_aiohttp(urls):
        async with aiohttp.ClientSession(middlewares=middlewares) as session:
            return [(await session.get(url)).status for url in urls]

    get = {
        "requests": with_requests,
        "httpx": with_httpx,
        "aiohttp": lambda urls: asyncio.run(with_aiohttp(urls)),
    }[client]
    with doggedly.install(wait=0) if is_installed else nullcontext():
        statuses = together(lambda number: get([server.url + path for path in paths[number]]))
    assert statuses == [[200] * each] * THREADS
    assert server.seen == {it: 1 + it.endswith("00") for it in itertools.chain(*paths)}


def test_threads_may_import_and_install_at_once(server):
    code = """
        import sys, threading
        barrier = threading.Barrier(8)

        def work(number):
            barrier.wait()
            import doggedly
            doggedly.install(wait=0, deadline=600)
            client = __import__(("requests", "httpx")[number % 2])
            print(client.get(f"{sys.argv[1]}/{number}00").status_code, end="")

        for number in range(8):
            threading.Thread(target=work, args=[number]).start()
    """
    ran = python(code, server.url)
    assert (ran.stdout, server.seen) == ("200" * 8, {f"/{n}00": 2 for n in range(8)}), ran.stderr


def doubled(calls):
    def double(number, job):
        calls.append(number)
        if number % 50 == 0 and job.attempt == 1:
            raise ConnectionRefusedError
        return {"twice": [2 * number], "parts": (number, number)}

    return double


def expected_calls(count):
    return {number: 1 + (number % 50 == 0) for number in range(count)}


def test_a_queue_works_each_job_once(tmp_path):
    calls, count = [], THREADS * (ROUNDS // 10)
    with doggedly.Queue(tmp_path / "jobs.db") as queue:
        added = together(lambda _: sum(queue.put(n, id=str(n)) for n in range(count)))
        counts = queue.work(doubled(calls), concurrency=THREADS, wait=0, cost=lambda _: 1)
        assert (sum(added), counts.done, counts.cost) == (count, count, count)
        assert Counter(calls) == expected_calls(count)
        assert sum(it["twice"][0] for it in queue.results().values()) == count * (count - 1)


def test_a_map_returns_each_result(tmp_path):
    calls, count = [], THREADS * (ROUNDS // 4)
    options = {"state": tmp_path / "map.db", "concurrency": THREADS, "wait": 0}
    results = doggedly.map(doubled(calls), range(count), **options)
    assert results == [{"twice": [2 * n], "parts": (n, n)} for n in range(count)]
    assert Counter(calls) == expected_calls(count)
