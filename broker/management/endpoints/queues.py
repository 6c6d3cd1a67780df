"""Queues: listing, declaring, changing, purging and deleting."""

from operator import attrgetter

from starlette.responses import Response

from leveret.broker.amqp.deliveries import Subscription
from leveret.broker.core.coroutines import called_back
from leveret.broker.management import breakdowns
from leveret.broker.management.answers import Row, answer, bad_request, done
from leveret.broker.management.calls import Call, Endpoints
from leveret.broker.management.endpoints.connections import consumers_of, open_sessions
from leveret.broker.management.listing import asks_for, listing, one
from leveret.broker.management.pacing import paced, paced_sort
from leveret.broker.management.views import consumer_row, queue_arguments, queue_row
from leveret.broker.queues.queue import Queue
from leveret.broker.state.vhost import VirtualHost
from leveret.protocol.tables import table_from_python

ENDPOINTS = Endpoints()
_QUEUE = "/queues/{vhost}/{queue}"


@ENDPOINTS.on("GET", "/queues", "/queues/detailed", "/queues/{vhost}")
async def list_queues(call: Call) -> Response:
    homes: dict[Queue, VirtualHost] = {}
    for vhost in call.vhosts():
        async for queue in paced(await paced_sort(list(vhost.queues.values()), attrgetter("name"))):
            homes[queue] = vhost
    stats = not call.query("disable_stats", bool, False)
    return await listing(
        call,
        list(homes),
        lambda queue: queue_row(call, homes[queue], queue, stats),
        attrgetter("name"),
        {
            "messages": lambda queue: queue.total(),
            "messages_ready": lambda queue: queue.depth.count,
            "messages_unacknowledged": lambda queue: queue.unacked,
            "consumers": lambda queue: len(queue.consumers.all),
        },
        call.web.heads.read if asks_for(call, "head_message_timestamp") else None,
    )


@ENDPOINTS.on("GET", _QUEUE)
async def show_queue(call: Call) -> Response:
    vhost, queue = call.vhost(), call.queue()
    consumers = await consumers_of(open_sessions(call), queue) if queue.consumers.all else []
    await call.web.heads.read([queue])
    flows = await breakdowns.of_queue(call, vhost, queue)
    details = {
        "consumer_details": [consumer_row(*consumer) async for consumer in paced(consumers)],
        "hints": _hints(vhost, queue),
    }
    return one(call, queue_row(call, vhost, queue) | flows | details)


def _hints(vhost: VirtualHost, queue: Queue) -> list[Row]:
    """Why messages may be piling up or getting lost."""
    hints = {}
    rules, consumers = queue.rules, queue.consumers
    serving = [consumers.active] if consumers.active else list(consumers.all)
    if queue.depth.count and not serving:
        hints["no_consumers"] = "Messages are waiting, and the queue has no consumer."
    elif queue.depth.count and not any(consumer.room() for consumer in serving):
        if any(isinstance(c, Subscription) and c.deliveries.output.congested for c in serving):
            hints["consumers_not_reading"] = "A consumer is not reading its socket fast enough."
        else:
            hints["consumers_at_prefetch"] = (
                "Every consumer holds as many unacknowledged messages as its prefetch allows."
            )
    if (terms := rules.dead_letters) is not None:
        name, fate = terms.exchange, "kept" if terms.at_least_once else "dropped"
        exchange = vhost.exchanges.get(name)
        if exchange is None:
            hints["missing_dead_letter_exchange"] = (
                f"The dead-letter exchange '{name}' does not exist, so dead letters are {fate}."
            )
        elif name and not exchange.bindings and not exchange.alternate:
            hints["unbound_dead_letter_exchange"] = (
                f"The dead-letter exchange '{name}' has no bindings, so dead letters are {fate}."
            )
    if queue.exits.outbox and (kept := queue.exits.outbox.kept.count):
        hints["kept_dead_letters"] = (
            f"It keeps {kept} dead letter{'s' * (kept > 1)} that no queue has taken yet."
        )
    if queue.depth.count + queue.exits.held_count() >= rules.max_length:
        fate = "new messages are refused" if rules.refuses else "the oldest make room for new ones"
        hints["full"] = f"The queue is at its length limit of {rules.max_length}, so {fate}."
    if damage := next((lane.damage for lane in queue.levels.lanes if lane.damage), None):
        hints["unreadable"] = f"The next message cannot be read: {damage}"
    return [{"kind": kind, "text": text} for kind, text in hints.items()]


@ENDPOINTS.on("PUT", _QUEUE)
async def declare_queue(call: Call) -> Response:
    operations = call.operations()
    if call.field("exclusive", bool, False):
        raise bad_request("an exclusive queue needs an AMQP connection to own it")
    count = len(operations.vhost.queues)
    operations.declare_queue(
        call.path["queue"],
        call.field("durable", bool, False),
        False,
        call.field("auto_delete", bool, False),
        call.table("arguments"),
    )
    return done(len(operations.vhost.queues) > count)


async def _dead_letters_sent(queue: Queue) -> Response:
    """Answer once those that are on their way now have arrived, or cannot."""
    if outbox := queue.exits.outbox:
        last = outbox.sent + outbox.on_its_way.count
        while outbox.sent < last and outbox.is_moving():
            await called_back(outbox.on_progress.add)
    return done()


@ENDPOINTS.on("DELETE", _QUEUE)
async def delete_queue(call: Call) -> Response:
    if_unused, if_empty = call.query("if-unused", bool, False), call.query("if-empty", bool, False)
    queue = call.queue()
    call.operations().delete_queue(queue.name, if_unused, if_empty)
    return await _dead_letters_sent(queue)


@ENDPOINTS.on("DELETE", f"{_QUEUE}/contents")
async def purge_queue(call: Call) -> Response:
    call.operations().purge_queue(call.queue().name)
    return await _dead_letters_sent(call.queue())


@ENDPOINTS.on("PATCH", f"{_QUEUE}/arguments")
async def change_arguments(call: Call) -> Response:
    name = call.queue().name
    try:
        fields = table_from_python(call.body)
    except ValueError as error:
        raise bad_request(f"the arguments are invalid: {error}") from None
    changes = {key: None if call.body.get(key) is None else field for key, field in fields.items()}
    queue = call.operations().change_queue_arguments(name, changes)
    return answer({"arguments": queue_arguments(queue)})
