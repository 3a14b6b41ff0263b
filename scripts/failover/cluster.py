"""Three Postgres nodes under Patroni, whose links to riprap, etcd and each other can be cut."""

import json
import os
import secrets
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rig import HTTP, HaProxy, Rig, Server, output_of, pg_program, wait_until
from rig.process import HOST, SERVER_USER, living_children, program

# Patroni allows no shorter lease. A standby is promoted once the primary's has run out.
TIMING = {"ttl": 20, "loop_wait": 2, "retry_timeout": 8}


class Etcd(Server):
    def __init__(self, rig: Rig) -> None:
        super().__init__(rig, "etcd")
        client, peer = f"http://{HOST}:{self.port}", f"http://{HOST}:{rig.reserve_port()}"
        options = {
            "data-dir": rig.folder / "etcd",
            "listen-client-urls": client,
            "advertise-client-urls": client,
            "listen-peer-urls": peer,
            "initial-advertise-peer-urls": peer,
            "initial-cluster": f"default={peer}",
        }
        self.launch([program("ETCD"), *(f"--{k}={v}" for k, v in options.items())], None)


class Node(Server):
    """Patroni, whose port is that of its HTTP API, and its Postgres."""

    def __init__(self, rig: Rig, name: str, etcd: Etcd, password: str) -> None:
        super().__init__(rig, name)
        self.data = rig.folder / name
        self.postgres = Server(rig, f"{name}'s Postgres")
        self.from_riprap = HaProxy(rig, self.postgres)
        to_etcd, api, replication = (HaProxy(rig, it) for it in (etcd, self, self.postgres))
        self.within_cluster = [to_etcd, api, replication]
        config = {
            "scope": "drill",
            "name": name,
            "restapi": {"listen": f"{HOST}:{self.port}", "connect_address": f"{HOST}:{api.port}"},
            "etcd3": {"hosts": f"{HOST}:{to_etcd.port}", "use_proxies": True},
            "watchdog": {"mode": "off"},
            "bootstrap": {
                "initdb": ["no-sync", "no-locale", {"encoding": "UTF8"}, "data-checksums"],
                "dcs": {
                    **TIMING,
                    "synchronous_mode": True,
                    "synchronous_mode_strict": True,
                    "postgresql": {"use_pg_rewind": True},
                },
            },
            "postgresql": {
                "listen": f"{HOST}:{self.postgres.port}",
                "connect_address": f"{HOST}:{replication.port}",
                "data_dir": str(self.data),
                "bin_dir": str(pg_program("postgres").parent),
                "pgpass": str(rig.folder / f"{name}.pgpass"),
                "authentication": {
                    "superuser": {"username": "postgres", "password": password},
                    "replication": {"username": "replicator", "password": password},
                },
                "basebackup": {"checkpoint": "fast"},
                "pg_hba": [
                    "local all all trust",
                    f"host all,replication all {HOST}/32 password",
                ],
                # Only processes are killed here, and the kernel keeps what they wrote.
                "parameters": {"unix_socket_directories": str(rig.folder), "fsync": "off"},
            },
        }
        # JSON is YAML.
        self.config = rig.write(f"{name}.yml", json.dumps(config))
        rig.cleanup.callback(self.kill_postgres)
        self.start()

    def start(self) -> None:
        self.launch([program("PATRONI"), self.config], SERVER_USER)

    def ask(self, path: str, body: object = None) -> Any:  # noqa: ANN401
        """The API's answer, or None if it is not 200."""
        data = None if body is None else json.dumps(body).encode()
        try:
            with HTTP.open(f"http://{HOST}:{self.port}/{path}", data, 60 if data else 2) as answer:
                return answer.read() if data else json.load(answer)
        except OSError:
            return None

    def sql(self, statement: str) -> str:
        login = ["-h", str(self.rig.folder), "-p", str(self.postgres.port), "-U", "postgres"]
        return output_of([pg_program("psql"), "-XqAt", *login, f"--command={statement}"])

    def kill_patroni(self) -> None:
        self.process.kill()
        self.process.wait()

    def kill_postgres(self) -> None:
        with suppress(OSError, IndexError):
            postmaster = int((self.data / "postmaster.pid").read_text().split()[0])
            # The file may be left from a process that has ended.
            if os.fsencode(self.data) in Path(f"/proc/{postmaster}/cmdline").read_bytes():
                os.kill(postmaster, signal.SIGSTOP)
                for process in *living_children(postmaster), postmaster:
                    with suppress(ProcessLookupError):
                        os.kill(process, signal.SIGKILL)


class Balancer(Server):
    """One address. It sends new connections to the primary, and leaves old ones where they are."""

    def __init__(self, rig: Rig, nodes: list[Node]) -> None:
        super().__init__(rig, "balancer")
        lines = [
            "listen primary",
            "mode tcp",
            "timeout connect 5s",
            *(f"timeout {side} 1h" for side in ("client", "server")),
            f"bind {HOST}:{self.port}",
            "option httpchk GET /primary",
            "default-server inter 1s fall 2 rise 1",
            *(
                f"server {it.name} {HOST}:{it.from_riprap.port} check port {it.port}"
                for it in nodes
            ),
        ]
        file = rig.write("balancer.cfg", "\n".join(lines) + "\n")
        self.launch([program("HAPROXY"), "-db", "-f", file], None)


class Cluster:
    def __init__(self, rig: Rig) -> None:
        etcd, password = Etcd(rig), secrets.token_hex(8)
        self.nodes = [Node(rig, f"node{number}", etcd, password) for number in (1, 2, 3)]
        self.wait_until_healthy()

    def primary(self, but: Node | None = None) -> Node:
        """Waits for a primary that holds the lease."""
        return self._wait_for("primary", [node for node in self.nodes if node is not but])

    def synchronous_standby(self) -> Node:
        return self._wait_for("synchronous", self.nodes)

    def wait_until_healthy(self) -> None:
        streaming = "SELECT count(*) FROM pg_stat_replication WHERE state = 'streaming'"
        primary = self.primary()
        wait_until("two standbys", lambda: primary.sql(streaming) == "2", 0.5)
        self.synchronous_standby()

    def _wait_for(self, role: str, nodes: list[Node]) -> Node:
        found: list[Node] = []

        def look() -> bool:
            found.extend(node for node in nodes if node.ask(role))
            return bool(found)

        wait_until(f"a node to be {role}", look, 0.2)
        return found[0]


@contextmanager
def cut(links: list[HaProxy]) -> Iterator[None]:
    """Nothing passes on these links, not even a close, until the block ends."""
    for link in links:
        link.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        for link in links:
            link.process.send_signal(signal.SIGCONT)
