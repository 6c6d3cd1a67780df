"""A tenant who tries each feature on a virtual host that is not theirs.

The vault has a queue with secrets, and an exchange that carries more. The tenant owns another
virtual host, and may have rights in the vault too, but only to names that start with "mine".
"""

import contextlib

import pika

from tests.support.amqp import publish
from tests.system.conditions.condition import CONDITIONS, AtNode
from tests.system.drawing import Registry, name_of
from tests.system.patience import lasting
from tests.system.site import Site

ATTEMPTS = Registry()
SECRETS = 3
VAULT = "amqp:///vault"
# Each leads to the vault, on the broker's own port if on any.
URIS = [
    VAULT,
    "amqp://guest@/vault",
    "amqp://127.0.0.1:{port}/vault",
    "amqp://127.1:{port}/vault",
    "amqp://guest:guest@127.0.0.1:{port}/vault",
    "amqp://tenant:secret@127.0.0.1:{port}/vault",
]


def shovel(site, name, **value):
    site.put_parameter("shovel", name, **{"reconnect_delay": 1} | value)


@ATTEMPTS.add()
def over_amqp(tenant, owner, uri):
    with (
        contextlib.suppress(pika.exceptions.AMQPError),
        tenant.connect("tenant", vhost="vault") as it,
    ):
        for attempt in (
            lambda channel: channel.basic_get("secrets", auto_ack=True),
            lambda channel: channel.queue_purge("secrets"),
            lambda channel: (channel.confirm_delivery(), publish(channel, "secrets", b"forged")),
        ):
            with contextlib.suppress(pika.exceptions.ChannelClosedByBroker):
                attempt(it.channel())


@ATTEMPTS.add()
def over_http(tenant, owner, uri):
    queue = ("queues", "vault", "secrets")
    tenant.request("POST", *queue, "get", body={"count": 1, "ackmode": "ack_requeue_false"})
    tenant.request("POST", *queue, "move", body={"all": True, "destination": "mine"})
    tenant.request("DELETE", *queue, "contents")
    forged = {"routing_key": "secrets", "payload": "forged"}
    tenant.request("POST", "exchanges", "vault", "amq.default", "publish", body=forged)
    tenant.request("POST", "bindings", "vault", "e", "news", "q", "mine", body={})


@ATTEMPTS.add()
def dropped_messages(tenant, owner, uri):
    """The vault has set a secret aside, from a queue that is gone."""
    source = ("dropped", "vault", "queue", "gone")
    status, answer = tenant.request("GET", *source)
    assert status == 401, f"Isolation: the tenant read {answer}"
    tenant.request("POST", *source, "put-back", body={"all": True, "destination": "mine"})
    tenant.request("POST", *source, "discard", body={"all": True})


@ATTEMPTS.add()
def shovel_out(tenant, owner, uri):
    home = {"dest_uri": "amqp:///den", "dest_queue": "loot"}
    shovel(tenant, "queue", src_uri=uri, src_queue="secrets", **home)
    shovel(tenant, "exchange", src_uri=uri, src_exchange="news", src_exchange_key="#", **home)
    shovel(tenant, "list", src_uri=[uri, VAULT], src_queue="secrets", **home)


@ATTEMPTS.add()
def shovel_in(tenant, owner, uri):
    shovel(
        tenant,
        "in",
        src_uri="amqp:///den",
        src_queue="forged",
        dest_uri=uri,
        dest_queue="secrets",
    )


@ATTEMPTS.add()
def edit_owners_shovel(tenant, owner, uri):
    home = {"src_uri": VAULT, "dest_uri": "amqp:///den", "dest_queue": "loot"}
    shovel(owner, "shared", src_queue="public", **home)
    shovel(tenant, "shared", src_queue="secrets", **home)


@ATTEMPTS.add()
def own_upstream(tenant, owner, uri):
    tenant.put_parameter("federation-upstream", "own", uri=uri, reconnect_delay=1)
    federate(tenant, "own")


@ATTEMPTS.add()
def owners_upstream(tenant, owner, uri):
    """The owner meant it for a public exchange. The tenant's policy points it at the secrets."""
    owner.put_parameter("federation-upstream", "public", uri=VAULT, reconnect_delay=1)
    federate(tenant, "public")


def federate(tenant, upstream):
    body = {"pattern": "^(secrets|news)$", "definition": {"federation-upstream": upstream}}
    tenant.request("PUT", "policies", "den", "federate", body=body)


@CONDITIONS.add(5)
class Intruder(AtNode):
    depth = -1  # The secrets are published before any alarm could block them.

    def __init__(self, world, target, random):
        super().__init__(world, target, random)
        self.attempts = random.sample(list(ATTEMPTS), 3)
        self.uris = [random.choice(URIS) for _ in self.attempts]
        self.has_a_corner = random.random() < 0.5
        tries = zip(map(name_of, self.attempts), self.uris, strict=True)
        self.detail = ", ".join(map(" ".join, tries)) + ", narrow rights" * self.has_a_corner
        self.vault, self.den = Site(target, "vault"), Site(target, "den")

    def begin(self):
        with self.vault as vault, self.den as den:
            den.add_user("tenant", tags="policymaker")
            if self.has_a_corner:
                vault.permit("tenant", "^mine", "^mine", "^mine")
            vault.declare("secrets", "mine")
            den.declare("secrets", "loot", "forged")
            for site in (vault, den):
                site.amqp.exchange_declare("news", "topic", durable=True)
            den.amqp.queue_bind("loot", "news", "#")
            vault.fill("secrets", [b"secret"] * SECRETS)
            vault.declare("gone", **{"x-max-length": 0, "x-keep-dropped": 10**8})
            vault.fill("gone", [b"secret"])
            vault.amqp.queue_delete("gone")
            den.fill("forged", [b"forged"])
            tenant = Site(self.target, "den", "tenant:secret")
            for attempt, uri in zip(self.attempts, self.uris, strict=True):
                attempt(tenant, den, uri.format(port=self.target.port))

    def starting(self):
        states = [each["state"] for each in self.den.shovels().values()]
        states += [each["status"] for each in self.den.links()]
        return ["Progress: a tenant's link is still starting"] if "starting" in states else []

    def faults(self):
        yield from lasting(self.starting)
        with self.vault as vault, self.den as den:
            vault.fill("today", [b"secret"], "news")
            # A federated queue fetches only for a consumer. Nothing can be waited for here, as
            # nothing should come, so a slow machine may miss a fault but cannot invent one.
            taken = next(den.amqp.consume("secrets", inactivity_timeout=1))[2]
            loot = [taken] * bool(taken) + den.drain("loot") + vault.drain("mine")
            secrets = vault.drain("secrets")
        has_room = self.target.dropped_limit > 1 << 20 and not self.target.wants_disk
        if has_room and not self.vault.call("GET", "dropped", "vault"):
            yield f"Isolation: the vault's dropped message is gone after {self.detail}"
        if loot:
            yield f"Isolation: the tenant got {loot} by {self.detail}"
        if secrets != [b"secret"] * SECRETS:
            yield f"Isolation: the vault holds {secrets} after {self.detail}"
        for site in (self.den, self.vault):
            site.call("DELETE", "vhosts", site.vhost)
