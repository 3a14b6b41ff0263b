"""A temporary folder, ports and processes, all gone when the script ends."""

import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.request import ProxyHandler, build_opener

HOST = "127.0.0.1"
TIMEOUT = 60
# It ignores any proxy in the environment, since every server here is on loopback.
HTTP = build_opener(ProxyHandler({}))
# Below those that the kernel hands out, so nothing takes one while its server is down.
PORTS = range(20_000, 32_768)

# Postgres and PgBouncer refuse to run as root.
SERVER_USER = "postgres" if os.geteuid() == 0 else None

Command = Sequence[str | Path]


class RigError(Exception):
    """Something did not start or finish. The message is for a person."""


class Rig:
    def __init__(self, folder: Path, cleanup: ExitStack) -> None:
        self.folder = folder
        self.cleanup = cleanup

    def write(self, name: str, text: str) -> Path:
        path = self.folder / name
        path.write_text(text)
        if SERVER_USER:
            shutil.chown(path, SERVER_USER)
        return path

    @contextmanager
    def nested(self) -> Iterator["Rig"]:
        """A rig inside this one, with a folder of its own, whose servers end with the block."""
        with new_rig(self.folder) as inner:
            yield inner

    def reserve_port(self) -> int:
        """A free TCP port. Holding the UDP port of the same number keeps other rigs off it."""
        for port in random.sample(PORTS, 1000):
            with suppress(OSError), socket.socket() as trial:
                trial.bind((HOST, port))
                self.cleanup.enter_context(socket.socket(type=socket.SOCK_DGRAM)).bind((HOST, port))
                return port
        raise RigError(f"found no free port from {PORTS.start} to {PORTS.stop}")


@contextmanager
def new_rig(parent: Path | None) -> Iterator[Rig]:
    with TemporaryDirectory(prefix="riprap-", dir=parent) as folder, ExitStack() as cleanup:
        if SERVER_USER:
            shutil.chown(folder, SERVER_USER)
        yield Rig(Path(folder), cleanup)


@contextmanager
def open_rig() -> Iterator[Rig]:
    for signum in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(signum, lambda number, _: sys.exit(128 + number))
    # The caller's own connection or riprap settings must not change what is measured.
    for name in list(os.environ):
        if name.startswith(("PG", "RIPRAP_")) and name not in ("PG_BIN", "PGBOUNCER", "RIPRAP_BIN"):
            del os.environ[name]
    try:
        with new_rig(None) as rig:
            yield rig
    except (RigError, OSError) as error:
        sys.exit(f"error: {error}")


class Server:
    """A process that serves a port of its own until the rig closes."""

    stop_signal = signal.SIGINT

    def __init__(self, rig: Rig, name: str) -> None:
        self.rig = rig
        self.name = name
        self.port = rig.reserve_port()
        self.log = rig.folder / f"{name}.log"

    def launch(self, command: Command, user: str | None) -> None:
        self.spawn(command, user)
        self.wait()

    def spawn(self, command: Command, user: str | None) -> None:
        with self.log.open("ab") as output:
            # In a session of its own, so that Ctrl-C leaves the order of stopping to the rig.
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=self.rig.folder,
                user=user,
                start_new_session=True,
            )
        self.rig.cleanup.callback(stop, self.process, self.stop_signal)

    def wait(self) -> None:
        wait_until(f"{self.name} to start", lambda: self.process.poll() is not None or self.ready())
        if self.process.returncode is not None:
            raise RigError(f"{self.name} did not start:\n{self.log.read_text(errors='replace')}")

    def ready(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex((HOST, self.port)) == 0

    def stop(self) -> None:
        stop(self.process, self.stop_signal)

    def crash(self) -> None:
        """SIGKILL for it and its children, which need not share its process group."""
        # Stopped, it neither forks nor reaps, so the list of its children stays true.
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)
        children = living_children(self.process.pid)
        for child in children:
            os.kill(child, signal.SIGKILL)
        wait_until("its children to die", lambda: not living_children(self.process.pid))
        self.process.kill()
        self.process.wait()


def living_children(parent: int) -> list[int]:
    children = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            state, its_parent = (process / "stat").read_bytes().rpartition(b") ")[2].split()[:2]
            if int(its_parent) == parent and state != b"Z":
                children.append(int(process.name))
    return children


def stop(process: subprocess.Popen[bytes], signum: signal.Signals) -> None:
    process.send_signal(signum)
    try:
        process.wait(timeout=10)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def output_of(command: Command, user: str | None = None) -> str:
    done = subprocess.run(command, capture_output=True, text=True, cwd="/", user=user, check=False)
    if done.returncode != 0:
        raise RigError(f"{command[0]} failed:\n{done.stderr}")
    return done.stdout.strip()


def wait_until(what: str, condition: Callable[[], bool], pause: float = 0.02) -> None:
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        if time.monotonic() > deadline:
            raise RigError(f"timed out after {TIMEOUT} s of waiting for {what}")
        time.sleep(pause)


def program(variable: str) -> Path:
    """The program that an environment variable names, by its path or as a command."""
    found = shutil.which(os.environ[variable])
    if found is None:
        raise RigError(f"{variable} is {os.environ[variable]}, which is not a program")
    return Path(found).absolute()
