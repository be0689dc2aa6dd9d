"""What the responses of plain clients mean to the attempt around them."""

import asyncio
import json
import pickle
import uuid
from types import SimpleNamespace

import pytest
import requests
from clients import ADAPTERS, DECORATED
from support import Flaky

import doggedly

every_client = pytest.mark.parametrize("client", DECORATED, ids=str)

THROTTLED = {"body": '{"errors": [{"extensions": {"code": "THROTTLED"}}]}'}
PAID = {"body": '{"data": {"pay": 1}}'}
QUERY = {"query": "{ shop { id } }"}
QUICK = {"attempts": 3, "wait": 0.001}


def mutation(cents=1):
    return {"query": "mutation { pay }", "variables": {"cents": cents}}


def post(url, body=None):
    response = requests.post(url, json=body or mutation())
    response.raise_for_status()
    return response.json()


def decorated(work, **options):
    return doggedly.retry(work, **QUICK | options)()


def with_a_deadline(work):
    return decorated(work, deadline=600)


def awaited(work):
    async def call():
        return work()

    return asyncio.run(decorated(call))


def in_a_block(work):
    for attempt in doggedly.attempts(**QUICK):
        with attempt:
            result = work()
    return result


def in_an_async_block(work):
    async def give_up(event):
        pass

    async def main():
        async for attempt in doggedly.attempts(**QUICK, on_give_up=give_up):
            with attempt:
                result = work()
        return result

    return asyncio.run(main())


def mapped(work, **options):
    return doggedly.map(lambda _: work(), [0], return_exceptions=True, **QUICK | options)[0]


def mapped_and_decorated(work):
    return mapped(lambda: decorated(work))


FUNCTIONS = [decorated, with_a_deadline, awaited]
BLOCKS = [in_a_block, in_an_async_block]
JOBS = [mapped, mapped_and_decorated]
every_driver = pytest.mark.parametrize("drive", FUNCTIONS + BLOCKS + JOBS)


@every_client
@pytest.mark.parametrize("form", [{}, {"gzip": True}], ids=["plain", "compressed"])
def test_a_refusal_inside_a_success_is_seen_through_every_client(flaky, client, form):
    url = flaky.script(THROTTLED | form, PAID)
    answer = client.request("POST", url, body=json.dumps(mutation()))
    # urllib leaves decompressing to its caller.
    assert (answer.body == PAID["body"].encode()) != (client.name == "urllib" and bool(form))


@pytest.mark.parametrize("end", ["}\n", f', "trace": "{"x" * 20_000}"}}'], ids=["short", "long"])
def test_it_is_seen_in_a_body_that_is_read_in_pieces(flaky, end):
    url = flaky.script({"body": THROTTLED["body"][:-1] + end}, PAID)
    pieces = decorated(lambda: [*requests.post(url, json=QUERY, stream=True).iter_content(7)])
    assert b"".join(pieces) == PAID["body"].encode()


@every_driver
def test_an_attempt_that_returns_after_such_a_refusal_is_repeated(flaky, drive):
    url = flaky.script(THROTTLED, THROTTLED, PAID)
    assert drive(lambda: post(url)) == {"data": {"pay": 1}}
    assert len(flaky.seen(url)) == 3


@pytest.mark.parametrize("drive", FUNCTIONS + JOBS)
def test_in_the_end_a_call_gets_its_result_and_a_job_fails(flaky, drive):
    url = flaky.script(THROTTLED)
    result = drive(lambda: post(url))
    if drive in JOBS:
        assert doggedly.why(result).kind == "throttled"
        result = result.result
    assert (result, len(flaky.seen(url))) == (json.loads(THROTTLED["body"]), 3)


def test_only_a_response_is_marked_with_the_reason(flaky):
    url = flaky.script(THROTTLED)
    assert list(vars(decorated(lambda: SimpleNamespace(**post(url))))) == ["errors"]
    response = decorated(lambda: requests.post(url, json=QUERY))
    assert doggedly.why(response) == ("attempts", "throttled", 3)


def test_a_queue_sends_it_again_whatever_errors_it_is_told_to_retry(flaky, tmp_path):
    queue, url = doggedly.Queue(tmp_path / "jobs.db"), flaky.script(THROTTLED, PAID)
    queue.put(url, id="pay")
    queue.work(lambda url: post(url), on=KeyError, **QUICK)
    assert queue.results("pay") == {"pay": {"data": {"pay": 1}}}


@every_driver
def test_the_error_that_is_made_of_such_a_refusal_is_retried(flaky, drive):
    url = flaky.script(THROTTLED, PAID)
    assert drive(lambda: post(url)["data"]) == {"pay": 1}


