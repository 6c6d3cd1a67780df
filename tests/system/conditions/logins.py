"""A login back end that is slow or down, or revokes a right, under a user and that user's link."""

import contextlib
import itertools
import threading
import time

import pika

from tests.support.login_service import PASSWORD, LoginService, usual_answer
from tests.system.conditions.condition import CONDITIONS, AtNode
from tests.system.patience import lasting
from tests.system.site import Site

USER = "outsider+administrator"
MOST_MESSAGES = 20_000
RECENT_SECONDS = 5
FAILURES = ["silent", "answering 503", "hanging up"]
# The question's path and name, the new answer, whether that stops the publisher, and what the link
# must then say.
REVOCATIONS = {
    "revoking the vhost": (("vhost", None), "deny", True, "may not connect"),
    "revoking the publisher's exchange": (("resource", "amq.topic"), "deny", True, ""),
    "revoking the link's exchange": (("resource", "amq.default"), "deny", False, "write access"),
    "revoking the link's queue": (("resource", "in"), "deny", False, "access to queue 'in'"),
    "revoking a tag": (("user", None), "allow policymaker", False, "acts as another user"),
}


@CONDITIONS.add(3)
class LoginTrouble(AtNode):
    """No flow depends on the back end, so all of them must keep moving."""

    depth = -1  # Its link is made before any alarm could block that.

    def __init__(self, world, target, random):
        super().__init__(world, target, random)
        self.detail = random.choice([*FAILURES, *REVOCATIONS])
        self.is_cached = random.random() < 0.5
        self.site = Site(target, "outside")
        self.confirmed, self.asked_at = [], 0
        self.refused_at = []  # How many messages had been confirmed at each refusal.
        self.unheeded = []
        self.trouble, self.stopping = contextlib.ExitStack(), threading.Event()
        self.thread = threading.Thread(target=self._publish, daemon=True)
        target.setups.append(self._start_service)

    def _start_service(self, cleanup):
        self.service = cleanup.enter_context(LoginService())
        cleanup.callback(self.stopping.set)
        cleanup.enter_context(self.trouble)
        return self.service.settings | {
            "auth_backends.1": "internal",
            "auth_backends.2": "cache" if self.is_cached else "http",
            "auth_cache.cached_backend": "http",
            "auth_cache.cache_ttl": 1000,
            "auth_http.request_timeout": 3000,
        }

    def _publish(self):
        """Each message has a key of its own to be asked about, and is sent only once."""
        numbers, login = iter(range(MOST_MESSAGES)), pika.PlainCredentials(USER, PASSWORD)
        limits = {"blocked_connection_timeout": 1, "heartbeat": 5}
        while not self.stopping.wait(0.2):
            where = pika.ConnectionParameters(
                "127.0.0.1", self.target.port, "outside", login, **limits
            )
            with self._noting_refusals(), pika.BlockingConnection(where) as connection:
                channel = connection.channel()
                channel.confirm_delivery()
                for number in numbers:
                    kept = pika.BasicProperties(delivery_mode=2)
                    channel.basic_publish("amq.topic", f"in.{number}", b"%d" % number, kept)
                    self.confirmed.append(number)
                    if self.stopping.wait(0.05):
                        break

    @contextlib.contextmanager
    def _noting_refusals(self):
        try:
            yield
        except Exception as error:
            if "refused for user" in repr(error):
                self.refused_at.append(len(self.confirmed))

    def begin(self):
        with self.site as site:
            site.declare("in", "out", "witness")  # The last shows the order in which they came.
            for queue in ("in", "witness"):
                site.amqp.queue_bind(queue, "amq.topic", "in.#")
        here = {"src_uri": "amqp:///outside", "dest_uri": "amqp:///outside", "reconnect_delay": 1}
        if self.detail == "revoking a tag":
            here["dest_uri"] = "amqp://guest@/outside"
        outsider = Site(self.target, "outside", f"{USER}:{PASSWORD}")
        outsider.put_parameter("shovel", "s", src_queue="in", dest_queue="out", **here)
        self.thread.start()
        lasting(lambda: [] if self.confirmed else ["nothing is confirmed yet"])
        if self.detail in REVOCATIONS:
            self.trouble.enter_context(self.service.answering(self._revoking))
            self.refused_at.clear()
            return
        failure = (503, "") if self.detail == "answering 503" else None
        self.trouble.enter_context(self.service.answering(lambda *_: self._noted(failure)))
        if self.detail == "silent":
            self.trouble.enter_context(self.service.holding(lambda *_: self._noted(True)))

    def _revoking(self, path, form):
        question, answer, *_ = REVOCATIONS[self.detail]
        is_revoked = (path, form.get("name")) == question and form["username"] == USER
        return answer if is_revoked else usual_answer(path, form)

    def _still_allowed(self):
        *_, stops_publisher, reason = REVOCATIONS[self.detail]
        if stops_publisher and self.refused_at[:1] != [len(self.confirmed)]:
            yield "Isolation: the outsider publishes without the right to"
        if reason and reason not in (link := self.site.shovels().get("s", {})).get("reason", ""):
            yield f"Isolation: the outsider's link has not lost its right: {link}"

    def _noted(self, answer):
        self.asked_at = time.monotonic()
        return answer

    def untold(self):
        """Other conditions may keep the broker from asking at all."""
        if time.monotonic() - self.asked_at < RECENT_SECONDS and not self.target.is_frozen:
            if self.target.metric("leveret_login_backend_up") == 1:
                yield "Truth: leveret_login_backend_up is 1"
            if "the http login back end fails" not in self.target.log:
                yield "Truth: the log does not name the login back end"

    def end(self):
        if self.detail in REVOCATIONS:
            self.unheeded = lasting(self._still_allowed)
        self.trouble.close()

    def recover(self):
        before = len(self.confirmed)
        self.unrecovered = lasting(
            lambda: (
                ["Progress: a user of the back end cannot publish again"]
                * (len(self.confirmed) == before)
            )
        )
        self.stopping.set()
        self.thread.join(60)

    def _has_overtaken(self, arrived):
        """Whether any came before an earlier one that had been confirmed when it was sent.

        The publisher gives up a blocked connection, and leaves a message in it. The broker reads
        that after the alarm, in no order with those of the next connections.
        """
        confirmed, highest = set(self.confirmed), itertools.accumulate(arrived, max)
        return any(n in confirmed and n < most for n, most in zip(arrived, highest, strict=True))

    def faults(self):
        yield from self.unheeded
        yield from self.unrecovered
        arrived, witnessed = [], []

        def missing():
            arrived.extend(map(int, site.drain("out")))
            witnessed.extend(map(int, site.drain("witness")))
            if lacking := set(self.confirmed) - set(arrived):
                yield f"Balance: the outsider's link has not brought {lacking}"
            elif arrived != witnessed:
                yield f"Balance: the outsider's link was given {witnessed}, and brought {arrived}"

        with self.site as site:
            yield from lasting(missing)
        if len(set(arrived)) < len(arrived) or self._has_overtaken(arrived):
            yield (
                f"Balance: the outsider's messages are repeated or out of order: {arrived}, "
                f"of which {sorted(set(arrived) - set(self.confirmed))} were never confirmed"
            )
        if PASSWORD in self.target.log:
            yield "Isolation: the log has the outsider's password"
        self.site.call("DELETE", "vhosts", self.site.vhost)
