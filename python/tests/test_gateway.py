"""`doggedly serve` with clients that others wrote: gRPC, WebSocket and requests."""

import contextlib
import subprocess
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import grpc
import pytest
import requests
import websockets.sync.client
import websockets.sync.server

import doggedly
import doggedly.requests


@contextlib.contextmanager
def gateway(port, *flags):
    command = [
        "doggedly",
        "serve",
        "--listen=0",
        f"--upstream=http://127.0.0.1:{port}",
        "--wait=1ms",
    ]
    with subprocess.Popen([*command, *flags], stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process.stderr.readline().split("http://")[1].strip()
        finally:
            process.kill()


@pytest.fixture
def shop():
    """A channel to a gRPC server whose `Order` fails with the codes that a test lists."""
    codes, seen = [], []

    def order(request, context):
        seen.append(request)
        context.set_trailing_metadata([("receipt", "17")])
        if codes:
            context.abort(codes.pop(0), "not now")
        return request.upper()

    handlers = {
        "Order": grpc.unary_unary_rpc_method_handler(order),
        "Chat": grpc.stream_stream_rpc_method_handler(lambda lines, _: map(bytes.upper, lines)),
    }
    server = grpc.server(
        ThreadPoolExecutor(2), [grpc.method_handlers_generic_handler("Shop", handlers)]
    )
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    direct = [("grpc.enable_http_proxy", 0)]
    with gateway(port) as address, grpc.insecure_channel(address, direct) as channel:
        yield channel, codes, seen
    server.stop(None)


def test_grpc_is_resent_after_a_refusal_and_keeps_its_trailers(shop):
    channel, codes, seen = shop
    codes.append(grpc.StatusCode.RESOURCE_EXHAUSTED)
    reply, call = channel.unary_unary("/Shop/Order").with_call(b"tea")
    assert (reply, len(seen)) == (b"TEA", 2)
    assert dict(call.trailing_metadata())["receipt"] == "17"


def test_grpc_that_may_have_been_applied_is_resent_only_if_marked(shop):
    channel, codes, seen = shop
    order = channel.unary_unary("/Shop/Order")
    codes += [grpc.StatusCode.UNAVAILABLE] * 2
    with pytest.raises(grpc.RpcError) as raised:
        order(b"tea")
    assert (raised.value.code(), raised.value.details()) == (grpc.StatusCode.UNAVAILABLE, "not now")
    assert len(seen) == 1
    assert order(b"tea", metadata=[("doggedly-idempotent", "true")]) == b"TEA"


def test_a_grpc_stream_runs_both_ways_at_once(shop):
    lines = SimpleQueue()
    replies = shop[0].stream_stream("/Shop/Chat")(iter(lines.get, None))
    for line in (b"a", b"b"):
        lines.put(line)
        assert next(replies) == line.upper()
    lines.put(None)
    assert list(replies) == []


def test_a_websocket_is_retried_until_it_opens_and_then_left_alone():
    refusals = [503]

    def refuse(connection, request):
        return connection.respond(refusals.pop(), "") if refusals else None

    def shout(socket):
        for message in socket:
            socket.send(message.upper())

    with (
        ThreadPoolExecutor(1) as thread,
        websockets.sync.server.serve(shout, "127.0.0.1", 0, process_request=refuse) as server,
    ):
        thread.submit(server.serve_forever)
        with (
            gateway(server.socket.getsockname()[1]) as address,
            websockets.sync.client.connect(f"ws://{address}/", proxy=None) as socket,
        ):
            socket.send("tea")
            assert socket.recv() == "TEA"
            assert socket.response.headers["Doggedly-Attempts"] == "2"


@pytest.mark.parametrize("client", [requests.Session, doggedly.requests.Session])
def test_a_job_goes_on_where_the_gateway_gives_up_and_a_call_does_not(flaky, tmp_path, client):
    refusal = {"status": 503, "headers": {"retry-after": "0"}}
    call, job = flaky.script(refusal, 200), flaky.script(refusal, 200)
    with gateway(flaky.url.rpartition(":")[2], "--attempts=1") as address, client() as session:

        def post(url):
            session.post(url.replace(flaky.url, f"http://{address}")).raise_for_status()

        with pytest.raises(requests.HTTPError):
            doggedly.retry(wait=0)(post)(call)
        doggedly.map(post, [job], state=tmp_path / "map.db", wait=0)
    assert [len(flaky.seen(url)) for url in (call, job)] == [1, 2]


def test_so_does_a_brokers_task(flaky):
    url = flaky.script(503)
    with gateway(flaky.url.rpartition(":")[2]) as address:
        response = requests.get(url.replace(flaky.url, f"http://{address}"))
    assert response.headers["x-should-retry"] == "false"
    assert doggedly.Policy().judge(requests.HTTPError(response=response), attempt=1).retry


def test_and_a_job_that_goes_past_the_response_under_install(flaky, tmp_path):
    url = flaky.script(503, 503, 200)
    with gateway(flaky.url.rpartition(":")[2], "--attempts=2") as address, doggedly.install():
        queue = doggedly.Queue(tmp_path / "jobs.db", wait=0)
        queue.put(url.replace(flaky.url, f"http://{address}"))
        queue.work(lambda url: requests.get(url).status_code)
    assert len(flaky.seen(url)) == 3
