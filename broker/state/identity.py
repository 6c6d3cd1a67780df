"""What tells one broker from another that has the same name."""

import hashlib
import secrets
import socket

from leveret.broker.core.settings import Settings

_MARK_LENGTH = 8


def new_cluster_id(settings: Settings) -> str:
    """The id is random but for its end, which stands for where the broker runs.

    So a broker that starts on an empty folder again finds the queues that its links had at other
    brokers, and does not leave them to fill.
    """
    ports = [str(address) for address in settings.listeners if address.port]
    place = str(settings.data_dir.absolute()) if settings.data_dir else " ".join(ports)
    if not place or settings.cluster_url:
        place = secrets.token_hex()
    mark = hashlib.sha256(ascii((socket.gethostname(), place)).encode()).hexdigest()
    return f"rabbitmq-cluster-id-{secrets.token_urlsafe(12)}{mark[:_MARK_LENGTH]}"


def name_at_other_brokers(cluster_name: str, cluster_id: str) -> str:
    """RabbitMQ takes two brokers of one name for one, and passes nothing between them."""
    is_default = cluster_name == Settings.cluster_name
    return f"{cluster_name}-{cluster_id[-_MARK_LENGTH:]}" if is_default else cluster_name
