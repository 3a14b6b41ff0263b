"""Plays one row: its rounds, and then the runs that count calls and instructions."""

import sys
from functools import partial
from itertools import cycle, islice, permutations

from common import gauges
from common.gauges import Figures, Gauge
from common.meter import Meter
from common.row import Contender, Row, Stage
from report.results import FOLDER, Result, Run
from report.scores import number
from report.tables import FIGURES
from rig import Rig, RigError, Riprap

# A traced proxy is slow, so it gets this many times as long.
TRACED = 3


def measure(row: Row, shared: Rig, run: Run, calls: bool, instructions: bool) -> Result:
    with shared.room() as rig:
        stage = Stage(shared, rig)
        contenders = row.set_up(stage)
        result = Result(run, stage.versions, stage.notes, play_rounds(row, contenders, run), {})
        for each in contenders:
            if calls and each.proxy:
                gauge = partial(gauges.system_calls, each.proxy)
                result.counts[each.name] = play(each, TRACED * run.seconds, gauge)
    if instructions and any(isinstance(each.proxy, Riprap) for each in contenders):
        for name, count in count_instructions(row, shared, TRACED * run.seconds).items():
            result.counts.setdefault(name, {})["instructions"] = count
    return result


def play_rounds(row: Row, contenders: list[Contender], run: Run) -> dict[str, list[Figures]]:
    if row.most_rounds is None:
        for each in contenders:
            # A new proxy has its pool to fill, and new backends their caches.
            if each.proxy:
                each.play(Meter(), run.seconds / 2)
    rounds: dict[str, list[Figures]] = {each.name: [] for each in contenders}
    count = min(run.rounds, row.most_rounds or run.rounds)
    # So that none always runs first, or after the same other.
    for order in islice(cycle(permutations(contenders)), count):
        for each in order:
            own = [partial(gauges.scheduling, each.proxy)] if each.proxy else []
            figures = play(each, run.seconds, *each.gauges, *own)
            rounds[each.name].append(figures)
            shown = "  ".join(f"{n} {number(figures[n])}" for n in FIGURES if n in figures)
            print(f"{row.name:23} {each.name:14} {shown}", file=sys.stderr)
    return rounds


def count_instructions(row: Row, shared: Rig, seconds: float) -> dict[str, float]:
    counts = {}
    with shared.room() as rig:
        for each in row.set_up(Stage(shared, rig, gauges.CALLGRIND)):
            if isinstance(each.proxy, Riprap):
                profile = FOLDER / f"{row.name}.{each.name.replace(' ', '-')}.callgrind"
                each.play(Meter(), seconds / 2)
                gauge = partial(gauges.instructions, each.proxy, profile)
                counts[each.name] = play(each, seconds, gauge)["instructions"]
                print(f"{row.name}: callgrind_annotate {profile}", file=sys.stderr)
    return counts


def play(contender: Contender, seconds: float, *gauges: Gauge) -> Figures:
    meter = Meter(*gauges)
    try:
        contender.play(meter, seconds)
        return meter.figures()
    except (RigError, OSError) as error:
        raise RigError(f"{contender.name}: {error}") from error
