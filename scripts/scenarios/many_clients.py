"""More clients than the server has connections."""

from collections import Counter
from contextlib import ExitStack, closing

from rig import Client, wait_until

from .common import Demo, Side, at_once

CLIENTS = 200
QUERIES_EACH = 10
# Reading pg_backend_pid() itself would reserve the backend for this client.
BACKEND = "SELECT pid, pg_sleep(0.01) FROM pg_stat_get_activity(pg_backend_pid())"


def many_clients(demo: Demo) -> None:
    """200 clients at once, on a server that takes 100 connections."""
    demo.show(run(demo, side) for side in demo.sides)


def run(demo: Demo, side: Side) -> list[str]:
    def work(client: Client) -> list[str]:
        return [client.query(BACKEND)[0] for _ in range(QUERIES_EACH)]

    clients = []
    refusals: Counter[str] = Counter()
    with ExitStack() as cleanup:
        for _ in range(CLIENTS):
            try:
                clients.append(cleanup.enter_context(closing(Client(side.endpoint))))
            except ConnectionError as error:
                refusals[str(error)] += 1
        answers = [pid for pids in at_once(work, clients) for pid in pids]
    if side.endpoint == side.server:
        # Or the other side would find the server still full.
        count = f"SELECT count(*) FROM pg_stat_activity WHERE datname = '{side.server.database}'"
        wait_until("the clients to leave", lambda: demo.postgres.sql(count) == "0")
    backends = len(set(answers))
    return [
        f"{len(clients)} clients ran {len(answers)} queries on {backends} server connections",
        *(f"{count} were refused: {why}" for why, count in refusals.items()),
    ]
