"""The Postgres rows and their goals. To add a row, add a line to `ROWS`.

The number in a row's name is its count of clients, pools or workers.
"""

from dataclasses import replace
from functools import partial
from operator import sub

from common.row import Goal, Row
from rig import PgBouncer

from . import continuity, distant, scale, survey
from .copying import copy_in, copy_out
from .outage import outage
from .pgbench import pgbench
from .poolers import CLEARTEXT, PGBOUNCER, ProxyConfig, Workload, contenders

CPU = Goal("CPU per transaction, against PgBouncer", "cpu_us", PGBOUNCER, at_most=1)
ALL_CORES = Goal(
    "CPU per transaction with a thread per core, against PgBouncer", "cpu_us", PGBOUNCER
)
RATE = Goal("Throughput, against PgBouncer", "per_second", PGBOUNCER, at_least=1, allows_noise=True)
P99 = Goal("p99 latency, against PgBouncer", "p99_ms", PGBOUNCER, at_most=1, allows_noise=True)
TENANTS = Goal("Throughput, against PgBouncer's `settings`", "per_second", PGBOUNCER, at_least=0.85)
# Leaves room for the queries that either proxy sends on a timer.
NO_MORE_TRIPS = 0.05
TRIPS = Goal(
    "Extra round trips per transaction, against PgBouncer",
    "round_trips",
    PGBOUNCER,
    at_most=NO_MORE_TRIPS,
    unit="",
    compare=sub,
)
ONE_MORE_TRIP = replace(TRIPS, at_most=1 + NO_MORE_TRIPS)
DISTANT_RATE = Goal("Throughput over a 1 ms link, against PgBouncer", "per_second", PGBOUNCER)
BULK = Goal("CPU per megabyte, against PgBouncer", "cpu_us", PGBOUNCER, at_most=0.6)
LOGINS = Goal("New connections a second, against PgBouncer", "per_second", PGBOUNCER, at_least=1)
MEMORY = Goal("Memory per idle client", "kb", None, at_most=1.5, unit=" kB")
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


def row(name: str, workload: Workload, config: ProxyConfig, *goals: Goal) -> Row:
    return Row(name, partial(contenders, workload, config), goals, [*POSTGRES, "pgbouncer"])


def bench(clients: int, options: str) -> Workload:
    """pgbench runs in this folder, so `options` can name the SQL files here."""
    return partial(pgbench, clients, options)


def switched(name: str, workload: Workload, scale: int, *goals: Goal) -> Row:
    set_up = partial(continuity.contenders, workload, ProxyConfig(scale=scale))
    return Row(f"continuity-{name}", set_up, goals, POSTGRES)


def over_link(name: str, workload: Workload, config: ProxyConfig, trips: Goal = TRIPS) -> Row:
    set_up = partial(distant.contenders, workload, config)
    return Row(f"link-{name}", set_up, [trips, DISTANT_RATE], [*POSTGRES_AND_STUB, "pgbouncer"])


def queries(cpu: float) -> list[Goal]:
    return [replace(CPU, at_most=cpu), RATE, P99]


WITH_DIRECT = ProxyConfig(direct=True)
# As many branches as pooled connections, so that they do not all wait for one row's lock.
FOR_TPCB = ProxyConfig(scale=16)
# With the most CPU that riprap may use without TLS, as a share of PgBouncer's.
MAIN = [
    ("simple-64", bench(64, "-n -S -M simple"), ProxyConfig(), 0.7),
    ("extended-64", bench(64, "-n -S -M extended"), ProxyConfig(), 0.7),
    ("prepared-64", bench(64, "-n -S -M prepared"), ProxyConfig(skip_reason=too_old), 0.7),
    ("simple-1", bench(1, "-n -S -M simple"), ProxyConfig(), 0.95),
    ("tpcb-64", bench(64, "-b tpcb-like"), FOR_TPCB, 0.95),
]
SETTINGS, BY_SET, BY_FUNCTION = (
    bench(64, f"-n -f {name}.sql -D fresh=1")
    for name in ("settings", "tenants", "tenants_by_function")
)
# PgBouncer would show one client's `app.tenant` to another, so its clients only name themselves.
FOR_TENANTS = ProxyConfig(direct=True, schema="set_tenant", for_pgbouncer=SETTINGS)

ROWS = [
    *(row(n, load, replace(config, direct=True), *queries(cpu)) for n, load, config, cpu in MAIN),
    *(row(f"{n}-tls", load, replace(config, tls=True), *queries(1)) for n, load, config, _ in MAIN),
    row("all-cores-64", bench(64, "-n -S"), replace(WITH_DIRECT, workers=0), ALL_CORES),
    row("extended-1", bench(1, "-n -S -M extended"), WITH_DIRECT, replace(CPU, at_most=0.95)),
    row("settings-64", SETTINGS, WITH_DIRECT, CPU, RATE),
    row("tenants-64", BY_SET, replace(FOR_TENANTS, schema=""), TENANTS),
    row("tenants-64-function", BY_FUNCTION, FOR_TENANTS, TENANTS),
    over_link("simple-64", bench(64, "-n -S -M simple"), ProxyConfig()),
    over_link("extended-64", bench(64, "-n -S -M extended"), ProxyConfig()),
    over_link("tpcb-64", bench(64, "-b tpcb-like"), FOR_TPCB),
    over_link("write-64", bench(64, "-n -f lone_write.sql"), ProxyConfig(), ONE_MORE_TRIP),
    over_link("settings-64", SETTINGS, ProxyConfig()),
    over_link("tenants-64-function", BY_FUNCTION, FOR_TENANTS),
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
