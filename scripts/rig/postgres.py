"""A Postgres cluster with one ordinary user."""

import os
import secrets
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from .process import HOST, SERVER_USER, Rig, Server, output_of

USER = "app"


def pg_program(name: str) -> Path:
    return Path(os.environ["PG_BIN"]).absolute() / name


@dataclass(frozen=True)
class Endpoint:
    port: int
    database: str
    password: str
    user: str = USER
    host: str = HOST

    @property
    def url(self) -> str:
        return f"postgres://{self.user}:{self.password}@{self.host}:{self.port}/{self.database}"


class Postgres(Server):
    """`auth` is a method of pg_hba.conf. The superuser gets in only through the private folder."""

    def __init__(self, rig: Rig, auth: str, **settings: str | int) -> None:
        super().__init__(rig, "postgres")
        self.password = secrets.token_hex(8)
        self.data = rig.folder / "data"
        self.settings = {
            "port": self.port,
            "listen_addresses": HOST,
            "unix_socket_directories": rig.folder,
            # Only processes are killed here, and the kernel keeps what they wrote.
            "fsync": "off",
            **settings,
        }
        options = ["-N", "-U", "postgres", "-E", "UTF8", "--no-locale", "--auth-local=trust"]
        output_of([pg_program("initdb"), *options, f"--auth-host={auth}", self.data], SERVER_USER)
        self.start()
        self.sql(
            "SET password_encryption = 'scram-sha-256'",
            f"CREATE USER {USER} PASSWORD '{self.password}'",
        )

    def start(self) -> None:
        options = [f"--{name}={value}" for name, value in self.settings.items()]
        self.launch([pg_program("postgres"), "-D", self.data, *options], SERVER_USER)

    def follow(self, primary: "Postgres") -> None:
        """Starts this server, which is not running, as a new standby of `primary`."""
        shutil.rmtree(self.data)
        options = ["--write-recovery-conf", "--checkpoint=fast", "--no-sync", "--no-manifest"]
        options += primary._superuser()
        output_of([pg_program("pg_basebackup"), *options, "-D", self.data], SERVER_USER)
        self.password = primary.password
        self.start()

    def ready(self) -> bool:
        probe = [str(pg_program("pg_isready")), "-q", *self._superuser()]
        return subprocess.call(probe) == 0

    def sql(self, *statements: str, database: str = "postgres") -> str:
        commands = [f"--command={statement}" for statement in statements]
        return output_of([pg_program("psql"), "-XqAt", *self._superuser(), *commands, database])

    def create_database(self, name: str) -> Endpoint:
        self.sql(f"CREATE DATABASE {name} OWNER {USER}")
        return Endpoint(self.port, name, self.password)

    def version(self) -> str:
        return self.sql("SHOW server_version").split()[0]

    def _superuser(self) -> list[str]:
        return ["-h", str(self.rig.folder), "-p", str(self.port), "-U", "postgres"]
