"""Users and what they see, policies, virtual hosts and definitions."""

import json

import pytest
from playwright.sync_api import expect

from tests.browser.driving import call, path
from tests.support.daemon import Daemon


@pytest.mark.every_browser
def test_a_new_user_gets_a_narrower_view(console, site, channel, unique):
    name, password = unique("订单/<b>"), "pä:ss 密码"
    for queue in ("team.jobs", "payroll"):
        channel.queue_declare(queue)
        channel.basic_publish("", queue, b"private")
    console.go("users")
    console.button("Add a user").click()
    console.dialog.get_by_label("management").check()
    console.submit("Add user", {"Name": name, "Password": password, "Once more": password})
    console.button("Set a permission").click()
    rights = {"Configure": "", "Write": "", "Read": r"^team\."}
    console.submit("Save", {"Virtual host": site.name, **rights})
    console.page.get_by_label("Log out").click()

    console.log_in(name, password)
    expect(console.main).to_contain_text("This page needs the administrator tag")
    menu = console.page.get_by_role("navigation", name="Main")
    expect(menu.get_by_role("link")).to_have_count(12)
    expect(menu).not_to_contain_text("Admin")
    console.go("")
    expect(console.main).to_contain_text("Deepest queues")
    expect(console.main.get_by_role("meter")).to_have_count(0)
    console.go("connections")
    expect(console.main).to_contain_text("No connections")
    console.go("map")
    expect(console.main.locator(".node.queue")).to_have_count(2)
    console.go("queues")
    expect(console.main).to_contain_text("2 queues")
    expect(console.button("Add a queue")).to_have_count(0)
    console.link("team.jobs").click()
    expect(console.button("Purge")).to_be_visible()
    for action in ("Delete", "Publish", "Change", "Add a binding"):
        expect(console.button(action)).to_have_count(0)
    console.link("Messages 1").click()
    expect(console.main.locator("pre")).to_have_text("private")
    console.show("queues", "payroll", "messages")
    expect(console.main.get_by_role("alert")).to_contain_text("Read access to queue 'payroll'")

    call(site.broker, "DELETE", path("users", name))
    console.poll()
    expect(console.main).to_contain_text("Your session has ended")


def test_changing_your_own_password_keeps_you_in(console, site):
    console.go(path("users", site.name))
    console.button("Change password or tags").click()
    console.submit("Save", {"Password": "newer", "Once more": "newer"})
    console.page.reload()
    expect(console.main.get_by_role("heading", level=1)).to_have_text(site.name)
    call(site.broker, "POST", "authenticate", {"username": site.name, "password": "newer"})


def test_policies_limits_and_topic_permissions(console, site, channel):
    channel.queue_declare("logs")
    console.go("policies")
    console.button("Add a policy").click()
    console.confirm("Save policy", {"Name": "cap", "Pattern": "^lo", "+ Max length": "5"})
    console.button("Edit").click()
    console.confirm("Save policy", {"Max length": "7"})
    assert site.call("GET", "queues", "logs")["effective_policy_definition"] == {"max-length": 7}
    console.button("Delete").click()
    console.submit("Delete policy")
    assert site.call("GET", "policies") == []

    console.go("limits")
    console.button("Set a limit").first.click()
    console.submit("Save", {"Virtual host": site.name, "Limit": "max-queues", "At most": "3"})
    assert site.call("GET", "vhost-limits")[0]["value"] == {"max-queues": 3}

    console.show("vhosts")
    console.button("Set a topic permission").click()
    console.submit("Save", {"User": site.name, "Exchange": "amq.topic", "Write": "^mine"})
    assert site.call("GET", "topic-permissions", site.name)[0]["write"] == "^mine"
    console.row("amq.topic").get_by_role("button", name="Remove").click()
    console.submit("Remove")
    assert site.call("GET", "vhosts", "topic-permissions") == []


def test_editing_an_imported_policy_for_streams_does_not_turn_it_on_queues(console, site):
    site.policy("retention", ".", {"max-length-bytes": 5}, **{"apply-to": "streams"})
    console.go("policies")
    console.button("Edit").click()
    console.confirm("Save policy", {"Priority": "2"})
    saved = site.call("GET", "policies", "retention")
    assert (saved["priority"], saved["apply-to"]) == (2, "streams")


def test_a_new_virtual_host_starts_with_the_brokers_default_queue_type(open_console, tmp_path):
    with Daemon(tmp_path, config="default_queue_type = quorum") as daemon:
        console = open_console(daemon, address="#/vhosts")
        console.log_in()
        console.button("Add a virtual host").click()
        console.submit("Add virtual host", {"Name": "new"})
        assert call(daemon, "GET", "vhosts/new")["default_queue_type"] == "quorum"


@pytest.mark.parametrize("size", [(1280, 800), (390, 660)], ids=["laptop", "phone"])
def test_the_buttons_under_a_long_plan_are_in_view(console, site, tmp_path, size):
    file = tmp_path / "many.json"
    file.write_text(json.dumps({"queues": [{"name": f"q{n}", "durable": True} for n in range(60)]}))
    console.page.set_viewport_size({"width": size[0], "height": size[1]})
    console.go("definitions")
    console.main.get_by_label("File").set_input_files(file)
    console.button("Import…").click()
    expect(console.dialog).to_contain_text("It adds:")
    expect(console.dialog.locator("footer")).to_be_in_viewport(ratio=1)
    console.submit("Import")
    assert len(site.call("GET", "queues")) == 60


def test_definitions_travel_to_a_new_virtual_host(console, site, channel, unique, tmp_path):
    copy = unique("a/b")
    channel.queue_declare("kept", durable=True)
    console.go("vhosts")
    console.button("Add a virtual host").click()
    console.submit("Add virtual host", {"Name": copy})
    console.go("definitions")
    console.main.get_by_label("Export from").select_option(site.name)
    expect(console.card("Export")).to_contain_text("passwords of shovels and upstreams in clear")
    with console.page.expect_download() as download:
        console.button("Download").click()
    exported = download.value.path().read_text()
    assert [queue["name"] for queue in json.loads(exported)["queues"]] == ["kept"]

    file = tmp_path / "definitions.json"
    console.main.get_by_label("Import into").select_option(copy)
    file.write_text(exported[:-20])
    console.main.get_by_label("File").set_input_files(file)
    console.button("Import…").click()
    expect(console.dialog.get_by_role("alert")).to_contain_text("JSON")
    console.submit("Cancel")
    file = tmp_path / "saved on Windows.json"
    file.write_text(exported, encoding="utf-8-sig", newline="\r\n")
    console.main.get_by_label("File").set_input_files(file)
    console.button("Import…").click()
    console.submit("Import")
    expect(console.main).to_contain_text("Imported saved on Windows.json")
    assert [queue["name"] for queue in call(site.broker, "GET", path("queues", copy))] == ["kept"]

    console.go(path("vhosts", copy))
    console.button("Delete").click()
    console.submit("Delete virtual host")
    assert copy not in [vhost["name"] for vhost in call(site.broker, "GET", "vhosts")]
