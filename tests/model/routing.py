"""Exchanges and bindings of the model, written for clarity and not for speed."""

from dataclasses import dataclass, field


@dataclass
class Exchange:
    type: str
    durable: bool
    auto_delete: bool
    alternate: str | None
    bindings: list = field(default_factory=list)


@dataclass(frozen=True)
class Binding:
    destination: str
    key: str
    arguments: dict


def topic_matches(pattern, words):
    if not pattern:
        return not words
    if pattern[0] == "#":
        return any(topic_matches(pattern[1:], words[skip:]) for skip in range(len(words) + 1))
    return bool(words) and pattern[0] in ("*", words[0]) and topic_matches(pattern[1:], words[1:])


def matches(exchange_type, binding, message):
    if exchange_type == "direct":
        return binding.key == message.key
    if exchange_type == "topic":
        return topic_matches(binding.key.split("."), message.key.split("."))
    if exchange_type == "headers":
        wanted = dict(binding.arguments)
        combine = any if wanted.pop("x-match", "all") == "any" else all
        return combine(message.headers.get(name) == value for name, value in wanted.items())
    return True


def route(exchanges, message):
    """The names that a message reaches, each once. Queues and exchanges never share a name."""
    if message.exchange == "":
        return [message.key]
    reached = [message.exchange]
    for name in reached:
        if exchange := exchanges.get(name):
            hits = [b.destination for b in exchange.bindings if matches(exchange.type, b, message)]
            for destination in hits or [exchange.alternate]:
                if destination not in reached:
                    reached.append(destination)
    return reached
