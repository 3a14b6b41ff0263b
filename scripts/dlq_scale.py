"""Shows that `riprap dlq` takes time in proportion to a queue's length, and bounded memory.

It prints each command's time, CPU time and peak memory. It fails if a count or the order is wrong.
"""

import argparse
import json
import subprocess
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from rig import RabbitMq, RigError, amqp, open_rig
from rig.process import program

BODY_SIZE = 1000
KINDS = "classic", "quorum"


def export_line(number: int) -> str:
    reason = "patient" if number % 2 else "quick"
    headers = {"x-riprap-reason": reason, "x-riprap-routing-key": f"order.{number}"}
    table = [{"name": name, "type": "string", "value": value} for name, value in headers.items()]
    return json.dumps({"version": 1, "headers": table, "body": str(number).ljust(BODY_SIZE)}) + "\n"


class DeadLetterQueue:
    """Every other message in it has the reason `patient`."""

    def __init__(self, broker: RabbitMq, folder: Path, kind: str, length: int) -> None:
        self.url, self.queue = amqp.amqp_url(broker.port), f"{kind}-{length}"
        self.input, self.output, self.usage = (folder / name for name in ("in", "out", "usage"))
        self.length = length
        with closing(amqp.Connection(broker.port)) as connection:
            connection.declare(self.queue, kind)
        with self.input.open("w") as file:
            file.writelines(map(export_line, range(length)))

    def commands(self) -> Iterator[tuple[str, str]]:
        """Each command, with what it cost."""
        odd, even = self.length // 2, (self.length + 1) // 2
        yield self.run("import", imported=self.length)
        yield self.run("summary", count=self.length)
        yield self.run("peek")
        yield self.run("replay --reason patient --keep --has-room", replayed=odd)
        yield self.run("export")
        self.check_exported(range(self.length))
        yield self.run("purge --reason patient --yes", purged=odd)
        self.run("export")
        self.check_exported(range(0, self.length, 2))
        yield self.run("replay", replayed=even)

    def run(self, command: str, **expected: int) -> tuple[str, str]:
        action, *flags = command.split()
        timer = ["/usr/bin/time", "--format", "%e %U %S %M", "--output", str(self.usage)]
        dlq = [str(program("RIPRAP_BIN")), "dlq", action, self.queue, "--json", "--url", self.url]
        with self.input.open() as source, self.output.open("w") as sink:
            done = subprocess.run(
                [*timer, *dlq, *flags],
                stdin=source,
                stdout=sink,
                stderr=subprocess.PIPE,
                check=False,
            )
        if done.returncode != 0:
            raise RigError(f"{command} failed:\n{done.stderr.decode()[-1000:]}")
        for key, count in expected.items():
            if (found := json.loads(self.output.read_text())[key]) != count:
                raise RigError(f"{command}: {key} is {found}, not {count}")
        seconds, user, system, kilobytes = map(float, self.usage.read_text().split())
        return command, f"{seconds:.1f} s, {user + system:.1f} s of CPU, {kilobytes / 1024:.0f} MiB"

    def check_exported(self, numbers: range) -> None:
        with self.output.open() as file:
            found = [int(json.loads(text)["body"]) for text in file]
        if found != list(numbers):
            misplaced = sum(a != b for a, b in zip(found, numbers, strict=False))
            raise RigError(f"exported {len(found)} of {len(numbers)}, {misplaced} out of place")


def main() -> None:
    parser = argparse.ArgumentParser(prog="dlq-scale", description=__doc__)
    parser.add_argument("lengths", nargs="*", type=int, default=[10_000, 100_000])
    parser.add_argument("--kind", choices=KINDS, help="only this type of queue")
    options = parser.parse_args()
    with open_rig() as rig:
        broker = RabbitMq(rig)
        broker.wait()
        print(f"RabbitMQ {broker.version()}, bodies of {BODY_SIZE} bytes")
        for kind in [options.kind] if options.kind else KINDS:
            for length in options.lengths:
                for command, cost in DeadLetterQueue(broker, rig.folder, kind, length).commands():
                    print(f"{kind:8}{length:>9,}  {command:44}{cost}")


main()
