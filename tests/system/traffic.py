"""The messages of a flow. Each follows from its number, so a consumer can check it unaided."""

from random import Random
from typing import NamedTuple

from tests.system.drawing import KIB, MIB, log_uniform

STRAY_KEY = "stray"


class Message(NamedTuple):
    number: int
    size: int
    padding: int
    priority: int
    is_stray: bool  # Its key fits no binding of an exchange that looks at keys.

    @property
    def body(self):
        return (b"%7d," % self.number * (self.size // 8 + 1))[: self.size]


class Traffic:
    def __init__(self, random, message_limit):
        self._seed = random.getrandbits(32)
        self.smallest = 0
        self.largest = random.choices([4 * KIB, MIB, message_limit], [5, 2, 2])[0]
        self.largest_header = random.choice([0, 0, 100, 100_000])
        self.stray_share = random.choice([0, 0, 0.1])
        self.is_persistent = random.random() < 0.85
        self.signer = "guest" if random.random() < 0.25 else None
        self.is_flood = random.random() < 0.2
        self.pause_seconds = random.choice([0.03, 0.1, 0.3])
        # Beyond this, messages are small and come in a trickle, however long a run takes.
        self.budget_bytes = max(8 * MIB, 3 * self.largest)
        self.priorities = [0]
        self.longest_delay_ms = 0
        self.expiration_ms = None
        self.has_ids = False
        self.tenants = 0  # If there are any, order is promised only within each.
        self.messages = []
        self.bytes = 0

    def __str__(self):
        words = [f"bodies to {self.largest} B", f"headers to {self.largest_header} B"]
        words += ["flood"] * self.is_flood + ["strays"] * bool(self.stray_share)
        words += ["signed"] * bool(self.signer)
        return ", ".join(words + ["transient"] * (not self.is_persistent))

    def next_burst(self):
        random = Random(f"{self._seed} burst {len(self.messages)}")
        floods = self.is_flood and len(self.messages) < 2000 and self.bytes < self.budget_bytes
        count, burst, start = 1 + log_uniform(random, 300 if floods else 2), [], self.bytes
        # One more of the largest must still fit in a transaction.
        while len(burst) < count and self.bytes - start < 100 * MIB:
            burst.append(self._next())
        return burst

    def _next(self):
        number = len(self.messages)
        random = Random(f"{self._seed} {number}")
        size = padding = 0
        if self.bytes < self.budget_bytes:
            # The limit itself is the likeliest size to fail, and too unlikely on any scale.
            size = self.largest if random.random() < 0.02 else log_uniform(random, self.largest)
            size = max(size, self.smallest)
            padding = log_uniform(random, self.largest_header)
        is_stray = random.random() < self.stray_share
        self.bytes += size + padding
        self.messages.append(
            Message(number, size, padding, random.choice(self.priorities), is_stray)
        )
        return self.messages[-1]

    def tenant(self, number):
        return number * number % self.tenants if self.tenants else 0

    def properties(self, message):
        headers = {"kind": "order", "padding": "p" * message.padding}
        if self.tenants:
            headers["tenant"] = f"t{self.tenant(message.number)}"
        if self.has_ids:
            headers["x-deduplication-header"] = str(message.number)
        if self.longest_delay_ms:
            headers["x-delay"] = message.number * 37 % self.longest_delay_ms
        properties = {"message_id": str(message.number), "priority": message.priority}
        if self.signer:
            properties["user_id"] = self.signer
        if self.expiration_ms is not None and message.number % 3 == 0:
            properties["expiration"] = str(self.expiration_ms)
        return properties | {"headers": headers, "delivery_mode": 1 + self.is_persistent}

    def identify(self, properties, body, keeps_signature):
        """The message that this is, or None if it is none that was sent."""
        number = properties.message_id or ""
        if not number.isdigit() or int(number) >= len(self.messages):
            return None
        if properties.user_id != (self.signer if keeps_signature else None):
            return None
        message = self.messages[int(number)]
        padding = (properties.headers or {}).get("padding")
        return message if (body, padding) == (message.body, "p" * message.padding) else None
