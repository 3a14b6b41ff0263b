"""Dramatiq, playing the part that tests/e2e/amqp/clients/frameworks.rs describes."""

import os
import signal

import dramatiq
from dramatiq.brokers.rabbitmq import RabbitmqBroker

url, queue = os.environ["AMQP_URL"], os.environ["AMQP_QUEUE"]

# The recipe.
dramatiq.set_broker(RabbitmqBroker(url=url, confirm_delivery=True))


@dramatiq.actor(queue_name=queue, max_retries=0)
def on_order(order):
    handle(order)


# The test.
seen = []


def handle(body):
    # In one write, since other threads log.
    os.write(1, f"got {body}\n".encode())
    seen.append(body)
    if body == "poison" or (body, seen.count(body)) == ("flaky", 1):
        raise RuntimeError(body)


on_order.send("poison")
on_order.send("flaky")
on_order.send_with_options(args=("good",), delay=100)
dramatiq.Worker(dramatiq.get_broker(), worker_threads=1, worker_timeout=50).start()
signal.pause()
