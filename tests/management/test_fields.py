"""Every endpoint has the fields of RabbitMQ 4, with their types, but for those listed here."""

from collections import defaultdict
from fnmatch import fnmatchcase

import pytest
from pika import BasicProperties

from tests.management.fields import COMPARED, gather, recorded
from tests.support.api import Api
from tests.support.daemon import Daemon
from tests.support.topology import round_trip
from tests.support.waiting import wait_until

# By the reason. Each pattern is for a field's name, after the names of those that it lies in.
ABSENT = {
    "Erlang's": """
        reductions* garbage_collection* context_switches* gc_* proc_* run_queue net_ticktime
        metrics_gc_queue_length* contexts.cowboy_opts contexts.ssl_opts listeners.socket_opts*
        callbacks memory.*_procs memory.*_ets memory.connection_* memory.total.erlang
        memory.total.allocated memory.allocated_unused memory.reserved_unallocated memory.atom
        memory.code memory.metrics memory.mgmt_db memory.other_proc memory.plugins
        local_connection""",
    "of RabbitMQ's stores": """
        io_* mnesia_* msg_store_* queue_index_* ra_open_file_metrics* open_files storage_version
        cached_segments pending_raft_commands memory.metadata_store memory.mnesia
        memory.msg_index""",
    "of clusters and plugins": """
        cluster_tags node_tags internal_owner javascript exchange_types.internal_purpose""",
    "left to the importing broker, unless set": "*metadata.default_queue_type",
}
# A global parameter is of any type. With no limit, RabbitMQ too says "unlimited".
ANY_TYPE = ("global_parameters.value", "value", "delivery_limit")


def types_by_name(fields):
    types = defaultdict(set)
    for name, _, kind in (field.partition(":") for field in fields):
        types[name].add(kind)
    return types


def test_every_endpoint_has_rabbitmqs_fields(daemon):
    theirs, ours = recorded(), gather(daemon)
    assert theirs.keys() == ours.keys() == COMPARED.keys(), "record them: see fields.py"
    patterns = " ".join(ABSENT.values()).split()
    missing, excused = [], set()
    for label, fields in theirs.items():
        given = types_by_name(ours[label])
        for name, types in types_by_name(fields).items():
            if name not in given:
                reasons = {pattern for pattern in patterns if fnmatchcase(name, pattern)}
                excused |= reasons
                missing += [] if reasons else [(label, name)]
            elif name not in ANY_TYPE and types != {"any"} and given[name] - types - {"any"}:
                missing.append((label, name, types, given[name]))
    assert missing == []
    assert excused == set(patterns)


def test_the_cluster_has_an_id_of_its_own_that_lasts(daemon, tmp_path):
    path = "global-parameters/internal_cluster_id"
    own = Api(daemon).get(path)["value"]
    with Daemon(tmp_path / "other", "--testing") as other:
        its = Api(other).get(path)["value"]
        Api(other).call("POST", "definitions", Api(daemon).get("definitions"))
        Api(other).post("testing/reset")
        assert Api(other).get(path)["value"] == its != own
    daemon.crash_and_restart()
    assert Api(daemon).get(path)["value"] == own and own.startswith("rabbitmq-cluster-id-")


def test_only_a_listed_feature_flag_is_enabled(api):
    for flag in api.get("feature-flags"):
        assert api.status("PUT", f"feature-flags/{flag['name']}/enable", {}) == 204
    assert api.refusal(400, "PUT", "feature-flags/khepri_db/enable", {}) == "unsupported"


def test_what_rabbitmq_deprecates_is_listed_once_it_is_used(api, connect, unique):
    user = api.user(unique(), "management", ".*", ".*", ".*")
    channel = connect(user.amqp_url).channel()
    channel.queue_declare("own", exclusive=True)
    assert user.get("deprecated-features/used") == []
    channel.queue_declare("q")
    channel.basic_qos(prefetch_count=1, global_qos=True)
    assert user.get("deprecated-features/used") == user.get("deprecated-features")


def test_the_node_tells_its_memory_and_its_use_of_the_disk(api, channel):
    def figures():
        stats = api.get("overview")["message_stats"]
        return stats["disk_writes"], stats["disk_reads"]

    writes, reads = figures()
    channel.queue_declare("q")
    channel.confirm_delivery()
    for _ in range(200):
        channel.basic_publish("", "q", b"." * 1000)
    queue = api.get("queues/V/q")
    assert queue["messages_paged_out"] + queue["messages_ready_ram"] == 200
    assert queue["message_bytes_paged_out"] == 1000 * queue["messages_paged_out"] > 100_000
    memory = api.get("nodes/leveret@localhost/memory")["memory"]
    assert 0 < memory["binary"] == memory["total"]["rss"] - memory["other_system"]
    api.post("queues/V/q/get", count=200, ackmode="ack_requeue_false")
    assert figures()[0] > writes + 100 and figures()[1] > reads + 100


def fill_and_requeue(channel, arguments, durable=True):
    """Every other message is persistent and large, and the first five have a high priority."""
    channel.queue_declare("q", durable=durable, arguments=arguments)
    channel.confirm_delivery()
    for number in range(10):
        properties = BasicProperties(delivery_mode=1 + number % 2, priority=9 * (number < 5))
        channel.basic_publish("", "q", b"." * (100 if number % 2 else 1), properties)
    tags = [channel.basic_get("q")[0].delivery_tag for _ in range(4)]
    channel.basic_nack(tags[0])
    channel.basic_nack(tags[2])
    round_trip(channel)


def persistent(queue):
    return queue["messages_persistent"], queue["message_bytes_persistent"]


# The figures in the next two tests are RabbitMQ 4.2's.
@pytest.mark.parametrize(
    ("kind", "durable", "expected"),
    [("classic", True, (5, 500)), ("classic", False, (0, 0)), ("quorum", True, (10, 505))],
)
def test_persistent_messages_are_counted_ready_or_not(api, channel, kind, durable, expected):
    fill_and_requeue(channel, {"x-queue-type": kind}, durable)
    assert persistent(api.get("queues/V/q")) == expected


def test_a_quorum_queue_counts_returned_messages_apart(api, channel):
    fill_and_requeue(channel, {"x-queue-type": "quorum"})
    queue = api.get("queues/V/q")
    assert [queue[f"messages_ready_{kind}"] for kind in ("returned", "high", "normal")] == [2, 1, 5]


def test_the_persistent_count_follows_paging_expiry_and_a_restart(tmp_path, connect):
    with Daemon(tmp_path, config="message_memory = 64KiB") as daemon:
        channel, api = connect(daemon.url).channel(), Api(daemon)
        channel.queue_declare("q", durable=True)
        channel.confirm_delivery()
        for number in range(300):
            expiration = "200" if number % 3 else None
            properties = BasicProperties(delivery_mode=1 + number % 2, expiration=expiration)
            channel.basic_publish("", "q", b"." * 1000, properties)
        wait_until(lambda: api.get("queues/V/q")["messages"] == 100)
        assert api.get("queues/V/q")["messages_paged_out"] > 50
        assert persistent(api.get("queues/V/q")) == (50, 50_000)
        assert daemon.stop() == 0
        daemon.start()
        assert persistent(api.get("queues/V/q")) == (50, 50_000)
