"""What every scenario uses: the servers, a direct and a proxied side, and printing results."""

import textwrap
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from rig import Endpoint, Postgres, RabbitMq, Riprap

WIDTH = 100

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Side:
    """Each side has a database of its own, so that both can run at once."""

    name: str
    endpoint: Endpoint
    # The same database with no proxy, for other clients.
    server: Endpoint


@dataclass(frozen=True)
class Demo:
    postgres: Postgres
    sides: list[Side]
    broker: RabbitMq
    broker_proxy: Riprap

    def crash_postgres(self, load_seconds: float, outage_seconds: float, times: int = 1) -> None:
        """Lets the load run before each crash, and after the last."""
        for _ in range(times):
            time.sleep(load_seconds)
            self.postgres.crash()
            time.sleep(outage_seconds)
            self.postgres.start()
        time.sleep(load_seconds)

    def show(self, results: Iterable[list[str]]) -> None:
        for side, lines in zip(self.sides, results, strict=True):
            wrapped = [
                part
                for line in lines
                for part in textwrap.wrap(line, WIDTH - 12, subsequent_indent="  ")
            ]
            print(f"   {side.name:9}" + ("\n" + " " * 12).join(wrapped))


def at_once(work: Callable[[Item], Result], items: list[Item]) -> list[Result]:
    with ThreadPoolExecutor(len(items) or 1) as threads:
        return list(threads.map(work, items))
