"""The Postgres rows and their goals. To add a row, add a line to `ROWS`.

The number in a row's name is its count of clients, pools or workers.
"""

from dataclasses import replace
from functools import partial
from operator import sub

from common.row import Goal, Row
from rig import PgBouncer

from . import continuity, scale, survey
from .copying import copy_in, copy_out
from .outage import outage
from .pgbench import pgbench
from .poolers import CLEARTEXT, PGBOUNCER, ProxyConfig, Workload, contenders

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
AUDIT = [
    Goal(
        "CPU per transaction, against no triggers",
        "cpu_us",
        survey.PLAIN,
        survey.AUDITED,
        at_most=1.05,
    ),
    Goal("Clients pinned by audit triggers", "pins", None, survey.AUDITED, at_most=0, unit=""),
]
FIRST_WAIT = Goal(
    "First client's extra wait for a large catalog",
    "answer_ms",
    survey.SMALL,
    survey.LARGE,
    at_most=300,
    unit=" ms",
    compare=sub,
)
UPKEEP = Goal("Share of a server core for the survey", "server_percent", None, at_most=2, unit=" %")
UNUSED = Goal("Queries to an unused database", "queries", None, at_most=0, unit="")
SWITCHED_CPU = partial(
    Goal, "CPU per transaction, against both switches off", "cpu_us", continuity.OFF
)
SWITCHED_RATE = partial(Goal, "Throughput, against both switches off", "per_second", continuity.OFF)

POSTGRES = ["postgres", "openssl"]
POSTGRES_AND_STUB = [*POSTGRES, "stub"]


def too_old(pgbouncer: PgBouncer) -> str | None:
    why = "PgBouncer shares prepared statements from 1.21; set PGBOUNCER to one that does."
    return None if pgbouncer.shares_prepared_statements else why


def leaks_settings(_: PgBouncer) -> str:
    return "PgBouncer would show one client's `app.tenant` to another."


def row(name: str, workload: Workload, config: ProxyConfig, *goals: Goal) -> Row:
    return Row(name, partial(contenders, workload, config), goals, [*POSTGRES, "pgbouncer"])


def bench(clients: int, options: str) -> Workload:
    """pgbench runs in this folder, so `options` can name the SQL files here."""
    return partial(pgbench, clients, options)


def switched(name: str, workload: Workload, scale: int, *goals: Goal) -> Row:
    set_up = partial(continuity.contenders, workload, ProxyConfig(scale=scale))
    return Row(f"continuity-{name}", set_up, goals, POSTGRES)


WITH_DIRECT = ProxyConfig(direct=True)
MAIN = [
    ("simple-64", bench(64, "-n -S -M simple"), ProxyConfig()),
    ("extended-64", bench(64, "-n -S -M extended"), ProxyConfig()),
    ("prepared-64", bench(64, "-n -S -M prepared"), ProxyConfig(skip_reason=too_old)),
    ("simple-1", bench(1, "-n -S -M simple"), ProxyConfig()),
    # As many branches as pooled connections, so that they do not all wait for one row's lock.
    ("tpcb-64", bench(64, "-b tpcb-like"), ProxyConfig(scale=16)),
]

ROWS = [
    *(row(name, load, replace(config, direct=True), *QUERIES) for name, load, config in MAIN),
    *(row(f"{name}-tls", load, replace(config, tls=True), *QUERIES) for name, load, config in MAIN),
    row("extended-1", bench(1, "-n -S -M extended"), WITH_DIRECT, CPU),
    row("settings-64", bench(64, "-n -f settings.sql -D fresh=1"), WITH_DIRECT, CPU),
    row(
        "tenants-64",
        bench(64, "-n -f tenants.sql -D fresh=1"),
        ProxyConfig(direct=True, skip_reason=leaks_settings),
    ),
    row(
        "tenants-64-function",
        bench(64, "-n -f tenants_by_function.sql -D fresh=1"),
        ProxyConfig(direct=True, schema="set_tenant", skip_reason=leaks_settings),
    ),
    Row("audit-64", survey.audit, AUDIT, POSTGRES),
    Row("survey-first", survey.first_client, [FIRST_WAIT], POSTGRES, max_rounds=7),
    Row("survey-reads", partial(survey.upkeep, False), [UPKEEP], POSTGRES, max_rounds=3),
    Row("survey-writes", partial(survey.upkeep, True), [UPKEEP], POSTGRES, max_rounds=3),
    Row("survey-unused", survey.unused, [UNUSED], POSTGRES, max_rounds=1),
    switched("select-64", bench(64, "-n -S"), 1, SWITCHED_CPU(at_most=1.03), SWITCHED_RATE()),
    switched(
        "tpcb-64", bench(64, "-b tpcb-like"), 16, SWITCHED_CPU(), SWITCHED_RATE(at_least=0.95)
    ),
    switched("write-64", bench(64, "-n -f lone_write.sql"), 1, SWITCHED_CPU(), SWITCHED_RATE()),
    # One more round trip to the server at most doubles the time that one client waits.
    switched("write-1", bench(1, "-n -f lone_write.sql"), 1, SWITCHED_RATE(at_least=0.5)),
    row("1mb-4", bench(4, "-n -f megabyte.sql"), WITH_DIRECT, BULK),
    row("copy-in", copy_in, ProxyConfig(), BULK),
    row("copy-out", copy_out, ProxyConfig(), BULK),
    # pgbench -C opens a new connection for each transaction.
    row("connect-scram", bench(8, "-n -S -C"), ProxyConfig(), LOGINS),
    row("connect-clear", bench(8, "-n -S -C"), CLEARTEXT, LOGINS),
    # pgbench polls every socket after each answer, so these rows use the client in benches/stub.
    Row("idle-10000", scale.idle_memory, [MEMORY], [*POSTGRES_AND_STUB, "pgbouncer"], max_rounds=3),
    Row(
        "clients-10000",
        scale.clients,
        [GROWTH("1,000 clients", "10,000 clients")],
        POSTGRES_AND_STUB,
    ),
    Row("pools-200", scale.pools, [GROWTH("20 pools", "200 pools")], POSTGRES_AND_STUB),
    Row("workers-2", scale.workers, [GROWTH("1 worker", "2 workers")], ["stub"]),
    Row("outage", outage, [RECOVERY], POSTGRES_AND_STUB, max_rounds=7),
]
