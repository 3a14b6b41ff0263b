"""Postgres is killed under readers."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from threading import Event

from rig import Client, SqlError

from .common import Demo, Side

READERS = 8
LOAD_SECONDS = 1
OUTAGE_SECONDS = 2
RECONNECT_PAUSE = 0.1

READ = "SELECT balance, pg_sleep(0.02) FROM accounts WHERE id = 1"


def crash(demo: Demo) -> None:
    """Readers in a crash. Postgres gets SIGKILL under 8 of them, and is started 2 s later."""
    done = Event()
    with ThreadPoolExecutor(len(demo.sides) * READERS) as threads:
        try:
            groups = [
                [threads.submit(run_reader, side, done) for _ in range(READERS)]
                for side in demo.sides
            ]
            demo.crash_postgres(LOAD_SECONDS, OUTAGE_SECONDS)
        finally:
            done.set()
    totals = [sum((reader.result() for reader in group), Counter[str]()) for group in groups]
    demo.show([", ".join(f"{n} {outcome}" for outcome, n in each.items())] for each in totals)


def run_reader(side: Side, done: Event) -> Counter[str]:
    outcomes: Counter[str] = Counter()
    while not done.is_set():
        try:
            client = Client(side.endpoint)
        except OSError:
            outcomes["could not connect"] += 1
            time.sleep(RECONNECT_PAUSE)
            continue
        with closing(client):
            try:
                while not done.is_set():
                    outcomes[read(client)] += 1
            except OSError:
                outcomes["lost their connection"] += 1
    return outcomes


def read(client: Client) -> str:
    try:
        client.query(READ)
    except SqlError as error:
        return f"got {error}"
    return "reads succeeded"
