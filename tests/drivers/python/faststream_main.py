"""FastStream, playing the part that tests/e2e/amqp/clients/frameworks.rs describes."""

import asyncio
import os

from faststream import AckPolicy, FastStream
from faststream.rabbit import Channel, QueueType, RabbitBroker, RabbitQueue

url, name = os.environ["AMQP_URL"], os.environ["AMQP_QUEUE"]
queue = RabbitQueue(name, durable=True, queue_type=QueueType(os.environ["AMQP_QUEUE_TYPE"]))

# The recipe.
broker = RabbitBroker(url, default_channel=Channel(prefetch_count=10))


@broker.subscriber(queue, ack_policy=AckPolicy.NACK_ON_ERROR)
async def on_order(order: str):
    await handle(order)


# The test.
app, seen = FastStream(broker), []


async def handle(body):
    print("got", body, flush=True)
    seen.append(body)
    if body == "poison" or (body, seen.count(body)) == ("flaky", 1):
        raise RuntimeError(body)


@app.after_startup
async def send():
    for body in "poison", "flaky", "good":
        await broker.publish(body, queue, persist=True)


asyncio.run(app.run())
