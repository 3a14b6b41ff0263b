"""Fails over three Postgres nodes under Patroni, with synchronous replication, while clients write
through two riprap replicas. Exits with 1 if an acknowledged write is missing, or any is doubled."""

import argparse
import secrets
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager

from rig import Client, Endpoint, RigError, Riprap, open_rig, wait_until
from rig.process import HOST

from .cluster import Balancer, Cluster, Node, cut
from .writers import SCHEMA, STYLES, Writer

# Longer than Patroni takes to promote a standby, so that clients wait instead of failing.
OUTAGE_TIMEOUT = "60s"

# Each is in force until its block ends, and its docstring is its name.
Fault = Callable[[Cluster, Node], AbstractContextManager[None]]


@contextmanager
def switchover(cluster: Cluster, primary: Node) -> Iterator[None]:
    """Switchover"""
    request = {"leader": primary.name, "candidate": cluster.synchronous_standby().name}
    if primary.ask("switchover", request) is None:
        raise RigError(f"Patroni refused the switchover:\n{primary.log.read_text()[-2000:]}")
    yield


@contextmanager
def kill(_: Cluster, primary: Node) -> Iterator[None]:
    """kill -9 of Postgres and Patroni"""
    primary.kill_patroni()
    primary.kill_postgres()
    yield
    primary.start()


@contextmanager
def cut_off(_: Cluster, primary: Node) -> Iterator[None]:
    """Cut off from everything"""
    with cut([*primary.within_cluster, primary.from_riprap]):
        yield


@contextmanager
def two_primaries(_: Cluster, primary: Node) -> Iterator[None]:
    """Cut off from all but riprap, Patroni dead"""
    primary.kill_patroni()
    with cut(primary.within_cluster):
        yield
    primary.start()


FAULTS: list[Fault] = [switchover, switchover, kill, cut_off, two_primaries]


def wait_for_writers(writers: list[Writer]) -> None:
    # An answer that was already on its way shows nothing.
    for _ in range(2):
        wait_for_writes(writers, time.monotonic())


def wait_for_writes(writers: list[Writer], since: float) -> None:
    wait_until("every writer to write", lambda: all(it.has_written_since(since) for it in writers))


def count_errors(writers: list[Writer]) -> Counter[str]:
    return Counter(code for writer in writers for code in writer.errors)


def drill(fault: Fault, cluster: Cluster, writers: list[Writer]) -> None:
    old, earlier_errors, began = cluster.primary(), count_errors(writers), time.monotonic()
    with fault(cluster, old):
        cluster.primary(but=old)
        promoted = time.monotonic() - began
        wait_for_writers(writers)
    cluster.wait_until_healthy()
    wait_for_writers(writers)
    pause = max(writer.longest_pause(began) for writer in writers)
    errors = count_errors(writers) - earlier_errors
    listed = ", ".join(f"{count} x {code}" for code, count in sorted(errors.items())) or "none"
    print(f"{fault.__doc__:<42} {promoted:>8.1f} s {pause:>10.1f} s   {listed}")


def check_ledger(direct: Endpoint, writers: list[Writer]) -> bool:
    with closing(Client(direct)) as client:
        stored = Counter(client.query("SELECT writer || ' ' || entry FROM ledger"))
    acknowledged = [f"{it.number} {entry}" for it in writers for entry in it.acknowledged]
    unknown = [f"{it.number} {entry}" for it in writers for entry in it.unknown]
    missing = [entry for entry in acknowledged if entry not in stored]
    doubled = [entry for entry, count in stored.items() if count > 1]
    print(
        f"\n{len(acknowledged)} writes acknowledged: {len(missing)} missing, {len(doubled)} doubled"
    )
    found = sum(entry in stored for entry in unknown)
    print(f"{len(unknown)} had an unknown outcome, and {found} of those had committed")
    if missing or doubled:
        print(f"By writer and entry, missing: {missing[:20]}, doubled: {doubled[:20]}")
    return not (missing or doubled)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/drill", description=__doc__)
    parser.add_argument("--rounds", type=int, default=1, help="how often to cause each fault")
    parser.add_argument(
        "--balancer", action="store_true", help="give riprap one address, not the list of nodes"
    )
    options = parser.parse_args()

    with open_rig() as rig:
        cluster, password = Cluster(rig), secrets.token_hex(8)
        primary = cluster.primary()
        primary.sql(f"CREATE USER app PASSWORD '{password}'")
        primary.sql("CREATE DATABASE app OWNER app")
        with closing(Client(Endpoint(primary.postgres.port, "app", password))) as client:
            client.query(SCHEMA)

        links = [node.from_riprap for node in cluster.nodes]
        ports = (
            [Balancer(rig, cluster.nodes).port] if options.balancer else [it.port for it in links]
        )
        servers = [f"{HOST}:{port}" for port in ports]
        replicas = [
            Riprap(rig, primary, servers=servers, outage_timeout=OUTAGE_TIMEOUT) for _ in range(2)
        ]
        clients = [
            (Endpoint(it.port, "app", password), style) for it in replicas for style in STYLES
        ]
        writers = [Writer(number, *client) for number, client in enumerate(clients)]
        for writer in writers:
            writer.start()
        wait_for_writers(writers)

        version = primary.sql("SHOW server_version").split()[0]
        print(f"Postgres {version}, riprap {replicas[0].version()}, {len(writers)} writers\n")
        print(f"{'Fault':<42} {'Promotion':>10} {'Paused':>12}   Errors")
        for fault in FAULTS * options.rounds:
            drill(fault, cluster, writers)
        for writer in writers:
            writer.stop()
        is_right = check_ledger(Endpoint(cluster.primary().postgres.port, "app", password), writers)
    sys.exit(0 if is_right else 1)


main()
