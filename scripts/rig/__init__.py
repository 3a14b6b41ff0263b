"""Private servers on loopback, for the demo, the drills and the benchmark."""

from .ledger import Ledger, Write
from .link import Link
from .postgres import Endpoint, Postgres, pg_program
from .process import TIMEOUT, Command, Rig, RigError, Server, open_rig, output_of, wait_until
from .proxies import HaProxy, PgBouncer, Riprap, Runtime
from .rabbitmq import RabbitMq

__all__ = [
    "TIMEOUT",
    "Command",
    "Endpoint",
    "HaProxy",
    "Ledger",
    "Link",
    "PgBouncer",
    "Postgres",
    "RabbitMq",
    "Rig",
    "RigError",
    "Riprap",
    "Runtime",
    "Server",
    "Write",
    "open_rig",
    "output_of",
    "pg_program",
    "wait_until",
]
