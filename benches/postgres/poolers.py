"""PgBouncer and riprap, set up on the same terms."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from common.meter import Meter
from common.row import RIPRAP, Contender, Stage
from rig import Endpoint, PgBouncer, Rig, RigError, Riprap, Runtime, Server
from rig.postgres import USER

from .server import SharedPostgres, psql, shared_postgres

DIRECT, PGBOUNCER = "direct", "PgBouncer"
POOL_SIZE = 16


@dataclass(frozen=True)
class Terms:
    # Otherwise clients give their password in clear, as riprap asks by default.
    scram: bool = True
    # On both sides.
    tls: bool = False
    direct: bool = False
    scale: int = 1
    # Says why PgBouncer cannot run the row, if it cannot.
    obstacle: Callable[[PgBouncer], str | None] = lambda _: None


IN_CLEAR = Terms(scram=False)

# Given a connection string, works for about that many seconds.
Workload = Callable[[str, Meter, float], None]


def postgres_for(stage: Stage) -> SharedPostgres:
    postgres = shared_postgres(stage.shared)
    stage.versions["Postgres"] = postgres.version()
    return postgres


def start_pgbouncer(stage: Stage, rig: Rig, terms: Terms) -> PgBouncer:
    postgres = shared_postgres(stage.shared)
    settings: dict[str, str | int] = {
        "default_pool_size": POOL_SIZE,
        "auth_type": "scram-sha-256" if terms.scram else "plain",
        "auth_file": users_file(rig, postgres, terms),
    }
    if terms.tls:
        settings |= {
            "client_tls_sslmode": "require",
            "client_tls_cert_file": str(postgres.certificate),
            "client_tls_key_file": str(postgres.key),
            "server_tls_sslmode": "require",
        }
    pgbouncer = PgBouncer(rig, postgres, **settings)
    stage.versions[PGBOUNCER] = pgbouncer.version()
    return pgbouncer


def start_riprap(stage: Stage, rig: Rig, terms: Terms) -> Riprap:
    postgres = shared_postgres(stage.shared)
    settings: dict[str, str | int] = {"max_connections": POOL_SIZE}
    if terms.scram:
        settings |= {"auth.method": "scram", "auth.users_file": users_file(rig, postgres, terms)}
    if terms.tls:
        settings |= {
            "tls.cert": str(postgres.certificate),
            "tls.key": str(postgres.key),
            "server_tls.mode": "require",
        }
    return Riprap(rig, postgres, Runtime(wrapper=stage.wrapper), **settings)


def users_file(rig: Rig, postgres: SharedPostgres, terms: Terms) -> str:
    """Holds the form of the secret that spares a proxy deriving a key at each login."""
    secret = postgres.verifier if terms.scram else postgres.password
    return str(rig.write("userlist.txt", f'"{USER}" "{secret}"\n'))


def contenders(workload: Workload, terms: Terms, stage: Stage) -> list[Contender]:
    database = postgres_for(stage).tables(terms.scale)
    pgbouncer = start_pgbouncer(stage, stage.room(), terms)
    ways: dict[str, Server | None] = {DIRECT: None} if terms.direct else {}
    if obstacle := terms.obstacle(pgbouncer):
        stage.notes.append(obstacle)
    else:
        ways[PGBOUNCER] = pgbouncer
    ways[RIPRAP] = start_riprap(stage, stage.room(), terms)

    urls = {name: url(database, proxy, terms) for name, proxy in ways.items()}
    if terms.tls:
        stage.notes.append(f"Both sides use {common_cipher(urls)}.")

    def contender(name: str) -> Contender:
        return Contender(name, lambda *run: workload(urls[name], *run), ways[name])

    return [contender(name) for name in ways]


def url(database: Endpoint, proxy: Server | None, terms: Terms) -> str:
    endpoint = replace(database, port=proxy.port) if proxy else database
    return f"{endpoint.url}?sslmode={'require' if terms.tls else 'disable'}&gssencmode=disable"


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
