"""A publisher and a consumer with no code to reconnect, for tests/e2e/amqp/restarts.rs."""

import itertools
import os
import sys

import pika

queue = os.environ["AMQP_QUEUE"]
connection = pika.BlockingConnection(pika.URLParameters(os.environ["AMQP_URL"]))
channel = connection.channel()
channel.queue_declare(queue, durable=True)

if sys.argv[1] == "consume":
    channel.basic_qos(prefetch_count=10)
    for delivery, _, body in channel.consume(queue):
        print(body.decode(), flush=True)
        channel.basic_ack(delivery.delivery_tag)

if sys.argv[1] == "confirm":
    channel.confirm_delivery()
persistent = pika.BasicProperties(delivery_mode=pika.DeliveryMode.Persistent)
for number in itertools.count():
    body = f"{sys.argv[1]}-{number}"
    channel.basic_publish("", queue, body, persistent)
    print(body, flush=True)
    connection.sleep(0.01)
