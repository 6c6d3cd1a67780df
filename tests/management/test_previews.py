"""A preview changes nothing, and says what the change itself then does."""

from urllib.parse import quote

import pika
import pytest

from leveret.broker.management.impact import MOST_ROWS
from tests.support.api import Api
from tests.support.daemon import Daemon
from tests.support.topology import dead_letters_to
from tests.support.waiting import wait_until


def fill(channel, queue, count, priority=None, persistent=True):
    properties = pika.BasicProperties(priority=priority, delivery_mode=1 + persistent)
    for number in range(count):
        channel.basic_publish("", queue, b"." * (100 + number % 7 * 50), properties)
    channel.queue_declare(queue, passive=True)


def by_name(preview):
    return {row["name"]: row for row in preview["touched"]}


@pytest.fixture(scope="module")
def timed(tmp_path_factory):
    """A broker whose clock can be moved, and whose backlog lies on disk."""
    folder = tmp_path_factory.mktemp("previews")
    with Daemon(folder, "--testing", config="message_memory = 64KiB") as daemon:
        yield Api(daemon)


@pytest.mark.parametrize("arguments", [{"x-max-priority": 5}, {"x-queue-type": "quorum"}])
@pytest.mark.parametrize(
    "changes",
    [
        {"x-max-length": 1234},
        {"x-max-length-bytes": 333_333},
        {"x-message-ttl": 1_800_000},
        {"x-message-ttl": 1_800_000, "x-max-length": 2500, "x-max-length-bytes": 500_000},
        {"x-message-ttl": 1_800_000, "x-max-length": 1, "x-overflow": "reject-publish"},
    ],
    ids=lambda changes: ",".join(changes),
)
def test_the_count_is_what_a_paged_queue_then_drops(timed, connect, arguments, changes):
    timed.post("testing/reset")
    channel = connect(timed.amqp_url).channel()
    channel.queue_declare("q", durable=True, arguments=arguments)
    fill(channel, "q", 1500)
    fill(channel, "q", 300, priority=5, persistent=False)
    timed.post("testing/clock/advance", seconds=3600)
    fill(channel, "q", 1100)
    fill(channel, "q", 100, priority=5)
    timed.put("queues/V/other")
    some = [each["id"] for each in timed.get("queues/V/q/messages", offset=900, count=40)["items"]]
    timed.post("queues/V/q/move", ids=some[::2], destination="other")
    reads = timed.get("overview")["message_stats"]["disk_reads"]

    preview = timed.call("PATCH", "preview/queues/V/q/arguments", changes)
    assert timed.get("overview")["message_stats"]["disk_reads"] == reads
    queue = timed.get("queues/V/q")
    assert queue["messages"] == 2980 and queue["messages_paged_out"] > 2500
    assert 0 < preview["dropped"] == by_name(preview)["q"]["dropped"] < 2980
    timed.call("PATCH", "queues/V/q/arguments", changes)
    timed.post("testing/clock/advance", seconds=1)
    assert sum(timed.get("queues/V/q")["dropped"].values()) == preview["dropped"]


def test_a_policy_names_who_loses_theirs_and_what_follows(api, channel):
    channel.queue_declare("classic")
    channel.queue_declare("quorum", durable=True, arguments={"x-queue-type": "quorum"})
    channel.queue_declare("untouched-by-it")
    fill(channel, "classic", 9)
    policy = {"pattern": "^[cq]", "priority": 5, "definition": {"max-length": 100}}
    api.put("policies/V/main", **policy)
    api.put("policies/V/fallback", pattern="^c", definition={"max-length": 2})

    policy["definition"]["delivery-limit"] = 3
    preview = api.put("preview/policies/V/main", **policy)
    assert (preview["queues"], preview["lose_policy"], preview["dropped"]) == (2, 1, 7)
    classic, quorum = preview["touched"]
    assert (classic["policy"], classic["changes"]) == (
        ["main", "fallback"],
        {"x-max-length": [100, 2]},
    )
    assert (quorum["loses_policy"], quorum["changes"]) == (False, {"x-delivery-limit": [None, 3]})
    assert by_name(api.delete("preview/policies/V/main"))["quorum"]["policy"] == ["main", None]
    capped = api.put("preview/operator-policies/V/cap", pattern="ic$", definition={"expires": 9})
    assert (capped["expiring"], by_name(capped)["classic"]["expires_with"]) == (1, 9)
    assert api.get("queues/V/classic")["messages"] == 9 and api.get("operator-policies/V") == []
    invalid = policy | {"pattern": "("}
    assert "regular expression" in api.refusal(400, "PUT", "preview/policies/V/main", invalid)

    api.put("policies/V/main", **policy)
    assert api.get("queues/V/classic")["dropped"] == {"maxlen": 7}
    assert api.put("preview/policies/V/main", **policy)["touched"] == []


