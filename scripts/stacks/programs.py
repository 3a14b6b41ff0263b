"""Runs the order programs in tests/drivers.

Each program makes its own tables, and starts as many writers as its argument says. A writer places
an order in a transaction, then saves a receipt outside one, until the program's input ends.
It retries nothing, and prints one of these lines for each write:

    ok KEY CREATED_AT_IN_MILLISECONDS ID ITEM_ID...
    error KEY SQLSTATE MESSAGE
"""

import os
import re
import subprocess
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from threading import Thread

from rig import TIMEOUT, Command, Endpoint, Ledger, Rig, RigError, Write, output_of

DRIVERS = Path("tests/drivers").absolute()
PYTHON = DRIVERS / ".venv/bin/python"
# What follows the detail is the same for every error of one SQLSTATE.
HINT = re.compile(r"(\\n| )HINT:.*", re.IGNORECASE)
JARS = ["postgresql", "HikariCP", "slf4j-api", "slf4j-nop"]


def pgx(rig: Rig) -> Command:
    program = rig.folder / "pgx-orders"
    # Debian keeps the sources of its Go libraries here.
    go = ["env", "GO111MODULE=off", "GOPATH=/usr/share/gocode", "CGO_ENABLED=0", "go"]
    output_of([*go, "build", "-o", program, DRIVERS / "go/orders.go"])
    return [program]


def jdbc(rig: Rig) -> Command:
    path = ":".join([str(rig.folder), *(f"/usr/share/java/{jar}.jar" for jar in JARS)])
    quickly = "-XX:TieredStopAtLevel=1"
    output_of(
        ["javac", f"-J{quickly}", "-cp", path, "-d", rig.folder, DRIVERS / "java/Orders.java"]
    )
    return ["java", quickly, "-cp", path, "Orders"]


# Each builds its program if it must, and gives the command.
STACKS: dict[str, Callable[[Rig], Command]] = {
    "django": lambda _: [PYTHON, DRIVERS / "python/django_orders.py"],
    "sqlalchemy": lambda _: [PYTHON, DRIVERS / "python/sqlalchemy_orders.py"],
    "activerecord": lambda _: ["ruby", DRIVERS / "ruby/orders.rb"],
    "knex": lambda _: ["node", DRIVERS / "node/orders.js"],
    "pgx": pgx,
    "jdbc": jdbc,
}


class Program:
    def __init__(self, rig: Rig, command: Command, endpoint: Endpoint) -> None:
        self.name = endpoint.database
        self.ledger = Ledger()
        self._log = rig.folder / f"{self.name}.log"
        login = {
            "PGHOST": endpoint.host,
            "PGPORT": str(endpoint.port),
            "PGUSER": endpoint.user,
            "PGPASSWORD": endpoint.password,
            "PGDATABASE": endpoint.database,
        }
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=os.environ | login,
                text=True,
            )
        rig.cleanup.callback(self._process.wait)
        rig.cleanup.callback(self._process.kill)
        self._reader = Thread(target=self._read, daemon=True)
        self._reader.start()

    def has_written(self, count: int) -> bool:
        if not self._reader.is_alive():
            raise self._failure("ended early")
        return self.ledger.count() >= count

    def finish(self) -> None:
        """Lets each writer complete the write that it has begun."""
        if self._process.stdin:
            self._process.stdin.close()
        self._reader.join(TIMEOUT)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(TIMEOUT)
        if self._process.returncode != 0:
            raise self._failure("failed or did not exit")

    def _read(self) -> None:
        for line in self._process.stdout or ():
            match line.split(maxsplit=3):
                case _ if not line.endswith("\n"):
                    return  # The program was killed.
                case ["ok", *fields]:
                    self.ledger.written(Write.parse(" ".join(fields)))
                case ["error", key, sqlstate, message]:
                    self.ledger.failed(key, sqlstate, HINT.sub("", message).strip())
                case _:
                    raise RigError(f"{self.name} printed {line!r}")

    def _failure(self, what: str) -> RigError:
        return RigError(f"{self.name} {what}:\n{self._log.read_text(errors='replace')[-4000:]}")
