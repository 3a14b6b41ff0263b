"""benches/stub: a server that does no work, clients that use little CPU, and a slow link."""

import subprocess
from collections.abc import Sequence
from contextlib import AbstractContextManager

from common.gauges import Figures, growth
from common.meter import Meter
from rig import Endpoint, Rig, RigError, Server
from rig.process import program


class Stub(Server):
    def __init__(self, rig: Rig) -> None:
        super().__init__(rig, "stub")
        self.launch([program("STUB_BIN"), "serve", str(self.port)], None)


class SlowLink(Server):
    """A relay to `server` that adds `delay_us` to each round trip."""

    def __init__(self, rig: Rig, server: Server, delay_us: int) -> None:
        super().__init__(rig, "link")
        command = [str(program("STUB_BIN")), "link", *map(str, (self.port, server.port, delay_us))]
        pipe = subprocess.PIPE
        with self.log.open("ab") as log:
            process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log)
        self.process = rig.cleanup.enter_context(process)
        self.wait()

    def gauge(self) -> AbstractContextManager[Figures]:
        return growth(round_trips=self._round_trips)

    def _round_trips(self) -> int:
        assert self.process.stdin
        assert self.process.stdout
        self.process.stdin.write(b"\n")
        self.process.stdin.flush()
        return int(self.process.stdout.readline())


class LoadClients:
    """Clients that have logged in and run a query each. They stay until the rig closes."""

    def __init__(
        self, rig: Rig, proxy: Server, database: Endpoint, clients: int, users: Sequence[str] = ()
    ) -> None:
        login = [database.database, database.password, *(users or [database.user])]
        command = [str(program("STUB_BIN")), "load", str(proxy.port), str(clients), *login]
        pipe = subprocess.PIPE
        self.process = rig.cleanup.enter_context(
            subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, text=True)
        )
        rig.cleanup.callback(self.process.kill)
        self.finish()

    def start(self, seconds: float) -> None:
        """Has each client query for that long, and at least once."""
        print(seconds, file=self.process.stdin, flush=True)

    def finish(self) -> tuple[int, float]:
        """Waits for the last answer. Returns the number of answers, and the time of the last."""
        assert self.process.stdout
        line = self.process.stdout.readline()
        try:
            answers, at = line.split()
            return int(answers), float(at)
        except ValueError:
            raise RigError(f"the load failed: {line.strip()}") from None

    def run(self, meter: Meter, seconds: float) -> None:
        with meter.measuring():
            self.start(seconds)
            meter.work, _ = self.finish()