def test_its_wait_is_kept(flaky):
    url = flaky.script(THROTTLED | {"headers": {"retry-after": "20"}}, PAID)
    with doggedly.testing.no_wait() as waits:
        decorated(lambda: post(url), jitter="none")
    assert waits == [20]


@every_driver
@pytest.mark.parametrize(
    "bodies", [(mutation(), mutation()), (QUERY, {"query": "{ less }"})], ids=["write", "read"]
)
def test_a_function_that_deals_with_it_is_left_alone(flaky, drive, bodies):
    url = flaky.script(THROTTLED, PAID)
    assert drive(lambda: [post(url, it) for it in bodies][-1]) == {"data": {"pay": 1}}
    assert len(flaky.seen(url)) == 2


def test_an_inner_retry_may_send_another_body_in_its_place(flaky):
    url = flaky.script(THROTTLED, PAID)
    assert mapped_and_decorated(lambda: post(url, mutation(uuid.uuid4().hex))) == {
        "data": {"pay": 1}
    }


@pytest.mark.parametrize("replies", [(THROTTLED, PAID), (PAID, THROTTLED)])
def test_a_refused_write_beside_an_applied_one_is_neither_repeated_nor_done(flaky, replies):
    url = flaky.script(*replies)
    error = mapped(lambda: [post(url, mutation(cents)) for cents in (1, 2)])
    assert (doggedly.why(error)[:2], len(flaky.seen(url))) == (("unsafe", "throttled"), 2)


@pytest.mark.parametrize("drive", [decorated, mapped])
def test_work_that_is_not_idempotent_is_not_run_to_its_end_twice(flaky, drive):
    url = flaky.script(THROTTLED, PAID)
    drive(lambda: post(url), idempotent=False)
    assert len(flaky.seen(url)) == 1


@pytest.mark.parametrize("drive", BLOCKS)
def test_in_the_end_a_block_raises(flaky, drive):
    url = flaky.script(THROTTLED)
    with pytest.raises(doggedly.GaveUp) as caught:
        drive(lambda: post(url))
    assert (doggedly.why(caught.value), len(flaky.seen(url))) == (("attempts", "throttled", 3), 3)


def once(attempt, work):
    with attempt:
        return work()


def returns(work):
    for attempt in doggedly.attempts(**QUICK):
        with attempt:
            return work()


def returns_async(work):
    async def main():
        async for attempt in doggedly.attempts(**QUICK):
            with attempt:
                return work()

    return asyncio.run(main())


def returns_from_a_helper(work):
    for attempt in doggedly.attempts(**QUICK):
        return once(attempt, work)


def breaks_into_a_loop_of_the_same_variable(work):
    for attempt in range(2):
        for attempt in doggedly.attempts(**QUICK):
            with attempt:
                work()
                break


def breaks_on_a_result(work):
    for attempt in doggedly.attempts(**QUICK):
        with attempt:
            result = work()
        if result:
            break


def has_no_loop(work):
    with next(iter(doggedly.attempts(**QUICK))):
        work()


@pytest.mark.parametrize(
    "leave",
    [
        returns,
        returns_async,
        returns_from_a_helper,
        breaks_into_a_loop_of_the_same_variable,
        breaks_on_a_result,
        has_no_loop,
    ],
)
def test_a_block_that_is_left_after_a_refusal_raises(flaky, leave, caplog):
    url = flaky.script(THROTTLED, PAID)
    with pytest.raises(doggedly.GaveUp, match="let the loop end by itself") as caught:
        leave(lambda: post(url))
    assert doggedly.why(caught.value) == ("permanent", "throttled", 1)
    assert [it.final_state for it in caplog.records] == ["permanent"]
    assert len(flaky.seen(url)) == 1


def test_a_policy_around_such_a_block_sends_it_again(flaky):
    url = flaky.script(THROTTLED, PAID)
    assert decorated(lambda: returns(lambda: post(url))) == {"data": {"pay": 1}}


def test_a_block_whose_loop_goes_on_is_repeated_however_that_is_written(flaky):
    def numbered(work):
        for number, attempt in enumerate(doggedly.attempts(**QUICK)):
            with attempt:
                if "data" in (result := work()):
                    return result
            assert number == 0

    def through_a_helper(work):
        return [once(attempt, work) for attempt in doggedly.attempts(**QUICK)][-1]

    for drive in (numbered, through_a_helper):
        url = flaky.script(THROTTLED, PAID)
        assert drive(lambda: post(url)) == {"data": {"pay": 1}}  # noqa: B023


