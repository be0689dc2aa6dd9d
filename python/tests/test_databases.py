"""Conflicts and lost connections, on real databases and through real drivers."""

import asyncio
import sqlite3
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import asyncpg
import psycopg
import psycopg2
import pymysql
import pytest
import sqlalchemy
from support import Script, free_port

import doggedly
from doggedly import retry, why

SERIALIZABLE = "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE"


# Each of these runs steps in one transaction: SQL, or functions to call in between.
def run(steps, execute):
    for step in steps:
        step() if callable(step) else execute(step)


def with_psycopg(url, *steps):
    with psycopg.connect(url) as connection:
        run(steps, connection.execute)


def with_psycopg2(url, *steps):
    with closing(psycopg2.connect(url)) as connection, connection, connection.cursor() as cursor:
        run(steps, cursor.execute)


def with_sqlalchemy(url, *steps):
    url = url.replace("postgres://", "postgresql+psycopg://")
    with sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool).begin() as connection:
        run(steps, connection.exec_driver_sql)


def with_asyncpg(url, *steps):
    async def transact():
        connection = await asyncpg.connect(url)
        try:
            async with connection.transaction():
                for step in steps:
                    step() if callable(step) else await connection.execute(step)
        finally:
            connection.terminate()

    asyncio.run(transact())


every_driver = pytest.mark.parametrize(
    "transact", [with_psycopg, with_psycopg2, with_sqlalchemy, with_asyncpg]
)


@pytest.fixture
def admin(postgres):
    with psycopg.connect(postgres, autocommit=True) as connection:
        yield connection


@pytest.fixture
def table(admin):
    name = f"accounts_{uuid.uuid4().hex}"
    admin.execute(f"CREATE TABLE {name} AS SELECT id, 0 AS n FROM generate_series(1, 2) AS id")
    yield name
    admin.execute(f"DROP TABLE {name}")


def once(action):
    pending = [action]
    return lambda: pending and pending.pop()()


def verdict(work, **options):
    with pytest.raises(Exception) as caught:
        retry(work, attempts=2, wait=0, **options)()
    return why(caught.value)


@every_driver
def test_a_deadlock_is_retried_to_success(postgres, admin, table, transact):
    both_hold_a_row, events = threading.Barrier(2), []

    def transfer(order):
        first, second = (f"UPDATE {table} SET n = n + 1 WHERE id = {row}" for row in order)
        steps = "SET deadlock_timeout = 50", first, once(both_hold_a_row.wait), second
        retry(transact, attempts=50, max_wait=1, on_retry=events.append)(postgres, *steps)

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(transfer, [(1, 2), (2, 1)]))
    assert {event.kind for event in events} == {"conflict"}
    assert events[0].wait <= 0.01
    assert admin.execute(f"SELECT n FROM {table}").fetchall() == [(2,), (2,)]


@every_driver
@pytest.mark.parametrize("at", ["statement", "commit"])
def test_a_serialization_failure_is_retried_to_success(postgres, admin, table, transact, at):
    events, read = [], f"SELECT sum(n) FROM {table}"
    ours, skewed = (f"UPDATE {table} SET n = n + 1 WHERE id = {row}" for row in (1, 2))
    with psycopg.connect(postgres) as rival:
        run([SERIALIZABLE, read, ours if at == "statement" else skewed], rival.execute)
        steps = [once(rival.commit), ours] if at == "statement" else [ours, once(rival.commit)]
        retry(transact, on_retry=events.append)(postgres, SERIALIZABLE, read, *steps)
    assert [event.kind for event in events] == ["conflict"]
    assert admin.execute(read).fetchone() == (2,)


@every_driver
def test_a_mistake_in_the_sql_or_the_login_is_permanent(postgres, transact):
    assert verdict(lambda: transact(postgres, "SELEKT")) == ("permanent", "other", 1)
    assert (
        verdict(lambda: transact(postgres.replace("//postgres", "//nobody"))).reason == "permanent"
    )


