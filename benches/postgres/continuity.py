"""What it costs to be ready to look up a lost commit and to replay a lost transaction."""

from common.row import RIPRAP, Contender, RowContext

from .poolers import ProxyConfig, Workload, postgres_for, start_riprap, url

OFF = "switches off"
SWITCHES = ["resolve_commits", "replay_transactions"]


def contenders(workload: Workload, config: ProxyConfig, context: RowContext) -> list[Contender]:
    database = postgres_for(context).tables(config.scale, config.schema)

    def contender(name: str, is_on: bool) -> Contender:
        switches = dict.fromkeys(SWITCHES, is_on)
        riprap = start_riprap(context, context.proxy_rig(), config, **switches)
        return Contender(name, lambda *args: workload(url(database, riprap, config), *args), riprap)

    return [contender(OFF, False), contender(RIPRAP, True)]
