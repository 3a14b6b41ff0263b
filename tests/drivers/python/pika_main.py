"""pika, playing the part that tests/e2e/amqp/clients/mod.rs describes."""

import itertools
import os

import pika

queue = os.environ["AMQP_QUEUE"]

with pika.BlockingConnection(pika.URLParameters(os.environ["AMQP_URL"])) as connection:
    channel = connection.channel()
    arguments = {"x-queue-type": os.environ["AMQP_QUEUE_TYPE"]}
    channel.queue_declare(queue, durable=True, arguments=arguments)
    channel.confirm_delivery()
    for body in "poison", "invalid", "flaky", "good":
        persistent = pika.BasicProperties(delivery_mode=pika.DeliveryMode.Persistent)
        channel.basic_publish("", queue, body, persistent, mandatory=True)

    channel.basic_qos(prefetch_count=1)
    for delivery, properties, body in itertools.islice(channel.consume(queue), 8):
        attempt = int((properties.headers or {}).get("x-riprap-attempt", 1))
        print("got", body.decode(), attempt)
        match body, attempt:
            case (b"poison", _) | (b"flaky", 1):
                channel.basic_nack(delivery.delivery_tag)
            case b"invalid", _:
                channel.basic_reject(delivery.delivery_tag, requeue=False)
            case _:
                channel.basic_ack(delivery.delivery_tag)
