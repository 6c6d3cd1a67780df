"""The tasks that the Celery worker runs. Its broker comes from CELERY_BROKER_URL."""

import time

from celery import Celery
from celery.exceptions import Reject

app = Celery("celery_app", backend="rpc://")


@app.task(name="add")
def add(x, y):
    return x + y


@app.task(name="divide")
def divide(x, y):
    return x / y


@app.task(name="clock")
def clock():
    return time.time()


@app.task(name="third_time_lucky", bind=True)
def third_time_lucky(task):
    if task.request.retries < 2:
        raise task.retry(countdown=0)
    return task.request.retries


@app.task(name="always_too_early", acks_late=True)
def always_too_early():
    raise Reject("too early", requeue=True)
