"""Samples as Markdown tables: medians with their spread, and riprap against its rival."""

from dataclasses import dataclass
from operator import attrgetter
from statistics import median


@dataclass(frozen=True)
class Sample:
    """A figure that was not measured is 0."""

    tps: float
    p50_ms: float
    p99_ms: float
    # The proxy's, for each transaction or message.
    cpu_us: float


# By row, then by target, one sample a round. A target that cannot run a row has none.
Results = dict[str, dict[str, list[Sample]]]


def medians(results: Results) -> str:
    lines = [
        [row, target, *figures(samples)]
        for row, targets in results.items()
        for target, samples in targets.items()
    ]
    return table(["Row", "Through", "Per second", "p50, ms", "p99, ms", "Proxy CPU, µs"], lines)


def figures(samples: list[Sample]) -> list[str]:
    if not samples:
        return ["n/a"] * 4
    return [
        with_spread([sample.tps for sample in samples], ",.0f"),
        with_spread([sample.p50_ms for sample in samples], ".3f"),
        with_spread([sample.p99_ms for sample in samples], ".3f"),
        with_spread([sample.cpu_us for sample in samples], ".1f"),
    ]


def ratios(results: Results, rival: str) -> str:
    lines = [
        [
            row,
            *(
                ratio(targets["riprap"], targets[rival], figure)
                for figure in ("cpu_us", "tps", "p50_ms", "p99_ms")
            ),
        ]
        for row, targets in results.items()
    ]
    return table([f"riprap / {rival}", "Proxy CPU", "Per second", "p50", "p99"], lines)


def ratio(ours: list[Sample], theirs: list[Sample], figure: str) -> str:
    """Within each round, so that a slow minute on the machine cancels out."""
    if not theirs:
        return "n/a"
    of = attrgetter(figure)
    if not any(map(of, theirs)):
        return ""
    rounds = [of(a) / of(b) for a, b in zip(ours, theirs, strict=True)]
    return f"{median(rounds):.2f} ({min(rounds):.2f} to {max(rounds):.2f})"


def with_spread(values: list[float], form: str) -> str:
    if not any(values):
        return ""
    middle = median(values)
    return f"{middle:{form}} ±{(max(values) - min(values)) / 2 / middle:.0%}"


def table(header: list[str], lines: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *lines, strict=True)]
    rule = ["-" * width for width in widths]
    return "\n".join(
        "| " + " | ".join(map(str.ljust, cells, widths)) + " |" for cells in [header, rule, *lines]
    )
