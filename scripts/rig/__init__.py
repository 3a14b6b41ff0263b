"""Private servers on loopback, for the demo and the benchmark."""

from .postgres import Endpoint, Postgres, pg_program
from .process import PATIENCE, Rig, RigError, Server, open_rig, output_of, wait_until
from .proxies import PgBouncer, Riprap

__all__ = [
    "PATIENCE",
    "Endpoint",
    "PgBouncer",
    "Postgres",
    "Rig",
    "RigError",
    "Riprap",
    "Server",
    "open_rig",
    "output_of",
    "pg_program",
    "wait_until",
]
