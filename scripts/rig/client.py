"""A minimal Postgres client. It never retries or reconnects, so it shows what arrives."""

import socket
import struct

from .postgres import Endpoint

PROTOCOL_3_0 = 3 << 16
CLEARTEXT_PASSWORD = struct.pack("!i", 3)


class SqlError(Exception):
    """An ErrorResponse. If it is fatal, the client raises it as a `FatalError`."""

    def __init__(self, body: bytes) -> None:
        fields = {field[:1]: field[1:] for field in body.decode(errors="replace").split("\0")}
        self.code = fields["C"]
        self.hint = fields.get("H", "")
        self.fatal = fields["S"] != "ERROR"
        super().__init__(f"{self.code} {fields['M']}")


class FatalError(ConnectionError):
    """The server closed the connection with this error."""

    def __init__(self, error: SqlError) -> None:
        super().__init__(str(error))
        self.code = error.code


class Client:
    """Raises TimeoutError after `timeout` seconds of silence, and ConnectionError if cut off."""

    def __init__(self, endpoint: Endpoint, timeout: float = 20) -> None:
        self._endpoint = endpoint
        self._socket = socket.create_connection((endpoint.host, endpoint.port), timeout)
        self._input = self._socket.makefile("rb")
        parameters = f"user\0{endpoint.user}\0database\0{endpoint.database}\0\0"
        try:
            self._send(b"", struct.pack("!i", PROTOCOL_3_0) + parameters.encode())
            self._read_until_ready()
        except OSError:
            self.close()
            raise

    def query(self, sql: str) -> list[str]:
        """The first column of each row."""
        return [row[0] for row in self.rows(sql)]

    def rows(self, sql: str) -> list[list[str]]:
        self._send(b"Q", sql.encode() + b"\0")
        return self._read_until_ready()

    def close(self) -> None:
        self._input.close()
        self._socket.close()

    def _send(self, tag: bytes, body: bytes) -> None:
        self._socket.sendall(tag + struct.pack("!i", len(body) + 4) + body)

    def _read(self, size: int) -> bytes:
        data = self._input.read(size)
        if len(data) < size:
            raise ConnectionError("the connection was closed")
        return data

    def _read_until_ready(self) -> list[list[str]]:
        rows, error = [], None
        while True:
            tag, length = struct.unpack("!ci", self._read(5))
            body = self._read(length - 4)
            if tag == b"R" and body == CLEARTEXT_PASSWORD:
                self._send(b"p", self._endpoint.password.encode() + b"\0")
            elif tag == b"D":
                rows.append(columns(body))
            elif tag == b"E":
                error = SqlError(body)
                if error.fatal:
                    raise FatalError(error)
            elif tag == b"Z":
                if error:
                    raise error
                return rows


def columns(data_row: bytes) -> list[str]:
    """A null is read as empty."""
    values, rest = [], data_row[2:]
    while rest:
        end = 4 + max(0, struct.unpack_from("!i", rest)[0])
        values.append(rest[4:end].decode())
        rest = rest[end:]
    return values
