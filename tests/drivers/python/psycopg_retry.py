"""The retry loop for psycopg, as docs/drivers.md gives it."""

import random
import time
from collections.abc import Callable

import psycopg
from psycopg_pool import ConnectionPool

TRANSIENT = ("08", "40001", "40P01", "53", "55P03", "57P")
CLAIM = "INSERT INTO done (key) VALUES (%s) ON CONFLICT DO NOTHING"


def once(pool: ConnectionPool, key: str, work: Callable[[psycopg.Connection], object]) -> None:
    for attempt in range(10):
        try:
            with pool.connection() as db, db.transaction():
                if db.execute(CLAIM, [key]).rowcount:
                    work(db)
            return
        except psycopg.OperationalError as error:
            # A failure to connect has no SQLSTATE.
            if attempt == 9 or not (error.sqlstate or "08").startswith(TRANSIENT):
                raise
        time.sleep(random.uniform(0.05, 0.1) * 2**attempt)
