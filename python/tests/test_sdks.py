"""The SDKs that speak HTTP, with dummy credentials and a loopback endpoint."""

import asyncio
import io
import json
import subprocess
import uuid
from contextlib import suppress
from types import SimpleNamespace

import aiohttp.web
import anthropic
import azure.core
import azure.core.pipeline.policies
import azure.core.rest
import boto3
import botocore.config
import elasticsearch.helpers
import github
import google.auth.credentials
import google.genai
import openai
import pytest
import requests
import slack_sdk.web.async_client
import stripe
import werkzeug.datastructures
from django.core.files.uploadedfile import SimpleUploadedFile
from google.api_core import exceptions
from google.auth.transport.requests import AuthorizedSession
from relay import Relay, retried, stop, then_fail
from support import ROOT, Script, python

import doggedly


@pytest.fixture(autouse=True)
def no_settings_from_the_machine(monkeypatch, tmp_path):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "none"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "none"))
    monkeypatch.setattr(stripe, "enable_telemetry", False)


class Service:
    """A base URL, under which one path gives these replies."""

    def __init__(self, flaky, path, *replies):
        self._flaky, base = flaky, f"/{uuid.uuid4().hex}"
        self.url, self._path = flaky.url + base, base + path
        faults = ({"fault": it} if isinstance(it, str) else it for it in replies)
        flaky.control("script", {self._path: list(faults)})

    @property
    def requests(self):
        return len(self._flaky.seen(self._flaky.url + self._path))


