"""A payment consumer gets one fault after another, each in the middle of a transaction."""

import socket
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from threading import Thread

from rig import Client, Endpoint, RigError, Server, SqlError, wait_until
from rig.amqp import Connection, ack, amqp_url, publish, requeue
from rig.process import HOST, program

from .common import Demo

DROPS = 6
ORDERS = 30

# Only `handled` has a key, so nothing but the consumer's own check prevents a second charge.
SCHEMA = """
    CREATE TABLE handled (key int PRIMARY KEY);
    CREATE TABLE charges (number int);
    CREATE TABLE outbox (number int, event text);
"""

SETTINGS = """
    postgres = {{ listen = "{host}:{postgres_listen}", servers = ["{host}:{postgres}"] }}
    [amqp]
    listen = "{host}:{amqp_listen}"
    servers = ["{host}:{amqp}"]
    patient = {{ first_pause = "100ms", max_pause = "400ms" }}
    queues = [{{ match = "payments.*", depends_on = ["postgres"] }}]
"""


class Consumer(Thread):
    """It nacks an order that fails, and has no code to retry or reconnect."""

    def __init__(self, endpoint: Endpoint, broker_port: int, queue: str) -> None:
        super().__init__(daemon=True)
        self.db, self.broker = Client(endpoint), Connection(broker_port)
        self.broker.declare(queue)
        self.broker.consume(queue, prefetch=1)
        self.outcomes: Counter[str] = Counter()
        self.failure: Exception | None = None
        self.start()

    def run(self) -> None:
        with closing(self.db), closing(self.broker):
            try:
                while True:
                    order = self.broker.delivery()
                    outcome = self.charge(int(order.body))
                    self.outcomes[outcome] += 1
                    self.broker.send(requeue(order.tag) if outcome == "failed" else ack(order.tag))
            except (OSError, RigError) as error:
                self.failure = error

    def charge(self, number: int) -> str:
        try:
            self.db.query("BEGIN")
            claim = f"INSERT INTO handled VALUES ({number}) ON CONFLICT DO NOTHING RETURNING key"
            is_new = self.db.query(claim)
            if is_new:
                self.db.query(f"INSERT INTO charges VALUES ({number})")
                self.db.query(f"INSERT INTO outbox VALUES ({number}, 'charged')")
            self.db.query("COMMIT")
        except SqlError:
            self.db.query("ROLLBACK")
            return "failed"
        return "charged" if is_new else "repeated"

    def close(self) -> None:
        with suppress(OSError):
            self.broker.socket.shutdown(socket.SHUT_RDWR)


class Payments:
    """One side's consumer, with its database and its queue."""

    def __init__(self, demo: Demo, server: Endpoint, ports: tuple[int, int]) -> None:
        self.demo, self.server, self.queue = demo, server, f"payments.{server.database}"
        self.query(SCHEMA)
        self.consumer = Consumer(replace(server, port=ports[0]), ports[1], self.queue)

    def query(self, sql: str) -> list[str]:
        with closing(Client(self.server)) as client:
            return client.query(sql)

    def blocked(self, other_than: str = "0") -> str | None:
        """Waits for the consumer to be held up, and gives its backend. None if it has died."""
        sql = (
            "SELECT pid FROM pg_stat_activity WHERE datname = current_database()"
            f" AND wait_event_type = 'Lock' AND pid <> {other_than}"
        )
        wait_until("an order", lambda: bool(self.consumer.failure or self.query(sql)))
        return next(iter(self.query(sql)), None)

    @contextmanager
    def mid_transaction(self, numbers: range) -> Iterator[None]:
        """Places orders, and holds the consumer between the first one's charge and its event."""
        with (
            closing(Client(self.server)) as holder,
            closing(Connection(self.demo.broker.port)) as publisher,
        ):
            holder.query("BEGIN; LOCK TABLE outbox")
            publisher.select_confirms()
            for number in numbers:
                publisher.send(publish(self.queue, b"%d" % number, True))
                publisher.confirm()
            self.blocked()
            yield

    def drop_connections(self) -> None:
        backend: str | None = "0"
        for _ in range(DROPS):
            if backend := backend and self.blocked(other_than=backend):
                self.query(f"SELECT pg_terminate_backend({backend})")

    def wait_for(self, count: int) -> None:
        def is_over() -> bool:
            return bool(self.consumer.failure) or self.consumer.outcomes["charged"] >= count

        wait_until(f"{count} orders to be charged", is_over)

    def report(self) -> list[str]:
        [charged], [charges], [events] = (
            self.query(f"SELECT count({what}) FROM {table}")
            for what, table in [("DISTINCT number", "charges"), ("*", "charges"), ("*", "outbox")]
        )
        url = amqp_url(self.demo.broker.port)
        parked = self.demo.broker_proxy.command("dlq", "count", self.queue, "--url", url)
        failure, outcomes = self.consumer.failure, self.consumer.outcomes
        return [
            f"the consumer died: {failure}"
            if failure
            else f"the consumer is still running. Nacks: {outcomes['failed']}."
            f" Duplicates skipped: {outcomes['repeated']}",
            f"{charged} of {ORDERS} orders charged: {charges} charges, {events} events,"
            f" {parked} parked",
        ]


def payments(demo: Demo) -> None:
    """Payments. 6 dropped database connections, then SIGKILL for Postgres and for RabbitMQ."""
    port_pairs = [(demo.postgres.port, demo.broker.port), start_riprap(demo)]
    runs = [
        Payments(demo, side.server, ports)
        for side, ports in zip(demo.sides, port_pairs, strict=True)
    ]

    @contextmanager
    def mid_transaction(numbers: range) -> Iterator[None]:
        with ExitStack() as locks:
            for run in runs:
                locks.enter_context(run.mid_transaction(numbers))
            yield
        for run in runs:
            run.wait_for(numbers.stop)

    with mid_transaction(range(1)):
        for run in runs:
            run.drop_connections()
    with mid_transaction(range(1, ORDERS // 2)):
        demo.postgres.crash()
        demo.postgres.start()
    with mid_transaction(range(ORDERS // 2, ORDERS)):
        demo.broker.crash()
        demo.broker.start()
    demo.show(run.report() for run in runs)
    for run in runs:
        run.consumer.close()


def start_riprap(demo: Demo) -> tuple[int, int]:
    """One riprap for both servers, so that it knows why the consumer fails. Gives its ports."""
    rig = demo.postgres.rig
    riprap, postgres_port = Server(rig, "riprap"), rig.reserve_port()
    settings = SETTINGS.format(
        host=HOST,
        postgres_listen=postgres_port,
        postgres=demo.postgres.port,
        amqp_listen=riprap.port,
        amqp=demo.broker.port,
    )
    file = rig.write("payments.toml", settings)
    riprap.launch([program("RIPRAP_BIN"), "run", "--config", file], None)
    return postgres_port, riprap.port
