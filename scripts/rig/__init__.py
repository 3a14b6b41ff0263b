"""Private servers on loopback, for the demo, the drills and the benchmark."""

from .client import Client, FatalError, SqlError
from .ledger import Ledger, Write
from .link import Link
from .postgres import Endpoint, Postgres, pg_program
from .process import HTTP, TIMEOUT, Command, Rig, RigError, Server, open_rig, output_of, wait_until
from .proxies import HaProxy, PgBouncer, Riprap, Runtime
from .rabbitmq import RabbitMq

__all__ = [
    "HTTP",
    "TIMEOUT",
    "Client",
    "Command",
    "Endpoint",
    "FatalError",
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
    "SqlError",
    "Write",
    "open_rig",
    "output_of",
    "pg_program",
    "wait_until",
]
