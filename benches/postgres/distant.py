"""Both proxies with a slow link to the server, on which each extra round trip shows."""

from collections.abc import Callable
from functools import partial

from common.row import RIPRAP, Contender, RowContext
from rig import Rig, Server

from .poolers import (
    PGBOUNCER,
    ProxyConfig,
    Workload,
    postgres_for,
    start_pgbouncer,
    start_riprap,
    url,
)
from .stub import SlowLink

DELAY_US = 1000

Start = Callable[[RowContext, Rig, ProxyConfig, Server], Server]


def contenders(workload: Workload, config: ProxyConfig, context: RowContext) -> list[Contender]:
    postgres = postgres_for(context)
    database = postgres.tables(config.scale, config.schema)

    def contender(name: str, start: Start) -> Contender:
        # A link of its own, so that the count has only this proxy's round trips.
        rig = context.proxy_rig()
        link = SlowLink(rig, postgres, DELAY_US)
        proxy = start(context, rig, config, link)
        run = partial(config.workload(name, workload), url(database, proxy, config))
        return Contender(name, run, proxy, [link.gauge])

    return [contender(PGBOUNCER, start_pgbouncer), contender(RIPRAP, start_riprap)]
