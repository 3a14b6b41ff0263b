"""The retry loop for SQLAlchemy over psycopg, as docs/drivers.md gives it."""

import random
import time
from collections.abc import Callable

from sqlalchemy import Engine, text
from sqlalchemy.exc import OperationalError
from sqlalchemy.orm import Session

TRANSIENT = ("08", "40001", "40P01", "53", "55P03", "57P")
CLAIM = text("INSERT INTO done (key) VALUES (:key) ON CONFLICT DO NOTHING RETURNING true")


def once(engine: Engine, key: str, work: Callable[[Session], object]) -> None:
    for attempt in range(10):
        try:
            with Session(engine) as session, session.begin():
                if session.scalar(CLAIM, {"key": key}):
                    work(session)
            return
        except OperationalError as error:
            # A failure to connect has no SQLSTATE.
            state = getattr(error.orig, "sqlstate", None) or "08"
            if attempt == 9 or not state.startswith(TRANSIENT):
                raise
        time.sleep(random.uniform(0.05, 0.1) * 2**attempt)
