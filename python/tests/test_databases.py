"""Conflicts and lost connections, on real databases and through real drivers."""

import asyncio
import copy
import csv
import io
import sqlite3
import subprocess
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext

import aiomysql
import aiosqlite
import asyncpg
import mysql.connector
import psycopg
import psycopg2
import pymysql
import pytest
import sqlalchemy
import sqlalchemy.orm
from sqlalchemy.ext.mutable import MutableDict
from sqlalchemy.orm.attributes import flag_modified
from support import Script, free_port, listens, python, wait_until

from doggedly import Again, GaveUp, attempts, idempotent, retry, why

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


def then_fails(work):
    def attempt():
        work()
        raise ConnectionError

    return attempt


@every_driver
def test_a_commit_that_succeeded_stops_a_retry_unless_it_wrote_nothing(
    postgres, admin, table, transact
):
    def reason(statement):
        return verdict(then_fails(lambda: transact(postgres, statement))).reason

    assert reason(f"UPDATE {table} SET n = n + 1") == "unsafe"
    assert reason(f"SELECT abs(n), now() FROM {table} FOR UPDATE") == "attempts"
    assert reason(f"UPDATE {table} SET n = 9 WHERE id = 0") == "attempts"
    assert admin.execute(f"SELECT n FROM {table}").fetchall() == [(1,), (1,)]
    with idempotent():
        assert reason(f"UPDATE {table} SET n = 1") == "attempts"


@every_driver
def test_a_write_that_was_rolled_back_stops_nothing(postgres, table, transact):
    steps = f"UPDATE {table} SET n = 1", then_fails(lambda: None)
    assert verdict(lambda: transact(postgres, *steps)).reason == "attempts"


def test_another_threads_commit_stops_nothing(postgres, table):
    asked, written = threading.Semaphore(0), threading.Semaphore(0)

    def write():
        for _ in range(2):
            asked.acquire()
            with_psycopg(postgres, f"UPDATE {table} SET n = 1")
            written.release()

    threading.Thread(target=write, daemon=True).start()
    assert verdict(then_fails(lambda: (asked.release(), written.acquire()))).reason == "attempts"


def test_the_note_names_the_write_and_the_way_out(postgres, table):
    with pytest.raises(ConnectionError) as caught:
        retry(then_fails(lambda: with_psycopg(postgres, f"UPDATE {table} SET n = 4711")))()
    (note,) = caught.value.__notes__
    assert "UPDATE" in note and "one transaction" in note and "4711" not in note


@pytest.fixture
def charge(admin):
    name = f"charge_{uuid.uuid4().hex}"
    admin.execute(f"""CREATE FUNCTION {name}() RETURNS bool LANGUAGE sql
        AS 'SELECT pg_terminate_backend(pg_backend_pid())'""")
    yield name
    admin.execute(f"DROP FUNCTION {name}")


@pytest.mark.parametrize("driver", ["psycopg", "async psycopg", "psycopg2", "asyncpg", "prepared"])
def test_outside_a_transaction_a_write_or_a_users_function_may_have_been_applied(
    postgres, dies_in_commit, charge, driver
):
    async def awaited(statement):
        if driver == "async psycopg":
            async with await psycopg.AsyncConnection.connect(postgres, autocommit=True) as it:
                return await it.execute(statement)
        it = await asyncpg.connect(postgres)
        await (
            it.fetch(statement) if driver == "asyncpg" else (await it.prepare(statement)).fetch()
        )

    def alone(statement):
        if driver not in ("psycopg", "psycopg2"):
            return asyncio.run(awaited(statement))
        with closing(globals()[driver].connect(postgres)) as connection:
            connection.autocommit = True
            connection.cursor().execute(statement)

    assert verdict(lambda: alone(dies_in_commit)).reason == "unsafe"
    assert verdict(lambda: alone(f"SELECT {charge}()")).reason == "unsafe"
    assert (
        verdict(lambda: alone("SELECT pg_terminate_backend(pg_backend_pid())")).reason == "attempts"
    )


