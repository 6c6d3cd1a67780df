"""A broker with login back ends, and what its users can do there."""

import contextlib
import re
from urllib.parse import quote

import pika

from tests.support.api import Api
from tests.support.daemon import Daemon
from tests.support.rabbitmq import RabbitMQ

PLUGINS = [
    "rabbitmq_management",
    *(f"rabbitmq_auth_backend_{n}" for n in ("cache", "http", "ldap")),
]
_SECRET = re.compile(r"hush-")  # Every password of these tests begins so.


@contextlib.contextmanager
def running(folder, settings, advanced, flags, is_reference):
    """It has the vhosts `shop` and `secret`. No password may be in Leveret's log at the end."""
    if is_reference:
        broker = RabbitMQ(folder, plugins=PLUGINS)
        broker.settings, broker.advanced = settings, advanced
    else:
        (folder / "advanced.config").write_text(advanced)
        has_stomp = any(key.startswith("stomp.") for key in settings)
        env = {
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(folder / "advanced.config"),
            "RABBITMQ_ENABLED_PLUGINS": ",".join(PLUGINS + ["rabbitmq_stomp"] * has_stomp),
        }
        lines = "".join(f"{key} = {value}\n" for key, value in settings.items())
        broker = Daemon(folder, *flags, "--log-level", "debug", config=lines, env=env)
    with broker:
        if is_reference:
            broker.wait_for_api()
        for vhost in ("shop", "secret"):
            Api(broker).put(f"vhosts/{vhost}")
        yield broker
        assert is_reference or not _SECRET.search(broker.log), broker.log


def url_of(broker, name, password, vhost="shop"):
    name, password, vhost = (quote(each, safe="") for each in (name, password, vhost))
    return f"amqp://{name}:{password}@127.0.0.1:{broker.port}/{vhost}"


def gets_in(broker, *login):
    try:
        pika.BlockingConnection(pika.URLParameters(url_of(broker, *login))).close()
    except pika.exceptions.AMQPConnectionError:
        return False
    return True


def may(connection, act):
    """Whether a new channel survives `act(channel)`."""
    channel = connection.channel()
    channel.confirm_delivery()
    try:
        act(channel)
    except pika.exceptions.ChannelClosedByBroker as error:
        assert error.reply_code == 403, error
        return False
    channel.close()
    return True


def declaring(name):
    return lambda channel: channel.queue_declare(name, durable=True)


def publishing(exchange, key):
    return lambda channel: channel.basic_publish(exchange, key, b"")


def figure(broker, name, backend):
    text = Api(broker).request("GET", "/metrics").text
    return float(re.search(rf'login_backend_{name}{{backend="{backend}"}} (\S+)', text)[1])