def test_under_install_a_block_may_return_a_status_that_it_could_see(flaky):
    url = flaky.script(503)
    with doggedly.install(), pytest.warns(RuntimeWarning, match="not sent again"):
        assert returns(lambda: requests.get(url).status_code) == 503


def brokers_verdict(work, **settings):
    policy = doggedly.Policy(jitter="none", **settings)
    with pytest.raises((doggedly.GaveUp, KeyError)) as caught, policy.watch():
        work()
    verdict = policy.judge(pickle.loads(pickle.dumps(caught.value)), 1)
    return verdict.kind, verdict.wait, verdict.reason


@pytest.mark.parametrize("use", [dict, lambda it: it["data"]], ids=["returned", "tripped over"])
def test_a_watched_block_leaves_a_refusal_to_its_broker(flaky, use):
    url = flaky.script(THROTTLED | {"headers": {"retry-after": "20"}})
    assert brokers_verdict(lambda: use(post(url))) == ("throttled", 20, None)


def test_a_watched_block_is_delivered_again_only_if_that_is_safe(flaky):
    url, unsafe = flaky.script(PAID, THROTTLED), ("throttled", 0, "unsafe")
    assert brokers_verdict(lambda: [post(url, mutation(cents)) for cents in (1, 2)]) == unsafe
    assert brokers_verdict(lambda: post(url), idempotent=False) == unsafe


def test_a_watched_block_that_deals_with_it_is_left_alone(flaky):
    url = flaky.script(THROTTLED, PAID)
    with doggedly.Policy().watch():
        answers = [post(url), post(url)]
    assert answers[-1] == {"data": {"pay": 1}}


@every_driver
def test_under_install_a_status_that_is_only_returned_is_retried_as_without_an_attempt(
    flaky, drive
):
    def sends(*replies, method="GET"):
        url = flaky.script(*replies)
        return drive(lambda: requests.request(method, url).status_code), len(flaky.seen(url))

    assert sends(503, 200) == (503, 1)
    with doggedly.install():
        assert sends(429, 200, method="POST") == (200, 2)
        assert sends(503) == (503, 3)
        assert sends(404) == (404, 1)
        assert sends(500, method="POST") == (500, 1)


def test_under_install_an_error_without_its_body_is_judged_by_that_body(flaky):
    [client] = (it for it in DECORATED if it.name == "aiohttp")
    url = flaky.script(THROTTLED | {"status": 400}, PAID)
    with doggedly.install():
        assert client.request("POST", url, body=json.dumps(mutation())).status == 200


def left(remaining):
    numbers = {"limit": 100, "remaining": remaining, "reset": 40}
    return {"headers": {f"x-ratelimit-{name}": str(it) for name, it in numbers.items()}}


def waits_between(*attempts):
    """The waits of calls with one upstream, each of which gets some URLs."""
    get = doggedly.retry(lambda urls: [*map(requests.get, urls)], upstream=doggedly.Upstream("any"))
    with doggedly.testing.no_wait() as waits:
        for urls in attempts:
            get(urls)
    return [round(wait, -1) for wait in waits]


@every_client
def test_an_upstream_follows_the_limit_that_a_client_is_told(flaky, client):
    url, upstream = flaky.script(left(1), left(0), left(99)), doggedly.Upstream("limited")
    with doggedly.testing.no_wait() as waits:
        for _ in range(3):
            client.request("GET", url, upstream=upstream)
    assert [round(wait, -1) for wait in waits] == [40]


def test_a_limit_is_counted_in_attempts(flaky):
    url = flaky.script(left(4), left(3), left(2), left(1), left(99))
    assert waits_between(*[(url, url)] * 3) == [40]


def test_a_limit_holds_only_attempts_that_all_draw_on_it(flaky):
    with Flaky() as other:
        free, roomy = other.script(200), other.script(left(90))
        tight = flaky.script(left(1), left(0), left(99))
        assert waits_between(*[(tight, roomy)] * 3) == [40]
        assert waits_between(*[[flaky.script(left(0))], [roomy], [free]] * 3) == []
        assert waits_between(*[[flaky.script(left(3))]] * 2, *[[free]] * 9) == []


@pytest.mark.parametrize("client", [ADAPTERS[0], ADAPTERS[-1]], ids=str)
def test_a_map_follows_an_announced_limit(client):
    with Flaky({"limit": {"rate": 20, "window": 1, "announce": "seconds"}}) as server:
        arguments = None, "GET", server.url, None, None, None, None, None

        async def later(_):
            return (await client.send(*arguments)).status

        get = later if client.run else lambda _: client.send(*arguments).status
        assert doggedly.map(get, range(70), concurrency=8) == [200] * 70
        assert server.control("stats")["throttled"] == 0
