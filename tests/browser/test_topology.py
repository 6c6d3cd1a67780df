"""Making, using and removing exchanges, queues and bindings."""

import pytest
from playwright.sync_api import expect

from tests.support.waiting import wait_until


@pytest.mark.every_browser
def test_from_an_empty_broker_to_a_replayed_dead_letter(console, site, channel):
    console.go("exchanges")
    for name, kind in {"orders": "topic", "dead": "fanout"}.items():
        console.button("Add an exchange").click()
        console.submit("Add exchange", {"Name": name, "Type": kind})
    console.go("queues")
    expect(console.main).to_contain_text("No queues yet")
    for fields in ({"Name": "billing", "+ Dead-letter exchange": "dead"}, {"Name": "failed"}):
        console.button("Add a queue").click()
        console.submit("Add queue", fields)
    console.link("failed").click()
    console.button("Add a binding").click()
    console.submit("Bind", {"From exchange": "dead"})
    console.show("exchanges", "orders")
    expect(console.main.get_by_role("heading", level=1)).to_have_text("orders")
    console.button("Add a binding").click()
    console.submit("Bind", {"Destination": "billing", "Routing key": "order.*"})

    console.button("Publish").click()
    console.fill({"Routing key": "refund", "Body": '{"id":7}', "+ Message id": "m-7"})
    console.press("Publish")
    expect(console.dialog).to_contain_text("no binding of exchange 'orders' matches the key")
    console.fill({"Routing key": "order.placed"})
    console.press("Publish")
    expect(console.dialog).to_contain_text("Published to billing")
    console.submit("Done")

    console.link("billing").click()
    expect(console.main).to_contain_text("the queue has no consumer")
    console.link("Messages 1").click()
    expect(console.main.get_by_role("article")).to_contain_text('"id": 7')
    got, properties, body = channel.basic_get("billing")
    assert (got.redelivered, properties.message_id, body) == (False, "m-7", b'{"id":7}')

    channel.basic_reject(got.delivery_tag, requeue=False)
    wait_until(lambda: site.depth("failed"))
    console.show("queues", "failed", "messages")
    expect(console.main.get_by_role("article")).to_contain_text("Rejected by a consumer of billing")
    console.main.get_by_label("Select message 1").check()
    console.button("Replay").click()
    console.submit("Replay")
    expect(console.main).to_contain_text("No ready messages")
    got, _, body = channel.basic_get("billing")
    assert (got.exchange, got.routing_key, body) == ("orders", "order.placed", b'{"id":7}')


def test_a_publish_names_the_queue_that_a_hashed_property_picked(console, site, channel):
    channel.exchange_declare("x", "x-consistent-hash", arguments={"hash-property": "message_id"})
    shards = [f"shard{number}" for number in range(8)]
    for shard in shards:
        channel.queue_declare(shard)
        channel.queue_bind(shard, "x", "1")
    console.show("exchanges", "x")
    console.button("Publish").click()
    console.fill({"+ Message id": "m-7"})
    console.press("Publish")
    [taker] = wait_until(lambda: [shard for shard in shards if site.depth(shard)])
    expect(console.dialog).to_contain_text(f"Published to {taker}.")


def test_a_queue_shows_the_lower_of_its_own_limit_and_its_policys(console, site, channel):
    channel.queue_declare("q", arguments={"x-max-length": 900, "x-message-ttl": 5000})
    site.policy("cap", "q", {"max-length": 7, "message-ttl": 60_000})
    console.go("queues")
    expect(console.row("policy cap")).to_contain_text("TTL 5 smax 7")


@pytest.mark.every_browser
def test_awkward_names_stay_text_and_reach_the_right_object(console, site, channel):
    for name in ("<img src=x onerror=alert(1)>", "a/b#c%d?e", "订单"):
        console.go("queues")
        console.button("Add a queue").click()
        console.submit("Add queue", {"Name": name})
        channel.exchange_declare(name, "direct")
        channel.queue_bind(name, name, name)
        console.link(name).click()
        expect(console.main.get_by_role("heading", level=1)).to_have_text(name)
        console.link(name).click()
        expect(console.link("Exchanges")).to_be_visible()
        console.button("Publish").click()
        console.fill({"Routing key": name, "Body": name, "+ Message id": name})
        console.press("Publish")
        expect(console.dialog).to_contain_text(f"Published to {name}")
        console.submit("Done")
        console.link("Show on the map").click()
        console.main.get_by_role("button", name=f"queue {name}").click()
        console.link("Messages").click()
        expect(console.main.locator("pre")).to_have_text(name)
        assert console.main.locator("img").count() == 0
        console.link("Details").click()
        console.button("Unbind").click()
        console.submit("Unbind")
        assert site.call("GET", "exchanges", name, "bindings", "source") == []
        console.button("Delete").click()
        console.submit("Delete queue")
        assert site.call("GET", "queues") == []


def test_a_name_that_a_browser_would_resolve_is_refused(console, channel):
    channel.queue_declare("..")
    console.go("queues")
    console.link("..").click()
    expect(console.main.get_by_role("alert")).to_contain_text("cannot address the name '..'")


