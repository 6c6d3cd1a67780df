"""The pages of shovels and federation, and links on the map."""

import pytest
from playwright.sync_api import expect

from tests.browser.driving import assert_apart, call, path
from tests.support.api import Api
from tests.support.waiting import wait_until


def define(site, component, name, value):
    call(site.broker, "PUT", path("parameters", component, site.name, name), {"value": value})


def shovel(site, name, **value):
    here = f"amqp:///{site.name}"
    value = {key.replace("_", "-"): each for key, each in value.items()}
    define(site, "shovel", name, {"src-uri": here, "dest-uri": here} | value)


def dialled(site):
    """The same virtual host, over a socket."""
    return f"amqp://{site.name}:secret@127.0.0.1:{site.broker.port}/{site.name}"


def await_text(console, locator, text):
    wait_until(lambda: console.poll() or text in "".join(locator.all_inner_texts()))


@pytest.mark.every_browser
def test_a_shovel_is_added_says_why_it_is_stuck_and_is_deleted(console, site, channel):
    channel.queue_declare("in")
    channel.basic_publish("", "in", b"x")
    console.go("shovels")
    fields = {
        "Name": "<i>out</i>",
        "Source name": "in",
        "Destination URI": dialled(site),
        "Destination kind": "exchange",
        "Destination name": "amq.direct",
        "Destination key": "k",
        "+ Prefetch": "7",
    }
    console.button("Add a shovel").click()
    console.submit("Add shovel", fields)
    row = console.row("<i>out</i>")
    await_text(console, row, "exchange 'amq.direct' has no route for key 'k'")
    expect(row.locator(".badge")).to_have_text("blocked")
    assert "secret" not in console.main.inner_html()

    console.button("Add a shovel").click()
    console.fill(fields)
    console.press("Add shovel")
    expect(console.dialog).to_contain_text("already exists")
    console.fill({"Name": "other", "Destination URI": "http://"})
    console.press("Add shovel")
    expect(console.dialog).to_contain_text("dest-uri is not a valid URI")
    console.press("Cancel")

    channel.queue_declare("out")
    channel.queue_bind("out", "amq.direct", "k")
    console.button("Restart").click()
    expect(console.toasts).to_contain_text("restarted")
    await_text(console, row, "running")
    wait_until(lambda: site.depth("out") == 1)
    console.button("Delete").click()
    expect(console.dialog).to_contain_text("stays in its source queue")
    console.submit("Delete shovel")
    expect(console.main).to_contain_text("No shovels")


def test_deleting_a_shovel_from_an_exchange_says_what_stays(console, site, channel):
    shovel(site, "tap", src_exchange="amq.fanout", dest_exchange="missing")
    for _ in range(3):
        channel.basic_publish("amq.fanout", "", b"x")
    console.go("shovels")
    await_text(console, console.row("tap"), "no exchange 'missing'")
    console.button("Delete").click()
    expect(console.dialog).to_contain_text("stays in its own queue")
    console.press("Delete shovel")
    expect(console.main).to_contain_text("No shovels")
    assert site.depth(f"shovel: tap ({site.name})") == 3


def test_a_mistyped_source_on_another_broker_is_named_and_not_declared(console, site):
    console.go("shovels")
    console.button("Add a shovel").click()
    source = {"Source URI": dialled(site), "Source name": "ordres"}
    console.submit("Add shovel", {"Name": "s", **source, "Destination kind": "own"})
    await_text(console, console.row("ordres"), "no queue 'ordres'")
    assert site.call("GET", "queues") == []


