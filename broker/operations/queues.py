"""The operations on queues, with their checks."""

import logging

from leveret.broker.operations.audit import counted
from leveret.broker.operations.names import check_length, generated_name, one_line
from leveret.broker.operations.scope import Scope, arguments_text
from leveret.broker.queues.arguments import (
    CLASSIC,
    CONSUMER_ARGUMENTS,
    QUEUE_ARGUMENTS,
    check_arguments,
    check_consumer_arguments,
    check_exchange_argument,
    check_same,
    check_same_argument,
    compared_arguments,
    queue_type,
)
from leveret.broker.queues.queue import Queue
from leveret.broker.queues.scheduling.rules import SCHEDULE_ARGUMENTS
from leveret.broker.queues.slips import slips
from leveret.broker.queues.types import queue_class
from leveret.broker.queues.work_queue import WorkQueue
from leveret.broker.state.records import QueueRecord
from leveret.protocol.errors import (
    AmqpError,
    Code,
    LimitReached,
    access_refused,
    not_found,
    not_implemented,
    precondition_failed,
)
from leveret.protocol.tables import Field, Table, as_text, table_to_python

# The arguments that can be changed while a queue lives.
CHANGEABLE_ARGUMENTS = (
    "x-message-ttl",
    "x-expires",
    "x-max-length",
    "x-max-length-bytes",
    "x-overflow",
    "x-dead-letter-exchange",
    "x-dead-letter-routing-key",
    "x-delivery-limit",
    "x-keep-dropped",
    *SCHEDULE_ARGUMENTS,
    "x-max-age",
)

log = logging.getLogger("leveret.queues")