@every_driver
def test_a_refused_connection_is_retried(transact):
    url = f"postgres://postgres@127.0.0.1:{free_port()}/postgres"
    assert verdict(lambda: transact(url)) == ("attempts", "connection", 2)


@every_driver
def test_a_connection_lost_before_the_commit_is_retried(postgres, table, transact):
    kill = "SELECT pg_terminate_backend(pg_backend_pid())"
    assert (
        verdict(lambda: transact(postgres, f"UPDATE {table} SET n = 1", kill)).reason == "attempts"
    )


@pytest.fixture
def dies_in_commit(admin, table):
    """A statement whose commit ends the connection."""
    admin.execute(f"""
        CREATE FUNCTION die_{table}() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN PERFORM pg_terminate_backend(pg_backend_pid()), pg_sleep(9); END';
        CREATE CONSTRAINT TRIGGER die AFTER UPDATE ON {table} INITIALLY DEFERRED
            FOR EACH ROW EXECUTE FUNCTION die_{table}()
    """)
    yield f"UPDATE {table} SET n = 1"
    admin.execute(f"DROP FUNCTION die_{table} CASCADE")


@every_driver
def test_a_commit_whose_outcome_is_unknown_is_unsafe(postgres, dies_in_commit, transact):
    def work():
        transact(postgres, dies_in_commit)

    assert verdict(work).reason == verdict(work, on=Exception).reason == "unsafe"
    assert verdict(work, idempotent=True).reason == "attempts"


@pytest.mark.parametrize("driver", [psycopg, psycopg2, asyncpg], ids=lambda driver: driver.__name__)
def test_a_write_outside_a_transaction_is_a_commit_and_a_read_is_not(
    postgres, dies_in_commit, driver
):
    async def on_asyncpg(statement):
        await (await asyncpg.connect(postgres)).fetch(statement)

    def alone(statement):
        if driver is asyncpg:
            return asyncio.run(on_asyncpg(statement))
        with closing(driver.connect(postgres)) as connection:
            connection.autocommit = True
            connection.cursor().execute(statement)

    assert verdict(lambda: alone(dies_in_commit)).reason == "unsafe"
    assert (
        verdict(lambda: alone("SELECT pg_terminate_backend(pg_backend_pid())")).reason == "attempts"
    )


@pytest.mark.parametrize("through_sqlalchemy", [False, True])
def test_a_locked_sqlite_file_is_retried_to_success(tmp_path, through_sqlalchemy):
    path, events = tmp_path / "file.db", []
    engine = sqlalchemy.create_engine(f"sqlite:///{path}", connect_args={"timeout": 0})
    with closing(sqlite3.connect(path, isolation_level=None)) as holder:
        holder.executescript("CREATE TABLE t (n); BEGIN EXCLUSIVE")

        @retry(on_retry=lambda event: (events.append(event.kind), holder.commit()))
        def write(statement):
            if through_sqlalchemy:
                with engine.begin() as connection:
                    return connection.exec_driver_sql(statement)
            with closing(sqlite3.connect(path, timeout=0)) as connection, connection:
                connection.execute(statement)

        write("INSERT INTO t VALUES (1)")
        assert (events, holder.execute("SELECT * FROM t").fetchall()) == (["conflict"], [(1,)])
    assert verdict(lambda: write("INSERT INTO missing VALUES (1)")).reason == "permanent"
    engine.dispose()


def mysql_error(number):
    """What PyMySQL raises for a server's error packet with this number."""
    with pytest.raises(pymysql.MySQLError) as caught:
        pymysql.err.raise_mysql_exception(b"\xff" + number.to_bytes(2, "little") + b"#40001text")
    return caught.value


def test_pymysql():
    assert (
        verdict(Script(mysql_error(1213)))
        == verdict(Script(mysql_error(1205)))
        == ("attempts", "conflict", 2)
    )
    assert not doggedly.is_transient(mysql_error(1062))
    assert verdict(lambda: pymysql.connect(host="127.0.0.1", port=free_port())) == (
        "attempts",
        "connection",
        2,
    )
