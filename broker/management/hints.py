"""Why a queue's messages may be piling up or getting lost."""

from collections.abc import Iterator

from leveret.broker.core.clock import SECOND
from leveret.broker.management.answers import Row
from leveret.broker.management.calls import Call
from leveret.broker.management.guard import Role
from leveret.broker.management.statuses import REDELIVERING, UNACKNOWLEDGED
from leveret.broker.operations.audit import counted
from leveret.broker.operations.dead_ends import dead_end_of
from leveret.broker.queues.arguments import CONSUMER_ARGUMENTS, QUEUE_ARGUMENTS
from leveret.broker.queues.queue import Queue
from leveret.broker.queues.slips import slips
from leveret.broker.sessions.deliveries import Subscription
from leveret.broker.state.vhost import VirtualHost
from leveret.protocol.tables import Table

# A consumer that gets through what it holds in this time is only busy.
_BUSY_SECONDS = 5

Hints = Iterator[tuple[str, str]]


def hints_for(call: Call, vhost: VirtualHost, queue: Queue, status: str) -> list[Row]:
    hints = [*_of_status(call, queue, status), *_of_arguments(queue)]
    # A stream's messages are meant to stay, and to leave at its limits.
    if not queue.is_replayable():
        hints += [*_of_schedule(queue)] or [*_of_links(call, vhost, queue)] or _of_consumers(queue)
        hints += (*_of_hoarding(call, queue), *_of_losses(vhost, queue))
    return [{"kind": kind, "text": text} for kind, text in hints]


def _of_status(call: Call, queue: Queue, status: str) -> Hints:
    """The other statuses that are stuck have hints that need no age."""
    holds = call.web.statuses.holds
    if status == UNACKNOWLEDGED.name and (hold := holds.oldest_of(queue)):
        tag, seconds = hold.subscription.tag, round(holds.age(hold) / SECOND)
        who = f"The consumer '{tag}'" if tag else "A client that uses basic.get"
        text = (
            f"{who} has left its oldest message unacknowledged for at least {seconds} s. "
            "Its job is long, or it hangs. Disconnecting it gives back all that it holds."
        )
        yield status, text
    elif status == REDELIVERING.name:
        text = "Consumers give back every message, and get it again. None is acknowledged."
        yield status, text


def _of_arguments(queue: Queue) -> Hints:
    for slip in slips(queue.arguments, QUEUE_ARGUMENTS) if queue.arguments else ():
        yield "misspelt_argument", f"The queue has {slip}"
    given: Table = {}
    for consumer in queue.consumers.all:
        given |= consumer.arguments
    for slip in slips(given, CONSUMER_ARGUMENTS) if given else ():
        yield "misspelt_argument", f"A consumer has {slip}"


def _of_schedule(queue: Queue) -> Hints:
    schedule = queue.schedule
    if schedule is None:
        return
    if schedule.paused_at:
        yield "paused", "The queue is paused, so it delivers nothing."
    elif queue.depth.count and schedule.grouping and not schedule.grouping.has_turn():
        text = "Each ready message waits behind one of its key that is unacknowledged or retrying."
        yield "groups_at_limit", text
    elif queue.depth.count and schedule.rate and not schedule.is_open():
        yield (
            "at_delivery_rate",
            f"The queue delivers at most {schedule.rate.per_second:g} a second.",
        )


def _of_links(call: Call, vhost: VirtualHost, queue: Queue) -> Hints:
    """A link's name and its reason are for those who may see its status."""
    consumers = queue.consumers.all
    if not (queue.depth.count and consumers) or all(isinstance(c, Subscription) for c in consumers):
        return
    for link in call.service.links.all():
        end = link.source.end
        if link.reason and end is not None and end.reads(vhost.name, queue.name):
            text = "A shovel or a federation link reads this queue, and is stuck."
            if call.has(Role.MONITORING) and call.may_enter(link.vhost.name, Role.ADMINISTRATOR):
                text = f"{link.label} reads this queue, and is {link.state}: {link.reason}"
            yield "stuck_link", text
            return


def _of_consumers(queue: Queue) -> Hints:
    if not queue.depth.count:
        return
    consumers = queue.consumers
    serving = [consumers.active] if consumers.active else list(consumers.all)
    if not serving:
        yield "no_consumers", "Messages are waiting, and the queue has no consumer."
        return
    if any(consumer.room() for consumer in serving):
        return
    limits = {each.held_back_by() for each in serving if isinstance(each, Subscription)}
    if "socket" in limits:
        yield "consumers_not_reading", "A consumer is not reading its socket fast enough."
    else:
        whose = "its channel's global" if limits == {"global_prefetch"} else "its"
        text = f"Every consumer holds as many unacknowledged messages as {whose} prefetch allows."
        yield "consumers_at_prefetch", text


def _of_hoarding(call: Call, queue: Queue) -> Hints:
    if queue.unacked < 2:
        return
    holder = max(queue.consumers.all, key=lambda consumer: consumer.unacked, default=None)
    if not isinstance(holder, Subscription) or holder.prefetch or holder.deliveries.shared_prefetch:
        return
    acks_per_second = call.rates.stats(queue, ("ack",), None)["ack_details"]["rate"]
    if holder.unacked > max(queue.total() // 2, acks_per_second * _BUSY_SECONDS, 1):
        text = (
            f"The consumer '{holder.tag}' has no prefetch limit, and holds {holder.unacked} of "
            f"{counted(queue.total())} unacknowledged. No other consumer can get those."
        )
        yield "unlimited_consumer", text


def _of_losses(vhost: VirtualHost, queue: Queue) -> Hints:
    rules = queue.rules
    if (forwarding := rules.dead_letters) and (end := dead_end_of(vhost, queue, forwarding)):
        fate = "kept" if forwarding.at_least_once else "dropped"
        which = "such dead letters" if end.kind == "unmatched_dead_letters" else "dead letters"
        yield end.kind, f"{end.text[0].upper()}{end.text[1:]}, so {which} are {fate}."
    if kept := queue.removals.kept_count():
        text = f"It keeps {counted(kept, 'dead letter')} that no queue has taken yet."
        yield "kept_dead_letters", text
    count = queue.waiting_count() + queue.removals.held_count()
    size = queue.waiting_size() + queue.removals.held_size()
    fate = "new messages are refused" if rules.refuses else "the oldest make room for new ones"
    if count >= rules.max_length:
        yield "full", f"The queue is at its length limit of {rules.max_length}, so {fate}."
    elif size + max(size // max(count, 1), 1) > rules.max_bytes:  # One more of the usual size.
        yield "full", f"The queue has {size} of the {rules.max_bytes} bytes it may hold, so {fate}."
    for lane in queue.levels.lanes:
        if lane.damage:
            yield "unreadable", f"The next message cannot be read: {lane.damage}"
            break