class QueueOperations(Scope):
    __slots__ = ()

    def any_queue(self, name: str) -> Queue:
        """Even another connection's exclusive one, for looking at."""
        queue = self.vhost.queues.get(name)
        if queue is None:
            raise not_found(f"no {self.subject('queue', name)}")
        return queue

    def queue(self, name: str) -> Queue:
        """Look a queue up, for a caller who has checked the right to do what comes next."""
        queue = self.any_queue(name)
        if queue.exclusive_to not in (None, self.connection):
            raise self._locked(name)
        return queue

    def readable_queue(self, name: str) -> Queue:
        self.check("read", "queue", name)
        return self.queue(name)

    def consumable_queue(self, name: str, arguments: Table) -> Queue:
        """`arguments` are the consumer's."""
        queue = self.readable_queue(name)
        check_consumer_arguments(arguments, queue.kind, self.subject("queue", name))
        for slip in slips(arguments, CONSUMER_ARGUMENTS):
            log.warning("a consumer of queue %r in vhost %r has %s", name, self.vhost.name, slip)
        return queue

    def removable_queue(self, name: str, method: str) -> WorkQueue:
        """One whose waiting messages `method` may take out."""
        queue = self.readable_queue(name)
        if not isinstance(queue, WorkQueue):
            subject = self.subject("queue", name)
            raise not_implemented(f"{method} not supported by {queue.kind} queues {subject}")
        return queue

    def gettable_queue(self, name: str) -> WorkQueue:
        queue = self.removable_queue(name, "basic.get")
        queue.check_get(self.subject("queue", name))
        return queue

    def _locked(self, name: str) -> AmqpError:
        return AmqpError(
            Code.RESOURCE_LOCKED,
            f"cannot obtain exclusive access to locked {self.subject('queue', name)}. It could be "
            "originally declared on another connection or the exclusive property value does not "
            "match that of the original declaration.",
        )

    def passive_queue(self, name: str) -> Queue:
        queue = self.queue(one_line(name))
        queue.touch()
        self._depends_on(self.vhost.key("queue", queue.name))
        return queue

    def declare_queue(
        self, name: str, durable: bool, exclusive: bool, auto_delete: bool, arguments: Table
    ) -> Queue:
        """An empty name asks for a generated one."""
        vhost = self.vhost
        name = one_line(name)
        check_length("queue name", name)
        if name.startswith("amq."):
            raise access_refused(f"queue name '{name}' contains reserved prefix 'amq.*'")
        named = bool(name)
        if not named:
            # A request that waits for the right to this name is made again, and must find it.
            name = self._unused_name = self._unused_name or generated_name("amq.gen-")
        self.check("configure", "queue", name)
        subject = self.subject("queue", name)
        default = vhost.default_queue_type or vhost.context.settings.default_queue_type
        # A default of quorum or stream only applies to the queues that can be one.
        fits_default = named and durable and not exclusive and not auto_delete
        kind = queue_type(arguments, default if fits_default else CLASSIC, subject)
        if name in vhost.queues:
            queue = self.queue(name)
            if exclusive != (queue.exclusive_to is not None):
                raise self._locked(name)
            if not exclusive:
                check_same(subject, "durable", durable, queue.declared_durable)
            check_same(subject, "auto_delete", auto_delete, queue.auto_delete)
            if "x-queue-type" in arguments or "x-queue-type" in queue.arguments:
                check_same(subject, "x-queue-type", kind, queue.kind)
            if arguments != queue.arguments:  # Many clients declare before each publish.
                for argument in compared_arguments(queue.kind):
                    check_same_argument(subject, argument, arguments, queue.arguments)
            queue.touch()
        else:
            self._check_new_arguments(name, kind, arguments)
            queue_class(kind).check_flags(subject, named, durable, exclusive, auto_delete)
            limit = vhost.limits.get("max-queues", -1)
            if 0 <= limit <= len(vhost.queues):
                raise LimitReached(
                    Code.PRECONDITION_FAILED,
                    f"cannot declare queue '{name}': "
                    f"queue limit in vhost '{vhost.name}' ({limit}) is reached",
                )
            holder = self.connection if exclusive else None
            owner = vhost.context.new_owner()
            self._registry.define(
                QueueRecord(vhost.name, name, owner, kind, auto_delete, arguments, durable, holder),
                self._who,
            )
            queue = vhost.queues[name]
            queue.private_to = self.principal.owner_key() if exclusive else None
            vhost.queues_created += 1
            self._unused_name = ""
            self.did("declared", queue, arguments_text(arguments), routine=True)
            for slip in slips(arguments, QUEUE_ARGUMENTS):
                log.warning("queue %r in vhost %r has %s", name, vhost.name, slip)
        self._count_declaration(name)
        return queue

    def declare_again(self, queue: Queue) -> None:
        """For a caller who knows that its flags and arguments are the queue's."""
        self.check("configure", "queue", queue.name)
        queue.touch()
        self._count_declaration(queue.name)

    def _count_declaration(self, name: str) -> None:
        self.vhost.queues_declared += 1
        self._depends_on(self.vhost.key("queue", name))

    def _check_new_arguments(self, name: str, kind: str, arguments: Table) -> None:
        subject = self.subject("queue", name)
        check_exchange_argument(arguments, "x-dead-letter-exchange", subject)
        check_arguments(arguments, kind, subject)
        exchange = as_text(arguments.get("x-dead-letter-exchange"))
        if exchange is not None:
            self.check("read", "queue", name)
            self.check("write", "exchange", exchange)

    def changed_arguments(self, name: str, changes: dict[str, Field | None]) -> Table:
        """Check a change, and return all the arguments that it would leave the queue with."""
        self.check("configure", "queue", name)
        queue = self.queue(name)
        if as_text(changes.get("x-queue-type")) == queue.kind:  # As the API has shown it.
            changes = {key: value for key, value in changes.items() if key != "x-queue-type"}
        for argument in changes:
            if argument not in CHANGEABLE_ARGUMENTS:
                raise precondition_failed(
                    f"arg '{argument}' cannot be changed in place; "
                    f"these can: {', '.join(CHANGEABLE_ARGUMENTS)}"
                )
        merged: dict[str, Field | None] = {**queue.arguments, **changes}
        arguments = {key: value for key, value in merged.items() if value is not None}
        self._check_new_arguments(name, queue.kind, arguments)
        return arguments

    def change_queue_arguments(self, name: str, changes: dict[str, Field | None]) -> Queue:
        """Set arguments, or remove those given as None. The messages stay, under the new rules."""
        arguments, queue = self.changed_arguments(name, changes), self.queue(name)
        self._registry.define(
            self.vhost.queue_record(queue)._replace(arguments=arguments), self._who
        )
        self.did("changed the arguments of", queue, f" to {table_to_python(arguments)}")
        self._depends_on(self.vhost.key("queue", name))
        return queue

    def pause_queue(self, name: str, paused: bool) -> None:
        self.check("configure", "queue", name)
        queue = self.queue(name)
        if not isinstance(queue, WorkQueue):
            raise precondition_failed(
                f"{self.subject('queue', name)} is a stream, and has no pause"
            )
        queue.set_paused(paused)
        self.did("paused" if paused else "resumed", queue)
        if queue.durable:
            self.batch = self.vhost.context.store.latest_batch()

    def purge_queue(self, name: str, keep: int | None = None) -> int:
        """`keep` is as for `Queue.purge`."""
        queue = self.removable_queue(one_line(name), "queue.purge")
        count = queue.purge(keep=keep)
        self.did("purged", queue, f" of {counted(count)}{', setting them aside' if keep else ''}")
        if queue.durable:
            self.batch = self.vhost.context.store.latest_batch()
        return count

    def delete_queue(self, name: str, if_unused: bool = False, if_empty: bool = False) -> int:
        """Returns how many messages were waiting. A missing queue is not an error."""
        name = one_line(name)
        self.check("configure", "queue", name)
        count = 0
        if name in self.vhost.queues:
            queue = self.queue(name)
            queue.check_delete(self.subject("queue", name), if_unused, if_empty)
            count = self.vhost.delete_queue(queue, self._who)
            self.did("deleted", queue, f", with {counted(count)}")
        self._depends_on(self.vhost.key("queue", name))
        return count
