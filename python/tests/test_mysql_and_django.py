"""mysqlclient, MySQL Connector and Django's ORM, on real servers."""

import asyncio
import contextlib
import subprocess
import sys
from urllib.parse import urlsplit

import django
import django.conf
import mysql.connector
import mysql.connector.aio
import MySQLdb
import pytest
from asgiref.sync import sync_to_async
from django.db import connections, models, transaction
from relay import Relay, retried, stop, then_fail
from support import Script, free_port
from test_databases import CREDIT, DEBIT, balances, mariadb, rival  # noqa: F401

import doggedly

# ruff: noqa: F811

DRIVERS = {
    "mysqlclient": MySQLdb.connect,
    "connector": mysql.connector.connect,
    "connector_in_python": lambda **where: mysql.connector.connect(use_pure=True, **where),
}


@pytest.fixture
def relay(mariadb):
    with Relay(mariadb["port"]) as relay:
        yield relay


@pytest.fixture(params=DRIVERS)
def transact(request, mariadb, relay, rival):
    """Runs SQL, or a method's name, on a new connection through the relay."""

    def transact(*steps, port=relay.port, autocommit=False, **cursor):
        where = mariadb | {"port": port, "autocommit": autocommit}
        with contextlib.closing(DRIVERS[request.param](**where)) as connection:
            for step in steps:
                if step.islower():
                    getattr(connection, step)()
                else:
                    (run := connection.cursor(**cursor)).execute(step)
                    run.description and run.fetchall()

    return transact


def test_a_lock_timeout_is_retried_once_its_transaction_is_over(transact, rival):
    assert stop(transact, DEBIT, CREDIT, "commit") == ("attempts", "conflict", 4)
    assert stop(transact, "BEGIN", DEBIT, CREDIT, autocommit=True) == ("attempts", "conflict", 4)
    assert balances(rival) == [0, 0]


def test_but_not_after_a_write_that_committed_by_itself(transact, rival):
    assert stop(transact, "BEGIN", "COMMIT", DEBIT, CREDIT, autocommit=True)[0] == "unsafe"
    assert balances(rival) == [-10, 0]


@pytest.mark.parametrize(
    ("lost", "autocommit", "end", "balance"),
    [
        (b"SELECT n", True, "attempts", 0),
        (b"UPDATE", False, "attempts", 0),
        (b"UPDATE", True, "unsafe", -10),
        (b"COMMIT", False, "unsafe", -10),
    ],
)
def test_a_lost_answer(transact, relay, rival, lost, autocommit, end, balance):
    def transfer():
        transact("SELECT n FROM a", DEBIT, "COMMIT", autocommit=autocommit)

    relay.lose_answer_to(lost, times=9)
    with doggedly.testing.no_wait(), pytest.raises(Exception) as caught:
        doggedly.retry(transfer, attempts=1)()
    assert doggedly.why(caught.value)[:2] == (end, "connection")
    assert balances(rival)[0] == balance


def test_a_commit_stops_a_retry_and_a_rollback_does_not(transact):
    assert then_fail(transact, DEBIT, "commit") == "unsafe"
    assert then_fail(transact, DEBIT, "rollback", "commit") == "attempts"
    assert then_fail(transact, "UPDATE a SET n = n WHERE id = 1", "commit") == "attempts"


def test_mistakes_and_refused_connections(transact):
    assert stop(transact, "SELEKT") == ("permanent", "other", 1)
    assert stop(transact, port=free_port()) == ("attempts", "connection", 4)


def test_connectors_prepared_statements(mariadb, rival):
    def credit(end):
        with mysql.connector.connect(**mariadb) as connection:
            connection.cursor(prepared=True).execute("UPDATE a SET n = n + ? WHERE id = 1", [1])
            getattr(connection, end)()

    assert (then_fail(credit, "commit"), then_fail(credit, "rollback")) == ("unsafe", "attempts")


def test_connector_for_asyncio(mariadb, rival):
    async def transfer(*steps):
        async with await mysql.connector.aio.connect(**mariadb, ssl_disabled=True) as connection:
            for step in steps:
                await (await connection.cursor()).execute(step)
            await connection.commit()

    assert stop(lambda: asyncio.run(transfer(DEBIT, CREDIT))) == ("attempts", "conflict", 4)
    assert then_fail(lambda: asyncio.run(transfer(DEBIT))) == "unsafe"


