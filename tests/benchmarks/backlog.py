"""What a deep backlog costs Leveret in memory, disk, restart time and other clients' time."""

import os
import statistics
import subprocess
import sys
import time
from functools import partial

from leveret.broker.bench.meter import resident_mib
from leveret.broker.bench.traffic import Traffic
from tests.benchmarks import verdicts
from tests.benchmarks.brokers import SegmentWatch, disk_mib
from tests.benchmarks.loads import (
    backlog_consumer,
    call,
    declare,
    depth,
    drain,
    fill,
    fresh_broker,
    one_message,
    pings,
    require,
    require_depth,
)

MILLION = 1_000_000
KIB = 1024
SMALL = 16
MEMORY_MIB = 100
STALL_MS = 50
DAY_MS = 86_400_000
SETTLE_SECONDS = 30


def _stall(sheet, what, seen, detail):
    detail = f"{detail}; {seen['count']:,} pings; {seen['busiest_ms']:.0f} ms of CPU at most"
    sheet.at_most(f"Longest stall during {what}", seen["longest_ms"], STALL_MS, " ms", detail)


def _restart(daemon):
    """SIGKILL, and the seconds from exec until the queue answers again."""
    daemon.kill()
    began = time.monotonic()
    daemon.start()
    depth(daemon, "deep")
    return time.monotonic() - began


def _declare_delays(daemon):
    declare(daemon, "deep")
    exchange = {"exchange": "later", "exchange_type": "x-delayed-message", "durable": True}
    call(daemon, "exchange.declare", {"x-delayed-type": "direct"}, **exchange)
    call(daemon, "queue.bind", queue="deep", exchange="later", routing_key="deep")


def _fill_and_weigh(sheet, daemon, kind, count, size, **options):
    before = resident_mib(daemon.pid)
    filled = fill(daemon, ["deep"], count, size, **options)
    what = f"{count:,} {kind} messages of {size:,} B"
    detail = f"at its peak; filled in {filled.seconds:.1f} s, {disk_mib(daemon.data_dir):,.0f} MiB"
    added = filled.broker_resident_mib - before
    sheet.at_most(f"Memory added by {what}", added, MEMORY_MIB, " MiB", f"{detail} on disk")
    return what, filled.seconds


def _restart_against_fill(sheet, daemon, what, fill_seconds):
    seconds = _restart(daemon)
    detail = (
        f"{seconds:.2f} s against {fill_seconds:.2f} s; {resident_mib(daemon.pid):.0f} MiB after"
    )
    label = f"Restart after SIGKILL over fill time, {what}"
    sheet.at_most(label, seconds / fill_seconds, 0.5, "×", detail)


def _forget_cached_pages(folder):
    for path in folder.rglob("*.segment"):
        with open(path, "rb") as file:
            os.fdatasync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _sizes(sheet):
    return [(sheet.scaled(MILLION), KIB), (sheet.scaled(10 * MILLION), SMALL)]


def persistent(sheet):
    for count, size in _sizes(sheet):
        with fresh_broker() as daemon:
            declare(daemon, "deep")
            what, seconds = _fill_and_weigh(sheet, daemon, "persistent", count, size)
            _restart_against_fill(sheet, daemon, what, seconds)
            require_depth(daemon, "deep", count)
            _forget_cached_pages(daemon.data_dir)
            with pings(daemon) as seen:
                drained = drain(daemon, "deep", count, size)
            detail = f"drained in {drained.seconds:.1f} s, in {drained.broker_resident_mib:.0f} MiB"
            _stall(sheet, f"a cold read of {what}", seen, detail)


def transient(sheet):
    for count, size in _sizes(sheet):
        with fresh_broker() as daemon:
            declare(daemon, "deep")
            _fill_and_weigh(sheet, daemon, "transient", count, size, delivery_mode=1)
            drain(daemon, "deep", count, size)


def delayed(sheet):
    for count, size in _sizes(sheet):
        with fresh_broker() as daemon:
            _declare_delays(daemon)
            held = {"exchange": "later", "headers": {"x-delay": DAY_MS}}
            what, seconds = _fill_and_weigh(sheet, daemon, "delayed", count, size, **held)
            # AMQP cannot count what an exchange holds, so dropping it all would look very good.
            require(disk_mib(daemon.data_dir) >= count * size / (1 << 20), "the disk lacks them")
            require_depth(daemon, "deep", 0)
            _short_delays(sheet, daemon, what)
            _restart_against_fill(sheet, daemon, what, seconds)


def _short_delays(sheet, daemon, what, probes=20):
    message = one_message("later", "deep", SMALL, delivery_mode=2, headers={"x-delay": 2000})
    with daemon.dialer().open() as connection:
        connection.call("basic.consume", queue="deep", no_ack=True)
        due = []
        for _ in range(probes):
            due.append(time.monotonic() + 2)
            connection.sock.sendall(message)
            time.sleep(1 / probes)
        late_ms = []
        for moment in due:
            connection.receive()
            late_ms.append(1000 * (time.monotonic() - moment))
    # The broker may round its clock down to a millisecond.
    require(min(late_ms) > -1, f"a delayed message came {-min(late_ms):.1f} ms early")
    detail = f"the worst of {probes}; the best was {min(late_ms):.1f} ms"
    sheet.at_most(f"Lateness of a 2 s delay beside {what}", max(late_ms), 50, " ms", detail)