def test_a_maker_is_told_of_the_rights_that_a_shovel_would_lack(
    open_console, site, channel, unique
):
    for name in ("mine", "theirs"):
        channel.queue_declare(name)
    site.add_user(user := unique("user"), ["policymaker"], write="^mine$", read="^mine$")
    console = open_console(site.broker, site.name, "#/shovels")
    console.log_in(user, "secret")
    console.button("Add a shovel").click()
    fields = {"Name": "s", "Source name": "theirs", "Destination name": "mine"}
    expect(console.review("Add shovel", fields).locator(".notice")).to_contain_text(
        ["You may not read queue 'theirs'", "You may not publish to queue 'mine'"]
    )
    console.submit("Confirm")
    wait_until(lambda: "refused" in (site.call("GET", "shovels")[0].get("reason") or ""))

    rights = {"configure": "", "write": "^amq.default$", "read": "^theirs$"}
    site.call("PUT", "permissions", user, body=rights)
    channel.basic_publish("", "theirs", b"x")
    wait_until(lambda: site.depth("mine") == 1)


def test_a_policymaker_is_told_what_stays_too(open_console, site, unique):
    shovel(site, "tap", src_exchange="amq.fanout", dest_queue="out")
    site.add_user(user := unique("user"), ["policymaker"])
    console = open_console(site.broker, site.name, "#/shovels")
    console.log_in(user, "secret")
    console.button("Delete").click()
    expect(console.dialog).to_contain_text("stays in its own queue, which")


def test_an_upstream_and_a_policy_make_a_link(console, site, channel):
    channel.exchange_declare("here", "fanout")
    console.go("federation")
    console.button("Add an upstream").click()
    console.submit("Add upstream", {"Name": "up", "URI": dialled(site), "+ Exchange": "there"})
    expect(console.card("Upstreams")).to_contain_text(f"amqp://127.0.0.1:{site.broker.port}/")
    console.link("Go to policies").click()
    console.button("Add a policy").click()
    policy = {"Name": "p", "Pattern": "^here$", "Apply to": "exchanges"}
    console.confirm("Save policy", policy | {"+ Federation upstream": "up"})
    console.go("federation")
    await_text(console, console.card("Links"), "running")
    expect(console.card("Links")).to_contain_text("exchange there")
    assert "secret" not in console.main.inner_html()
    console.button("Restart").click()
    expect(console.toasts).to_contain_text("Link restarted")
    console.button("Delete").click()
    console.submit("Delete upstream")
    expect(console.card("Links")).to_contain_text("No links")


@pytest.mark.parametrize(
    ("tag", "buttons"), [("monitoring", ["Restart"]), ("policymaker", ["Edit", "Delete"])]
)
def test_each_tag_is_offered_what_it_may_do(open_console, site, unique, tag, buttons):
    shovel(site, "s", src_queue="in", dest_queue="out", dest_uri=dialled(site))
    site.add_user(user := unique("user"), [tag])
    console = open_console(site.broker, site.name, "#/shovels")
    console.log_in(user, "secret")
    expect(console.row("queue in").get_by_role("button")).to_have_text(buttons)
    assert "secret" not in console.main.inner_html()
    console.go("federation")
    expect(console.main.get_by_role("heading", level=2)).to_have_count(1)
    console.go(path("map", site.name))
    expect(console.main.locator(".node.queue")).to_have_count(2)
    expect(console.main.locator(".node.link")).to_have_count(int(tag == "monitoring"))


def test_the_map_draws_links_without_overlap(console, site, channel):
    channel.queue_declare("a", durable=True)
    channel.basic_consume("a", print)
    shovel(site, "within", src_queue="a", dest_queue="b")
    shovel(site, "back", src_queue="b", dest_exchange="amq.fanout")
    shovel(site, "push", src_queue="a", dest_uri=dialled(site), dest_exchange="missing")
    shovel(site, "tap", src_exchange="amq.fanout", dest_queue="a")
    define(site, "federation-upstream", "up", {"uri": dialled(site), "queue": "b"})
    site.policy("federate", "^a$", {"federation-upstream": "up"})
    console.go("map")
    stuck = console.main.locator(".node.link.bad")
    await_text(console, stuck, f"down · to 127.0.0.1:{site.broker.port}")
    expect(console.main.locator(".node.link")).to_have_count(5)
    expect(console.main.locator(".edge.link")).to_have_count(8)
    expect(console.button("consumers <b>worker</b> · 1 consumer")).to_be_visible()
    assert_apart(console.main.locator(".node"))
    stuck.click()
    expect(console.main.locator(".scope")).to_contain_text("no exchange 'missing'")
    console.link("Open shovel").click()
    expect(console.main.locator("tbody tr")).to_have_count(1)


