"""The table of every endpoint against every kind of right, for the users of a directory."""

import pytest

from tests.logins.test_ldap import as_reader, basics
from tests.management.endpoints import ROWS
from tests.management.test_rights import TAGS, try_each_right
from tests.support.api import Api
from tests.support.slapd import password_of, person

pytestmark = pytest.mark.differs("the table is of Leveret's endpoints")

# The attributes of a person that hold the patterns.
NAMES = {"configure": "description", "write": "street", "read": "roomNumber"}
KEYS = {"write": "carLicense", "read": "departmentNumber"}


def matching(variable, attributes):
    cases = (
        f'{{permission, {right}, {{match, {{string, "${{{variable}}}"}},'
        f' {{attribute, "${{user_dn}}", "{attribute}"}}}}}}'
        for right, attribute in attributes.items()
    )
    return f"{{for, [{', '.join(cases)}]}}"


def having(attribute, value):
    return f'{{equals, {{attribute, "${{user_dn}}", "{attribute}"}}, "{value}"}}'


@pytest.fixture(scope="module")
def api(broker_with, slapd):
    tags = ", ".join(f"{{{tag}, {having('title', tag)}}}" for tag in TAGS)
    settings = basics(
        slapd,
        queries__tags=f"[{tags}]",
        queries__vhost_access=having("ou", "${vhost}"),
        queries__resource_access=matching("name", NAMES),
        queries__topic_access=matching("routing_key", KEYS),
        **as_reader("other_bind"),
    )
    with broker_with(settings, flags=("--in-memory", "--testing")) as broker:
        yield Api(broker, "shop")


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.endpoint)
def test_an_endpoint_takes_what_the_queries_grant_and_no_more(api, slapd, connect, unique, row):
    def caller_with(tag, topics, patterns):
        name, keys = unique("caller"), topics or dict.fromkeys(KEYS, ".*")
        attributes = {NAMES[right]: pattern or "^$" for right, pattern in patterns.items()}
        attributes |= {KEYS[right]: pattern or "^$" for right, pattern in keys.items()}
        slapd.change(person(name, title=tag, ou="shop" if patterns else "nowhere", **attributes))
        return Api(api.broker, "shop", name, password_of(name))

    try_each_right(api, connect, row, caller_with)
