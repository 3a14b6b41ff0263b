"""The full results as Markdown: every goal, figure and count of every row."""

from statistics import median

from common.gauges import CALL, Figures

from .results import Result, Results, Run
from .scores import number, scores

FIGURES = {
    "per_second": "Per second",
    "round_trips": "Round trips",
    "p50_ms": "p50, ms",
    "p99_ms": "p99, ms",
    "cpu_us": "Proxy CPU, µs",
    "cores": "Proxy's cores",
    "broker_us": "Broker CPU, µs",
    "load_us": "Load's CPU, µs",
    "kb": "kB per client",
    "answer_ms": "First answer, ms",
    "pins": "Pins",
    "server_percent": "Server core, %",
    "queries": "Queries",
}
# A system call that is made less often than this for each unit of work appears only in the total.
RARE = 0.005
KEY = (
    "A ratio is taken within each round, and shown as the median with the lowest and highest. "
    "Any other figure is the median of the rounds, ± half their range. "
    'Throughput and p99 are "within noise" if the median misses the target but a round meets it.'
)


def markdown(results: Results) -> str:
    sections = [
        targets(results, run_labels(results)),
        notes(results),
        origins(results),
        figures(results),
        counts(results),
        KEY,
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def run_labels(results: Results) -> dict[Run, str]:
    """Numbers the runs if the results come from more than one."""
    runs = sorted({result.run for _, result in results})
    return {run: str(place) if len(runs) > 1 else "" for place, run in enumerate(runs, 1)}


def targets(results: Results, labels: dict[Run, str]) -> str:
    lines = [
        [
            *("" if place else title, f"`{score.row}`", score.target),
            *(score.figure, score.spread, score.verdict.value, labels[score.run]),
        ]
        for title, group in scores(results).items()
        for place, score in enumerate(group)
    ]
    return table(["Measure", "Row", "Target", "riprap", "Spread", "Met", "Run"], lines)


def notes(results: Results) -> str:
    rows: dict[str, list[str]] = {}
    for row, result in results:
        for note in result.notes:
            rows.setdefault(note, []).append(f"`{row.name}`")
    return "\n".join(f"- {', '.join(names)}: {note}" for note, names in rows.items())


def origins(results: Results) -> str:
    return "\n".join(origin(run, label, results) for run, label in run_labels(results).items())


def origin(run: Run, label: str, results: Results) -> str:
    used = {f"{n} {v}" for _, each in results if each.run == run for n, v in each.versions.items()}
    return (
        f"{f'{label}. ' if label else ''}Measured on {run.started}, "
        f"in {run.rounds} rounds of {run.seconds:g} s, "
        f"with {', '.join([run.riprap, *sorted(used)])}. {run.machine}."
    )


def figures(results: Results) -> str:
    lines = [
        [f"`{row.name}`", name, *(with_spread(result.values(name, each)) for each in FIGURES)]
        for row, result in results
        for name in result.rounds
    ]
    return table(["Row", "Through", *FIGURES.values()], lines)


def with_spread(values: list[float]) -> str:
    if not values:
        return ""
    middle = median(values)
    return f"{number(middle)} ±{(max(values) - min(values)) / 2 / (middle or 1):.0%}"


def counts(results: Results) -> str:
    lines = [
        [f"`{row.name}`", name, *counted(result, name), calls_by_name(result.counts[name])]
        for row, result in results
        for name in result.counts
    ]
    header = ["Wake-ups", "Preemptions", "Instructions", "System calls", "Of which"]
    return table(["Row", "Through", *header], lines)


def counted(result: Result, name: str) -> list[str]:
    traced = result.counts[name]
    return [
        *(with_spread(result.values(name, each)) for each in ("wakeups", "preemptions")),
        *(number(traced[each]) if each in traced else "" for each in ("instructions", "calls")),
    ]


def calls_by_name(traced: Figures) -> str:
    calls = [(count, name) for name, count in traced.items() if name.startswith(CALL)]
    common = sorted((call for call in calls if call[0] >= RARE), reverse=True)
    return ", ".join(f"{name.removeprefix(CALL)} {number(count)}" for count, name in common)


def table(header: list[str], lines: list[list[str]]) -> str:
    """Leaves out the columns that are empty."""
    columns = [
        [name, "-" * max(map(len, [name, *cells])), *cells]
        for name, *cells in zip(header, *lines, strict=True)
        if any(cells)
    ]
    padded = [[cell.ljust(len(column[1])) for cell in column] for column in columns]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in zip(*padded, strict=True))
