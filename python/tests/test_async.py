"""Coroutines, on asyncio and on trio."""

import asyncio

import anyio
import pytest
from support import Script

import doggedly
from doggedly import retry, why

pytestmark = pytest.mark.anyio

FOREVER = 3600


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


async def hang():
    await anyio.sleep(FOREVER)


def in_turn(*steps):
    """A coroutine function that awaits, raises or returns each step in turn."""
    script = Script(*steps)

    async def work():
        step = script()
        return await step() if callable(step) else step

    work.script = script
    return work


async def as_block(work, **options):
    async for attempt in doggedly.attempts(**options):
        with attempt:
            result = await work()
    return result


async def as_function(work, **options):
    return await retry(work, **options)()


@pytest.fixture(params=[as_function, as_block])
def call(request):
    return request.param


async def test_retries_to_success_and_gives_up(call):
    assert await call(in_turn(ConnectionError, "ok"), wait=0.001) == "ok"
    with doggedly.testing.no_wait() as waits, pytest.raises(ConnectionError) as caught:
        await call(in_turn(ConnectionError), jitter="none")
    assert (why(caught.value), waits) == (("attempts", "connection", 4), [1, 2, 4])
    assert caught.value.__context__ is None


async def test_a_deadline_cancels_the_try(call):
    with pytest.raises(TimeoutError) as caught:
        await call(hang, deadline=0.2)
    assert why(caught.value) == ("deadline", "read_timeout", 1)


async def test_a_deadline_hands_back_the_error_before_the_try_that_it_cut(call, limit):
    with pytest.raises(ConnectionResetError) as caught:
        await call(in_turn(ConnectionResetError, hang), deadline=limit, wait=0)
    assert why(caught.value) == ("deadline", "connection", 2)


async def test_a_try_that_times_out_is_retried(call):
    assert await call(in_turn(hang, "ok"), attempt_timeout=0.05, wait=0) == "ok"
    await anyio.sleep(0.1)  # No cancellation is left over.


@pytest.mark.parametrize("options", [{}, {"attempt_timeout": FOREVER}])
@pytest.mark.parametrize("step", [hang, ConnectionError])
async def test_cancellation_ends_a_try_or_a_wait_and_is_never_retried(call, step, options):
    work = in_turn(step, "ok")
    with anyio.move_on_after(0.05) as scope:
        await call(work, on=lambda error: True, wait=FOREVER, **options)
    assert scope.cancelled_caught
    assert work.script.calls == 1


@pytest.mark.parametrize("options", [{}, {"deadline": FOREVER}, {"attempt_timeout": FOREVER}])
async def test_tries_that_never_suspend_or_wait_let_others_run_and_cancel_them(call, options):
    work = in_turn(ConnectionError)

    async def endlessly():
        await call(work, attempts="unlimited", wait=0, **options)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(endlessly)
        while work.script.calls < 10:
            await anyio.sleep(0)
        tasks.cancel_scope.cancel()
    assert work.script.calls < 20


@pytest.mark.parametrize("options", [{}, {"until": bool}, {"hedge": FOREVER}], ids=str)
def test_one_cancel_of_its_task_ends_a_call_that_never_suspends_or_waits(options):
    work = in_turn(0 if "until" in options else ConnectionError)

    async def main():
        task = asyncio.create_task(as_function(work, attempts="unlimited", wait=0, **options))
        while work.script.calls < 10:
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    assert asyncio.run(main())
    assert work.script.calls < 20


async def test_a_hundred_tasks_share_a_policy_and_count_alone():
    scripts = [Script(ConnectionError, ConnectionError, "ok") for _ in range(100)]

    @retry(attempts=3, wait=0.001)
    async def work(script):
        return script()

    async with anyio.create_task_group() as tasks:
        for script in scripts:
            tasks.start_soon(work, script)
    assert {script.calls for script in scripts} == {3}


async def test_async_hooks_are_awaited(call):
    heard = []

    async def hook(event):
        await anyio.sleep(0)
        heard.append(event.reason)

    with pytest.raises(ConnectionError):
        await call(in_turn(ConnectionError), attempts=2, wait=0, on_retry=hook, on_give_up=hook)
    assert heard == [None, "attempts"]


