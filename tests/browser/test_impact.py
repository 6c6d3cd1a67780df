"""The console shows the impact first, and afterwards says what happened."""

import json

import pika
import pytest
from playwright.sync_api import expect

from tests.browser.driving import call
from tests.support.amqp import publish
from tests.support.topology import dead_letters_to
from tests.support.waiting import wait_until


@pytest.mark.every_browser
def test_a_policy_shows_what_it_would_drop_and_lift(console, site, channel):
    channel.queue_declare("<i>classic</i>")
    channel.queue_declare("quorum", durable=True, arguments={"x-queue-type": "quorum"})
    publish(channel, "quorum", *[b"job"] * 9)
    site.policy("cap", "[cq]", {"max-length": 100}, **{"apply-to": "queues"})
    console.go("policies")
    console.button("Edit").click()
    review = console.review("Save policy", {"+ Delivery limit": "3"})
    expect(review).to_contain_text(f"touches 2 queues in virtual host '{site.name}'")
    expect(review).to_contain_text("<i>classic</i> loses policy cap")
    console.press("Remove delivery-limit")
    expect(review).to_be_hidden()
    console.review("Save policy", {"Max length": "4"})
    expect(review).to_contain_text("It drops 5 messages at once")
    publish(channel, "quorum", *[b"job"] * 20)
    console.press("Confirm")
    expect(review).to_contain_text("It drops 25 messages at once")
    assert site.depth("quorum") == 29
    console.submit("Confirm")
    assert site.depth("quorum") == 4


def test_a_change_shows_its_losses_and_a_policy_that_overrides_it(console, site, channel):
    channel.queue_declare("q")
    publish(channel, "q", *[b"job"] * 5)
    site.policy("cap", "q", {"max-length": 7})
    console.show("queues", "q")
    console.button("Change").click()
    expect(console.review("Save", {"+ Max length": "2"})).to_contain_text("drops 3 messages")
    console.confirm("Save", {"Max length": "900"})
    expect(console.toasts).to_contain_text("The policy 'cap' overrides x-max-length: 7 applies")
    expect(console.card("Settings")).to_contain_text("overridden by policy cap")


def test_an_import_is_previewed_read_anew_and_reported(console, site, channel, tmp_path):
    channel.queue_declare("q")
    publish(channel, "q", *[b"job"] * 5)
    file = tmp_path / "definitions.json"
    file.write_text("{}")
    console.go("definitions")
    expect(console.main.get_by_label("Import into")).to_have_value(site.name)
    console.main.get_by_label("Import into").select_option("")
    console.main.get_by_label("File").set_input_files(file)
    # The browser notes a file's size and time when it first looks.
    assert console.main.get_by_label("File").evaluate("field => field.files[0].size") == 2
    policy = {"vhost": site.name, "name": "p", "pattern": "q", "definition": {"max-length": 1}}
    user = {"name": site.name, "password": "imported", "tags": "administrator"}
    file.write_text(json.dumps({"users": [user], "policies": [policy]}))
    console.button("Import…").click()
    expect(console.toasts).to_contain_text("has changed or gone since you chose it")
    console.main.get_by_label("File").set_input_files(file)
    console.button("Import…").click()
    expect(console.dialog).to_contain_text(f"user '{site.name}'password:")
    expect(console.dialog).to_contain_text(f"q in {site.name} drops 4")
    file.write_text("edited after the preview")
    console.submit("Import")
    expect(console.main.get_by_label("File")).to_have_value("")
    console.poll()
    expect(console.main).to_contain_text("Imported definitions.json (users: 1, policies: 1)")
    call(site.broker, "POST", "authenticate", {"username": site.name, "password": "imported"})

    file.write_text(json.dumps({"users": [user | {"tags": "management"}]}))
    console.main.get_by_label("File").set_input_files(file)
    console.button("Import…").click()
    expect(console.dialog).to_contain_text("You would lose the tag administrator")
    console.submit("Import")
    expect(console.page.get_by_label("User name")).to_be_visible()
    expect(console.toasts).to_contain_text("Imported definitions.json (users: 1)")


