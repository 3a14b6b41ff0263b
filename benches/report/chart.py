"""The goals as SVG: a panel for each measure and target, and a bar for each row."""

from html import escape
from itertools import chain
from statistics import median

from .results import Results
from .scores import Score, Verdict, scores

MARGIN, COLUMN, GUTTER, LINE = 24, 440, 32, 20
# Across a panel: the row's name, then its bar, then its figure.
NAME, BAR = 160, 215
HEADING, HEAD = 46, 84
INK, FAINT = "#1f2328", "#59636e"
LEGEND = {
    Verdict.MET: ("#4c9be8", "Target met"),
    Verdict.NOISE: ("#b4bcc5", "Missed, within noise"),
    Verdict.MISSED: ("#f0883e", "Target missed"),
}


def svg(results: Results) -> str:
    drawn: dict[tuple[str, str], list[Score]] = {}
    for score in chain(*scores(results).values()):
        if score.verdict in LEGEND:
            drawn.setdefault((score.goal.title, score.target), []).append(score)
    parts, bottoms = [], [HEAD, HEAD]
    for (title, _), group in drawn.items():
        column = bottoms.index(min(bottoms))
        place = f"translate({MARGIN + column * (COLUMN + GUTTER)} {bottoms[column]})"
        parts += [f'<g transform="{place}">', *panel(title, group), "</g>"]
        bottoms[column] += HEADING + len(group) * LINE + 16
    width, height = 2 * (MARGIN + COLUMN) + GUTTER, max(bottoms) + 24
    machines = "; ".join(sorted({result.run.machine for _, result in results}))
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}"'
        f' height="{height}" role="img" font-family="Helvetica, Arial, sans-serif" font-size="12">',
        "<title>riprap against its targets</title>",
        box(0, 0, width, height, "white"),
        text(MARGIN, 32, "riprap against its targets", 'font-size="18" font-weight="bold"'),
        *legend(),
        *parts,
        text(MARGIN, height - 14, machines, colour=FAINT),
        "</svg>",
    ]
    return "\n".join(lines) + "\n"


def legend() -> list[str]:
    parts = []
    for place, (colour, meaning) in enumerate(LEGEND.values()):
        x = MARGIN + place * 145
        parts += [box(x, 48, 12, 12, colour), text(x + 18, 58, meaning)]
    key = "Bar: median. Whisker: lowest to highest round. Dashes: target."
    return [*parts, text(MARGIN + COLUMN + GUTTER, 58, key, colour=FAINT)]


def panel(title: str, group: list[Score]) -> list[str]:
    first = group[0]
    limit = first.limit or 0
    # A whisker may be cut short, so that one outlier does not shrink all the bars.
    scale = BAR / (max(1.5 * limit, *(1.1 * median(score.values) for score in group)) or 1)

    def x(value: float) -> float:
        return NAME + min(BAR, max(0, value * scale))

    better = "higher" if first.goal.at_most is None else "lower"
    parts = [
        text(0, 16, title, 'font-size="13" font-weight="bold"'),
        text(0, 34, f"{better} is better", colour=FAINT),
        text(x(limit), 34, first.target, 'text-anchor="middle"', FAINT),
    ]
    for place, score in enumerate(group):
        y = HEADING + place * LINE
        low, high = x(min(score.values)), x(max(score.values))
        parts += [
            text(NAME - 8, y + 11, score.row, 'text-anchor="end"'),
            box(NAME, y, x(median(score.values)) - NAME, 14, LEGEND[score.verdict][0]),
            box(low, y + 6.25, high - low, 1.5, INK),
            text(COLUMN, y + 11, score.figure, 'text-anchor="end"'),
        ]
    line = f"M{x(limit):.1f} {HEADING - 7}v{len(group) * LINE + 5}"
    return [*parts, f'<path d="{line}" stroke="{INK}" stroke-dasharray="3 3"/>']


def text(x: float, y: float, words: str, style: str = "", colour: str = INK) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" fill="{colour}" {style}>{escape(words)}</text>'


def box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:g}" width="{width:.1f}" height="{height:g}" fill="{colour}"/>'
