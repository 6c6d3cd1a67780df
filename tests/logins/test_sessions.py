"""The console's sessions, for a user whose password another server checks."""

import pytest

from leveret.broker.management.web_sessions import REPEAT_SECONDS
from tests.management.test_sessions import Browser
from tests.support.api import Api
from tests.support.login_service import PASSWORD

pytestmark = pytest.mark.differs("the sessions are Leveret's")


def test_one_outlasts_a_crash_and_an_outage_but_not_its_password(broker_with, service):
    chain = {"auth_backends.1": "internal", "auth_backends.2": "http"}
    with broker_with(chain | service.settings, flags=("--testing",)) as broker:
        browser = Browser(Api(broker, "shop", "ann+management", PASSWORD))
        assert browser.is_in and len(service.forms("user")) == 1
        broker.crash_and_restart()
        assert browser.is_in and len(service.forms("user")) == 2
        stored = b"".join(path.read_bytes() for path in broker.data_dir.glob("*.segment"))
        assert b"ann+management" in stored and PASSWORD.encode() not in stored
        for answer, status, is_in_afterwards in (((500, ""), 503, True), ("deny", 401, False)):
            Api(broker).post("testing/clock/advance", seconds=REPEAT_SECONDS)
            with service.answering(lambda *_, answer=answer: answer):
                assert browser.status("GET", "whoami") == status
            assert browser.is_in == is_in_afterwards
