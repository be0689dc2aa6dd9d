"""A policy around a client or an adapter, and an adapter's policy across redirects."""

import asyncio
import io

import httpx
import pytest
import requests
from clients import ADAPTERS, DECORATED
from support import Script

import doggedly
from doggedly import GaveUp, attempts, retry, why

every_adapter = pytest.mark.parametrize("client", ADAPTERS, ids=str)


class Refused(Exception):
    pass


def status_of(client, *arguments, **options):
    """Asks in the thread or task of the adapter's call, and keeps nothing that bears a mark."""

    def blocking():
        return client.send({"wait": 0}, *arguments, None, None, None).status

    async def asynchronous():
        return (await client.send({"wait": 0}, *arguments, None, None, None)).status

    retried = retry(asynchronous if client.run else blocking, wait=0, **options)
    return client.run(retried) if client.run else retried()


def redirect(status, location):
    return {"status": status, "headers": {"location": location}}


@every_adapter
def test_until_never_repeats_what_an_adapter_called_unsafe(flaky, client):
    url = flaky.script(500)
    with pytest.raises(GaveUp) as caught:
        status_of(client, "POST", url, None, b"x", until=lambda it: it == 200, fallback=pytest.fail)
    assert (why(caught.value).reason, len(flaky.seen(url))) == ("unsafe", 1)


@every_adapter
def test_an_error_of_the_callers_own_never_repeats_it_either(flaky, client):
    url = flaky.script(500)

    @retry(on=Refused, wait=0)
    def pay():
        response = client.request("POST", url, body=b"x").outcome
        raise Refused(type(response).__name__)

    with pytest.raises(Refused) as caught:
        pay()
    assert (why(caught.value).reason, len(flaky.seen(url))) == ("unsafe", 1)


def test_an_unsafe_stop_binds_only_the_try_that_it_was_in(flaky):
    assert status_of(ADAPTERS[0], "POST", flaky.script(500), None, b"x") == 500
    url = flaky.script(202, 200)
    assert status_of(ADAPTERS[0], "GET", url, None, None, until=lambda it: it == 200) == 200


def test_an_unsafe_stop_in_another_task_binds_nobody_else(flaky):
    async def main():
        paid, results = asyncio.Event(), [True, False]

        @retry(until=bool, wait=0)
        async def poll():
            await paid.wait()
            return results.pop()

        async def pay():
            async with doggedly.httpx.AsyncClient() as client:
                await client.post(flaky.script(500))
            paid.set()

        return await asyncio.gather(poll(), pay())

    assert asyncio.run(main()) == [True, None]


@every_adapter
def test_until_adds_no_request_to_a_spent_adapter(flaky, client):
    url = flaky.script(503)
    with pytest.raises(GaveUp) as caught:
        retry(lambda: client.request("GET", url).outcome, until=lambda it: False, wait=0)()
    assert why(caught.value).attempts == len(flaky.seen(url)) == 4


def test_until_still_polls_if_the_work_went_on_without_a_spent_response(flaky):
    optional, export = flaky.script(503), Script(202, 202, 200)
    session = doggedly.requests.Session(wait=0)

    @retry(until=lambda it: it == 200, wait=0)
    def poll():
        session.get(optional)
        return export()

    assert poll() == 200
    session.get(optional)
    assert retry(Script(0, 1), until=bool, wait=0)() == 1


def test_until_still_polls_through_an_adapters_404(flaky):
    get = retry(doggedly.requests.Session().get, until=lambda it: it.ok, wait=0)
    assert get(flaky.script(404, 200)).ok


def test_idempotent_lifts_an_inner_unsafe_unless_the_body_is_spent(flaky):
    options = {"until": lambda it: it == 200, "idempotent": True}
    assert status_of(ADAPTERS[0], "POST", flaky.script(500, 200), None, b"x", **options) == 200
    url = flaky.script(503, 200)
    with pytest.raises(GaveUp, match="already read"):
        status_of(ADAPTERS[0], "PUT", url, None, iter([b"x"]), **options)
    assert len(flaky.seen(url)) == 1


@pytest.mark.parametrize("client", [it for it in DECORATED if not it.run], ids=str)
@pytest.mark.parametrize("make", [io.BytesIO, lambda it: iter([it])], ids=["file", "iterator"])
def test_idempotent_never_sends_a_spent_body(flaky, client, make):
    url = flaky.script(503, 200)
    answer = client.request("PUT", url, body=make(b"payload"), idempotent=True)
    assert (answer.why.reason, len(flaky.seen(url))) == ("unsafe", 1)


