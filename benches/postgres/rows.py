"""The workloads. To add one, add a line."""

from dataclasses import dataclass
from enum import Enum


class Needs(Enum):
    """What a pooler must do to run a row. The value says why PgBouncer may not."""

    PREPARED_STATEMENTS = "PgBouncer shares prepared statements from 1.21; set PGBOUNCER to one"
    CUSTOM_SETTINGS = "PgBouncer would show one client's app.tenant to another"


@dataclass(frozen=True)
class Row:
    name: str
    clients: int
    # For pgbench, which runs in this folder.
    options: str
    needs: Needs | None = None


ROWS = [
    Row("simple-1", 1, "-n -S -M simple"),
    Row("simple-64", 64, "-n -S -M simple"),
    Row("extended-1", 1, "-n -S -M extended"),
    Row("extended-64", 64, "-n -S -M extended"),
    Row("prepared-64", 64, "-n -S -M prepared", Needs.PREPARED_STATEMENTS),
    Row("tpcb-64", 64, "-b tpcb-like"),
    Row("1mb-4", 4, "-n -f megabyte.sql"),
    Row("settings-64", 64, "-n -f settings.sql -D fresh=1"),
    Row("tenants-64", 64, "-n -f tenants.sql -D fresh=1", Needs.CUSTOM_SETTINGS),
]
