"""Adds up time, CPU and messages over the measured parts of a run."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from common.report import Sample
from rig import Server


@dataclass
class Meter:
    proxy: Server | None
    messages: int = 0
    seconds: float = 0
    proxy_cpu: float = 0
    own_cpu: float = 0
    latencies: list[float] = field(default_factory=list)

    @contextmanager
    def measuring(self, messages: int) -> Iterator[None]:
        proxy_cpu, own_cpu, start = self._proxy_cpu(), time.process_time(), time.perf_counter()
        yield
        self.seconds += time.perf_counter() - start
        self.own_cpu += time.process_time() - own_cpu
        self.proxy_cpu += self._proxy_cpu() - proxy_cpu
        self.messages += messages

    def sample(self) -> Sample:
        latencies = sorted(self.latencies) or [0]
        return Sample(
            tps=self.messages / self.seconds,
            p50_ms=latencies[len(latencies) // 2] * 1e3,
            p99_ms=latencies[len(latencies) * 99 // 100] * 1e3,
            cpu_us=self.proxy_cpu / self.messages * 1e6,
        )

    def _proxy_cpu(self) -> float:
        return self.proxy.cpu_seconds() if self.proxy else 0
