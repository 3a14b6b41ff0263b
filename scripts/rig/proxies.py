"""riprap, PgBouncer and HAProxy, each with one worker and no TLS unless told otherwise."""

import json
import re
from dataclasses import dataclass

from .process import HOST, HTTP, SERVER_USER, Command, Rig, RigError, Server, output_of, program
from .rabbitmq import RabbitMq


@dataclass(frozen=True)
class Runtime:
    workers: int = 1
    # A command that runs riprap's, such as a profiler.
    wrapper: Command = ()


PLAIN_RUNTIME = Runtime()


class Riprap(Server):
    """`settings` are keys of [postgres] or [amqp], whichever `server` speaks."""

    def __init__(
        self,
        rig: Rig,
        server: Server,
        runtime: Runtime = PLAIN_RUNTIME,
        /,
        **settings: str | int | list[str],
    ) -> None:
        super().__init__(rig, "riprap")
        table = "amqp" if isinstance(server, RabbitMq) else "postgres"
        admin = f"{HOST}:{rig.reserve_port()}"
        self.metrics_url = f"http://{admin}/metrics"
        keys = {
            "runtime.workers": runtime.workers,
            "admin.listen": admin,
            f"{table}.listen": f"{HOST}:{self.port}",
            f"{table}.servers": [f"{HOST}:{server.port}"],
            f"{table}.server_tls.mode": "disable",
            **{f"{table}.{key}": value for key, value in settings.items()},
        }
        text = "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())
        file = rig.write(f"proxy-{self.port}.toml", text)
        self.launch([*runtime.wrapper, program("RIPRAP_BIN"), "run", "--config", file], None)

    def version(self) -> str:
        return self.command("--version").split()[-1]

    def metrics(self) -> str:
        with HTTP.open(self.metrics_url) as response:
            return str(response.read().decode())

    def command(self, *arguments: str) -> str:
        return output_of([program("RIPRAP_BIN"), *arguments])


class PgBouncer(Server):
    """In transaction mode. `settings` are keys of [pgbouncer]."""

    def __init__(self, rig: Rig, postgres: Server, /, **settings: str | int) -> None:
        super().__init__(rig, "pgbouncer")
        keys = {
            "listen_addr": HOST,
            "listen_port": self.port,
            "unix_socket_dir": "",
            "pool_mode": "transaction",
            "max_client_conn": 10_100,
            "client_tls_sslmode": "disable",
            "server_tls_sslmode": "disable",
            "log_connections": 0,
            "log_disconnections": 0,
            **settings,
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