def reply(status, body=None, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return {"status": status, "body": json.dumps(body or {}), "headers": headers}


# AWS

SESSION = boto3.Session("test-key", "test-secret", region_name="us-east-1")


def aws(service, url, attempts=1):
    retries = {"total_max_attempts": attempts}
    config = botocore.config.Config(retries=retries, defaults_mode="legacy")
    return SESSION.client(service, endpoint_url=url, config=config)


@pytest.fixture(scope="module")
def s3_port():
    pipe = subprocess.PIPE
    with subprocess.Popen([ROOT / "scripts/s3"], stdin=pipe, stdout=pipe, text=True) as server:
        yield int(server.stdout.readline().rpartition(":")[2])


def test_objects_are_put_and_got_again(s3_port, tmp_path):
    with Relay(s3_port) as relay:
        s3 = aws("s3", f"http://127.0.0.1:{relay.port}")
        relay.lose_answer_to(b"PUT /bucket/a")
        retried(s3.put_object, Bucket="bucket", Key="a", Body=b"bytes")
        relay.lose_answer_to(b"GET /bucket/a")
        assert retried(s3.get_object, Bucket="bucket", Key="a")["Body"].read() == b"bytes"
        assert stop(s3.get_object, Bucket="bucket", Key="no") == ("permanent", "bad_request", 1)

        (file := tmp_path / "file").write_bytes(data := b"x" * (9 << 20))
        relay.lose_answer_to(b"partNumber=2")
        retried(s3.upload_file, file, "bucket", "large")
        assert s3.get_object(Bucket="bucket", Key="large")["Body"].read() == data


def test_a_file_that_has_been_read_is_not_put_again(flaky):
    s3 = aws("s3", (service := Service(flaky, "/bucket/a", reply(500))).url)
    assert stop(s3.put_object, Bucket="bucket", Key="a", Body=io.BytesIO(b"x"))[0] == "unsafe"
    assert stop(s3.upload_fileobj, io.BytesIO(b"x"), "bucket", "a")[:2] == ("unsafe", "server")
    assert service.requests == 2
    assert stop(lambda: s3.upload_fileobj(io.BytesIO(b"x"), "bucket", "a")).reason == "attempts"


def test_a_write_that_install_keeps_botocore_from_repeating_says_so(flaky):
    sqs = aws("sqs", (service := Service(flaky, "/", reply(500))).url + "/", attempts=3)
    with doggedly.install(), pytest.raises(sqs.exceptions.ClientError) as caught:
        sqs.send_message(QueueUrl="q", MessageBody="hi")
    assert (doggedly.why(caught.value).reason, service.requests) == ("unsafe", 1)


def test_a_cut_download_and_a_failed_upload_of_a_file_are_repeated(flaky, tmp_path):
    s3 = aws("s3", Service(flaky, "/bucket/a", "cut", {"body": "whole"}).url)
    assert retried(lambda: s3.get_object(Bucket="bucket", Key="a")["Body"].read()) == b"whole"
    (file := tmp_path / "file").write_text("text")
    s3 = aws("s3", Service(flaky, "/bucket/a", reply(503)).url)
    assert stop(s3.upload_file, file, "bucket", "a") == ("attempts", "server", 4)


@pytest.mark.parametrize(
    ("operation", "answer", "end"),
    [
        ("send_message", reply(500), ("unsafe", "server", 1)),
        ("send_message", "hang_up", ("unsafe", "connection", 1)),
        ("send_message", reply(400, {"__type": "RequestThrottled"}), ("attempts", "throttled", 4)),
        ("send_message", reply(403, {"__type": "AccessDenied"}), ("permanent", "auth", 1)),
        ("receive_message", reply(500), ("attempts", "server", 4)),
    ],
)
def test_sqs(flaky, operation, answer, end):
    service = Service(flaky, "/", answer)
    body = {"MessageBody": "hi"} if operation == "send_message" else {}
    assert stop(getattr(aws("sqs", service.url + "/"), operation), QueueUrl="q", **body) == end
    assert service.requests == end[2]


@pytest.mark.parametrize(
    ("reason", "end"),
    [("TransactionConflict", "attempts"), ("ConditionalCheckFailed", "permanent")],
)
def test_a_cancelled_transaction_of_dynamodb(flaky, reason, end):
    reasons = [{"Code": "None"}, {"Code": reason}]
    answer = reply(400, {"__type": "TransactionCanceledException", "CancellationReasons": reasons})
    client = aws("dynamodb", Service(flaky, "/", answer).url + "/")
    items = [{"Put": {"TableName": "table", "Item": {}}}]
    assert stop(client.transact_write_items, TransactItems=items)[0] == end


def test_botocore_tells_an_untrusted_certificate_from_a_refused_connection(flaky, tls_flaky):
    assert stop(aws("s3", tls_flaky.url).list_buckets) == ("permanent", "tls", 1)
    send = aws("sqs", flaky.closed_url).send_message
    assert stop(send, QueueUrl="q", MessageBody="hi") == ("attempts", "connection", 4)


# Azure, Google and Stripe


def with_azure(method, url):
    with azure.core.PipelineClient(url, policies=[]) as client:
        client.send_request(azure.core.rest.HttpRequest(method, url)).raise_for_status()


def with_azure_aio(method, url):
    async def send():
        async with azure.core.AsyncPipelineClient(url, policies=[]) as client:
            response = await client.send_request(azure.core.rest.HttpRequest(method, url))
            response.raise_for_status()

    asyncio.run(send())


def with_google(method, url):
    with AuthorizedSession(google.auth.credentials.AnonymousCredentials()) as session:
        if not (response := session.request(method, url)).ok:
            raise exceptions.from_http_response(response)


def stripe_at(url):
    addresses = {"api": url.rstrip("/")}
    return stripe.StripeClient("sk_test_x", base_addresses=addresses, max_network_retries=0)


def with_stripe(method, url, **options):
    client = stripe_at(url)
    client.raw_request(method.lower(), "/", **options)


def with_stripe_aio(method, url):
    client = stripe_at(url)
    asyncio.run(client.raw_request_async(method.lower(), "/"))


ERROR = {"error": {"message": "no"}}
every_sdk = pytest.mark.parametrize(
    "send", [with_azure, with_azure_aio, with_google, with_stripe, with_stripe_aio]
)


@every_sdk
@pytest.mark.parametrize(
    ("method", "answer", "end"),
    [
        ("GET", reply(503, ERROR), ("attempts", "server", 4)),
        ("GET", {"status": 502, "body": "<html>"}, ("attempts", "server", 4)),
        ("GET", "cut", ("attempts", "connection", 4)),
        ("GET", reply(404, ERROR), ("permanent", "bad_request", 1)),
        ("POST", reply(500, ERROR), ("unsafe", "server", 1)),
        ("POST", "hang_up", ("unsafe", "connection", 1)),
        ("POST", reply(429, ERROR), ("attempts", "throttled", 4)),
        ("POST", reply(429, ERROR, retry_after="9999"), ("retry_after_too_long", "throttled", 1)),
    ],
)
def test_responses(flaky, send, method, answer, end):
    service = Service(flaky, "/", answer)
    assert stop(send, method, service.url + "/") == end
    assert service.requests == end[2]


@every_sdk
def test_failures_to_connect(flaky, tls_flaky, send):
    assert stop(send, "POST", flaky.closed_url) == ("attempts", "connection", 4)
    assert stop(send, "GET", tls_flaky.url) == ("permanent", "tls", 1)


def test_what_the_method_does_not_show(flaky):
    for verb, reason in [("runQuery", "attempts"), ("batchGet", "attempts"), ("commit", "unsafe")]:
        url = Service(flaky, f"/documents:{verb}", reply(500, ERROR)).url
        assert stop(with_google, "POST", f"{url}/documents:{verb}")[0] == reason
    assert stop(with_azure, "PUT", flaky.script(500) + "?comp=appendblock")[0] == "unsafe"
    busy = flaky.script(reply(503, x_ms_error_code="ServerBusy"))
    assert stop(with_azure, "POST", busy) == ("attempts", "throttled", 4)


def test_stripe_is_asked_again_only_under_the_callers_own_key(flaky):
    service = Service(flaky, "/", "hang_up", reply(200))
    retried(with_stripe, "POST", service.url, idempotency_key="order-17", amount=5)
    assert service.requests == 2
    assert then_fail(with_stripe, "POST", service.url, amount=5) == "unsafe"

    service = Service(flaky, "/", "hang_up", reply(200))
    made_anew = stop(lambda: with_stripe("POST", service.url, idempotency_key=str(uuid.uuid4())))
    assert (made_anew.reason, service.requests) == ("unsafe", 1)


def test_stripes_own_word(flaky):
    declined = reply(402, {"error": {"type": "card_error", "code": "card_declined"}})
    assert stop(with_stripe, "POST", Service(flaky, "/", declined).url)[0] == "permanent"
    final = reply(500, ERROR, stripe_should_retry="false")
    assert stop(with_stripe, "GET", Service(flaky, "/", final).url)[0] == "permanent"


# Errors inside streams

ASK = {"model": "model", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 1}
SDKS = {
    "openai": (openai.OpenAI, openai.AsyncOpenAI, lambda it: it.chat.completions),
    "anthropic": (anthropic.Anthropic, anthropic.AsyncAnthropic, lambda it: it.messages),
}


@pytest.fixture(params=[(sdk, is_async) for sdk in SDKS for is_async in (False, True)], ids=str)
def streaming(request, flaky):
    """Gives the end of a call whose stream always ends in this error."""
    sdk, is_async = request.param
    blocking, asynchronous, resource = SDKS[sdk]

    async def later(options, more):
        async with asynchronous(**options) as client:
            return [it async for it in await resource(client).create(**ASK, **more, stream=True)]

    def now(options, more):
        with blocking(**options) as client:
            return list(resource(client).create(**ASK, **more, stream=True))

    def end(error, **more):
        event = json.dumps({"type": "error", "error": error})
        body = f'event: ping\ndata: {{"choices": []}}\n\nevent: error\ndata: {event}\n\n'
        path = "/chat/completions" if sdk == "openai" else "/v1/messages"
        answer = {"body": body, "headers": {"content-type": "text/event-stream"}}
        options = {"base_url": Service(flaky, path, answer).url, "api_key": "key", "max_retries": 0}
        return stop(lambda: asyncio.run(later(options, more)) if is_async else now(options, more))

    return end


@pytest.mark.parametrize(
    ("error", "end"),
    [
        ({"type": "overloaded_error"}, ("attempts", "server", 4)),
        ({"type": "tokens", "code": "rate_limit_exceeded"}, ("attempts", "throttled", 4)),
        ({"type": "invalid_request_error"}, ("permanent", "bad_request", 1)),
        ({"type": "insufficient_quota"}, ("permanent", "quota", 1)),
        ({"type": "permission_error"}, ("permanent", "auth", 1)),
    ],
)
def test_an_error_in_a_stream(streaming, error, end):
    assert streaming(error) == end


def test_a_stream_that_runs_tools_on_the_server_is_not_asked_for_again(streaming):
    assert streaming({"type": "rate_limit_error"}, tools=[{"type": "web_search"}])[0] == "unsafe"


def test_an_error_in_a_stream_of_gemini(flaky):
    event = json.dumps({"error": {"code": 503, "status": "UNAVAILABLE"}})
    answer = {"body": f"data: {event}\n\n", "headers": {"content-type": "text/event-stream"}}
    service = Service(flaky, "/v1beta/models/m:streamGenerateContent", answer)
    options = {"base_url": service.url, "api_version": "v1beta"}
    client = google.genai.Client(api_key="key", http_options=options)
    end = stop(lambda: list(client.models.generate_content_stream(model="m", contents="hi")))
    assert end == ("attempts", "server", 4)


# Libraries that we do not know

OK = reply(200, {"ok": True, "items": []}, x_elastic_product="Elasticsearch")


def with_slack(url, method="chat.postMessage"):
    return slack_sdk.WebClient("token", base_url=url + "/api/").api_call(method, json={"a": 1})


def with_async_slack(url):
    client = slack_sdk.web.async_client.AsyncWebClient("token", base_url=url + "/api/")
    return asyncio.run(client.api_call("chat.postMessage", json={"a": 1}))


def with_elasticsearch(url):
    return elasticsearch.Elasticsearch(url).index(index="i", document={"a": 1})


def in_bulk(url):
    client = elasticsearch.Elasticsearch(url, max_retries=0)
    return elasticsearch.helpers.bulk(client, [{"_index": "i", "a": 1}])


@pytest.mark.parametrize(
    ("send", "path"),
    [
        (with_slack, "/api/chat.postMessage"),
        (with_async_slack, "/api/chat.postMessage"),
        (with_elasticsearch, "/i/_doc"),
        (in_bulk, "/_bulk"),
    ],
)
def test_a_write_whose_answer_is_lost_is_repeated_by_nobody(flaky, send, path):
    service = Service(flaky, path, "hang_up", OK)
    assert (stop(send, service.url).reason, service.requests) == ("unsafe", 1)
    service = Service(flaky, path, "hang_up", OK)
    doggedly.retry(send, idempotent=True, wait=0)(service.url)
    assert service.requests == 2


def test_but_it_may_be_sent_again_under_a_key_or_after_a_success_or_a_refusal(flaky):
    def twice(url, **headers):
        return [requests.post(url, data="same", headers=headers).status_code for _ in range(2)]

    assert retried(twice, flaky.script(200)) == [200, 200]
    assert retried(twice, flaky.script(429, 200)) == [429, 200]
    assert retried(twice, flaky.script(500, 200), **{"Idempotency-Key": "7"}) == [500, 200]
    assert stop(twice, flaky.script(500, 200)).reason == "unsafe"


def test_reads_that_travel_by_post_are_repeated(flaky):
    service = Service(flaky, "/i/_search", OK)
    search = elasticsearch.Elasticsearch(service.url).search
    assert then_fail(search, index="i", size=1) == "attempts"
    flaky.control("script", {"/api/conversations.list": [OK], "/api/chat.delete": [OK]})
    assert then_fail(with_slack, flaky.url, "conversations.list") == "attempts"
    assert then_fail(with_slack, flaky.url, "chat.delete") == "unsafe"


def test_a_wait_that_the_error_leaves_out_is_kept_to(flaky):
    def fetch(url):
        if status := requests.get(url).status_code - 200:
            raise error_with(status=200 + status)

    with doggedly.testing.no_wait() as waits:
        doggedly.retry(fetch)(flaky.script(reply(503, retry_after="30"), 503, 200))
    assert waits[0] >= 30 > waits[1]


@pytest.mark.parametrize(
    "upload",
    [
        lambda: SimpleUploadedFile("a.txt", b"content"),
        lambda: werkzeug.datastructures.FileStorage(io.BytesIO(b"content")),
    ],
    ids=["django", "flask"],
)
def test_a_web_frameworks_upload_is_not_sent_again_empty(flaky, upload):
    url = flaky.script(503, 200)

    @doggedly.retry(wait=0)
    def store(file):
        requests.put(url, data=file.read()).raise_for_status()

    with pytest.raises(requests.HTTPError) as caught:
        store(upload())
    assert (doggedly.why(caught.value).reason, len(flaky.seen(url))) == ("unsafe", 1)


def test_nor_is_a_file_for_stripe(flaky):
    service, file = Service(flaky, "/v1/files", reply(429, ERROR), reply(200)), io.BytesIO(b"scan")
    client = stripe.StripeClient("key", base_addresses={"files": service.url})
    end = stop(lambda: client.v1.files.create({"purpose": "dispute_evidence", "file": file}))
    assert (end.reason, service.requests) == ("unsafe", 1)


def test_install_takes_the_place_of_a_subclass_of_retry(flaky):
    service = Service(flaky, "/repos/a/b", reply(502), reply(200, {"name": "b"}))
    with doggedly.install(wait=0):
        assert github.Github(base_url=service.url).get_repo("a/b").name == "b"
    assert service.requests == 2


@pytest.mark.parametrize(("options", "sent"), [({}, 1), ({"idempotent": True}, 2)])
def test_under_install_botocore_repeats_no_write_whose_answer_is_cut(flaky, options, sent):
    service = Service(flaky, "/", {"fault": "cut", "body": "{}" + " " * 500}, reply(200))
    with doggedly.install(**options), suppress(botocore.exceptions.BotoCoreError):
        aws("sqs", service.url + "/", attempts=2).send_message(QueueUrl="queue", MessageBody="hi")
    assert service.requests == sent


def error_with(base=Exception, **attributes):
    error = type("ApiError", (base,), {"__module__": "vendor"})()
    vars(error).update(attributes)
    return error


class Httplib2Response(dict):
    status = 429


WAIT = {"Retry-After": "20"}


@pytest.mark.parametrize(
    "error",
    [
        error_with(response=SimpleNamespace(status_code=429, headers=WAIT)),
        error_with(ValueError, response=SimpleNamespace(status=429, headers=WAIT.items())),
        error_with(resp=Httplib2Response(WAIT)),
        error_with(OSError, status=429, headers=WAIT),
        error_with(status_code=429, body={"retry_after": 20}),
    ],
)
def test_an_error_that_carries_a_response_is_judged_by_it(error):
    with doggedly.testing.no_wait() as waits:
        assert doggedly.retry(Script(error, "done"), jitter="none")() == "done"
    assert waits == [20]


@pytest.mark.parametrize(
    "error",
    [
        error_with(status_code=404),
        error_with(status="503", response=None),
        error_with(response={"status": 503}, code=503),
        error_with(response=SimpleNamespace(status_code=200)),
        type("Broken", (Exception,), {"response": property(lambda self: 1 / 0)})(),
        aiohttp.web.HTTPServiceUnavailable(),
    ],
    ids=lambda error: type(error).__name__,
)
def test_and_no_other_is_retried(error):
    assert stop(Script(error))[0] == "permanent"


def test_its_request_binds_it_to_the_resend_rule():
    response = SimpleNamespace(status_code=500, request=SimpleNamespace(method="POST"))
    assert stop(Script(error_with(response=response)))[0] == "unsafe"


def test_also_widens_the_classifier():
    work = Script(KeyError, ConnectionError, ValueError)
    for also in (KeyError, [KeyError], lambda error: isinstance(error, KeyError)):
        work.calls = 0
        with pytest.raises(ValueError):
            doggedly.retry(work, also=also, wait=0)()
        assert work.calls == 3
    with pytest.raises(TypeError, match=r"^also: "):
        doggedly.retry(also=503)


# Retries of their own


def own_botocore(url):
    aws("sqs", url + "/", 2).send_message(QueueUrl="q", MessageBody="hi")


def own_azure(url):
    policies = [azure.core.pipeline.policies.RetryPolicy(retry_total=1)]
    with azure.core.PipelineClient(url, policies=policies) as client:
        client.send_request(azure.core.rest.HttpRequest("POST", url + "/")).raise_for_status()


def own_model(sdk):
    def send(url):
        with sdk(base_url=url, api_key="key", max_retries=1) as client:
            client.post("/", cast_to=object, body={})

    return send


def own_model_later(url):
    async def send():
        async with openai.AsyncOpenAI(base_url=url, api_key="key", max_retries=1) as client:
            await client.post("/", cast_to=object, body={})

    asyncio.run(send())


@pytest.mark.parametrize(
    "send",
    [
        own_botocore,
        own_azure,
        own_model(openai.OpenAI),
        own_model(anthropic.Anthropic),
        own_model_later,
    ],
)
def test_an_sdks_own_retries_repeat_no_write(flaky, monkeypatch, send):
    def outcome(answer, around):
        service = Service(flaky, "/", answer)
        with pytest.raises(Exception) as raised:
            around(lambda: send(service.url))
        return service.requests, type(raised.value)

    def installed(work):
        with doggedly.install(attempts=1):
            work()

    def under(**options):
        return lambda work: doggedly.retry(work, **options)()

    monkeypatch.setattr("time.sleep", lambda seconds: None)
    for answer in (reply(500), "hang_up"):
        alone = outcome(answer, lambda work: work())
        assert outcome(answer, under()) == outcome(answer, installed) == (1, alone[1])
        assert outcome(answer, under(attempts=1, idempotent=True)) == alone
    assert outcome(reply(429, retry_after="0"), under(attempts=1))[0] == 2


def test_botocores_own_retries_go_on_under_its_idempotency_token(flaky):
    service = Service(flaky, "/", reply(500), reply(200))
    items = [{"Put": {"TableName": "table", "Item": {}}}]
    retried(aws("dynamodb", service.url + "/", 2).transact_write_items, TransactItems=items)
    assert service.requests == 2


def test_each_sdks_own_retries_are_named_once(flaky):
    code = """
        import contextlib, sys
        import anthropic, azure.core, azure.core.rest, boto3, botocore.config, openai, redis, stripe
        from azure.core.pipeline.policies import RetryPolicy
        from google.api_core import exceptions, retry
        import doggedly, time

        time.sleep = lambda seconds: None
        url = sys.argv[1]
        def unavailable():
            raise exceptions.ServiceUnavailable("not now")
        calls = [
            anthropic.Anthropic(base_url=url, api_key="key").models.list,
            lambda: azure.core.PipelineClient(url, policies=[RetryPolicy()]).send_request(
                azure.core.rest.HttpRequest("GET", url)),
            boto3.Session("key", "secret", region_name="us-east-1").client(
                "s3", endpoint_url=url).list_buckets,
            retry.Retry(initial=0.001, timeout=1)(unavailable),
            openai.OpenAI(base_url=url, api_key="key").models.list,
            redis.Redis("127.0.0.1", int(url.split(":")[2].strip("/"))).ping,
            stripe.StripeClient(
                "sk_test_x", base_addresses={"api": url}, max_network_retries=1).v1.customers.list,
        ]
        redis.retry.sleep, stripe.enable_telemetry = time.sleep, False
        for policy in (lambda call: call), doggedly.retry(attempts=1), doggedly.retry(attempts=2):
            print("next", file=sys.stderr)
            for call in calls:
                with contextlib.suppress(Exception):
                    policy(call)()
    """
    _, alone, once, twice = python(code, flaky.closed_url.rstrip("/")).stderr.split("next\n")
    assert "by itself" not in alone + once
    named = [line.split()[0] for line in twice.splitlines() if "by itself" in line]
    assert " ".join(named) == "anthropic azure-core botocore google-api-core openai redis-py stripe"


def test_no_library_is_imported():
    code = """
        import sys, doggedly
        doggedly.is_transient(RuntimeError())
        print([name for name in sys.modules if name.startswith("doggedly._libraries.")])
        import botocore.session
        print({"grpc", "redis", "pymongo", "django", "stripe", "google.auth"} & set(sys.modules))
    """
    assert python(code).stdout.split() == ["[]", "set()"]
