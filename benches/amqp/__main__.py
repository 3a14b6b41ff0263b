"""Publishes and consumes direct, through HAProxy and through riprap, in interleaved rounds."""

import os
import sys
from collections.abc import Iterator
from contextlib import closing

from common import report
from common.options import arguments
from rig import HaProxy, RabbitMq, Riprap, Server, open_rig
from rig.amqp import Connection

from .load import QUEUE
from .meter import Meter
from .rows import ROWS, Row


def measure(row: Row, broker: RabbitMq, proxy: Server | None, seconds: int) -> Meter:
    meter = Meter(proxy)

    def bursts() -> Iterator[Meter]:
        # The first warms up, on a meter that is thrown away.
        yield Meter(proxy)
        while meter.seconds < seconds:
            yield meter

    with closing(Connection(broker.port)) as direct:
        direct.declare(QUEUE)
        row.workload(row.load, (proxy or broker).port, direct, bursts())
    return meter


def main() -> None:
    args = arguments(
        "amqp", __doc__, [row.name for row in ROWS], "HAPROXY and RABBIT_BIN (a folder)"
    )
    rows = [row for row in ROWS if row.name in args.rows]
    with open_rig() as rig:
        broker = RabbitMq(rig)
        broker.wait()
        haproxy, riprap = HaProxy(rig, broker), Riprap(rig, broker)
        targets = [("direct", None), ("HAProxy", haproxy), ("riprap", riprap)]
        for server in riprap, haproxy, broker:
            print(f"{server.name} {server.version()}", end=", ")
        cores = len(os.sched_getaffinity(0))
        print(f"{cores} cores; {args.rounds} rounds of {args.seconds} s")

        results: report.Results = {row.name: {name: [] for name, _ in targets} for row in rows}
        for number in range(1, args.rounds + 1):
            for row in rows:
                for name, proxy in targets:
                    meter = measure(row, broker, proxy, args.seconds)
                    sample = meter.sample()
                    results[row.name][name].append(sample)
                    run = f"round {number}  {row.name:23} {name:8} {sample.tps:8,.0f}/s"
                    own = f"generator {meter.own_cpu / meter.seconds:4.0%} of a core"
                    cpu = f"proxy {sample.cpu_us:6.1f} µs" if proxy else ""
                    print(f"{run}  {own}  {cpu}", file=sys.stderr)
            # So that no target always runs first.
            targets.append(targets.pop(0))

        print(f"\n{report.medians(results)}\n\n{report.ratios(results, 'HAProxy')}")


main()
