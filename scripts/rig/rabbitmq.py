"""A RabbitMQ node with its default user, and a port mapper of its own."""

import os
import signal
from contextlib import closing
from pathlib import Path

from .amqp import Connection
from .process import HOST, Rig, Server


class RabbitMq(Server):
    """It takes seconds to start, and does so in the background: call `wait` before using it."""

    stop_signal = signal.SIGKILL

    def __init__(self, rig: Rig) -> None:
        super().__init__(rig, "rabbitmq")
        programs = Path(os.environ["RABBIT_BIN"]).absolute()
        # Left to itself, Erlang starts one that outlives it and that the whole machine shares.
        mapper = Server(rig, "epmd")
        environment = {
            # A build from conda keeps its own Erlang in the same folder.
            "PATH": f"{programs}:{os.environ['PATH']}",
            "HOME": rig.folder,
            "LANG": "C.UTF-8",
            "ERL_EPMD_ADDRESS": HOST,
            "ERL_EPMD_PORT": mapper.port,
            "ERL_AFLAGS": "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}",
            "RABBITMQ_NODENAME": f"n{self.port}@localhost",
            "RABBITMQ_NODE_IP_ADDRESS": HOST,
            "RABBITMQ_NODE_PORT": self.port,
            "RABBITMQ_DIST_PORT": rig.reserve_port(),
            "RABBITMQ_MNESIA_BASE": rig.folder / "rabbitmq",
            "RABBITMQ_LOG_BASE": rig.folder,
            "RABBITMQ_PID_FILE": rig.folder / "rabbitmq.pid",
            "RABBITMQ_CONFIG_FILE": rig.write("rabbitmq.conf", "log.console = true\n"),
            "RABBITMQ_ADVANCED_CONFIG_FILE": rig.folder / "advanced.config",
            "RABBITMQ_CONF_ENV_FILE": rig.folder / "rabbitmq-env.conf",
            "RABBITMQ_ENABLED_PLUGINS_FILE": rig.write("plugins", "[]."),
            # The script then becomes the node instead of its parent, so a signal reaches the node.
            "RABBITMQ_ALLOW_INPUT": 1,
            # Schedulers that spin while they wait would take the CPU from what is being measured.
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": (
                "-noinput +B +sbwt none +sbwtdcpu none +sbwtdio none +stbt u"
            ),
        }
        env = ["env", "-i", *(f"{name}={value}" for name, value in environment.items())]
        mapper.launch([*env, "epmd", "-address", HOST, "-port", str(mapper.port)], None)
        self.command = [*env, str(programs / "rabbitmq-server")]
        self.spawn(self.command, None)

    def start(self) -> None:
        """Starts it again after a crash, and waits until it is ready."""
        self.launch(self.command, None)

    def version(self) -> str:
        with closing(Connection(self.port)) as connection:
            return connection.server_version
