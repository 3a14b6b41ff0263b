"""Three waits that nothing ends on a direct connection."""

import time
from contextlib import closing

from rig import Client, SqlError

from .common import Demo, Side, at_once

CLIENT_TIMEOUT = 5
STILL_HERE = "SELECT 'still here'"
UPDATE = "UPDATE accounts SET balance = balance + 1 WHERE id = 1"


def stuck_lock(demo: Demo) -> None:
    """A stuck lock. One session holds a row and never commits; another updates that row."""

    def run(side: Side) -> list[str]:
        with (
            closing(Client(side.server)) as holder,
            closing(Client(side.endpoint, CLIENT_TIMEOUT)) as waiter,
        ):
            holder.query(f"BEGIN; {UPDATE}")
            return attempt(waiter, UPDATE)

    demo.show(at_once(run, demo.sides))


def runaway_query(demo: Demo) -> None:
    """A runaway query, which would take an hour."""

    def run(side: Side) -> list[str]:
        with closing(Client(side.endpoint, CLIENT_TIMEOUT)) as client:
            return attempt(client, "SELECT pg_sleep(3600)")

    demo.show(at_once(run, demo.sides))


def abandoned_transaction(demo: Demo) -> None:
    """An abandoned transaction. A client updates a row and goes quiet; others need that row."""

    def run(side: Side) -> list[str]:
        with (
            closing(Client(side.endpoint)) as owner,
            closing(Client(side.server, CLIENT_TIMEOUT)) as other,
        ):
            owner.query("BEGIN")
            owner.query(UPDATE)
            start = time.monotonic()
            try:
                other.query(UPDATE)
            except TimeoutError:
                return [f"the row is still locked after {since(start)}"]
            lines = [f"the row is free after {since(start)}"]
            try:
                owner.query("COMMIT")
            except SqlError as error:
                return [*lines, f"its late COMMIT gets {error}", f"hint: {error.hint}"]
            return [*lines, "its late COMMIT succeeds"]

    demo.show(at_once(run, demo.sides))


def attempt(client: Client, sql: str) -> list[str]:
    start = time.monotonic()
    try:
        client.query(sql)
    except TimeoutError:
        return [f"still waiting after {since(start)}, when the demo gave up"]
    except SqlError as error:
        lines = [f"after {since(start)}: {error}", f"hint: {error.hint}"]
        return [
            *lines,
            f"the next query on that connection returns: {client.query(STILL_HERE)[0]}",
        ]
    return [f"done after {since(start)}"]


def since(start: float) -> str:
    return f"{time.monotonic() - start:.1f} s"
