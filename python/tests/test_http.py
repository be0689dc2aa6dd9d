"""What holds for every HTTP client, beyond the table of scenarios."""

import io
import socket
import threading

import pytest
from clients import ADAPTERS, DECORATED

import doggedly

every_adapter = pytest.mark.parametrize("client", ADAPTERS, ids=str)
every_decorated = pytest.mark.parametrize("client", DECORATED, ids=str)
every_client = pytest.mark.parametrize("client", ADAPTERS + DECORATED, ids=str)


def takes_files(clients):
    """An asynchronous httpx client refuses a blocking file, with or without retries."""
    able = [it for it in clients if not (it.run and "httpx" in it.name)]
    return pytest.mark.parametrize("client", able, ids=str)


def chunks(client):
    async def asynchronous():
        yield b"one "
        yield b"two"

    return asynchronous() if client.run else iter([b"one ", b"two"])


@pytest.fixture
def hangs_up():
    """The port of a server that reads a little and closes, and the connections it has had."""
    connections = []
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def serve():
            while True:
                try:
                    connection, address = listener.accept()
                except OSError:
                    return
                with connection:
                    connections.append(address)
                    connection.recv(65536)

        threading.Thread(target=serve, daemon=True).start()
        yield listener.getsockname()[1], connections
        listener.shutdown(socket.SHUT_RDWR)


@every_client
def test_the_callers_trust_is_kept_and_an_untrusted_certificate_gets_one_try(tls_flaky, client):
    url = tls_flaky.script(503, 200)
    assert client.request("GET", url).why == ("permanent", "tls", 1)
    assert client.request("GET", url, ca_file=tls_flaky.ca_file).status == 200


@every_client
def test_a_post_cut_in_the_handshake_is_resent(hangs_up, client):
    port, connections = hangs_up
    answer = client.request("POST", f"https://127.0.0.1:{port}/", body=b"x")
    assert answer.why == ("attempts", "connection", 4)
    assert len(connections) == 4


@every_client
def test_a_post_whose_handshake_times_out_is_resent(client, limit):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"https://127.0.0.1:{silent.getsockname()[1]}/"
        key = "timeout" if client.decorated and not client.run else "attempt_timeout"
        answer = client.request("POST", url, body=b"x", attempts=2, **{key: limit})
    assert answer.why == ("attempts", "connect_timeout", 2)


@every_client
def test_through_a_proxy(tls_flaky, proxy, client):
    url, trust = tls_flaky.script(503, 200), {"ca_file": tls_flaky.ca_file}
    refused = client.request("GET", url, proxy=f"http://{proxy}", **trust)
    assert refused.why == ("permanent", "proxy_auth", 1)
    assert client.request("GET", url, proxy=f"http://ali:CANARY@{proxy}", **trust).status == 200
    assert ["proxy-authorization" in it["headers"] for it in tls_flaky.seen(url)] == [False] * 2


@every_client
def test_a_post_is_resent_to_a_dead_proxy_but_not_to_one_that_took_it(flaky, hangs_up, client):
    url = flaky.script(200)
    assert client.request("POST", url, body=b"x", proxy=flaky.closed_url).why.attempts == 4
    took_it = f"http://127.0.0.1:{hangs_up[0]}"
    assert client.request("POST", url, body=b"x", proxy=took_it).why.reason == "unsafe"
    assert flaky.seen(url) == []


@takes_files(ADAPTERS)
def test_a_file_is_replayed_from_where_it_started(flaky, client, tmp_path):
    url = flaky.script(503, "hang_up", 200)
    (tmp_path / "body").write_bytes(b"...payload")
    with (tmp_path / "body").open("rb") as file:
        file.seek(3)
        # httpx would announce the length of the whole file.
        assert client.request("PUT", url, {"Content-Length": "7"}, file).status == 200
    assert [it["body"] for it in flaky.seen(url)] == ["payload"] * 3


@every_client
def test_an_iterator_is_sent_once(flaky, client):
    url = flaky.script(503, 200)
    answer = client.request("PUT", url, body=chunks(client))
    assert (answer.status, answer.why.reason) == (503, "unsafe")
    assert client.request("PUT", url, body=chunks(client)).status == 200
    assert [it["body"] for it in flaky.seen(url)] == ["one two"] * 2


@every_adapter
def test_an_iterator_that_was_never_read_is_offered_again(flaky, client):
    assert client.request("POST", flaky.closed_url, body=chunks(client)).why.attempts == 4


