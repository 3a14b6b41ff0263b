"""What more clients, more pools and more workers cost."""

from collections.abc import Callable, Sequence

from common.gauges import resident_kb
from common.meter import Meter
from common.row import RIPRAP, Contender, Stage
from rig import Endpoint, Rig, Riprap, Runtime, Server

from .poolers import (
    IN_CLEAR,
    PGBOUNCER,
    POOL_SIZE,
    Terms,
    postgres_for,
    start_pgbouncer,
    start_riprap,
)
from .stub import Crowd, Stub

MANY_CLIENTS = 10_000
MANY_POOLS = 200


def idle_memory(stage: Stage) -> list[Contender]:
    database = postgres_for(stage).tables(1)

    def contender(name: str, start: Callable[[Stage, Rig, Terms], Server]) -> Contender:
        def play(meter: Meter, _: float) -> None:
            # A new process each time, since a used one has freed memory to hand out again.
            with stage.rig.room() as room:
                proxy = start(stage, room, IN_CLEAR)
                with room.room() as brief:
                    Crowd(brief, proxy, database, POOL_SIZE).play(Meter(), 0.1)
                before = resident_kb(proxy)
                Crowd(room, proxy, database, MANY_CLIENTS)
                meter.totals["kb"], meter.work = resident_kb(proxy) - before, MANY_CLIENTS

        return Contender(name, play)

    return [contender(PGBOUNCER, start_pgbouncer), contender(RIPRAP, start_riprap)]


def clients(stage: Stage) -> list[Contender]:
    return [crowded(stage, f"{count:,} clients", count) for count in (1000, MANY_CLIENTS)]


def pools(stage: Stage) -> list[Contender]:
    """With as many clients either way, so that none queues and the backends are as many too."""
    users = postgres_for(stage).users(MANY_POOLS)
    return [crowded(stage, f"{n} pools", MANY_POOLS, users[:n]) for n in (20, MANY_POOLS)]


def crowded(stage: Stage, name: str, count: int, users: Sequence[str] = ()) -> Contender:
    database = postgres_for(stage).tables(1)
    riprap = start_riprap(stage, stage.room(), IN_CLEAR)
    crowd = Crowd(stage.rig, riprap, database, count, users)
    # For twice as long, since one turn for each of many clients is a good part of a second.
    return Contender(name, lambda meter, seconds: crowd.play(meter, 2 * seconds), riprap)


def workers(stage: Stage) -> list[Contender]:
    stub = Stub(stage.rig)

    def contender(name: str, count: int) -> Contender:
        runtime = Runtime(count, stage.wrapper)
        riprap = Riprap(stage.room(), stub, runtime, max_connections=POOL_SIZE)
        crowd = Crowd(stage.rig, riprap, Endpoint(stub.port, "any", "none"), 64)
        return Contender(name, crowd.play, riprap)

    return [contender("1 worker", 1), contender("2 workers", 2)]
