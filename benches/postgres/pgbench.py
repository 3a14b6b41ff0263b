"""One pgbench run against one target, measured from the end of its first second."""

import os
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from rig import Endpoint, RigError, Server, output_of, pg_program

from .rows import Row

# As many branches as pooled connections, so that TPC-B is not one queue for a row.
SCALE = 16


@dataclass(frozen=True)
class Target:
    name: str
    endpoint: Endpoint
    proxy: Server | None

    def cpu_seconds(self) -> float:
        return self.proxy.cpu_seconds() if self.proxy else 0


@dataclass(frozen=True)
class Sample:
    tps: float
    p50_ms: float
    p99_ms: float
    # The proxy's, for each transaction.
    cpu_us: float


def create_tables(endpoint: Endpoint) -> None:
    output_of([pg_program("pgbench"), "--initialize", f"--scale={SCALE}", endpoint.url])


def measure(row: Row, target: Target, seconds: int) -> Sample:
    with TemporaryDirectory(prefix="riprap-pgbench-") as logs:
        start, cpu = run(row, target, seconds, Path(logs))
        finished = [each for each in transactions(Path(logs)) if each[0] >= start]
    if not finished:
        raise RigError(f"{row.name} on {target.name} finished no transaction; raise --seconds")
    latencies = sorted(latency for _, latency in finished)
    count = len(latencies)
    return Sample(
        tps=count / (max(end for end, _ in finished) - start),
        p50_ms=latencies[count // 2] / 1e3,
        p99_ms=latencies[count * 99 // 100] / 1e3,
        cpu_us=cpu / count * 1e6,
    )


def run(row: Row, target: Target, seconds: int, logs: Path) -> tuple[float, float]:
    """Gives the time when measuring began, and the proxy's CPU seconds since."""
    threads = min(row.clients, max(1, len(os.sched_getaffinity(0)) // 2))
    command = [
        str(pg_program("pgbench")),
        *row.options.split(),
        *(f"--client={row.clients}", f"--jobs={threads}", f"--time={seconds + 1}"),
        *(f"--define=scale={SCALE}", "--progress=1", "--log", f"--log-prefix={logs}/log"),
        # By default libpq would take riprap's offer of TLS, which PgBouncer does not make.
        f"{target.endpoint.url}?sslmode=disable&gssencmode=disable",
    ]
    began, output = None, []
    with subprocess.Popen(
        command,
        cwd=Path(__file__).parent,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    ) as pgbench:
        try:
            for line in pgbench.stderr or ():
                if not line.startswith("progress:"):
                    output.append(line)
                elif began is None:
                    began = time.time(), target.cpu_seconds()
        except SystemExit:
            pgbench.kill()
            raise
    if pgbench.returncode != 0 or began is None:
        raise RigError(f"{row.name} failed on {target.name}:\n{''.join(output[:10])}")
    return began[0], target.cpu_seconds() - began[1]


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
