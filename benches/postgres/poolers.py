"""PgBouncer and riprap, with equivalent settings."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from common.meter import Meter
from common.row import RIPRAP, Contender, RowContext
from rig import Endpoint, PgBouncer, Rig, RigError, Riprap, Runtime, Server
from rig.postgres import USER

from .server import SharedPostgres, psql, shared_postgres

DIRECT, PGBOUNCER = "direct", "PgBouncer"
POOL_SIZE = 16

# Takes a connection string, and runs for about the given number of seconds.
Workload = Callable[[str, Meter, float], None]


@dataclass(frozen=True)
class ProxyConfig:
    # Otherwise clients send a cleartext password, as riprap asks by default.
    scram: bool = True
    # TLS both from clients and to the server.
    tls: bool = False
    # Whether to measure direct connections too, where each client has its own backend.
    direct: bool = False
    # riprap's threads. 0 is its default, one for each core.
    workers: int = 1
    # pgbench's scale factor.
    scale: int = 1
    # The stem of a SQL file here that adds to pgbench's tables.
    schema: str = ""
    # Says why PgBouncer cannot run the row, if it cannot.
    skip_reason: Callable[[PgBouncer], str | None] = lambda _: None
    # What PgBouncer runs instead, if it would get the row's own workload wrong.
    for_pgbouncer: Workload | None = None

    def workload(self, contender: str, usual: Workload) -> Workload:
        return self.for_pgbouncer if self.for_pgbouncer and contender == PGBOUNCER else usual


CLEARTEXT = ProxyConfig(scram=False)


def postgres_for(context: RowContext) -> SharedPostgres:
    postgres = shared_postgres(context.shared)
    context.versions["Postgres"] = postgres.version()
    return postgres


def start_pgbouncer(
    context: RowContext, rig: Rig, config: ProxyConfig, link: Server | None = None
) -> PgBouncer:
    postgres = shared_postgres(context.shared)
    settings: dict[str, str | int] = {
        "default_pool_size": POOL_SIZE,
        "auth_type": "scram-sha-256" if config.scram else "plain",
        "auth_file": users_file(rig, postgres, config),
    }
    if config.tls:
        settings |= {
            "client_tls_sslmode": "require",
            "client_tls_cert_file": str(postgres.certificate),
            "client_tls_key_file": str(postgres.key),
            "server_tls_sslmode": "require",
        }
    pgbouncer = PgBouncer(rig, link or postgres, **settings)
    context.versions[PGBOUNCER] = pgbouncer.version()
    return pgbouncer


def start_riprap(
    context: RowContext,
    rig: Rig,
    config: ProxyConfig,
    link: Server | None = None,
    /,
    **extra: str | int,
) -> Riprap:
    postgres = shared_postgres(context.shared)
    settings: dict[str, str | int] = {"max_connections": POOL_SIZE, **extra}
    if config.scram:
        settings |= {"auth.method": "scram", "auth.users_file": users_file(rig, postgres, config)}
    if config.tls:
        settings |= {
            "tls.cert": str(postgres.certificate),
            "tls.key": str(postgres.key),
            "server_tls.mode": "require",
        }
    return Riprap(rig, link or postgres, Runtime(config.workers, context.wrapper), **settings)


def users_file(rig: Rig, postgres: SharedPostgres, config: ProxyConfig) -> str:
    """Writes the secret in the form that saves a proxy from deriving a key at each login."""
    secret = postgres.verifier if config.scram else postgres.password
    return str(rig.write("userlist.txt", f'"{USER}" "{secret}"\n'))


def contenders(workload: Workload, config: ProxyConfig, context: RowContext) -> list[Contender]:
    database = postgres_for(context).tables(config.scale, config.schema)
    pgbouncer = start_pgbouncer(context, context.proxy_rig(), config)
    proxies: dict[str, Server | None] = {DIRECT: None} if config.direct else {}
    if skip_reason := config.skip_reason(pgbouncer):
        context.notes.append(skip_reason)
    else:
        proxies[PGBOUNCER] = pgbouncer
    proxies[RIPRAP] = start_riprap(context, context.proxy_rig(), config)

    urls = {name: url(database, proxy, config) for name, proxy in proxies.items()}
    if config.tls:
        context.notes.append(f"Both sides use {common_cipher(urls)}.")

    def contender(name: str) -> Contender:
        return Contender(name, partial(config.workload(name, workload), urls[name]), proxies[name])

    return [contender(name) for name in proxies]


def url(database: Endpoint, proxy: Server | None, config: ProxyConfig) -> str:
    endpoint = replace(database, port=proxy.port) if proxy else database
    return f"{endpoint.url}?sslmode={'require' if config.tls else 'disable'}&gssencmode=disable"


def common_cipher(urls: dict[str, str]) -> str:
    """Asks the client and the server what they agreed with each proxy."""
    ask = "SELECT version, cipher FROM pg_stat_ssl WHERE pid = pg_backend_pid()"
    agreed = {
        f"{name} with the {side}": " with ".join(re.findall(r"\bTLS[v_][\w.]+", psql(url, command)))
        for name, url in urls.items()
        for side, command in [("client", r"\conninfo"), ("server", ask)]
    }
    first, *others = set(agreed.values())
    if others or " with " not in first:
        raise RigError(f"the proxies do not use the same TLS 1.3 cipher: {agreed}")
    return first
