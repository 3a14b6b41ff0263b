"""The short form of the results, for the docs. `tables` prints the full form."""

from statistics import median

from amqp.contenders import HAPROXY
from common.row import RIPRAP
from postgres.poolers import DIRECT, PGBOUNCER

from .results import Results
from .scores import number, scores
from .tables import notes, origins, run_labels, table

# By the name of a row: its workload.
POSTGRES = {
    "simple-64": "`SELECT`, simple query",
    "extended-64": "`SELECT`, extended query",
    "prepared-64": "`SELECT`, prepared",
    "simple-64-tls": "Simple, with TLS",
    "extended-64-tls": "Extended, with TLS",
    "prepared-64-tls": "Prepared, with TLS",
    "simple-1": "Simple, one client",
    "all-cores-64": "Simple, with a thread for each core",
    "settings-64": "Simple, per-client `application_name`",
    "tpcb-64": "TPC-B-like transaction",
    "1mb-4": "1 MB result",
}
AMQP = {
    "publish-small": "Publish, no confirms",
    "publish-small-confirms": "Publish with confirms",
    "consume-small": "Consume and ack",
    "publish-64kb-confirms": "Publish with confirms",
    "consume-64kb": "Consume and ack",
}
# A row, the figure of one of its goals, and what that goal measures.
OTHERS = [
    ("tenants-64", "per_second", "Throughput with a tenant each, against PgBouncer without"),
    ("tenants-64-function", "per_second", "The same, with the tenant set by a function"),
    ("simple-64", "p99_ms", "p99 latency, against PgBouncer"),
    ("connect-scram", "per_second", "SCRAM logins per second, against PgBouncer"),
    ("connect-clear", "per_second", "Cleartext logins per second, against PgBouncer"),
    ("clients-10000", "cpu_us", "CPU per query with 10,000 clients, against 1,000"),
    ("consumers-4000", "cpu_us", "CPU per message with 4,000 idle consumers, against none"),
    ("outage", "answer_ms", "Time from Postgres's return to a waiting query's answer"),
    ("trip-small", "p50_ms", "Median time from publish to delivery, against HAProxy"),
    ("idle-10000", "kb", "Memory per idle client, without kernel socket memory"),
]
SURVEY = [
    ("audit-64", "cpu_us", "CPU per TPC-B-like transaction with audit triggers, against none"),
    ("audit-64", "pins", "Clients that those triggers pinned"),
    ("survey-first", "answer_ms", "The first client's extra wait for the large catalog"),
    ("survey-reads", "server_percent", "Share of a server core, while nobody writes"),
    ("survey-writes", "server_percent", "Share of a server core, while a client writes"),
    ("survey-unused", "queries", "Queries to a database that no client is using"),
]
CONTINUITY = [
    ("continuity-select-64", "cpu_us", "CPU per `SELECT`"),
    ("continuity-tpcb-64", "per_second", "TPC-B-like transactions per second"),
    ("continuity-tpcb-64", "cpu_us", "CPU per TPC-B-like transaction"),
    ("continuity-write-64", "per_second", "Lone inserts per second"),
    ("continuity-write-64", "cpu_us", "CPU per lone insert"),
    ("continuity-write-1", "per_second", "Lone inserts per second, from one client"),
]
LINK = {
    "link-simple-64": "`SELECT`, simple query",
    "link-extended-64": "`SELECT`, extended query",
    "link-tpcb-64": "TPC-B-like transaction",
    "link-write-64": "Lone insert",
    "link-settings-64": "`SELECT`, per-client `application_name`",
    "link-tenants-64-function": "The same, and in riprap a tenant set by a function",
}
MAIN_ROWS = {*POSTGRES, *LINK, *AMQP, *(name for name, _, _ in OTHERS)}
SURVEY_ROWS = {name for name, _, _ in SURVEY}
CONTINUITY_ROWS = {name for name, _, _ in CONTINUITY}


class Summary:
    """Each part needs the results of its own rows: `main` those of `MAIN_ROWS`, and so on."""

    def __init__(self, results: Results) -> None:
        self._results = results
        self._by_name = {row.name: result for row, result in self._results}
        self._labels = run_labels(self._results)
        self._scores = {
            (score.row, score.goal.figure): score
            for group in scores(self._results).values()
            for score in group
        }

    def main(self) -> str:
        return self._with_notes(self._postgres(), self._link(), self._amqp(), self._others())

    def survey(self) -> str:
        return self._against_targets(SURVEY)

    def continuity(self) -> str:
        return self._against_targets(CONTINUITY)

    def _against_targets(self, measures: list[tuple[str, str, str]]) -> str:
        lines = [
            [row, measure, self._score(row, figure), self._scores[row, figure].target]
            for row, figure, measure in measures
        ]
        return self._with_notes(self._table(["Measure", "Result", "Target"], lines))

    def _with_notes(self, *tables: str) -> str:
        sections = [*tables, notes(self._results), origins(self._results)]
        return "\n\n".join(filter(None, sections)) + "\n"

    def _postgres(self) -> str:
        ways = [DIRECT, PGBOUNCER, RIPRAP]
        lines = [
            [
                *(row, workload, *self._rates(row, ways)),
                *(self._median(row, RIPRAP, "cpu_us"), self._score(row, "cpu_us")),
            ]
            for row, workload in POSTGRES.items()
        ]
        rates = [f"{way}/s" for way in ways]
        return self._table(["Postgres", *rates, "riprap's CPU, µs", "CPU against PgBouncer"], lines)

    def _link(self) -> str:
        ways = [PGBOUNCER, RIPRAP]
        lines = [
            [
                *(row, workload, *(self._median(row, way, "round_trips") for way in ways)),
                self._score(row, "per_second"),
            ]
            for row, workload in LINK.items()
        ]
        trips = [f"{way}'s round trips" for way in ways]
        return self._table(["Over a 1 ms link", *trips, "Throughput against PgBouncer"], lines)

    def _amqp(self) -> str:
        ways = [DIRECT, HAPROXY, RIPRAP]
        lines = [
            [row, workload, *self._rates(row, ways), self._score(row, "per_second")]
            for row, workload in AMQP.items()
        ]
        rates = [f"{way}/s" for way in ways]
        return self._table(["AMQP", *rates, "Throughput against HAProxy"], lines)

    def _others(self) -> str:
        lines = [[row, measure, self._score(row, figure)] for row, figure, measure in OTHERS]
        memory = self._median("idle-10000", PGBOUNCER, "kb")
        lines.append(["idle-10000", "The same for PgBouncer", f"{memory} kB"])
        return self._table(["Measure", "Result"], lines)

    def _rates(self, row: str, contenders: list[str]) -> list[str]:
        return [self._median(row, contender, "per_second") for contender in contenders]

    def _median(self, row: str, contender: str, figure: str) -> str:
        values = self._by_name[row].values(contender, figure)
        return number(median(values)) if values else ""

    def _score(self, row: str, figure: str) -> str:
        score = self._scores[row, figure]
        if not score.values:
            return score.verdict.value
        return f"{score.figure} ({score.spread})" if len(set(score.values)) > 1 else score.figure

    def _table(self, header: list[str], lines: list[list[str]]) -> str:
        """Each line starts with the name of its row."""
        labelled = [
            [f"`{row}`", *cells, self._labels[self._by_name[row].run]] for row, *cells in lines
        ]
        return table(["Row", *header, "Run"], labelled)
