"""A form or a count that has gone out of date destroys nothing."""

import pika
import pytest
from playwright.sync_api import expect

from tests.browser.driving import call, path
from tests.support.amqp import publish


def refusal(console):
    return console.dialog.get_by_role("alert")


@pytest.mark.every_browser
def test_change_sends_only_what_was_edited(console, site, channel):
    channel.queue_declare("q", arguments={"x-max-length": 10})
    console.show("queues", "q")
    console.button("Change").click()
    site.call("PATCH", "queues", "q", "arguments", body={"x-max-length": 1000})
    publish(channel, "q", *[b"job"] * 50)
    console.fill({"Max length": "20"})
    console.press("Save")
    expect(refusal(console)).to_contain_text("is now 1000, and was 10. Nothing was done.")
    console.confirm("Save", {"Max length": "10", "+ Message TTL": "600000"})
    queue = site.call("GET", "queues", "q")
    assert (queue["arguments"]["x-max-length"], queue["arguments"]["x-message-ttl"]) == (
        1000,
        600_000,
    )
    assert queue["messages"] == 50


def test_a_users_form_brings_back_neither_a_tag_nor_the_user(console, site, unique):
    user = path("users", name := unique("admin"))
    site.add_user(name, ["administrator"])
    console.go(user)
    console.button("Change password or tags").click()
    call(site.broker, "PATCH", user, {"tags": []})
    console.fill({"monitoring": True})
    console.press("Save")
    expect(refusal(console)).to_contain_text("tags is now []")
    password = {"Password": "new", "Once more": "new"}
    console.submit("Save", {"monitoring": False, **password})
    assert call(site.broker, "GET", user)["tags"] == []

    console.button("Change password or tags").click()
    call(site.broker, "DELETE", user)
    console.fill(password)
    console.press("Save")
    expect(refusal(console)).to_contain_text("no longer exists")
    assert name not in [each["name"] for each in call(site.broker, "GET", "users")]


def test_setting_a_permission_starts_from_the_one_that_is_there(console, site, unique):
    site.add_user(name := unique("narrow"), [], "", "^w", "^r")
    console.go(path("users", name))
    console.button("Set a permission").click()
    expect(console.dialog.get_by_label("Write")).to_have_value("^w")
    console.fill({"Virtual host": "/"})
    expect(console.dialog.get_by_label("Write")).to_have_value(".*")
    nothing = {"configure": "", "write": "", "read": ""}
    call(site.broker, "PUT", path("permissions", "/", name), nothing)
    console.press("Save")
    expect(refusal(console)).to_contain_text("already exists")
    console.submit("Save", {"Virtual host": site.name, "Read": "^more"})
    saved = site.call("GET", "permissions", name)
    assert (saved["configure"], saved["write"], saved["read"]) == ("", "^w", "^more")


def test_a_policys_form_does_not_undo_anothers_edit(console, site):
    site.policy("p", "^a", {"max-length": 10})
    console.go("policies")
    console.button("Edit").click()
    console.review("Save policy", {"Priority": "3"})
    site.policy("p", "^a", {"max-length": 1000})
    console.press("Confirm")
    expect(refusal(console)).to_contain_text('definition is now {"max-length":1000}')


@pytest.mark.every_browser
def test_a_deletion_takes_no_more_than_it_said(console, site, channel):
    channel.queue_declare("q")
    console.show("queues", "q")
    console.button("Delete").click()
    expect(console.dialog).to_contain_text("It has 0 messages")
    publish(channel, "q", *[b"job"] * 30)
    console.press("Delete queue")
    expect(console.dialog).to_contain_text("changed since you looked")
    expect(console.dialog).to_contain_text("It has 30 messages")
    assert site.depth("q") == 30
    publish(channel, "q", b"one more")
    console.submit("Delete queue", {"Also discard whatever arrives meanwhile": True})
    assert site.call("GET", "queues") == []


@pytest.mark.every_browser
def test_select_all_is_what_was_listed_less_what_is_unticked(console, site, channel):
    channel.exchange_declare("later", "x-delayed-message", arguments={"x-delayed-type": "fanout"})

    def delay(*bodies):
        for body in bodies:
            channel.basic_publish(
                "later", "", body, pika.BasicProperties(headers={"x-delay": 10**8})
            )

    delay(*map(str, range(40)))
    console.show("exchanges", "later", "delayed")
    console.main.get_by_label("Select this page").check()
    delay("before the click")
    console.button("Select all 40").click()
    console.main.get_by_label("Select message 3", exact=True).uncheck()
    delay("after it")
    console.button("Next").click()
    expect(console.messages).to_have_count(15)
    expect(console.main).to_contain_text("39 selected")
    console.button("Discard…").click()
    expect(console.dialog.get_by_role("heading")).to_have_text("Discard 39 delayed messages?")
    expect(console.dialog.locator("footer button")).to_have_text(["Keep", "Discard"])
    console.submit("Discard")
    left = site.call("GET", "exchanges", "later", "delayed")["items"]
    assert [each["payload"] for each in left] == ["2", "before the click", "after it"]


@pytest.mark.every_browser
def test_a_double_click_counts_once(console, site, channel):
    channel.queue_declare("q")
    console.show("queues", "q")
    console.button("Publish").click()
    send = console.dialog.get_by_role("button", name="Publish", exact=True)
    send.dblclick(delay=100)
    expect(console.dialog).to_contain_text("Published to q")
    send.press("Enter")
    console.press("Publish again")
    console.submit("Done")
    expect(console.link("Messages 2")).to_be_visible()

    console.button("Change").click()
    console.review("Save", {"+ Max length": "0"})
    # The second half of a double click on Save, which has become Confirm meanwhile.
    confirm = console.dialog.get_by_role("button", name="Confirm")
    confirm.dispatch_event("click", {"detail": 2})
    expect(confirm).to_have_attribute("aria-busy", "false")
    console.submit("Cancel")
    assert site.depth("q") == 2
