"""Any callable is either really retried or refused loudly, and keeps its name and signature."""

import asyncio
import contextlib
import functools
import inspect
import pickle
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from support import ROOT, Script, python

import doggedly
from doggedly import retry

quickly = retry(wait=0)


@retry
def price(sku: str, *, currency: str = "EUR") -> float:
    """The price."""
    return sku, currency


def test_the_function_keeps_its_face():
    assert (price.__name__, price.__doc__, price.__module__) == ("price", "The price.", __name__)
    assert str(inspect.signature(price)) == "(sku: str, *, currency: str = 'EUR') -> float"
    assert inspect.isfunction(price)
    assert pickle.loads(pickle.dumps(price)) is price
    assert price("A1", currency="USD") == ("A1", "USD")
    assert inspect.iscoroutinefunction(retry(Script().later))


def test_methods_bind():
    work = Script(*[ConnectionError, "ok"] * 5)

    class Api:
        @quickly
        def plain(self):
            return self, work()

        @quickly
        @classmethod
        def outside(cls):
            return cls, work()

        @classmethod
        @quickly
        def inside(cls):
            return cls, work()

        @quickly
        @staticmethod
        def static():
            return work()

        @property
        @quickly
        def attribute(self):
            return work()

    api = Api()
    assert api.plain() == (api, "ok")
    assert api.outside() == Api.inside() == (Api, "ok")
    assert api.static() == api.attribute == "ok"


class AsyncObject(Script):
    async def __call__(self):
        return super().__call__()


def behind_a_plain_wrapper(*outcomes):
    work = Script(*outcomes)
    return functools.wraps(work.later)(lambda: work.later())


@pytest.mark.parametrize(
    "make",
    [
        AsyncObject,
        behind_a_plain_wrapper,
        lambda *outcomes: functools.partial(Script(*outcomes).later),
        lambda *outcomes: mock.AsyncMock(side_effect=outcomes),
    ],
)
@pytest.mark.parametrize("options", [{}, {"deadline": 600}])
def test_whatever_gives_a_coroutine_is_really_retried(make, options):
    assert asyncio.run(retry(make(ConnectionError, "ok"), wait=0, **options)()) == "ok"
    with pytest.raises(ConnectionError):
        asyncio.run(retry(make(*[ConnectionError] * 2, "ok"), attempts=2, wait=0, **options)())


def test_mocks_and_builtins_are_retried():
    assert quickly(mock.Mock(side_effect=[ConnectionError, "ok"]))() == "ok"
    assert quickly(len)("abc") == 3


def numbers():
    yield 1


async def async_numbers():
    yield 1


@pytest.mark.parametrize(
    "generator",
    [
        numbers,
        async_numbers,
        functools.partial(numbers),
        contextlib.contextmanager(numbers),
        contextlib.asynccontextmanager(async_numbers),
        functools.wraps(numbers)(lambda: numbers()),
    ],
)
def test_a_generator_is_refused(generator):
    with pytest.raises(TypeError, match="generator cannot be retried"):
        retry(generator)()


async def asynchronous(argument): ...


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"attempts": 0}, ValueError, "attempts"),
        ({"attempts": 2.5}, ValueError, "attempts"),
        ({"attempts": True}, ValueError, "attempts"),
        ({"wait": -1}, ValueError, "wait"),
        ({"wait": float("nan")}, ValueError, "wait"),
        ({"wait": lambda: 1}, TypeError, "wait"),
        ({"wait": 60, "max_wait": 30}, ValueError, "max_wait"),
        ({"deadline": "soon"}, ValueError, "deadline"),
        ({"jitter": "lots"}, ValueError, "jitter"),
        ({"statuses": [503, 1000]}, ValueError, "statuses"),
        ({"idempotent": "perhaps"}, ValueError, "idempotent"),
        ({"idempotency_header": True}, TypeError, "idempotency_header"),
        ({"kind": "conflict"}, TypeError, "kind"),
        ({"kind": {"slow": {"attempts": 2}}}, ValueError, "slow"),
        ({"max_retries": 3}, TypeError, "attempts=4"),
        ({"stop": object()}, TypeError, "attempts or deadline"),
        ({"timeout": 5}, TypeError, "attempt_timeout"),
        ({"atempts": 3}, TypeError, "did you mean attempts"),
        ({"on": 503}, TypeError, "statuses"),
        ({"on": ()}, TypeError, "on:"),
        ({"on": ValueError("an instance")}, TypeError, "on:"),
        ({"on": KeyboardInterrupt}, TypeError, "never retried"),
        ({"on": (OSError, asyncio.CancelledError)}, TypeError, "never retried"),
        ({"on": asynchronous}, TypeError, "on:"),
        ({"until": True}, TypeError, "until"),
        ({"fallback": "cached"}, TypeError, "fallback"),
        ({"fallback": asynchronous}, TypeError, "fallback"),
        ({"on_retry": asynchronous}, TypeError, "on_retry"),
        ({"upstream": "billing"}, TypeError, "upstream"),
        ({"hedge": "p95"}, TypeError, "hedge"),
        ({"hedge": "p5"}, ValueError, "hedge"),
        ({"hedge": 1, "idempotent": False}, ValueError, "hedge"),
    ],
    ids=str,
)
def test_a_bad_argument_is_refused_where_the_decorator_is_applied(options, error, words):
    with pytest.raises(error, match=words):
        retry(**options)(Script())


@pytest.mark.parametrize(
    ("argument", "advice"),
    [
        (ValueError, "on=ValueError"),
        (3, "attempts=3"),
        ("x", "function or a Policy"),
        (Script, "method"),
    ],
)
def test_a_positional_slip_is_answered_with_advice(argument, advice):
    with pytest.raises(TypeError, match=advice):
        retry(argument)


def test_signatures_survive_a_strict_type_check():
    sample = Path(__file__).with_name("typed.py")
    command = [sys.executable, "-m", "mypy", sample]
    checked = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout


def test_importing_and_classifying_load_no_other_library():
    finished = python("""
        import sys
        before = set(sys.modules)
        import doggedly
        doggedly.retry(lambda: 1)()
        doggedly.is_transient(OSError())
        print(*{name.partition(".")[0] for name in set(sys.modules) - before})
    """)
    loaded = set(finished.stdout.split())
    assert loaded - sys.stdlib_module_names == {"doggedly"}
    assert not loaded & {"asyncio", "inspect", "logging", "sqlite3", "ssl", "typing"}
    assert doggedly.__version__
