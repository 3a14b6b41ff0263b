"""The results' place in the docs."""

import sys
from pathlib import Path

from . import chart, tables
from .results import Results

PAGE = Path("docs/benchmarks.md")
CHART = PAGE.with_suffix(".svg")
START, END = "<!-- benches/run --publish writes from here -->\n", "<!-- to here -->\n"


def publish(results: Results) -> None:
    before, _, rest = PAGE.read_text("utf-8").partition(START)
    _, is_marked, after = rest.partition(END)
    if not is_marked:
        sys.exit(f"error: {PAGE} lacks the lines that mark its results:\n{START}{END}")
    body = f"\n![riprap against its targets]({CHART.name})\n\n{tables.markdown(results)}\n"
    PAGE.write_text(before + START + body + END + after, "utf-8")
    CHART.write_text(chart.svg(results), "utf-8")
    print(f"==> Wrote {PAGE} and {CHART}", file=sys.stderr)