def test_connector_in_c():
    """Its wheel needs its own OpenSSL, so on some systems it loads only if it comes first."""
    code = "import _mysql_connector, sys, pytest; sys.exit(pytest.main(sys.argv[1:]))"
    chosen = "connector and not in_c and not in_python and not asyncio"
    command = [sys.executable, "-c", code, "-q", "-p", "no:cacheprovider", __file__, "-k", chosen]
    assert subprocess.run(command).returncode == 0


# Django


@pytest.fixture(scope="module")
def account(postgres, mariadb):
    """A model, in both databases, each behind a relay."""
    with Relay(urlsplit(postgres).port) as to_postgres, Relay(mariadb["port"]) as to_mariadb:
        databases = {
            "default": ("postgresql", "postgres", "postgres", to_postgres.port),
            "mariadb": ("mysql", "root", "shop", to_mariadb.port),
        }
        django.conf.settings.configure(
            DATABASES={
                alias: {"ENGINE": f"django.db.backends.{engine}", "HOST": "127.0.0.1"}
                | {"USER": user, "NAME": name, "PORT": port}
                for alias, (engine, user, name, port) in databases.items()
            }
        )
        django.setup()

        class Account(models.Model):
            n = models.IntegerField(default=0)

            class Meta:
                app_label = f"shop{to_postgres.port}"

        for alias in databases:
            with connections[alias].schema_editor() as editor:
                editor.create_model(Account)
        Account.relays = {"default": to_postgres, "mariadb": to_mariadb}
        yield Account
        connections.close_all()


@pytest.fixture(params=["default", "mariadb"])
def accounts(request, account):
    connections[request.param].close()
    accounts = account.objects.using(request.param)
    accounts.delete()
    accounts.create()
    return accounts


def lose(accounts, marker):
    accounts.model.relays[accounts.db].lose_answer_to(marker)


def add(accounts):
    accounts.update(n=models.F("n") + 1)


def test_a_broken_connection_is_replaced(accounts):
    lose(accounts, b"COUNT")
    assert retried(accounts.count) == 1


def test_also_in_the_thread_that_serves_a_coroutine(accounts):
    async def count():
        lose(accounts, b"COUNT")
        try:
            return await doggedly.retry(accounts.acount, wait=0)()
        finally:
            await sync_to_async(connections.close_all)()

    assert asyncio.run(count()) == 1


def test_and_if_it_broke_before_the_call(accounts):
    lose(accounts, b"COUNT")
    with pytest.raises(django.db.OperationalError):
        accounts.count()
    assert retried(accounts.count) == 1


def test_an_atomic_block_is_repeated_unless_it_may_have_committed(accounts):
    atomically = transaction.atomic(accounts.db)(add)
    lose(accounts, b"UPDATE")
    retried(atomically, accounts)
    assert accounts.get().n == 1
    lose(accounts, b"COMMIT")
    assert stop(atomically, accounts) == ("unsafe", "connection", 1)
    assert accounts.get().n == 2


def test_an_object_from_before_the_call_is_not_changed_twice(accounts):
    @transaction.atomic(accounts.db)
    def withdraw(account, is_read_again):
        if is_read_again:
            account.refresh_from_db()
        account.n -= 10
        account.save()

    lose(accounts, b"UPDATE")
    assert stop(withdraw, accounts.get(), False).reason == "unsafe"
    assert accounts.get().n == 0
    lose(accounts, b"UPDATE")
    retried(withdraw, account := accounts.get(), True)
    retried(withdraw, account, False)
    assert accounts.get().n == -20


def test_one_that_is_set_to_the_same_values_again_is_saved(accounts):
    account, then = accounts.get(), Script(ConnectionResetError, None)

    @transaction.atomic(accounts.db)
    def count():
        for account.n in (1, 2):
            account.save()
        then()

    retried(count)
    assert (accounts.get().n, then.calls) == (2, 2)


def test_a_write_outside_one_is_not(accounts):
    lose(accounts, b"UPDATE")
    assert stop(add, accounts) == ("unsafe", "connection", 1)
    assert accounts.get().n == 1


def test_a_call_inside_a_doomed_block_leaves_the_retry_to_the_one_around_it(accounts):
    @transaction.atomic(accounts.db)
    def whole():
        retried(add, accounts)

    lose(accounts, b"UPDATE")
    retried(whole)
    assert accounts.get().n == 1
