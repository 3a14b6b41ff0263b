"""psycopg and its pool, under a test's command."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import psycopg
from psycopg_pool import ConnectionPool

from commands import obey
from psycopg_retry import once

CLIENTS = 8
together = threading.Barrier(CLIENTS, timeout=20)


def value(db, sql, *parameters):
    return db.execute(sql, parameters or None).fetchone()[0]


def tenant(n):
    with psycopg.connect(application_name=f"app{n}") as db:
        db.execute("SELECT set_config('app.tenant', %s, false)", [str(n)])
        db.execute(f"SET TIME ZONE 'Etc/GMT-{n}'")
        db.commit()
        # Every client names its statements alike, once it has run them five times.
        for turn in range(8):
            together.wait()
            query = f"SELECT {n} + %s, current_setting('application_name'), now()"
            total, name, now = db.execute(query, [turn]).fetchone()
            assert (total, name, now.utcoffset()) == (n + turn, f"app{n}", timedelta(hours=n))
            db.execute("INSERT INTO notes (body) VALUES (%s)", [f"note {turn}"])
            db.commit()

        # A rollback also makes psycopg send DEALLOCATE ALL.
        db.execute("SET app.tenant = '0'")
        db.rollback()
        with db.transaction():
            with db.transaction(force_rollback=True):
                db.execute("DELETE FROM notes")
            with db.cursor().copy("COPY scratch FROM STDIN") as copy:
                for row in range(500):
                    copy.write_row([n, row])
        with db.pipeline():
            db.cursor().executemany("INSERT INTO notes (body) VALUES (%s)", [["a"], ["b"]])
            db.commit()
            assert value(db, "SELECT count(*) FROM notes") == 10
        with db.cursor("pages") as cursor:
            cursor.execute("SELECT n FROM scratch WHERE tenant = %s", [n])
            assert sorted(row for (row,) in cursor) == list(range(500))


def sessions():
    with psycopg.connect(autocommit=True) as a, psycopg.connect(autocommit=True) as b:
        assert value(a, "SELECT pg_try_advisory_lock(1)")
        assert not value(b, "SELECT pg_try_advisory_lock(1)")
        assert value(a, "SELECT pg_advisory_unlock(1)")

        a.execute("LISTEN news")
        b.execute("NOTIFY news, 'hello'")
        [news] = a.notifies(timeout=20, stop_after=1)
        assert news.payload == "hello"

        b.add_notice_handler(lambda _: canceller.start())
        canceller = threading.Thread(target=b.cancel_safe)
        try:
            b.execute("SELECT announce_and_sleep()")
        except psycopg.errors.QueryCanceled as error:
            assert "user request" in str(error)
        else:
            raise AssertionError("not cancelled")
        canceller.join()
        assert value(b, "SELECT 1") == 1


def share():
    with ThreadPoolExecutor(CLIENTS) as threads:
        list(threads.map(tenant, range(1, CLIENTS + 1)))
    sessions()


def signal():
    running = threading.Semaphore(0)
    with psycopg.connect() as caller, ThreadPoolExecutor() as threads:
        target = psycopg.connect(autocommit=True)
        target.add_notice_handler(lambda _: running.release())
        pid = target.info.backend_pid
        for function, code in [("pg_cancel_backend", "57014"), ("pg_terminate_backend", "57P01")]:
            sleeper = threads.submit(target.execute, "SELECT announce_and_sleep()")
            running.acquire()
            assert value(caller, f"SELECT {function}(%s)", pid)
            assert sleeper.exception().sqlstate == code
            caller.commit()


def transact(sql):
    with pool.connection() as db:
        db.execute(sql)


def record(key):
    once(pool, key, lambda db: db.execute("INSERT INTO ledger VALUES (%s)", [key]))


with ConnectionPool(min_size=1) as pool:
    obey(
        share=share,
        signal=signal,
        connect=lambda name: psycopg.connect(dbname=name).close(),
        transact=transact,
        record=record,
    )
