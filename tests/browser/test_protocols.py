"""The clients of MQTT and STOMP, their subscriptions, and retained messages."""

from playwright.sync_api import expect

from tests.support.mqtt import Mqtt
from tests.support.stomp import Stomp


def mqtt_client(site):
    return Mqtt(site.broker.port_of("mqtt"), 5)


def test_an_mqtt_client_that_is_away_is_found_and_its_session_ended(console, site):
    login = f"{site.name}:guest", "guest"
    with mqtt_client(site) as away, mqtt_client(site) as here:
        away.resume("<b>door</b>/1", login=login, session_expiry=9000)
        away.subscribe(("house/+", 1))
        away.disconnect()
        here.connect("switch", login=login).publish("house/light")
        console.go("connections")
        expect(console.row("switch")).to_contain_text("MQTT 5")
        console.link("switch").click()
        console.card("Details").get_by_role("link", name="switch").click()
        expect(console.main.locator(".heading")).to_contain_text("connected")
        expect(console.card("Details")).to_contain_text("MQTT 5.0")
    console.go("mqtt/subscriptions")
    expect(console.row("house/+")).to_contain_text("QoS 1")
    console.link("Clients").click()
    expect(console.row("<b>door</b>/1")).to_contain_text("away")
    console.link("<b>door</b>/1").click()
    expect(console.card("Details")).to_contain_text("Ends in 2 h")
    console.button("End session").click()
    expect(console.dialog).to_contain_text("loses 1 subscription and 1 message")
    console.submit("End session")
    assert site.call("GET", "queues") == []


def test_retained_messages_are_read_paged_and_deleted(console, site):
    with mqtt_client(site) as client:
        client.connect(login=(f"{site.name}:guest", "guest"))
        for topic in [*(f"room/{number:02}" for number in range(30)), "door/<i>"]:
            client.publish(topic, f"at {topic}".encode(), retain=True)
    console.go("mqtt/retained")
    expect(console.main.get_by_role("article")).to_contain_text("at door/<i>")
    console.button("Next").click()
    expect(console.messages).to_have_count(6)
    console.button("Delete this one…").click()
    expect(console.dialog).to_contain_text("Delete room/24?")
    console.submit("Delete")
    box = console.main.get_by_label("Topic, with + and #")
    box.fill("room#")
    expect(console.main.get_by_role("alert")).to_contain_text("wildcard")
    box.fill("room/+")
    console.button("Delete all that match…").click()
    console.submit("Delete")
    expect(console.toasts).to_contain_text("Deleted 29 retained messages")
    expect(console.main).to_contain_text("1 message in all")


def test_a_stomp_connection_shows_its_subscriptions(console, site):
    with Stomp.over_tcp(site.broker.port_of("stomp")) as client:
        client.connect(host=site.name).subscribe("/topic/prices.*", "ticker")
        console.go("connections")
        console.row("STOMP 1.2").get_by_role("link").click()
        expect(console.card("Subscriptions")).to_contain_text("/topic/prices.*")
