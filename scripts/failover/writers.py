"""Clients that write numbered entries, and remember what they were told of each."""

import itertools
import threading
import time
from contextlib import closing
from typing import Literal

from rig import Client, Endpoint, FatalError, SqlError

# No key, so that an entry that is written twice stays twice.
SCHEMA = "CREATE TABLE ledger (writer int, entry int)"
PAUSE = 0.05
# Longer than any of riprap's own deadlines.
CLIENT_TIMEOUT = 150

Style = Literal["autocommit", "transaction", "pinned"]
STYLES: list[Style] = ["autocommit", "autocommit", "transaction", "pinned"]


class Writer(threading.Thread):
    """It writes an entry again only after an error which says that it was not written."""

    def __init__(self, number: int, endpoint: Endpoint, style: Style) -> None:
        super().__init__(daemon=True)
        self.number = number
        self._endpoint = endpoint
        self._style = style
        self._entry = 0
        self._stopping = threading.Event()
        # When each entry was acknowledged.
        self.acknowledged: dict[int, float] = {}
        self.unknown: list[int] = []
        self.errors: list[str] = []

    def run(self) -> None:
        while not self._stopping.wait(PAUSE):
            try:
                with closing(Client(self._endpoint, CLIENT_TIMEOUT)) as client:
                    self._write_on(client)
            except SqlError as error:
                self.errors.append(error.code)
            except FatalError as error:
                self.errors.append(f"FATAL {error.code}")
            except OSError as error:
                self.errors.append(type(error).__name__)

    def stop(self) -> None:
        self._stopping.set()
        self.join()

    def longest_pause(self, since: float) -> float:
        """The longest time between two acknowledgements, of which the second came after `since`."""
        times = list(self.acknowledged.values())
        return max(after - before for before, after in itertools.pairwise(times) if after > since)

    def has_written_since(self, since: float) -> bool:
        return max(list(self.acknowledged.values()), default=0) > since

    def _write_on(self, client: Client) -> None:
        if self._style == "pinned":
            client.query(f"SELECT pg_advisory_lock({self.number})")
        while not self._stopping.wait(PAUSE):
            try:
                self._write(client)
            except SqlError as error:
                self.errors.append(error.code)
                if "retry=statement" not in error.hint and "retry=transaction" not in error.hint:
                    self._record_unknown()
                client.query("ROLLBACK")
            except OSError as error:
                if not (isinstance(error, FatalError) and error.code == "08006"):
                    self._record_unknown()
                raise
            else:
                self.acknowledged[self._entry] = time.monotonic()
                self._entry += 1

    def _write(self, client: Client) -> None:
        insert = f"INSERT INTO ledger VALUES ({self.number}, {self._entry})"
        for statement in ["BEGIN", insert, "COMMIT"] if self._style == "transaction" else [insert]:
            client.query(statement)

    def _record_unknown(self) -> None:
        self.unknown.append(self._entry)
        self._entry += 1
