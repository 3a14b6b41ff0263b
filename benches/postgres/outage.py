"""How soon a statement that waited out an outage is answered."""

import re
import time

from common.meter import Meter
from common.row import RIPRAP, Contender, Stage
from rig import RigError

from .poolers import IN_CLEAR, postgres_for, start_riprap
from .stub import Crowd

SECONDS = 3
READY = re.compile(r"^([\d.]+) LOG:  database system is ready to accept", re.MULTILINE)


def outage(stage: Stage) -> list[Contender]:
    postgres = postgres_for(stage)
    riprap = start_riprap(stage, stage.room(), IN_CLEAR)
    client = Crowd(stage.rig, riprap, postgres.tables(1), 1)

    def play(meter: Meter, _: float) -> None:
        # So that stopping takes no time, and adds none to the outage.
        postgres.sql("CHECKPOINT")
        postgres.stop()
        client.start(0)
        time.sleep(SECONDS)
        postgres.start()
        meter.work, answered = client.finish()
        ready = float(READY.findall(postgres.log.read_text())[-1])
        if answered < ready:
            raise RigError("the statement was answered before Postgres was back")
        meter.totals["answer_ms"] = (answered - ready) * 1e3

    return [Contender(RIPRAP, play)]