def body_size(sheet):
    count = sheet.scaled(100_000)
    seconds = {KIB: [], 16 * KIB: []}
    for size in [*seconds] * 3:
        with fresh_broker() as daemon:
            declare(daemon, "deep")
            fill(daemon, ["deep"], count, size)
            # A large fill can push Python's own files out of the page cache, which is not the log's
            # doing.
            subprocess.run([sys.executable, "-c", "import leveret.broker.cli.serve"], check=True)
            seconds[size].append(_restart(daemon))
            require_depth(daemon, "deep", count)
    small, large = map(statistics.median, seconds.values())
    detail = f"{large:.2f} s with {count:,} of 16 KiB, {small:.2f} s with as many of 1 KiB"
    sheet.at_most("Restart with bodies 16 times as large", large / small, 1.5, "×", detail)


def compaction(sheet):
    count = sheet.scaled(MILLION)
    keys = [*["deep"] * 999, "stragglers"]
    with fresh_broker() as daemon:
        declare(daemon, "deep")
        declare(daemon, "stragglers")
        fill(daemon, keys, count, KIB)
        full = disk_mib(daemon.data_dir)
        watch = SegmentWatch(daemon.data_dir)
        with pings(daemon) as seen:
            drain(daemon, "deep", count, KIB, keys)
            deadline = time.monotonic() + SETTLE_SECONDS
            while time.monotonic() < deadline:
                time.sleep(0.1)
                watch.look()
            left = disk_mib(daemon.data_dir)
        what = f"Disk {SETTLE_SECONDS} s after draining around {count // len(keys):,} stragglers"
        sheet.at_most(what, left, 200, " MiB", f"{full:,.0f} MiB when full")
        require(watch.compactions, "no segment was compacted, so there is no stall to report")
        _stall(sheet, "that drain and compaction", seen, f"{watch.compactions} segments rewritten")
        drain(daemon, "stragglers", count, KIB, keys)


def purge(sheet):
    for count, size in _sizes(sheet):
        with fresh_broker() as daemon:
            declare(daemon, "deep")
            fill(daemon, ["deep"], count, size)
            with pings(daemon) as seen:
                began = time.monotonic()
                purged = call(daemon, "queue.purge", queue="deep").message_count
                seconds = time.monotonic() - began
                # Freeing the disk goes on after the reply.
                time.sleep(3)
            require(purged == count, f"{purged:,} were purged in place of {count:,}")
            detail = f"answered in {seconds:.2f} s; {disk_mib(daemon.data_dir):,.0f} MiB left"
            _stall(sheet, f"a purge of {count:,} messages of {size:,} B", seen, detail)


def expiry(sheet, dead_letters, slices=100):
    """Later slices get shorter lives, so that all fall due at about the same moment."""
    each = sheet.scaled(MILLION // slices)
    count = each * slices
    with fresh_broker() as daemon:
        arguments = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}
        declare(daemon, "deep", arguments if dead_letters else None)
        declare(daemon, "dead")
        began = time.monotonic()
        for _ in range(slices // 10):
            fill(daemon, ["dead"], each, KIB, expiration=str(DAY_MS))
        call(daemon, "queue.purge", queue="dead")
        due = time.monotonic() + 20 * (time.monotonic() - began) + 3
        for _ in range(slices):
            life_ms = round(1000 * (due - time.monotonic()))
            require(life_ms > 0, "the fill took over twice as long as its trial promised")
            fill(daemon, ["deep"], each, KIB, expiration=str(life_ms))
        with pings(daemon) as seen, daemon.dialer().open() as watcher:
            require_depth(daemon, "deep", count)
            while watcher.depth("deep") or (dead_letters and watcher.depth("dead") < count):
                require(time.monotonic() < due + 300, "messages are left 300 s after their time")
                time.sleep(0.05)
            seconds = time.monotonic() - due
            time.sleep(2)
        require_depth(daemon, "dead", count if dead_letters else 0)
        what = f"the expiry{' and dead-lettering' * dead_letters} of {count:,} messages at once"
        _stall(sheet, what, seen, f"done {seconds:.1f} s after they fell due")


def prefetch(sheet):
    count = sheet.scaled(MILLION)
    with fresh_broker() as daemon:
        declare(daemon, "deep")
        fill(daemon, ["deep"], count, KIB)
        before = resident_mib(daemon.pid)
        connection = daemon.dialer().open()
        with connection.sock:
            connection.call("basic.consume", queue="deep")
            time.sleep(3)
            what = f"Memory added by unlimited prefetch on {count:,} messages of 1 KiB"
            added = resident_mib(daemon.pid) - before
            sheet.at_most(f"{what}, never read", added, MEMORY_MIB, " MiB")
            consumer = backlog_consumer(connection, "deep", count, KIB, acks=False)
            traffic = Traffic([], [consumer])
            received = -1
            # A broker may stop short of the whole queue to stay within bounds.
            while received < (received := consumer.stream.delivered):
                traffic.run_until(time.monotonic() + 2)
                added = max(added, resident_mib(daemon.pid) - before)
            detail = f"{received:,} delivered"
            sheet.at_most(f"{what}, never acknowledged", added, MEMORY_MIB, " MiB", detail)
            with pings(daemon) as seen:
                connection.sock.close()
                deadline = time.monotonic() + 120
                while depth(daemon, "deep") < count:
                    require(time.monotonic() < deadline, "they did not all return to the queue")
                    time.sleep(0.05)
                time.sleep(1)
            _stall(sheet, "their return to the queue", seen, f"{received:,} requeued")


PARTS = {
    "persistent": persistent,
    "transient": transient,
    "delayed": delayed,
    "body-size": body_size,
    "compaction": compaction,
    "purge": purge,
    "expiry": partial(expiry, dead_letters=False),
    "dead-letters": partial(expiry, dead_letters=True),
    "prefetch": prefetch,
}

if __name__ == "__main__":
    verdicts.main(__spec__.name, __doc__, PARTS)
