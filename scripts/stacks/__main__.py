"""Places orders from real stacks, with their defaults and no retry code, through outages.

The stacks run at once, each in a database of its own, through one riprap. What each was told is
then compared with its tables. The exit status is 1 if a stack saw an error or has a wrong ledger.
RIPRAP_BIN chooses riprap's program, and PG_BIN the folder of Postgres's.
"""

import argparse
import json
import random
import re
import shutil
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from rig import Command, Postgres, Rig, RigError, Riprap, open_rig, wait_until
from rig.ledger import WRITES, WRONG_STOCK
from rig.process import HOST

from .faults import FAULTS, Fault
from .programs import STACKS, Program

# Each writer makes about this many writes before the next outage.
WRITES_BETWEEN = 10
OUTCOMES = re.compile(r"riprap_postgres_((?:recoveries|signals)_total\S*) ([1-9]\d*)")


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/continuity", description=__doc__)
    add = parser.add_argument
    add("--stacks", nargs="+", choices=STACKS, default=list(STACKS), help="default: all")
    add("--faults", nargs="+", choices=FAULTS, default=list(FAULTS), help="default: all")
    add("--rounds", type=int, default=10, help="outages of each kind (default: 10)")
    add("--writers", type=int, default=4, help="writers in each stack (default: 4)")
    add(
        "--set",
        action="append",
        default=[],
        type=setting,
        metavar="KEY=JSON",
        help="a key of riprap's [postgres], such as replay_transactions=false",
    )
    add("--logs", type=Path, metavar="FOLDER", help="keep the logs of each kind of outage here")
    return parser.parse_args()


def setting(text: str) -> tuple[str, str | int]:
    key, _, value = text.partition("=")
    return key, json.loads(value)


def run(rig: Rig, fault: Fault, commands: dict[str, Command], options: argparse.Namespace) -> bool:
    servers = [f"{HOST}:{server.port}" for server in fault.servers]
    riprap = Riprap(rig, fault.primary, servers=servers, **dict(options.set))
    databases = {name: fault.primary.create_database(name) for name in commands}
    programs = [
        Program(rig, [*command, str(options.writers)], replace(databases[name], port=riprap.port))
        for name, command in commands.items()
    ]
    for _ in range(options.rounds):
        wait_for_writes(programs, WRITES_BETWEEN * options.writers)
        # Otherwise the slowest stack would always have just finished a write.
        time.sleep(random.uniform(0, 0.1))
        fault.inject()
    wait_for_writes(programs, WRITES_BETWEEN * options.writers)
    for program in programs:
        program.finish()
    verdicts = [report(program, fault.primary) for program in programs]
    outcomes = OUTCOMES.findall(riprap.metrics())
    for name, count in outcomes:
        print(f"   {count:>6} {name}")
    if not outcomes:
        print("   No transaction was interrupted, so this shows nothing. Use more --rounds.")
    return all(verdicts) and bool(outcomes)


def wait_for_writes(programs: list[Program], count: int) -> None:
    targets = {program: program.ledger.count() + count for program in programs}
    try:
        for program, target in targets.items():
            while (written := program.ledger.count()) < target:
                wait_until(f"{program.name} to write", partial(program.has_written, written + 1))
    except RigError:
        for program in programs:
            print(f"   {program.name:13}{program.ledger.count():6} writes")
            print_errors(program)
        raise


def print_errors(program: Program) -> None:
    for (sqlstate, message), count in program.ledger.errors().most_common():
        print(f"      {count} of {sqlstate}: {message}")


def report(program: Program, postgres: Postgres) -> bool:
    """Says whether the stack saw no error, and has a right ledger."""
    ledger, errors = program.ledger, program.ledger.errors()
    writes, stock = (postgres.sql(sql, database=program.name) for sql in (WRITES, WRONG_STOCK))
    faults = ledger.faults(writes.splitlines(), stock.splitlines())
    counts = f"{ledger.count():6} writes {errors.total():4} errors"
    print(f"   {program.name:13}{counts}   the ledger is {'WRONG' if faults else 'right'}")
    print_errors(program)
    for fault in faults:
        print(f"      {fault}")
    return not errors and not faults


def keep_logs(rig: Rig, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for log in rig.folder.rglob("*.log"):
        shutil.copy(log, folder / "-".join(log.relative_to(rig.folder).parts))


def main() -> None:
    options = arguments()
    verdicts = []
    with open_rig() as builds:
        commands = {name: STACKS[name](builds) for name in options.stacks}
        for name in options.faults:
            with builds.nested() as rig:
                fault = FAULTS[name](rig)
                if options.logs:
                    rig.cleanup.callback(keep_logs, rig, options.logs / name)
                print(f"{fault.__doc__}, {options.rounds} times, on {fault.primary.version()}:")
                verdicts.append(run(rig, fault, commands, options))
    sys.exit(not all(verdicts))


main()
