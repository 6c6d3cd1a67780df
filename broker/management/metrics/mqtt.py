"""The metrics of MQTT's sessions and retained messages."""

from leveret.broker.management.calls import Call
from leveret.broker.management.endpoints.mqtt import server_of
from leveret.broker.management.metrics.exposition import Collected


def collect(call: Call) -> Collected:
    server, vhosts, collected = server_of(call), list(call.node.vhosts.values()), Collected()
    stores = [vhost.retained for vhost in vhosts]
    if server is None and not any(each.count for each in stores):
        return collected
    lists = [server.clients_of(vhost) for vhost in vhosts] if server else []
    connected = sum(each.connected for each in lists)
    away = sum(len(each.by_id) for each in lists) - connected
    states = [({"state": "connected"}, connected), ({"state": "away"}, away)]
    collected.add("leveret_mqtt_sessions", "Sessions, with a connection and without", states)
    figures = {
        "messages": ("Retained messages", sum(each.count for each in stores)),
        "bytes": ("What they take in the log", sum(each.size for each in stores)),
        "refused_total": ("Those that found no room", sum(each.refused for each in stores)),
    }
    for name, (text, value) in figures.items():
        collected.add(f"leveret_mqtt_retained_{name}", text, [({}, value)])
    return collected
