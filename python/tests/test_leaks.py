"""Ten thousand failing calls leave no connection, descriptor or memory behind."""

import asyncio
import gc
import itertools
import logging
import os
import sys
from contextlib import suppress

import aiohttp
import pytest
from support import Flaky

import doggedly

CALLS = 10_000

pytestmark = pytest.mark.timeout(1800)


@pytest.fixture(autouse=True)
def quiet():
    # pytest would keep every record.
    logging.disable()
    yield
    logging.disable(logging.NOTSET)


@pytest.fixture(scope="module")
def failing():
    failures = [
        {"status": 503},
        {"status": 500, "size": 70_000},
        {"fault": "hang_up"},
        {"fault": "cut"},
    ]
    with Flaky({"fail": 1, "failures": failures, "log": False}) as server:
        yield server.url


def usage():
    gc.collect()
    with open("/proc/self/statm") as pages:
        resident = int(pages.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return len(os.listdir("/proc/self/fd")), sys.getallocatedblocks(), resident


async def assert_no_leak(call):
    async def calls(count):
        for _ in range(count):
            with suppress(Exception):
                await call()
            # asyncio keeps cancelled timers until its loop turns, which no call here may need.
            await asyncio.sleep(0)
        return usage()

    before, after = await calls(300), await calls(CALLS)
    descriptors, blocks, resident = (new - old for old, new in zip(before, after, strict=True))
    assert descriptors <= 1  # The pool may hold a kept-alive connection at one count only.
    assert blocks < CALLS / 5
    assert resident < 16 << 20


@pytest.mark.parametrize("guarded", [False, True])
def test_functions_coroutines_and_blocks(guarded):
    made = itertools.count()
    options = {"attempts": 2, "wait": 0, "on_retry": repr}
    if guarded:
        options |= {
            "deadline": 600,
            "upstream": doggedly.Upstream("u", breaker=False, concurrency=1),
        }

    def fail():
        next(made)
        raise ConnectionError(bytes(10_000))

    async def later():
        fail()

    function, coroutine = doggedly.retry(fail, **options), doggedly.retry(later, **options)

    async def call():
        with suppress(ConnectionError):
            function()
        with suppress(ConnectionError):
            await coroutine()
        for attempt in doggedly.attempts(**options):
            with attempt:
                fail()

    asyncio.run(assert_no_leak(call))
    assert next(made) > 3 * CALLS


@pytest.mark.parametrize("name", ["requests", "httpx", "httpx-async", "aiohttp"])
def test_adapters(failing, name):
    ended = itertools.count()
    policy = {"attempts": 2, "wait": 0, "on_give_up": lambda event: next(ended)}

    async def main():
        if name == "aiohttp":
            client = aiohttp.ClientSession(middlewares=[doggedly.aiohttp.middleware(**policy)])
        elif name == "requests":
            client = doggedly.requests.Session(**policy)
            client.trust_env = False
        else:
            client = (doggedly.httpx.Client if name == "httpx" else doggedly.httpx.AsyncClient)(
                **policy
            )

        async def call():
            response = client.get(failing)
            if name == "aiohttp":
                async with response as entered:
                    await entered.read()
            elif name == "httpx-async":
                await response

        await assert_no_leak(call)
        if closing := getattr(client, "aclose", client.close if name != "httpx-async" else None)():
            await closing

    asyncio.run(main())
    assert next(ended) > CALLS