def test_dead_letters_with_nowhere_to_go_count_as_dropped(api, channel):
    channel.queue_declare("q", arguments={"x-dead-letter-exchange": "amq.direct"})
    channel.queue_declare("dead")
    channel.queue_bind("dead", "amq.direct", "other")
    fill(channel, "q", 5)
    request = "PATCH", "preview/queues/V/q/arguments", {"x-max-length": 1}
    [row] = api.call(*request)["touched"]
    assert (row["dropped"], row["dead_lettered"]) == (4, 0) and "the key 'q'" in row["dead_end"]
    channel.queue_bind("dead", "amq.direct", "q")
    [row] = api.call(*request)["touched"]
    assert (row["dropped"], row["dead_lettered"]) == (0, 4)


def test_among_thousands_the_worst_come_first(api, channel):
    api.post("definitions/V", queues=[{"name": f"q{n}", "durable": False} for n in range(5000)])
    fill(channel, "q4321", 3)
    preview = api.put("preview/policies/V/p", pattern="^q", definition={"max-length": 1})
    assert (preview["queues"], preview["dropped"], len(preview["touched"])) == (5000, 2, MOST_ROWS)
    assert preview["touched"][0]["name"] == "q4321"


def test_a_change_says_when_a_policy_overrides_it(api):
    api.put("queues/V/q")
    api.put("policies/V/cap", pattern="q", definition={"max-length": 7, "message-ttl": 9000})
    changes = {"x-max-length": 900, "x-message-ttl": 5}
    overridden = [{"argument": "x-max-length", "applies": 7, "policy": "cap"}]
    for path in ("preview/queues/V/q/arguments", "queues/V/q/arguments"):
        assert api.call("PATCH", path, changes)["overridden"] == overridden
    assert api.get("queues/V/q")["overridden"] == overridden


def test_an_import_says_what_it_replaces_and_drops(api, channel, unique):
    admin = api.user(unique(), "administrator", "^a", "^a", "^a")
    name = admin.login[0]
    channel.queue_declare("q")
    fill(channel, "q", 5)
    api.put("policies/V/p", pattern="q", definition={"max-length": 100})
    here = {"vhost": api.vhost}
    document = {
        "users": [{"name": name, "password": "new", "tags": "management"}],
        "permissions": [{"user": name, **here, "configure": "", "write": "", "read": ".*"}],
        "policies": [{"name": "p", **here, "pattern": "q", "definition": {"max-length": 2}}],
        "queues": [{"name": "new", **here}],
    }
    before = api.get("definitions")
    preview = admin.post("preview/definitions", **document)
    assert api.get("definitions") == before
    assert preview["replaced"]["names"] == [
        f"user '{name}'",
        f"permission of user '{name}' in vhost '{api.vhost}'",
        f"policy 'p' in vhost '{api.vhost}'",
    ]
    assert [step["action"] for step in preview["steps"]] == ["change"] * 3 + ["add"]
    assert preview["steps"][0]["changes"].keys() == {"password", "tags"}
    assert (preview["dropped"], preview["own_tags_lost"]) == (3, ["administrator"])
    assert admin.post("definitions", **document)["imported"] == preview["imported"]
    assert api.get("queues/V/q")["dropped"] == {"maxlen": 3}
    unchanged = api.call("POST", "preview/definitions", api.get("definitions"))
    assert (unchanged["replaced"]["count"], unchanged["touched"]) == (0, [])


def test_a_deletion_names_those_who_send_there(api, channel):
    channel.exchange_declare("dead", "fanout")
    channel.exchange_declare("front", arguments={"alternate-exchange": "dead"})
    for queue in ("failed", "by-policy"):
        channel.queue_declare(queue)
    channel.queue_bind("failed", "dead")
    channel.queue_declare("by-name", arguments=dead_letters_to("failed"))
    api.put("policies/V/p", pattern="policy", definition={"dead-letter-exchange": "dead"})
    wait_until(lambda: api.get("queues/V/by-policy")["policy"])
    for path, queues in {
        "exchanges/V/dead": ["by-policy"],
        "queues/V/failed": ["by-policy", "by-name"],
    }.items():
        preview = api.delete(f"preview/{path}")
        assert preview["dead_letters_of"] == {"count": len(queues), "names": queues}
        assert preview["alternate_of"]["names"] == ["front"]