def test_a_move_or_replay_warns_of_a_queue_that_will_not_keep_it(console, site, channel):
    dying = {"x-message-ttl": 0, "x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}
    channel.queue_declare("dead", durable=True)
    channel.queue_declare("origin", durable=True, arguments=dying)
    channel.queue_declare("leaky", arguments={"x-max-length": 1})
    site.policy("brief", "leaky", {"message-ttl": 60_000})
    publish(channel, "origin", b"1", b"2")
    wait_until(lambda: site.depth("dead") == 2)
    console.show("queues", "dead", "messages")
    console.main.get_by_label("Select this page").check()
    console.button("Replay").click()
    expect(console.dialog).to_contain_text("'origin' dead-letters a message that no consumer takes")
    console.submit("Cancel")
    console.button("Move…").click()
    review = console.review("Move", {"To queue": "leaky"})
    for risk in ("drops a message after 1 min", "not durable", "1 would stay here"):
        expect(review).to_contain_text(risk)
    assert site.depth("dead") == 2
    console.submit("Confirm")
    expect(console.toasts).to_contain_text("Moved 1 message. Left 1:")


def test_every_confirmation_names_the_virtual_host(console, site, channel):
    channel.exchange_declare("dead", "fanout")
    channel.queue_declare("q", arguments={"x-dead-letter-exchange": "dead"})
    channel.queue_bind("q", "amq.topic", "#")
    site.policy("p", "^none", {"max-length": 1})
    site.call("PUT", "vhost-limits", "max-queues", body={"value": 9})
    for section, names, actions in (
        ("queues", ["q"], ["Purge", "Delete", "Unbind", "Change", "Publish"]),
        ("policies", [], ["Delete", "Edit"]),
        ("limits", [], ["Remove"]),
        ("connections", [], ["Close"]),
        ("exchanges", ["dead"], ["Delete"]),
    ):
        console.show(section, *names) if names else console.go(section)
        expect(console.main.get_by_role("heading", level=1)).to_have_text(names or section.title())
        for action in actions:
            console.button(action).click()
            expect(console.dialog.locator("header")).to_contain_text(f"Virtual host {site.name}")
            if section == "exchanges":
                expect(console.dialog).to_contain_text("The dead letters of q go here")
            console.submit("Close form")


@pytest.mark.every_browser
def test_a_publish_and_the_tracer_name_each_queues_outcome(console, site, channel):
    for name, arguments in {
        "open": {},
        "full": {"x-max-length": 0, "x-overflow": "reject-publish"},
        "unique": {"x-message-deduplication": True},
    }.items():
        channel.queue_declare(name, arguments=arguments)
        channel.queue_bind(name, "amq.fanout")
    console.show("exchanges", "amq.fanout")
    console.button("Publish").click()
    console.fill({"+ Deduplication id": "7"})
    console.press("Publish")
    expect(console.dialog).to_contain_text("Published to open, unique.")
    expect(console.dialog).to_contain_text("full refused it, being full.")
    console.press("Publish again")
    expect(console.dialog).to_contain_text("unique dropped it as a duplicate.")
    assert [site.depth(name) for name in ("open", "full", "unique")] == [2, 0, 1]
    console.go('map?exchange=amq.fanout&headers={"x-deduplication-header":"7"}')
    for said in ("Reaches 1 queue: open.", "full would refuse it", "unique would drop it"):
        expect(console.main).to_contain_text(said)


def test_why_keeps_the_types_of_headers_and_says_that_it_traces_today(console, channel):
    channel.queue_declare("q")
    channel.queue_bind("q", "amq.headers", arguments={"raw": "text"})
    headers = {"raw": b"\xff"}
    channel.basic_publish("amq.headers", "", b"", pika.BasicProperties(headers=headers))
    console.go("unroutable")
    console.link("Why?").click()
    expect(console.main).to_contain_text("This traces the bindings as they are now")
    expect(console.main).to_contain_text("No queue would get it")
    channel.queue_bind("q", "amq.headers", arguments=headers)
    console.page.reload()
    expect(console.main).to_contain_text("Reaches 1 queue: q")
    console.button("Publish…").click()
    console.press("Publish")
    expect(console.dialog).to_contain_text("Published to q")
    assert channel.basic_get("q")[1].headers == headers


def test_a_consumer_at_a_global_prefetch_is_shown_as_stuck(console, channel):
    channel.queue_declare("q")
    channel.basic_qos(prefetch_count=2, global_qos=True)
    channel.basic_consume("q", print)
    publish(channel, "q", b"1", b"2", b"3")
    console.show("queues", "q")
    expect(console.card("Consumers")).to_contain_text("at its channel's prefetch")
    expect(console.card("Consumers")).to_contain_text("2 per channel")
    console.card("Consumers").get_by_role("link").click()
    expect(console.card("Details")).to_contain_text("2 for the whole channel")


def test_a_replay_of_all_names_the_origins_that_were_not_seen(console, site, channel):
    channel.queue_declare("dead")
    for origin, count in (("seen", 30), ("unseen", 1)):
        channel.queue_declare(origin, arguments={"x-message-ttl": 0, **dead_letters_to("dead")})
        publish(channel, origin, *[b"job"] * count)
    wait_until(lambda: site.depth("dead") == 31)
    console.show("queues", "dead", "messages")
    console.main.get_by_label("Select this page").check()
    console.button("Select all 31").click()
    console.button("Replay").click()
    expect(console.dialog).to_contain_text("30 to seen, 1 to unseen.")
    expect(console.dialog).to_contain_text("'unseen' dead-letters a message that no consumer takes")


def test_a_name_that_names_nothing_is_pointed_out(console, site):
    for section, opening, action, fields, missing in (
        ("queues", "Add a queue", "Add queue", {"+ Dead-letter exchange": "typo"}, "exchange"),
        (
            "exchanges",
            "Add an exchange",
            "Add exchange",
            {"+ Alternate exchange": "typo"},
            "exchange",
        ),
        (
            "policies",
            "Add a policy",
            "Save policy",
            {"Pattern": ".", "+ Federation upstream": "typo"},
            "upstream",
        ),
        (
            "shovels",
            "Add a shovel",
            "Add shovel",
            {"Source name": "typo", "Destination name": "b"},
            "queue",
        ),
    ):
        console.go(section)
        console.button(opening).click()
        review = console.review(action, {"Name": "new", **fields})
        expect(review).to_contain_text(f"There is no {missing} 'typo' in virtual host")
        console.submit("Cancel")
    console.go("queues")
    console.button("Add a queue").click()
    console.submit("Add queue", {"Name": "new", "+ Dead-letter exchange": "amq.fanout"})