def test_a_refusal_shows_its_reason_and_keeps_the_form(console, site, channel):
    channel.queue_declare("taken")
    console.go("queues")
    console.button("Add a queue").click()
    for fields, reason in (
        ({"Name": "taken"}, "already exists"),
        ({"Name": "amq.mine"}, "reserved prefix"),
        ({"Name": "mine", "+ Message TTL": "soon"}, "'x-message-ttl' must be a number"),
        ({"Message TTL": "-1"}, "'x-message-ttl' cannot be negative"),
    ):
        console.fill(fields)
        console.press("Add queue")
        expect(console.dialog.get_by_role("alert")).to_contain_text(reason)
    console.submit("Add queue", {"Message TTL": "60000", "+ Max length": str(2**63 - 1)})
    lasting = {"x-max-length": 2**63 - 1, "x-queue-type": "classic"}
    assert site.call("GET", "queues", "mine")["arguments"] == lasting | {"x-message-ttl": 60_000}

    console.link("mine").click()
    console.button("Change").click()
    console.press("Remove x-message-ttl")
    console.confirm("Save")
    assert site.call("GET", "queues", "mine")["arguments"] == lasting


def test_destructive_actions_ask_first(console, site, channel):
    channel.exchange_declare("old")
    channel.queue_declare("jobs")
    channel.basic_publish("", "jobs", b"job")
    console.show("queues", "jobs")
    for action in ("Purge", "Delete"):
        console.button(action).click()
        expect(console.dialog).to_contain_text("cannot be undone")
        # The focus starts on the harmless button.
        console.page.keyboard.press("Enter")
        expect(console.dialog).to_be_hidden()
    assert site.depth("jobs") == 1
    console.button("Purge").click()
    console.submit("Purge")
    assert site.depth("jobs") == 0

    console.show("exchanges", "old")
    expect(console.main.get_by_role("heading", level=1)).to_have_text("old")
    console.button("Delete").click()
    console.submit("Delete exchange")
    assert "old" not in [exchange["name"] for exchange in site.call("GET", "exchanges")]
    expect(console.main.get_by_role("heading", level=1)).to_have_text("Exchanges")
    console.show("exchanges", "old")
    expect(console.main).to_contain_text("Not found")


def test_a_stuck_queue_leads_to_its_consumer_which_can_be_closed(console, site, channel):
    channel.queue_declare("jobs", arguments={"x-dead-letter-exchange": "nowhere"})
    channel.basic_qos(prefetch_count=1)
    channel.basic_consume("jobs", print, consumer_tag="<i>tag</i>")
    for _ in range(2):
        message = {"routing_key": "jobs", "payload": "job"}
        site.call("POST", "exchanges", "amq.default", "publish", body=message)
    console.show("queues", "jobs")
    expect(console.main).to_contain_text("as many unacknowledged messages as its prefetch allows")
    expect(console.main).to_contain_text("'nowhere' does not exist")
    console.go("consumers")
    expect(console.main.get_by_role("heading", level=1)).to_have_text("Consumers")
    expect(console.row("<i>tag</i>")).to_contain_text("at its prefetch")
    console.row("<i>tag</i>").get_by_role("link", name="(1)").click()
    console.card("Details").get_by_role("link", name="<b>worker</b>").click()
    expect(console.main.get_by_role("heading", level=1)).to_have_text("<b>worker</b>")
    console.button("Close").click()
    console.submit("Close connection")
    with pytest.raises(Exception, match="CONNECTION_FORCED"):
        wait_until(channel.connection.process_data_events)
    wait_until(lambda: site.depth("jobs") == 2)


def test_an_exclusive_queue_offers_only_what_works(console, site, channel):
    channel.queue_declare("replies", exclusive=True)
    channel.queue_bind("replies", "amq.topic", "#")
    console.show("queues", "replies")
    expect(console.main).to_contain_text("This queue is exclusive")
    expect(console.main.locator("button.button:not(.skip)")).to_have_text(["Publish"])
    expect(console.main.get_by_role("navigation").get_by_role("link")).to_have_text(["Details"])
    console.show("exchanges", "amq.topic")
    expect(console.row("replies")).to_contain_text("exclusive")
    expect(console.button("Unbind")).to_have_count(0)


def test_a_stray_space_is_pointed_out_and_stays_visible(console, site):
    console.go("queues")
    console.button("Add a queue").click()
    expect(console.review("Add queue", {"Name": "jobs "})).to_contain_text("jobs␣ has a space")
    assert site.call("GET", "queues") == []
    console.submit("Confirm")
    expect(console.link("jobs␣")).to_be_visible()


def test_refusals_are_in_plain_words(console):
    console.go("queues")
    for fields, reason in (
        ({"+ Auto expire": "0"}, "'x-expires' must be more than 0."),
        ({"+ Max length": "1.5"}, "'x-max-length' must be a whole number."),
        ({"+ Max priority": "256"}, "'x-max-priority' can be 255 at most."),
        (
            {"+ Dead-letter key": "k"},
            "'x-dead-letter-routing-key' needs a dead-letter exchange too.",
        ),
        ({"+ Delivery limit": "1"}, "'x-delivery-limit' does not apply to a classic queue."),
        ({"Type": "quorum", "Durable": False}, "Only a classic queue can be non-durable."),
    ):
        console.button("Add a queue").click()
        console.fill({"Name": "it's: {odd}", **fields})
        console.press("Add queue")
        expect(console.dialog.get_by_role("alert")).to_have_text(reason)
        console.submit("Cancel")