async def test_until_and_an_async_fallback():
    async def fallback(error):
        return error.result

    assert await as_function(in_turn(0, 1), until=bool, wait=0) == 1
    assert await as_function(in_turn(0), until=bool, wait=0, fallback=fallback) == 0


async def test_a_task_that_outlives_a_try_is_free_of_its_deadline():
    seen, released = [], anyio.Event()

    async def background():
        await released.wait()
        seen.append(doggedly.remaining())

    async with anyio.create_task_group() as tasks:

        @retry(deadline=60)
        async def start():
            tasks.start_soon(background)

        await start()
        released.set()
    assert seen == [None]


async def test_concurrency_is_capped_and_cancelled_waiters_lose_nobody_a_turn(call):
    upstream = doggedly.Upstream("capped", concurrency=3)
    running, counts = set(), []

    async def work():
        running.add(token := object())
        try:
            counts.append(len(running))
            await anyio.sleep(0.005)
        finally:
            running.remove(token)

    async def caller(patience):
        with anyio.move_on_after(patience):
            await call(work, upstream=upstream)

    async with anyio.create_task_group() as tasks:
        for number in range(60):
            tasks.start_soon(caller, FOREVER if number % 2 else 0.001 * number)
    assert max(counts) == 3
    assert len(counts) >= 30


async def test_the_deadline_ends_a_wait_for_a_slot(call):
    upstream = doggedly.Upstream("full", concurrency=1)

    @retry(upstream=upstream)
    async def hold():
        await call(hang, upstream=upstream, deadline=0.05)

    with pytest.raises(TimeoutError) as caught:
        await hold()
    assert why(caught.value).reason == "deadline"


async def test_a_hedge_wins_and_the_loser_is_cancelled():
    ended = []

    async def slow():
        try:
            await hang()
        finally:
            ended.append("cancelled")

    assert await as_function(in_turn(slow, "copy"), hedge=0.01) == "copy"
    assert ended == ["cancelled"]


async def test_a_quick_try_is_not_hedged():
    work = in_turn(ConnectionError, "ok")
    assert await as_function(work, hedge=FOREVER, wait=0) == "ok"
    assert work.script.calls == 2


@pytest.mark.parametrize(("copy", "expected"), [("copy", "copy"), (KeyError, ValueError)])
async def test_a_failed_first_copy_waits_for_the_second(copy, expected):
    hedged, failed = anyio.Event(), anyio.Event()

    async def first():
        await hedged.wait()
        failed.set()
        raise ValueError

    async def second():
        hedged.set()
        await failed.wait()
        return Script(copy)()

    try:
        outcome = await as_function(in_turn(first, second), hedge=0.01)
    except Exception as error:
        outcome = type(error)
    assert outcome == expected


async def test_a_failed_hedge_is_not_heard_of(caplog):
    hedged = anyio.Event()

    async def first():
        await hedged.wait()
        return "first"

    async def second():
        hedged.set()
        raise ConnectionError

    assert await as_function(in_turn(first, second), hedge=0.01) == "first"
    assert not caplog.records


async def test_hedges_are_rationed_when_everything_is_slow():
    work = in_turn(lambda: anyio.sleep(0.003))
    hedged = retry(work, hedge=0)
    for _ in range(100):
        await hedged()
    assert 100 < work.script.calls <= 130


async def test_a_percentile_is_learned():
    hedged = retry(in_turn(*["quick"] * 40, hang, "copy"), hedge="p95")
    assert [await hedged() for _ in range(41)][-1] == "copy"


async def test_a_deadline_cancels_both_copies_and_frees_their_slots(limit):
    upstream, work = doggedly.Upstream("pair", concurrency=2), in_turn(hang)
    for calls in (2, 4):
        with pytest.raises(TimeoutError):
            await as_function(work, hedge=0.01, deadline=limit, upstream=upstream)
        assert work.script.calls == calls
