"""A row: who takes part in it, and what is asked of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from rig import Command, Rig, Server

from .gauges import Gauge
from .meter import Meter

RIPRAP = "riprap"


@dataclass(frozen=True)
class Goal:
    """A figure of `subject`, divided by that of `base` in the same round if there is one."""

    title: str
    figure: str
    base: str | None
    subject: str = RIPRAP
    at_most: float | None = None
    at_least: float | None = None
    # Whether one round that meets the limit excuses a median that does not.
    allows_noise: bool = False
    unit: str = "×"


@dataclass(frozen=True)
class Contender:
    name: str
    # Works for about that many seconds.
    play: Callable[[Meter, float], None]
    # The process whose cost for each unit of work is counted.
    proxy: Server | None = None
    gauges: Sequence[Gauge] = ()


@dataclass(frozen=True)
class Stage:
    """Where a row sets up, and notes what it used."""

    # For servers that all rows share.
    shared: Rig
    # For those that end with the row.
    rig: Rig
    # What riprap runs under.
    wrapper: Command = ()
    versions: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def room(self) -> Rig:
        """For one proxy, so that its log and its profile are its own."""
        return self.rig.cleanup.enter_context(self.rig.room())


@dataclass(frozen=True)
class Row:
    name: str
    set_up: Callable[[Stage], list[Contender]]
    goals: Sequence[Goal]
    # Each has a `need_` function in scripts/needs.sh.
    needs: Sequence[str]
    # For a row whose every run starts cold and takes seconds: it gets no warm-up, and few rounds.
    most_rounds: int | None = None
