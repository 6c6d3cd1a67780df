"""The forms of HTTP/1 that real clients send, and those that must be refused."""

import hashlib
import json
import re
import socket
import threading

import pytest

from leveret.broker.management.http_requests import MAX_HEAD_BYTES
from tests.management.test_guards import head, opened, read_to_the_end

CLOSE = "Connection: close\r\n"
BODY = '{"description": "sent"}'
LENGTH = f"Content-Length: {len(BODY)}\r\n"


def statuses(answers):
    return [int(each) for each in re.findall(rb"HTTP/1\.1 (\d{3}) ", answers)]


def ask(api, text):
    return read_to_the_end(opened(api.broker, text))


@pytest.fixture
def vhost(api, unique):
    yield (name := unique("http"))
    api.request("DELETE", f"vhosts/{name}")


@pytest.mark.parametrize(
    "headers, body",
    [
        ("Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\n" + LENGTH, BODY),
        ("Transfer-Encoding: chunked\r\n", f"3\r\n{BODY[:3]}\r\n14\r\n{BODY[3:]}\r\n0\r\n\r\n"),
    ],
    ids=["an offer of HTTP/2", "chunks"],
)
def test_a_body_arrives_and_the_next_request_is_served(api, vhost, headers, body):
    put, get = head(f"PUT /api/vhosts/{vhost}", headers), head(f"GET /api/vhosts/{vhost}", CLOSE)
    answers = ask(api, put + body + get)
    assert statuses(answers) == [201, 200]
    assert json.loads(answers.rpartition(b"\r\n\r\n")[2])["description"] == "sent"


def test_a_client_that_closes_its_half_gets_every_answer(api, vhost):
    put = head(f"PUT /api/vhosts/{vhost}", LENGTH) + BODY
    client = opened(api.broker, put * 3 + put[:-1])
    client.shutdown(socket.SHUT_WR)
    assert statuses(read_to_the_end(client)) == [201, 204, 204]


@pytest.mark.parametrize("host, status", [("localhost:1", 200), ("rebound.example", 401)])
def test_an_absolute_target_names_the_host(api, host, status):
    assert statuses(ask(api, head(f"GET http://{host}/api/whoami?a=b", CLOSE))) == [status]


def test_a_bindings_location_has_the_name_as_it_was_declared(api):
    api.put("queues/V/a%0Ab")
    location = api.request("POST", "bindings/V/e/amq.direct/q/a%0Ab", {}).headers["location"]
    assert api.get(f"bindings/V/e/amq.direct/q/{location}")["destination"] == "ab"


def test_a_client_that_waits_is_told_to_continue(api, vhost):
    expect = "Expect: 100-continue\r\n"
    client = opened(api.broker, head(f"PUT /api/vhosts/{vhost}", LENGTH, expect, CLOSE))
    assert client.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    client.sendall(BODY.encode())
    assert statuses(read_to_the_end(client)) == [201]
    assert statuses(ask(api, head("PUT /api/nothing", LENGTH, expect))) == [404]


def test_a_refused_body_is_not_taken_for_a_request(api):
    inner = head("GET /api/overview")
    refused = head("PUT /api/nothing", f"Content-Length: {len(inner)}\r\n") + inner
    assert statuses(ask(api, refused + head("GET /api/whoami", CLOSE))) == [404, 200]


def test_thousands_of_pipelined_requests_are_answered_in_order(api):
    text = (head("GET /api/whoami") + head("GET /api/nothing")) * 1500 + head("HEAD /", CLOSE)
    client = opened(api.broker)
    sender = threading.Thread(target=client.sendall, args=[text.encode()])
    sender.start()
    answers = read_to_the_end(client)
    sender.join()
    assert statuses(answers) == [200, 404] * 1500 + [200]
    assert answers.endswith(b"\r\n\r\n")


def test_a_long_answer_to_http_1_0_has_no_chunks(api, channel):
    for number in range(100):
        channel.queue_declare(f"q{number}")
    answer = ask(api, head("GET /api/queues").replace("HTTP/1.1", "HTTP/1.0"))
    assert len(answer) > 64 * 1024
    assert len(json.loads(answer.partition(b"\r\n\r\n")[2])) >= 100


@pytest.mark.parametrize(
    "status, text",
    [
        (400, "AMQP\0\0\t\1"),
        (400, "CONNECT example.com:443 HTTP/1.1\r\n\r\n"),
        (400, head("PUT /api/vhosts/x", LENGTH, "Transfer-Encoding: chunked\r\n")),
        (431, "GET / HTTP/1.1\r\nCookie: " + "x" * MAX_HEAD_BYTES),
        (405, head("POST /api/overview", CLOSE)),
    ],
    ids=["another protocol", "a proxy's", "two lengths", "a huge head", "a wrong method"],
)
def test_a_bad_request_is_refused_and_closed(api, status, text):
    assert statuses(ask(api, text)) == [status]


def test_a_browser_may_keep_only_the_files_whose_names_have_their_digest(api):
    page = api.request("GET", "/")
    names = re.findall(r'(?:"stylesheet" href|src)="(.+?)"', page.text)
    assert sorted(name.rpartition(".")[2] for name in names) == ["css", "js"]
    for name in names:
        file = api.request("GET", f"/{name}")
        assert hashlib.sha256(file.content).hexdigest()[:16] in name
        assert file.headers["cache-control"] == "max-age=31536000, immutable"
    for response in (page, api.request("GET", "whoami"), api.request("GET", "/all-0.js")):
        assert response.headers["cache-control"] == "no-store"
