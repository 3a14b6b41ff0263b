"""One message that a consumer cannot handle, ahead of good ones, and its replay after the fix."""

import time
from collections import Counter
from contextlib import closing, suppress

from rig.amqp import Connection, ack, amqp_url, publish, requeue

from .common import Demo, at_once

SCHEDULE = {"quick.first_pause": "200ms"}
GOOD = 100
SECONDS = 3


def poison(demo: Demo) -> None:
    """A poison message ahead of 100 good ones, for a consumer that requeues what it fails."""
    demo.broker.wait()
    direct, riprap = at_once(
        consume, [("direct", demo.broker.port), ("orders", demo.broker_proxy.port)]
    )
    demo.show([direct, riprap + replay(demo, "orders")])


def consume(side: tuple[str, int]) -> list[str]:
    queue, port = side
    seen: Counter[bytes] = Counter()
    with closing(Connection(port)) as client, suppress(TimeoutError):
        client.declare(queue)
        client.consume(queue, prefetch=1)
        client.send(b"".join(publish(queue, body, True) for body in [b"poison"] + [b"good"] * GOOD))
        deadline = time.monotonic() + SECONDS
        while (left := deadline - time.monotonic()) > 0:
            client.socket.settimeout(left)
            delivery = client.delivery()
            seen[delivery.body] += 1
            client.send(ack(delivery.tag) if delivery.body == b"good" else requeue(delivery.tag))
    bad, good = seen[b"poison"], seen[b"good"]
    return [f"in {SECONDS} s it was delivered {bad:,} times, and {good} good ones were handled"]


def replay(demo: Demo, queue: str) -> list[str]:
    def dlq(action: str) -> str:
        output = demo.broker_proxy.command(
            "dlq", action, queue, "--url", amqp_url(demo.broker.port)
        )
        return f"`riprap dlq {action} {queue}`: {output}"

    lines = [dlq("count"), dlq("replay")]
    with closing(Connection(demo.broker_proxy.port)) as client:
        client.consume(queue, prefetch=1)
        delivery = client.delivery()
        client.send(ack(delivery.tag))
        client.cancel()
    return [*lines, f"a fixed consumer then handled {delivery.body.decode()!r}"]
