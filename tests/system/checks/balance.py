"""Each confirmed message is delivered once, or counted as dropped for a configured reason."""

from collections import Counter


def some(numbers):
    return f"{len(numbers)} (numbers {sorted(numbers)[:8]})"


def faults(flow):
    for check in (_losses, _inventions, _repeats, _order, _concurrency, _twins, _replies):
        for fault in check(flow):
            yield f"Balance: flow {flow.number} {fault}"


def missing(flow):
    """The faults that more waiting might still mend."""
    return [*_losses(flow), *_replies(flow)]


def _copies(flow):
    """A message ends at the consumer or as a dead letter, and never as both."""
    return Counter(
        n for each in (flow.consumer, *flow.undertakers.values()) for n in each.numbers()
    )


def _losses(flow):
    promise, messages = flow.promise, flow.traffic.messages
    arrived, dropped = set(_copies(flow)), flow.dropped()
    lost = flow.publisher.confirmed - arrived - promise.diverted
    routeless = promise.unbound | {each.number for each in list(messages) if each.is_stray}
    reasons = promise.losses | promise.kept | ({"unroutable"} if routeless else set())
    # These are copies: the message itself has passed, or is still with its sender.
    harmless = promise.spare | ({"duplicate"} if flow.traffic.has_ids else set())
    harmless |= {"refused"} if promise.may_refuse else set()
    if unasked := dropped.keys() - reasons - harmless:
        yield f"had drops for reasons that nobody configured, {sorted(unasked)}: {dict(dropped)}"
    if promise.may_vanish:
        return
    counted = sum(dropped[reason] for reason in reasons)
    aside = Counter(flow.set_aside.numbers() if promise.kept else [])
    if not promise.losses and (wanted := lost - routeless - set(aside)):
        yield f"lost confirmed messages: {some(wanted)}; drops {dict(dropped)}"
    elif promise.counts_survived and counted < len(lost):
        yield f"lost {some(lost)}, but counted {dict(dropped)}"
    extra = sum(aside[n] - (n not in arrived) for n in aside.keys() - routeless - promise.diverted)
    if extra > promise.repeats and not promise.counts_delivered_too:
        yield f"set aside {extra} copies too many, where {promise.repeats} were in flight"
    most = len(messages) - len(arrived) + promise.repeats
    if counted > most and not promise.counts_delivered_too:
        yield f"lacks at most {most} messages, but counted {dict(dropped)}"


def _inventions(flow):
    for consumer in flow.consumers:
        if consumer.strangers:
            yield f"delivered what was never sent: {consumer.strangers[:3]}"
    if refused := flow.publisher.refused & set(flow.consumer.numbers()):
        yield f"delivered what was refused or rolled back: {some(refused)}"


def _too_many(flow, copies):
    extra = copies.total() - len(copies)
    if extra > (most := flow.promise.repeats):
        repeated = {number for number, count in copies.items() if count > 1}
        return f"{extra} extra copies of {some(repeated)}, where {most} were in flight"
    return None


def _repeats(flow):
    if excess := _too_many(flow, _copies(flow)):
        yield f"delivered {excess}"
    # Only a link between brokers can make a second message. Other repeats are redeliveries.
    if not any(link.far for link in flow.links) and not flow.promise.may_vanish:
        fresh = Counter(each.number for each in flow.consumer.deliveries if not each.is_redelivered)
        if twice := {number for number, count in fresh.items() if count > 1}:
            yield f"doubled messages within one broker: {some(twice)}"


def _order(flow):
    if not flow.promise.is_ordered or flow.promise.may_vanish:
        return
    latest = {}
    for number in dict.fromkeys(flow.consumer.numbers()):
        line = flow.traffic.messages[number].priority, flow.traffic.tenant(number)
        if number < latest.get(line, 0):
            yield f"delivered {number} after {latest[line]}"
            return
        latest[line] = number


def _concurrency(flow):
    if excess := flow.consumer.over_limit:
        yield f"had more of a key out than it may, with the messages {excess[:8]}"


def _twins(flow):
    for twin in flow.twins.values():
        copies = Counter(twin.numbers())
        lacking = set(flow.consumer.numbers()) - set(copies)
        if lacking and not flow.promise.may_vanish:
            yield f"left out of the other half of a fanout: {some(lacking)}"
        if excess := _too_many(flow, copies):
            yield f"gave the other half of a fanout {excess}"


def _replies(flow):
    if unanswered := flow.publisher.unanswered(set(flow.consumer.numbers())):
        yield f"lost direct replies: {some(unanswered)}"
