"""One pgbench run against one target, measured from the end of its first second."""

import os
import signal
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory

from common.report import Sample
from rig import PATIENCE, Endpoint, RigError, Server, output_of, pg_program, wait_until

from .rows import Row

# As many branches as pooled connections, so that TPC-B is not one queue for a row.
SCALE = 16


@dataclass(frozen=True)
class Reading:
    time: float
    cpu_seconds: float


@dataclass(frozen=True)
class Target:
    name: str
    endpoint: Endpoint
    proxy: Server | None

    def read(self) -> Reading:
        return Reading(time.time(), self.proxy.cpu_seconds() if self.proxy else 0)


def create_tables(endpoint: Endpoint) -> None:
    output_of([pg_program("pgbench"), "--initialize", f"--scale={SCALE}", endpoint.url])


def measure(row: Row, target: Target, seconds: int) -> Sample:
    with TemporaryDirectory(prefix="riprap-pgbench-") as logs:
        first, last = run(row, target, seconds, Path(logs))
        latencies = sorted(
            latency for end, latency in transactions(Path(logs)) if first.time <= end < last.time
        )
    count = len(latencies)
    if count == 0:
        raise RigError(f"{row.name} on {target.name} finished no transaction; raise --seconds")
    return Sample(
        tps=count / (last.time - first.time),
        p50_ms=latencies[count // 2] / 1e3,
        p99_ms=latencies[count * 99 // 100] / 1e3,
        cpu_us=(last.cpu_seconds - first.cpu_seconds) / count * 1e6,
    )


def run(row: Row, target: Target, seconds: int, logs: Path) -> tuple[Reading, Reading]:
    """Gives readings `seconds` apart, the first once the clients are in and running."""
    threads = min(row.clients, max(1, len(os.sched_getaffinity(0)) // 2))
    command = [
        str(pg_program("pgbench")),
        *row.options.split(),
        *(f"--client={row.clients}", f"--jobs={threads}", f"--time={seconds + PATIENCE}"),
        *(f"--define=scale={SCALE}", "--progress=1", "--log", f"--log-prefix={logs}/log"),
        # By default libpq would take riprap's offer of TLS, which PgBouncer does not make.
        f"{target.endpoint.url}?sslmode=disable&gssencmode=disable",
    ]
    with NamedTemporaryFile() as output:
        said = Path(output.name).read_text
        pgbench = subprocess.Popen(command, cwd=Path(__file__).parent, stdout=output, stderr=output)
        try:
            wait_until("pgbench", lambda: "progress:" in said() or pgbench.poll() is not None)
            first = target.read()
            time.sleep(seconds)
            last = target.read()
            # Its own timer's signal, on which it finishes the transactions in hand and its log.
            pgbench.send_signal(signal.SIGALRM)
            wait_until("pgbench to finish", lambda: pgbench.poll() is not None)
        finally:
            pgbench.kill()
        if pgbench.wait() != 0:
            raise RigError(f"{row.name} failed on {target.name}:\n{said()[:2000]}")
    return first, last


def transactions(logs: Path) -> list[tuple[float, int]]:
    """When each one ended, and its latency in microseconds."""
    found = []
    for log in logs.iterdir():
        for line in log.read_text().splitlines():
            _, _, latency, _, seconds, microseconds = line.split()
            if not latency.isdigit():
                raise RigError(f"pgbench logged a transaction as {latency}")
            found.append((int(seconds) + int(microseconds) / 1e6, int(latency)))
    return found
