"""Celery: `send` queues three tasks, and `work` runs a worker that prints each attempt."""

import os
import sys

from celery import Celery

queue = os.environ["AMQP_QUEUE"]

app = Celery("shop", broker=os.environ["AMQP_URL"], config_source="celery_settings")
app.conf.update(
    task_default_queue=queue,
    task_default_queue_type=os.environ["AMQP_QUEUE_TYPE"],
    # Celery can delay tasks on a quorum queue only behind a topic exchange.
    task_default_exchange_type="topic",
    # Keeps this worker from hearing of another test's.
    control_exchange=queue,
    worker_concurrency=1,
    worker_prefetch_multiplier=1,
    worker_redirect_stdouts=False,
)


@app.task(bind=True)
def handle(task, body):
    attempt = task.request.get("x-riprap-attempt", 1)
    print("got", body, attempt, flush=True)
    if body == "poison" or (body, attempt) == ("flaky", 1):
        raise RuntimeError(body)


if sys.argv[1] == "send":
    for body in "poison", "flaky", "good":
        handle.delay(body)
else:
    app.worker_main(["worker", f"--hostname={queue}@localhost"])
