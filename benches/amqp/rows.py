"""The AMQP rows and their goals. To add a row, add a line to `ROWS`.

The queue is classic, and messages are transient unless a row says otherwise. That is the broker at
its fastest, where a proxy's cost shows most.
"""

from collections.abc import Sequence
from functools import partial

from common.row import RIPRAP, Goal, Row

from .contenders import DIRECT, HAPROXY, WITH_CONFIRMS, contenders
from .load import Load, Workload, consume, publish, round_trips
from .scale import ALONE, AMONG_IDLE, consumers

SMALL = 100
LARGE = 64_000

THROUGHPUT = partial(Goal, "AMQP throughput, against HAProxy", "per_second", HAPROXY)
RATE, LARGE_RATE = [THROUGHPUT(at_least=0.95)], [THROUGHPUT(at_least=0.97)]
LATENCY = [Goal("AMQP latency, against HAProxy", "p50_ms", HAPROXY)]
COST_OF_CONFIRMS = [
    Goal(f"Plain publishing: {what}, against {base}", figure, base)
    for what, figure in [("throughput", "per_second"), ("broker CPU", "broker_us")]
    for base in (HAPROXY, WITH_CONFIRMS)
]
GROWTH = [Goal("CPU per message, against one consumer", "cpu_us", ALONE, AMONG_IDLE, at_most=1.5)]
RELAYS = [HAPROXY, WITH_CONFIRMS, RIPRAP]


def row(
    name: str,
    workload: Workload,
    load: Load,
    goals: list[Goal],
    through: Sequence[str] = (DIRECT, HAPROXY, RIPRAP),
) -> Row:
    return Row(name, partial(contenders, workload, load, through), goals, ["rabbitmq", "haproxy"])


ROWS = [
    row("publish-small", publish, Load(SMALL), [THROUGHPUT(at_least=0.85)]),
    row("publish-small-confirms", publish, Load(SMALL, confirms=True), RATE),
    row("publish-64kb", publish, Load(LARGE), LARGE_RATE),
    row("publish-64kb-confirms", publish, Load(LARGE, confirms=True), LARGE_RATE),
    row("consume-small", consume, Load(SMALL), RATE),
    row("consume-64kb", consume, Load(LARGE), LARGE_RATE),
    row("trip-small", round_trips, Load(SMALL), LATENCY),
    row("trip-small-confirms", round_trips, Load(SMALL, confirms=True), LATENCY),
    row("trip-64kb", round_trips, Load(LARGE), LATENCY),
    row("trip-64kb-confirms", round_trips, Load(LARGE, confirms=True), LATENCY),
    # riprap turns confirms on for a publisher that did not ask for them. These rows show the cost,
    # against HAProxy with the same publisher and with one that asks for confirms itself.
    row("plain-transient", publish, Load(SMALL), COST_OF_CONFIRMS, RELAYS),
    row("plain-persistent", publish, Load(SMALL, persistent=True), COST_OF_CONFIRMS, RELAYS),
    Row("consumers-4000", consumers, GROWTH, ["rabbitmq"]),
]
