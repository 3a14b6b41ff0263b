"""Three waits that nothing ends on a direct connection."""

import time
from contextlib import closing

from .client import Client, SqlError
from .stage import Side, Stage, at_once

PATIENCE = 5
STILL_HERE = "SELECT 'still here'"
UPDATE = "UPDATE accounts SET balance = balance + 1 WHERE id = 1"


def stuck_lock(stage: Stage) -> None:
    """A stuck lock. One session holds a row and never commits; another updates that row."""

    def play(side: Side) -> list[str]:
        with (
            closing(Client(side.server)) as holder,
            closing(Client(side.endpoint, PATIENCE)) as waiter,
        ):
            holder.query(f"BEGIN; {UPDATE}")
            return attempt(waiter, UPDATE)

    stage.show(at_once(play, stage.sides))


def runaway_query(stage: Stage) -> None:
    """A runaway query, which would take an hour."""

    def play(side: Side) -> list[str]:
        with closing(Client(side.endpoint, PATIENCE)) as client:
            return attempt(client, "SELECT pg_sleep(3600)")

    stage.show(at_once(play, stage.sides))


def abandoned_transaction(stage: Stage) -> None:
    """An abandoned transaction. A client updates a row and goes quiet; others need that row."""

    def play(side: Side) -> list[str]:
        with (
            closing(Client(side.endpoint)) as owner,
            closing(Client(side.server, PATIENCE)) as other,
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

    stage.show(at_once(play, stage.sides))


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
