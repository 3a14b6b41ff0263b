"""Just enough AMQP 0-9-1 for the demo and the benchmark: one channel, and the default user."""

import io
import socket
import struct
from dataclasses import dataclass

from .process import HOST, TIMEOUT, RigError

USER = PASSWORD = "guest"
FRAME_MAX = 131072
FRAME_OVERHEAD = 8
METHOD, HEADER, BODY = 1, 2, 3

# A class and a method. The answer to a request is the next method of its class.
Method = tuple[int, int]
START, START_OK, TUNE, TUNE_OK, OPEN = ((10, n) for n in (10, 11, 30, 31, 40))
OPEN_CHANNEL = 20, 10
DECLARE, PURGE = (50, 10), (50, 30)
QOS, CONSUME, CANCEL, PUBLISH, DELIVER, ACK, NACK = ((60, n) for n in (10, 20, 30, 40, 60, 80, 120))
SELECT_CONFIRMS = 85, 10

EMPTY_TABLE = bytes(4)
RESERVED = bytes(2)


def amqp_url(port: int) -> str:
    return f"amqp://{USER}:{PASSWORD}@{HOST}:{port}/%2F"


def short(text: str) -> bytes:
    return bytes([len(text.encode())]) + text.encode()


def long(data: bytes) -> bytes:
    """A long string, or a table of these entries."""
    return struct.pack(">I", len(data)) + data


def frame(kind: int, payload: bytes, channel: int = 1) -> bytes:
    return struct.pack(">BHI", kind, channel, len(payload)) + payload + b"\xce"


def method(name: Method, arguments: bytes = b"") -> bytes:
    return frame(METHOD, struct.pack(">HH", *name) + arguments, channel=int(name[0] != START[0]))


def publish(queue: str, body: bytes, persistent: bool) -> bytes:
    """For a body that fits one frame. Its only property is the delivery mode."""
    header = struct.pack(">HHQHB", PUBLISH[0], 0, len(body), 0x1000, 1 + persistent)
    route = RESERVED + short("") + short(queue) + b"\0"
    return method(PUBLISH, route) + frame(HEADER, header) + frame(BODY, body)


def ack(tag: int) -> bytes:
    return method(ACK, struct.pack(">QB", tag, 0))


def requeue(tag: int) -> bytes:
    return method(NACK, struct.pack(">QB", tag, 0b10))


@dataclass(frozen=True)
class Delivery:
    tag: int
    body: bytes
    # Of its three frames together.
    size: int


class Connection:
    def __init__(self, port: int) -> None:
        self.socket = socket.create_connection((HOST, port), TIMEOUT)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.input = io.BufferedReader(socket.SocketIO(self.socket, "rb"), FRAME_MAX)
        self.send = self.socket.sendall

        self.send(b"AMQP\0\0\x09\x01")
        version = self.expect(START).partition(short("version") + b"S")[2]
        self.server_version = version[4 : 4 + int.from_bytes(version[:4], "big")].decode()
        response = long(f"\0{USER}\0{PASSWORD}".encode())
        self.send(method(START_OK, EMPTY_TABLE + short("PLAIN") + response + short("en_US")))
        self.expect(TUNE)
        self.send(method(TUNE_OK, struct.pack(">HIH", 1, FRAME_MAX, 0)))
        self.call(OPEN, short("/") + RESERVED)
        self.call(OPEN_CHANNEL, short(""))

    def close(self) -> None:
        self.socket.close()

    def declare(self, queue: str, kind: str | None = None) -> int:
        """Declares a durable queue, and gives the number of messages ready in it."""
        arguments = short("x-queue-type") + b"S" + long(kind.encode()) if kind else b""
        answer = self.call(DECLARE, RESERVED + short(queue) + b"\x02" + long(arguments))
        return int.from_bytes(answer[-8:-4], "big")

    def purge(self, queue: str) -> None:
        self.call(PURGE, RESERVED + short(queue) + b"\0")

    def select_confirms(self) -> None:
        self.call(SELECT_CONFIRMS, b"\0")

    def consume(self, queue: str, prefetch: int, tag: str = "only") -> None:
        self.call(QOS, struct.pack(">IHB", 0, prefetch, 0))
        self.call(CONSUME, RESERVED + short(queue) + short(tag) + b"\0" + EMPTY_TABLE)

    def cancel(self) -> None:
        self.call(CANCEL, short("only") + b"\0")

    def delivery(self) -> Delivery:
        deliver, header, body = self.expect(DELIVER), self.payload(), self.payload()
        (tag,) = struct.unpack_from(">Q", deliver, 1 + deliver[0])
        return Delivery(tag, body, 4 + len(deliver + header) + len(body) + 3 * FRAME_OVERHEAD)

    def confirm(self) -> int:
        """The number of the next confirm. A classic queue gives them in order."""
        return int.from_bytes(self.expect(ACK)[:8], "big")

    def call(self, name: Method, arguments: bytes) -> bytes:
        self.send(method(name, arguments))
        return self.expect((name[0], name[1] + 1))

    def expect(self, name: Method) -> bytes:
        payload = self.payload()
        if struct.unpack_from(">HH", payload) != name:
            raise RigError(f"expected the AMQP method {name}, and got {payload[:200]!r}")
        return payload[4:]

    def payload(self) -> bytes:
        head = self.input.read(7)
        if len(head) < 7:
            raise RigError("the AMQP connection closed")
        payload = self.input.read(int.from_bytes(head[3:], "big"))
        self.input.read(1)
        return payload
