"""A TCP relay whose connections can be cut."""

import socket
import time
from contextlib import suppress
from dataclasses import dataclass
from threading import Thread

from .process import HOST, Rig, Server

# Seconds for which answers are dropped before a cut, so that some replies are lost.
SILENCE = 0.1


@dataclass
class Connection:
    client: socket.socket
    server: socket.socket
    is_cut: bool = False


class Link(Server):
    """It runs in this process, with two threads for each connection."""

    def __init__(self, rig: Rig, server: Server) -> None:
        super().__init__(rig, "link")
        self._server_port = server.port
        self._connections: list[Connection] = []
        self._listener = rig.cleanup.enter_context(socket.create_server((HOST, self.port)))
        rig.cleanup.callback(hang_up, self._listener)
        Thread(target=self._accept, daemon=True).start()

    def cut(self, tells_server: bool) -> None:
        """A server that is not told keeps its sessions, and their locks."""
        connections = list(self._connections)
        for connection in connections:
            connection.is_cut = True
        time.sleep(SILENCE)
        for connection in connections:
            hang_up(connection.client)
            if tells_server:
                hang_up(connection.server)

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                Thread(target=self._relay, args=[self._listener.accept()[0]], daemon=True).start()

    def _relay(self, client: socket.socket) -> None:
        with (
            client,
            suppress(OSError),
            socket.create_connection((HOST, self._server_port)) as server,
        ):
            for end in client, server:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection = Connection(client, server)
            self._connections.append(connection)
            Thread(target=pass_requests, args=[connection], daemon=True).start()
            pass_answers(connection)
            self._connections.remove(connection)
            hang_up(client)


def pass_requests(connection: Connection) -> None:
    with suppress(OSError):
        while data := connection.client.recv(65536):
            connection.server.sendall(data)
    if not connection.is_cut:
        hang_up(connection.server)


def pass_answers(connection: Connection) -> None:
    with suppress(OSError):
        while data := connection.server.recv(65536):
            if not connection.is_cut:
                connection.client.sendall(data)


def hang_up(end: socket.socket) -> None:
    """Unlike closing, this wakes a thread that waits on the socket."""
    with suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