@every_driver
def test_a_session_that_idled_out_is_a_lost_connection(postgres, admin, transact):
    name = uuid.uuid4().hex
    is_gone = f"SELECT NOT EXISTS (SELECT FROM pg_stat_activity WHERE query LIKE '%{name}')"

    def idle():
        wait_until(lambda: admin.execute(is_gone).fetchone()[0])

    steps = f"SET idle_in_transaction_session_timeout = 1 -- {name}", idle, "SELECT 1"
    assert verdict(lambda: transact(postgres, *steps))[::2] == ("attempts", 2)


def test_what_a_pool_and_a_driver_ask_for_themselves_is_no_write(postgres):
    async def read():
        async with asyncpg.create_pool(postgres, min_size=1) as pool:
            await pool.fetch("SELECT $1::information_schema.sql_identifier[]", ["a"])

    assert verdict(then_fails(lambda: asyncio.run(read()))).reason == "attempts"


def test_an_attempt_in_a_savepoint_is_retried_and_a_bare_part_is_not(postgres, admin, table):
    add, conflict = f"UPDATE {table} SET n = n + 1", "DO $$ BEGIN RAISE lock_not_available; END $$"
    with psycopg.connect(postgres) as connection:

        def in_savepoint():
            with connection.transaction():
                run([add, conflict], connection.execute)

        connection.execute(add)
        assert verdict(in_savepoint).reason == "attempts"
        connection.commit()
        connection.execute(add)
        assert verdict(lambda: connection.execute(conflict)).reason == "unsafe"
    assert admin.execute(f"SELECT n FROM {table}").fetchall() == [(1,), (1,)]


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


@pytest.fixture
def file(tmp_path):
    """Two connections to a SQLite file that has one account."""
    ours, theirs = (sqlite3.connect(tmp_path / "file.db", timeout=0) for _ in range(2))
    theirs.isolation_level = None
    theirs.executescript("CREATE TABLE t (n); INSERT INTO t VALUES (0)")
    with closing(ours), closing(theirs):
        yield ours, theirs


ADD = "UPDATE t SET n = n + 10"


@pytest.mark.parametrize(
    "add",
    [
        lambda it: (it.execute(ADD), it.commit()),
        lambda it: (it.cursor().executemany(ADD, [()]), it.execute("COMMIT")),
        lambda it: it.executescript(f"BEGIN; {ADD}; COMMIT"),
    ],
)
def test_a_busy_commit_is_repeated_only_after_a_rollback(file, add):
    ours, theirs = file

    def rolls_back():
        with ours:
            add(ours)

    theirs.executescript("BEGIN; SELECT * FROM t")
    assert verdict(lambda: add(ours)) == ("unsafe", "conflict", 1)
    assert verdict(ours.commit).reason == "attempts"
    ours.rollback()
    retry(rolls_back, on_retry=lambda event: theirs.commit())()
    assert theirs.execute("SELECT n FROM t").fetchall() == [(10,)]


def test_a_locked_file_is_retried_while_nothing_is_pending(file):
    ours, theirs = file

    @retry(on_retry=lambda event: theirs.commit())
    def add():
        ours.execute("PRAGMA foreign_keys = ON")
        ours.execute("CREATE TABLE IF NOT EXISTS t (n)")
        ours.execute(ADD)
        ours.commit()

    theirs.execute("BEGIN IMMEDIATE")
    add()
    assert theirs.execute("SELECT n FROM t").fetchall() == [(10,)]


def test_sqlalchemy_repeats_a_busy_commit_only_after_a_rollback(file, tmp_path):
    theirs = file[1]
    engine = sqlalchemy.create_engine(f"sqlite:///{tmp_path}/file.db", connect_args={"timeout": 0})

    def add(in_block):
        with sqlalchemy.orm.Session(engine) as it, it.begin() if in_block else nullcontext():
            it.execute(sqlalchemy.text(ADD))
            if not in_block:
                it.commit()  # If it fails, the pool gets the transaction back still open.

    theirs.executescript("BEGIN; SELECT * FROM t")
    assert verdict(lambda: add(False)).reason == "unsafe"
    engine.dispose()
    retry(add, on_retry=lambda event: theirs.commit())(True)
    engine.dispose()
    assert theirs.execute("SELECT n FROM t").fetchall() == [(10,)]


