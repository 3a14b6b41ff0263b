"""Checks that the riprap in RIPRAP_BIN passes on a query and a message, and shows its page."""

from contextlib import closing
from dataclasses import replace
from urllib.parse import urljoin

from rig import HTTP, Postgres, RabbitMq, RigError, Riprap, amqp, open_rig, output_of, pg_program


def query(riprap: Riprap, postgres: Postgres) -> bool:
    url = replace(postgres.create_database("app"), port=riprap.port).url
    return output_of([pg_program("psql"), "-XAt", "--command=SELECT 6 * 7", url]) == "42"


def page(riprap: Riprap) -> bool:
    with HTTP.open(urljoin(riprap.metrics_url, "/")) as answer:
        return b"<title>" in answer.read()


def message(riprap: Riprap) -> bool:
    with closing(amqp.Connection(riprap.port)) as connection:
        connection.declare("orders")
        connection.consume("orders", prefetch=1)
        connection.send(amqp.publish("orders", b"order 17", persistent=True))
        return connection.delivery().body == b"order 17"


def main() -> None:
    with open_rig() as rig:
        broker, postgres = RabbitMq(rig), Postgres(rig, "scram-sha-256")
        broker.wait()
        for_postgres, for_amqp = Riprap(rig, postgres), Riprap(rig, broker)
        served = {
            "a query": query(for_postgres, postgres),
            "the status page": page(for_postgres),
            "a message": message(for_amqp),
        }
        if wrong := [what for what, is_right in served.items() if not is_right]:
            raise RigError(f"riprap gave a wrong answer for {' and '.join(wrong)}")
        print(f"riprap {for_postgres.version()} served {', '.join(served)}")


main()
