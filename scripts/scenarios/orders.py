"""Postgres is killed under writers with no retry code, and their ledgers are then checked."""

import itertools
import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from datetime import datetime
from threading import Event

from rig import Client, Ledger, SqlError, Write
from rig.ledger import WRITES, WRONG_STOCK

from .common import Demo, Side

WRITERS = 8
CRASHES = 2
PRODUCTS = 8
LOAD_SECONDS = 1.5
OUTAGE_SECONDS = 1
PAUSE_AFTER_ERROR = 0.1

SCHEMA = f"""
    CREATE TABLE orders (id serial PRIMARY KEY, key text, created_at timestamptz DEFAULT now());
    CREATE TABLE items (id serial PRIMARY KEY, order_id int REFERENCES orders, product int);
    CREATE TABLE receipts (id serial PRIMARY KEY, key text, created_at timestamptz DEFAULT now());
    CREATE TABLE stock (id int PRIMARY KEY, quantity int);
    INSERT INTO stock SELECT generate_series(1, {PRODUCTS}), 0;
"""

numbers = itertools.count()


def orders(demo: Demo) -> None:
    """Writers with no retry code. 8 of them place orders, and Postgres gets SIGKILL twice."""
    ledgers = {side: Ledger() for side in demo.sides}
    for side in demo.sides:
        with closing(Client(side.endpoint)) as client:
            client.query(SCHEMA)
    done = Event()
    with ThreadPoolExecutor(len(ledgers) * WRITERS) as threads:
        try:
            writers = [
                threads.submit(run_writer, side, ledger, done)
                for side, ledger in [*ledgers.items()] * WRITERS
            ]
            demo.crash_postgres(LOAD_SECONDS, OUTAGE_SECONDS, CRASHES)
        finally:
            done.set()
    for writer in writers:
        writer.result()
    demo.show(report(side, ledger) for side, ledger in ledgers.items())


def insert(client: Client, table: str, key: str) -> Write:
    sql = f"INSERT INTO {table} (key) VALUES ('{key}') RETURNING id, created_at"
    [[number, created_at]] = client.rows(sql)
    return Write(key, milliseconds(created_at), (int(number),))


def milliseconds(timestamp: str) -> int:
    """Before 3.11, Python's `fromisoformat` refuses some of Postgres's timestamps."""
    pattern = "%Y-%m-%d %H:%M:%S.%f%z" if "." in timestamp else "%Y-%m-%d %H:%M:%S%z"
    return int(datetime.strptime(f"{timestamp}00", pattern).timestamp() * 1000)


def place_order(client: Client, key: str) -> Write:
    product = random.randint(1, PRODUCTS)
    client.query("BEGIN")
    try:
        order = insert(client, "orders", key)
        item = f"({order.ids[0]}, {product})"
        items = client.query(
            f"INSERT INTO items (order_id, product) VALUES {item}, {item} RETURNING id"
        )
        client.query(f"UPDATE stock SET quantity = quantity - 1 WHERE id = {product}")
    except SqlError:
        client.query("ROLLBACK")
        raise
    client.query("COMMIT")
    return Write(key, order.created_ms, (*order.ids, *map(int, items)))


def save_receipt(client: Client, key: str) -> Write:
    """One statement, outside a transaction."""
    return insert(client, "receipts", key)


def run_writer(side: Side, ledger: Ledger, done: Event) -> None:
    """Like a connection pool, it replaces a lost connection, but never sends a write again."""
    while not done.is_set():
        try:
            client = Client(side.endpoint)
        except OSError:
            ledger.failed(str(next(numbers)), "", "could not connect")
        else:
            with closing(client), suppress(OSError):
                while not done.is_set():
                    attempt(place_order, client, ledger)
                    attempt(save_receipt, client, ledger)
        done.wait(PAUSE_AFTER_ERROR)


def attempt(work: Callable[[Client, str], Write], client: Client, ledger: Ledger) -> None:
    key = str(next(numbers))
    try:
        ledger.written(work(client, key))
    except SqlError as error:
        ledger.failed(key, error.code, f"got {error}")
    except OSError:
        ledger.failed(key, "", "lost their connection")
        raise


def report(side: Side, ledger: Ledger) -> list[str]:
    with closing(Client(side.server)) as client:
        writes, stock = client.query(WRITES), client.query(WRONG_STOCK)
    errors = ledger.errors()
    kinds = ", ".join(f"{count} {message}" for (_, message), count in errors.most_common())
    faults = ledger.faults(writes, stock)
    lines = [
        f"{ledger.count()} writes succeeded, {errors.total()} failed{kinds and ': '}{kinds}",
        *(faults or ["each success is stored once, with the ids and the time that its writer saw"]),
    ]
    if stored := ledger.stored_despite_error(writes):
        lines.append(f"{stored} of the failed writes are stored too, and no writer can tell which")
    return lines
