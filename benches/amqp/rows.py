"""The workloads. To add one, add a line."""

from dataclasses import dataclass

from .load import Load, Workload, consume, publish, round_trips

SMALL = 100
LARGE = 64_000


@dataclass(frozen=True)
class Row:
    name: str
    workload: Workload
    load: Load


ROWS = [
    Row("publish-small", publish, Load(SMALL)),
    Row("publish-small-confirms", publish, Load(SMALL, confirms=True)),
    Row("publish-64kb", publish, Load(LARGE)),
    Row("publish-64kb-confirms", publish, Load(LARGE, confirms=True)),
    Row("consume-small", consume, Load(SMALL)),
    Row("consume-64kb", consume, Load(LARGE)),
    Row("trip-small", round_trips, Load(SMALL)),
    Row("trip-small-confirms", round_trips, Load(SMALL, confirms=True)),
    Row("trip-64kb", round_trips, Load(LARGE)),
    Row("trip-64kb-confirms", round_trips, Load(LARGE, confirms=True)),
]
