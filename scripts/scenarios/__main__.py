"""Shows eight failures on a private Postgres and RabbitMQ, with and without riprap."""

import argparse
import signal
import time
from contextlib import closing
from dataclasses import replace

from rig import Client, Postgres, RabbitMq, Riprap, open_rig
from rig.amqp import amqp_url

from .common import Demo, Side
from .crash import crash
from .many_clients import many_clients
from .orders import orders
from .payments import payments
from .poison import SCHEDULE, poison
from .waits import abandoned_transaction, runaway_query, stuck_lock

# Each one's docstring is its heading.
SCENARIOS = [
    orders,
    stuck_lock,
    runaway_query,
    abandoned_transaction,
    many_clients,
    crash,
    poison,
    payments,
]

TIMEOUTS = {"lock_timeout": "1s", "query_timeout": "2s", "idle_in_transaction_timeout": "2s"}

SCHEMA = """
    CREATE TABLE accounts (id int PRIMARY KEY, balance int);
    INSERT INTO accounts VALUES (1, 0);
"""


def make_sides(postgres: Postgres, riprap: Riprap) -> list[Side]:
    sides = []
    for name, port in ("direct", postgres.port), ("riprap", riprap.port):
        server = postgres.create_database(name)
        with closing(Client(server)) as client:
            client.query(SCHEMA)
        sides.append(Side(name, replace(server, port=port), server))
    return sides


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/demo", description=__doc__)
    parser.add_argument("--stay", action="store_true", help="leave everything running until Ctrl-C")
    stay = parser.parse_args().stay

    start = time.monotonic()
    with open_rig() as rig:
        # It boots while the first scenarios run.
        broker = RabbitMq(rig)
        postgres = Postgres(rig, "password", max_connections=100, timezone="UTC")
        riprap = Riprap(rig, postgres, **TIMEOUTS)
        demo = Demo(postgres, make_sides(postgres, riprap), broker, Riprap(rig, broker, **SCHEDULE))
        print(f"Postgres {postgres.version()}, and riprap {riprap.version()} with short timeouts:")
        print(", ".join(f"{key} = {value}" for key, value in TIMEOUTS.items()))
        for number, scenario in enumerate(SCENARIOS, 1):
            print(f"\n{number}. {scenario.__doc__}")
            scenario(demo)
            # What a direct client gave up on is still running.
            postgres.sql(
                "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = 'direct'"
            )
        print(f"\nThat took {time.monotonic() - start:.0f} s.")
        if stay:
            side = demo.sides[-1]
            print("\nEverything stays up until Ctrl-C.")
            print(f"   riprap   psql {side.endpoint.url}")
            print(f"   direct   psql {side.server.url}")
            print(f"   riprap   {amqp_url(demo.broker_proxy.port)}")
            print(f"   direct   {amqp_url(broker.port)}")
            print(f"   metrics  {riprap.metrics_url}")
            signal.pause()


main()