def parameter(api, component, name, **value):
    api.put(
        f"parameters/{component}/V/{name}", value={k.replace("_", "-"): value[k] for k in value}
    )


def test_a_federation_policy_names_the_links_that_it_starts_and_stops(api, channel):
    def links():
        return {link["upstream"] for link in api.get("federation-links/V")}

    def policy(upstream):
        return {"pattern": "^q$", "definition": {"federation-upstream": upstream}}

    channel.queue_declare("q")
    for name in ("a", "b"):
        parameter(api, "federation-upstream", name, uri="amqp://", queue="absent")
    api.put("policies/V/p", **policy("a"))
    wait_until(lambda: links() == {"a"})
    outranking = {"pattern": "q", "priority": 1, "definition": {"max-length": 9}}
    for preview in (
        api.delete("preview/policies/V/p"),
        api.put("preview/policies/V/o", **outranking),
    ):
        assert (preview["queues"], preview["links_stopped"], preview["links_started"]) == (1, 1, 0)
    [row] = api.put("preview/policies/V/p", **policy("b"))["touched"]
    assert (row["links_stopped"], row["links_started"]) == (["a"], ["b"])
    assert row["changes"] == {"federation-upstream": ["a", "b"]}
    api.put("policies/V/p", **policy("b"))
    wait_until(lambda: links() == {"b"})


def test_an_import_into_one_vhost_lists_and_takes_its_links_and_its_settings(api):
    parameter(api, "federation-upstream", "up", uri="amqp://ann:old-secret@127.0.0.1:1")
    api.put("vhosts/V", description="Shop", tags=["eu"], default_queue_type="quorum")
    export = api.get("definitions/V")
    parameter(api, "federation-upstream", "up", uri="amqp://ann:new-secret@127.0.0.1:1")
    api.put("vhosts/V", description="Other", tags=[], default_queue_type="classic")
    preview = api.call("POST", "preview/definitions/V", export)
    vhost, upstream = preview["steps"]
    assert vhost["changes"].keys() == {"description", "tags", "default_queue_type"}
    assert upstream["changes"].keys() == {"value.uri"} and "secret" not in str(preview)
    api.call("POST", "definitions/V", export)
    assert api.get("definitions/V") == export
    assert api.call("POST", "preview/definitions/V", export)["steps"] == []


def test_a_loss_of_rights_or_of_a_vhost_names_the_links_that_stop(api, unique):
    name, other = unique("maker"), unique("other")
    maker = api.user(name, "policymaker", ".*", ".*", ".*")
    api.put(f"vhosts/{other}")
    here = {"src_uri": f"amqp:///{quote(api.vhost, safe='')}", "src_queue": "in"}
    parameter(maker, "shovel", "theirs", **here, dest_uri=here["src_uri"], dest_queue="out")
    parameter(api, "shovel", "across", **here, dest_uri=f"amqp:///{other}", dest_queue="out")
    wait_until(lambda: [each["state"] for each in api.get("shovels/V")] == ["running"] * 2)
    for path, shovel in (
        (f"vhosts/{other}", "across"),
        (f"permissions/V/{name}", "theirs"),
        (f"users/{name}", "theirs"),
    ):
        stopped = api.delete(f"preview/{path}")["links_stopped"]
        assert stopped["names"] == [f"Shovel {shovel} in vhost '{api.vhost}'"]
        api.delete(path)
    wait_until(lambda: api.get("stuck/V")["links"]["count"] == 2)


def test_a_replay_is_previewed_for_all_of_its_messages(api, channel):
    channel.queue_declare("dead", durable=True)
    for origin, count in (("many", 300), ("few", 5)):
        channel.queue_declare(origin, arguments={"x-max-length": 0, **dead_letters_to("dead")})
        fill(channel, origin, count, persistent=origin == "many")
    fill(channel, "dead", 1)
    wait_until(lambda: api.get("queues/V/dead")["messages"] == 306)
    for origin, limit in (("many", None), ("few", 2)):
        api.call("PATCH", f"queues/V/{origin}/arguments", {"x-max-length": limit})
    preview = api.post("preview/queues/V/dead/replay", all=True)
    counts = {
        row["queue"]: (row["messages"], row["transient"]) for row in preview.pop("destinations")
    }
    assert counts == {"many": (300, 0), "few": (2, 2)}
    assert api.post("queues/V/dead/replay", all=True) == preview
