"""A flow whose AMQP clients log in with tokens, and renew them all the time."""

import contextlib
import time

import pika

from tests.support.provider import Key
from tests.system.conditions.condition import CONDITIONS, AtStation
from tests.system.patience import lasting


@CONDITIONS.add(4)
class RenewedTokens(AtStation):
    """It lasts for the whole run and excuses nothing, so a renewal must not disturb the traffic.

    The flow's tokens outlast any alarm, during which a publisher's new one would not be read.
    """

    depth = -1

    def __init__(self, world, target, random):
        super().__init__(world, target, random)
        self.seconds = random.choice([0.05, 0.3, 1])
        self.detail = f"every {self.seconds} s"
        self.key, self.signatures = Key("only"), []
        self.lapsing = None
        world.cleanup.callback(self._hang_up)  # After the brokers, of which one may be frozen.
        for node in self.flow.nodes:
            node.setups.append(self._settings)
        for client in self.flow.clients:
            client.tokens = self

    @staticmethod
    def targets(world):
        return [flow.stations[0] for flow in world.flows]

    def stopped_flows(self):
        return []

    def _settings(self, cleanup):
        return {
            "auth_backends.0": "oauth2",
            "auth_backends.1": "internal",
            "auth_oauth2.resource_server_id": "rabbitmq",
            "auth_oauth2.inline_signing_keys.only": f"'{self.key.pem}'",
        }

    def issue(self, seconds=3600):
        """For the name that the flow's messages may be signed with."""
        token = self.key.token(seconds=seconds, sub="guest")
        self.signatures.append(token[-40:])
        return token

    def keep_renewing(self, connection):
        def renew():
            connection.update_secret(self.issue(), "renewal")
            self.keep_renewing(connection)

        connection.call_later(self.seconds, renew)

    def begin(self):
        site = self.flow.sites[0]
        self.lapsing = pika.BlockingConnection(
            pika.URLParameters(site.uri(f"lapsing:{self.issue(10)}") + "?heartbeat=0")
        )
        self.lapses_at = time.monotonic() + 10

    def _hang_up(self):
        """A run that breaks off does not wait for the broker to."""
        with contextlib.suppress(pika.exceptions.AMQPError):
            if self.lapsing:
                self.lapsing.close()

    def _is_still_in(self):
        with contextlib.suppress(pika.exceptions.AMQPError):
            self.lapsing.process_data_events()
        return ["Isolation: a connection has outlived its token"] * self.lapsing.is_open

    def faults(self):
        time.sleep(max(0, self.lapses_at - time.monotonic()))
        yield from lasting(self._is_still_in)
        for log in (node.log for node in self.flow.nodes):
            if any(signature in log for signature in self.signatures[::20]):
                yield "Isolation: the log has a token"
