"""The rows and their goals. To add one, add a line."""

from dataclasses import replace
from functools import partial

from common.row import Goal, Row
from rig import PgBouncer

from . import scale
from .copying import copy_in, copy_out
from .outage import outage
from .pgbench import pgbench
from .poolers import IN_CLEAR, PGBOUNCER, Terms, Workload, contenders

CPU = Goal("CPU per transaction, against PgBouncer", "cpu_us", PGBOUNCER, at_most=1)
QUERIES = [
    CPU,
    Goal("Throughput, against PgBouncer", "per_second", PGBOUNCER, at_least=1, allows_noise=True),
    Goal("p99 latency, against PgBouncer", "p99_ms", PGBOUNCER, at_most=1, allows_noise=True),
]
BULK = Goal("CPU per megabyte, against PgBouncer", "cpu_us", PGBOUNCER, at_most=0.6)
LOGINS = Goal("New connections a second, against PgBouncer", "per_second", PGBOUNCER, at_least=1)
MEMORY = Goal("Memory per idle client", "kb", None, at_most=2, unit=" kB")
RECOVERY = Goal("First answer after an outage", "answer_ms", None, at_most=250, unit=" ms")
GROWTH = partial(Goal, "CPU per transaction, against the smaller set-up", "cpu_us", at_most=1.2)

POSTGRES = ["postgres", "openssl"]
CROWD = [*POSTGRES, "stub"]


def too_old(pgbouncer: PgBouncer) -> str | None:
    why = "PgBouncer shares prepared statements from 1.21; set PGBOUNCER to one that does."
    return None if pgbouncer.shares_prepared_statements else why


def leaks(_: PgBouncer) -> str:
    return "PgBouncer would show one client's `app.tenant` to another."


def row(name: str, workload: Workload, terms: Terms, *goals: Goal) -> Row:
    return Row(name, partial(contenders, workload, terms), goals, [*POSTGRES, "pgbouncer"])


def bench(clients: int, options: str) -> Workload:
    """pgbench runs in this folder."""
    return partial(pgbench, clients, options)


WITH_DIRECT = Terms(direct=True)
MAIN = [
    ("simple-64", bench(64, "-n -S -M simple"), Terms()),
    ("extended-64", bench(64, "-n -S -M extended"), Terms()),
    ("prepared-64", bench(64, "-n -S -M prepared"), Terms(obstacle=too_old)),
    ("simple-1", bench(1, "-n -S -M simple"), Terms()),
    # As many branches as pooled connections, so that it is not one queue for a row.
    ("tpcb-64", bench(64, "-b tpcb-like"), Terms(scale=16)),
]

ROWS = [
    *(row(name, load, replace(terms, direct=True), *QUERIES) for name, load, terms in MAIN),
    *(row(f"{name}-tls", load, replace(terms, tls=True), *QUERIES) for name, load, terms in MAIN),
    row("extended-1", bench(1, "-n -S -M extended"), WITH_DIRECT, CPU),
    row("settings-64", bench(64, "-n -f settings.sql -D fresh=1"), WITH_DIRECT, CPU),
    row(
        "tenants-64", bench(64, "-n -f tenants.sql -D fresh=1"), Terms(direct=True, obstacle=leaks)
    ),
    row("1mb-4", bench(4, "-n -f megabyte.sql"), WITH_DIRECT, BULK),
    row("copy-in", copy_in, Terms(), BULK),
    row("copy-out", copy_out, Terms(), BULK),
    row("connect-scram", bench(8, "-n -S -C"), Terms(), LOGINS),
    row("connect-clear", bench(8, "-n -S -C"), IN_CLEAR, LOGINS),
    Row("idle-10000", scale.idle_memory, [MEMORY], [*CROWD, "pgbouncer"], most_rounds=3),
    Row("clients-10000", scale.clients, [GROWTH("1,000 clients", "10,000 clients")], CROWD),
    Row("pools-200", scale.pools, [GROWTH("20 pools", "200 pools")], CROWD),
    Row("workers-2", scale.workers, [GROWTH("1 worker", "2 workers")], ["stub"]),
    Row("outage", outage, [RECOVERY], CROWD, most_rounds=7),
]
