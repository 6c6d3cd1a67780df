"""What keeps web pages, slow clients and huge bodies away from the broker."""

import base64
import contextlib
import http.client
import re
import socket

import pytest

from leveret.broker.management.client import MAX_CLIENTS
from leveret.broker.management.uploads import MAX_BODY_BYTES
from tests.support.api import Api
from tests.support.daemon import Daemon
from tests.support.waiting import wait_until

LOGIN = f"Authorization: Basic {base64.b64encode(b'guest:guest').decode()}\r\n"


def opened(broker, text=""):
    client = socket.create_connection(("127.0.0.1", broker.management_port), timeout=20)
    client.sendall(text.encode())
    return client


def head(request, *more):
    return f"{request} HTTP/1.1\r\nHost: localhost\r\n{LOGIN}{''.join(more)}\r\n"


def read_to_the_end(client):
    data = bytearray()
    with client, contextlib.suppress(ConnectionResetError):
        while piece := client.recv(1 << 20):
            data += piece
    return bytes(data)


@pytest.mark.parametrize(
    "status, headers",
    [
        (403, {"Sec-Fetch-Site": "cross-site"}),
        (403, {"Sec-Fetch-Site": "same-site"}),
        (403, {"Origin": "http://elsewhere.example"}),
        (403, {"Origin": "http://127.0.0.1:1"}),
        (403, {"Origin": "null"}),
        (415, {"User-Agent": "Mozilla/5.0", "Content-Type": "text/plain"}),
        (201, {"Content-Type": "application/x-www-form-urlencoded"}),
        (201, {"Sec-Fetch-Site": "same-origin", "Origin": "https://proxy.example"}),
        (201, {"Origin": "http://localhost:9", "Host": "localhost:9"}),
        (201, {"Origin": "http://proxy.example", "X-Forwarded-Host": "proxy.example"}),
        (201, {"Origin": "http://broker.example.com:8080"}),
    ],
)
def test_another_site_cannot_make_changes(api, status, headers):
    assert api.status("PUT", "queues/V/q", data="{}", headers=headers) == status
    assert len(api.get("queues/V")) == (status == 201)


def test_there_is_no_cors(api):
    headers = {"Origin": "http://elsewhere.example", "Access-Control-Request-Method": "PUT"}
    for method in ("OPTIONS", "GET"):
        response = api.request(method, "overview", headers=headers)
        assert not [name for name in response.headers if name.lower().startswith("access-control")]


@pytest.mark.parametrize(
    "host",
    ["localhost:1", "LOCALHOST.", "[::1]:1", "10.0.0.1", "a.localhost", "broker.example.com"],
)
def test_guest_logs_in_under_the_machines_own_names(api, host):
    assert api.status("GET", "whoami", headers={"Host": host}) == 200


@pytest.mark.parametrize("host", ["rebound.example:15672", "localhost.example", "rabbitmq"])
def test_a_foreign_host_is_for_ordinary_users_only(api, unique, host):
    headers = {"Host": host}
    assert "allowed_hosts" in api.refusal(401, "GET", "whoami", headers=headers)
    assert api.user(unique(), "management").status("GET", "whoami", headers=headers) == 200


def test_a_local_proxy_does_not_make_its_clients_local(api, unique):
    headers = {"X-Forwarded-For": "127.0.0.1, 192.0.2.7"}
    assert "via localhost" in api.refusal(401, "GET", "whoami", headers=headers)
    assert api.user(unique(), "management").status("GET", "whoami", headers=headers) == 200


def test_failed_logins_wait_longer_each_time_and_log_no_password(api):
    stranger = Api(api.broker, "/", "a\nstranger", "hunter2")
    waits = [stranger.request("GET", "whoami").elapsed.total_seconds() for _ in range(3)]
    assert waits[-1] > 0.19
    assert "stranger" in api.broker.log
    assert "hunter2" not in api.broker.log and "\nstranger" not in api.broker.log


@pytest.mark.parametrize("header", ["Basic", "Basic ?é", "Basic Z3Vlc3Q=", "Bearer abc"])
def test_a_malformed_login_is_refused(api, header):
    headers = {"Authorization": header, "X-Requested-With": "leveret-console"}
    response = api.request("GET", "whoami", auth=None, headers=headers)
    assert (response.status_code, response.json()["reason"]) == (401, "Not_Authorized")
    assert "www-authenticate" not in response.headers


def test_the_console_needs_no_login_and_nothing_beside_it_is_served(api):
    page = api.request("GET", "/", auth=None)
    assert page.headers["content-type"].startswith("text/html")
    assert page.headers["content-security-policy"].startswith("default-src 'self'")
    for path in ("/../app.py", "/%2e%2e/app.py", "/api/testing/clock", "/api/nothing"):
        request = head(f"GET {path}", "Connection: close\r\n")
        assert read_to_the_end(opened(api.broker, request)).startswith(b"HTTP/1.1 404")
    wrong = api.request("POST", "queues/V/q")
    assert (wrong.status_code, wrong.headers["allow"].count(",")) == (405, 3)


