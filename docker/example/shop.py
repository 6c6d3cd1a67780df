"""The application: an order comes up for a payment check ten minutes after it was placed."""

PAYMENT_WINDOW_MS = 10 * 60 * 1000


def declare(channel):
    channel.queue_declare("payment-checks", durable=True)
    arguments = {
        "x-message-ttl": PAYMENT_WINDOW_MS,
        "x-dead-letter-exchange": "",
        "x-dead-letter-routing-key": "payment-checks",
    }
    channel.queue_declare("awaiting-payment", durable=True, arguments=arguments)


def place_order(channel, order):
    channel.basic_publish("", "awaiting-payment", order.encode())


def cancel_unpaid(channel, paid):
    """Returns the orders whose time is up and that are not in `paid`."""
    cancelled = []
    while body := channel.basic_get("payment-checks", auto_ack=True)[2]:
        if body.decode() not in paid:
            cancelled.append(body.decode())
    return cancelled
