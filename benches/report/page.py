"""Writes the summary of the results into the docs."""

import sys
from pathlib import Path

from .results import Results
from .summary import CONTINUITY_ROWS, MAIN_ROWS, SURVEY_ROWS, Summary

PAGE = Path("docs/benchmarks.md")
END = "<!-- to here -->\n"
# The line that starts a part of the page, the rows that the part shows, and its writer.
PARTS = [
    ("<!-- benches/run --publish writes from here -->\n", MAIN_ROWS, Summary.main),
    ("<!-- benches/run --publish writes the survey from here -->\n", SURVEY_ROWS, Summary.survey),
    (
        "<!-- benches/run --publish writes continuity from here -->\n",
        CONTINUITY_ROWS,
        Summary.continuity,
    ),
]


def publish(results: Results, chosen: set[str]) -> None:
    """Rewrites each part that shows one of the chosen rows."""
    parts = [(start, rows, write) for start, rows, write in PARTS if rows & chosen]
    if not parts:
        sys.exit(f"error: {PAGE} shows none of these rows")
    page = PAGE.read_text("utf-8")
    for start, rows, write in parts:
        if missing := rows - {row.name for row, _ in results}:
            sys.exit(f"error: {PAGE} needs results for {', '.join(sorted(missing))}")
        before, _, rest = page.partition(start)
        _, is_marked, after = rest.partition(END)
        if not is_marked:
            sys.exit(f"error: {PAGE} lacks the lines that mark its results:\n{start}{END}")
        summary = Summary([(row, result) for row, result in results if row.name in rows])
        page = f"{before}{start}\n{write(summary)}\n{END}{after}"
    PAGE.write_text(page, "utf-8")
    print(f"==> Wrote {PAGE}", file=sys.stderr)