def test_a_body_past_the_limit_is_refused_announced_or_not(api):
    request = head("POST /api/definitions", f"Content-Length: {MAX_BODY_BYTES + 1}\r\n")
    with opened(api.broker, request) as client:
        assert client.recv(100).startswith(b"HTTP/1.1 413")
    pieces = (b" " * (MAX_BODY_BYTES // 64) for _ in range(65))
    assert "64 MiB" in api.refusal(413, "POST", "definitions", data=pieces)


def test_a_user_deleted_while_sending_changes_nothing(api, unique):
    name = unique()
    api.user(name, "administrator")
    login = base64.b64encode(f"{name}:secret".encode()).decode()
    request = head(f"PUT /api/users/{name}", "Content-Length: 2\r\nExpect: 100-continue\r\n")
    with opened(api.broker, request.replace(LOGIN, f"Authorization: Basic {login}\r\n")) as client:
        assert client.recv(100).startswith(b"HTTP/1.1 100")
        api.delete(f"users/{name}")
        client.sendall(b"{}")
        assert client.recv(100).startswith(b"HTTP/1.1 401")


def test_silent_clients_do_not_shut_others_out(api):
    with contextlib.ExitStack() as stack:
        silent = [stack.enter_context(opened(api.broker)) for _ in range(MAX_CLIENTS + 5)]
        assert api.status("GET", "whoami") == 200
        silent[0].settimeout(5)  # Less than the time it has for its request.
        assert read_to_the_end(silent[0]) == b""


def test_slow_clients_are_cut_off(tmp_path):
    with Daemon(tmp_path, config="handshake_timeout = 400") as daemon:
        api = Api(daemon)
        wait_until(lambda: _answers(api))
        api.put("queues/V/q")
        api.publish("q", "x" * 20_000_000)
        descriptors = api.get("nodes")[0]["fd_used"]
        not_reading = opened(daemon, head("GET /api/queues/%2F/q/messages?truncate=99999999"))
        silent = opened(daemon)
        half_a_head = opened(daemon, "GET /api/overview HTTP/1.1\r\nHo")
        half_a_body = opened(daemon, head("PUT /api/vhosts/v", "Content-Length: 9\r\n") + "{")
        kept_alive = opened(daemon, head("GET /api/whoami") + "GET /api/")
        assert read_to_the_end(silent) == read_to_the_end(half_a_head) == b""
        assert read_to_the_end(half_a_body).startswith(b"HTTP/1.1 408")
        assert read_to_the_end(kept_alive).count(b"HTTP/1.1 200") == 1
        wait_until(lambda: api.get("nodes")[0]["fd_used"] <= descriptors)
        assert len(read_to_the_end(not_reading)) < 20_000_000
        assert "[error]" not in daemon.log


def _answers(api):
    with contextlib.suppress(OSError):
        return api.get("whoami")


def test_only_the_control_socket_stops_the_broker(daemon):
    assert Api(daemon).status("POST", "stop") == 404
    control = http.client.HTTPConnection("localhost")
    control.sock = socket.socket(socket.AF_UNIX)
    with contextlib.closing(control), contextlib.chdir(daemon.data_dir):
        control.sock.connect("control.sock")
        with opened(daemon, head("PUT /api/vhosts/v", "Content-Length: 9\r\n")):
            control.request("POST", "/api/stop")
            assert control.getresponse().status == 204
            assert daemon.process.wait(20) == 0
    assert "[error]" not in daemon.log


@pytest.mark.parametrize("body", [{}, {"level": "debug"}, {"value": None}])
def test_a_missing_value_is_not_taken_for_the_log_level_none(api, body):
    assert "lacks 'value'" in api.refusal(400, "PUT", "settings/log.default.level", body)


@pytest.mark.parametrize(
    "method, change",
    [("PATCH", {"password": "another"}), ("PATCH", {"tags": ""}), ("DELETE", None)],
    ids=["password", "tags", "deletion"],
)
def test_a_kept_connection_loses_its_login_with_the_user(api, unique, method, change):
    api.put(f"users/{(name := unique('kept'))}", password="first", tags="management")
    login = {"Authorization": f"Basic {base64.b64encode(f'{name}:first'.encode()).decode()}"}
    client = http.client.HTTPConnection("127.0.0.1", api.broker.management_port)

    def status(headers):
        client.request("GET", "/api/whoami", headers=headers)
        with client.getresponse() as response:
            response.read()
            return response.status

    with contextlib.closing(client):
        assert [status(login), status(login), status({}), status(login)] == [200, 200, 401, 200]
        api.call(method, f"users/{name}", change)
        assert status(login) == 401


@pytest.mark.parametrize(
    "header, value",
    [
        ("Host", "rebound.example"),
        ("X-Forwarded-For", "192.0.2.1"),
        ("X-User-Name", "another"),
        ("X-Session-Key", "made up"),
    ],
)
def test_a_kept_connection_logs_in_anew_under_other_headers(api, header, value):
    first = head("GET /api/whoami")
    second = head("GET /api/whoami", f"{header}: {value}\r\nConnection: close\r\n")
    if header == "Host":
        second = second.replace("Host: localhost\r\n", "")
    answers = read_to_the_end(opened(api.broker, first + second))
    assert re.findall(rb"HTTP/1\.1 (\d+)", answers) == [b"200", b"401"]
