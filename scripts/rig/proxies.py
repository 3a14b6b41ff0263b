"""riprap and PgBouncer, each with one worker and no TLS toward the server."""

import json
import re

from .postgres import USER, Postgres
from .process import HOST, SERVER_USER, Rig, RigError, Server, output_of, program


class Riprap(Server):
    """`settings` are keys of [postgres]."""

    def __init__(self, rig: Rig, postgres: Postgres, **settings: str | int) -> None:
        super().__init__(rig, "riprap")
        admin = f"{HOST}:{rig.reserve_port()}"
        self.metrics_url = f"http://{admin}/metrics"
        keys = {
            "runtime.workers": 1,
            "admin.listen": admin,
            "postgres.listen": f"{HOST}:{self.port}",
            "postgres.servers": [f"{HOST}:{postgres.port}"],
            "postgres.server_tls.mode": "disable",
            **{f"postgres.{key}": value for key, value in settings.items()},
        }
        text = "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())
        self.launch([program("RIPRAP_BIN"), "run", "--config", rig.write("proxy.toml", text)], None)

    def version(self) -> str:
        return output_of([program("RIPRAP_BIN"), "--version"]).split()[-1]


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
