"""`Upstream(shared=...)`, between real processes on a real Redis."""

import bisect
import logging
import subprocess
import sys
import time
import uuid

import pytest
from support import Script, free_port, listens, python, required, wait_until

from doggedly import Again, CircuitOpen, Upstream, retry
from doggedly.testing import no_wait

RATE = 50
WORKER = f"""
import asyncio, sys, time, doggedly
name, url, flavour = sys.argv[1:]
paced = doggedly.retry(upstream=doggedly.Upstream(name, rate="{RATE}/s", shared=url))
print(flush=True)
end = float(input())

async def now():
    return time.time()

async def task():
    while (at := await paced(now)()) < end:
        print(at)

async def tasks():
    await asyncio.gather(*(task() for _ in range(4)))

if flavour == "async":
    asyncio.run(tasks())
else:
    while (at := paced(time.time)()) < end:
        print(at)
"""


@pytest.fixture
def redis():
    return required("DOGGEDLY_TEST_REDIS")


@pytest.fixture
def name():
    return uuid.uuid4().hex


class OwnRedis:
    def __init__(self):
        self.port = free_port()
        self.url = f"redis://:CANARY@127.0.0.1:{self.port}"

    def start(self):
        options = [
            "--bind",
            "127.0.0.1",
            "--port",
            str(self.port),
            "--save",
            "",
            "--requirepass",
            "CANARY",
        ]
        self._process = subprocess.Popen(["redis-server", *options], stdout=subprocess.DEVNULL)
        wait_until(lambda: listens(self.port))

    def stop(self):
        self._process.kill()
        self._process.wait()


@pytest.fixture
def own_redis():
    server = OwnRedis()
    server.start()
    yield server
    server.stop()


def is_refused(upstream):
    return retry(Script("ok"), upstream=upstream, fallback=type)() is CircuitOpen


def test_processes_keep_to_one_rate(redis, name):
    seconds, pipe = 5, subprocess.PIPE
    workers = [
        subprocess.Popen(
            [sys.executable, "-c", WORKER, name, redis, flavour], stdin=pipe, stdout=pipe, text=True
        )
        for flavour in ("sync", "sync", "async", "async")
    ]
    for worker in workers:
        worker.stdout.readline()
    end = time.time() + seconds
    for worker in workers:
        print(end, file=worker.stdin, flush=True)
    calls = [[float(line) for line in worker.communicate()[0].split()] for worker in workers]
    times = sorted(at for own in calls for at in own)
    assert all(calls)
    assert (
        max(bisect.bisect_left(times, at + 1) - index for index, at in enumerate(times))
        <= RATE * 1.1
    )
    # One process's share would be a quarter. bench/python.py measures how close to all it comes.
    assert len(times) > RATE * seconds / 2


def test_a_pause_reaches_another_process(redis, name):
    with pytest.raises(Again):
        upstream = Upstream(name, shared=redis)
        retry(Script(Again(kind="throttled", after=59)), upstream=upstream, attempts=1)()
    code = """
        import sys, doggedly
        upstream = doggedly.Upstream(sys.argv[1], shared=sys.argv[2])
        doggedly.retry(print, upstream=upstream, deadline=5)()
    """
    wait_until(lambda: "TimeoutError" in python(code, name, redis).stderr)


def test_the_breaker_reaches_a_forked_child_and_comes_back(redis, name):
    finished = python(
        """
        import logging, os, sys, time, doggedly
        logging.disable()
        upstream = doggedly.Upstream(sys.argv[1], shared=sys.argv[2])
        refused = doggedly.retry(lambda: False, upstream=upstream, fallback=lambda error: True)
        refused()
        if os.fork() == 0:
            while not refused():
                time.sleep(0.01)
            upstream.close()
            time.sleep(2)
            os._exit(0)
        upstream.open()
        while refused():
            time.sleep(0.01)
        print(os.wait()[1])
        """,
        name,
        redis,
    )
    assert finished.stdout == "0\n"


def test_calls_go_on_without_redis_and_sharing_resumes(own_redis, name, caplog):
    ours = Upstream(name, rate="200/s", shared=own_redis.url)
    work = retry(Script("ok"), upstream=ours)
    own_redis.stop()
    wait_until(lambda: work() and caplog.records)
    assert [work() for _ in range(100)] == ["ok"] * 100
    assert [record.levelno for record in caplog.records] == [logging.WARNING]
    assert "CANARY" not in caplog.text + repr(ours)

    own_redis.start()
    theirs = Upstream(name, rate="200/s", shared=own_redis.url)
    theirs.open()
    wait_until(lambda: is_refused(ours))


def test_a_bad_url_or_login_is_refused_without_the_password(own_redis):
    for url in (own_redis.url.replace("CANARY", "CANARY2"), "mysql://:CANARY@127.0.0.1"):
        with pytest.raises(ValueError, match="billing") as caught:
            Upstream("billing", shared=url)
        assert "CANARY" not in str(caught.value)


def test_a_test_that_skips_waits_is_not_held_up(redis, name):
    work = retry(Script("ok"), upstream=Upstream(name, rate="1/h", shared=redis))
    with no_wait():
        assert [work() for _ in range(3)] == ["ok"] * 3
