"""The table of every endpoint against every kind of right, for users of a back end."""

import re

import pytest

from tests.management.endpoints import ROWS
from tests.management.test_rights import try_each_right
from tests.support.api import Api
from tests.support.login_service import PASSWORD

pytestmark = pytest.mark.differs("the table is of Leveret's endpoints")


@pytest.fixture(scope="module")
def api(broker_with, service):
    chain = {"auth_backends.1": "internal", "auth_backends.2": "http"}
    with broker_with(chain | service.settings, flags=("--in-memory", "--testing")) as broker:
        yield Api(broker, "shop")


def as_permissions_would(tag, topics, patterns):
    def answer(path, form):
        if path == "user":
            return f"allow {tag}"
        if path == "topic":
            rules, subject = topics or {"write": ".*", "read": ".*"}, form["routing_key"]
        else:
            rules, subject = patterns, form.get("name")
        allowed = bool(patterns) and form["vhost"] == "shop"
        if path != "vhost":
            allowed = allowed and re.search(rules.get(form["permission"]) or "^$", subject)
        return "allow" if allowed else "deny"

    return answer


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.endpoint)
def test_an_endpoint_takes_its_rights_and_no_more(api, service, connect, unique, row):
    def caller_with(tag, topics, patterns):
        service.answer = as_permissions_would(tag, topics, patterns)
        return Api(api.broker, "shop", unique("caller"), PASSWORD)

    try_each_right(api, connect, row, caller_with)
