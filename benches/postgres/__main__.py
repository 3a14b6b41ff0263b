"""Runs pgbench direct, through PgBouncer and through riprap, in interleaved rounds."""

import os
import sys
from dataclasses import replace

from common import report
from common.options import arguments
from rig import PgBouncer, Postgres, Riprap, open_rig

from .pgbench import Target, create_tables, measure
from .rows import ROWS, Needs, Row

POOL_SIZE = 16


def unable(row: Row, pgbouncer: PgBouncer) -> str | None:
    """Why PgBouncer cannot run the row, if it cannot."""
    if row.needs is Needs.PREPARED_STATEMENTS and pgbouncer.shares_prepared_statements:
        return None
    return row.needs.value if row.needs else None


def main() -> None:
    args = arguments(
        "postgres", __doc__, [row.name for row in ROWS], "PGBOUNCER and PG_BIN (a folder)"
    )
    rows = [row for row in ROWS if row.name in args.rows]
    with open_rig() as rig:
        postgres = Postgres(
            rig, "scram-sha-256", max_connections=200, shared_buffers="512MB", max_wal_size="4GB"
        )
        direct = postgres.create_database("bench")
        create_tables(direct)
        pgbouncer = PgBouncer(rig, postgres, POOL_SIZE)
        riprap = Riprap(rig, postgres, max_connections=POOL_SIZE)
        targets = [
            Target("direct", direct, None),
            Target("PgBouncer", replace(direct, port=pgbouncer.port), pgbouncer),
            Target("riprap", replace(direct, port=riprap.port), riprap),
        ]
        for server in riprap, pgbouncer, postgres:
            print(f"{server.name} {server.version()}", end=", ")
        cores = len(os.sched_getaffinity(0))
        print(f"{cores} cores; {args.rounds} rounds of {args.seconds} s")

        results: report.Results = {row.name: {each.name: [] for each in targets} for row in rows}
        for number in range(1, args.rounds + 1):
            for row in rows:
                for target in targets:
                    if target.proxy is pgbouncer and unable(row, pgbouncer):
                        continue
                    sample = measure(row, target, args.seconds)
                    results[row.name][target.name].append(sample)
                    run = f"round {number}  {row.name:12} {target.name:10}"
                    cpu = f"{sample.cpu_us:8.1f} µs of CPU" if target.proxy else ""
                    print(f"{run} {sample.tps:8,.0f}/s {cpu}", file=sys.stderr)
            # So that no target always runs first.
            targets.append(targets.pop(0))

        print(f"\n{report.medians(results)}\n\n{report.ratios(results, 'PgBouncer')}\n")
        for row in rows:
            if why := unable(row, pgbouncer):
                print(f"{row.name}: {why}.")


main()
