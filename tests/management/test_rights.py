"""Every endpoint against every kind of right: login, tag, virtual host, permission and topic."""

import re

import pytest

from leveret.broker.controls import endpoints as controls
from leveret.broker.management import metrics
from leveret.broker.management.endpoints import API
from tests.management.endpoints import (
    ADMIN,
    ANY,
    KEY,
    PROBES,
    ROWS,
    SIGN_ON,
    TAGS,
    request_for,
    set_scene,
)
from tests.support.api import Api
from tests.support.daemon import Daemon

EVERYTHING = {"configure": ".*", "write": ".*", "read": ".*"}


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("rights"), "--in-memory", "--testing") as broker:
        yield Api(broker, "shop")


def test_every_endpoint_has_a_row():
    served = [f"{each.method} {each.path}" for each in (*API, *metrics.ENDPOINTS)]
    served += [f"{each.method} /testing{each.path}" for each in controls.ENDPOINTS]
    open_to_all = [*(f"GET /{path}" for path in PROBES), *SIGN_ON]
    assert sorted([row.endpoint for row in ROWS] + open_to_all) == sorted(served)


def covers(tag, needed):
    return tag in TAGS and (tag in (needed, ADMIN) or needed == ANY)


def did_nothing(response):
    is_json = response.status_code == 200 and response.headers["content-type"].endswith("/json")
    answer = response.json() if is_json and response.text[0] == "{" else {}
    return response.status_code == 401 or answer.get("done") == 0 or answer.get("items") == []


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.endpoint)
def test_an_endpoint_takes_its_rights_and_no_more(api, connect, row):
    def caller_with(tag, topics, patterns):
        api.request("DELETE", "users/caller")
        caller = api.user("caller", tag, **patterns)
        if topics:
            api.put("topic-permissions/V/caller", exchange="x", **topics)
        return caller

    try_each_right(api, connect, row, caller_with)


def try_each_right(api, connect, row, caller_with):
    request = request_for(row, set_scene(api, connect))

    def ask(tag, topics=None, **patterns):
        return caller_with(tag, topics, patterns).request(*request)

    anonymous = api.request(*request, auth=None)
    assert (anonymous.status_code, anonymous.headers["www-authenticate"][:5]) == (401, "Basic")
    for tag in ("impersonator", *TAGS):
        if not covers(tag, row.tag):
            assert ask(tag, **EVERYTHING).status_code == 401, tag
        elif "{vhost}" in row.endpoint and (row.rights or not covers(tag, row.outsider)):
            assert ask(tag).status_code == 401, f"{tag} with no permissions"
        elif request[0] == "GET":
            assert ask(tag).ok or ask(tag).status_code == row.status, tag
    for right in row.rights:
        refusal = ask(ADMIN, **EVERYTHING | {right: "^other$"})
        assert (refusal.status_code, refusal.json()["reason"].split()[0]) == (401, right)
    for right in row.filters:
        assert did_nothing(ask(ADMIN, **EVERYTHING | {right: "^other$"})), f"with no {right}"
    for right in row.topics.split():
        narrowed = {"write": ".*", "read": ".*", right: r"^b\."}
        assert did_nothing(ask(ADMIN, narrowed, **EVERYTHING)), f"with no topic {right}"

    least = {"read": "^$"} | {
        right: f"^{name}$" for right, name in (row.rights | row.filters).items()
    }
    topics = {"write": "", "read": ""} | dict.fromkeys(row.topics.split(), f"^{re.escape(KEY)}$")
    answer = ask(row.tag, topics, **least)
    assert answer.status_code == row.status if row.status else answer.ok, answer.text
    assert did_nothing(answer) == row.is_empty
