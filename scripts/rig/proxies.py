"""riprap, PgBouncer and HAProxy, each with one worker and no TLS toward the server."""

import json
import re

from .postgres import USER, Postgres
from .process import HOST, SERVER_USER, Rig, RigError, Server, output_of, program
from .rabbitmq import RabbitMq


class Riprap(Server):
    """`settings` are keys of [postgres] or [amqp], whichever `server` speaks."""

    def __init__(self, rig: Rig, server: Postgres | RabbitMq, **settings: str | int) -> None:
        super().__init__(rig, "riprap")
        table = "postgres" if isinstance(server, Postgres) else "amqp"
        admin = f"{HOST}:{rig.reserve_port()}"
        self.metrics_url = f"http://{admin}/metrics"
        keys = {
            "runtime.workers": 1,
            "admin.listen": admin,
            f"{table}.listen": f"{HOST}:{self.port}",
            f"{table}.servers": [f"{HOST}:{server.port}"],
            f"{table}.server_tls.mode": "disable",
            **{f"{table}.{key}": value for key, value in settings.items()},
        }
        text = "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())
        self.launch([program("RIPRAP_BIN"), "run", "--config", rig.write("proxy.toml", text)], None)

    def version(self) -> str:
        return self.command("--version").split()[-1]

    def command(self, *arguments: str) -> str:
        return output_of([program("RIPRAP_BIN"), *arguments])


class PgBouncer(Server):
    """In transaction mode."""

    def __init__(self, rig: Rig, postgres: Postgres, pool_size: int) -> None:
        super().__init__(rig, "pgbouncer")
        # Given a plain password instead, it would derive the key again at each login.
        verifier = postgres.sql(f"SELECT passwd FROM pg_shadow WHERE usename = '{USER}'")
        keys = {
            "listen_addr": HOST,
            "listen_port": self.port,
            "unix_socket_dir": "",
            "auth_type": "scram-sha-256",
            "auth_file": rig.write("userlist.txt", f'"{USER}" "{verifier}"\n'),
            "pool_mode": "transaction",
            "default_pool_size": pool_size,
            "max_client_conn": 1000,
            "client_tls_sslmode": "disable",
            "server_tls_sslmode": "disable",
            "log_connections": 0,
            "log_disconnections": 0,
        }
        self.shares_prepared_statements = tuple(map(int, self.version().split("."))) >= (1, 21)
        if self.shares_prepared_statements:
            keys["max_prepared_statements"] = 200
        text = f"[databases]\n* = host={HOST} port={postgres.port}\n[pgbouncer]\n"
        text += "".join(f"{key} = {value}\n" for key, value in keys.items())
        self.launch([program("PGBOUNCER"), rig.write("pgbouncer.ini", text)], SERVER_USER)

    def version(self) -> str:
        found = re.match(
            r"PgBouncer (\d+(?:\.\d+)+)", output_of([program("PGBOUNCER"), "--version"])
        )
        if found is None:
            raise RigError("PGBOUNCER names a program that is not PgBouncer")
        return found[1]


class HaProxy(Server):
    """A TCP relay, which copies bytes and understands none of them."""

    def __init__(self, rig: Rig, server: Server) -> None:
        super().__init__(rig, "haproxy")
        lines = [
            "global",
            "nbthread 1",
            "maxconn 100",
            # At its default of 16 kB, it would spend four times the calls on a large body.
            "tune.bufsize 65536",
            "listen relay",
            "mode tcp",
            *(f"timeout {side} 1h" for side in ("connect", "client", "server")),
            f"bind {HOST}:{self.port}",
            f"server only {HOST}:{server.port}",
        ]
        file = rig.write("haproxy.cfg", "\n".join(lines) + "\n")
        self.launch([program("HAPROXY"), "-db", "-f", file], None)

    def version(self) -> str:
        return output_of([program("HAPROXY"), "-v"]).split()[2]
