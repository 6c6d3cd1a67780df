"""One broker's state, without its sockets. Nothing is shared between two of them."""

from collections.abc import Callable

from leveret.broker.access.logins import Logins
from leveret.broker.access.users import Permission, User
from leveret.broker.core.clock import Clock
from leveret.broker.core.commons import Commons
from leveret.broker.core.settings import Settings
from leveret.broker.operations.administration import Administration
from leveret.broker.operations.operations import Operations
from leveret.broker.state.alarms import Alarms
from leveret.broker.state.catalog import Catalog, Key
from leveret.broker.state.restore import CLEAN_STOP, restore
from leveret.storage.disk import Disk
from leveret.storage.store import Store

SEEDED: Key = ("seeded",)


class Node:
    """Recovers from `disk` at once. `on_failure` is called if the disk fails later.

    Serve nobody before the store's next `when_durable`: by then a crash would no longer pass for
    the last clean stop.
    """

    def __init__(
        self, settings: Settings, clock: Clock, disk: Disk, on_failure: Callable[[Exception], None]
    ) -> None:
        self.settings = settings
        self.clock = clock
        self.started_at = clock.real
        self.store = Store(clock.loop, disk, on_failure, settings.segment_bytes)
        self.commons = commons = Commons(settings, clock, self.store)
        self.catalog = Catalog(self.store)
        self.admin = Administration(commons, self.catalog)
        self.vhosts = self.admin.vhosts
        self.logins = Logins(settings, clock, self.admin.users)
        self.alarms = Alarms(
            settings, self.store, lambda: commons.ready_bytes + commons.unacked_bytes
        )
        commons.unfinished_limit = self.alarms.memory_limit // 2
        try:
            restore(commons, self.catalog, self.admin)
        except BaseException:
            self.release()
            raise

    @property
    def cluster_name(self) -> str:
        return str(self.admin.global_parameters.get("cluster_name", self.settings.cluster_name))

    @property
    def is_blank(self) -> bool:
        return SEEDED not in self.catalog

    def seed(self, default_user: bool = True) -> None:
        """Give a blank broker its default virtual host and, if wanted, its default user."""
        if not self.is_blank:
            return
        settings = self.settings
        self.catalog.put(SEEDED, {})
        self.admin.put_vhost(settings.default_vhost)
        if default_user:
            name = settings.default_user
            self.admin.put_user(
                name, password=settings.default_pass, tags=list(settings.default_user_tags)
            )
            permission = Permission(*settings.default_permissions)
            self.admin.set_permission(settings.default_vhost, name, permission)

    def operations(self, vhost: str, user: User | None, connection: object = None) -> Operations:
        return Operations(self.admin.vhost(vhost), self.catalog, user, connection)

    def is_idle(self) -> bool:
        """Whether all that the clock has made due so far is done."""
        return not self.clock.chores and not self.store.reads and not self.store.is_backlogged()

    def close(self, closed: Callable[[], None]) -> None:
        """Stop cleanly, once every connection has ended."""
        self.commons.stopping = True
        self.clock.stop()
        delivered_through = [
            (lane.number, lane.delivered_through)
            for vhost in self.vhosts.values()
            for queue in vhost.queues.values()
            for lane in queue.levels.lanes
            if queue.durable and lane.count and lane.delivered_through
        ]
        if not any(vhost.dead_letters.is_behind() for vhost in self.vhosts.values()):
            self.catalog.put(CLEAN_STOP, {"delivered_through": delivered_through})
        self.store.close(closed)

    def release(self) -> None:
        """Free the threads and files. Without `close` first, this is like a crash."""
        self.commons.stopping = True
        self.clock.stop()
        self.store.release()
        self.alarms.close()