def test_an_edit_keeps_the_password_and_the_backlog(console, site, channel):
    def stored(component, name):
        return call(site.broker, "GET", path("parameters", component, site.name, name))["value"]

    for name in ("in", "out"):
        channel.queue_declare(name)
    for _ in range(3):
        channel.basic_publish("", "in", b"x")
    ends = {"src_uri": dialled(site), "src_queue": "in", "dest_exchange": "missing"}
    shovel(site, "s", **ends, reconnect_delay=7, src_consumer_args={"x-priority": 1})
    before = stored("shovel", "s")
    console.go("shovels")
    waiting = console.row("by guest").get_by_role("cell").nth(4)
    wait_until(lambda: console.poll() or waiting.inner_text() == "3")
    expect(console.row("by guest")).to_contain_text("reconnect-delay: 7")
    console.button("Edit").click()
    uri = console.dialog.get_by_label("Source URI")
    expect(uri).to_have_value(dialled(site).replace("secret", "••••"))
    fields = {"Destination kind": "queue", "Destination name": "out"}
    review = console.review("Save", fields | {"Source URI": uri.input_value() + "?heartbeat=9"})
    expect(review).to_contain_text("It has the rights of 'guest'")
    console.submit("Confirm")
    wait_until(lambda: site.depth("out") == 3)
    del before["dest-exchange"]
    edited = {"src-uri": dialled(site) + "?heartbeat=9", "dest-queue": "out"}
    assert stored("shovel", "s") == before | edited

    uris = [dialled(site), "amqp://"]
    define(site, "federation-upstream", "up", {"uri": uris})
    console.go("federation")
    console.button("Edit").click()
    console.confirm("Save", {"+ Max hops": "2"})
    assert stored("federation-upstream", "up") == {"uri": uris, "max-hops": 2}


def test_a_shovel_that_has_changed_is_not_deleted(console, site):
    shovel(site, "s", src_uri=dialled(site), src_queue="in", dest_queue="out")
    console.go("shovels")
    console.button("Delete").click()
    shovel(site, "s", src_uri=dialled(site), src_queue="other", dest_queue="out")
    console.press("Delete shovel")
    expect(console.dialog.get_by_role("alert")).to_contain_text("its settings are others")
    assert len(site.call("GET", "shovels")) == 1 and "secret" not in console.dialog.inner_html()


def test_a_deletion_names_the_links_that_it_stops(console, site, channel, unique):
    site.add_user(maker := unique("maker"), ["policymaker"])
    as_maker = Api(site.broker, site.name, maker, "secret")
    as_maker.put("parameters/federation-upstream/V/up", value={"uri": "amqp://", "queue": "b"})
    channel.queue_declare("a")
    site.policy("federate", "^a$", {"federation-upstream": "up"})
    wait_until(lambda: site.call("GET", "federation-links"))
    for address, action, said in (
        ("policies", "Delete", "stops fetching from up"),
        (path("users", maker), "Remove", "This stops 1 link: Federation link (upstream: up"),
        (path("users", maker), "Delete", "This stops 1 link"),
        (path("vhosts", site.name), "Delete", "This stops 1 link"),
    ):
        console.go(address)
        title = address.rpartition("/")[2].replace("policies", "Policies")
        expect(console.main.get_by_role("heading", level=1)).to_have_text(title)
        console.button(action).click()
        expect(console.dialog).to_contain_text(said)
        console.submit("Cancel")
