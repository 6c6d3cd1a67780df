"""An order service whose failed charges are tried again after 5, 30 and 300 seconds."""

import contextlib
import threading

import pika

DELAYS = (5, 30, 300)
_BACK = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "orders"}
QUEUES = {
    "orders": {},
    "failed": {},
    **{f"retry.{delay}": {"x-message-ttl": delay * 1000, **_BACK} for delay in DELAYS},
}


def definitions(vhost="/"):
    queues = [{"vhost": vhost, "name": name, "arguments": each} for name, each in QUEUES.items()]
    return {"vhosts": [{"name": vhost}], "queues": queues}


def next_stop(attempt):
    """The queue for an order whose attempt of this number has failed, counted from 0."""
    return f"retry.{DELAYS[attempt]}" if attempt < len(DELAYS) else "failed"


def pass_on(channel, properties, body):
    attempt = (properties.headers or {}).get("attempt", 0)
    headers = pika.BasicProperties(headers={"attempt": attempt + 1})
    channel.basic_publish("", next_stop(attempt), body, headers)


def fail(channel, method, properties, body):
    pass_on(channel, properties, body)
    channel.basic_ack(method.delivery_tag)


@contextlib.contextmanager
def worker(url, handle=fail, **options):
    """It consumes `orders` on a thread of its own."""
    with pika.BlockingConnection(pika.URLParameters(url)) as connection:
        channel = connection.channel()
        channel.basic_consume("orders", handle, **options)
        thread = threading.Thread(target=channel.start_consuming)
        thread.start()
        try:
            yield
        finally:
            connection.add_callback_threadsafe(channel.stop_consuming)
            thread.join()


def stops(controls):
    """The queues that messages have reached, in order."""
    return [queue for each in controls.history() for queue in each.queues]


WHOLE_CHAIN = ["orders", "retry.5", "orders", "retry.30", "orders", "retry.300", "orders", "failed"]