def test_idempotent_never_sends_a_file_that_the_function_has_drained(flaky):
    url = flaky.script(503, 200)

    @retry(idempotent=True, wait=0)
    def upload(file):
        requests.post(url, files={"upload": file}).raise_for_status()

    with pytest.raises(requests.HTTPError):
        upload(io.BytesIO(b"payload"))
    assert len(flaky.seen(url)) == 1


def test_idempotent_resends_a_file_that_the_function_leaves_rewound(flaky):
    url = flaky.script(503, 200)

    @retry(idempotent=True, wait=0)
    def upload(file):
        try:
            requests.post(url, file).raise_for_status()
        finally:
            file.seek(0)

    upload(io.BytesIO(b"payload"))
    assert [it["body"] for it in flaky.seen(url)] == ["payload"] * 2


@pytest.mark.parametrize("put", [requests.put, lambda url, body: httpx.put(url, content=body)])
def test_until_never_sends_a_spent_file(flaky, put):
    url = flaky.script(503, 200)
    with pytest.raises(GaveUp):
        retry(put, until=lambda it: it.status_code == 200, wait=0)(url, io.BytesIO(b"payload"))
    assert len(flaky.seen(url)) == 1


def test_a_file_that_a_loop_around_the_block_reads_is_no_spent_body(flaky, tmp_path):
    url = flaky.script(503, 200, 503, 200)
    (tmp_path / "rows").write_text("a\nb\n")
    with (tmp_path / "rows").open() as rows:
        for row in rows:
            for attempt in attempts(idempotent=True, wait=0):
                with attempt:
                    requests.post(url, row.strip()).raise_for_status()
    assert [it["body"] for it in flaky.seen(url)] == ["a", "a", "b", "b"]


@every_adapter
@pytest.mark.parametrize("second_hop", ["closed", 503])
def test_no_fallback_follows_a_post_that_was_redirected(flaky, client, second_hop):
    url = flaky.script(redirect(303, flaky.script(503) if second_hop == 503 else flaky.closed_url))
    with pytest.raises(Exception) as caught:
        status_of(client, "POST", url, None, b"x", until=lambda it: it == 200, fallback=pytest.fail)
    assert (why(caught.value).reason, len(flaky.seen(url))) == ("unsafe", 1)


@every_adapter
@pytest.mark.parametrize(("method", "status"), [("GET", 303), ("POST", 307)])
def test_a_fallback_follows_a_redirect_that_had_no_effect(flaky, client, method, status):
    url = flaky.script(redirect(status, flaky.closed_url))
    assert status_of(client, method, url, None, None, fallback=lambda error: "cached") == "cached"


@every_adapter
def test_a_deadline_covers_all_hops(flaky, client):
    busy = {"status": 503, "headers": {"retry-after": "40"}}
    last = flaky.script(busy, 200)
    first = flaky.script(busy, redirect(302, flaky.script(redirect(307, last))))
    with doggedly.testing.no_wait():
        answer = client.request("GET", first, deadline=75)
    assert (answer.status, answer.why.reason, len(flaky.seen(last))) == (503, "deadline", 1)


def test_a_redirect_that_is_not_followed_leaves_the_next_request_its_own_deadline(flaky):
    busy = {"status": 503, "headers": {"retry-after": "40"}}
    last, session = flaky.script(busy, 200), doggedly.requests.Session(deadline=75)
    with doggedly.testing.no_wait():
        moved = session.get(flaky.script(busy, redirect(302, last)), allow_redirects=False)
        assert session.send(moved.next).ok


def test_an_unsafe_stop_in_a_child_task_is_seen_in_its_response(flaky):
    url = flaky.script(500)

    @retry(on=LookupError, wait=0)
    async def pay():
        async with doggedly.httpx.AsyncClient() as client:
            responses = await asyncio.gather(client.post(url))
        raise LookupError(len(responses))

    with pytest.raises(LookupError) as caught:
        asyncio.run(pay())
    assert (why(caught.value).reason, len(flaky.seen(url))) == ("unsafe", 1)


def test_a_wait_that_an_inner_call_was_asked_for_holds_a_hedge_back_and_outlasts_a_timeout():
    starts, waits = [], []

    @doggedly.retry
    async def inner():
        starts.append(None)
        raise doggedly.Again("throttled", 30)

    def stop(event):
        waits.append(event.wait)
        raise KeyboardInterrupt

    @doggedly.retry(hedge="50ms", on_retry=stop)
    async def outer():
        await asyncio.wait_for(inner(), 0.3)

    with pytest.raises(KeyboardInterrupt):
        asyncio.run(outer())
    assert len(starts) == 1 and waits[0] >= 30