@takes_files(DECORATED)
def test_a_decorator_never_sends_a_spent_file(flaky, client):
    url = flaky.script("hang_up", 200)
    answer = client.request("PUT", url, {"Content-Length": "7"}, io.BytesIO(b"payload"))
    assert answer.why.reason == "unsafe"
    assert len(flaky.seen(url)) == 1


@every_decorated
@pytest.mark.parametrize("second_hop", ["closed", 429])
def test_a_decorator_never_repeats_a_post_that_was_redirected(flaky, client, second_hop):
    location = flaky.closed_url if second_hop == "closed" else flaky.script(second_hop)
    url = flaky.script({"status": 303, "headers": {"location": location}})
    assert client.request("POST", url, body=b"x").why.reason == "unsafe"
    assert len(flaky.seen(url)) == 1


@every_decorated
def test_on_and_fallback_never_override_unsafe(flaky, client):
    url = flaky.script("hang_up", 200)
    answer = client.request("POST", url, body=b"x", on=Exception, fallback=pytest.fail)
    assert answer.why == ("unsafe", "connection", 1)


@every_decorated
def test_a_decorator_trusts_a_key_in_the_header_that_the_policy_names(flaky, client):
    url, key = flaky.script(500, "hang_up", 200), {"Idempotency-Key": "order-17"}
    assert (
        client.request("POST", url, key, b"x", idempotency_header="Idempotency-Key").status == 200
    )


@every_client
def test_one_request_can_be_marked_idempotent(flaky, client):
    with doggedly.idempotent():
        assert client.request("POST", flaky.script(500, 200), body=b"x").status == 200
    with doggedly.idempotent(False):
        assert client.request("GET", flaky.script(500, 200)).why.reason == "unsafe"


@every_adapter
def test_the_last_status_and_body_reach_the_caller(flaky, client):
    url = flaky.script({"status": 429, "body": "slow down", "gzip": True})
    answer = client.request("GET", url, attempts=2)
    assert (answer.status, answer.body) == (429, b"slow down")


@every_adapter
def test_a_response_outlives_the_try_that_the_deadline_cut(flaky, client, limit):
    answer = client.request(
        "GET", flaky.script({"status": 503, "body": "busy"}, "silence"), deadline=limit
    )
    assert (answer.status, answer.body, answer.why) == (503, b"busy", ("deadline", "server", 2))


@every_adapter
def test_retry_after_holds_though_the_body_was_cut(flaky, client):
    url = flaky.script({"status": 503, "headers": {"retry-after": "40"}, "fault": "cut"}, 200)
    with doggedly.testing.no_wait() as waits:
        assert client.request("GET", url).status == 200
    assert waits[0] >= 40


@every_adapter
def test_the_callers_own_timeout_wins_over_the_policys(flaky, client, limit):
    answer = client.request(
        "GET", flaky.script("silence"), timeout=limit, read_timeout="1h", attempts=1
    )
    assert answer.why.kind == "read_timeout"


@every_adapter
def test_an_outer_deadline_binds_an_adapter(flaky, client, limit):
    request = doggedly.retry(client.request, deadline=limit)
    assert request("GET", flaky.script("silence")).why == ("deadline", "read_timeout", 1)


@every_adapter
@pytest.mark.parametrize("reply", [503, "hang_up"])
def test_a_decorator_around_an_adapter_adds_no_request(flaky, client, reply):
    url = flaky.script(reply)

    @doggedly.retry(wait=0)
    def fetch():
        outcome = client.request("GET", url, attempts=3).outcome
        if isinstance(outcome, Exception):
            raise outcome
        outcome.raise_for_status()

    with pytest.raises(Exception) as caught:
        fetch()
    assert doggedly.why(caught.value).attempts == len(flaky.seen(url)) == 3


@every_adapter
def test_an_upstream_that_is_passed_can_refuse(flaky, client):
    upstream, url = doggedly.Upstream("api"), flaky.script(200)
    upstream.open()
    assert isinstance(client.request("GET", url, upstream=upstream).outcome, doggedly.CircuitOpen)
    assert flaky.seen(url) == []


@every_adapter
def test_a_spent_adapter_does_not_hide_a_post_that_was_redirected(flaky, client):
    url = flaky.script({"status": 303, "headers": {"location": flaky.closed_url}})

    @doggedly.retry(fallback=pytest.fail)
    def pay():
        raise client.request("POST", url, body=b"x").outcome

    with pytest.raises(Exception) as caught:
        pay()
    assert (doggedly.why(caught.value).reason, len(flaky.seen(url))) == ("unsafe", 1)
