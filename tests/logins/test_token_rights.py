"""Every endpoint against every kind of right, for a user whose rights are a token's scopes."""

import pytest

from tests.logins.tokens import Bearer
from tests.management.endpoints import ROWS
from tests.management.test_rights import try_each_right
from tests.support.api import Api
from tests.support.daemon import Daemon

pytestmark = pytest.mark.differs("the table is of Leveret's endpoints")


@pytest.fixture(scope="module")
def api(provider, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rights")
    with Daemon(folder, "--in-memory", "--testing", config=provider.config) as broker:
        yield Api(broker, "shop")
        assert provider.leaked_into(broker.log) == []


def as_wildcard(pattern):
    """The table's patterns are names, beginnings of names, or `.*`."""
    text = pattern.removeprefix(".*").removeprefix("^").replace("\\", "")
    return text.removesuffix("$") if pattern.endswith("$") else f"{text}*"


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.endpoint)
def test_an_endpoint_takes_its_scopes_and_no_more(api, provider, connect, row):
    def caller_with(tag, topics, patterns):
        scopes = [f"tag:{tag}", *(f"{right}:other/*/*" for right in ("configure", "write", "read"))]
        for right, names in patterns.items():
            keys = (topics or {}).get(right, ".*")
            scopes.append(
                f"{right}:shop/{as_wildcard(names)}" + f"/{as_wildcard(keys)}" * bool(keys)
            )
        # A built-in user of the same name must lend it nothing.
        return Bearer(api.broker, provider.token(scopes, sub="guest"), "shop")

    try_each_right(api, connect, row, caller_with)
