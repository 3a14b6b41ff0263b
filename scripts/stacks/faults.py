"""Each kind of outage, with the servers that it needs."""

from abc import ABC, abstractmethod

from rig import Link, Postgres, Rig, Server, wait_until

# Room for a pool for each stack, and for the sessions that a cut link leaves behind.
MAX_CONNECTIONS = 300


def start_postgres(rig: Rig) -> Postgres:
    # A new standby would have to wait for the slow checkpoint that follows a promotion.
    return Postgres(
        rig, "scram-sha-256", max_connections=MAX_CONNECTIONS, checkpoint_completion_target=0
    )


class Fault(ABC):
    """A subclass's docstring is its heading."""

    def __init__(self, rig: Rig) -> None:
        self.primary = start_postgres(rig)
        # What riprap connects to.
        self.servers: list[Server] = [self.primary]

    @abstractmethod
    def inject(self) -> None:
        """Returns once clients can be served again."""


class Crash(Fault):
    """kill -9 of Postgres and all its processes"""

    def inject(self) -> None:
        self.primary.crash()
        self.primary.start()


class Restart(Fault):
    """A fast shutdown and a start"""

    def inject(self) -> None:
        self.primary.stop()
        self.primary.start()


class Cut(Fault):
    """A link that drops answers and then closes, which Postgres notices only every other time"""

    def __init__(self, rig: Rig) -> None:
        super().__init__(rig)
        self._link = Link(rig, self.primary)
        self._tells_server = False
        self.servers = [self._link]

    def inject(self) -> None:
        self._tells_server = not self._tells_server
        self._link.cut(self._tells_server)


class Promotion(Fault):
    """kill -9 of the primary, and the promotion of its synchronous standby"""

    def __init__(self, rig: Rig) -> None:
        super().__init__(rig)
        self._standby = start_postgres(rig.cleanup.enter_context(rig.nested()))
        self._standby.stop()
        self.servers.append(self._standby)
        self._add_standby()

    def inject(self) -> None:
        self.primary.crash()
        self._standby.sql("SELECT pg_promote()")
        self.primary, self._standby = self._standby, self.primary
        self._add_standby()

    def _add_standby(self) -> None:
        """The copy is made first, so that once it is promoted it waits for no standby itself."""
        self._standby.follow(self.primary)
        sql = self.primary.sql
        sql("ALTER SYSTEM SET synchronous_standby_names = '*'", "SELECT pg_reload_conf()")
        is_sync = "SELECT 1 FROM pg_stat_replication WHERE sync_state = 'sync'"
        wait_until("a synchronous standby", lambda: bool(sql(is_sync)))
        # This commit returns only when the standby has all the earlier ones.
        sql("SELECT pg_logical_emit_message(true, 'rig', '')")


FAULTS: dict[str, type[Fault]] = {
    "crash": Crash,
    "restart": Restart,
    "cut": Cut,
    "promotion": Promotion,
}
