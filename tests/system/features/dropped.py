"""The dropped messages that a flow's brokers have set aside, as an operator reads them."""

import contextlib
from urllib.parse import quote

import requests

from tests.support.waiting import wait_until
from tests.system.site import TAKEOVER_SECONDS


class SetAside:
    def __init__(self, flow):
        self.flow = flow
        self._read = {}  # By what the list said of each source and reason, which is cheap to ask.

    def piles(self):
        sites = self.flow.sites
        return [(site, row) for site in sites for row in site.call("GET", "dropped", site.vhost)]

    def numbers(self):
        """Each as often as it is there."""
        found = []
        for site, row in self.piles():
            if str(row) not in self._read:
                [self._read[str(row)]] = wait_until(lambda: _numbers(site, row), TAKEOVER_SECONDS)  # noqa: B023
            found += self._read[str(row)]
        return found

    def bytes_on(self, node):
        """Of their bodies and headers, as the flow sent them."""
        if node not in self.flow.nodes:
            return 0
        messages = [self.flow.traffic.messages[number] for number in self.numbers()]
        return sum(message.size + message.padding for message in messages)

    def has_had_room(self, world):
        """Whether none can have had to give way."""
        most = sum(flow.traffic.bytes + 1000 * len(flow.traffic.messages) for flow in world.flows)
        return all(2 * most < n.dropped_limit and not n.wants_disk for n in self.flow.nodes)


def source_of(site, row):
    return "dropped", site.vhost, row["kind"], row["name"] or "amq.default"


def _numbers(site, row):
    """In a list of its own, or None while a cluster has no leader."""
    path = "/".join(quote(part, safe="") for part in source_of(site, row))
    with contextlib.suppress(AssertionError, requests.ConnectionError):
        messages = site.broker.api.browse(path, reason=row["reason"], truncate=0)
        return [[int(each["properties"].get("message_id", -1)) for each in messages]]
    return None