def test_a_lost_optimistic_lock_has_written_nothing(file):
    def update():
        if not file[1].execute(f"{ADD} WHERE n = 7").rowcount:
            raise Again(kind="conflict")

    assert verdict(update).reason == "attempts"


def test_aiosqlite(file, tmp_path):
    async def add():
        async with aiosqlite.connect(tmp_path / "file.db") as connection:
            await connection.execute(ADD)
            await connection.commit()

    assert verdict(then_fails(lambda: asyncio.run(add()))).reason == "unsafe"


def test_a_connection_from_before_the_import_is_watched_and_keeps_its_type():
    done = python("""
        from sqlite3 import Connection, connect
        database = connect(":memory:")
        def add():
            with database:
                database.execute("INSERT INTO t VALUES (1)")
        database.execute("CREATE TABLE t (n)")
        for _ in range(5000):  # Until the interpreter has specialised the calls.
            add()
        import doggedly

        @doggedly.retry(wait=0)
        def work():
            add()
            raise ConnectionError
        try:
            work()
        except ConnectionError as error:
            print(*doggedly.why(error), type(database) is Connection)
    """)
    assert done.stdout == "unsafe connection 1 True\n", done.stderr


@pytest.fixture(scope="module")
def mariadb(tmp_path_factory):
    """The keywords that connect to a throwaway server."""
    data, port = tmp_path_factory.mktemp("mariadb"), free_port()
    (data / "shop").mkdir()
    options = f"datadir={data} socket=s port={port} bind-address=127.0.0.1 skip-grant-tables"
    options += " user=root innodb-log-file-size=4M innodb-lock-wait-timeout=0"
    command = ["mariadbd", "--no-defaults", *(f"--{it}" for it in options.split())]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(lambda: listens(port))
            yield {"host": "127.0.0.1", "port": port, "user": "root", "database": "shop"}
        finally:
            server.kill()


DEBIT, CREDIT = "UPDATE a SET n = n - 10 WHERE id = 1", "UPDATE a SET n = n + 10 WHERE id = 2"


@pytest.fixture
def rival(mariadb):
    """The cursor of a transaction that has locked the second of two accounts."""
    with pymysql.connect(**mariadb) as connection, connection.cursor() as cursor:
        cursor.execute("CREATE OR REPLACE TABLE a (id int PRIMARY KEY, n int)")
        run(["INSERT INTO a VALUES (1, 0), (2, 0)", "COMMIT", CREDIT], cursor.execute)
        yield cursor


