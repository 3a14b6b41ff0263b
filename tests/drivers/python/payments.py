"""A payment consumer with no code to retry or reconnect, for tests/e2e/amqp/payments.rs."""

import os

import pika
import psycopg

CHARGE = "INSERT INTO charges (order_id) VALUES (%s)"
CLAIM = "INSERT INTO handled (key) VALUES (%s) ON CONFLICT DO NOTHING"
ANNOUNCE = "INSERT INTO outbox (order_id, event) VALUES (%s, 'charged')"

db = psycopg.connect(os.environ["DATABASE_URL"], autocommit=True)
channel = pika.BlockingConnection(pika.URLParameters(os.environ["AMQP_URL"])).channel()
channel.basic_qos(prefetch_count=1)

for delivery, _, body in channel.consume(os.environ["AMQP_QUEUE"]):
    order = body.decode()
    try:
        with db.transaction():
            is_new = db.execute(CLAIM, [order]).rowcount
            if is_new:
                db.execute(CHARGE, [order])
                db.execute(ANNOUNCE, [order])
    except psycopg.Error as error:
        print("failed", order, error.sqlstate, flush=True)
        channel.basic_nack(delivery.delivery_tag)
    else:
        channel.basic_ack(delivery.delivery_tag)
        print("charged" if is_new else "skipped", order, flush=True)
