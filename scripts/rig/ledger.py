"""What an application was told about each of its writes, to be compared with the database."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

# These say that a write did not happen. After any other error it may have.
ROLLED_BACK = ("40001", "40P01")

# A line for each order and each receipt, in the form that `Write.parse` reads.
WRITES = """
    SELECT concat_ws(' ', key, floor(extract(epoch FROM created_at) * 1000), orders.id, items.ids)
    FROM orders LEFT JOIN (
        SELECT order_id, string_agg(id::text, ' ' ORDER BY id) AS ids FROM items GROUP BY order_id
    ) AS items ON order_id = orders.id
    UNION ALL SELECT concat_ws(' ', key, floor(extract(epoch FROM created_at) * 1000), id)
    FROM receipts
"""
# Each product's stock starts at 0, and falls by 1 for each order that has it as an item.
WRONG_STOCK = """
    SELECT id FROM stock
    WHERE quantity <> -(SELECT count(DISTINCT order_id) FROM items WHERE product = stock.id)
"""


@dataclass(frozen=True)
class Write:
    """The key is the application's own. The database has no constraint on it."""

    key: str
    created_ms: int
    # Of its row, and then of that row's children.
    ids: tuple[int, ...]

    @staticmethod
    def parse(line: str) -> "Write":
        key, created_ms, own, *children = line.split()
        return Write(key, int(created_ms), (int(own), *sorted(map(int, children))))

    def matches(self, other: "Write") -> bool:
        # Drivers differ in how they round to milliseconds.
        return self.ids == other.ids and abs(self.created_ms - other.created_ms) <= 1


class Ledger:
    """Several threads may add to it."""

    def __init__(self) -> None:
        self._written: dict[str, Write] = {}
        self._failed: dict[str, tuple[str, str]] = {}

    def written(self, write: Write) -> None:
        self._written[write.key] = write

    def failed(self, key: str, sqlstate: str, message: str) -> None:
        self._failed[key] = sqlstate, message

    def count(self) -> int:
        return len(self._written)

    def errors(self) -> Counter[tuple[str, str]]:
        """By SQLSTATE and message."""
        return Counter(self._failed.values())

    def stored_despite_error(self, writes: Iterable[str]) -> int:
        return sum(Write.parse(line).key in self._failed for line in writes)

    def faults(self, writes: Iterable[str], wrong_stock: Iterable[str]) -> list[str]:
        """How the results of `WRITES` and `WRONG_STOCK` contradict what the application heard."""
        rows = [Write.parse(line) for line in writes]
        stored = {row.key: row for row in rows}
        told = self._written
        kinds = {
            "lost": [key for key in told if key not in stored],
            "doubled": [key for key, n in Counter(row.key for row in rows).items() if n > 1],
            "stored with other values": [
                f"{told[key]} as {row}"
                for key, row in stored.items()
                if key in told and not told[key].matches(row)
            ],
            "stored although rolled back": [
                key
                for key, (sqlstate, _) in self._failed.items()
                if key in stored and sqlstate in ROLLED_BACK
            ],
            "stored but never sent": sorted(stored.keys() - told.keys() - self._failed.keys()),
            "products with the wrong stock": list(wrong_stock),
        }
        return [f"{len(each)} {kind}, such as {each[0]}" for kind, each in kinds.items() if each]