def gives_way(rival):
    """On its own thread, or the call would take the rival's lost write for its caller's."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(rival.execute, "ROLLBACK").result()


def balances(rival):
    run(["ROLLBACK", "SELECT n FROM a ORDER BY id"], rival.execute)
    return [n for (n,) in rival.fetchall()]


@pytest.mark.parametrize("driver", [pymysql, mysql.connector], ids=lambda driver: driver.__name__)
@pytest.mark.parametrize("autocommit", [False, True])
def test_a_lock_timeout_that_leaves_its_transaction_open_stops(mariadb, rival, driver, autocommit):
    steps = ["BEGIN"] * autocommit + [DEBIT, CREDIT, "COMMIT"]
    with driver.connect(autocommit=autocommit, **mariadb) as connection:
        transfer = connection.cursor().execute
        assert verdict(lambda: run(steps, transfer), on=Exception) == ("unsafe", "conflict", 1)
    assert balances(rival) == [0, 0]


def with_pymysql(mariadb):
    with pymysql.connect(**mariadb) as connection:
        run([DEBIT, CREDIT, connection.commit], connection.cursor().execute)


def with_aiomysql(mariadb):
    async def transfer():
        where = {name.replace("database", "db"): value for name, value in mariadb.items()}
        async with aiomysql.connect(**where) as connection, connection.cursor() as cursor:
            await cursor.execute(DEBIT)
            await cursor.execute(CREDIT)
            await connection.commit()

    asyncio.run(transfer())


def with_sqlalchemy_on_mysql(mariadb):
    engine = sqlalchemy.create_engine("mysql+pymysql://", connect_args=mariadb)
    with engine.begin() as connection:
        run([DEBIT, CREDIT], connection.exec_driver_sql)
    engine.dispose()


@pytest.mark.parametrize("transfer", [with_pymysql, with_aiomysql, with_sqlalchemy_on_mysql])
def test_a_lock_timeout_that_was_rolled_back_is_retried(mariadb, rival, transfer):
    events = []
    retry(transfer, on_retry=lambda it: (events.append(it.kind), gives_way(rival)))(mariadb)
    assert (events, balances(rival)) == (["conflict"], [-10, 10])
    assert verdict(then_fails(lambda: transfer(mariadb))).reason == "unsafe"


def test_one_statement_of_the_callers_transaction_can_be_retried(mariadb, rival):
    with pymysql.connect(**mariadb) as connection, connection.cursor() as cursor:
        cursor.execute(DEBIT)
        retry(cursor.execute, on_retry=lambda _: gives_way(rival))(CREDIT)
        connection.commit()
    assert balances(rival) == [-10, 10]


@pytest.mark.parametrize("is_whole", [True, False])
def test_a_mysql_deadlock_is_retried_only_with_all_that_it_undid(mariadb, rival, is_whole):
    def wait_for_the_first_account():
        is_debited.wait()
        run([DEBIT, "ROLLBACK"], rival.execute)

    patient = "SET innodb_lock_wait_timeout = 60"
    # The server undoes the smaller transaction.
    run([patient, "INSERT INTO a VALUES (3, 0), (4, 0), (5, 0)"], rival.execute)
    is_debited, other = threading.Event(), threading.Thread(target=wait_for_the_first_account)
    other.start()
    with pymysql.connect(init_command=patient, **mariadb) as connection:
        execute, first = connection.cursor().execute, [DEBIT, is_debited.set]
        if is_whole:
            retry(run)([*first, CREDIT, connection.commit], execute)
        else:
            run(first, execute)
            assert verdict(lambda: execute(CREDIT)) == ("unsafe", "conflict", 1)
    other.join()
    assert balances(rival) == ([-10, 10] if is_whole else [0, 0])


def test_mysql_errors_outside_a_transaction(mariadb):
    def alone(statement, **where):
        with pymysql.connect(autocommit=True, **mariadb | where) as connection:
            connection.cursor().execute(statement)

    assert verdict(lambda: alone("SELEKT")) == ("permanent", "other", 1)
    assert verdict(lambda: alone("", port=free_port())) == ("attempts", "connection", 2)


# What outlasts an attempt

INSERT = "INSERT INTO t VALUES (?)"


@pytest.mark.parametrize("options", [{}, {"idempotent": True}])
@pytest.mark.parametrize(
    ("make", "wrap"),
    [
        (lambda: iter([(1,), (2,)]), lambda it: it),
        (lambda: ((n,) for n in (1, 2)), lambda it: it),
        (lambda: csv.reader(io.StringIO("1\n2\n")), lambda it: (row for row in it)),
        (lambda: io.StringIO("1\n2\n"), csv.reader),
        (lambda: iter([1, 2]), lambda it: zip(map(str, it))),
    ],
)
def test_rows_that_a_failed_attempt_has_read_are_not_left_out(file, make, wrap, options):
    ours, theirs = file

    def load(rows):
        @retry(wait=0, on_retry=lambda _: theirs.commit(), **options)
        def attempt():
            with ours:
                ours.executemany(INSERT, wrap(rows()))

        theirs.execute("BEGIN IMMEDIATE")
        attempt()

    spent = make()
    with pytest.raises(sqlite3.OperationalError, match="locked") as caught:
        load(lambda: spent)
    assert why(caught.value).reason == "unsafe" and "already read" in caught.value.__notes__[0]
    load(make)
    assert [int(n) for (n,) in theirs.execute("SELECT n FROM t")] == [0, 1, 2]


def test_a_loop_over_an_argument_is_not_taken_up_halfway(file):
    def load(rows):
        with file[0]:
            for row in rows:
                file[0].execute(INSERT, row)

    file[1].execute("BEGIN IMMEDIATE")
    for rows, reason in [(((n,) for n in (1, 2)), "unsafe"), ([(1,), (2,)], "attempts")]:
        with pytest.raises(sqlite3.OperationalError) as caught:
            retry(load, wait=0)(rows)
        assert why(caught.value).reason == reason


def test_postgres_is_given_a_stream_again_only_if_it_was_rewound(postgres, table):
    text, rows = io.StringIO("3\t0\n"), iter([(3,)])

    def copy():
        with closing(psycopg2.connect(postgres)) as connection:
            connection.cursor().copy_from(text, table)

    def insert():
        with closing(psycopg.connect(postgres)) as connection:
            connection.cursor().executemany(f"INSERT INTO {table} VALUES (%s)", rows)

    assert verdict(then_fails(copy)).reason == verdict(then_fails(insert)).reason == "unsafe"
    assert verdict(then_fails(lambda: (text.seek(0), copy()))).reason == "attempts"


@pytest.mark.parametrize("options", [{}, {"idempotent": True}])
@pytest.mark.parametrize("driver", ["psycopg", "sqlite3"])
def test_a_rollback_that_undoes_the_callers_write_is_not_retried(postgres, driver, options):
    connection = psycopg.connect(postgres) if driver == "psycopg" else sqlite3.connect(":memory:")

    def credit():
        connection.execute("INSERT INTO ledger VALUES ('credit')")
        connection.rollback()
        raise ConnectionError

    with closing(connection):
        connection.execute("CREATE TEMP TABLE ledger (what text)")
        for end, reason in [("SELECT 1", "unsafe"), ("COMMIT", "attempts")]:
            connection.commit()
            for _ in range(2):
                connection.execute("INSERT INTO ledger VALUES ('debit')")
            connection.execute(end)
            assert verdict(credit, **options).reason == reason


def test_a_session_that_outlasts_an_attempt_neither_loses_nor_repeats_its_objects():
    class Base(sqlalchemy.orm.DeclarativeBase):
        pass

    class Order(Base):
        __tablename__ = "orders"
        id = sqlalchemy.Column(sqlalchemy.Integer, primary_key=True)

    Base.metadata.create_all(engine := sqlalchemy.create_engine("sqlite://"))
    session, order = sqlalchemy.orm.Session(engine), Order()

    def save(make, undo=lambda: None):
        step = Script(ConnectionError, None)

        def attempt():
            try:
                make(), step(), session.commit()
            except ConnectionError:
                undo()
                raise

        try:
            retry(attempt, wait=0)()
        except ConnectionError as error:
            session.rollback()
            return why(error).reason
        return session.query(Order).count()

    for flush in (session.flush, lambda: None):
        session.add(Order())
        assert save(flush, session.rollback) == "unsafe"
    assert save(lambda: session.add(Order())) == "unsafe"
    assert save(lambda: session.add(Order()), session.rollback) == 1
    assert save(lambda: session.add(order)) == 2
    session.add(Order())
    assert verdict(then_fails(session.commit), idempotent=True).reason == "attempts"
    session.close(), engine.dispose()


class Model(sqlalchemy.orm.DeclarativeBase):
    pass


class Invoice(Model):
    __tablename__ = "invoices"
    id = sqlalchemy.Column(sqlalchemy.Integer, primary_key=True)
    paid = sqlalchemy.Column(sqlalchemy.Integer)
    note = sqlalchemy.Column(sqlalchemy.String)
    details = sqlalchemy.Column(sqlalchemy.JSON, default={"paid": 1, "payments": [1]})
    tracked = sqlalchemy.Column(MutableDict.as_mutable(sqlalchemy.JSON()), default={"paid": 1})


@pytest.fixture
def session():
    """Has one invoice, of which 1 is paid."""
    Model.metadata.create_all(engine := sqlalchemy.create_engine("sqlite://"))
    with sqlalchemy.orm.Session(engine) as session:
        session.add(invoice := Invoice()), session.commit()
        invoice.paid = 1
        session.commit()
        yield session
    engine.dispose()


@pytest.mark.parametrize("is_queried", [False, True])
@pytest.mark.parametrize(
    ("pay", "rolls_back", "paid"),
    [(lambda n: n + 10, False, None), (lambda n: n + 10, True, 11), (lambda n: 11, False, 11)],
)
def test_changes_to_a_loaded_number_do_not_add_up(session, pay, rolls_back, paid, is_queried):
    loaded, step = session.query(Invoice).one(), Script(ConnectionError, None)

    def attempt():
        invoice = session.query(Invoice).one() if is_queried else loaded
        invoice.paid, invoice.note = pay(invoice.paid), uuid.uuid4().hex
        try:
            step(), session.commit()
        except ConnectionError:
            if rolls_back:
                session.rollback()
            raise

    if paid is None:
        assert verdict(attempt).reason == "unsafe"
    else:
        retry(attempt, wait=0)()
    session.rollback()
    assert loaded.paid == (paid or 1)


@pytest.mark.parametrize("is_flushed", [False, True])
@pytest.mark.parametrize("is_detached", [False, True])
@pytest.mark.parametrize("change", ["edit", "delete"])
@pytest.mark.parametrize("by", ["caller", "attempt", "both"])
def test_a_rollback_is_retried_only_if_the_changes_that_it_undid_are_the_attempts(
    session, by, change, is_detached, is_flushed
):
    invoice, step = session.query(Invoice).one(), Script(ConnectionError, None)
    if is_detached:
        session.close()

    def make():
        if change == "edit":
            invoice.paid += 1
        else:
            session.delete(invoice)

    def attempt():
        try:
            if invoice not in session:
                session.add(invoice)
            if by != "caller":
                make()
            if is_flushed:
                session.flush()
            step(), session.commit()
        except ConnectionError:
            session.rollback()
            raise

    if by == "attempt":
        retry(attempt, wait=0)()
        assert [it.paid for it in session.query(Invoice)] == ([2] if change == "edit" else [])
    else:
        make()
        assert verdict(attempt).reason == "unsafe"


@pytest.mark.parametrize(
    ("name", "change", "adds_up"),
    [
        ("note", lambda it: (it or "") + "paid;", True),
        ("note", lambda it: f"{uuid.uuid4()};{it or ''}", True),
        ("details", lambda it: it | {"payments": [*it["payments"], 10]}, True),
        ("details", lambda it: it | {"paid": it["paid"] + 10}, True),
        ("details", lambda it: it | {"tip": it.get("tip", 0) + 10}, True),
        ("details", lambda it: it["payments"].append(10) or it | {"paid": 11}, True),
        ("details", lambda it: it | {"receipt": uuid.uuid4().hex, "paid": 11}, False),
    ],
)
def test_text_and_json_do_not_grow_over_attempts(session, name, change, adds_up):
    invoice, step = session.query(Invoice).one(), Script(ConnectionError, None)

    def attempt():
        setattr(invoice, name, change(getattr(invoice, name)))
        step(), session.commit()

    if adds_up:
        assert verdict(attempt).reason == "unsafe"
    else:
        retry(attempt, wait=0)()


def add_ten(json):
    json["paid"] += 10


def append_ten(json):
    json.setdefault("payments", []).append({"cents": 10})


def set_eleven(json):
    json["paid"], json["receipt"] = 11, uuid.uuid4().hex


@pytest.mark.parametrize("name", ["details", "tracked"])
@pytest.mark.parametrize("change", [add_ten, append_ten, set_eleven])
@pytest.mark.parametrize("order", ["change flag fail", "change fail flag", "fail change flag"])
@pytest.mark.parametrize("rolls_back", [False, True])
def test_json_that_is_changed_in_place_does_not_grow(session, name, change, order, rolls_back):
    invoice = session.query(Invoice).one()
    change(once_changed := copy.deepcopy(dict(getattr(invoice, name))))
    steps = {
        "change": lambda: change(getattr(invoice, name)),
        "flag": lambda: flag_modified(invoice, name),
        "fail": Script(ConnectionError, None),
    }

    def attempt():
        for step in order.split():
            steps[step]()
        session.commit()

    hook = (lambda _: session.rollback()) if rolls_back else None
    if rolls_back or change is set_eleven or order.startswith("fail"):
        retry(attempt, wait=0, on_retry=hook)()
        assert getattr(invoice, name) | {"receipt": 0} == once_changed | {"receipt": 0}
    else:
        assert verdict(attempt).reason == "unsafe"


@pytest.mark.parametrize("change", [add_ten, set_eleven])
def test_json_that_the_caller_has_taken_out_does_not_grow(session, change):
    invoice, step = session.query(Invoice).one(), Script(ConnectionError, None)
    json = invoice.tracked

    def attempt():
        change(json), step(), session.commit()

    if change is add_ten:
        assert verdict(attempt).reason == "unsafe"
    else:
        retry(attempt, wait=0)()
        assert invoice.tracked["paid"] == 11


def test_a_change_is_remembered_through_an_attempt_that_makes_none(session):
    invoice = session.query(Invoice).one()
    first, second = Script(None, ConnectionError, None), Script(ConnectionError, None)

    def attempt():
        details = invoice.details
        session.flush(), first(), add_ten(details), second()
        flag_modified(invoice, "details"), session.commit()

    with pytest.raises(ConnectionError) as caught:
        retry(attempt, wait=0)()
    assert why(caught.value) == ("unsafe", "connection", 3)


@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.parametrize("name", ["paid", "tracked"])
def test_changes_do_not_add_up_on_an_object_that_outlasts_its_sessions(session, name, is_stored):
    invoice = session.query(Invoice).one() if is_stored else Invoice(paid=1, tracked={"paid": 1})
    session.close()
    step = Script(ConnectionError, None)

    def attempt():
        with sqlalchemy.orm.Session(session.bind) as own:
            own.add(invoice)
            if name == "paid":
                invoice.paid += 10
            else:
                add_ten(invoice.tracked)
            step(), own.commit()

    assert verdict(attempt).reason == "unsafe"


def test_a_value_that_is_loaded_anew_is_no_failed_attempts(session):
    invoice = session.query(Invoice).one()

    def conflict():
        session.rollback()
        with idempotent(), session.bind.begin() as other:
            other.exec_driver_sql("UPDATE invoices SET paid = 5")
        raise ConnectionError

    def attempt(step):
        invoice.paid += 10
        step(), session.commit()

    retry(attempt, wait=0)(once(conflict))
    assert invoice.paid == 15


def with_a_hook(name):
    def drive(attempt, between):
        hook = {name: lambda event: (between() if is_due(event) else None) or 0}
        retry(attempt, **{"wait": 0} | hook)()

    def is_due(event):
        return name != "on_attempt" or event.attempt > 1

    return pytest.param(drive, id=name)


def with_an_async_hook(attempt, between):
    async def call():
        attempt()

    async def hook(_):
        await asyncio.sleep(0)
        between()

    asyncio.run(retry(call, wait=0, on_retry=hook)())


def with_a_hook_of_a_block(attempt, between):
    for each in attempts(wait=0, on_retry=lambda _: between()):
        with each:
            attempt()


every_hook = pytest.mark.parametrize(
    "drive",
    [
        *map(with_a_hook, ["on_retry", "on_attempt", "wait"]),
        with_an_async_hook,
        with_a_hook_of_a_block,
    ],
)


@every_hook
@pytest.mark.parametrize("end", ["close", "rollback"])
@pytest.mark.parametrize("change", ["edit", "add", "delete", "execute"])
def test_a_hook_that_drops_the_callers_change_stops_the_call(session, drive, end, change):
    invoice, step = session.query(Invoice).one(), Script(ConnectionError, None)
    {
        "edit": lambda: setattr(invoice, "paid", 2),
        "add": lambda: session.add(Invoice()),
        "delete": lambda: session.delete(invoice),
        "execute": lambda: session.execute(sqlalchemy.update(Invoice).values(note="sent")),
    }[change]()
    with pytest.raises(ConnectionError) as caught:
        drive(lambda: (step(), session.commit()), getattr(session, end))
    assert (why(caught.value).reason, step.calls) == ("unsafe", 1)


@every_hook
@pytest.mark.parametrize("end", ["close", "rollback"])
def test_a_hook_may_drop_what_the_failed_attempt_has_left(session, drive, end):
    step = Script(ConnectionError, None)

    def attempt():
        session.query(Invoice).one().paid += 10
        session.add(Invoice(paid=0)), step(), session.commit()

    drive(attempt, getattr(session, end))
    assert [it.paid for it in session.query(Invoice)] == [11, 0]


@every_hook
@pytest.mark.parametrize("is_flushed", [False, True])
def test_a_hook_may_drop_its_own_writes(session, drive, is_flushed):
    step = Script(ConnectionError, None)

    def audit():
        with sqlalchemy.orm.Session(session.bind) as own:
            own.query(Invoice).one().note = "retried"
            own.add(Invoice())
            if is_flushed:
                own.flush()

    drive(step, audit)
    assert step.calls == 2


def test_a_loop_that_drops_the_callers_change_between_its_attempts_is_stopped(session):
    step = Script(ConnectionError, None)
    session.add(Invoice())
    with pytest.raises(GaveUp) as caught:
        for attempt in attempts(wait=0):
            with attempt:
                step(), session.commit()
            session.close()
    assert (why(caught.value).reason, step.calls) == ("unsafe", 1)


@pytest.mark.parametrize("by", ["hook", "attempt"])
@pytest.mark.parametrize("is_added", [False, True])
def test_an_object_that_a_close_has_detached_is_not_changed_in_vain(session, by, is_added):
    invoice, step = session.query(Invoice).one(), Script(ConnectionError, None)

    def attempt():
        with session if by == "attempt" else nullcontext():
            if is_added:
                session.add(invoice)
            invoice.paid = 11
            step(), session.commit()

    hook = (lambda _: session.close()) if by == "hook" else None
    if is_added:
        retry(attempt, wait=0, on_retry=hook)()
        assert session.query(Invoice).one().paid == 11
    else:
        assert verdict(attempt, on_retry=hook, idempotent=True).reason == "unsafe"


@pytest.mark.parametrize("by", ["caller", "caller, for the attempt to add", "attempt"])
def test_closing_a_session_is_retried_only_if_that_drops_no_edit_of_the_callers(session, by):
    invoice, step = session.query(Invoice).one(), Script(ConnectionError, None)

    def attempt():
        with session:
            if by == "attempt":
                session.query(Invoice).one().paid += 1
            elif by != "caller":
                session.add(invoice)
            step(), session.commit()

    if by != "attempt":
        invoice.paid += 1
    if by == "caller":
        assert verdict(attempt).reason == "unsafe"
    else:
        retry(attempt, wait=0)()
        assert session.query(Invoice).one().paid == 2


@pytest.mark.parametrize("change", ["add", "edit", "add the same"])
def test_the_callers_commit_does_not_write_what_two_attempts_have_left(session, change):
    invoice, same = session.query(Invoice).one(), Invoice()

    def attempt(step):
        if change == "edit":
            invoice.paid += 10
        else:
            session.add(Invoice() if change == "add" else same)
        step()

    retry(attempt, wait=0)(Script(ConnectionError, None))
    if change != "add the same":
        with pytest.raises(GaveUp, match="still holds what a failed attempt put there"):
            session.commit()
        session.rollback()
    for _ in range(2):
        retry(attempt)(Script(None))
    session.commit()
    stored = {"add": (3, 1), "edit": (1, 21), "add the same": (2, 1)}[change]
    assert (session.query(Invoice).count(), invoice.paid) == stored
